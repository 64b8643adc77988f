"""What is wrong with a run, in plain sentences."""

from collections.abc import Iterator
from dataclasses import fields

import numpy as np
import xarray as xr

from attnres_lens.analysis.evaluation import spread_out
from attnres_lens.analysis.losses import loss_names
from attnres_lens.analysis.massive import massive_activation
from attnres_lens.analysis.regrouping import visible
from attnres_lens.analysis.run_history import Finding, RunHistory, at_step_text
from attnres_lens.analysis.selection import Data, Run, attributes, by_name, logged
from attnres_lens.analysis.spike_verdict import first_non_finite
from attnres_lens.analysis.spikes import spike_findings
from attnres_lens.analysis.step_history import unwatched_parts
from attnres_lens.schema import Status, listed

#: No reader gets this share of its input from an unread source.
UNREAD = 1e-3
#: A collapsed reader has at least `CHOICES` blocks, and more than this mean weight on one.
COLLAPSED, CHOICES = 0.99, 3
#: From step `TRAINED` on, weights are stuck if mean and spread stay within this share of 1/n.
STUCK, TRAINED = 0.01, 100
#: A median RMS runs away above `HUGE`. Above `LARGE`, it does if it grew `GROWN` times in the run's later half, or is
#: `APART` times that of the median sublayer.
HUGE, LARGE, GROWN, APART = 1e4, 100, 10, 100

#: The most records that are read of a variable with a value per source, and of a matrix.
VECTORS, MATRICES = 2048, 5


def findings(data: Data, step: int | None = None) -> xr.Dataset:
    """Return what is wrong with each run. A healthy run has no finding, unless it has a massive activation.

    Each finding has a `run`, a `kind`, a `step`, a `where`, a `value` and a sentence, `text`.

    Args:
        data: A record, a run, or a dict of them by name.
        step: Look no further than this step.
    """
    found = [(name, finding) for name, run in by_name(data).items() for finding in _of_run(run, step)]
    columns = {"run": np.array([name for name, _ in found], str)}
    for field in fields(Finding):
        columns[field.name] = np.array([getattr(finding, field.name) for _, finding in found], field.type)
    return xr.Dataset({name: ("finding", values) for name, values in columns.items()})


def _of_run(run: Run, step: int | None) -> Iterator[Finding]:
    history = RunHistory.of(run, step)
    places = spread_out(0 if history is None else len(history.steps), VECTORS)
    yield from spike_findings(run, history, places, step)
    yield from _non_finite(run, history, step)
    if history is None:
        return
    for check in (_unexplained, _runaway, massive_activation, _unread, _collapsed, _stuck):
        yield from check(history)


def _non_finite(run: Run, history: RunHistory | None, step: int | None) -> Iterator[Finding]:
    recorded = None
    if history is not None:
        recorded = _non_finite_output(history) or _non_finite_input(history) or _infinite_gradient(history)
    watched = first_non_finite(run, step)
    if watched is not None and not _says_more(recorded, watched):
        yield from (finding for finding in _logged_non_finite(run, step) if finding.step < watched.step)
        yield watched
        return
    record_steps = np.zeros(0) if history is None else history.steps
    for finding in _logged_non_finite(run, step):
        # A record also says where the trouble began. A bad loss before a sound record is other trouble.
        if recorded is None or ((finding.step <= record_steps) & (record_steps < recorded.step)).any():
            yield finding
    if recorded is not None:
        yield recorded


def _says_more(recorded: Finding | None, watched: Finding) -> bool:
    """Return whether a record's finding is earlier than that of the watched steps, or as early and better placed."""
    if recorded is None:
        return False
    return recorded.step < watched.step or (recorded.step == watched.step and not watched.where)


def _non_finite_output(history: RunHistory) -> Finding | None:
    steps, sources = history.steps, history.sources
    places = spread_out(len(steps), VECTORS)
    bad = history.not_finite("max", places)
    if not bad.any():
        return None
    first = int(bad.any(axis=1).argmax())
    last_sound = places[first - 1] if first else -1
    between = np.arange(last_sound + 1, places[first] + 1)  # the first reading passed over these
    row, column = np.argwhere(history.not_finite("max", between))[0]
    place, count = between[row], int(bad[-1].sum())
    now = f"In the latest record {count} of {len(sources)} sources are affected." if count else "They have ended."
    before = f" All was finite{at_step_text(steps[place - 1])}." if place else ""
    text = f"Non-finite values began in the output of {sources[column]}{at_step_text(steps[place])}.{before} {now}"
    return Finding("non_finite", steps[place], sources[column], count, text)


def _non_finite_input(history: RunHistory) -> Finding | None:
    is_bad = (history.latest["status"] == Status.NOT_FINITE).any("source")
    readers = history.latest["reader"].values[is_bad]
    if not readers.size:
        return None
    text = f"The input of {listed(readers)} is not finite{at_step_text(history.step)}, although every source is."
    return Finding("non_finite", history.step, readers[0], len(readers), text)


def _infinite_gradient(history: RunHistory) -> Finding | None:
    places = spread_out(len(history.steps), VECTORS)
    by_source, head, whole = map(np.isinf, history.gradient_norms(places))
    infinite = np.c_[by_source, head]
    rows = np.flatnonzero(infinite.any(axis=1) | whole)
    if not rows.size:
        return None
    step = history.steps[places[rows[0]]]
    parts = np.append(history.sources, "head")[infinite[rows[0]]]
    where = parts[-1] if parts.size else "other"  # the backward pass meets the deepest first
    named = {"head": "the head", "other": "a parameter outside the sources and the head"}.get(where, where)
    text = f"The gradient of {named} is infinite{at_step_text(step)}, although every output is finite."
    return Finding("non_finite", step, where, max(1, parts.size), text)


def _logged_non_finite(run: Run, step: int | None) -> Iterator[Finding]:
    """Check the loss and its side terms only: a gradient's norm is NaN at every step that a `GradScaler` skips."""
    first_nan, losses = attributes(run).get("first_nan", {}), loss_names(run)
    for name, values in logged(run).items():
        if name not in losses and ("loss" not in name.lower() or "best" in name.lower()):  # a best starts as infinity
            continue
        first = {"NaN": first_nan.get(name, np.inf)}
        infinite = [part.steps[np.isinf(part.values)] for part in unwatched_parts(run, values)]
        first["infinite"] = min(np.concatenate(infinite), default=np.inf)
        what = min(first, key=first.__getitem__)
        if np.isfinite(first[what]) and (step is None or first[what] <= step):
            text = f"The logged {name} was first {what}{at_step_text(first[what])}."
            yield Finding("non_finite", first[what], name, np.nan if what == "NaN" else np.inf, text)


def _unread(history: RunHistory) -> Iterator[Finding]:
    seen = visible(history.latest)
    size = history.latest["output_rms"].sel(stat="max")
    most = history.latest["contribution"].where(seen, 0).max("reader", skipna=False)
    # A source that is all zeros has no coefficients, but adds nothing whatever they are.
    most = most.where(size != 0, 0)
    unread = most[(most < UNREAD) & seen.any("reader") & size.notnull()]  # one that was skipped has no size
    if unread.size and history.step != 0:  # some models start with outputs of zero
        names, value = listed(unread["source"].values), float(unread.max())
        when = at_step_text(history.step)
        text = f"Nothing reads {names}{when}: the largest contribution to any reader's input is {value:.2g}."
        yield Finding("unread_source", history.step, names, value, text)


def _collapsed(history: RunHistory) -> Iterator[Finding]:
    if "alpha" not in history.latest:
        return
    alpha = history.latest["alpha"].fillna(0)
    alpha = alpha[(alpha.max("block") > COLLAPSED) & (alpha["n_visible"] >= CHOICES)]
    if alpha.size:
        cases = [f"{row['reader'].item()} puts {float(row.max()):.1%} on {row.idxmax().item()}" for row in alpha[:3]]
        more = f"; and {len(alpha) - 3} more" if len(alpha) > 3 else ""
        who = "A reader has" if len(alpha) == 1 else f"{len(alpha)} readers have"
        text = f"{who} collapsed onto one block{at_step_text(history.step)}: {'; '.join(cases)}{more}."
        yield Finding("collapsed_reader", history.step, listed(alpha["reader"].values), float(alpha.max()), text)


def _stuck(history: RunHistory) -> Iterator[Finding]:
    latest = history.latest
    if "alpha" not in latest or not history.step >= TRAINED:
        return
    n_blocks = latest["n_visible"].values[:, None]
    seen = np.arange(latest.sizes["block"]) < n_blocks
    has_choice = n_blocks[:, 0] > 1
    latest_gaps = np.where(seen, abs(latest["alpha"].values * n_blocks - 1), 0).max(axis=1)
    if not (has_choice & (latest_gaps < STUCK)).any():
        return  # without reading any earlier matrix
    places = spread_out(len(history.steps), MATRICES)
    mean_gaps = abs(history.read("alpha", places) * n_blocks - 1)
    spreads = history.read("alpha_std", places) * n_blocks
    gaps = np.where(seen, np.maximum(mean_gaps, spreads), 0).max(axis=(0, 2))
    stuck = has_choice & (gaps < STUCK)
    if stuck.any():
        names, value = listed(latest["reader"].values[stuck]), gaps[stuck].max()
        text = (
            f"The weights of {names} never left uniform: in {len(places)} records up to step {int(history.step):,} "
            f"they are within {value:.2%} of it. Check that their queries are trained."
        )
        yield Finding("uniform_weights", history.step, names, value, text)


def _runaway(history: RunHistory) -> Iterator[Finding]:
    steps = history.steps
    places = spread_out(len(steps), VECTORS)
    if history.not_finite("max", places[-1:]).any():  # then what matters is how the run got there
        places = places[~history.not_finite("median", places).any(axis=1)]
    if not places.size:
        return
    last = places[-1]
    halfway = (steps[0] + steps[last]) / 2
    middle = min(int(np.searchsorted(steps[:last], halfway)), max(0, last - 1))
    before, sizes = history.rms("median", np.array([middle, last]))
    if np.isnan(sizes[1:]).all():  # every sublayer was skipped
        return
    top, typical = int(np.nanargmax(sizes)), np.nanmedian(sizes[1:])
    size = sizes[top]
    reasons = []
    if size > GROWN * before[top] and steps[middle] > 0:
        reasons.append(f"up from {before[top]:.3g}{at_step_text(steps[middle])}")
    if size > APART * typical and top > 0:
        reasons.append(f"where the median sublayer has {typical:.3g}")
    if size > HUGE:
        reasons.append("near or beyond what float16 can hold")
    if size > LARGE and reasons:
        where, when = history.sources[top], at_step_text(steps[last])
        text = f"The output of {where} has run away: its median RMS is {size:.3g}{when}, {', '.join(reasons)}."
        yield Finding("runaway_magnitude", steps[last], where, size, text)


def _unexplained(history: RunHistory) -> Iterator[Finding]:
    left, limit = history.latest["unexplained"], history.latest["unexplained_limit"]
    over = left[left > limit]
    if over.size:
        names, value = listed(over["reader"].values), float(over.max())
        text = (
            f"The sources do not explain {names}{at_step_text(history.step)}: up to {value:.2g} of the input is left "
            f"over, where rounding allows {float(limit.max()):.2g}. The wiring may lack a source."
        )
        yield Finding("unexplained_reader", history.step, names, value, text)
