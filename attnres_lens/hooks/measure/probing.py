"""One forward and backward pass of our own on a fixed input, which leaves the model as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import parameters, sharding
from attnres_lens.hooks.core.forward_errors import explain_forward_errors
from attnres_lens.hooks.core.inputs import Batch, default_loss
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.meter import Meter, Options, Reading, with_arrays

#: Gradients of a mean loss underflow float16. The first of these factors that does not overflow is used.
FLOAT16_SCALES = (2.0**12, 2.0**6, 1.0, 2.0**-6)


def probe(model: nn.Module, batch: Batch, wiring: Wiring, options: Options) -> Reading:
    device = batch.call.main.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    in_float16 = autocast == torch.float16 or any(it.dtype == torch.float16 for it in model.parameters())
    scales = FLOAT16_SCALES if in_float16 and options.grads else (1.0,)
    for scale in scales:
        reading = _probe(model, batch, wiring, options, scale)
        # Only float16 makes the host wait here.
        if scale == scales[-1] or not reading.arrays["overflow"]:
            break
    return with_arrays(reading, overflow=False)


def _probe(model: nn.Module, batch: Batch, wiring: Wiring, options: Options, scale: float) -> Reading:
    factor = None if scale == 1 else scale
    meter, call = Meter(model, wiring, options, factor), batch.call
    groups = parameters.by_source(model, wiring)
    queries = set(parameters.query_parameters(model, wiring))
    wanted = [*(it for group in groups for it in group), *queries]
    wanted = [it for it in dict.fromkeys(wanted) if it.requires_grad]
    sharded = sharding.is_sharded(model)
    grads: dict[Tensor, Tensor | None] = {}
    with preserve_model_state(model), torch.set_grad_enabled(options.grads), ExitStack() as stack:
        stack.enter_context(sharding.own_gradients(model) if sharded else _thawed(groups[0]))
        stack.enter_context(meter.attached())
        if options.per_token:
            stack.enter_context(meter.watching_head())
        if options.grads and (main := call.main).is_floating_point():
            call = call.map(lambda it: it.detach().requires_grad_() if it is main else it)
        meter.begin(call)
        with explain_forward_errors(model, call):
            output = model(*call.args, **call.kwargs)
        embedding = meter.embedding
        meter.end(output)
        loss = _loss(output, batch, options)
        del output
        if options.grads and loss is not None and sharded:  # FSDP2 refuses `autograd.grad`
            (loss * scale).backward()
            grads = {it: it.grad for it in model.parameters()}
        elif options.grads and loss is not None and meter.fault is None:
            grads = _gradients(loss * scale, wanted, queries, embedding)
    found = parameters.gradients(model, wiring, grads.get, factor)
    if loss is not None:
        found["loss"] = at_least_float32(loss.detach())
    reading = meter.read()
    found["overflow"] = found["overflow"] | reading.arrays["all/output_grad_rms"].isinf().any().to(
        found["overflow"].device
    )
    return with_arrays(reading, **found)


def _gradients(
    loss: Tensor, wanted: list[nn.Parameter], whole: set[nn.Parameter], embedding: Tensor | None
) -> dict[Tensor, Tensor | None]:
    """A matrix's gradient is cut to its row norms as it arrives, so that no second copy of the model is ever held."""
    rows: dict[Tensor, Tensor | None] = {}

    def reduce(parameter: Tensor, grad: Tensor | None) -> Tensor | None:
        if grad is None or grad.is_sparse:
            return None
        rows[parameter] = parameters.row_norms(grad)
        return grad.new_zeros(()).expand_as(grad)

    with ExitStack() as hooks:
        for parameter in wanted:
            if parameter.ndim > 1 and parameter not in whole:
                hooks.enter_context(parameter.register_hook(partial(reduce, parameter)))
        targets = [*wanted, *([embedding] if embedding is not None and embedding.requires_grad else [])]
        grads = torch.autograd.grad(loss, targets, allow_unused=True)
    return dict(zip(targets, grads[: len(wanted)], strict=False)) | rows


def _loss(output: Any, batch: Batch, options: Options) -> Tensor | None:
    if options.loss is None:
        with suppress(*(() if options.grads else (InputError,))):
            return default_loss(output, batch)
        return None
    loss = options.loss(output, batch.given)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"loss= must return a tensor with one value; got {got}.")
    if options.grads and not loss.requires_grad:
        raise InputError("What loss= returns has no gradient. Compute it from the model's output, or pass grads=False.")
    return loss.reshape(())


@contextmanager
def _thawed(embedding: list[nn.Parameter]) -> Iterator[None]:
    """A frozen embedding would leave the outputs before the first trainable layer without gradients."""
    frozen = [it for it in embedding if it.is_floating_point() and not it.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
