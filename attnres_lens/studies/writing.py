"""A study's table as people read it: in words and columns, and as files."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from attnres_lens.reporting import files, tables
from attnres_lens.studies.figures import figure

BLANK = "–"


def frames(table: xr.Dataset) -> list[pd.DataFrame]:
    """Return tables for reading: a row per arm and point, then a row per arm if there is a fit or a best shape.

    Args:
        table: A result of `al.studies.table`.
    """
    cells = [table.sel(point=point, arm=arm) for point in table["point"].values for arm in table["arm"].values]
    arms = [table.sel(arm=arm) for arm in table["arm"].values]
    made = [pd.DataFrame(map(_cell_row, cells)), pd.DataFrame(map(_arm_row, arms))]
    return [frame.loc[:, (frame != "").any()] for frame in made if frame.shape[1] > 1]


def summary(table: xr.Dataset) -> str:
    """Return a study's tables and caveats as plain text.

    Args:
        table: A result of `al.studies.table`.
    """
    about = (
        f"{table.attrs['study']}, on {table.attrs['text']}: held-out loss in nats per token, and its change from "
        f"{table.attrs['baseline']} under the same seed. In brackets, 95% intervals."
    )
    return "\n\n".join([about, *(frame.to_string(index=False) for frame in frames(table)), *table.attrs["caveats"]])


def save(table: xr.Dataset, folder: Path) -> tuple[Path, Path]:
    """Write `table.csv`, with all digits, and `figure.html`, which needs no network. Return their paths.

    Args:
        table: A result of `al.studies.table`.
        folder: Where to write. Earlier files of those names are replaced.
    """
    rows = tables.to_csv(table.drop_dims("seed"))
    page = figure(table).to_html()
    return files.write(folder / "table.csv", ".csv", [rows]), files.write(folder / "figure.html", ".html", [page])


def _cell_row(cell: xr.Dataset) -> dict[str, str]:
    row = {"point": cell["point"].item(), "arm": cell["arm"].item()}
    row |= {"parameters": _number(cell["parameters"], ",.0f"), "compute": _number(cell["compute"], ".2e")}
    row |= {
        "seeds": str(int(cell["n_seeds"])),
        "loss": "diverged" if cell["n_diverged"] else _interval(cell, "loss", ".3f"),
    }
    row["change"] = _interval(cell, "change", "+.3f")
    if "paper_loss" in cell:
        row |= {
            "paper's loss": _number(cell["paper_loss"], ".3f"),
            "paper's change": _number(cell["paper_change"], "+.3f"),
        }
    return row


def _arm_row(arm: xr.Dataset) -> dict[str, str]:
    row = {"arm": arm["arm"].item()}
    for name, style in {"exponent": ".3f", "multiplier": ".2f", "best_aspect": ".3g"}.items():
        if name in arm:
            title = name.replace("aspect", "width per layer").replace("_", " ")
            row[title] = _interval(arm, name, style)
            if f"paper_{name}" in arm:
                row[f"paper's {title}"] = _number(arm[f"paper_{name}"], style)
    return row


def _number(value: xr.DataArray, style: str) -> str:
    return BLANK if math.isnan(value) else format(float(value), style)


def _interval(data: xr.Dataset, name: str, style: str) -> str:
    middle, low, high = (_number(data[name + end], style) for end in ("", "_low", "_high"))
    return middle if np.isnan(data[f"{name}_low"]) else f"{middle} [{low}, {high}]"
