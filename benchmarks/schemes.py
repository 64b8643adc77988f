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
    """Build our model with the given scheme and width."""
    shape = {"n_layers": SUBLAYERS // 2, "d_model": width, "n_heads": width // HEAD_WIDTH, "block_size": BLOCK_SIZE}
    return Transformer(ModelConfig(residual=scheme, tie_embeddings=True, **shape))


def theirs(scheme: str, width: int) -> nn.Module:
    """Build the same shape with the `attn-res` package."""
    heads = dict.fromkeys(("n_heads", "n_kv_heads"), width // HEAD_WIDTH)
    mode = AttnResMode("none" if scheme == "standard" else scheme)
    shape = {"d_model": width, "n_layers": SUBLAYERS, "vocab_size": VOCABULARY, "n_blocks": SUBLAYERS // BLOCK_SIZE}
    return AttnResTransformer(TransformerConfig(attn_res_mode=mode, **shape, **heads))


def share_weights(models: list[nn.Module]) -> None:
    """Give all `models` the first one's large matrices, so that six fit in memory at once."""
    large = {name: weight for name, weight in models[0].named_parameters(remove_duplicate=False) if weight.ndim == 2}
    for model in models[1:]:
        for name, parameter in large.items():
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, parameter)


def loss_of(model: nn.Module, ids: Tensor) -> Tensor:
    """Return the mean next-token loss of `model` on `ids`."""
    return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def saved_bytes(model: nn.Module, ids: Tensor) -> int:
    """Count the bytes that autograd keeps for the backward pass, without the weights. A storage counts once."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        return kept.setdefault(tensor.untyped_storage().data_ptr(), tensor.detach())

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss_of(model, ids)
    total = sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)
    kept.clear()
    return total


def training(width: int, rounds: int, device: torch.device) -> None:
    """Time the step of `attnres-lens train`: forward, backward, clipping and fused AdamW."""
    ids = torch.randint(VOCABULARY, BATCH, device=device)
    models, optimizers = {}, {}
    for package, make in {"ours": ours, "attn-res": theirs}.items():
        own_models = {(package, scheme): make(scheme, width).to(device) for scheme in SCHEMES}
        share_weights(list(own_models.values()))
        models |= own_models
        weights = nn.ModuleList(own_models.values()).parameters()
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
    """Time the generation of one sequence under each of our schemes."""
    ids = torch.randint(VOCABULARY, (1, PROMPT), device=device)
    models = {scheme: ours(scheme, width).to(device) for scheme in SCHEMES}
    share_weights(list(models.values()))
    cases = {scheme: partial(model.generate, ids, NEW_TOKENS) for scheme, model in models.items()}
    times = interleaved(cases, rounds, device)
    print(f"\nDecoding at d = {width}: {1e3 * statistics.median(times['standard']) / NEW_TOKENS:.1f} ms a token")
    for scheme in SCHEMES[1:]:
        print(f"  {scheme:28}{ratio(times[scheme], times['standard'])}", flush=True)


def main(
    widths: tuple[int, ...] = (256, 1024),
    parts: tuple[Literal["training", "decoding"], ...] = ("training", "decoding"),
    device: str = "auto",
    rounds: int = 15,
) -> None:
    """Run each part of the benchmark at each width."""
    where = choose_device(device)
    print(f"{hardware(where)}; {SUBLAYERS} sublayers; median and quartiles of {rounds} interleaved rounds")
    for width in widths:
        for part in parts:
            {"training": training, "decoding": decoding}[part](width, rounds, where)


if __name__ == "__main__":
    tyro.cli(main)
