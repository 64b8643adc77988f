"""A forward and backward pass of our own on a fixed input, which leaves the model as it was."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.compiling import exact_flex_attention
from attnres_lens.hooks.core.forward_errors import explain_forward_errors
from attnres_lens.hooks.core.losses import Batch, default_loss
from attnres_lens.hooks.core.model_state import attributes_kept, preserve_model_state
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.collecting import Collector
from attnres_lens.hooks.measure.fitting import needed_vectors
from attnres_lens.hooks.measure.forward_pass import ForwardPass
from attnres_lens.hooks.measure.gradients import ParameterGradient, WiredParameters
from attnres_lens.hooks.measure.logit_shares import follow_logit_scale, watching_head
from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.merging import merge
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.results import MeasuredModel
from attnres_lens.hooks.measure.solving import solved

#: Gradients of a mean loss underflow float16. The first of these factors that does not overflow is used.
FLOAT16_SCALES = (2.0**12, 2.0**6, 1.0, 2.0**-6)


def probe(
    model: nn.Module, batches: Sequence[Batch], wiring: Wiring, options: MeasureOptions, *, logits: bool = True
) -> MeasuredModel:
    """Measure the model in eval mode. The loss is the mean of the batches' losses.

    Args:
        model: The model, without wrappers.
        batches: The input, in parts that each take one pass.
        wiring: The full table of readers and sources.
        options: How to measure.
        logits: With `options.per_token`, also take each source's share of the predicted logit.
    """
    for scale in FLOAT16_SCALES:
        attempt = _Probe(model, wiring, options, scale, logits and options.per_token)
        measured = attempt.run(batches)
        # Only float16 makes the host wait here.
        if not attempt.is_scaled or not _overflowed(measured):
            break
    return measured


def _overflowed(measured: MeasuredModel) -> bool:
    return bool(measured.norms.overflow or measured.measurement.tokens.statistics["output_grad_rms"].isinf().any())


@contextmanager
def own_pass(
    model: nn.Module, embedding: list[nn.Parameter], *, as_in_training: bool = False, compiled: bool = False
) -> Iterator[None]:
    """Lend the model, as `preserve_model_state` does, to a pass whose gradient reaches the embedding."""
    with ExitStack() as stack:
        stack.enter_context(preserve_model_state(model, as_in_training=as_in_training, compiled=compiled))
        if not sharding.is_sharded(model):  # FSDP2 keeps its own account of attributes and of what is frozen
            stack.enter_context(attributes_kept(model))
            stack.enter_context(_thawed(embedding))
        yield


def with_input_gradient(call: Call) -> Call:
    """Return the call with a floating-point input that takes a gradient, since it may itself be the embedding."""
    main = call.main
    if not main.is_floating_point():
        return call
    return call.map(lambda tensor: tensor.detach().requires_grad_() if tensor is main else tensor)


class _Probe:
    """One try at measuring, with one loss scale for the case that the model computes in float16."""

    def __init__(self, model: nn.Module, wiring: Wiring, options: MeasureOptions, scale: float, logits: bool) -> None:
        self.is_scaled = False
        self._model, self._wiring, self._options, self._logits = model, wiring, options, logits
        self._float16_scale = scale
        self._collector = Collector(model, wiring, options)
        self._gradients: dict[Tensor, ParameterGradient] = {}

    @property
    def _scale(self) -> float | None:
        return self._float16_scale if self.is_scaled else None

    def run(self, batches: Sequence[Batch]) -> MeasuredModel:
        merged: list[Measurement] = []
        losses = []
        with sharding.reducing_every_pass(self._model):
            self._parameters = wired = WiredParameters(self._model, self._wiring, needed_vectors(self._wiring))
            self._trainable = [parameter for parameter in wired.everything if parameter.requires_grad]
            with own_pass(self._model, wired.by_source[0]), torch.set_grad_enabled(self._options.grads):
                for batch in batches:
                    measurement, loss = self._run_pass(batch, len(batches))
                    merged = [merge([*merged, measurement], self._options.tokens)]
                    losses.append(loss)
                for parameter in self._trainable:
                    if parameter.grad is not None:
                        self._gradients[parameter] = wired.reduce(parameter, parameter.grad, self._scale)
        known = [at_least_float32(loss) for loss in losses if loss is not None]
        return MeasuredModel(
            measurement=solved(merged[0], wired.vectors),
            norms=wired.norms(self._gradients, self._scale),
            queries=wired.queries(),
            loss=torch.stack(known).mean() if len(known) == len(losses) else None,
        )

    def _run_pass(self, batch: Batch, n_batches: int) -> tuple[Measurement, Tensor | None]:
        call = with_input_gradient(batch.call) if self._options.grads else batch.call
        flex = exact_flex_attention() if self._options.grads else nullcontext()
        with ExitStack() as hooks, flex:
            with explain_forward_errors(self._model, call), ExitStack() as unless_it_fails:
                unless_it_fails.enter_context(self._collector.attached())
                forward_pass, output = self._forward(call)
                hooks.enter_context(unless_it_fails.pop_all())
            loss = _loss(output, batch, self._options)
            del output
            if self._options.grads and loss is not None:
                self._backward(forward_pass, loss, n_batches)
            self._collector.release(forward_pass)
        measurement = forward_pass.measurement()
        return measurement, None if loss is None else loss.detach()

    def _forward(self, call: Call) -> tuple[ForwardPass, Any]:
        forward_pass = self._collector.begin(call)
        with watching_head(self._model, forward_pass) if self._logits else nullcontext():
            output = self._model(*call.args, **call.kwargs)
        self._collector.end()
        with forward_pass.guarded():
            follow_logit_scale(forward_pass, output)
        return forward_pass, output

    def _backward(self, forward_pass: ForwardPass, loss: Tensor, n_batches: int) -> None:
        self.is_scaled |= torch.float16 in forward_pass.dtypes
        factor = (self._scale or 1.0) / n_batches
        forward_pass.loss_scale = None if factor == 1 else factor
        if sharding.is_sharded(self._model):  # FSDP2 refuses `autograd.grad`, and every rank must go on
            (loss * factor).backward()
        elif forward_pass.fault is None:
            self._differentiate(loss * factor, forward_pass.earliest_source, keep_whole=n_batches > 1)

    def _differentiate(self, loss: Tensor, earliest_source: Tensor | None, keep_whole: bool) -> None:
        """Take each gradient as it arrives. With one batch, only its norm is kept, and no second copy of the model."""

        def take(parameter: Tensor, grad: Tensor | None) -> Tensor | None:
            if grad is None:
                return None
            # Some layers write a part of their gradient straight into `.grad`.
            total = grad if parameter.grad is None else grad + parameter.grad
            if keep_whole:
                parameter.grad = total.clone()
            else:
                parameter.grad = None
                self._gradients[parameter] = self._parameters.reduce(parameter, total, self._scale)
            return None if grad.is_sparse else grad.new_zeros(()).expand_as(grad)

        targets = [*self._trainable, *([] if earliest_source is None else [earliest_source])]
        with ExitStack() as hooks:
            for parameter in self._trainable:
                hooks.enter_context(parameter.register_hook(partial(take, parameter)))
            if targets:
                torch.autograd.grad(loss, targets, allow_unused=True)


def _loss(output: Any, batch: Batch, options: MeasureOptions) -> Tensor | None:
    if options.loss is None:
        try:
            return default_loss(output, batch)
        except InputError:
            if options.grads:
                raise
            return None  # magnitudes need no loss
    loss = options.loss(output, batch.given)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"loss= must return a tensor with one value; got {got}.")
    if options.grads and not loss.requires_grad:
        raise InputError("What loss= returns has no gradient. Compute it from the model's output, or pass grads=False.")
    return loss.reshape(())


def order_of_taps(model: nn.Module, call: Call, wiring: Wiring, options: MeasureOptions) -> list[int]:
    """Return how many sources are made before each reader, from a pass in eval mode, which skips no layer."""
    collector = Collector(model, wiring, replace(options, grads=False))
    with sharding.reducing_every_pass(model), own_pass(model, []), torch.no_grad(), collector.attached():
        forward_pass = collector.begin(call)
        model(*call.args, **call.kwargs)
        collector.end()
    n_seen = forward_pass.measurement().n_seen
    assert n_seen is not None
    return n_seen


@contextmanager
def _thawed(embedding: list[nn.Parameter]) -> Iterator[None]:
    """A frozen embedding would leave the outputs before the first trainable layer without gradients."""
    frozen = [parameter for parameter in embedding if parameter.is_floating_point() and not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
