"""From the harness's results to a labelled dataset, with what is needed to compare two models document by document.

Two models are scored on the same documents, so their errors are not independent. Each score therefore keeps its
documents' *deviations*: how far each one pulls the score, scaled so that their squares sum to the squared standard
error. The error of a difference is then the length of the difference of two such vectors.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import lm_eval
import numpy as np
import xarray as xr
from lm_eval.api import metrics

from attnres_lens.errors import InputError
from attnres_lens.score_schema import DEFINITIONS, MIXED_SHOTS
from attnres_lens.scoring.harness_model import HarnessModel

#: These settings of a task turn the answers into scores.
SCORING_RULES = ("filter_list", "metric_list", "process_results")
#: Each of these aggregations is a function of a weighted mean. Here is its slope, given the score.
SLOPES = {
    metrics.mean: lambda score: 1.0,
    metrics.perplexity: lambda score: -score,
    metrics.weighted_perplexity: lambda score: -score,
    metrics.bits_per_byte: lambda score: -1 / math.log(2),
}


@dataclass(frozen=True)
class HarnessRun:
    """This holds the harness's loaded tasks and groups, and its results."""

    loaded: Mapping[str, Any]
    results: Mapping[str, Any]

    def asked_for(self) -> list[str]:
        """Return the tasks and groups that were asked for and have scores. A group's members are left out."""
        return list(self.reported(self.outermost()))

    def outermost(self) -> list[str]:
        """Return the tasks and groups that are no member of a group."""
        members = {member for group in self.loaded["groups"].values() for member in group.child_names}
        return [name for name in [*self.loaded["tasks"], *self.loaded["groups"]] if name not in members]

    def reported(self, names: list[str]) -> Iterator[str]:
        """Yield these tasks and groups. A group that has no score of its own gives its members instead."""
        for name in names:
            if self.metrics_of(name):
                yield name
            elif name in self.loaded["groups"]:
                yield from self.reported(self.loaded["groups"][name].child_names)

    def metrics_of(self, name: str) -> list[str]:
        """Return the keys of a task's or a group's scores. Each reads METRIC,FILTER."""
        found = self.results["results"].get(name, {})
        return [key for key, value in found.items() if "," in key and "_stderr," not in key and isinstance(value, Real)]

    def scores_of(self, name: str, model: HarnessModel, precision: str) -> xr.Dataset:
        """Return a task's or a group's scores along `metric`, with its settings and those of the answering `model`."""
        tasks = self._tasks_in(name)
        keys = self.metrics_of(name)
        deviations = np.array([self._deviations(name, key) for key in keys])
        own = self.results["results"][name]
        resampled = [_number(own.get(key.replace(",", "_stderr,", 1))) for key in keys]
        lengths = np.linalg.norm(deviations, axis=1)
        directions = self.results["higher_is_better"].get(name, {})
        shots = {self.results["n-shot"][task] for task in tasks}
        cut = [model.cut_questions.get(task, set()) | model.long_texts.get(task, set()) for task in tasks]
        variables = {
            "value": ("metric", [float(own[key]) for key in keys]),
            "stderr": ("metric", np.where(np.isnan(lengths), resampled, lengths)),
            "deviation": (("metric", "document"), deviations),
            "direction": ("metric", [_direction(directions.get(key.partition(",")[0])) for key in keys]),
            "shots": shots.pop() if len(shots) == 1 else MIXED_SHOTS,
            "n_documents": deviations.shape[1],
            "n_cut": sum(map(len, cut)),
            "max_length": model.max_length,
            "digest": self.digest(name),
            "precision": precision,
            "harness": lm_eval.__version__,
        }
        return xr.Dataset(variables, {"metric": [key.removesuffix(",none") for key in keys]})

    def _tasks_in(self, name: str) -> list[str]:
        group = self.loaded["groups"].get(name)
        return [name] if group is None else [task.task_name for task in group.get_all_tasks()]

    def _n_documents(self, task: str) -> int:
        return len({sample["doc_id"] for sample in self.results["samples"][task]})

    def _deviations(self, name: str, key: str) -> np.ndarray:
        """Return one score's deviations. A group's are its tasks', each under that task's weight."""
        if name not in self.loaded["groups"]:
            return self._deviations_of_task(name, key)
        aggregations = self.loaded["groups"][name].aggregate_metric_list
        by_size = next(entry.weight_by_size for entry in aggregations if entry.metric == key.partition(",")[0])
        parts, total_weight = [], 0
        for task in self._tasks_in(name):
            own = self.results["results"][task]
            if key in own:
                weight = own["sample_len"] if by_size else 1
                parts.append(weight * self._deviations_of_task(task, key))
                total_weight += weight
            else:
                parts.append(np.zeros(self._n_documents(task)))
        return np.concatenate(parts) / total_weight

    def _deviations_of_task(self, task: str, key: str) -> np.ndarray:
        """Return the deviations by the delta method, which for a plain mean is exact. They are NaN where it fails."""
        metric, _, filter_name = key.partition(",")
        samples = [sample for sample in self.results["samples"][task] if sample["filter"] == filter_name]
        items = [sample[metric] for sample in samples if metric in sample["metrics"]]
        aggregation = self.loaded["tasks"][task].aggregation().get(metric, metrics.mean)
        n_documents = self._n_documents(task)
        if aggregation not in SLOPES or len(items) != n_documents or n_documents < 2:
            return np.full(n_documents, np.nan)
        values = np.array(items, float)
        totals, weights = values.T if values.ndim == 2 else (values, np.ones(n_documents))
        residuals = totals - weights * totals.sum() / weights.sum()
        slope = SLOPES[aggregation](self.results["results"][task][key])
        return slope * residuals / weights.sum() * math.sqrt(n_documents / (n_documents - 1))

    def digest(self, name: str) -> str:
        """Return a digest of all that the model was asked, of the right answers, and of how they were scored."""
        group = self.loaded["groups"].get(name)
        weighing = [] if group is None else [entry.weight_by_size for entry in group.aggregate_metric_list]
        digest = hashlib.blake2b(repr([name, self.metrics_of(name), weighing]).encode(), digest_size=8)
        for task in self._tasks_in(name):
            rules = [self.results["configs"][task].get(setting) for setting in SCORING_RULES]
            without_addresses = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(rules))
            digest.update(f"{self.results['versions'][task]} {without_addresses}".encode())
            for sample in self.results["samples"][task]:
                digest.update(json.dumps([sample["arguments"], sample["target_hash"]], default=str).encode())
        return digest.hexdigest()


def as_dataset(run: HarnessRun, model: HarnessModel, precision: str) -> xr.Dataset:
    """Return the scores of the tasks and groups that were asked for. A group's members are left out."""
    parts = {name: run.scores_of(name, model, precision) for name in run.asked_for()}
    if not parts:
        raise InputError(f"No metric of {', '.join(run.outermost())} gave a number.")
    all_metrics = list(dict.fromkeys(metric for part in parts.values() for metric in part["metric"].values.tolist()))
    most_documents = max(part.sizes["document"] for part in parts.values())
    alike = [
        part.reindex(metric=all_metrics).pad(document=(0, most_documents - part.sizes["document"]))
        for part in parts.values()
    ]
    scores = xr.concat(alike, "task", data_vars="all").assign_coords(task=list(parts))
    for name, definition in DEFINITIONS.items():
        scores[name].attrs["description"] = definition
    return scores


def _number(stderr: Any) -> float:
    """Return the harness's own standard error, or NaN where it writes N/A."""
    return float(stderr) if isinstance(stderr, Real) else math.nan


def _direction(higher_is_better: bool | None) -> float:
    return {True: 1.0, False: -1.0, None: 0.0}[higher_is_better]
