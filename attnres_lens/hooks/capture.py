"""One look at a model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.core.inputs import Inputs, find_tokenizer, prepare
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.discovery.resolution import declared, resolve
from attnres_lens.hooks.measure import provenance
from attnres_lens.hooks.measure.meter import Options
from attnres_lens.hooks.measure.probing import probe
from attnres_lens.hooks.measure.summary import summarise, warn_of
from attnres_lens.hooks.measure.transfer import to_host


@torch.inference_mode(False)
def capture(
    model: nn.Module,
    inputs: Inputs,
    *,
    per_token: bool = False,
    tokenizer: Any = None,
    grads: bool = True,
    tokens: int = 256,
    seed: int = 0,
    loss: Callable[[Any, Any], Tensor] | None = None,
    wiring: Wiring | None = None,
) -> xr.Dataset:
    """Measure a model on one input, in eval mode, on its own device and in its own dtype.

    The model's weights, `.grad`, modes, buffers and hooks, and the random state, are left as they were.

    Args:
        inputs: Text or a list of texts, token ids, a tensor, or a mapping of the model's keyword arguments.
        per_token: Also keep each sampled token's mixing matrix, with its id, text and position.
        tokenizer: Anything with `encode` and `decode`; by default the model's own.
        grads: Take gradients of the loss.
        tokens: How many tokens, at most, the mixing matrix is solved on. Magnitudes use every real token.
        seed: Chooses those tokens.
        loss: `loss(output, inputs)`, with `inputs` as tensors on the model's device. By default the mean next-token
            loss, or the model's own if `inputs` has `labels`.
        wiring: The readers and sources; by default they are found by measurement.
    """
    model = unwrap(model)
    tokenizer = find_tokenizer(model, inputs) if tokenizer is None else tokenizer
    options = Options(per_token=per_token, tokenizer=tokenizer, grads=grads, tokens=tokens, seed=seed, loss=loss)
    wiring = declared(model, wiring)
    batch = prepare(model, inputs, tokenizer)
    reading = probe(model, batch, resolve(model, batch.call, wiring), options)
    reading = replace(reading, arrays=to_host(reading.arrays | {"fingerprint": parameters.fingerprint(model)})())
    record = summarise(
        reading, options, provenance.describe(model, options, provenance.describe_data(batch.call, inputs))
    )
    warn_of(record, reading.width)
    return record


@torch.inference_mode(False)
def find_wiring(model: nn.Module, inputs: Inputs, *, tokenizer: Any = None, wiring: Wiring | None = None) -> Wiring:
    """The full table of readers and sources that `capture` would use. It prints as code that can be pasted back."""
    model = unwrap(model)
    wiring = declared(model, wiring)
    return resolve(model, prepare(model, inputs, tokenizer).call, wiring)
