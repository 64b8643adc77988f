"""Tidy CSV: a column for each dimension, and a row for each value."""

import csv
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import pandas as pd
import xarray as xr

from attnres_lens.analysis import effects, evaluation
from attnres_lens.analysis.catalog import QUANTITIES
from attnres_lens.analysis.regrouping import By
from attnres_lens.analysis.selection import Data, Run, by_name, group, load, over_training, record_at, with_labels
from attnres_lens.errors import InputError
from attnres_lens.reporting import files
from attnres_lens.schema import ABLATION_PREFIX

#: Coordinates that are part of an answer. The others only describe a dimension's labels.
KEPT = ("run", "step", "tokens_seen", "uniform", "baseline", "rule", "reader_label", "source_label")
#: Where one label of these was chosen, the table says which.
CHOSEN = ("reader", "source", "block", "stat")
ABOUT_TOKENS = ("token_sequence", "token_position", "token_text")
ROWS_AT_ONCE = 200_000


Result = xr.DataArray | xr.Dataset


def to_csv(*results: Result | Mapping[str, Result]) -> str:
    """Results of `al.analysis` or `al.ablate` as CSV text, one below the other. A dict's keys fill the column `run`.

    NaN is an empty field.
    Text is quoted. If a spreadsheet would run it as a formula, or it starts with an apostrophe, it gains an apostrophe.
    """
    frames = []
    for result in results or [None]:
        is_named = isinstance(result, Mapping) and not isinstance(result, xr.Dataset) and result
        for key, it in result.items() if is_named else [(None, result)]:  # type: ignore[union-attr]
            if not isinstance(it, Result):
                raise InputError(f"to_csv takes a DataArray or a Dataset, or a dict of them; got {it!r:.60}.")
            table = it.to_dataset(name=it.name or "value") if isinstance(it, xr.DataArray) else it
            frames.append(_frame(table if key is None else table.assign_coords(run=key)))
    return _text(pd.concat(frames), header=True)


def at_step(data: Data, names: Iterable[str], step: int | None, by: By | None = None, losses: bool = False) -> str:
    """The numbers behind a figure of one step, with each run's own labels; with `losses`, its loss curves too."""
    return to_csv(*(evaluation.each_at(data, it, step, by) for it in names), *(_losses(data) if losses else ()))


def over_steps(data: Data, names: Iterable[str], labels: Mapping[str, str], limit: int = evaluation.LIMIT) -> str:
    """The numbers behind a figure over training, before any mean over depth or seeds."""
    return to_csv(*(evaluation.each_over(data, it, limit, None, labels) for it in names))


def of_losses(data: Data) -> str:
    """Every point of the loss curves, which their figure thins."""
    return to_csv(*_losses(data))


def _losses(data: Data) -> Iterator[Mapping[str, xr.Dataset]]:
    for key, run in over_training(by_name(data)).items():
        yield from ({key: it.assign(kind_of_loss=label)} for label, it in evaluation.losses(run).items())


def export(data: Data, name: str, path: str | os.PathLike[str], step: int | None = None) -> Path:
    """Write one of `al.analysis.QUANTITIES`, or a logged scalar, as `to_csv` does: at every step, or at one.

    Each run keeps its own labels, and is read a few records at a time. A stored ablation goes by its group's name, as
    in `ablation-source-zero`.
    """
    runs = by_name(data)
    if isinstance(name, str) and name.startswith(ABLATION_PREFIX):
        found = effects.each_ablation(runs, name.removeprefix(ABLATION_PREFIX), step)
        whole = {key: load(it) for key in found if step is None and (it := group(runs[key], name)) is not None}
        return files.write(path, ".csv", [to_csv(found | {key: it.drop_vars("digest") for key, it in whole.items()})])
    stored = evaluation.of_each(runs, name, lambda run: evaluation.inputs(run, name))
    parts = (part.assign_coords(run=key) for key, it in stored.items() for part in _parts(runs[key], it, name, step))
    return files.write(path, ".csv", (_text(_frame(it), header=not n) for n, it in enumerate(parts)))


def _parts(run: Run, stored: xr.Dataset, name: str, step: int | None) -> Iterator[xr.Dataset]:
    is_per_token = name in QUANTITIES and "token" in QUANTITIES[name].dims
    if is_per_token and (tokens := group(run, "tokens") or group(run, "depth")):
        stored = stored.assign({it: tokens[it] for it in ABOUT_TOKENS})
    if step is not None and "step" in stored.dims and (record := record_at(stored, step)) is not None:
        stored = stored.sel(step=[int(record.coords.get("step", 0))])
    if "step" not in stored.dims:
        stored = stored.drop_vars("step", errors="ignore").expand_dims(step=[float(stored.coords.get("step", "nan"))])
    stored = with_labels(stored)
    count = stored.sizes["step"]
    stride = max(1, ROWS_AT_ONCE * count // max(1, *(it.size for it in stored.data_vars.values())))
    for start in range(0, max(1, count), stride):
        batch = load(stored.isel(step=slice(start, start + stride)))
        part = evaluation.derive(batch, name)
        if f"{name}_uniform" in part:
            part = part.rename({f"{name}_uniform": "uniform"})
        yield part.assign({it: batch[it] for it in ABOUT_TOKENS if is_per_token})


def _frame(table: xr.Dataset) -> pd.DataFrame:
    dims = list(dict.fromkeys(dim for it in sorted(table.data_vars.values(), key=lambda v: -v.ndim) for dim in it.dims))
    kept = [key for key, it in table.coords.items() if key in dims or (key in KEPT and set(it.dims) <= set(dims))]
    kept += [it for it in CHOSEN if it in table.coords and not table[it].dims]
    table = table.drop_vars(set(table.coords) - set(kept))
    frame = table.to_dataframe(dims).reset_index() if dims else table.expand_dims("row").to_dataframe()
    first = [it for it in ("run", "step") if it in frame]
    return frame[list(dict.fromkeys([*first, *dims, *table.data_vars, *kept]))]


def _text(frame: pd.DataFrame, header: bool) -> str:
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = frame[column].map({it: _as_text(it) for it in frame[column].dropna().unique()})
    frame.columns = [_as_text(it) for it in frame.columns]
    return frame.to_csv(index=False, header=header, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _as_text(value: object) -> str:
    text = str(value)
    return f"'{text}" if text.startswith(("\t", "\r", "'")) or text.lstrip().startswith(("=", "+", "-", "@")) else text
