"""How often a planted loss spike is placed rightly: `python benchmarks/spike_faults.py [--seeds 10 11]`.

Small decoders are trained on Python's own source. Each healthy run is judged, and then continued once for each fault.
"""

import argparse
import copy
import inspect
import shutil
import tempfile
import typing
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro
from torch.nn import functional as F

import attnres_lens as al
from attnres_lens.models import ModelConfig, Transformer

TEXT = torch.tensor(list(b"".join(Path(module.__file__).read_bytes() for module in (argparse, inspect, typing))))
SCHEMES = ("standard", "block", "full", "denseformer")
N_LAYERS, BATCH, LENGTH, PEAK_LR, WARM_UP = 3, 8, 32, 3e-3, 20
#: A continued run is healthy for this many steps, and goes on for this many after its fault.
BEFORE, AFTER = 14, 8


@dataclass(frozen=True)
class Fault:
    """A learning rate that is `factor` times too high in one part, or a batch of random bytes."""

    where: str
    step: int
    n_steps: int = 1
    factor: float = 1.0


@dataclass
class Training:
    """A model with its optimizer, which has a group for each sublayer, the head and the rest."""

    model: Transformer
    optimizer: torch.optim.Optimizer
    seed: int

    @classmethod
    def new(cls, scheme: str, seed: int) -> "Training":
        torch.manual_seed(seed)
        model = Transformer(ModelConfig(residual=scheme, n_layers=N_LAYERS, d_model=32, block_size=2))
        modules = {"head": model.head}
        for number, layer in enumerate(model.layers):
            modules |= {f"attn.{number}": layer.attn, f"mlp.{number}": layer.mlp}
        groups = [{"params": list(module.parameters()), "part": part} for part, module in modules.items()]
        taken = {parameter for group in groups for parameter in group["params"]}
        groups.append({"params": [parameter for parameter in model.parameters() if parameter not in taken], "part": ""})
        return cls(model, torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True), seed)

    def run(self, path: Path, steps: range, fault: Fault | None = None) -> None:
        with al.Recorder(self.model, path, every=100, resume=True, spikes=True, tokens=32) as rec:
            for step in steps:
                is_faulty = fault is not None and fault.step <= step < fault.step + fault.n_steps
                draws = torch.Generator().manual_seed(self.seed * 10**6 + step)
                ids = TEXT[torch.randint(len(TEXT) - LENGTH, (BATCH, 1), generator=draws) + torch.arange(LENGTH)]
                if is_faulty and fault.where == "batch":
                    ids = torch.randint(256, ids.shape, generator=draws)
                with rec.step(step):
                    loss = F.cross_entropy(self.model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
                    loss.backward()
                rec.log(step, loss=loss, grad_norm=torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0))
                for group in self.optimizer.param_groups:
                    factor = fault.factor if is_faulty and group["part"] == fault.where else 1.0
                    group["lr"] = PEAK_LR * min(1, (step + 1) / WARM_UP) * factor
                self.optimizer.step()
                self.optimizer.zero_grad()


def faults_for(draws: np.random.Generator, step: int) -> list[Fault]:
    """Return one fault in an MLP, one in an attention, one in the head, and a bad batch."""
    places = [f"mlp.{draws.integers(N_LAYERS)}", f"attn.{draws.integers(N_LAYERS)}", "head"]
    jumps = [Fault(where, step, int(draws.integers(1, 4)), float(draws.choice([100, 300]))) for where in places]
    return [*jumps, Fault("batch", step)]


def outcome(path: Path, fault: Fault) -> tuple[str, str]:
    """Return how the fault was judged, and what happened in words."""
    run = al.open_run(path)
    found = al.analysis.findings(run).to_dataframe()
    named = found[found["kind"] == "loss_spike"]["where"].tolist()
    loss = run["scalars"]["loss"]
    before, peak = float(loss.sel(step=slice(fault.step - 10, fault.step - 1)).mean()), loss[-AFTER:].values.max()
    story = f"{fault.where:7} ×{fault.factor:<4.0f}for {fault.n_steps}: {before:.2f} → {peak:5.2f}, named {named}"
    if not named:
        return "not found", story
    if set(named) - {"", fault.where}:
        return "misplaced", story
    return ("placed rightly" if named == [fault.where] else "not placed"), story


def main(seeds: tuple[int, ...] = (10, 11, 12), steps: int = 200) -> None:
    """Train each scheme under each of `seeds` for `steps` healthy steps, and then plant the faults."""
    counts: Counter[str] = Counter()
    for seed in seeds:
        draws = np.random.default_rng(seed)
        for scheme in SCHEMES:
            with tempfile.TemporaryDirectory() as folder:
                healthy, training = Path(folder, "healthy.zarr"), Training.new(scheme, seed)
                training.run(healthy, range(steps))
                texts = al.analysis.findings(al.open_run(healthy))["text"].values.tolist()
                counts["healthy, with a finding" if texts else "healthy, without a finding"] += 1
                print(f"{scheme}, seed {seed}: {texts or 'healthy'}")
                for number, fault in enumerate(faults_for(draws, steps + BEFORE)):
                    path = shutil.copytree(healthy, Path(folder, f"{number}.zarr"))
                    copy.deepcopy(training).run(path, range(steps, fault.step + AFTER), fault)
                    verdict, story = outcome(path, fault)
                    counts[verdict] += 1
                    print(f"  {story}: {verdict}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    tyro.cli(main)
