"""The findings of spikes: in the loss, and in the whole model's gradient norm."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from attnres_lens.analysis.run_history import Finding, RunHistory, at_step_text
from attnres_lens.analysis.selection import Run, logged
from attnres_lens.analysis.spike_rule import GRADIENT, JUMP, LOSS, NOISE_WINDOW, UPDATE, Spike, find_spikes
from attnres_lens.analysis.spike_verdict import LOOK_BACK, part_text, place_spike
from attnres_lens.analysis.step_history import LossCurve, loss_curve, steps_that_may_exceed, watched_steps
from attnres_lens.spike_schema import HEAD

#: A run gets no more findings of one kind of spike than this. They are of the largest.
MAX_FINDINGS = 10
#: A spike of the gradient that the loss does not share must be this many times its level. Healthy runs reach 46.
GRADIENT_ALONE = 50

OLDER_NORM = "The gradient's norm over the embedding and the sublayers (without an untied head, norms and queries)"

#: A spike, and what makes its finding. That reads more of the run, so it is done only for those that are shown.
Candidate = tuple[Spike, Callable[[], Finding]]


def spike_findings(run: Run, history: RunHistory | None, places: np.ndarray, step: int | None) -> Iterator[Finding]:
    """Yield a finding for each spike up to a step. Of the run's records, only those at `places` are read."""
    curve = loss_curve(run, None, step)
    of_loss = []
    if curve is not None:
        of_loss = loss_spikes(run, curve)
        yield from _largest([(spike, partial(_loss_finding, run, curve, spike, step)) for spike in of_loss])
    # The series that say most come first. A later one adds only the spikes that the others have missed.
    recorded, of_sources_alone = _recorded_gradients(history, places)
    of_whole = _logged_gradients(run, step)
    has_logged_norm = any(map(_is_gradient_norm, logged(run)))
    series = [_watched_gradients(run, step), recorded, of_whole, [] if has_logged_norm else of_sources_alone]
    yield from _largest(_one_for_each_event(series, of_loss))


def loss_spikes(run: Run, curve: LossCurve) -> list[Spike]:
    """Return the spikes of a stretch of the run's loss."""
    rows = steps_that_may_exceed(run, ["update_jump"], JUMP, curve.steps[0], curve.steps[-1])
    jumps = [] if rows is None else _rare_jumps(rows["step"].values, rows["update_jump"].values)
    return [spike for piece in curve.pieces() for spike in find_spikes(piece.steps, piece.values, LOSS, jumps)]


def _rare_jumps(steps: np.ndarray, sizes: np.ndarray) -> list[int]:
    """Return the steps whose `update_jump` is large, and far larger than any other large one of late.

    Under plain SGD a healthy training has a jump every few dozen steps. If each lowered the bar for a spike of the
    loss, noise would soon pass it.
    """
    rare = []
    for row in np.flatnonzero(sizes > JUMP).tolist():
        recent = sizes[max(0, row - NOISE_WINDOW) : row]
        if sizes[row] > UPDATE.least_ratio * recent[recent > JUMP].max(initial=0):
            rare.append(int(steps[row]))
    return rare


def _largest(candidates: Sequence[Candidate]) -> list[Finding]:
    shown = sorted(candidates, key=lambda candidate: -candidate[0].ratio)[:MAX_FINDINGS]
    found = [make_finding() for _, make_finding in shown]
    if len(candidates) > len(shown):
        count = f" It is the largest of {len(candidates):,} spikes, of which {len(shown)} are listed."
        found[0] = replace(found[0], text=found[0].text + count)
    return sorted(found, key=lambda finding: finding.step)


def _loss_finding(run: Run, curve: LossCurve, spike: Spike, last_step: int | None) -> Finding:
    rise = f"The {curve.name} jumped from {spike.level:.3g} to {spike.peak:.3g}{at_step_text(spike.step)}"
    if spike.peak_step != spike.step:
        rise = f"The {curve.name} rose from {spike.level:.3g}{at_step_text(spike.step)} to {spike.peak:.3g}"
        rise += at_step_text(spike.peak_step)
    judged_until = next(piece.steps[-1] for piece in curve.pieces() if spike.step <= piece.steps[-1])
    ending = f"had not recovered by step {judged_until:,}"
    if spike.recovered_step is not None:
        ending = f"recovered{at_step_text(spike.recovered_step)}"
    verdict = place_spike(run, spike, last_step)
    return Finding("loss_spike", spike.step, verdict.where, spike.ratio, f"{rise}, and {ending}. {verdict.text}")


def _one_for_each_event(series: list[list[Candidate]], of_loss: list[Spike]) -> list[Candidate]:
    """Keep one spike of the gradient for each spike of the loss, and the large ones apart from those, once each."""
    loss_starts = np.array([spike.step - LOOK_BACK for spike in of_loss])
    kept: list[Candidate] = []
    taken_steps: set[int] = set()
    for candidates in series:
        for spike, make_finding in sorted(candidates, key=lambda candidate: -candidate[0].ratio):
            steps = {spike.step, spike.peak_step, spike.last_step}
            latest = np.searchsorted(loss_starts, spike.step, side="right") - 1
            if latest >= 0 and spike.step <= of_loss[latest].last_step + LOOK_BACK:
                steps.add(of_loss[latest].step)
            elif spike.ratio < GRADIENT_ALONE:
                continue
            if taken_steps.isdisjoint(steps):
                kept.append((spike, make_finding))
            taken_steps |= steps
    return kept


def _gradient_spikes(what: str, steps: np.ndarray, norms: np.ndarray, culprit: Callable[[int], str]) -> list[Candidate]:
    """Return the spikes of one series. `culprit` names the part that holds most of the norm at a place."""

    def make_finding(spike: Spike) -> Finding:
        where = culprit(int(np.searchsorted(steps, spike.peak_step)))
        most = f", most of it in {part_text(where)}" if where else ""
        size = f"{spike.peak:.3g}{at_step_text(spike.peak_step)}, {spike.ratio:,.0f}× its recent median"
        return Finding("gradient_spike", spike.peak_step, where, spike.ratio, f"{what} spiked to {size}{most}.")

    return [(spike, partial(make_finding, spike)) for spike in find_spikes(steps, norms, GRADIENT)]


def _holder_of_most(parts: np.ndarray, norms: np.ndarray, whole: float) -> str:
    squares = np.nan_to_num(norms.astype(float), posinf=np.inf) ** 2
    return str(parts[squares.argmax()]) if squares.max() > float(whole) ** 2 / 2 else ""


def _watched_gradients(run: Run, step: int | None) -> list[Candidate]:
    rows = watched_steps(run, None, step)
    if rows is None:
        return []
    whole = rows["model_grad_norm"].values

    def culprit(row: int) -> str:
        return _holder_of_most(rows["part"].values, rows["grad_norm"][row].values, whole[row])

    return _gradient_spikes("The gradient's norm", rows["step"].values, whole, culprit)


def _recorded_gradients(history: RunHistory | None, places: np.ndarray) -> tuple[list[Candidate], list[Candidate]]:
    """Return the spikes of the whole norm, and those of older records, which have only the norm over the sources."""
    if history is None:
        return [], []
    by_source, head, whole = history.gradient_norms(places)
    parts, by_part = np.append(history.sources, HEAD), np.c_[by_source, head]
    of_sources = np.where(np.isnan(whole), np.nansum(by_source**2, axis=1) ** 0.5, np.nan)

    def culprit(row: int) -> str:
        return _holder_of_most(parts, by_part[row], np.fmax(whole[row], of_sources[row]))

    steps = history.steps[places]
    of_whole = _gradient_spikes("The gradient's norm", steps, whole, culprit)
    return of_whole, _gradient_spikes(OLDER_NORM, steps, of_sources, culprit)


def _is_gradient_norm(name: str) -> bool:
    return name.lower().endswith("grad_norm")


def _logged_gradients(run: Run, step: int | None) -> list[Candidate]:
    found = []
    for name, values in logged(run).items():
        if _is_gradient_norm(name):
            so_far = values.sel(step=slice(None, step))
            found += _gradient_spikes(f"The logged {name}", so_far["step"].values, so_far.values, lambda _: "")
    return found
