"""What AttnRes costs in training and decoding, over a standard model of its family: `python benchmarks/schemes.py`.

To run one part, name it: `--parts decoding --families ours --widths 256 --batches 1`.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any, Literal

import torch
import tyro
from measuring import hardware, interleaved, ratio
from scheme_models import FAMILIES, VOCABULARY, loss_of, saved_bytes, share_weights
from torch import Tensor, nn

from attnres_lens.loading import choose_device

TRAINING_BATCH = (4, 256)
SCHEMES = ("standard", "block", "full")


@dataclass
class Benchmark:
    """Time Block and Full AttnRes against the standard residual."""

    parts: tuple[Literal["training", "inductor", "decoding"], ...] = ("training", "inductor", "decoding")
    """What to time. The part inductor is the training of our models under torch.compile."""
    families: tuple[Literal["ours", "attn-res", "retrofit"], ...] = ("ours", "attn-res", "retrofit")
    """Whose models: ours, those of the attn-res package (in training only), or a retrofitted Llama."""
    widths: tuple[int, ...] = (256, 1024)
    """Widths of the stream."""
    sublayers: int = 32
    """Depth of the models. Compiling takes several minutes at 32."""
    batches: tuple[int, ...] = (1, 16)
    """Numbers of sequences to decode at once."""
    new_tokens: int = 48
    """Tokens to decode in each round."""
    rounds: int = 15
    """Rounds, in each of which every model runs once."""
    device: str = "auto"
    """Where the models run."""
    cpu_time: bool = False
    """Count this process's CPU time and not the clock's. It suits one thread of a busy machine."""

    @cached_property
    def where(self) -> torch.device:
        """Return the device that the option names."""
        return choose_device(self.device)

    def run(self) -> None:
        """Run each part at each width."""
        clock = "CPU time" if self.cpu_time else "wall time"
        print(f"{hardware(self.where)}, threads: {torch.get_num_threads()}; {self.sublayers} sublayers")
        print(f"{clock}; median and quartiles of {self.rounds} interleaved rounds")
        for width in self.widths:
            if "training" in self.parts:
                self.training(self.families, width)
            if "inductor" in self.parts:
                self.training(("ours",), width, compiled=True)
            if "decoding" in self.parts:
                for family in self.families:
                    if family != "attn-res":
                        self.decoding(family, width)

    def models(self, family: str, width: int) -> dict[str, Any]:
        """Build a family's model under each scheme."""
        models = {scheme: FAMILIES[family](scheme, width, self.sublayers).to(self.where) for scheme in SCHEMES}
        share_weights(list(models.values()))
        return models

    def times(self, cases: Mapping[str, Callable[[], Any]]) -> dict[str, list[float]]:
        """Return the seconds of each case in each round."""
        cpu_times: dict[str, list[float]] = {name: [] for name in cases}

        def run_case(name: str) -> None:
            start = time.process_time()
            cases[name]()
            cpu_times[name].append(time.process_time() - start)

        wall_times = interleaved({name: partial(run_case, name) for name in cases}, self.rounds, self.where)
        return {name: seconds[-self.rounds :] for name, seconds in cpu_times.items()} if self.cpu_time else wall_times

    def training(self, families: tuple[str, ...], width: int, compiled: bool = False) -> None:
        """Time training steps, and count the activations that they save. Compiling is over before the timing."""
        torch.compiler.reset()
        ids = torch.randint(VOCABULARY, TRAINING_BATCH, device=self.where)
        steps, saved = {}, {}
        for family in families:
            models = self.models(family, width)
            optimizer = torch.optim.AdamW(nn.ModuleDict(models).parameters(), lr=1e-6, fused=True)
            for scheme, model in models.items():
                if compiled:
                    model.compile(fullgraph=True)
                steps[f"{family} {scheme}"] = partial(training_step, model, optimizer, ids)
                saved[family, scheme] = saved_bytes(model, ids)
        times = self.times(steps)
        print(f"\nTraining at d = {width}{' under Inductor' if compiled else ''}")
        for family, scheme in product(families, SCHEMES):
            own, standard = times[f"{family} {scheme}"], times[f"{family} standard"]
            if scheme == "standard":
                result = f"{statistics.median(own):.2f} s a step"
            else:
                memory = saved[family, scheme] / saved[family, "standard"]
                result = f"{ratio(own, standard)}, saved activations {memory:.2f}×"
            print(f"  {family:10}{scheme:10}{result}", flush=True)

    def decoding(self, family: str, width: int) -> None:
        """Time a family's own `generate`. The prompt is one token, so that all of the time is decoding."""
        models = self.models(family, width)
        for batch in self.batches:
            ids = torch.randint(VOCABULARY, (batch, 1), device=self.where)
            cases = {
                scheme: partial(model.eval().generate, ids, max_new_tokens=self.new_tokens)
                for scheme, model in models.items()
            }
            times = self.times(cases)
            milliseconds = 1e3 * statistics.median(times["standard"]) / self.new_tokens
            print(f"\nDecoding at d = {width} in batches of {batch}")
            print(f"  {family:10}{'standard':10}{milliseconds:.1f} ms a step")
            for scheme in SCHEMES[1:]:
                print(f"  {family:10}{scheme:10}{ratio(times[scheme], times['standard'])}", flush=True)


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor) -> None:
    """Take the step of `attnres-lens train`: forward, backward, clipping and the update."""
    loss_of(model, ids).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model.zero_grad()


if __name__ == "__main__":
    tyro.cli(Benchmark).run()
