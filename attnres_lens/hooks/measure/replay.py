"""Replay: running a training pass again, in a pass of ours, so that the training itself needs no hook inside it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.calls import Call, tensors
from attnres_lens.hooks.core.model_state import RandomState, accelerators_of
from attnres_lens.hooks.core.tensors import all_tensors, gradient_carrier
from attnres_lens.hooks.measure.collecting import Collector
from attnres_lens.hooks.measure.gradients import LossScale
from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.probing import own_pass, with_input_gradient


def outputs_of(output: Any) -> list[Tensor]:
    """Return the tensors that a model has returned, in an order that is the same each time."""
    return [tensor for _, tensor in tensors(output)] or list(all_tensors(output))


def _is_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length")


class KeptCall:
    """A copy of a model's call, with the autocast that it ran under."""

    def __init__(self, call: Call) -> None:
        kwargs = {name: value for name, value in call.kwargs.items() if not _is_cache(value)}
        self.call = replace(call, kwargs=kwargs).map(lambda tensor: tensor.detach().clone())
        self._device_type = call.main.device.type
        is_on = torch.amp.is_autocast_available(self._device_type) and torch.is_autocast_enabled(self._device_type)
        self._autocast_dtype = torch.get_autocast_dtype(self._device_type) if is_on else None

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Enter that autocast again."""
        dtype = self._autocast_dtype
        with torch.autocast(self._device_type, dtype, enabled=dtype is not None, cache_enabled=False):
            yield


class Replay:
    """All that is needed to run one training pass again: its call, its random draws and its outputs' gradients.

    The loss need not be known, since the gradients that it sent into the model's outputs are sent in again.

    Args:
        model: The model, without wrappers.
        call: Its call, before it has run.
        witnesses: Parameters whose gradients in the replay are to be kept, as `witness_gradients`.
    """

    def __init__(self, model: nn.Module, call: Call, witnesses: Sequence[Tensor] = ()) -> None:
        if any(map(_is_cache, (*call.args, *call.kwargs.values()))):
            raise InputError("A pass that writes to a cache cannot be replayed. Pass replay=False, or probe=.")
        self.witness_gradients: dict[Tensor, Tensor] = {}
        self._witnesses = witnesses
        self.kept = KeptCall(call)
        self._model = model
        self._modes = {module: module.training for module in model.modules()}
        self._random_state = RandomState(accelerators_of(model))
        self._gradients: dict[int, Tensor] = {}
        self._feed_other_outputs: set[int] = set()

    def see_outputs(self, outputs: list[Tensor]) -> None:
        """Note the outputs that feed others, as logits feed a loss. Their gradients include those others' share."""
        waiting = [output.grad_fn for output in outputs if output.grad_fn is not None]
        edges = set()
        while waiting:
            for edge in waiting.pop().next_functions:
                if edge[0] is not None and edge not in edges:
                    edges.add(edge)
                    waiting.append(edge[0])
        carriers = map(gradient_carrier, outputs)
        self._feed_other_outputs = {
            place for place, carrier in enumerate(carriers) if (carrier.grad_fn, carrier.output_nr) in edges
        }

    def see_gradient(self, place: int, grad: Tensor) -> None:
        """Keep the gradient of the output at this place."""
        self._gradients[place] = grad.detach().clone()

    def run(
        self, collector: Collector, embedding: list[nn.Parameter], mask: Tensor | None, scale: LossScale, compiled: bool
    ) -> Measurement:
        """Measure the pass, and leave the model as it was.

        Args:
            collector: Of this model.
            embedding: Its embedding's parameters, which may be frozen.
            mask: Which tokens are real, if the user has said so apart from the call.
            scale: The factor that was on the loss.
            compiled: Let compiled functions run, which is safe if none of them calls a hooked module.
        """
        call = with_input_gradient(self.kept.call.map(torch.clone))
        with own_pass(self._model, embedding, as_in_training=True, compiled=compiled), collector.attached():
            with self._as_it_was(), self.kept.autocast():
                forward_pass = collector.begin(call, mask=mask, may_skip=not compiled)
                outputs = outputs_of(self._model(*call.args, **call.kwargs))
                collector.end()
            forward_pass.loss_scale = scale
            if self._gradients and forward_pass.earliest_source is not None:
                self._send_back(outputs, forward_pass.earliest_source)
            collector.release(forward_pass)
        return forward_pass.measurement()

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        now = {module: module.training for module in self._modes}
        self._random_state.restore()
        try:
            for module, mode in self._modes.items():
                module.training = mode
            yield
        finally:
            for module, mode in now.items():
                module.training = mode

    def _send_back(self, outputs: list[Tensor], earliest_source: Tensor) -> None:
        seeds = {gradient_carrier(outputs[place]): place for place in self._gradients if outputs[place].requires_grad}
        grads = [self._gradients[place].reshape(carrier.shape) for carrier, place in seeds.items()]
        with ExitStack() as hooks:
            for (carrier, place), grad in zip(seeds.items(), grads, strict=True):
                if place in self._feed_other_outputs:
                    hooks.enter_context(carrier.register_hook(lambda _, whole=grad: whole))
            found = torch.autograd.grad(list(seeds), [*self._witnesses, earliest_source], grads, allow_unused=True)
        pairs = zip(self._witnesses, found, strict=False)
        self.witness_gradients = {witness: grad for witness, grad in pairs if grad is not None and not grad.is_sparse}
