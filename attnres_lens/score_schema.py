"""The names and definitions of downstream scores, which the scoring, the store and the analysis share."""

from collections.abc import Iterator

import xarray as xr

#: A run keeps each task in a group `scores-TASK-DIGEST`, so that scores of other questions never share an array.
SCORES_PREFIX = "scores-"

#: This is a group's `shots`, if its tasks differ in them.
MIXED_SHOTS = -1

DEFINITIONS = {
    "value": "The score, as lm-evaluation-harness computes it.",
    "stderr": "Its standard error over documents. It leaves out the noise between training seeds.",
    "deviation": "Each document's part in that error: their squares sum to its square. NaN if the metric has none.",
    "direction": "1 if higher is better, -1 if lower is, and 0 if the task does not say. NaN if it lacks the metric.",
    "shots": "How many solved examples come before each question; -1 if a group's tasks differ.",
    "n_documents": "How many documents were scored.",
    "n_cut": "How many of them did not fit into the context.",
    "max_length": "The context, in tokens.",
    "digest": "Equal for equal prompts, answers, metrics and version of the task.",
    "precision": "The model's dtype.",
    "harness": "The version of lm-evaluation-harness.",
}


def are_scores(value: object) -> bool:
    """Return whether this is a result of `evaluate`."""
    return isinstance(value, xr.Dataset) and "task" in value.dims and DEFINITIONS.keys() <= value.variables.keys()


def by_task(scores: xr.Dataset) -> Iterator[xr.Dataset]:
    """Yield each task's part of a result of `evaluate`, without the blanks of other tasks' metrics and documents."""
    for task in scores["task"].values.tolist():
        part = scores.sel(task=task, drop=True)
        own_metrics = part["direction"].notnull().values
        part = part.isel(metric=own_metrics, document=slice(int(part["n_documents"])))
        yield part.drop_attrs(deep=False).assign(task=task)
