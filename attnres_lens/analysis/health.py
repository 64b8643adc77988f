"""What is wrong with a run, in plain sentences."""

from collections.abc import Callable, Iterator
from dataclasses import fields

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from attnres_lens.analysis.evaluation import spread_out
from attnres_lens.analysis.losses import loss_names
from attnres_lens.analysis.massive import massive_activation
from attnres_lens.analysis.regrouping import visible
from attnres_lens.analysis.run_history import Finding, RunHistory, at_step_text
from attnres_lens.analysis.selection import Data, Run, attributes, by_name, logged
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
#: A spike is this many times the median of the `WINDOW` values before it, of which there are at least `WARM`.
SPIKE, WINDOW, WARM = 50, 20, 5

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
    yield from _logged_spikes(run, step)
    if history is None:
        yield from _logged_non_finite(run, step)
        return
    recorded = _non_finite_output(history) or _non_finite_input(history) or _infinite_gradient(history)
    for finding in _logged_non_finite(run, step):
        # A record also says where the trouble began. A bad loss before a sound record is other trouble.
        if recorded is None or ((finding.step <= history.steps) & (history.steps < recorded.step)).any():
            yield finding
    if recorded is not None:
        yield recorded
    for check in (_unexplained, _runaway, massive_activation, _recorded_spikes, _unread, _collapsed, _stuck):
        yield from check(history)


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
        first["infinite"] = min(values["step"].values[np.isinf(values.values)], default=np.inf)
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


def _spike(values: np.ndarray, steps: np.ndarray, what: str, culprit: Callable[[int], str]) -> Iterator[Finding]:
    """Yield the worst spike of a series, if it has any. `culprit` names the part that caused the one at a place."""
    known = np.flatnonzero(np.isfinite(values) & (values > 0))
    if len(known) <= WARM:
        return
    series = values[known]
    usual = [np.median(series[:end]) for end in range(WARM, min(WINDOW, len(series)))]
    if len(series) > WINDOW:
        usual = [*usual, *np.median(sliding_window_view(series[:-1], WINDOW), axis=1)]
    ratios = series[WARM:] / usual
    count = int((ratios > SPIKE).sum())
    if count:
        place, ratio = int(known[WARM + ratios.argmax()]), ratios.max()
        where, when = culprit(place), at_step_text(steps[place])
        most = f", most of it in {'the head' if where == 'head' else where}" if where else ""
        others = f" It is the worst of {count} above {SPIKE}×." if count > 1 else ""
        text = f"{what} spiked to {values[place]:.3g}{when}, {ratio:,.0f}× its recent median{most}.{others}"
        yield Finding("gradient_spike", steps[place], where, ratio, text)


def _recorded_spikes(history: RunHistory) -> Iterator[Finding]:
    places = spread_out(len(history.steps), VECTORS)
    by_source, head, whole = history.gradient_norms(places)
    squares = np.nan_to_num(np.c_[by_source, head], posinf=np.inf) ** 2
    of_sources = squares[:, :-1].sum(axis=1) ** 0.5
    parts, lacks_whole = np.append(history.sources, "head"), np.isnan(whole)

    def culprit(row: int) -> str:
        norm = of_sources[row] if lacks_whole[row] else whole[row]
        return str(parts[squares[row].argmax()]) if squares[row].max() > norm**2 / 2 else ""

    steps = history.steps[places]
    # Older records lack the whole model's norm. They are judged apart, since the two norms do not compare.
    older = "The gradient's norm over the embedding and the sublayers (without an untied head, norms and queries)"
    yield from _spike(np.where(lacks_whole, of_sources, np.nan), steps, older, culprit)
    yield from _spike(whole, steps, "The gradient's norm", culprit)


def _logged_spikes(run: Run, step: int | None) -> Iterator[Finding]:
    for name, values in logged(run).items():
        if name.lower().endswith("grad_norm"):
            so_far = values.sel(step=slice(None, step))
            yield from _spike(so_far.values, so_far["step"].values, f"The logged {name}", lambda _: "")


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
