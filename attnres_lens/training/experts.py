"""The routed experts of a transformers model: counting the parameters that a token uses, and balancing the load.

transformers computes an auxiliary loss only when asked to, and never updates a router's bias. Both are done here.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from attnres_lens.errors import InputError

#: What transformers calls the bias that shifts a router's choice of experts, and not their weights.
BIAS_NAMES = ("e_score_correction_bias", "expert_bias")
#: Where a causal language model keeps the weight of its auxiliary loss.
AUX_WEIGHT_NAMES = ("router_aux_loss_coef", "aux_loss_coef")


@dataclass(frozen=True, eq=False)
class ExpertLayer:
    """This stands for the routed experts of one sublayer, which transformers keeps in one module."""

    module: nn.Module
    n_experts: int
    bias: Tensor | None
    """The router's bias for each expert, if it has one."""


def expert_layers(model: nn.Module) -> list[ExpertLayer]:
    """Return the model's routed experts, layer by layer. Shared experts take every token, and are not among them."""
    layers = []
    for path, module in model.named_modules():
        class_name = type(module).__name__
        if not class_name.endswith("Experts") or class_name.endswith("SharedExperts"):
            continue
        n_experts = getattr(module, "num_experts", None) or len(next(module.parameters()))
        owner = model.get_submodule(path.rpartition(".")[0])
        biases = [tensor for name, tensor in owner.state_dict().items() if name.endswith(BIAS_NAMES)]
        bias = next((bias for bias in biases if bias.numel() == n_experts), None)
        layers.append(ExpertLayer(module, n_experts, bias))
    return layers


@contextmanager
def watch_choices(layers: list[ExpertLayer]) -> Iterator[dict[ExpertLayer, Tensor]]:
    """Yield a table that a forward pass fills with the experts that each layer's tokens chose, as [token, choice].

    A layer is missing from it if its experts are not called with those choices.
    """
    choices: dict[ExpertLayer, Tensor] = {}

    def keep(layer: ExpertLayer, _module: nn.Module, args: tuple, kwargs: dict) -> None:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Tensor) and not argument.is_floating_point():
                choices[layer] = argument

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.module.register_forward_pre_hook(partial(keep, layer), with_kwargs=True))
        yield choices


def count_idle_parameters(model: Any, ids: Tensor) -> int:
    """Count the parameters of the experts that one token does not choose, by running the model on `ids`."""
    layers = expert_layers(model)
    with watch_choices(layers) as choices, torch.no_grad():
        model(ids, use_cache=False)
    n_idle = 0
    for layer in layers:
        n_chosen = choices[layer].shape[-1] if layer in choices else getattr(model.config, "num_experts_per_tok", None)
        if n_chosen is None:
            raise InputError(f"Cannot tell how many experts a token uses in {type(layer.module).__name__}.")
        per_expert = sum(parameter.numel() for parameter in layer.module.parameters()) // layer.n_experts
        n_idle += (layer.n_experts - n_chosen) * per_expert
    return n_idle


def aux_weight(model: nn.Module) -> float | None:
    """Return the weight of the model's auxiliary loss, or None if transformers has no such loss for this model."""
    names = [name for name in AUX_WEIGHT_NAMES if hasattr(model, name)]
    return (getattr(model, names[0]) or 0.0) if names else None


def total_load(layer: ExpertLayer, choices: Tensor) -> Tensor:
    """Return how many tokens each expert got, over all processes."""
    load = torch.bincount(choices.flatten(), minlength=layer.n_experts)
    if dist.is_initialized():
        dist.all_reduce(load)
    return load


def shift_bias(bias: Tensor, load: Tensor, rate: float) -> None:
    """Raise by `rate` the bias of each expert whose load is below the mean, and lower that of each above it.

    This is the rule of DeepSeek-V3 (arXiv:2412.19437), which balances experts without a term in the loss.
    """
    direction = torch.sign(load.sum() - len(load) * load)
    bias.add_(direction.view_as(bias), alpha=rate)
