"""What AttnRes costs in training and decoding, beside the `attn-res` package: `python benchmarks/schemes.py`."""

import statistics
from functools import partial
from typing import Literal

import torch
import tyro
from attn_res.main import AttnResMode, AttnResTransformer, TransformerConfig
from measuring import hardware, interleaved, ratio
from torch import Tensor, nn
from torch.nn import functional as F

from attnres_lens.loading import choose_device
from attnres_lens.models import ModelConfig, Transformer

BATCH, SUBLAYERS, BLOCK_SIZE, VOCABULARY, HEAD_WIDTH = (4, 256), 32, 4, 256, 64
PROMPT, NEW_TOKENS = 16, 48
SCHEMES = ("standard", "block", "full")


def ours(scheme: str, width: int) -> Transformer:
    shape = {"n_layers": SUBLAYERS // 2, "d_model": width, "n_heads": width // HEAD_WIDTH, "block_size": BLOCK_SIZE}
    return Transformer(ModelConfig(residual=scheme, tie_embeddings=True, **shape))


def theirs(scheme: str, width: int) -> nn.Module:
    heads = dict.fromkeys(("n_heads", "n_kv_heads"), width // HEAD_WIDTH)
    mode = AttnResMode("none" if scheme == "standard" else scheme)
    shape = {"d_model": width, "n_layers": SUBLAYERS, "vocab_size": VOCABULARY, "n_blocks": SUBLAYERS // BLOCK_SIZE}
    return AttnResTransformer(TransformerConfig(attn_res_mode=mode, **shape, **heads))


def share_weights(models: list[nn.Module]) -> None:
    """One copy of the large matrices serves all of a package's models, so that six fit in memory at once."""
    large = {name: it for name, it in models[0].named_parameters(remove_duplicate=False) if it.ndim == 2}
    for model in models[1:]:
        for name, parameter in large.items():
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, parameter)


def loss_of(model: nn.Module, ids: Tensor) -> Tensor:
    return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def saved_bytes(model: nn.Module, ids: Tensor) -> int:
    """What autograd keeps for the backward pass, without the weights. A storage counts once."""
    weights = {it.untyped_storage().data_ptr() for it in model.parameters()}
    kept: dict[int, Tensor] = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda it: kept.setdefault(it.untyped_storage().data_ptr(), it.detach()), lambda it: it
    ):
        loss_of(model, ids)
    total = sum(it.untyped_storage().nbytes() for address, it in kept.items() if address not in weights)
    kept.clear()
    return total


def training(width: int, rounds: int, device: torch.device) -> None:
    """The step of `attnres-lens train`: forward, backward, clipping and fused AdamW."""
    ids = torch.randint(VOCABULARY, BATCH, device=device)
    models, optimizers = {}, {}
    for package, make in {"ours": ours, "attn-res": theirs}.items():
        models |= {(package, it): make(it, width).to(device) for it in SCHEMES}
        share_weights([models[package, it] for it in SCHEMES])
        weights = nn.ModuleList(models[package, it] for it in SCHEMES).parameters()
        optimizers[package] = torch.optim.AdamW(weights, lr=1e-6, fused=True)

    def step(package: str, scheme: str) -> None:
        model = models[package, scheme]
        loss_of(model, ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizers[package].step()
        model.zero_grad()

    saved = {name: saved_bytes(model, ids) for name, model in models.items()}
    times = interleaved({" ".join(name): partial(step, *name) for name in models}, rounds, device)
    print(f"\nTraining at d = {width}: our standard step takes {statistics.median(times['ours standard']):.2f} s")
    print(f"  {'ours / attn-res, standard':28}{ratio(times['ours standard'], times['attn-res standard'])}")
    for package, scheme in models:
        if scheme != "standard":
            step_ratio = ratio(times[f"{package} {scheme}"], times[f"{package} standard"])
            memory = saved[package, scheme] / saved[package, "standard"]
            print(f"  {f'{package} {scheme}':28}{step_ratio}, saved activations {memory:.2f}×", flush=True)


def decoding(width: int, rounds: int, device: torch.device) -> None:
    ids = torch.randint(VOCABULARY, (1, PROMPT), device=device)
    models = {it: ours(it, width).to(device) for it in SCHEMES}
    share_weights(list(models.values()))
    times = interleaved({name: partial(it.generate, ids, NEW_TOKENS) for name, it in models.items()}, rounds, device)
    print(f"\nDecoding at d = {width}: {1e3 * statistics.median(times['standard']) / NEW_TOKENS:.1f} ms a token")
    for scheme in SCHEMES[1:]:
        print(f"  {scheme:28}{ratio(times[scheme], times['standard'])}", flush=True)


def main(
    widths: tuple[int, ...] = (256, 1024),
    parts: tuple[Literal["training", "decoding"], ...] = ("training", "decoding"),
    device: str = "auto",
    rounds: int = 15,
) -> None:
    where = choose_device(device)
    print(f"{hardware(where)}; {SUBLAYERS} sublayers; median and quartiles of {rounds} interleaved rounds")
    for width in widths:
        for part in parts:
            {"training": training, "decoding": decoding}[part](width, rounds, where)


if __name__ == "__main__":
    tyro.cli(main)
