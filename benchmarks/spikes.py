"""What `spikes=True` costs a step, and how fast a long run is drawn: `python benchmarks/spikes.py [--device cuda]`."""

import statistics
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import scipy.stats
import torch
import tyro
import xarray as xr
from measuring import hardware, interleaved, ratio
from torch.nn import functional as F

import attnres_lens as al
from attnres_lens.loading import choose_device
from attnres_lens.models import ModelConfig, Transformer
from attnres_lens.store import RunWriter
from attnres_lens.store.spikes import append_table, step_table

BATCH = (4, 256)
PARTS = ["embed", *(f"{kind}.{layer}" for layer in range(64) for kind in ("attn", "mlp")), "head", "other"]
#: A long run is written this many steps at a time, with one record each.
BULK = 50_000
SPIKE_BEFORE_END = 100


def measure_step(folder: Path, width: int, n_layers: int, rounds: int, device: torch.device) -> None:
    """Print the time of a watched step over that of a plain one. The writes fall into the watched steps."""
    model = Transformer(ModelConfig(n_layers=n_layers, d_model=width, n_heads=max(1, width // 64))).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    ids, steps = torch.randint(256, BATCH, device=device), count()

    def train_step(rec: al.Recorder | None) -> None:
        step = next(steps) if rec else 0
        with rec.step(step) if rec else nullcontext():
            loss = F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
            loss.backward()
        if rec:
            rec.log(step, loss=loss)
        optimizer.step()
        optimizer.zero_grad()

    with al.Recorder(model, folder / f"{width}.zarr", every=10**9, spikes=True) as rec:
        cases = {"plain": partial(train_step, None), "watched": partial(train_step, rec)}
        times = interleaved(cases, rounds, device)
    plain = statistics.median(times["plain"])
    print(f"d = {width}, {2 * n_layers} sublayers: a plain step takes {plain:.3f} s")
    print(f"  with spikes=True: {ratio(times['watched'], times['plain'])}")
    middle = scipy.stats.quantile_test(np.divide(times["watched"], times["plain"])).confidence_interval()
    print(f"  with 95% confidence, that median is between {middle.low:.3f}× and {middle.high:.3f}×")
    print(f"  all rounds together: {sum(times['watched']) / sum(times['plain']):.3f}×")


def write_run(path: Path, n_steps: int) -> None:
    """Write a run with noise in every value, and one spike from a jump of mlp.7 near its end."""
    record = al.capture(Transformer(ModelConfig(n_layers=64, d_model=16)), "a run of 128 sublayers")
    draws, spike = np.random.default_rng(0), n_steps - SPIKE_BEFORE_END
    # Every bulk has the same noise in its parts. No chunk is long enough to be compressed better for that.
    norms, noisy_updates = draws.lognormal(0, 0.1, (2, min(BULK, n_steps), len(PARTS))).astype(np.float32)
    with RunWriter(path, {"spikes": True}) as writer:
        for start in range(0, n_steps, BULK):
            steps = np.arange(start, min(start + BULK, n_steps))
            updates = noisy_updates[: len(steps)].copy()
            updates[steps == spike - 1, PARTS.index("mlp.7")] *= 50
            loss = draws.lognormal(1, 0.03, len(steps)) * np.where(steps == spike, 3, 1)
            values = {
                "loss": loss,
                "grad_norm": norms[: len(steps)],
                "model_grad_norm": np.linalg.norm(norms[: len(steps)], axis=1),
                "update_ratio": updates / 1000,
                "update_jump": updates.max(axis=1),
            }
            writer.append(start, record)
            append_table(writer, step_table(steps, PARTS, values))
            writer.log({step: {"loss": value} for step, value in zip(steps.tolist(), loss.tolist(), strict=True)})


def measure_drawing(folder: Path, n_steps: int, rounds: int) -> None:
    """Print the time to open a long run and draw it, over the same for a hundredth of its steps."""
    sizes = {"short": n_steps // 100, "long": n_steps}
    paths = {name: folder / f"{size}-steps.zarr" for name, size in sizes.items()}
    for name, path in paths.items():
        if not path.exists():
            write_run(path, sizes[name])
        assert al.analysis.findings(al.open_run(path))["where"].values[0] == "mlp.7"
    tasks: dict[str, Callable[[xr.DataTree, int], object]] = {
        "the steps around a spike": lambda run, size: al.plot.spike(run, size - SPIKE_BEFORE_END).to_json(),
        "the largest spike": lambda run, _: al.plot.spike(run).to_json(),
        "every step": lambda run, _: al.plot.every_step(run).to_json(),
        "the findings": lambda run, _: al.analysis.findings(run),
    }

    def open_and_do(task: Callable[[xr.DataTree, int], object], name: str) -> None:
        task(al.open_run(paths[name]), sizes[name])

    print(f"opening {n_steps:,} steps of {len(PARTS) - 3} sublayers, over {sizes['short']:,} steps, and then:")
    for title, task in tasks.items():
        times = interleaved({name: partial(open_and_do, task, name) for name in paths}, rounds, torch.device("cpu"))
        print(f"  {title:28}{ratio(times['long'], times['short'])}, {statistics.median(times['long']):.2f} s")


def main(
    device: str = "auto",
    widths: tuple[int, ...] = (64, 256),
    n_layers: int = 8,
    rounds: int = 40,
    steps: int = 10**6,
    folder: Path | None = None,
) -> None:
    """Time a watched step at each width, and then the drawing of a long run.

    Args:
        device: Where to train.
        widths: Of the models whose steps are timed. With none, only the drawing is.
        n_layers: Of those models.
        rounds: How many steps of each kind are timed. Each drawing is timed a quarter as often.
        steps: The length of the long run, which takes 1 GB of disk for a million. With 0, only the steps are timed.
        folder: Keep the long run and the short one here, and use them again if they are here already.
    """
    where = choose_device(device)
    print(f"{hardware(where)}; {BATCH[0]}×{BATCH[1]} tokens; median and quartiles of interleaved rounds")
    with tempfile.TemporaryDirectory(dir=".") as temporary:
        for width in widths:
            measure_step(Path(temporary), width, n_layers, rounds, where)
        if steps:
            measure_drawing(folder or Path(temporary), steps, max(2, rounds // 4))


if __name__ == "__main__":
    tyro.cli(main)
