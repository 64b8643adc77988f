"""Appending to and opening a long run, and logging many scalars: `python benchmarks/store.py`."""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
import tyro
import xarray as xr
from measuring import hardware, interleaved, ratio

import attnres_lens as al
from attnres_lens.hooks.recording.logbook import Logbook
from attnres_lens.models import ModelConfig, Transformer
from attnres_lens.store import RunWriter

CPU = torch.device("cpu")
BULK = 500
STEPS_PER_FLUSH = 10


def long_run(path: Path, record: xr.Dataset, n_records: int, n_scalars: int) -> RunWriter:
    """Fill a run in bulk, with noise, so that it compresses as badly as a real one."""
    writer, noise = RunWriter(path), np.random.default_rng(0)

    def noisy(values: xr.DataArray) -> xr.DataArray:
        return values * noise.uniform(0.9, 1, values.shape) if values.dtype == float else values

    for start in range(0, n_records, BULK):
        rows = record.expand_dims(step=np.arange(start, min(start + BULK, n_records)))
        writer._table("depth").write(rows.map(noisy, keep_attrs=True), start)
    writer.log({step: {"loss": value} for step, value in enumerate(noise.random(n_scalars))})
    writer.commit()
    writer.roll_back()
    return writer


def cpu_milliseconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return 1000 * (time.process_time() - start)


def measure_records(folder: Path, n_records: int, n_scalars: int, rounds: int) -> None:
    """Print what an append costs in a short run and in a long one, and how long the long one takes to open."""
    record = al.capture(Transformer(ModelConfig(n_layers=16)), "a run of 32 sublayers")
    with (
        long_run(folder / "short.zarr", record, 100, 100) as short,
        long_run(folder / "long.zarr", record, n_records, n_scalars) as long,
    ):
        steps = count(max(n_records, n_scalars))

        def append(writer: RunWriter, row: xr.Dataset = record) -> None:
            step = next(steps)
            writer.append(step, row)
            writer.log({step: {"loss": 1.0}})
            writer.commit()

        times = interleaved({"short": lambda: append(short), "long": lambda: append(long)}, rounds, CPU)
        wall, cpu = 1000 * statistics.median(times["short"]), cpu_milliseconds(lambda: append(short))
        print(f"append at 100 records: {wall:.0f} ms, of which {cpu:.0f} ms of CPU")
        print(f"append at {n_records:,} records: {ratio(times['long'], times['short'])} of that")
        cpu = cpu_milliseconds(lambda: append(long, record.assign(gained=record["mixing"])))
        print(f"append with a new variable at {n_records:,} records: {cpu:.0f} ms of CPU")

        al.plot.mixing(record)  # plotly loads its validators on first use
        seconds = interleaved({"draw": lambda: al.plot.mixing(al.open_run(long.path))}, 5, CPU)["draw"]
        size = f"{n_records:,} records and {n_scalars:,} scalars"
        print(f"open {size}, and draw the last: {statistics.median(seconds):.2f} s")


def measure_training_thread(n_names: int, rounds: int) -> None:
    """Print what logging a step, and handing over ten steps, cost the training thread."""
    for kind, make in {"floats": float, "tensors": torch.tensor}.items():
        scalars = {f"layer/{number}": make(0.5) for number in range(n_names)}
        logbook, logging, taking = Logbook(), [], []
        for _ in range(rounds):
            logging += [cpu_milliseconds(partial(logbook.add, step, scalars, True)) for step in range(STEPS_PER_FLUSH)]
            taking.append(cpu_milliseconds(logbook.take))
        log, flush = statistics.median(logging), statistics.median(taking)
        print(f"{n_names:,} {kind}, training thread: log {log:.2f} ms, flush {flush:.2f} ms")


def measure_scalar_writes(folder: Path, n_names: int) -> None:
    """Print what a flush and one late value cost the thread that writes."""
    scalars = {f"layer/{number}": 0.5 for number in range(n_names)}
    with RunWriter(folder / f"scalars-{n_names}.zarr") as writer:

        def write(by_step: dict[int, dict[str, float]]) -> None:
            writer.log(by_step)
            writer.commit()

        write({0: scalars} | {step: {"loss": 1.0} for step in range(1, 100_000)})
        write({100_000: scalars})
        flush = cpu_milliseconds(lambda: write(dict.fromkeys(range(100_001, 100_001 + STEPS_PER_FLUSH), scalars)))
        late = cpu_milliseconds(lambda: write({0: {"layer/0": 2.0}}))
        tracemalloc.start()
        write({0: {"layer/0": 3.0}})
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    print(f"{n_names:,} names, CPU of the writer: flush {flush:.0f} ms; late value {late:.0f} ms, {peak / 1e6:.1f} MB")


def main(
    records: int = 10_000, scalars: int = 1_000_000, names: tuple[int, ...] = (300, 3000), rounds: int = 30
) -> None:
    print(f"{hardware(CPU)}; Block AttnRes with 32 sublayers")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        measure_records(Path(folder), records, scalars, rounds)
        for n_names in names:
            measure_training_thread(n_names, rounds)
            measure_scalar_writes(Path(folder), n_names)


if __name__ == "__main__":
    tyro.cli(main)
