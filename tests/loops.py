"""Training loops and launchers that tests of several parts share."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from oracles import next_token_loss, tokens
from zoo.ports import VOCAB

TESTS = Path(__file__).parent


def train(model, rec=None, steps=range(4), offset=0.0):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in steps:
        with rec.step(step) if rec else torch.enable_grad():
            loss = next_token_loss(model, tokens(seed=step, vocab=VOCAB))
            loss.backward()
        if rec:
            rec.log(step, loss=loss + offset, marker=offset)
        optimizer.step()
        optimizer.zero_grad()
    return model


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, f"--master-port={port}", *map(str, arguments)],
        env=os.environ
        | loopback
        | {"PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)]), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-5000:]
