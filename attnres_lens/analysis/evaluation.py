"""One quantity of one run, reading no more of the run than it needs."""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import xarray as xr

from attnres_lens.analysis.catalog import METRICS, QUANTITIES
from attnres_lens.analysis.regrouping import By, regroup
from attnres_lens.analysis.selection import Data, Run, by_name, group, load, record_at, with_labels
from attnres_lens.errors import InputError, require_count
from attnres_lens.schema import listed

LOGGED = "scalars/"
OF_RECORD = "loss of the record"

#: How many records `history` reads of a run unless told otherwise, and how many of them are in memory at once.
LIMIT = 64
BATCH = 32


def logged(run: Run) -> dict[str, xr.DataArray]:
    """The run's scalars, still lazy, by the names that they were logged under."""
    scalars = group(run, "scalars") or xr.Dataset()
    return {str(it.attrs.get("long_name", key)): it for key, it in scalars.items()}


def inputs(run: Run, name: str) -> xr.Dataset | None:
    """The stored variables that a quantity is made from, with all coordinates, still lazy; None if absent."""
    for holder in filter(None, (group(run, it) for it in ("depth", "tokens"))):
        if needs := _needs(holder, name):
            # A live record has no loss of its own: only the loop knows it, and logs it.
            if name == "loss" and name in logged(run) and holder[name].isnull().all():
                return _logged_as(run, name)
            return holder.drop_vars([it for it in holder.data_vars if it not in needs])
    return None if name in QUANTITIES else _logged_as(run, name)


def _logged_as(run: Run, name: str) -> xr.Dataset | None:
    values = logged(run).get(name.removeprefix(LOGGED))
    return None if values is None else xr.Dataset({name: values.compute().dropna("step")})


def _needs(holder: xr.Dataset, name: str) -> tuple[str, ...]:
    options = METRICS[name].needs if name in METRICS else ((name,),)
    return next((needs for needs in options if all(it in holder.data_vars for it in needs)), ())


def derive(stored: xr.Dataset, name: str) -> xr.Dataset:
    """The quantity and, where it has one, `NAME_uniform`, with all the record's coordinates."""
    if name not in METRICS:
        return stored
    about, found = METRICS[name].definition, METRICS[name].formula(stored)
    attrs = {"long_name": about.long_name, "definition": about.text} | heads_of(stored)
    part = stored.drop_vars(list(stored.data_vars))
    results = zip((name, f"{name}_uniform"), found if isinstance(found, tuple) else (found,), strict=False)
    ordered = {key: xr.as_variable(it).transpose(..., *about.dims, missing_dims="ignore") for key, it in results}
    part.update({key: (it.dims, it.data, dict(attrs)) for key, it in ordered.items()})
    return part.assign_coords(other_reader=part["reader"].values) if "other_reader" in part.dims else part


def heads_of(stored: xr.Dataset) -> dict[str, int]:
    """The attribute `heads`, where weights are the mean over several."""
    return next(({"heads": it.attrs["heads"]} for it in stored.variables.values() if "heads" in it.attrs), {})


def long_name(name: str, values: xr.DataArray) -> str:
    """The same for every run, so without one run's note on its heads."""
    return QUANTITIES[name].long_name if name in QUANTITIES else str(values.attrs.get("long_name", name))


def at_step(run: Run, name: str, step: int | None, by: By | None = None, token: int | None = None) -> xr.Dataset | None:
    stored = inputs(run, name)
    if stored is None or (record := record_at(stored, step)) is None:
        return None
    record = record if token is None else record.isel(token=token)
    return regroup(derive(load(record), name), by)


def spread_out(count: int, limit: int | None) -> np.ndarray:
    """At most `limit` of `count` places, with both ends. The stride is a power of two, so that runs share steps."""
    if limit is None:
        return np.arange(count)
    require_count("limit", limit, least=2)
    stride = 2 ** math.ceil(math.log2(max(1, (count - 1) / (limit - 1))))
    return np.unique(np.r_[np.arange(0, count, stride), np.arange(count)[-1:]])


def over_steps(run: Run, name: str, limit: int | None, by: By | None, labels: Mapping[str, str]) -> xr.Dataset | None:
    """Along `step`, with `tokens_seen` beside it. None if the run lacks the quantity, the steps or a label."""
    stored = inputs(run, name)
    if stored is None or not stored.sizes.get("step"):
        return None
    places = spread_out(stored.sizes["step"], limit)
    stored = with_labels(stored)
    batches = np.split(places, range(BATCH, len(places), BATCH))
    if all(it.ndim == 1 for it in stored.data_vars.values()):
        batches = [np.arange(stored.sizes["step"])]  # one number a step is cheap, and thinning it would hide spikes
    by = by or next((it for it in ("kind", "source", "block") if it in labels), None)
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
    """`loss` along `step`, for each logged scalar with "loss" in its name or, without any, for the records."""
    named = {key: it for key, it in logged(run).items() if "loss" in key.lower() and "scale" not in key.lower()}
    if not named and (depth := group(run, "depth")) is not None and "step" in depth.dims:
        named = {OF_RECORD: depth["loss"]}
    found = {}
    for label, stored in named.items():
        values = stored.values
        # Among scalars, NaN means "not logged at this step".
        kept = ~np.isnan(values) | (label == OF_RECORD)
        if not np.isnan(values).all():
            steps = stored["step"].values[kept]
            seen = {"tokens_seen": ("step", _tokens_seen(run, steps))} if with_tokens else {}
            found[label] = xr.Dataset({"loss": ("step", values[kept])}, {"step": steps} | seen)
    return found


def _tokens_seen(run: Run, steps: np.ndarray) -> np.ndarray:
    """Between records, where scalars may be logged, along a straight line."""
    depth = group(run, "depth")
    if depth is None or "tokens_seen" not in depth or not depth.sizes.get("step"):
        return np.full(len(steps), np.nan)
    return np.interp(steps, depth["step"].values, depth["tokens_seen"].values, left=np.nan, right=np.nan)


def of_each(
    data: Data, name: str, evaluate: Callable[[Run], xr.Dataset | None], wanted: str = ""
) -> dict[str, xr.Dataset]:
    """The runs that have a quantity. It is an error if none does."""
    runs = by_name(data)
    if not isinstance(name, str):
        raise InputError(f"Expected the name of a quantity; got {name!r:.60}.")
    if found := {key: part for key, run in runs.items() if (part := evaluate(run)) is not None}:
        return found
    known = [*QUANTITIES, *(LOGGED + it for run in runs.values() for it in logged(run))]
    if name not in known and LOGGED + name not in known:
        closest = difflib.get_close_matches(name, known, cutoff=0.4)
        raise InputError(f"There is no quantity {name!r}. Closest: {listed(dict.fromkeys(closest or known))}.")
    if not any(record_at(run) is not None for run in runs.values()):
        raise InputError("There is no record yet.")
    is_stored = any(inputs(run, name) is not None for run in runs.values())
    raise InputError(f"There is no {name}{wanted} here.{'' if is_stored else _hint(name)}")


def _hint(name: str) -> str:
    needed = METRICS[name].needs[0][0] if name in METRICS else name
    hints = {
        "token_logit": " It needs per_token=True, and a linear head after the final norm.",
        "token_alpha": " It needs per_token=True, and a softmax over blocks.",
        "token_": " Measure with per_token=True.",
        "alpha": " Only a softmax over blocks has one; every run has mixing.",
        "query": " The model's queries are not known.",
    }
    return next((hint for start, hint in hints.items() if needed.startswith(start)), "")


def each_at(data: Data, name: str, step: int | None, by: By | None = None) -> dict[str, xr.Dataset]:
    return of_each(data, name, lambda run: at_step(run, name, step, by))


def at_hand(runs: Mapping[str, Run], names: Collection[str], step: int | None) -> Mapping[str, Run]:
    """For several quantities of one step: records with all that those need, read once."""
    if not all(it in QUANTITIES and "token" not in QUANTITIES[it].dims for it in names):
        return runs
    found = {}
    for key, run in runs.items():
        if (depth := group(run, "depth")) is not None:
            needed = {it for name in names for it in _needs(depth, name)}
            if (record := record_at(depth.drop_vars(set(depth.data_vars) - needed), step)) is not None:
                found[key] = load(record)
    return found or runs


def each_over(
    data: Data, name: str, limit: int | None, by: By | None, labels: Mapping[str, str]
) -> dict[str, xr.Dataset]:
    chosen = "".join(f", at {dim} {label!r}" for dim, label in labels.items())
    parts = of_each(data, name, lambda run: over_steps(run, name, limit, by, labels), f" over steps{chosen}")
    if "block" in labels:
        members = {(*it["source"].values[it["source_block"].values == labels["block"]],) for it in parts.values()}
        if len(members) > 1:
            raise InputError(f"{labels['block']} holds other sources from run to run. Choose a source instead.")
    return parts


def as_list(names: str | Iterable[str]) -> Sequence[str]:
    found = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not found or not all(isinstance(it, str) for it in found):
        raise InputError(f"Expected the name of a quantity, or a list of them; got {names!r:.60}.")
    return found
