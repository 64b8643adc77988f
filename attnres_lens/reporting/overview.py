"""Runs and the scorecard as rows of words, for the report and the dashboard."""

import math
from collections.abc import Mapping
from typing import Any

import xarray as xr

from attnres_lens.analysis.claims import HELD_OUT, is_standard
from attnres_lens.analysis.evaluation import OF_RECORD, losses
from attnres_lens.analysis.seeds import settings
from attnres_lens.analysis.selection import Run, attributes, record_at

MAX_SETTINGS = 6
#: Other columns say these.
SAID = ("residual", "block_size", "n_layers", "parameters", "compute", "text_digest")


def describe(run: Run, step: int | None = None) -> dict[str, str]:
    """What a run is and how far it has come. What it does not say is empty."""
    model, record = attributes(run).get("model", {}), record_at(run, step)
    kind, loss = _loss(run, record, step)
    return {
        "model": model.get("name") or model.get("class") or "",
        "scheme": "" if record is None else _scheme(run, record),
        "parameters": f"{model['n_parameters']:,}" if "n_parameters" in model else "",
        "sublayers": "" if record is None else str(record.sizes["source"] - 1),
        "step": "no record" if record is None else f"{int(record['step']):,}" if "step" in record.coords else "",
        "loss": "" if math.isnan(loss) else f"{loss:.4f}",
        "kind of loss": "" if math.isnan(loss) else kind,
        "state": attributes(run).get("state", ""),
    }


def _scheme(run: Run, record: xr.Dataset) -> str:
    """As the model's settings name it, or else as the records show it."""
    named = attributes(run).get("model", {}).get("config", {}).get("residual")
    if named not in (None, "block"):
        return str(named)
    blocks = record["source_block"].values.tolist()
    if named == "block" or "alpha" in record:
        size = max(map(blocks.count, set(blocks)))
        return f"blocks of {size}" if size > 1 else "full"
    return "standard" if is_standard(run) else "other"


def _loss(run: Run, record: xr.Dataset | None, step: int | None) -> tuple[str, float]:
    """The latest held-out loss, or else any other."""
    curves = losses(run)
    for label in sorted(curves, key=lambda it: not HELD_OUT.search(it)):
        if (known := curves[label]["loss"].sel(step=slice(None, step))).size:
            last, value = int(known["step"][-1]), float(known[-1])
            # A logged NaN is not stored, so a run that diverged ends with an old value, which must not pass for new.
            is_old = record is not None and last < int(record.coords.get("step", 0))
            then = ", then NaN" if last < attributes(run).get("first_nan", {}).get(label, -1) and step is None else ""
            return label + (f" at step {last:,}" if is_old or then else "") + then, value
    return OF_RECORD, math.nan if record is None else float(record["loss"])


def table(rows: Mapping[str, Mapping[str, str]], runs: Mapping[str, Run]) -> dict[str, dict[str, str]]:
    """Rows of `describe` by name, with the settings in which the runs differ, and without empty columns."""
    stated = {name: settings(runs[name]) for name in rows}
    keys = dict.fromkeys(
        key for it in stated.values() for key in it if not key.startswith("model.") and key not in SAID
    )
    differing = [key for key in keys if len({repr(it[key]) for it in stated.values() if key in it}) > 1][:MAX_SETTINGS]
    whole = {
        name: {"run": name, **row} | {key: _short(stated[name].get(key, "")) for key in differing if key not in row}
        for name, row in rows.items()
    }
    used = {key for row in whole.values() for key, it in row.items() if it}
    return {name: {key: it for key, it in row.items() if key in used} for name, row in whole.items()}


def _short(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 40 else f"{text[:39]}…"


def claims(card: xr.Dataset) -> dict[str, Any]:
    """A `scorecard` as its columns' heads, and a row of cells for each claim."""
    frame = card.to_dataframe().reset_index()
    models = frame.drop_duplicates("model").to_dict("records")
    for it in models:
        against = f"against {it['baseline']}" if it["baseline"] else "alone"
        it["against"] = against + (f", at step {it['step']:,.0f}" if it["step"] >= 0 else "")
    return {"models": models, "claims": [rows.to_dict("records") for _, rows in frame.groupby("claim", sort=False)]}
