"""Any quantity by name: at a step, over steps, side by side, or as a difference."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from attnres_lens.analysis import evaluation
from attnres_lens.analysis.evaluation import LIMIT, each_at, each_over
from attnres_lens.analysis.joining import join, on_shared_axes, warn_if_unlike
from attnres_lens.analysis.regrouping import Regrouping, has_blocks, regroup, visible
from attnres_lens.analysis.selection import Data, Run, by_name, group, is_lone, load, record_at
from attnres_lens.analysis.weights import ReaderWeights, bare, block_numbers, mean, newest_places, share, total
from attnres_lens.errors import InputError

#: A pattern has settled once it stays within this share of its greatest distance from the last one.
SETTLED = 0.1
#: With less drift than this, a pattern never moved.
STILL = 0.01
#: These shrink as a reader gets more sources, so their difference between two depths shows nothing else.
BY_COUNT = ("share", "alpha", "contribution", "signed_share", "final_share")
#: These have a value only for the sources that can reach a reader, which in a parallel layer are not all before it.
OF_REACHED = ("share", "ratio_to_uniform")
#: Beside a difference of matrices, this variable is above 0 in the cells that one of the two runs does not have.
UNPAIRED = "unpaired"


def measure(data: Data, name: str, step: int | None = None, *, by: Regrouping | None = None) -> xr.DataArray:
    """Return one quantity of one record of each run.

    A metric of the weights has the coordinate `uniform`: what it would be with no preference. Several runs are joined
    as in `align`.

    Args:
        data: A record, a run, or a dict of them by name.
        name: One of `al.analysis.QUANTITIES`, a variable of a statistic of your own, or a logged scalar.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        by: Regroups the result by "source", by "block", or into means by "kind" of sublayer.

    Example:
        al.analysis.measure(runs, "locality", by="kind").sel(kind="mlp")
    """
    warn_if_unlike(data)
    name = evaluation.result_name(name)
    return _array(_together(data, _in_same_blocks(each_at(data, name, step, by), name, by)), name)


def history(
    data: Data, name: str, *, by: Regrouping | None = None, limit: int | None = LIMIT, **labels: str
) -> xr.DataArray:
    """Return one quantity along `step`, with `tokens_seen` beside it. One number a step always comes whole.

    Args:
        data: A record, a run, or a dict of them by name.
        name: One of `al.analysis.QUANTITIES`, a variable of a statistic of your own, or a logged scalar.
        by: Regroups the result by "source", by "block", or into means by "kind" of sublayer.
        limit: The most records to read of each run, evenly spread. None reads all.
        labels: The part to take, as in `reader="final"`, `kind="mlp"` or `stat="max"`.

    Example:
        al.analysis.history(run, "mixing", reader="final", source="embed")
    """
    warn_if_unlike(data)
    name = evaluation.result_name(name)
    return _array(_together(data, _in_same_blocks(each_over(data, name, limit, by, labels), name, by)), name)


def align(
    data: Data, step: int | None = None, *, tokens_seen: float | None = None, names: str | Sequence[str] | None = None
) -> xr.Dataset:
    """Return several quantities of one record of each run, along `run`. Only those records are read.

    Runs whose blocks differ are compared by source. Runs whose depths differ take the deepest one's labels, each filled
    from the sublayer of its kind at the same relative depth, which `reader_label` and `source_label` name.

    Args:
        data: A record, a run, or a dict of them by name.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        tokens_seen: In place of `step`: take the latest record up to this many tokens.
        names: The quantities. By default, all that the records store, without queries and tokens.
    """
    runs = by_name(data)
    if step is not None and tokens_seen is not None:
        raise InputError("Give step or tokens_seen, not both.")
    warn_if_unlike(runs)
    parts = {}
    for key, run in runs.items():
        at = step if tokens_seen is None else _step_of(key, run, tokens_seen)
        record = record_at(run, at)
        if record is None:
            continue
        stored = [str(name) for name, values in record.data_vars.items() if not {"channel", "token"} & set(values.dims)]
        if names is None:
            parts[key] = load(record.drop_vars(set(record.data_vars) - set(stored)))
            continue
        quantities = [evaluation.at_step(run, name, at) for name in evaluation.as_list(names)]
        found = [quantity for quantity in quantities if quantity is not None]
        if found:
            parts[key] = xr.merge(found, compat="override", join="exact")
    for name in evaluation.as_list(names) if names is not None else ["mixing"]:
        if not any(name in part for part in parts.values()):
            each_at(runs, name, step)  # says why
    return join(parts, list(runs))


def _step_of(name: str, run: Run, tokens_seen: float) -> int | None:
    """Return the step of a run's latest record up to a number of tokens seen."""
    depth = group(run, "depth")
    if depth is None:
        return None
    seen = np.atleast_1d(depth["tokens_seen"].values)
    if "step" not in depth.coords or np.isnan(seen).all():
        raise InputError(f"{name} does not say how many tokens it has seen. Align by step.")
    steps = np.atleast_1d(depth["step"].values)
    return int(steps[seen <= tokens_seen].max(initial=steps[0]))


def difference(data: Data, name: str, step: int | None = None, *, by: Regrouping | None = None) -> xr.DataArray:
    """Return a quantity of the first of two runs minus the second's, aligned as in `align`.

    Args:
        data: A dict of two runs by name.
        name: One of `al.analysis.QUANTITIES`, a variable of a statistic of your own, or a logged scalar.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
        by: Regroups the result by "source", by "block", or into means by "kind" of sublayer. Blocks are those of the
            coarser run.
    """
    warn_if_unlike(data)
    return subtract(data, name, step, by)[name]


def subtract(data: Data, name: str, step: int | None, by: Regrouping | None) -> xr.Dataset:
    """Return what `difference` does, with `UNPAIRED` and all the coordinates that a heatmap needs."""
    runs = by_name(data)
    if len(runs) != 2:
        raise InputError(f"A difference takes two runs by name; got {len(runs)}.")
    parts = each_at(runs, name, step, None if by == "block" else by)
    absent = [key for key in runs if key not in parts]
    if absent:
        raise InputError(f"{absent[0]} has no {name}. Every run with a record has mixing, share and contribution.")
    depths = {part.sizes["source"] - 1 for part in parts.values()} if name in BY_COUNT else set()
    if len(depths) > 1:
        raise InputError(
            f"With {min(depths)} and {max(depths)} sublayers, {name} differs by the number of sources alone. "
            "Take the difference of ratio_to_uniform."
        )
    shared = list(on_shared_axes({key: _with_absent_cells(part, name) for key, part in parts.items()}).values())
    first, second = (part[name] for part in shared)
    if first.dtype.kind not in "fi" or name == "status" or first.shape != second.shape:
        raise InputError(f"These runs' {name} cannot be subtracted: it is no number, or their shapes differ.")
    # The deepest run lends its coordinates, and of two equally deep ones the one with the fewest blocks.
    lender = max(parts.values(), key=lambda part: (part.sizes.get("source", 0), -_n_blocks(part)))
    frame = lender.drop_vars([*lender.data_vars, "step"], errors="ignore")
    gap = (bare(first) - bare(second)).assign_attrs(long_name=f"difference in {first.attrs.get('long_name', name)}")
    frame = frame.assign({name: gap})
    if gap.dims == ("reader", "source"):
        frame[UNPAIRED] = bare(shared[0][UNPAIRED]) | bare(shared[1][UNPAIRED])
    return regroup(frame, "block" if by == "block" else None)


def cells_of(part: xr.Dataset, name: str) -> np.ndarray:
    """Return which cells a matrix of readers and sources has, whether or not their values are known."""
    if name in OF_REACHED:
        return np.arange(part.sizes["source"]) <= newest_places(part)[:, None]
    return visible(part).values


def _with_absent_cells(part: xr.Dataset, name: str) -> xr.Dataset:
    """Note the cells that a matrix does not have. Stretching it to a deeper run moves some among those that exist."""
    if part[name].dims not in (("reader", "source"), ("reader", "block")):
        return part
    return part.assign({UNPAIRED: (("reader", "source"), ~cells_of(part, name))})


def _n_blocks(part: xr.Dataset) -> float:
    return block_numbers(part)[-1] if "source" in part.coords and has_blocks(part) else np.inf


def drift(data: Data, *, limit: int | None = LIMIT) -> xr.Dataset:
    """Return how far each run's mixing pattern has moved.

    `from_first` and `to_last` are the part of a reader's `share` that must move to give that of the first and of the
    last record, averaged over readers. From `settled_step` on, `to_last` stays within a tenth of its peak. It is NaN if
    only the last record does, or if the pattern never moved. A decaying learning rate settles any pattern.

    Args:
        data: A record, a run, or a dict of them by name.
        limit: The most records to read of each run, evenly spread. None reads all.
    """
    warn_if_unlike(data)
    return _together(data, each_drift(data, limit))


def each_drift(data: Data, limit: int | None) -> dict[str, xr.Dataset]:
    """Return `drift` of each run that has records over steps."""
    return evaluation.of_each(data, "share", lambda run: _drift(run, limit), " over steps")


def _drift(run: Run, limit: int | None) -> xr.Dataset | None:
    stored = evaluation.inputs(run, "share")
    if stored is None or not stored.sizes.get("step"):
        return None
    stored = stored.isel(step=evaluation.spread_out(stored.sizes["step"], limit)).compute()
    weights, steps = ReaderWeights.of(stored), stored["step"].values
    shares = share(weights)
    first, last = (
        mean(total(abs(shares - shares.isel(step=end)), weights.seen) / 2, weights.n_blocks > 1, "reader")
        for end in (0, -1)
    )
    peak = float(last.fillna(0).max())
    since = np.flatnonzero(~(last.values <= SETTLED * peak)).max(initial=-1) + 1
    settled = float(steps[since]) if peak >= STILL and since < len(steps) - 1 else np.nan
    first.attrs = last.attrs = evaluation.heads_of(stored)
    return xr.Dataset({"from_first": first, "to_last": last, "settled_step": settled}, {"step": steps})


def _in_same_blocks(parts: dict[str, xr.Dataset], name: str, by: Regrouping | None) -> dict[str, xr.Dataset]:
    blockings = {
        (*part["source_block"].values,) for part in parts.values() if {"block", "source"} & set(part[name].dims)
    }
    if by == "block" and len(blockings) > 1:
        raise InputError("These runs' blocks differ. Compare them by source, or take the difference of two by block.")
    return parts


def _together(data: Data, parts: Mapping[str, xr.Dataset]) -> xr.Dataset:
    return next(iter(parts.values())) if is_lone(data) else join(parts, list(by_name(data)))


def _array(part: xr.Dataset, name: str) -> xr.DataArray:
    uniform = f"{name}_uniform"
    return part[name].assign_coords(uniform=part[uniform].variable) if uniform in part else part[name]
