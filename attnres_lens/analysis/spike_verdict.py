"""Where a loss spike, or the first value that is not finite, began."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from attnres_lens.analysis.run_history import Finding, at_step_text
from attnres_lens.analysis.selection import Run, group
from attnres_lens.analysis.spike_rule import LEVEL_WINDOW, NOISE_WINDOW, UPDATE, Spike
from attnres_lens.analysis.step_history import between, watched_steps
from attnres_lens.schema import EMBED, listed
from attnres_lens.spike_schema import BATCH, HEAD, OTHER, SPIKES

#: A jump of the weights is looked for in this many steps before the last loss that was well.
LOOK_BACK = 8
#: No more steps than this are searched, however seldom the loss was logged.
MAX_SEARCHED = 512
#: Of several parts that jump at once, one is named only if it jumped this many times as far as the next.
CLEAR_LEAD = 4
#: A smaller update counts as this large, so that weights which stood still have a level.
LEAST_UPDATE = 1e-7

NOT_TOLD = "The evidence does not tell where it began"


@dataclass(frozen=True)
class Verdict:
    """Where a spike began, which is empty if that is not known, and the sentences that say why."""

    where: str
    text: str


@dataclass(frozen=True)
class Jump:
    """The first update before a spike in which any weights moved much further than usual."""

    step: int
    ratios: dict[str, float]
    """For each part that jumped, its update over its level. The largest comes first."""


def part_text(part: str) -> str:
    """Return a part's name for a sentence."""
    return {HEAD: "the head", OTHER: "the parameters outside the sources and the head"}.get(part, part)


def place_spike(run: Run, spike: Spike, last_step: int | None) -> Verdict:
    """Return where a spike of the loss began, from what the run knew up to `last_step`."""
    first_searched = max(spike.step_before - LOOK_BACK, spike.step - MAX_SEARCHED)
    rows = watched_steps(run, first_searched - NOISE_WINDOW, spike.step - 1)
    if rows is None:
        return Verdict("", _between_records(run, spike, last_step))
    updates = rows["update_ratio"].load()
    jump = _first_jump(updates, first_searched)
    if jump is not None:
        return _blame_weights(run, spike, jump)
    is_known = updates.notnull()
    is_complete = (is_known | ~is_known.any("step")).all("part") & is_known.any("part")  # a tied head has no update
    known_steps = updates["step"].values[is_complete.values]
    if len(known_steps) <= UPDATE.least_history or not np.isin([spike.step_before, spike.step - 1], known_steps).all():
        return Verdict("", f"{NOT_TOLD}: too few of the updates before it are known.")
    if spike.is_lone:
        reason = "It came from the batch: no weights jumped before it, and the next steps are well."
        return Verdict(BATCH, reason + _worst_sequence(run, spike.step))
    if spike.is_lone is None:
        return Verdict(
            "", f"{NOT_TOLD}: no weights jumped before it, and the loss of the steps around it is not known."
        )
    return Verdict("", f"{NOT_TOLD}: no weights jumped before it, and yet it lasted for more than one batch.")


def _first_jump(updates: xr.DataArray, first_step: int) -> Jump | None:
    steps, parts = updates["step"].values, updates["part"].values.tolist()
    sizes = np.maximum(updates.values, LEAST_UPDATE)
    for row in np.flatnonzero(steps >= first_step):
        ratios = {}
        # Only a size above all recent ones can be a jump: an embedding's sample may move in one step out of ten.
        recent = np.fmax.reduce(sizes[max(0, row - LEVEL_WINDOW) : row], initial=0)
        for column in np.flatnonzero(sizes[row] > recent):
            earlier = sizes[:row, column][np.isfinite(sizes[:row, column])].tolist()
            if UPDATE.is_spike(earlier, min(float(sizes[row, column]), 1 / LEAST_UPDATE)):
                ratios[parts[column]] = float(sizes[row, column] / np.median(earlier[-LEVEL_WINDOW:]))
        if ratios:
            return Jump(int(steps[row]), dict(sorted(ratios.items(), key=lambda pair: -pair[1])))
    return None


def _blame_weights(run: Run, spike: Spike, jump: Jump) -> Verdict:
    first, *others = jump.ratios
    ratio, when = jump.ratios[first], at_step_text(jump.step)
    # A sublayer's norm and query count as `other`, so that part jumps a little whenever a whole sublayer does.
    rivals = [part for part in others if part != OTHER and jump.ratios[part] * CLEAR_LEAD > ratio]
    if rivals:
        names = listed([first, *rivals])
        return Verdict(
            "", f"{NOT_TOLD}: the weights of {names} jumped together{when}, up to {ratio:,.0f}× as far as usual."
        )
    if spike.is_lone and jump.step < spike.step - 1:
        return Verdict("", f"{NOT_TOLD}: it lasted one batch, but the weights of {part_text(first)} had jumped{when}.")
    name = part_text(first)
    shared = ", which the head may share," if first == EMBED and _is_tied(run) else ""
    text = f"It began in {name}{shared or ','} where the weights moved {ratio:,.0f}× as far as usual{when}."
    return Verdict(first, text)


def _is_tied(run: Run) -> bool:
    depth = group(run, "depth")
    return depth is not None and bool(depth["source_tied"].values[0])


def _record_of(run: Run, step: int) -> xr.Dataset | None:
    records = group(run, SPIKES)
    records = None if records is None else between(records, step, step)
    return records.isel(step=0) if records is not None and records.sizes["step"] else None


def _worst_sequence(run: Run, step: int) -> str:
    record = _record_of(run, step)
    if record is None or record["worst_sequence"].values[0] < 0:
        return ""
    row, loss = record["worst_sequence"].values[0], record["worst_sequence_loss"].values[0]
    return f" Its worst sequence is in row {row}, with a loss of {loss:.3g}."


def _between_records(run: Run, spike: Spike, last_step: int | None) -> str:
    """Say which source's output changed most from the record before a spike to the first one since."""
    advice = "Record with spikes=True to learn where such a spike begins."
    depth = group(run, "depth")
    if depth is None or "step" not in depth.dims:
        return advice
    steps = between(depth, None, last_step)["step"].values
    before, after = np.searchsorted(steps, spike.step_before, side="right") - 1, np.searchsorted(steps, spike.step)
    if before < 0 or after == len(steps):
        return advice
    sizes = depth["output_rms"].isel(step=[before, after]).sel(stat="median").values
    with np.errstate(all="ignore"):
        ratios = sizes[1] / sizes[0]
        changes = abs(np.log(ratios))
    if not np.isfinite(changes).any():
        return advice
    most = int(np.where(np.isfinite(changes), changes, -1).argmax())
    return (
        f"Between the records at steps {steps[before]:,} and {steps[after]:,}, the output of "
        f"{depth['source'].values[most]} changed most, to {ratios[most]:.3g}× its size. That is no proof. {advice}"
    )


def first_non_finite(run: Run, last_step: int | None) -> Finding | None:
    """Return the first watched step whose loss or gradient was not finite, with the place where that began."""
    rows = watched_steps(run, None, last_step)
    if rows is None:
        return None
    bad_loss, bad_gradient = np.isinf(rows["loss"].values), np.isinf(rows["model_grad_norm"].values)
    if not (bad_loss | bad_gradient).any():
        return None
    row = int((bad_loss | bad_gradient).argmax())
    step = int(rows["step"][row])
    verdict = _place_non_finite(run, rows.isel(step=slice(max(0, row - 1), row + 1)), step)
    what = "loss" if bad_loss[row] else "gradient"
    return Finding(
        "non_finite", step, verdict.where, np.nan, f"The {what} was first not finite at step {step:,}. {verdict.text}"
    )


def _place_non_finite(run: Run, rows: xr.Dataset, step: int) -> Verdict:
    """`rows` has the step, and the one before it if there is one."""
    parts, record = rows["part"].values, _record_of(run, step)
    broken = parts[np.isinf(rows["update_ratio"].values[0])] if rows.sizes["step"] == 2 else []
    if len(broken) == 1:
        return Verdict(broken[0], f"It began in the weights of {part_text(broken[0])}, with the update before.")
    if record is not None:
        sources = record["source"].values[~np.isfinite(record["output_rms"].sel(stat="max").values)]
        if sources.size:
            return Verdict(sources[0], f"In a replay of that batch, it began in the output of {sources[0]}.")
        if np.isinf(record["loss"]):
            return Verdict(HEAD, "In a replay of that batch every source is finite, so it began at the head.")
    elif not np.isfinite(rows["loss"].values[-1]):
        return Verdict("", f"{NOT_TOLD}: there is no record of that batch.")
    has_bad_gradient = np.isinf(rows["grad_norm"].values[-1]) & (parts != OTHER)
    if np.isinf(rows["loss"].values[-1]) or has_bad_gradient.sum() == _n_with_gradient(rows):
        return Verdict("", f"{NOT_TOLD}: the model's outputs are finite. Look at how the loss is computed from them.")
    deepest = parts[has_bad_gradient][-1] if has_bad_gradient.any() else OTHER
    return Verdict(deepest, f"The outputs are finite, and the backward pass met it first in {part_text(deepest)}.")


def _n_with_gradient(rows: xr.Dataset) -> int:
    """Return how many of the sources and the head have a gradient in the last row."""
    return int(rows["grad_norm"].isel(step=-1).drop_sel(part=OTHER).count())
