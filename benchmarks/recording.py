"""What a recorded training step costs beside a plain one: `python benchmarks/recording.py [--device cuda]`."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from measuring import PeakBytes, hardware, interleaved, ratio
from torch import Tensor, nn
from torch.nn import functional as F
from transformer_lens import TransformerBridge

import attnres_lens as al
from attnres_lens.loading import choose_device
from attnres_lens.models import ModelConfig, Transformer

BATCH = (4, 256)
GPT2 = "openai-community/gpt2"


def loss_of(output: Any, ids: Tensor) -> Tensor:
    return F.cross_entropy(getattr(output, "logits", output)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def hand_written(modules: list[nn.Module]) -> ExitStack:
    """The throwaway hooks that people write: the RMS of each output and of its gradient, and no mixing."""
    seen = []

    def hook(_module: nn.Module, _args: tuple, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        seen.append(output.detach().pow(2).mean(-1).sqrt().mean().item())
        output.register_hook(lambda grad: seen.append(grad.pow(2).mean(-1).sqrt().mean().item()))

    hooks = ExitStack()
    for module in modules:
        hooks.enter_context(module.register_forward_hook(hook))
    return hooks


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor, watching: Callable[[], Any]) -> None:
    """Take one step, with its passes inside the context that `watching` makes."""
    with watching():
        loss_of(model(ids), ids).backward()
    optimizer.step()
    optimizer.zero_grad()


def stepper(model: nn.Module, ids: Tensor) -> Callable[[Callable[[], Any]], None]:
    """Return `train_step` for this model and batch, with an optimizer of its own."""
    return partial(train_step, model, torch.optim.AdamW(model.train().parameters(), lr=1e-6, fused=True), ids)


@contextmanager
def cached(hooked: Any) -> Iterator[None]:
    """Keep every activation and gradient of the passes in TransformerLens's cache."""
    hooked.add_caching_hooks(incl_bwd=True)
    yield
    hooked.reset_hooks()


def compare(title: str, model: nn.Module, hooked: Any, ids: Tensor, rounds: int, rivals: bool) -> None:
    """Print the time and the memory of a recorded step. `hooked` is the same model as TransformerLens has it."""
    step, steps = stepper(model, ids), count()
    with tempfile.TemporaryDirectory(dir=".") as folder, al.Recorder(model, Path(folder, "run.zarr"), every=1) as rec:
        recorded_step = partial(step, lambda: rec.step(next(steps)))
        cases = {"plain step": partial(step, nullcontext), "recorded step, with the write": recorded_step}
        if rivals:
            sublayers = [model.get_submodule(source.module) for source in al.find_wiring(model, ids).sources[1:]]
            cases["hand-written hooks"] = partial(step, partial(hand_written, sublayers))
            cases["TransformerLens cache, with backward"] = partial(stepper(hooked, ids), partial(cached, hooked))
        times = interleaved(cases, rounds, ids.device)
        print(f"\n{title}: a plain step takes {statistics.median(times['plain step']):.2f} s")
        for name in list(cases)[1:]:
            print(f"  {name:40}{ratio(times[name], times['plain step'])}")
        with PeakBytes(str(Path("attnres_lens", "hooks"))) as ours:
            recorded_step()
    print(f"  {'peak memory of the recorder':40}{ours.peak / 1e6:.0f} MB")
    with torch.no_grad():
        print(f"  {'run_with_cache holds':40}{size_of(hooked.run_with_cache(ids)[1]) / 1e6:.0f} MB")


def size_of(cache: Any) -> int:
    """Return the bytes in a cache. A tensor under several names counts once."""
    storages = [tensor.untyped_storage() for tensor in cache.values()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def main(
    device: str = "auto",
    rounds: int = 9,
    models: tuple[Literal["gpt2", "block"], ...] = ("gpt2", "block"),
    rivals: bool = True,
) -> None:
    """With `rivals`, hand-written hooks and TransformerLens's cache are timed too."""
    where = choose_device(device)
    print(f"{hardware(where)}; {BATCH[0]}×{BATCH[1]} tokens; median and quartiles of {rounds} interleaved rounds")
    if "gpt2" in models:
        bridge = TransformerBridge.boot_transformers(GPT2, device=where)
        ids = torch.randint(50257, BATCH, device=where)
        compare("GPT-2", al.load_model(GPT2, device=where), bridge, ids, rounds, rivals)
    if "block" in models:
        block = Transformer(ModelConfig(residual="block", n_layers=16, d_model=512, n_heads=8)).to(where)
        ids = torch.randint(256, BATCH, device=where)
        compare("Block AttnRes, d = 512, 32 sublayers", block, block, ids, rounds, rivals)


if __name__ == "__main__":
    tyro.cli(main)
