"""Appending to and opening a long run: `python benchmarks/store.py`."""

import statistics
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np
import torch
import tyro
import xarray as xr
from measuring import hardware, interleaved, ratio

import attnres_lens as al
from attnres_lens.models import ModelConfig, Transformer
from attnres_lens.store import RunWriter
from attnres_lens.store.table import Table

BULK = 500


def long_run(path: Path, record: xr.Dataset, n_records: int, n_scalars: int) -> RunWriter:
    """Filled in bulk, with noise, so that it compresses as badly as a real run."""
    writer, noise = RunWriter(path), np.random.default_rng(0)
    table: Table = writer._table("depth")
    for start in range(0, n_records, BULK):
        rows = record.expand_dims(step=np.arange(start, min(start + BULK, n_records)))
        table.write(rows.map(lambda it: it * noise.uniform(0.9, 1, it.shape) if it.dtype == float else it, True), start)
    writer.log({step: {"loss": value} for step, value in enumerate(noise.random(n_scalars))})
    writer.commit()
    writer.roll_back()
    return writer


def main(records: int = 10_000, scalars: int = 1_000_000, rounds: int = 30) -> None:
    cpu = torch.device("cpu")
    record = al.capture(Transformer(ModelConfig(n_layers=16)), "a run of 32 sublayers")
    print(f"{hardware(cpu)}; Block AttnRes with 32 sublayers")
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        long_run(Path(folder, "short.zarr"), record, 100, 100) as short,
        long_run(Path(folder, "long.zarr"), record, records, scalars) as long,
    ):
        steps = count(max(records, scalars))

        def append(writer: RunWriter) -> None:
            writer.append(step := next(steps), record)
            writer.log({step: {"loss": 1.0}})
            writer.commit()

        times = interleaved({"short": lambda: append(short), "long": lambda: append(long)}, rounds, cpu)
        print(f"append at 100 records: {1000 * statistics.median(times['short']):.0f} ms")
        print(f"append at {records:,} records: {ratio(times['long'], times['short'])} of that")

        al.plot.mixing(record)  # plotly loads its validators on first use
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            al.plot.mixing(al.open_run(long.path))
            seconds.append(time.perf_counter() - start)
        print(
            f"open {records:,} records and {scalars:,} scalars, and draw the last: {statistics.median(seconds):.2f} s"
        )


if __name__ == "__main__":
    tyro.cli(main)
