"""Solving a very deep model: `python benchmarks/depth.py`. Each case runs in a process of its own."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
import tyro
from measuring import hardware
from torch.nn import functional as F

import attnres_lens as al
from attnres_lens.models import ModelConfig, Transformer


def run(solved: bool, sublayers: int) -> tuple[float, float, str]:
    """Solve a model, or run a plain pass through it. Return the peak resident bytes, the seconds and what was found."""
    torch.manual_seed(0)
    model = Transformer(ModelConfig(residual="standard", n_layers=sublayers // 2, d_model=512, n_heads=8))
    ids = torch.randint(256, (1, 256))
    start, found = time.perf_counter(), ""
    if solved:
        model.lens_wiring = None  # as a stranger's model: the wiring is discovered and nothing is reported
        record = al.capture(model, ids)
        visible = record["mixing"].values[np.tri(sublayers + 1, dtype=bool)]
        found = f"{np.isfinite(visible).sum():,} of {visible.size:,} coefficients finite, "
        found += f"within {abs(visible - 1).max():.0e} of 1"
    else:
        F.cross_entropy(model(ids)[0, :-1], ids[0, 1:]).backward()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, time.perf_counter() - start, found


def main(sublayers: int = 256) -> None:
    """Set the solver's memory and time against those of a plain forward and backward pass."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        (own, plain, _), (peak, seconds, found) = pool.map(run, (False, True), [sublayers] * 2)
    print(f"{hardware(torch.device('cpu'))}; {sublayers} sublayers, d = 512, 256 tokens\n{found}")
    print(
        f"peak memory {(peak - own) / 1e9:+.2f} GB beyond the {own / 1e9:.2f} GB of a plain forward and backward pass"
    )
    print(f"{seconds:.0f} s with discovery, {seconds / plain:.1f}× that pass")


if __name__ == "__main__":
    tyro.cli(main)
