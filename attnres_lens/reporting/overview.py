"""Runs and the scorecard as rows of words, for the report and the dashboard."""

import math
from collections.abc import Mapping
from typing import Any

import xarray as xr

from attnres_lens.analysis.claims import is_standard
from attnres_lens.analysis.evaluation import OF_RECORD, losses
from attnres_lens.analysis.seeds import settings
from attnres_lens.analysis.selection import Run, attributes, record_at

MAX_SETTINGS = 6
#: Other columns say these.
SAID = ("residual", "block_size", "n_layers", "parameters", "compute", "text_digest")


def describe(run: Run, step: int | None = None) -> dict[str, str]:
    """Return what a run is and how far it has come, by column. What the run does not say is empty."""
    model, record = attributes(run).get("model", {}), record_at(run, step)
    kind, loss = _loss(run, record, step)
    return {
        "model": model.get("name") or model.get("class") or "",
        "scheme": "" if record is None else _scheme(run, record),
        "parameters": f"{model['n_parameters']:,}" if "n_parameters" in model else "",
        "sublayers": "" if record is None else str(record.sizes["source"] - 1),
        "step": _step(record),
        "loss": "" if math.isnan(loss) else f"{loss:.4f}",
        "kind of loss": "" if math.isnan(loss) else kind,
        "state": attributes(run).get("state", ""),
    }


def _scheme(run: Run, record: xr.Dataset) -> str:
    """Return the residual scheme as the model's settings name it, or else as the records show it."""
    named = attributes(run).get("model", {}).get("config", {}).get("residual")
    if named not in (None, "block"):
        return str(named)
    blocks = record["source_block"].values.tolist()
    if named == "block" or "alpha" in record:
        size = max(map(blocks.count, set(blocks)))
        return f"blocks of {size}" if size > 1 else "full"
    return "standard" if is_standard(run) else "other"


def _loss(run: Run, record: xr.Dataset | None, step: int | None) -> tuple[str, float]:
    """Return the kind and the latest value of the run's loss. The kind names its step, if that is not the record's."""
    record_step = None if record is None else int(record.coords.get("step", 0))
    for label, curve in losses(run).items():
        known = curve["loss"].sel(step=slice(None, step))
        if not known.size:
            continue
        last = int(known["step"][-1])
        # A logged NaN is not stored, so a run that diverged ends with an old value, which must not pass for new.
        first_nan = attributes(run).get("first_nan", {}).get(label, -1)
        if last < first_nan and (step is None or first_nan <= step):
            return f"{label} at step {last:,}, then NaN", float(known[-1])
        return label if record_step in (None, last) else f"{label} at step {last:,}", float(known[-1])
    return OF_RECORD, math.nan if record is None else float(record["loss"])


def _step(record: xr.Dataset | None) -> str:
    if record is None:
        return "no record"
    return f"{int(record['step']):,}" if "step" in record.coords else ""


def table(rows: Mapping[str, Mapping[str, str]], runs: Mapping[str, Run]) -> dict[str, dict[str, str]]:
    """Return rows of `describe` by name, with the settings in which the runs differ, and without empty columns."""
    stated = {name: settings(runs[name]) for name in rows}
    differing = _differing(list(stated.values()))[:MAX_SETTINGS]
    whole = {}
    for name, row in rows.items():
        own_settings = {key: _short(stated[name].get(key, "")) for key in differing if key not in row}
        whole[name] = {"run": name, **row, **own_settings}
    used = {key for row in whole.values() for key, text in row.items() if text}
    return {name: {key: text for key, text in row.items() if key in used} for name, row in whole.items()}


def _differing(all_settings: list[dict[str, Any]]) -> list[str]:
    """Return the settings that have several values, other than those that have a column already."""
    values: dict[str, set[str]] = {}
    for stated in all_settings:
        for key, value in stated.items():
            values.setdefault(key, set()).add(repr(value))
    return [key for key in values if len(values[key]) > 1 and not key.startswith("model.") and key not in SAID]


def _short(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 40 else f"{text[:39]}…"


def claims(card: xr.Dataset) -> dict[str, Any]:
    """Return a `scorecard` as its columns' heads, and a row of cells for each claim."""
    frame = card.to_dataframe().reset_index()
    models = frame.drop_duplicates("model").to_dict("records")
    for model in models:
        against = f"against {model['baseline']}" if model["baseline"] else "alone"
        model["against"] = against + (f", at step {model['step']:,.0f}" if model["step"] >= 0 else "")
    return {"models": models, "claims": [rows.to_dict("records") for _, rows in frame.groupby("claim", sort=False)]}
