"""What is wrong with a run, in plain sentences."""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, fields

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from attnres_lens.analysis.evaluation import logged, spread_out
from attnres_lens.analysis.regrouping import visible
from attnres_lens.analysis.selection import Data, Run, attributes, by_name, group, load, record_at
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


@dataclass(frozen=True)
class Finding:
    kind: str
    step: float
    where: str
    value: float
    text: str


@dataclass(frozen=True)
class Evidence:
    run: Run
    depth: xr.Dataset
    """Lazy, and along `step` even for a lone record, whose step is NaN."""
    latest: xr.Dataset

    @property
    def step(self) -> float:
        return float(self.depth["step"][-1])

    def read(self, name: str, places: np.ndarray) -> np.ndarray:
        return self.depth[name].variable.isel(step=places).values

    def rms(self, stat: str, places: np.ndarray) -> np.ndarray:
        return self.read("output_rms", places)[..., self.latest["stat"].values.tolist().index(stat)]


def findings(data: Data, step: int | None = None) -> xr.Dataset:
    """Each finding's `run`, `kind`, `step`, `where`, `value` and `text`, up to `step`. A healthy run has none."""
    rows = [(name, *astuple(it)) for name, run in by_name(data).items() for it in _of_run(run, step)]
    types = {"run": str} | {it.name: it.type for it in fields(Finding)}
    return xr.Dataset(
        {key: ("finding", np.array([row[n] for row in rows], kind)) for n, (key, kind) in enumerate(types.items())}
    )


def _of_run(run: Run, step: int | None) -> Iterator[Finding]:
    depth, latest = group(run, "depth"), record_at(run, step)
    yield from _logged_spikes(run, step)
    if depth is None or latest is None:
        yield from _logged_nan(run, step)
        return
    if "step" in latest.coords and "step" in depth.dims:
        depth = depth.sel(step=slice(None, int(latest["step"])))
    else:
        depth = latest.drop_vars("step", errors="ignore").expand_dims(step=[float(latest.coords.get("step", np.nan))])
    needed = {"status", "contribution", "alpha", "unexplained", "unexplained_limit", "output_rms"}
    evidence = Evidence(run, depth, load(latest.drop_vars(set(latest.data_vars) - needed)))
    yield from list(_non_finite(evidence)) or _logged_nan(run, step)  # a record also says where it began
    for check in _CHECKS:
        yield from check(evidence)


def _at(step: float) -> str:
    return "" if np.isnan(step) else f" at step {int(step):,}"


def _non_finite(it: Evidence) -> Iterator[Finding]:
    places, steps = spread_out(it.depth.sizes["step"], VECTORS), it.depth["step"].values
    sources, bad = it.latest["source"].values, ~np.isfinite(it.rms("max", places))
    if bad.any():
        first = int(bad.any(axis=1).argmax())
        places = np.arange(places[first - 1] + 1 if first else 0, places[first] + 1)  # with those skipped before it
        row, column = np.argwhere(~np.isfinite(it.rms("max", places)))[0]
        step, count = steps[places[row]], int(bad[-1].sum())
        now = f"In the latest record {count} of {len(sources)} sources are affected." if count else "They have ended."
        before = f" All was finite{_at(steps[places[row] - 1])}." if places[row] else ""
        text = f"Non-finite values began in the output of {sources[column]}{_at(step)}.{before} {now}"
        yield Finding("non_finite", step, sources[column], count, text)
    elif (readers := it.latest["reader"].values[(it.latest["status"] == Status.NOT_FINITE).any("source")]).size:
        text = f"The input of {listed(readers)} is not finite{_at(it.step)}, although every source is."
        yield Finding("non_finite", it.step, readers[0], len(readers), text)
    else:
        infinite = np.isinf(_gradients(it, places))
        if infinite.any():
            row = int(infinite.any(axis=1).argmax())
            step, where = steps[places[row]], sources[infinite[row]][-1]  # the backward pass meets the deepest first
            text = f"The gradient of {where} is infinite{_at(step)}, although every output is finite."
            yield Finding("non_finite", step, where, infinite[row].sum(), text)


def _gradients(it: Evidence, places: np.ndarray) -> np.ndarray:
    """NaN where the loss scale overflowed, which a `GradScaler` does on purpose."""
    norms = it.read("train_grad_norm" if "train_grad_norm" in it.depth else "param_grad_norm", places)
    return np.where(it.read("overflow", places)[:, None], np.nan, norms)


def _unread(it: Evidence) -> Iterator[Finding]:
    seen = visible(it.latest)
    most = it.latest["contribution"].where(seen, 0).max("reader", skipna=False)
    # A source that is all zeros has no coefficients, but adds nothing whatever they are.
    most = most.where(it.latest["output_rms"].sel(stat="max") != 0, 0)
    unread = most[(most < UNREAD) & seen.any("reader")]
    if unread.size and it.step != 0:  # some models start with outputs of zero
        names, value = listed(unread["source"].values), float(unread.max())
        text = f"Nothing reads {names}{_at(it.step)}: the largest contribution to any reader's input is {value:.2g}."
        yield Finding("unread_source", it.step, names, value, text)


def _collapsed(it: Evidence) -> Iterator[Finding]:
    if "alpha" not in it.latest:
        return
    alpha = it.latest["alpha"].fillna(0)
    alpha = alpha[(alpha.max("block") > COLLAPSED) & (alpha["n_visible"] >= CHOICES)]
    if alpha.size:
        cases = [f"{row['reader'].item()} puts {float(row.max()):.1%} on {row.idxmax().item()}" for row in alpha[:3]]
        more = f"; and {len(alpha) - 3} more" if len(alpha) > 3 else ""
        who = "A reader has" if len(alpha) == 1 else f"{len(alpha)} readers have"
        text = f"{who} collapsed onto one block{_at(it.step)}: {'; '.join(cases)}{more}."
        yield Finding("collapsed_reader", it.step, listed(alpha["reader"].values), float(alpha.max()), text)


def _stuck(it: Evidence) -> Iterator[Finding]:
    if "alpha" not in it.latest or not it.step >= TRAINED:
        return
    n = it.latest["n_visible"].values[:, None]
    seen = np.arange(it.latest.sizes["block"]) < n
    if not (np.where(seen, abs(it.latest["alpha"].values * n - 1), 0).max(axis=1) < STUCK)[n[:, 0] > 1].any():
        return
    places = spread_out(it.depth.sizes["step"], MATRICES)
    gaps = np.maximum(abs(it.read("alpha", places) * n - 1), it.read("alpha_std", places) * n)
    gaps = np.where(seen, gaps, 0).max(axis=(0, 2))
    if (stuck := (gaps < STUCK) & (n[:, 0] > 1)).any():
        names, value = listed(it.latest["reader"].values[stuck]), gaps[stuck].max()
        text = (
            f"The weights of {names} never left uniform: in {len(places)} records up to step {int(it.step):,} they are "
            f"within {value:.2%} of it. Check that their queries are trained."
        )
        yield Finding("uniform_weights", it.step, names, value, text)


def _runaway(it: Evidence) -> Iterator[Finding]:
    steps = it.depth["step"].values
    places = spread_out(len(steps), VECTORS)
    if not np.isfinite(it.latest["output_rms"]).all():  # then what matters is how the run got there
        places = places[np.isfinite(it.rms("median", places)).all(axis=1)]
    if not places.size:
        return
    last = places[-1]
    middle = np.searchsorted(steps[:last], (steps[0] + steps[last]) / 2).clip(max=max(0, last - 1))
    before, sizes = it.rms("median", np.array([middle, last]))
    top, typical = int(sizes.argmax()), np.median(sizes[1:])
    reasons = {
        f"up from {before[top]:.3g}{_at(steps[middle])}": sizes[top] > GROWN * before[top] and steps[middle] > 0,
        f"where the median sublayer has {typical:.3g}": sizes[top] > APART * typical and top > 0,
        "near or beyond what float16 can hold": sizes[top] > HUGE,
    }
    if sizes[top] > LARGE and any(reasons.values()):
        where, why = it.latest["source"].values[top], ", ".join(key for key, holds in reasons.items() if holds)
        text = f"The output of {where} has run away: its median RMS is {sizes[top]:.3g}{_at(steps[last])}, {why}."
        yield Finding("runaway_magnitude", steps[last], where, sizes[top], text)


def _spike(values: np.ndarray, steps: np.ndarray, what: str, where: Callable[[int], str]) -> Iterator[Finding]:
    (known,) = np.nonzero(np.isfinite(values) & (values > 0))
    if len(known) <= WARM:
        return
    series = values[known]
    usual = [np.median(series[:end]) for end in range(WARM, min(WINDOW, len(series)))]
    if len(series) > WINDOW:
        usual = [*usual, *np.median(sliding_window_view(series[:-1], WINDOW), axis=1)]
    ratios = series[WARM:] / usual
    if count := int((ratios > SPIKE).sum()):
        place, ratio = int(known[WARM + ratios.argmax()]), ratios.max()
        most = f", most of it in {where(place)}" if where(place) else ""
        others = f" It is the worst of {count} above {SPIKE}×." if count > 1 else ""
        text = (
            f"{what} spiked to {values[place]:.3g}{_at(steps[place])}, {ratio:,.0f}× its recent median{most}.{others}"
        )
        yield Finding("gradient_spike", steps[place], where(place), ratio, text)


def _recorded_spikes(it: Evidence) -> Iterator[Finding]:
    places = spread_out(it.depth.sizes["step"], VECTORS)
    squares, sources = np.nan_to_num(_gradients(it, places), posinf=np.inf) ** 2, it.latest["source"].values

    def culprit(row: int) -> str:
        return str(sources[squares[row].argmax()]) if squares[row].max() > squares[row].sum() / 2 else ""

    yield from _spike(squares.sum(axis=1) ** 0.5, it.depth["step"].values[places], "The gradient's norm", culprit)


def _logged_nan(run: Run, step: int | None) -> Iterator[Finding]:
    """Of losses only: a gradient's norm is NaN at every step that a `GradScaler` skips."""
    for name, first in attributes(run).get("first_nan", {}).items():
        if "loss" in name.lower() and (step is None or first <= step):
            yield Finding("non_finite", first, name, np.nan, f"The logged {name} was first NaN{_at(first)}.")


def _logged_spikes(run: Run, step: int | None) -> Iterator[Finding]:
    for name, values in logged(run).items():
        if name.lower().endswith("grad_norm"):
            values = values.sel(step=slice(None, step))
            yield from _spike(values.values, values["step"].values, f"The logged {name}", lambda _: "")


def _unexplained(it: Evidence) -> Iterator[Finding]:
    left = it.latest["unexplained"]
    if (over := left[left > it.latest["unexplained_limit"]]).size:
        names, value = listed(over["reader"].values), float(over.max())
        text = (
            f"The sources do not explain {names}{_at(it.step)}: up to {value:.2g} of the input is left over, where "
            f"rounding allows {float(it.latest['unexplained_limit'].max()):.2g}. The wiring may lack a source."
        )
        yield Finding("unexplained_reader", it.step, names, value, text)


_CHECKS = (_unexplained, _runaway, _recorded_spikes, _unread, _collapsed, _stuck)
