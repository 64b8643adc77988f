"""The function `ablate`, which finds the sources, blocks and edges that the loss depends on."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
import xarray as xr
from torch import nn

from attnres_lens.errors import InputError, LensWarning
from attnres_lens.hooks.ablation import edits
from attnres_lens.hooks.ablation.batches import BatchTrials
from attnres_lens.hooks.ablation.edits import Replacement
from attnres_lens.hooks.ablation.passes import MixingEdit
from attnres_lens.hooks.ablation.plans import AblationPlan, plan_alphas, plan_edges, plan_sources_or_blocks
from attnres_lens.hooks.ablation.trials import SequenceLoss
from attnres_lens.hooks.capture import capture, find_wiring
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.core.inputs import Inputs, prepare
from attnres_lens.hooks.core.losses import Batch
from attnres_lens.hooks.core.saved_state import attributes_kept
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.documents import CorpusBatches, Documents, StoredDocuments, is_corpus
from attnres_lens.schema import ABLATION, listed

AblatedPart = Literal["source", "block", "edge", "alpha"]


@torch.inference_mode(False)
def ablate(
    model: nn.Module,
    inputs: Inputs | Documents,
    by: AblatedPart = "source",
    *,
    how: Replacement = "zero",
    exact: int | Sequence[tuple[str, str]] = 16,
    tokenizer: Any = None,
    loss: SequenceLoss | None = None,
    wiring: Wiring | None = None,
    stack: str | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
) -> xr.Dataset:
    """Take away one part of the mixing at a time, and measure how the loss changes. The model is left as it was.

    Args:
        model: Any model that `capture` takes, except one that FSDP has sharded.
        inputs: Text, token ids, a tensor, the model's keyword arguments, or a corpus, as in `capture`.
        by: "source" or "block" removes each of those from all readers. In a model without blocks, each layer counts
            as one. "edge" removes one source from one reader. "alpha" makes all weights uniform in one pass, and
            freezes them at their means in another.
        how: What takes the part's place: "zero", or its "mean" over tokens. With "renormalise", the softmax is
            taken over the other blocks.
        exact: Which edges are run; all of them get a first-order `estimate`. Give a list of (reader, source) pairs,
            or a number. That many are then chosen, in turn by the largest estimate and by the largest part of a
            reader's input.
        tokenizer: Anything with `encode` and `decode`. By default it is the model's own.
        loss: `loss(output, inputs)`, as in `capture`. If it returns one value for each sequence, there are intervals.
        wiring: The readers and sources. By default they are found by measurement.
        stack: Of an encoder-decoder, the "encoder" or the "decoder", which is the default.
        batch_size: Read `inputs` as a corpus, with this many documents in a pass.
        max_length: Cut a corpus's documents to this many tokens.

    Returns:
        A dataset with each part's `loss_change`, its 95% interval and its `weight`, and the unedited `loss`.
        By source, `output_change` also says how much each later source changes.

    Example:
        >>> result = al.ablate(model, ["One text.", "And another."], by="source", how="mean")
        >>> result["loss_change"].idxmax()  # the source that matters most
    """
    _check_arguments(by, how, loss)
    model = unwrap(model)
    if sharding.is_sharded(model):
        raise InputError("A model that is sharded by FSDP cannot be ablated. Load its checkpoint in one process.")
    first_input: Any = inputs
    reading: dict[str, Any] = {"tokenizer": tokenizer}
    if is_corpus(inputs, batch_size, max_length):
        inputs = StoredDocuments(inputs)  # an ablation goes through them up to four times
        corpus = CorpusBatches(model, inputs, tokenizer, batch_size, max_length)
        first_input = corpus.first_ids
        reading = {"tokenizer": corpus.tokenizer, "batch_size": batch_size, "max_length": max_length}
    wiring = find_wiring(model, first_input, tokenizer=tokenizer, wiring=wiring, stack=stack)
    _check_model_allows(wiring, by, how)
    record = capture(model, inputs, grads=False, wiring=wiring, **reading)

    def batches() -> Iterable[Batch]:
        if isinstance(inputs, StoredDocuments):
            return CorpusBatches(model, inputs, **reading)
        return [prepare(model, first_input, tokenizer)]

    with attributes_kept(model):
        return _ablate(BatchTrials(model, wiring, batches, loss), record, by, how, exact)


def _ablate(
    trials: BatchTrials,
    record: xr.Dataset,
    by: AblatedPart,
    how: Replacement,
    exact: int | Sequence[tuple[str, str]],
) -> xr.Dataset:
    """Plan the edits, run them and label the results. `record` is that of the unedited model."""
    has_unexplained_reader = (record["unexplained"] > 3 * record["unexplained_limit"]).any()
    # A record also explains a stream that goes through norms, but an edit cannot rebuild that from the sources.
    carries_sources = any(reader.carries for reader in trials.wiring.readers)
    is_explained = not (has_unexplained_reader or carries_sources)
    edits_readers = by in ("edge", "alpha") or how == "renormalise"
    if edits_readers:
        if not is_explained:
            raise InputError(
                "The sources do not explain every reader as their plain weighted sum, so only whole sources can be "
                "taken away. Use by='source' or by='block'."
            )
        trials.first.require_separate_readers()

    if by == "edge":
        plan = plan_edges(trials, record, how, exact)
    elif by == "alpha":
        plan = plan_alphas(trials)
    else:
        plan = plan_sources_or_blocks(trials, record, by, how)

    values = _run(plan, trials, is_explained) | plan.known
    _warn_of_missing(plan, values["loss_change"])
    return _labelled(values, plan, record).assign_attrs(by=by, how="" if by == "alpha" else how)


def _check_arguments(by: str, how: str, loss: Any) -> None:
    for name, value, choices in (("by", by, get_args(AblatedPart)), ("how", how, get_args(Replacement))):
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
    if loss is not None and not callable(loss):
        raise InputError(f"loss must be a function of (output, inputs); got {type(loss).__name__}.")


def _check_model_allows(wiring: Wiring, by: AblatedPart, how: Replacement) -> None:
    if (by == "alpha" or how == "renormalise") and not wiring.softmax:
        raise InputError("This model has no alpha: its mixing is not a softmax. Use how='zero' or 'mean'.")
    if by == "alpha" and how != "zero":
        raise InputError("by='alpha' removes nothing, so it takes no how=.")
    n_blocks = len(set(wiring.blocks or ()))
    if by == "source" and how == "renormalise" and n_blocks < len(wiring.sources):
        raise InputError("A source shares its block's weight, so it cannot be renormalised alone. Use by='block'.")


def _run(plan: AblationPlan, trials: BatchTrials, is_explained: bool) -> dict[str, Any]:
    """Run every edit of the plan, and an empty one if the readers can be rebuilt. A cell without an edit stays NaN."""
    empty = [MixingEdit(reader=edits.rebuilt)] if is_explained else []
    outcome = trials.run([*plan.edits.values(), *empty])
    mean, low, high = np.full((3, *plan.shape), np.nan)
    for cell, change in zip(plan.edits, outcome.loss_changes, strict=False):
        mean[cell], low[cell], high[cell] = change
    values = {
        "loss_change": mean,
        "loss_change_low": low,
        "loss_change_high": high,
        "loss": outcome.loss,
        "n_sequences": outcome.n_sequences,
        "rounding": outcome.loss_changes[-1].mean if is_explained else np.nan,
    }
    if list(plan.labels) == ["source"]:
        (count,) = plan.shape
        values["output_change"] = np.where(np.tri(count, dtype=bool), np.nan, outcome.output_changes[:count])
    return values


def _warn_of_missing(plan: AblationPlan, loss_change: np.ndarray) -> None:
    missing = [plan.name_of(cell) for cell in plan.edits if np.isnan(loss_change[cell])]
    if missing:
        warnings.warn(
            f"There is no value for {listed(missing)}: the loss is not finite, a coefficient that the edit needs "
            "cannot be known in this dtype, or the wiring's tap is on a copy that the stream does not use.",
            LensWarning,
            stacklevel=5,
        )


def _labelled(values: dict[str, Any], plan: AblationPlan, record: xr.Dataset) -> xr.Dataset:
    """Return the values as a dataset, with the coordinates and the origin of the unedited model's record."""
    variables = {}
    for name, quantity in ABLATION.items():
        if name in values:
            dims = quantity.dims or (tuple(plan.labels) if np.ndim(values[name]) else ())
            variables[name] = (dims, values[name], {"long_name": quantity.long_name, "definition": quantity.text})
    # An ablation's blocks may be layers, which the record's coordinates of blocks do not describe.
    shared_dims = {dim for dims, _, _ in variables.values() for dim in dims} - {"block"}
    shared_coords = {name: coord for name, coord in record.coords.items() if set(coord.dims) <= shared_dims}
    attrs = {
        "model": record.attrs["model"],
        "data": record.attrs["data"],
        "fingerprint": record["fingerprint"].item(),
        "sample_fingerprint": record["sample_fingerprint"].item(),
        "blocks": record["source_block"].values.tolist(),
    }
    return xr.Dataset(variables, {**plan.labels, **shared_coords}, attrs)
