"""Peak private memory of `attnres-lens train` on a small and on a large token file. Linux only.

Anonymous memory is what the process allocated. Private memory (USS) also counts the pages of files that it alone has
mapped, so it would show a memory map that keeps what it touched; it moves with what other processes share.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
import tyro
from measuring import hardware

MB = 10**6


@dataclass(frozen=True)
class Options:
    """These options set the sizes of the token files, and how long and how often each is trained on."""

    megabytes: tuple[int, ...] = (10, 1000)
    steps: int = 300
    rounds: int = 3


def write_tokens(path: Path, megabytes: int) -> None:
    """Write a file of random uint16 ids, a megabyte at a time."""
    generator = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(megabytes):
            generator.integers(256, size=MB // 2, dtype=np.uint16).tofile(file)


def peaks(tokens: Path, out: Path, steps: int) -> tuple[float, float, float]:
    """Train on a file, and return the peaks in MB of anonymous memory, private memory and the file's own pages."""
    options = [
        "--token-dtype=uint16",
        "--n-layers=1",
        "--d-model=32",
        f"--steps={steps}",
        "--every=100",
        "--device=cpu",
    ]
    command = [sys.executable, "-m", "attnres_lens", "train", str(tokens), f"--out={out}", *options]
    samples = []
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                maps = process.memory_maps()
            except psutil.Error:
                continue
            private = {region.path: region.private_clean + region.private_dirty for region in maps}
            anonymous = sum(region.anonymous for region in maps)
            samples.append((anonymous, sum(private.values()), private.get(str(tokens), 0)))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"Training on {tokens} failed.")
    anonymous, unique, mapped = np.max(samples, axis=0) / MB
    return anonymous, unique, mapped


def median_and_range(values: tuple[float, ...]) -> str:
    """Format one cell of the table."""
    return f"{statistics.median(values):.1f} ({min(values):.1f}–{max(values):.1f})"


def main(options: Options) -> None:
    """Train on each file in turn, and print the peaks as a table."""
    print(f"{hardware(torch.device('cpu'))}; {options.steps} steps; median (range) of {options.rounds} runs, in MB\n")
    with tempfile.TemporaryDirectory() as scratch:
        files = {size: Path(scratch).resolve() / f"{size}.bin" for size in options.megabytes}
        found: dict[int, list[tuple[float, float, float]]] = {size: [] for size in files}
        for size, file in files.items():
            write_tokens(file, size)
        for index in range(options.rounds):
            for size, file in files.items():
                found[size].append(peaks(file, file.with_suffix(f".{index}.zarr"), options.steps))
    print("| token file | anonymous | private | private pages of the file |\n|---|---|---|---|")
    for size, rows in found.items():
        cells = [median_and_range(column) for column in zip(*rows, strict=True)]
        print(f"| {size:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(tyro.cli(Options))
