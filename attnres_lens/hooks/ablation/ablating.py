"""The function `ablate`, which finds the sources, blocks and edges that the loss depends on."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
import xarray as xr
from torch import nn
from tqdm.auto import tqdm

from attnres_lens.errors import InputError, LensWarning
from attnres_lens.hooks.ablation import edits
from attnres_lens.hooks.ablation.edits import Replacement
from attnres_lens.hooks.ablation.passes import MixingEdit
from attnres_lens.hooks.ablation.plans import AblationPlan, plan_alphas, plan_edges, plan_sources_or_blocks
from attnres_lens.hooks.ablation.trials import AblationTrials, SequenceLoss
from attnres_lens.hooks.capture import capture, find_wiring
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.core.inputs import Inputs, prepare
from attnres_lens.hooks.core.model_state import attributes_kept
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.schema import ABLATION, listed

AblatedPart = Literal["source", "block", "edge", "alpha"]
SECONDS_BEFORE_PROGRESS_BAR = 5


@torch.inference_mode(False)
def ablate(
    model: nn.Module,
    inputs: Inputs,
    by: AblatedPart = "source",
    *,
    how: Replacement = "zero",
    exact: int | Sequence[tuple[str, str]] = 16,
    tokenizer: Any = None,
    loss: SequenceLoss | None = None,
    wiring: Wiring | None = None,
    stack: str | None = None,
) -> xr.Dataset:
    """Take away one part of the mixing at a time, and measure how the loss changes. The model is left as it was.

    Args:
        model: Any model that `capture` takes, except one that FSDP has sharded.
        inputs: Text, token ids, a tensor, or the model's keyword arguments, as in `capture`.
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

    Returns:
        A dataset with each part's `loss_change`, its 95% interval and its `weight`, and the unedited `loss`.

    Example:
        >>> result = al.ablate(model, ["One text.", "And another."], by="source", how="mean")
        >>> result["loss_change"].idxmax()  # the source that matters most
    """
    _check_arguments(by, how, loss)
    model = unwrap(model)
    if sharding.is_sharded(model):
        raise InputError("A model that is sharded by FSDP cannot be ablated. Load its checkpoint in one process.")
    wiring = find_wiring(model, inputs, tokenizer=tokenizer, wiring=wiring, stack=stack)
    _check_model_allows(wiring, by, how)
    record = capture(model, inputs, tokenizer=tokenizer, grads=False, wiring=wiring)
    with attributes_kept(model):
        trials = AblationTrials(model, wiring, prepare(model, inputs, tokenizer), loss)
        return _ablate(trials, record, by, how, exact)


def _ablate(
    trials: AblationTrials,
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
        trials.require_separate_readers()

    if by == "edge":
        plan = plan_edges(trials, record, how, exact)
    elif by == "alpha":
        plan = plan_alphas(trials)
    else:
        plan = plan_sources_or_blocks(trials, record, by, how)

    values: dict[str, Any] = _run(plan, trials) | plan.known
    values["loss"] = trials.loss
    values["n_sequences"] = trials.n_sequences
    values["rounding"] = trials.loss_change(MixingEdit(reader=edits.rebuilt)).mean if is_explained else np.nan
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


def _run(plan: AblationPlan, trials: AblationTrials) -> dict[str, np.ndarray]:
    """Run every edit of the plan. A cell without one stays NaN."""
    mean, low, high = np.full((3, *plan.shape), np.nan)
    progress = tqdm(plan.edits.items(), unit="edit", delay=SECONDS_BEFORE_PROGRESS_BAR, leave=False, disable=None)
    for cell, edit in progress:
        mean[cell], low[cell], high[cell] = trials.loss_change(edit)
    return {"loss_change": mean, "loss_change_low": low, "loss_change_high": high}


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
            dims = list(plan.labels) if np.ndim(values[name]) else []
            variables[name] = (dims, values[name], {"long_name": quantity.long_name, "definition": quantity.text})
    # An ablation's blocks may be layers, which the record's coordinates of blocks do not describe.
    shared_dims = set(plan.labels) - {"block"}
    shared_coords = {name: coord for name, coord in record.coords.items() if set(coord.dims) <= shared_dims}
    attrs = {
        "model": record.attrs["model"],
        "data": record.attrs["data"],
        "fingerprint": record["fingerprint"].item(),
        "sample_fingerprint": record["sample_fingerprint"].item(),
        "blocks": record["source_block"].values.tolist(),
    }
    return xr.Dataset(variables, {**plan.labels, **shared_coords}, attrs)
