"""Which edits each kind of ablation runs, and where their results go."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError, require_count
from attnres_lens.hooks.ablation import edits
from attnres_lens.hooks.ablation.batches import BatchTrials
from attnres_lens.hooks.ablation.edits import EdgeEstimates, Removal, Replacement
from attnres_lens.hooks.ablation.passes import MixingEdit
from attnres_lens.schema import EMBED

#: An index into the array of results.
ResultIndex = tuple[int, ...]


@dataclass(frozen=True)
class AblationPlan:
    """An array of results that is yet to be filled."""

    labels: dict[str, list[str]]
    """The array's dimensions, each with its labels."""
    edits: dict[ResultIndex, MixingEdit]
    """The edit for each cell that is to be run."""
    known: dict[str, np.ndarray] = field(default_factory=dict)
    """Variables of the same shape that need no run."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(labels) for labels in self.labels.values())

    def name_of(self, cell: ResultIndex) -> str:
        """Return a cell's name for a message, such as `mlp.2 ← attn.0`."""
        return " ← ".join(labels[index] for labels, index in zip(self.labels.values(), cell, strict=True))


def plan_sources_or_blocks(trials: BatchTrials, record: xr.Dataset, by: str, how: Replacement) -> AblationPlan:
    """Plan to remove each source, or each block, from all readers. A model without blocks has its layers as such."""
    if by == "source":
        owners = record["source"].values.tolist()
    else:
        layers = [f"layer.{layer}" if layer >= 0 else EMBED for layer in record["source_layer"].values]
        owners = trials.wiring.blocks or layers
    names = list(dict.fromkeys(owners))
    planned: dict[ResultIndex, MixingEdit] = {}
    weights = []
    stand_ins = trials.stand_ins(how)
    for column, name in enumerate(names):
        members = [index for index, owner in enumerate(owners) if owner == name]
        if how == "renormalise":
            edit = MixingEdit(reader=partial(edits.without_block, column))
        else:
            edit = MixingEdit(sources={index: stand_ins[index] for index in members})
        planned[(column,)] = edit
        # A block's first source has the block's weight, and every reader that sees the block sees it.
        weighed_sources = members[:1] if trials.wiring.blocks else members
        weights.append(float(record["mixing"].isel(source=weighed_sources).mean()))
    return AblationPlan({by: names}, planned, {"weight": np.array(weights)})


def plan_edges(
    trials: BatchTrials, record: xr.Dataset, how: Replacement, exact: int | Sequence[tuple[str, str]]
) -> AblationPlan:
    """Estimate every edge, and plan to run those that `exact` counts or lists."""
    has_larger_blocks = how == "renormalise" and record.sizes["block"] < record.sizes["source"]
    column_dim = "block" if has_larger_blocks else "source"
    readers, columns = record["reader"].values.tolist(), record[column_dim].values.tolist()
    removal = Removal(how, trials.stand_ins(how))
    estimates = trials.edge_estimates(removal, len(columns))
    if isinstance(exact, Sequence):
        cells = _listed_edges(estimates, readers, columns, exact)
    else:
        require_count("exact", exact, least=0)
        cells = _strongest_edges(estimates)[:exact]
    planned: dict[ResultIndex, MixingEdit] = {
        (row, column): MixingEdit(reader=partial(edits.without_edge, row, column, removal)) for row, column in cells
    }
    known = {"estimate": estimates.loss_change, "weight": estimates.weight}
    return AblationPlan({"reader": readers, column_dim: columns}, planned, known)


def plan_alphas(trials: BatchTrials) -> AblationPlan:
    """Plan one pass with uniform weights, and one with each reader's weights frozen at their mean over tokens."""
    uniform = MixingEdit(reader=edits.with_uniform_alpha)
    frozen = MixingEdit(reader=partial(edits.with_fixed_alpha, trials.mean_alphas()))
    return AblationPlan({"alpha": ["uniform", "frozen"]}, {(0,): uniform, (1,): frozen})


def _cells_with_a_value(values: np.ndarray) -> list[tuple[int, int]]:
    return [(row, column) for row, column in np.argwhere(~np.isnan(values)).tolist()]


def _listed_edges(
    estimates: EdgeEstimates, readers: list[str], columns: list[str], pairs: Sequence[tuple[str, str]]
) -> list[tuple[int, int]]:
    removable = {
        (readers[row], columns[column]): (row, column) for row, column in _cells_with_a_value(estimates.weight)
    }
    for pair in pairs:
        if not isinstance(pair, Sequence) or tuple(pair) not in removable:
            raise InputError(f"{pair!r} is not an edge that can be removed, such as {list(removable)[-1]}.")
    return [removable[reader, column] for reader, column in pairs]


def _strongest_edges(estimates: EdgeEstimates) -> list[tuple[int, int]]:
    """Order the edges by taking in turn the one with the largest estimate, and the largest part of an input.

    Estimates alone would not do. A norm ignores scale, so a part that is most of its reader has an estimate near 0.
    """
    removable = _cells_with_a_value(estimates.size)

    def largest_first(values: np.ndarray) -> list[tuple[int, int]]:
        magnitudes = np.nan_to_num(abs(values))
        return sorted(removable, key=lambda cell: -magnitudes[cell])

    turns = zip(largest_first(estimates.loss_change), largest_first(estimates.size), strict=True)
    return list(dict.fromkeys(cell for turn in turns for cell in turn))
