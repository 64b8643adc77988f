"""Where a loss spike, or the first value that is not finite, began."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from attnres_lens.analysis.run_history import Finding, at_step_text
from attnres_lens.analysis.selection import Run, group
from attnres_lens.analysis.skipped import skipped_sources
from attnres_lens.analysis.spike_jumps import CLEAR_LEAD, Jump, find_jumps
from attnres_lens.analysis.spike_rule import GRADIENT, NOISE_WINDOW, UPDATE, Spike
from attnres_lens.analysis.step_history import between, steps_that_may_exceed, watched_steps
from attnres_lens.schema import EMBED, listed
from attnres_lens.spike_schema import BATCH, HEAD, OTHER, SPIKES

#: A jump of the weights is looked for in this many steps before the last loss that was well.
LOOK_BACK = 8
#: No more steps than this are searched, however seldom the loss was logged.
MAX_SEARCHED = 512
#: Of the numbers that a step stores.
LARGEST_FINITE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Verdict:
    """Where a spike began, which is empty if that is not known, and the sentences that say why."""

    where: str
    text: str


def _not_told(reason: str) -> Verdict:
    return Verdict("", f"The evidence does not tell where it began: {reason}.")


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
    jumps = find_jumps(updates, first_searched)
    suspects = [jump for jump in jumps if not (jump.is_slight and _loss_was_well_after(jump, spike))]
    if suspects:
        return _doubt_about_weights(rows, spike, suspects) or _blame_weights(run, suspects[0])
    verdict = _doubt_about_batch(updates, spike) or _blame_batch(run, spike)
    if jumps:
        slight = f"{part_text(jumps[-1].part)}{at_step_text(jumps[-1].step)}"
        return Verdict(verdict.where, f"{verdict.text} A slight jump of {slight} did not show in the loss.")
    return verdict


def _loss_was_well_after(jump: Jump, spike: Spike) -> bool:
    return jump.last_step < spike.step_before


def _doubt_about_weights(rows: xr.Dataset, spike: Spike, jumps: list[Jump]) -> Verdict | None:
    """Return why the first of the jumps before a spike may not be its cause, or None if there is no such reason."""
    first = jumps[0]
    name, when = part_text(first.part), at_step_text(first.step)
    if first.rivals:
        names = listed([first.part, *first.rivals])
        return _not_told(f"the weights of {names} jumped together{when}. Those of {name} {_how_far(first)}")
    largest = max(jumps, key=lambda jump: jump.ratio)
    if largest.part != first.part and largest.ratio >= CLEAR_LEAD * first.ratio:
        later = f"those of {part_text(largest.part)} {_how_far(largest)}{at_step_text(largest.step)}"
        return _not_told(f"the weights of {name} {_how_far(first)}{when}, and {later}")
    if spike.is_lone and (first.is_slight or _loss_was_well_after(first, spike)):
        return _not_told(f"it lasted one batch, but the weights of {name} {_how_far(first)}{when}")
    if first.step > spike.step_before and _gradient_spiked(rows, first.step):
        return _not_told(
            f"the weights of {name} {_how_far(first)}{when}, but the gradient spiked there too, and that batch's "
            "loss was not logged"
        )
    return None


def _gradient_spiked(rows: xr.Dataset, step: int) -> bool:
    *earlier, norm = between(rows, None, step)["model_grad_norm"].values.tolist()
    return bool(np.isfinite(norm)) and GRADIENT.is_spike(list(filter(np.isfinite, earlier)), norm)


def _how_far(jump: Jump) -> str:
    if np.isinf(jump.ratio):
        return "ceased to be finite"
    if jump.stood_still:
        return f"left a standstill and moved {jump.ratio:,.0f}× as far as is usual for the other parts"
    return f"moved {jump.ratio:,.0f}× as far as usual"


def _blame_weights(run: Run, jump: Jump) -> Verdict:
    name = part_text(jump.part)
    if jump.part == EMBED and _is_tied(run):
        name += " or in the head, which shares its weights"
    return Verdict(jump.part, f"It began in {name}, where the weights {_how_far(jump)}{at_step_text(jump.step)}.")


def _doubt_about_batch(updates: xr.DataArray, spike: Spike) -> Verdict | None:
    """Return why a spike with no jump before it may not come from its batch, or None if there is no such reason."""
    is_known = updates.notnull().values
    is_ever_known = is_known.any(axis=0)  # a tied head has no update of its own
    is_complete = is_known[:, is_ever_known].all(axis=1)
    if (updates.values[is_complete] > 0).any(axis=1).sum() <= UPDATE.least_history:
        return _not_told("too few of the updates before it are known")
    for step in range(max(spike.step_before, spike.step - MAX_SEARCHED), spike.step):
        if step not in updates["step"].values[is_complete]:
            return _not_told(f"the update at step {step:,} is not known, as when a training is resumed after that step")
    if spike.is_lone is None:
        return _not_told("no weights jumped before it, and the loss of the steps around it is not known")
    if not spike.is_lone:
        return _not_told("no weights jumped before it, and yet it lasted for more than one batch")
    return None


def _blame_batch(run: Run, spike: Spike) -> Verdict:
    reason = "It came from the batch: no weights jumped before it, and the next steps are well."
    return Verdict(BATCH, reason + _worst_sequence(run, spike.step))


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
    rows = steps_that_may_exceed(run, ["loss", "model_grad_norm"], LARGEST_FINITE, None, last_step)
    if rows is None:
        return None
    bad_loss, bad_gradient = np.isinf(rows["loss"].values), np.isinf(rows["model_grad_norm"].values)
    if not (bad_loss | bad_gradient).any():
        return None
    row = int((bad_loss | bad_gradient).argmax())
    step = int(rows["step"][row])
    verdict = _place_non_finite(run, step)
    what = "loss" if bad_loss[row] else "gradient"
    return Finding(
        "non_finite", step, verdict.where, np.nan, f"The {what} was first not finite at step {step:,}. {verdict.text}"
    )


def _place_non_finite(run: Run, step: int) -> Verdict:
    """Return where the first value that is not finite began, which was at this watched step."""
    rows = watched_steps(run, step - 1, step)
    assert rows is not None
    broken = rows["part"].values[np.isinf(rows["update_ratio"].values[0])] if rows.sizes["step"] == 2 else []
    if len(broken) == 1:
        return Verdict(broken[0], f"It began in the weights of {part_text(broken[0])}, with the update before.")
    if len(broken) > 1:
        return _not_told(f"the update before it broke the weights of {listed(broken)} at once. Look at the optimizer")
    row, record = rows.isel(step=-1), _record_of(run, step)
    if record is not None:
        in_replay = _place_in_replay(record)
        if in_replay is not None:
            return in_replay
    if np.isfinite(row["loss"]) or (record is not None and np.isnan(row["loss"])):
        return _place_in_backward_pass(row)
    if record is None:
        return _not_told("there is no record of that batch")
    return _not_told(
        "in a replay of that batch, in eval mode, no output is at fault. Look at how the loss is computed: a mean "
        "over a batch without targets is NaN"
    )


def _place_in_replay(record: xr.Dataset) -> Verdict | None:
    """Return the first output of a replayed batch that is not finite, or None if none is known."""
    sizes = record["output_rms"].sel(stat="max").values
    is_bad = ~np.isfinite(sizes) & ~skipped_sources(sizes, record["status"].values, record)
    if is_bad.any():
        source = record["source"].values[is_bad][0]
        return Verdict(source, f"In a replay of that batch, it began in the output of {source}.")
    if np.isinf(record["worst_token_loss"].values[0]):
        return Verdict(HEAD, "In a replay of that batch every source is finite, so it began at the head.")
    return None


def _place_in_backward_pass(row: xr.Dataset) -> Verdict:
    """Return the deepest part whose gradient is not finite, since the backward pass meets that one first."""
    norms = row["grad_norm"].drop_sel(part=OTHER).dropna("part")
    spoilt = norms["part"].values[np.isinf(norms.values)]
    if len(spoilt) == len(norms):
        return _not_told("the gradient of every part is affected. Look at the loss's derivative, and at the last layer")
    deepest = spoilt[-1] if len(spoilt) else OTHER
    return Verdict(deepest, f"The forward pass was sound, and the backward pass met it first in {part_text(deepest)}.")
