"""One look at a model: `capture` and `find_wiring`."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from attnres_lens.errors import InputError, LensWarning
from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.calls import Call, unwrap
from attnres_lens.hooks.core.inputs import Inputs, find_tokenizer, prepare
from attnres_lens.hooks.core.losses import is_encoder_decoder
from attnres_lens.hooks.core.media import is_media
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.discovery.resolution import declared, resolve
from attnres_lens.hooks.discovery.wiring_cache import remembered_wiring
from attnres_lens.hooks.measure import provenance
from attnres_lens.hooks.measure.complaints import complaints
from attnres_lens.hooks.measure.documents import CorpusBatches, Documents, is_corpus
from attnres_lens.hooks.measure.labelling import label
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.patches import PatchGrid
from attnres_lens.hooks.measure.probing import probe
from attnres_lens.hooks.measure.statistics import OwnStatistics, StatisticTable
from attnres_lens.hooks.measure.transfer import value_to_host
from attnres_lens.schema import listed

#: The layers of these packages have no backward pass.
NO_BACKWARD = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")


@torch.inference_mode(False)
def capture(
    model: nn.Module,
    inputs: Inputs | Documents,
    *,
    per_token: bool = False,
    tokenizer: Any = None,
    grads: bool = True,
    tokens: int = 256,
    seed: int = 0,
    loss: Callable[[Any, Any], Tensor] | None = None,
    wiring: Wiring | None = None,
    statistics: OwnStatistics | None = None,
    stack: str | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
) -> xr.Dataset:
    """Measure a model on one input or on a corpus, in eval mode, on its own device and in its own dtype.

    The model's weights, `.grad`, modes, buffers and hooks, and the random state, are left as they were.

        record = al.capture(model, "The quick brown fox.", statistics={"l1": lambda v: v.abs().mean(-1)})
        record["output_l1"].sel(stat="median")

    Args:
        model: Any `nn.Module`.
        inputs: Text or a list of texts, token ids, PIL images, waveforms, a tensor, or a mapping of the model's
            keyword arguments. Any other iterable of texts or of id sequences is a corpus, and is read once.
        per_token: Also keep each sampled token's mixing matrix, with its id, text and position.
        tokenizer: Anything with `encode` and `decode`; by default the model's own.
        grads: Take gradients of the loss.
        tokens: How many tokens, at most, the mixing matrix is solved on. Magnitudes use every real token.
        seed: Chooses those tokens.
        loss: `loss(output, inputs)`, with `inputs` as tensors on the model's device. By default the mean next-token
            loss, or the model's own if `inputs` has `labels`.
        wiring: The readers and sources; by default they are found by measurement.
        statistics: Functions from `[token, d]` to `[token]`, by name. Each adds the variables `input_NAME`,
            `output_NAME` and `output_grad_NAME`.
        stack: Of an encoder-decoder, the "encoder" or the "decoder", which is the default.
        batch_size: Read `inputs` as a corpus, with this many documents in a pass (8 by default). The record is that
            of one large batch, and memory does not grow with the corpus.
        max_length: Cut a corpus's documents to this many tokens. They are always cut to the model's context, and
            `attrs["data"]["cut"]` says how many were.
    """
    model = unwrap(model)
    corpus = None
    if is_corpus(inputs, batch_size, max_length):
        corpus = CorpusBatches(model, inputs, tokenizer, batch_size, max_length)
        inputs, tokenizer = corpus.first_ids, corpus.tokenizer
    tokenizer = find_tokenizer(model, inputs) if tokenizer is None else tokenizer
    # A model of images or sound has no default loss, unless it writes text.
    has_loss = loss is not None or is_encoder_decoder(model) or not is_media(model, inputs)
    options = MeasureOptions(
        per_token=per_token,
        tokenizer=tokenizer,
        grads=grads and has_loss and _passes_gradients(model),
        tokens=tokens,
        seed=seed,
        loss=loss,
        statistics=StatisticTable(statistics),
        by_document=True,
    )
    wiring = declared(model, wiring)
    batch = prepare(model, inputs, tokenizer) if corpus is None else corpus.first  # type: ignore[arg-type]
    wiring = _resolved(model, batch.call, wiring, stack)
    attrs = provenance.describe(model, options, provenance.describe_data(batch.call, inputs))
    patches = None if wiring.stack == "decoder" else PatchGrid.of(model, batch.call)
    if patches is not None and patches.rows * patches.columns * batch.call.batch <= tokens:
        # All patches are wanted, so the class token must not take the place of one.
        options = replace(options, tokens=tokens + patches.most_other_tokens * batch.call.batch)
    measured = value_to_host(probe(model, [batch] if corpus is None else corpus, wiring, options))()
    if corpus is not None:
        attrs["data"] = corpus.describe()
    for failure in measured.measurement.failed_statistics.values():
        raise InputError(failure)

    fingerprints = {
        "fingerprint": np.array(parameters.fingerprint(model), object),
        "sample_fingerprint": np.array(parameters.sample_fingerprint(model), object),
    }
    record = label(measured, options, fingerprints, attrs, patches)
    for complaint in complaints(record, measured.measurement, options).values():
        warnings.warn(complaint, LensWarning, stacklevel=3)
    return record


@torch.inference_mode(False)
def find_wiring(
    model: nn.Module,
    inputs: Inputs,
    *,
    tokenizer: Any = None,
    wiring: Wiring | None = None,
    stack: str | None = None,
) -> Wiring:
    """Return the full table of readers and sources that `capture` would use. It prints as code that can be pasted back.

    Args:
        model: Any `nn.Module`.
        inputs: Any input that the model takes, as in `capture`.
        tokenizer: For text; by default the model's own.
        wiring: Patterns to be filled in; by default everything is found by measurement.
        stack: Of an encoder-decoder, the "encoder" or the "decoder", which is the default.
    """
    model = unwrap(model)
    wiring = declared(model, wiring)
    return _resolved(model, prepare(model, inputs, tokenizer).call, wiring, stack)


def _passes_gradients(model: nn.Module) -> bool:
    """Return whether gradients go through all layers, and warn if not. They would be finite, and lack a part."""
    blocking = [name for name, module in model.named_modules() if type(module).__module__.startswith(NO_BACKWARD)]
    if blocking:
        message = f"No gradient goes through the quantised layers {listed(blocking)}, so all gradients are NaN."
        warnings.warn(f"{message} Pass grads=False to leave them out.", LensWarning, stacklevel=4)
    return not blocking


def _resolved(model: nn.Module, call: Call, wiring: Wiring | None, stack: str | None) -> Wiring:
    """Return the full wiring. One that was found by measurement is kept for later calls of the same form."""
    find = partial(resolve, model, call, wiring, stack)
    if wiring is not None:
        return find()
    # A single row does not show how several are laid out.
    form = str(stack), len(call.args), tuple(sorted(call.kwargs)), call.main.dtype, call.main.ndim, call.batch > 1
    return remembered_wiring(model, form, find)
