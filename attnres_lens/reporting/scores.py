"""Downstream scores as rows of words, for the report."""

import math
from collections.abc import Mapping
from typing import Any

from attnres_lens.analysis.scores import Score, ScoreRow, compare_with_own_baselines, with_error
from attnres_lens.analysis.selection import Run

#: A difference is called better or worse if its interval of this confidence leaves out 0.
CONFIDENCE = 0.95


def score_rows(runs: Mapping[str, Run], step: int | None) -> dict[str, Any] | None:
    """Return the models, baselines, rows and notes of the table of scores, or None if no run has scores."""
    comparison = compare_with_own_baselines(runs, step)
    if not comparison.rows:
        return None
    rows = [
        {
            "task": row.task,
            "settings": row.settings,
            "metric": row.metric,
            "direction": {1: "higher is better", -1: "lower is better", 0: ""}[row.direction],
            "cells": [_cell(row, row.scores.get(model)) for model in comparison.models],
        }
        for row in comparison.rows
    ]
    return {"models": comparison.models, "baselines": comparison.baselines, "rows": rows, "notes": comparison.notes}


def _cell(row: ScoreRow, score: Score | None) -> dict[str, str]:
    if score is None:
        return {"value": "", "step": "", "difference": "", "verdict": ""}
    is_compared = not math.isnan(score.difference)
    return {
        "value": with_error(score.value, score.stderr),
        "step": "" if math.isnan(score.step) else f"step {score.step:,.0f}",
        "difference": with_error(score.difference, score.difference_stderr, signed=True) if is_compared else "",
        "verdict": _verdict(row, score),
    }


def _verdict(row: ScoreRow, score: Score) -> str:
    if math.isnan(score.difference_stderr) or not row.direction:
        return ""
    from scipy.special import stdtrit  # a report without scores should not wait for this import

    n_errors = stdtrit(row.n_documents - 1, (1 + CONFIDENCE) / 2)
    if abs(score.difference) <= n_errors * score.difference_stderr:
        return "within noise"
    return "better" if score.difference * row.direction > 0 else "worse"
