"""`ablate`: which sources, blocks and edges the loss depends on."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import torch
import xarray as xr
from torch import nn
from tqdm.auto import tqdm

from attnres_lens.errors import InputError, LensWarning, require_count
from attnres_lens.hooks.ablation import edits
from attnres_lens.hooks.ablation.edits import How
from attnres_lens.hooks.ablation.passes import Edit
from attnres_lens.hooks.ablation.trials import Loss, Trials
from attnres_lens.hooks.capture import capture, find_wiring
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.core.inputs import Inputs, prepare
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.schema import ABLATION, EMBED, listed

By = Literal["source", "block", "edge", "alpha"]
QUIET_SECONDS = 5


@dataclass(frozen=True)
class Plan:
    """An array of results, and the edit for each cell that is to be run."""

    labels: dict[str, Any]
    edits: dict[tuple[int, ...], Edit]
    known: dict[str, np.ndarray]


@torch.inference_mode(False)
def ablate(
    model: nn.Module,
    inputs: Inputs,
    by: By = "source",
    *,
    how: How = "zero",
    exact: int | Sequence[tuple[str, str]] = 16,
    tokenizer: Any = None,
    loss: Loss | None = None,
    wiring: Wiring | None = None,
) -> xr.Dataset:
    """The change in loss when one part of the mixing at a time is taken away. The model is left as it was.

    Args:
        by: Remove each "source" or "block" from all readers, or each "edge" from one. A model without blocks has
            its layers taken as such. "alpha" makes all weights uniform, and freezes them at their means.
        how: Put "zero" in its place, or its "mean" over tokens; or "renormalise" the softmax over the other blocks.
        exact: For edges, all get a first-order `estimate`. This many are then run, in turn by the largest
            estimate and the largest part of a reader's input; or else the (reader, source) pairs that are listed.
        loss: As in `capture`. If it gives one value for each sequence, there are intervals.
    """
    for name, value, kind in (("by", by, By), ("how", how, How)):
        if value not in get_args(kind):
            raise InputError(f"{name} must be one of {', '.join(get_args(kind))}; got {value!r}.")
    if loss is not None and not callable(loss):
        raise InputError(f"loss must be a function of (output, inputs); got {type(loss).__name__}.")
    model = unwrap(model)
    if sharding.is_sharded(model):
        raise InputError("A model that is sharded by FSDP cannot be ablated. Load its checkpoint in one process.")
    wiring = find_wiring(model, inputs, tokenizer=tokenizer, wiring=wiring)
    _check(wiring, by, how)
    record = capture(model, inputs, tokenizer=tokenizer, grads=False, wiring=wiring)
    trials = Trials(model, wiring, prepare(model, inputs, tokenizer), loss)
    is_explained = not (record["unexplained"] > 3 * record["unexplained_limit"]).any()
    if by in ("edge", "alpha") or how == "renormalise":
        if not is_explained:
            raise InputError("The sources do not explain every reader, so only whole sources can be taken away.")
        trials.require_separate_readers()
    if by == "edge":
        plan = _edges(trials, record, how, exact)
    else:
        plan = _alphas(trials) if by == "alpha" else _wholes(trials, record, by, how)

    changes = np.full((*map(len, plan.labels.values()), 3), np.nan)
    for cell, edit in tqdm(plan.edits.items(), unit="edit", delay=QUIET_SECONDS, leave=False, disable=None):
        changes[cell] = trials.change(edit)
    values = dict(zip(("loss_change", "loss_change_low", "loss_change_high"), np.moveaxis(changes, -1, 0), strict=True))
    rounding = trials.change(Edit(reader=edits.rebuilt))[0] if is_explained else np.nan
    values |= plan.known | {"loss": trials.loss, "rounding": rounding, "n_sequences": trials.n_sequences}
    result = _labelled(values, plan, record, {"by": by, "how": "" if by == "alpha" else how})
    if lost := [cell for cell in plan.edits if np.isnan(changes[cell][0])]:
        names = (" ← ".join(it[at] for it, at in zip(plan.labels.values(), cell, strict=True)) for cell in lost)
        warnings.warn(
            f"There is no value for {listed(names)}: the loss is not finite, a coefficient that the edit needs cannot "
            "be known in this dtype, or the wiring's tap is on a copy that the stream does not use.",
            LensWarning,
            stacklevel=3,
        )
    return result


def _check(wiring: Wiring, by: By, how: How) -> None:
    if (by == "alpha" or how == "renormalise") and not wiring.softmax:
        raise InputError("This model has no alpha: its mixing is not a softmax. Use how='zero' or 'mean'.")
    if by == "alpha" and how != "zero":
        raise InputError("by='alpha' removes nothing, so it takes no how=.")
    if by == "source" and how == "renormalise" and len(set(wiring.blocks or ())) < len(wiring.sources):
        raise InputError("A source shares its block's weight, so it cannot be renormalised alone. Use by='block'.")


def _wholes(trials: Trials, record: xr.Dataset, by: str, how: How) -> Plan:
    layers = [f"layer.{it}" if it >= 0 else EMBED for it in record["source_layer"].values]
    owners = record["source"].values.tolist() if by == "source" else trials.wiring.blocks or layers
    names = list(dict.fromkeys(owners))
    planned, weight = {}, []
    for column, name in enumerate(names):
        members = [index for index, owner in enumerate(owners) if owner == name]
        means = {it: trials.sources[it].mean(dim=0) for it in members}
        replaced = means if how == "mean" else {index: torch.zeros_like(it) for index, it in means.items()}
        planned[column,] = Edit(reader=partial(edits.without_block, column)) if how == "renormalise" else Edit(replaced)
        # A block's first source is seen by every reader that sees the block.
        weight.append(float(record["mixing"].isel(source=members[0] if trials.wiring.blocks else members).mean()))
    return Plan({by: names}, planned, {"weight": np.array(weight)})  # type: ignore[arg-type]


def _edges(trials: Trials, record: xr.Dataset, how: How, exact: int | Sequence[tuple[str, str]]) -> Plan:
    by_block = how == "renormalise" and record.sizes["block"] < record.sizes["source"]
    labels = {it: record[it].values.tolist() for it in ("reader", "block" if by_block else "source")}
    readers, columns = labels.values()
    rows = [edits.first_order(*it, how, len(columns)) for it in zip(trials.readings, trials.gradients(), strict=True)]
    estimate, weight, size = torch.stack(rows, dim=1).numpy()
    if isinstance(exact, Sequence):
        known = {(readers[row], columns[column]): (row, column) for row, column in np.argwhere(~np.isnan(weight))}
        if unknown := [it for it in exact if not isinstance(it, Sequence) or tuple(it) not in known]:
            raise InputError(f"{unknown[0]!r} is not an edge that can be removed, such as {list(known)[-1]}.")
        cells = [known[it[0], it[1]] for it in exact]
    else:
        require_count("exact", exact, least=0)
        # A norm ignores scale, so a part that is most of its reader has an estimate near 0. Size gets every other pick.
        removable = list(map(tuple, np.argwhere(~np.isnan(size))))
        orders = (sorted(removable, key=np.nan_to_num(-abs(it)).__getitem__) for it in (estimate, size))
        cells = list(dict.fromkeys(cell for pair in zip(*orders, strict=True) for cell in pair))[:exact]
    planned = {it: Edit(reader=partial(edits.without_edge, int(it[0]), int(it[1]), how)) for it in cells}
    return Plan(labels, planned, {"estimate": estimate, "weight": weight})  # type: ignore[arg-type]


def _alphas(trials: Trials) -> Plan:
    means = {it.index: it.alpha.nanmean(dim=0) for it in trials.readings if edits.has_choice(it)}
    planned = {(at,): Edit(reader=partial(edits.with_alpha, it)) for at, it in enumerate((None, means))}
    return Plan({"alpha": ["uniform", "frozen"]}, planned, {})  # type: ignore[arg-type]


def _labelled(values: dict[str, Any], plan: Plan, record: xr.Dataset, settings: dict[str, str]) -> xr.Dataset:
    variables = {
        name: (
            list(plan.labels) if np.ndim(values[name]) else [],
            values[name],
            {"long_name": it.long_name, "definition": it.text},
        )
        for name, it in ABLATION.items()
        if name in values
    }
    shared = {name: it for name, it in record.coords.items() if set(it.dims) <= set(plan.labels) - {"block"}}
    attrs = {name: record.attrs[name] for name in ("model", "data")} | {"fingerprint": record["fingerprint"].item()}
    attrs["blocks"] = record["source_block"].values.tolist()
    return xr.Dataset(variables, plan.labels | shared, attrs | settings)
