"""Tidy CSV: a column for each dimension, and a row for each value."""

import csv
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from attnres_lens.analysis import effects, evaluation, queries, tokenwise
from attnres_lens.analysis.catalog import QUANTITIES
from attnres_lens.analysis.regrouping import Regrouping
from attnres_lens.analysis.selection import Data, Run, by_name, group, load, logged, over_training, records, with_labels
from attnres_lens.analysis.step_history import loss_curve, peaks, watched_steps
from attnres_lens.errors import InputError, require_count
from attnres_lens.files import PathLike
from attnres_lens.plot.depth_panels import DepthPanel
from attnres_lens.plot.spikes import COLUMNS, TITLES
from attnres_lens.reporting import files
from attnres_lens.schema import ABLATION_PREFIX

#: Coordinates that are part of an answer. The others only describe a dimension's labels.
KEPT = ("run", "step", "tokens_seen", "uniform", "baseline", "rule", "reader_label", "source_label")
#: Where one label of these was chosen, the table says which.
CHOSEN = ("reader", "source", "block", "stat")
ABOUT_TOKENS = ("token_sequence", "token_position", "token_text")
ROWS_AT_ONCE = 200_000


AnalysisResult = xr.DataArray | xr.Dataset


def to_csv(*results: AnalysisResult | Mapping[str, AnalysisResult]) -> str:
    """Return results as CSV text, one below the other, with a column for each dimension and a row for each value.

    NaN is an empty field. Text is quoted. If a spreadsheet would run it as a formula, or it starts with an
    apostrophe, it gains an apostrophe.

    Args:
        results: Results of `al.analysis` or `al.ablate`, or dicts of them, whose keys fill the column `run`.
    """
    frames = []
    for result in results or [None]:
        if isinstance(result, Mapping) and not isinstance(result, xr.Dataset) and result:
            frames += [_frame(_as_table(own).assign_coords(run=key)) for key, own in result.items()]
        else:
            frames.append(_frame(_as_table(result)))
    return _text(pd.concat(frames), header=True)


def _as_table(result: object) -> xr.Dataset:
    if isinstance(result, xr.Dataset):
        # An ablation keeps a row for each edit. Its `output_change` has many for each, and is a table of its own.
        return result.drop_dims("other_source", errors="ignore") if "loss_change" in result else result
    if not isinstance(result, xr.DataArray):
        raise InputError(f"to_csv takes a DataArray or a Dataset, or a dict of them; got {result!r:.60}.")
    is_free = result.name and result.name != "run" and result.name not in result.coords
    return result.to_dataset(name=result.name if is_free else "value")


def at_step(
    data: Data, names: Iterable[str], step: int | None, by: Regrouping | None = None, losses: bool = False
) -> str:
    """Return the numbers behind a figure of one step, in each run's own labels. `losses` adds its loss curves."""
    return to_csv(*(_with_intervals(data, name, step, by) for name in names), *(_losses(data) if losses else ()))


def _with_intervals(data: Data, name: str, step: int | None, by: Regrouping | None) -> dict[str, xr.Dataset]:
    """Return a quantity with the ends of the bands that a line figure draws around it."""
    runs, parts = by_name(data), evaluation.each_at(data, name, step, by)
    if by is not None:
        return parts
    return {key: evaluation.with_interval(part, runs[key], name, step) for key, part in parts.items()}


def of_difference(pair: Data, name: str, step: int | None, by: Regrouping | None) -> str:
    """Return the difference of two runs, with the name and the step of each in every row."""
    table = queries.difference(pair, name, step, by=by).to_dataset(name=name)
    for side, (key, record) in zip(("first", "second"), records(pair, step).items(), strict=True):
        table[f"{side}_run"] = key
        table[f"{side}_step"] = record["step"].item() if "step" in record.coords else np.nan
    return to_csv(table)


def of_panels(panels: Iterable[DepthPanel]) -> str:
    """Return the curves of a figure over relative depth, each row with its panel's title and axis."""
    return to_csv(
        *(
            {key: curve.reset_coords("label").assign(panel=panel.title, quantity=panel.axis)}
            for panel in panels
            for key, curve in panel.curves.items()
        )
    )


def of_token(data: Data, name: str, token: int, step: int | None) -> str:
    """Return one token's part of a quantity. The shares of a logit come with its bias, so that they add up to it."""
    key, _ = tokenwise.one_run(data)
    if name == "token_logit_share":
        part = tokenwise.logit_terms(data, token, step)
    else:
        part = tokenwise.of_token(data, name, token, step)
    return to_csv({key: part.reset_coords(ABOUT_TOKENS)})


def around_step(data: Data, step: int, around: int) -> str:
    """Return the loss of the steps around a spike, and each part's gradient and update where they were watched."""
    tables = []
    for key, run in by_name(data).items():
        tables += _dense_loss(key, run, step - around, step + around)
        rows = watched_steps(run, step - around, step + around)
        tables += [] if rows is None else [{key: load(rows[list(TITLES)])}]
    return to_csv(*tables)


def of_every_step(data: Data) -> str:
    """Return a watched run's loss, and each part's greatest gradient and update in the stretch that ends at a step."""
    tables = []
    for key, run in by_name(data).items():
        tables += _dense_loss(key, run, None, None)
        tables += [{key: xr.Dataset({f"greatest_{name}": peaks(run, name, COLUMNS) for name in TITLES})}]
    return to_csv(*tables)


def _dense_loss(key: str, run: Run, first: int | None, last: int | None) -> list[dict[str, xr.Dataset]]:
    curve = loss_curve(run, first, last)
    return [] if curve is None else [{key: xr.Dataset({"loss": ("step", curve.values)}, {"step": curve.steps})}]


def over_steps(data: Data, names: Iterable[str], labels: Mapping[str, str], limit: int = evaluation.LIMIT) -> str:
    """Return the numbers behind a figure over training, before any mean over depth or seeds."""
    return to_csv(*(evaluation.each_over(data, name, limit, None, labels) for name in names))


def of_losses(data: Data) -> str:
    """Return every point of the loss curves, which their figure thins."""
    return to_csv(*_losses(data))


def _losses(data: Data) -> Iterator[Mapping[str, xr.Dataset]]:
    for key, run in over_training(by_name(data)).items():
        yield from ({key: curve.assign(kind_of_loss=label)} for label, curve in evaluation.losses(run).items())


def export(data: Data, name: str, path: PathLike, step: int | None = None) -> Path:
    """Write one quantity as `to_csv` does, and return the file's path.

    Each run keeps its own labels, and is read a few records at a time.

    Args:
        data: A record, a run, or a dict of them by name.
        name: Any name that `al.analysis.measure` takes, or a stored ablation's, such as `ablation-source-zero`.
        path: The table. An existing file is replaced only if it ends in `.csv`.
        step: Write only each run's latest values up to this step. A run that has none yet is left out.
    """
    runs = by_name(data)
    if step is not None:
        require_count("step", step, least=0)
    if _is_ablation(runs, name):
        return files.write(path, ".csv", [to_csv(_ablation_rows(runs, name, step))])
    name = evaluation.result_name(name)
    stored = _up_to(evaluation.of_each(runs, name, lambda run: evaluation.inputs(run, name)), name, step)
    parts = (part.assign_coords(run=key) for key in stored for part in _parts(runs[key], stored[key], name, step))
    pieces = (_text(_frame(part), header=number == 0) for number, part in enumerate(parts))
    return files.write(path, ".csv", pieces)


def _is_ablation(runs: Mapping[str, Run], name: object) -> bool:
    """Return whether the name means an ablation. A logged scalar may have a name like one."""
    if not isinstance(name, str) or not name.startswith(ABLATION_PREFIX):
        return False
    is_stored = any(name.removeprefix(ABLATION_PREFIX) in effects.kinds(run) for run in runs.values())
    return is_stored or not any(name in logged(run) for run in runs.values())


def _ablation_rows(runs: Mapping[str, Run], name: str, step: int | None) -> dict[str, xr.Dataset]:
    rows = effects.each_ablation(runs, name.removeprefix(ABLATION_PREFIX), step)
    for key in rows:
        stored = group(runs[key], name)
        if step is None and stored is not None:
            rows[key] = load(stored).drop_vars("digest")
    return _up_to(rows, name, step)


def _up_to(stored: dict[str, xr.Dataset], name: str, step: int | None) -> dict[str, xr.Dataset]:
    """Leave out the runs whose values all come after the step. It is an error if that leaves none."""
    if step is None:
        return stored
    firsts = {key: min(np.ravel(part.coords.get("step", 0)), default=np.inf) for key, part in stored.items()}
    kept = {key: part for key, part in stored.items() if firsts[key] <= step}
    if not kept:
        first = min(firsts.values())
        later = f" The first is at step {first}." if np.isfinite(first) else ""
        raise InputError(f"There is no {name} up to step {step}.{later}")
    return kept


def _parts(run: Run, stored: xr.Dataset, name: str, step: int | None) -> Iterator[xr.Dataset]:
    """Yield a quantity along `step`, in pieces of about `ROWS_AT_ONCE` values."""
    tokens = group(run, "tokens") or group(run, "depth")
    about_tokens = ABOUT_TOKENS if name in QUANTITIES and "token" in QUANTITIES[name].dims else ()
    if about_tokens and tokens:
        stored = stored.assign({column: tokens[column] for column in about_tokens})
    if "step" not in stored.dims:
        stored = stored.drop_vars("step", errors="ignore").expand_dims(step=[float(stored.coords.get("step", "nan"))])
    elif step is not None:
        stored = stored.sel(step=slice(None, step)).isel(step=[-1])
    stored = with_labels(stored)
    count = stored.sizes["step"]
    largest = max(1, *(values.size for values in stored.data_vars.values()))
    stride = max(1, ROWS_AT_ONCE * count // largest)
    for start in range(0, max(1, count), stride):
        batch = load(stored.isel(step=slice(start, start + stride)))
        part = evaluation.derive(batch, name)
        if f"{name}_uniform" in part:
            part = part.rename({f"{name}_uniform": "uniform"})
        yield part.assign({column: batch[column] for column in about_tokens})


def _frame(table: xr.Dataset) -> pd.DataFrame:
    """Return a row for each value, with the columns `run` and `step` first."""
    widest_first = sorted(table.data_vars.values(), key=lambda values: -values.ndim)
    dims = list(dict.fromkeys(dim for values in widest_first for dim in values.dims))
    kept = [key for key, coord in table.coords.items() if key in dims or (key in KEPT and set(coord.dims) <= set(dims))]
    kept += [dim for dim in CHOSEN if dim in table.coords and not table[dim].dims]
    table = table.drop_vars(set(table.coords) - set(kept))
    frame = table.to_dataframe(dims).reset_index() if dims else table.expand_dims("/row").to_dataframe()
    first = [column for column in ("run", "step") if column in frame]
    return frame[list(dict.fromkeys([*first, *dims, *table.data_vars, *kept]))]


def _text(frame: pd.DataFrame, header: bool) -> str:
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = frame[column].map({value: _as_text(value) for value in frame[column].dropna().unique()})
    frame.columns = [_as_text(name) for name in frame.columns]
    return frame.to_csv(index=False, header=header, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _as_text(value: object) -> str:
    """Return text that a spreadsheet will not run as a formula."""
    text = str(value)
    return f"'{text}" if text.startswith(("\t", "\r", "'")) or text.lstrip().startswith(("=", "+", "-", "@")) else text
