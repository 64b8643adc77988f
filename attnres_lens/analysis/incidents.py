"""The moments of a run that deserve a closer look: where they lie on its loss, and what the run kept of them."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from attnres_lens.analysis.selection import Run, attributes, group, load
from attnres_lens.analysis.spike_verdict import LOOK_BACK
from attnres_lens.analysis.spikes import MAX_FINDINGS, loss_spikes
from attnres_lens.analysis.step_history import LossCurve, between, loss_curve
from attnres_lens.spike_schema import SPIKES

#: The kinds of finding that belong to one moment.
KINDS = {"loss_spike": "loss spike", "non_finite": "not finite", "gradient_spike": "gradient spike"}


@dataclass(frozen=True)
class LossMark:
    """A spike of the loss, or its first value that is not finite, as a point on its curve."""

    step: int
    """Where it began, as in its finding."""
    last_step: int
    point: tuple[int, float]
    """The step and the loss of the peak, or of the last finite value."""
    ratio: float
    """The peak over the level before. It is infinite for a loss that is not finite."""


def loss_marks(run: Run) -> list[LossMark]:
    """Return the spikes that `findings` lists, and the first loss that is not finite. The largest comes first."""
    curve = loss_curve(run)
    if curve is None:
        return []
    spikes = sorted(loss_spikes(run, curve), key=lambda spike: -spike.ratio)[:MAX_FINDINGS]
    marks = [LossMark(spike.step, spike.last_step, (spike.peak_step, spike.peak), spike.ratio) for spike in spikes]
    return [*_first_not_finite(run, curve), *marks]


def _first_not_finite(run: Run, curve: LossCurve) -> list[LossMark]:
    is_finite = np.isfinite(curve.values)
    bad_steps = curve.steps[~is_finite].tolist()
    logged_nan = attributes(run).get("first_nan", {}).get(curve.name)
    bad_steps += [] if logged_nan is None else [logged_nan]
    if not bad_steps:
        return []
    step = int(min(bad_steps))
    (earlier,) = np.nonzero(is_finite & (curve.steps < step))
    if not earlier.size:
        return []
    return [LossMark(step, step, (int(curve.steps[earlier[-1]]), float(curve.values[earlier[-1]])), np.inf)]


@dataclass(frozen=True)
class Incident:
    """A spike or a value that is not finite, with the findings of the steps right beside it."""

    step: int
    last_step: int
    kind: str
    """One of `KINDS`."""
    where: str
    sentences: list[str]


def incidents(findings: xr.Dataset, marks: list[LossMark]) -> list[Incident]:
    """Return one run's incidents in order. A spike of the gradient beside one of the loss is a part of that.

    Args:
        findings: What `findings` returns for the run.
        marks: Its `loss_marks`.
    """
    last_steps = {mark.step: mark.last_step for mark in marks}
    table = findings.to_dataframe().dropna(subset="step")
    found: list[Incident] = []
    for kind in KINDS:
        for row in table[table["kind"] == kind].to_dict("records"):
            step = int(row["step"])
            reach = LOOK_BACK if kind == "gradient_spike" else 0
            beside = [other for other in found if other.step - reach <= step <= other.last_step + reach]
            if beside and (reach or beside[0].step == step):
                beside[0].sentences.append(row["text"])
            else:
                found.append(Incident(step, last_steps.get(step, step), kind, row["where"], [row["text"]]))
    # The finding may name an earlier step, as when a gradient broke first. The mark on the loss must still open.
    earlier = [text for incident in found if incident.kind == "non_finite" for text in incident.sentences]
    for mark in marks:
        if np.isinf(mark.ratio) and all(incident.step != mark.step for incident in found):
            sentence = f"The loss was first not finite at step {mark.step:,}."
            found.append(Incident(mark.step, mark.step, "non_finite", "", [sentence, *earlier]))
    return sorted(found, key=lambda incident: incident.step)


def batch_record(run: Run, first_step: int, last_step: int) -> xr.Dataset | None:
    """Return the first record that `spikes=True` took of a batch between two steps, or None if it took none."""
    records = group(run, SPIKES)
    records = None if records is None else between(records, first_step, last_step)
    return load(records.isel(step=0)) if records is not None and records.sizes["step"] else None
