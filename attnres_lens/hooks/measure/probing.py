"""A forward and backward pass of our own on a fixed input, which leaves the model as it was."""

from collections.abc import Iterable, Iterator, Sized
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
from attnres_lens.hooks.core.losses import IGNORED, Batch, default_loss, logits_of
from attnres_lens.hooks.core.model_state import RandomState, accelerators_of, preserve_model_state
from attnres_lens.hooks.core.saved_state import attributes_kept
from attnres_lens.hooks.core.tensors import at_least_float32, map_tensors
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.collecting import Collector
from attnres_lens.hooks.measure.corpus_totals import CorpusTotals, GradientSum
from attnres_lens.hooks.measure.fitting import needed_vectors
from attnres_lens.hooks.measure.forward_pass import ForwardPass
from attnres_lens.hooks.measure.gradients import WiredParameters
from attnres_lens.hooks.measure.logit_shares import follow_logit_scale, watching_head
from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.median_tokens import MedianTokens
from attnres_lens.hooks.measure.merging import merge
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.results import MeasuredModel
from attnres_lens.hooks.measure.solving import solved

#: Gradients of a mean loss underflow float16. The first of these factors that does not overflow is used.
FLOAT16_SCALES = (2.0**12, 2.0**6, 1.0, 2.0**-6)


def probe(
    model: nn.Module, batches: Iterable[Batch], wiring: Wiring, options: MeasureOptions, *, logits: bool = True
) -> MeasuredModel:
    """Measure the model in eval mode, as one pass over all the batches would. Memory does not grow with their number.

    Args:
        model: The model, without wrappers.
        batches: The input, in parts that each take one pass. Each part's loss counts by the tokens that it predicts.
        wiring: The full table of readers and sources.
        options: How to measure.
        logits: With `options.per_token`, also take each source's share of the predicted logit.
    """
    is_one_pass = isinstance(batches, Sized) and len(batches) == 1
    with sharding.reducing_every_pass(model):
        passes = _Passes(model, wiring, options, logits and options.per_token, is_one_pass)
        with _random_state_of_reader(model, batches) as reading, own_pass(model, passes.embedding):
            for batch in reading:
                passes.add(batch, 1 if is_one_pass else _loss_weight(batch, options))
    return passes.result()


@contextmanager
def _random_state_of_reader(model: nn.Module, batches: Iterable[Batch]) -> Iterator[Iterable[Batch]]:
    """Let a corpus draw random numbers as it would outside our passes, whose own draws are undone."""
    if isinstance(batches, Sized):  # they are all made already
        yield batches
        return
    accelerators, waiting = accelerators_of(model), iter(batches)
    state = RandomState(accelerators)

    def read() -> Batch | None:
        nonlocal state
        state.restore()
        batch = next(waiting, None)
        state = RandomState(accelerators)
        return batch

    yield iter(read, None)
    state.restore()


def _loss_weight(batch: Batch, options: MeasureOptions) -> int:
    """Return how many tokens the batch predicts. Where that says nothing about the loss, return how many it has."""
    n_targets = 0 if batch.targets is None else int((batch.targets != IGNORED).sum())
    if n_targets or (options.loss is None and batch.targets is not None):
        return n_targets
    return batch.call.main.numel() if batch.call.mask is None else int(batch.call.mask.sum())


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


class _Passes:
    """Runs one pass after another, and folds each into what the earlier ones gave."""

    def __init__(
        self, model: nn.Module, wiring: Wiring, options: MeasureOptions, logits: bool, is_one_pass: bool
    ) -> None:
        self._model, self._options, self._logits = model, options, logits
        self._collector = Collector(model, wiring, options)
        self._wired = WiredParameters(model, wiring, needed_vectors(wiring))
        self.embedding = self._wired.by_source[0]
        self._trainable = [parameter for parameter in self._wired.everything if parameter.requires_grad]
        self._gradients = GradientSum(self._wired, is_one_pass)
        self._merged: list[Measurement] = []
        self._for_medians = None if is_one_pass else MedianTokens()
        self._totals: CorpusTotals | None = None
        self._weighted_loss: Tensor | float | None = 0.0

    def add(self, batch: Batch, weight: int) -> None:
        """Measure one batch, whose loss has this weight."""
        for scale in FLOAT16_SCALES:
            self._gradients.begin(weight)
            with torch.set_grad_enabled(self._options.grads):
                forward_pass, loss = self._run(batch, scale, weight)
            measurement = replace(forward_pass.measurement(max(1, weight)), total_loss_weight=weight)
            # Only float16 makes the host wait here.
            if forward_pass.loss_scale is None or not self._has_overflowed(measurement):
                break
        self._gradients.accept()
        if self._options.by_document or self._for_medians is not None:
            totals = CorpusTotals.of(measurement.tokens, forward_pass.grid.position.flatten())
            self._totals = totals if self._totals is None else self._totals.joined(totals)
        if self._for_medians is not None:
            self._for_medians.add(measurement.tokens)
            measurement = replace(measurement, tokens=map_tensors(lambda rows: rows[:0], measurement.tokens))
        self._merged = [merge([*self._merged, measurement], self._options.tokens)]
        if loss is None or self._weighted_loss is None:
            self._weighted_loss = None
        else:
            self._weighted_loss = self._weighted_loss + weight * at_least_float32(loss)

    def result(self) -> MeasuredModel:
        """Solve what was merged."""
        (measurement,) = self._merged
        if self._for_medians is not None:
            measurement = replace(measurement, tokens=self._for_medians.values())
        if not measurement.total_loss_weight and self._options.grads:
            raise InputError(
                "The next-token loss needs a document of at least two tokens. Give more, or grads=False (--no-grads)."
            )
        loss, total_weight = self._weighted_loss, max(1, int(measurement.total_loss_weight))
        return MeasuredModel(
            measurement=solved(replace(measurement, total_loss_weight=total_weight), self._wired.vectors),
            norms=self._gradients.norms(total_weight),
            queries=self._wired.queries(),
            loss=loss / total_weight if isinstance(loss, Tensor) and measurement.total_loss_weight else None,
            totals=self._totals,
        )

    def _has_overflowed(self, measurement: Measurement) -> bool:
        return self._gradients.has_overflowed() or bool(measurement.tokens.statistics["output_grad_rms"].isinf().any())

    def _run(self, batch: Batch, float16_scale: float, weight: int) -> tuple[ForwardPass, Tensor | None]:
        call = with_input_gradient(batch.call) if self._options.grads else batch.call
        flex = exact_flex_attention() if self._options.grads else nullcontext()
        with ExitStack() as hooks, flex:
            with explain_forward_errors(self._model, call), ExitStack() as unless_it_fails:
                unless_it_fails.enter_context(self._collector.attached())
                forward_pass, output = self._forward(call)
                hooks.enter_context(unless_it_fails.pop_all())
            loss = _loss(output, batch, self._options) if weight else _loss_of_nothing(output)
            del output
            if self._options.grads and loss is not None:
                forward_pass.loss_scale = scale = float16_scale if torch.float16 in forward_pass.dtypes else None
                self._backward(forward_pass, loss * (scale or 1.0), scale)
            self._collector.release(forward_pass)
        return forward_pass, None if loss is None else loss.detach()

    def _forward(self, call: Call) -> tuple[ForwardPass, Any]:
        forward_pass = self._collector.begin(call)
        with watching_head(self._model, forward_pass) if self._logits else nullcontext():
            output = self._model(*call.args, **call.kwargs)
        self._collector.end()
        with forward_pass.guarded():
            follow_logit_scale(forward_pass, output)
        return forward_pass, output

    def _backward(self, forward_pass: ForwardPass, loss: Tensor, scale: float | None) -> None:
        if sharding.is_sharded(self._model):  # FSDP2 refuses `autograd.grad`, and every rank must go on
            loss.backward()
        elif forward_pass.fault is None:
            self._differentiate(loss, forward_pass.earliest_source, scale)
        for parameter in self._trainable:
            if parameter.grad is not None:
                self._gradients.take(parameter, parameter.grad, scale)
                parameter.grad = None

    def _differentiate(self, loss: Tensor, earliest_source: Tensor | None, scale: float | None) -> None:
        """Take each gradient as it arrives, so that they are never all in memory."""

        def take(parameter: Tensor, grad: Tensor | None) -> Tensor | None:
            if grad is None:
                return None
            # Some layers write a part of their gradient straight into `.grad`.
            total = grad if parameter.grad is None else grad + parameter.grad
            parameter.grad = None
            self._gradients.take(parameter, total, scale)
            return None if grad.is_sparse else grad.new_zeros(()).expand_as(grad)

        targets = [*self._trainable, *([] if earliest_source is None else [earliest_source])]
        with ExitStack() as hooks:
            for parameter in self._trainable:
                hooks.enter_context(parameter.register_hook(partial(take, parameter)))
            if targets:
                torch.autograd.grad(loss, targets, allow_unused=True)


def _loss_of_nothing(output: Any) -> Tensor | None:
    """Return the loss of a batch of one-token documents. Their gradients are zero, as they are beside longer ones."""
    logits = logits_of(output)
    return None if logits is None else at_least_float32(logits[..., :0]).sum()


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
