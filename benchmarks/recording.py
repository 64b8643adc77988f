"""What a recorded training step costs beside a plain one: `python benchmarks/recording.py [--device cuda]`."""

import os
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from itertools import count
from pathlib import Path
from typing import Any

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


def compare(title: str, model: nn.Module, hooked: Any, vocabulary: int, rounds: int, device: torch.device) -> None:
    ids = torch.randint(vocabulary, BATCH, device=device)
    optimizers = {it: torch.optim.AdamW(it.train().parameters(), lr=1e-6, fused=True) for it in {model, hooked}}
    sublayers = [model.get_submodule(it.module) for it in al.find_wiring(model, ids).sources[1:]]
    steps = count()

    def step(context: Callable[[], Any]) -> None:
        with context():
            loss_of(model(ids), ids).backward()
        optimizers[model].step()
        optimizers[model].zero_grad()

    def cached_step() -> int:
        cache = hooked.add_caching_hooks(incl_bwd=True)
        loss_of(hooked(ids), ids).backward()
        hooked.reset_hooks()
        optimizers[hooked].step()
        optimizers[hooked].zero_grad()
        return size_of(cache)

    with tempfile.TemporaryDirectory(dir=".") as folder, al.Recorder(model, Path(folder, "run.zarr"), every=1) as rec:
        cases: dict[str, Callable[[], Any]] = {
            "plain step": lambda: step(nullcontext),
            "recorded step, with the write": lambda: step(lambda: rec.step(next(steps))),
            "hand-written hooks": lambda: step(lambda: hand_written(sublayers)),
            "TransformerLens cache, with backward": cached_step,
        }
        times = interleaved(cases, rounds, device)
        with PeakBytes(os.path.join("attnres_lens", "hooks")) as ours:  # noqa: PTH118
            cases["recorded step, with the write"]()
    with torch.no_grad():
        forward_cache = size_of(hooked.run_with_cache(ids)[1])
    print(f"\n{title}: a plain step takes {statistics.median(times['plain step']):.2f} s")
    for name in list(cases)[1:]:
        print(f"  {name:40}{ratio(times[name], times['plain step'])}")
    print(
        f"  {'peak memory of the recorder':40}{ours.peak / 1e6:.0f} MB, {ours.peak / forward_cache:.3f}× run_with_cache"
    )
    print(f"  {'run_with_cache holds':40}{forward_cache / 1e6:.0f} MB; with backward {cached_step() / 1e6:.0f} MB")


def size_of(cache: Any) -> int:
    """Bytes in a cache; a tensor under several names counts once."""
    return sum({it.untyped_storage().data_ptr(): it.untyped_storage().nbytes() for it in cache.values()}.values())


def main(device: str = "auto", rounds: int = 9) -> None:
    where = choose_device(device)
    print(f"{hardware(where)}; {BATCH[0]}×{BATCH[1]} tokens; median and quartiles of {rounds} interleaved rounds")
    bridge = TransformerBridge.boot_transformers(GPT2, device=where)
    compare("GPT-2", al.load_model(GPT2, device=where), bridge, 50257, rounds, where)
    block = Transformer(ModelConfig(residual="block", n_layers=16, d_model=512, n_heads=8)).to(where)
    compare("Block AttnRes, d = 512, 32 sublayers", block, block, 256, rounds, where)


if __name__ == "__main__":
    tyro.cli(main)
