"""Running cases on forked gloo ranks, so that torch is imported once for them all."""

import json
import os
import subprocess
import sys
import time
import traceback
import warnings
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

import attnres_lens as al
from attnres_lens.hooks.recording import ranks

TESTS = Path(__file__).parents[1]
#: Each rank would otherwise import these for itself.
LATE_IMPORTS = ("attnres_lens.hooks.recording.recorder", "torch._dynamo", "torch.distributed.tensor._ops")
#: A hang fails after this long.
TIMEOUT = timedelta(seconds=60)


def launch(worker, folder, *names, **environment):
    """From a test: run a worker's cases, by default all."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    paths = {"PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", f"workers.{worker}", str(folder), *names]
    done = subprocess.run(command, env=os.environ | loopback | paths | environment, capture_output=True, text=True)
    (folder / "output.txt").write_text(done.stdout + done.stderr)
    assert done.returncode == 0, done.stderr[-5000:]
    return folder


def outcomes(folder, name):
    """From a test: what a case returned on each rank, with the recorder's warnings."""
    found = [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}.rank*.json"))]
    assert found, (folder / "output.txt").read_text()[-5000:]
    for outcome in found:
        assert "crash" not in outcome, outcome["crash"]
    return found


def run_cases(cases):
    """From a worker: `cases` maps a name to its number of ranks and a function of the run's path."""
    folder, names = Path(sys.argv[1]), sys.argv[2:] or list(cases)
    for module in LATE_IMPORTS:
        import_module(module)
    ranks.TIMEOUT = TIMEOUT
    for n_ranks in sorted({cases[name][0] for name in names}):
        chosen = {name: cases[name][1] for name in names if cases[name][0] == n_ranks}
        torch.multiprocessing.start_processes(_run_rank, (n_ranks, chosen, folder), n_ranks, start_method="fork")


def _run_rank(rank, n_ranks, cases, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(n_ranks), LOCAL_WORLD_SIZE=str(n_ranks))
    for name, case in cases.items():
        if not dist.is_initialized():
            meeting_point = (folder / f"{name}.rendezvous").as_uri()
            dist.init_process_group("gloo", meeting_point, TIMEOUT, n_ranks, rank)
        start = time.monotonic()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", al.LensWarning)
            try:
                outcome = {"result": case(folder / f"{name}.zarr")}
            except Exception:
                outcome = {"crash": traceback.format_exc()}
        outcome["seconds"] = time.monotonic() - start
        outcome["warnings"] = [str(warning.message) for warning in caught if warning.category is al.LensWarning]
        (folder / f"{name}.rank{rank}.json").write_text(json.dumps(outcome))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
