"""Check the recorder on a GPU, and print one table: `python benchmarks/gpu_check.py [--device cpu]`.

It needs only the light install and transformers. Each row has a process of its own, since a CUDA error spoils all that
follows it in a process. The exit status is 1 if any row failed.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import gpu_rows as rows
import torch

import attnres_lens as al

Row = Callable[[torch.device, Path], str]
PASSED, FAILED, NOT_RUN = "ok", "FAILED", "not run"

#: These run side by side, since they are small and mostly wait for the compiler.
CHECKS: dict[str, Row] = {
    "tests marked cuda": rows.cuda_tests,
    "float32": rows.float32,
    "TF32": rows.tf32,
    "bfloat16 autocast": rows.bfloat16_autocast,
    "bfloat16 weights": rows.bfloat16_weights,
    "no host sync": rows.no_host_sync,
    "Inductor": rows.inductor,
    "CUDA graphs": rows.cuda_graphs,
    "FlexAttention": rows.flex_attention,
    "one-rank NCCL job": rows.one_rank_job,
}
#: Rows that run together, and the seconds that they get. The sum leaves room for start-up within eight minutes.
ROUNDS: list[tuple[dict[str, Row], float]] = [
    (CHECKS, 240),
    ({"1B model": partial(rows.cost, "1B")}, 80),
    ({"8B model": partial(rows.cost, "8B")}, 130),
]


@dataclass(frozen=True)
class Outcome:
    """How a row ended, and what it found."""

    verdict: str
    detail: str


def outcome_of(row: Row, device: torch.device, folder: Path) -> Outcome:
    """Run a row. A warning of the recorder's fails it, since it means that a record is missing or doubtful."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", al.LensWarning)
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            outcome = Outcome(PASSED, row(device, folder))
        except rows.NotRun as reason:
            outcome = Outcome(NOT_RUN, str(reason))
        except rows.Failed as failure:
            outcome = Outcome(FAILED, str(failure))
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome(FAILED, f"{type(error).__name__}: {error}")
    complaints = [warning.message for warning in caught if issubclass(warning.category, al.LensWarning)]
    return Outcome(FAILED, f"{complaints[0]} ({outcome.detail})") if complaints else outcome


def run_round(named_rows: Mapping[str, Row], seconds: float, device: torch.device) -> dict[str, Outcome]:
    """Run rows side by side. One that crashes or hangs fails alone."""
    # CUDA does not survive a fork. On the CPU, a fork saves each row the import of torch.
    context = multiprocessing.get_context("spawn" if device.type == "cuda" else "fork")
    deadline = time.monotonic() + seconds
    started = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            for name, row in named_rows.items():
                receiver, sender = context.Pipe(duplex=False)
                folder = Path(tempfile.mkdtemp(dir=scratch))
                process = context.Process(target=_run_and_send, args=(row, device, folder, sender))
                process.start()
                sender.close()
                started[name] = process, receiver
            return {name: _received(receiver, deadline, seconds) for name, (_, receiver) in started.items()}
        finally:
            for process, receiver in started.values():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the row's own group, with its compilers and tests
                process.kill()
                process.join()
                receiver.close()


def _run_and_send(row: Row, device: torch.device, folder: Path, sender: Connection) -> None:
    os.setsid()
    torch.set_num_threads(1)  # the rows share the CPU
    sender.send(outcome_of(row, device, folder))


def _received(receiver: Connection, deadline: float, seconds: float) -> Outcome:
    if not receiver.poll(max(0, deadline - time.monotonic())):
        return Outcome(FAILED, f"not done after {seconds:.0f} s")
    try:
        return receiver.recv()
    except EOFError:
        return Outcome(FAILED, "its process died")


def table(outcomes: Mapping[str, Outcome]) -> str:
    """Return the outcomes as Markdown that also reads well in a terminal."""
    width = max(map(len, outcomes))
    lines = [f"| {'check':{width}} | result  | found |", f"|{'-' * (width + 2)}|---------|-------|"]
    for name, outcome in outcomes.items():
        detail = " ".join(outcome.detail.replace("|", "/").split())
        lines.append(f"| {name:{width}} | {outcome.verdict:7} | {detail:.400} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu for a rehearsal")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits, for a slow machine")
    options = parser.parse_args()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = "cuda:0" if options.device == "cuda" else options.device
    if name not in ["cpu", *gpus]:
        parser.error(
            f"torch {torch.__version__} sees no device {options.device}. To rehearse: make gpu-check DEVICE=cpu"
        )
    device, start = torch.device(name), time.monotonic()

    outcomes: dict[str, Outcome] = {}
    for named_rows, seconds in ROUNDS:
        print(f"Running: {', '.join(named_rows)}", file=sys.stderr, flush=True)
        outcomes |= run_round(named_rows, seconds * options.patience, device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "A rehearsal on the CPU"
    print(f"\n{hardware}; torch {torch.__version__}; attnres-lens {al.__version__}; {time.monotonic() - start:.0f} s\n")
    print(table(outcomes))
    return int(any(outcome.verdict == FAILED for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
