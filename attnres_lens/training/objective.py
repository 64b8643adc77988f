"""What a training step minimises, and what it does to keep a mixture of experts balanced."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from attnres_lens.training import experts
from attnres_lens.training.architecture import Architecture
from attnres_lens.training.job import TrainingJob


class Objective:
    """The objective is the next-token loss, with the auxiliary loss of a mixture of experts that has one.

    The two are reported apart, so that `loss` means the same in every run. Only a model that is trained from an
    architecture is balanced: tuning leaves the routers of a pretrained one alone.

    Args:
        job: What is trained.
        model: The job's model, on `device` and without wrappers.
        device: This process's device.
    """

    def __init__(self, job: TrainingJob, model: nn.Module, device: torch.device) -> None:
        self._config = job.train
        self._options: dict[str, Any] = {}
        self._layers: list[experts.ExpertLayer] = []
        self._loads: dict[experts.ExpertLayer, Tensor] = {}
        self._bias_rate = 0.0
        if isinstance(job.model, Architecture):
            self._options = job.model.forward_options(device)
            self._layers = experts.expert_layers(model)
            self._bias_rate = job.model.bias_rate
        self._aux_weight = experts.aux_weight(model) if self._layers else None

    def backward(self, model: nn.Module, windows: Tensor) -> dict[str, Tensor]:
        """Take the gradients on this process's `windows`, and return the scalars to log, which cover all processes."""
        options = self._options | ({"output_router_logits": True} if self._aux_weight else {})
        with (
            torch.autocast(windows.device.type, torch.bfloat16, enabled=self._config.bfloat16),
            experts.watch_choices(self._layers) as choices,
        ):
            output = model(windows[:, :-1], **options)
            losses = {"loss": _token_losses(output, windows).mean()}
        total = losses["loss"]
        if self._aux_weight:
            losses["aux_loss"] = output.aux_loss
            total = total + self._aux_weight * output.aux_loss
        with _sums_in_fixed_order() if self._layers and windows.is_cpu else nullcontext():
            total.backward()

        scalars = {name: _mean_over_ranks(loss.detach()) for name, loss in losses.items()}
        self._loads = {layer: experts.total_load(layer, chosen) for layer, chosen in choices.items()}
        if self._loads:
            peaks = [load.max() / load.float().mean() for load in self._loads.values()]
            scalars["max_expert_load"] = torch.stack(peaks).max()
        return scalars

    def balance(self) -> None:
        """Update the routers' biases by the load of the latest batch. It belongs with the optimizer's step."""
        for layer, load in self._loads.items():
            if layer.bias is not None:
                experts.shift_bias(layer.bias, load, self._bias_rate)

    @torch.no_grad()
    def mean_loss(self, model: nn.Module, windows: Tensor) -> float:
        """Return the mean next-token loss on `windows`, in float32 and without any auxiliary loss."""
        batches = windows.split(self._config.batch_size)
        losses = [_token_losses(model(batch[:, :-1], **self._options), batch) for batch in batches]
        return float(torch.cat(losses).mean())


def _token_losses(output: Any, windows: Tensor) -> Tensor:
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none")


def _mean_over_ranks(value: Tensor) -> Tensor:
    if not dist.is_initialized():
        return value
    share = value / dist.get_world_size()
    dist.all_reduce(share)
    return share


@contextmanager
def _sums_in_fixed_order() -> Iterator[None]:
    """Keep threads from adding up a token's gradients from its experts in whichever order they finish.

    That order changes the rounding, and a resumed run would then drift away from an unbroken one.
    """
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
