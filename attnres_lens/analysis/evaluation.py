"""One quantity of one run, reading no more of the run than it needs."""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import xarray as xr

from attnres_lens.analysis.catalog import METRICS, QUANTITIES, quantities_of
from attnres_lens.analysis.layers import layer_labels
from attnres_lens.analysis.losses import is_held_out, loss_names
from attnres_lens.analysis.regrouping import Regrouping, regroup
from attnres_lens.analysis.selection import (
    Data,
    Run,
    attributes,
    by_name,
    group,
    load,
    logged,
    part_of_record,
    record_at,
    with_labels,
    with_variables,
)
from attnres_lens.errors import InputError, require_count
from attnres_lens.schema import listed

LOGGED = "scalars/"
OF_RECORD = "loss of the record"

#: How many records `history` reads of a run unless told otherwise, and how many of them are in memory at once.
LIMIT = 64
BATCH = 32

#: The interval of two documents is 25 standard errors wide, and would flatten every line in a figure.
DOCUMENTS_FOR_A_BAND = 3


def result_name(name: str) -> str:
    """Return what a quantity is called in a result. A scalar logged as `run` must not clash with that dimension."""
    return LOGGED + name if name == "run" else name


def inputs(run: Run, name: str) -> xr.Dataset | None:
    """Return the stored variables that a quantity is made from, with all coordinates, still lazy; None if absent."""
    for holder in filter(None, (group(run, "depth"), group(run, "tokens"))):
        needs = _needs(holder, name)
        if not needs:
            continue
        # A live record has no loss of its own: only the loop knows it, and logs it.
        if name == "loss" and loss_names(run) and holder[name].isnull().all():
            training_first = sorted(loss_names(run), key=is_held_out)
            return _scalar(run, training_first[0], name)
        return holder.drop_vars([key for key in holder.data_vars if key not in needs])
    return None if name in QUANTITIES else _scalar(run, name.removeprefix(LOGGED), name)


def _scalar(run: Run, logged_name: str, name: str) -> xr.Dataset | None:
    """Return a logged scalar as the variable `name`, at the steps at which it has a value."""
    values = logged(run).get(logged_name)
    return None if values is None else xr.Dataset({name: values.compute().dropna("step")})


def _needs(holder: xr.Dataset, name: str) -> tuple[str, ...]:
    """Return the stored variables from which a group can give a quantity; none if it cannot."""
    options = METRICS[name].needs if name in METRICS else ((name,),)
    return next((needs for needs in options if all(key in holder.data_vars for key in needs)), ())


def derive(stored: xr.Dataset, name: str) -> xr.Dataset:
    """Compute the quantity and, where it has one, `NAME_uniform`. The result keeps all the record's coordinates."""
    if name not in METRICS:
        return stored
    definition = METRICS[name].definition
    computed = METRICS[name].formula(stored)
    results = computed if isinstance(computed, tuple) else (computed,)
    attrs = {"long_name": definition.long_name, "definition": definition.text} | heads_of(stored)
    variables = {}
    for key, result in zip((name, f"{name}_uniform"), results, strict=False):
        ordered = xr.as_variable(result).transpose(..., *definition.dims, missing_dims="ignore")
        variables[key] = (ordered.dims, ordered.data, dict(attrs))
    part = with_variables(stored, variables)
    if "layer" in definition.dims:
        return part.assign_coords({dim: labels for dim, labels in layer_labels(part).items() if dim in definition.dims})
    return part.assign_coords(other_reader=part["reader"].values) if "other_reader" in definition.dims else part


def heads_of(stored: xr.Dataset) -> dict[str, int]:
    """Return the attribute `heads`, where weights are the mean over several."""
    return next(
        ({"heads": variable.attrs["heads"]} for variable in stored.variables.values() if "heads" in variable.attrs), {}
    )


def long_name(name: str, values: xr.DataArray) -> str:
    """Return a quantity's title. It is the same for every run, so it has no note on one run's heads."""
    return QUANTITIES[name].long_name if name in QUANTITIES else str(values.attrs.get("long_name", name))


def at_step(
    run: Run, name: str, step: int | None, by: Regrouping | None = None, token: int | None = None
) -> xr.Dataset | None:
    """Return a quantity of one run's record, or None if the run lacks either."""
    stored = inputs(run, name)
    record = None if stored is None else record_at(stored, step)
    if record is None:
        return None
    record = record if token is None else record.isel(token=token)
    return regroup(derive(load(record), name), by)


def interval_names(name: str) -> list[str]:
    """Return the names of the two ends of a quantity's interval, or none if it cannot have one."""
    return [end for end in (f"{name}_low", f"{name}_high") if end in QUANTITIES]


def with_interval(part: xr.Dataset, run: Run, name: str, step: int | None) -> xr.Dataset:
    """Add to `at_step` of a quantity the ends of its interval, where the run has one that is worth drawing."""
    if attributes(run).get("data", {}).get("sequences", 0) < DOCUMENTS_FOR_A_BAND:
        return part
    ends = {end: at_step(run, end, step) for end in interval_names(name)}
    return part.assign({end: found.variables[end] for end, found in ends.items() if found is not None})


def spread_out(count: int, limit: int | None) -> np.ndarray:
    """Return at most `limit` of `count` places, with both ends. A stride of 2^n lets runs share steps."""
    if limit is None:
        return np.arange(count)
    require_count("limit", limit, least=2)
    stride = 2 ** math.ceil(math.log2(max(1, (count - 1) / (limit - 1))))
    return np.unique(np.r_[np.arange(0, count, stride), np.arange(count)[-1:]])


def over_steps(
    run: Run, name: str, limit: int | None, by: Regrouping | None, labels: Mapping[str, str]
) -> xr.Dataset | None:
    """Return a quantity along `step`, with `tokens_seen`. None if the run lacks it, the steps or a label."""
    stored = inputs(run, name)
    if stored is None or not stored.sizes.get("step"):
        return None
    places = spread_out(stored.sizes["step"], limit)
    stored = with_labels(stored)
    batches = np.split(places, range(BATCH, len(places), BATCH))
    if all(values.ndim == 1 for values in stored.data_vars.values()):
        batches = [np.arange(stored.sizes["step"])]  # one number a step is cheap, and thinning it would hide spikes
    by = by or next((dim for dim in ("kind", "source", "block") if dim in labels), None)
    parts = []
    for batch in batches:
        part = regroup(derive(load(stored.isel(step=batch)), name), by)
        wanted = {dim: label for dim, label in labels.items() if dim != "stat" or dim in part[name].dims}
        if not all(dim in part[name].dims and label in part[dim].values for dim, label in wanted.items()):
            return None
        parts.append(part.sel(wanted).copy(deep=True))
    whole = xr.concat(parts, "step", data_vars="minimal", coords="minimal", compat="override", join="exact")
    if name == "tokens_seen":
        return whole
    return whole.assign_coords(tokens_seen=("step", _tokens_seen(run, whole["step"].values)))


def losses(run: Run, with_tokens: bool = False) -> dict[str, xr.Dataset]:
    """Return the run's loss curves by label, in the order of `loss_names`; or else the loss of its records."""
    scalars, depth = logged(run), group(run, "depth")
    curves = {name: scalars[name] for name in loss_names(run)}
    if not curves and depth is not None and "step" in depth.dims:
        curves = {OF_RECORD: depth["loss"]}
    found = {}
    for label, stored in curves.items():
        values = stored.values
        if np.isnan(values).all():
            continue
        kept = ~np.isnan(values) | (label == OF_RECORD)  # among scalars, NaN means "not logged at this step"
        steps = stored["step"].values[kept]
        seen = {"tokens_seen": ("step", _tokens_seen(run, steps))} if with_tokens else {}
        found[label] = xr.Dataset({"loss": ("step", values[kept])}, {"step": steps} | seen)
    return found


def _tokens_seen(run: Run, steps: np.ndarray) -> np.ndarray:
    """Return the tokens seen at these steps. Between records, they lie on a straight line."""
    depth = group(run, "depth")
    if depth is None or "tokens_seen" not in depth or not depth.sizes.get("step"):
        return np.full(len(steps), np.nan)
    return np.interp(steps, depth["step"].values, depth["tokens_seen"].values, left=np.nan, right=np.nan)


def of_each(
    data: Data, name: str, evaluate: Callable[[Run], xr.Dataset | None], wanted: str = ""
) -> dict[str, xr.Dataset]:
    """Evaluate a quantity for the runs that have it. If none does, raise an error that says why."""
    runs = by_name(data)
    if not isinstance(name, str):
        raise InputError(f"Expected the name of a quantity; got {name!r:.60}.")
    parts = {key: evaluate(run) for key, run in runs.items()}
    found = {key: part for key, part in parts.items() if part is not None}
    if found:
        return found
    scalars = [LOGGED + scalar for run in runs.values() for scalar in logged(run)]
    known = [*QUANTITIES, *quantities_of(runs), *scalars]
    if name not in known and LOGGED + name not in known:
        closest = difflib.get_close_matches(name, known, cutoff=0.4)
        raise InputError(f"There is no quantity {name!r}. Closest: {listed(dict.fromkeys(closest or known))}.")
    if not any(record_at(run) is not None for run in runs.values()):
        raise InputError("There is no record yet.")
    is_stored = any(inputs(run, name) is not None for run in runs.values())
    raise InputError(f"There is no {name}{wanted} here.{'' if is_stored else _hint(name)}")


def _hint(name: str) -> str:
    needed = METRICS[name].needs[0][0] if name in METRICS else name
    if name.endswith(("_low", "_high")):
        return " Intervals come from al.capture on several documents."
    hints = {
        "position_": " Profiles by position come from al.capture, and not from the recorder.",
        "token_logit": " It needs per_token=True, and a linear head after the final norm.",
        "token_alpha": " It needs per_token=True, and a softmax over blocks.",
        "token_": " Measure with per_token=True.",
        "alpha": " Only a softmax over blocks has one; every run has mixing.",
        "query": " The model's queries are not known.",
    }
    return next((hint for start, hint in hints.items() if needed.startswith(start)), "")


def each_at(data: Data, name: str, step: int | None, by: Regrouping | None = None) -> dict[str, xr.Dataset]:
    """Return `at_step` of the runs that have the quantity."""
    return of_each(data, name, lambda run: at_step(run, name, step, by))


def at_hand(runs: Mapping[str, Run], names: Collection[str], step: int | None) -> Mapping[str, Run]:
    """Read each run's record once, with all that several quantities of one step need."""
    if not all(name in QUANTITIES and "token" not in QUANTITIES[name].dims for name in names):
        return runs
    found = {}
    for key, run in runs.items():
        depth = group(run, "depth") or xr.Dataset()
        record = part_of_record(run, {variable for name in names for variable in _needs(depth, name)}, step)
        if record is not None:
            found[key] = load(record)
    return found or runs


def each_over(
    data: Data, name: str, limit: int | None, by: Regrouping | None, labels: Mapping[str, str]
) -> dict[str, xr.Dataset]:
    """Return `over_steps` of the runs that have the quantity."""
    chosen = "".join(f", at {dim} {label!r}" for dim, label in labels.items())
    parts = of_each(data, name, lambda run: over_steps(run, name, limit, by, labels), f" over steps{chosen}")
    if "block" in labels:
        members = {(*part["source"].values[part["source_block"].values == labels["block"]],) for part in parts.values()}
        if len(members) > 1:
            raise InputError(f"{labels['block']} holds other sources from run to run. Choose a source instead.")
    return parts


def as_list(names: str | Iterable[str]) -> Sequence[str]:
    """Return one name or several as a list, in the form in which results are named."""
    found = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not found or not all(isinstance(name, str) for name in found):
        raise InputError(f"Expected the name of a quantity, or a list of them; got {names!r:.60}.")
    return [result_name(name) for name in found]
