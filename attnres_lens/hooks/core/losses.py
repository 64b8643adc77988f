"""The loss that gradients and ablations are of, when the user gives none."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.calls import Call, pick
from attnres_lens.hooks.core.tensors import at_least_float32

IGNORED = -100


@dataclass(frozen=True)
class Batch:
    """An input that has been checked, so that using it again needs no look at its values."""

    call: Call
    given: Any
    """The inputs as a `loss=` function receives them."""
    targets: Tensor | None
    """The token that the logits at each place should predict."""
    largest_target: int


def targets_of(model: nn.Module, call: Call, labels: Tensor | None) -> Tensor | None:
    """Return what each place should predict: the next token or, in a masked language model, its own."""
    labels = None if labels is None else torch.atleast_2d(labels).long()
    if is_encoder_decoder(model):
        decoder_ids = call.kwargs.get("decoder_input_ids")
        if labels is not None or decoder_ids is None:
            return labels
        mask = call.kwargs.get("decoder_attention_mask")
        return _successors(decoder_ids, None if mask is None else mask != 0, None)
    ids = call.ids
    labels = ids if labels is None else labels
    if ids is None or labels is None or labels.shape != ids.shape:
        return None
    if _is_masked_language_model(model):
        return labels.long() if call.mask is None else labels.long().masked_fill(~call.mask, IGNORED)
    return _successors(labels, call.mask, call.restarts)


def _is_masked_language_model(model: nn.Module) -> bool:
    """Such a model may have been subclassed, or lie inside a wrapper such as PEFT's."""
    classes = {type(module) for module in model.modules()}
    return any(base.__name__.endswith("ForMaskedLM") for cls in classes for base in cls.__mro__)


def is_encoder_decoder(model: nn.Module) -> bool:
    """Return whether the model's configuration says that it has two stacks."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True


def _successors(labels: Tensor, real: Tensor | None, restarts: Tensor | None) -> Tensor:
    """Return each token's successor, which is ignored unless both are real tokens of one document."""
    targets = labels.long().roll(-1, dims=1)
    targets[:, -1] = IGNORED
    if real is not None:
        targets = targets.masked_fill(~(real & real.roll(-1, dims=1)), IGNORED)
    if restarts is not None:
        targets = targets.masked_fill(restarts.roll(-1, dims=1), IGNORED)
    return targets


def default_loss(output: Any, batch: Batch) -> Tensor:
    """Return the model's own loss if it was given labels, or else the mean cross-entropy of the batch's targets."""
    own = getattr(output, "loss", None)
    if batch.call.kwargs.get("labels") is not None and isinstance(own, Tensor):
        return own
    return next_token_loss(output, batch)


def logits_of(output: Any) -> Tensor | None:
    """Return the logits among a model's outputs."""
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", pick(output, ()))


def next_token_loss(output: Any, batch: Batch, reduction: str = "mean") -> Tensor:
    """Return the cross-entropy of the batch's targets, or raise an error that shows a call which works."""
    logits, targets = logits_of(output), batch.targets
    if targets is not None and logits is not None and logits.shape[:-1] == (len(targets), 1) != targets.shape:
        raise InputError(
            "Gradients and ablations need a loss, and this model gives the logits of the last position only, as "
            "nanoGPT does without targets. Give it targets and take its own loss: al.capture(model, "
            '{"idx": ids[:, :-1], "targets": ids[:, 1:].contiguous()}, loss=lambda output, inputs: output[1]). '
            "Or capture with grads=False (--no-grads)."
        )
    fits = targets is not None and logits is not None and logits.shape[:-1] in (targets.shape, (targets.numel(),))
    if targets is None or logits is None or not fits or batch.largest_target >= logits.shape[-1]:
        raise InputError(
            "Gradients and ablations need a loss, and this model gives no next-token logits as [batch, pos, vocab]. "
            "Pass loss=lambda output, inputs: ..., or capture with grads=False (--no-grads)."
        )
    if batch.largest_target < 0:
        raise InputError(
            "The next-token loss needs a sequence of at least two tokens. Give more, or grads=False (--no-grads)."
        )
    scores = at_least_float32(logits).flatten(0, -2)
    return F.cross_entropy(scores, targets.flatten().to(logits.device), ignore_index=IGNORED, reduction=reduction)
