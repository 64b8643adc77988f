"""Downstream scores of several models, side by side."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from attnres_lens.analysis import seeds
from attnres_lens.analysis.claims import differing_settings, is_standard, own_baselines
from attnres_lens.analysis.selection import Data, Run, by_name, is_one_look, load, record_at
from attnres_lens.errors import InputError, LensWarning, require_count
from attnres_lens.schema import listed
from attnres_lens.score_schema import MIXED_SHOTS, SCORES_PREFIX, are_scores, by_task

QUANTITIES = ("value", "stderr", "difference", "difference_stderr", "step")

#: Scores by task, then by the digest of the questions, and then by model.
Parts = dict[str, dict[str, dict[str, xr.Dataset]]]


@dataclass(frozen=True)
class Score:
    """This is one model's score, and how it differs from the baseline's. What is not known is NaN."""

    value: float
    stderr: float
    difference: float
    difference_stderr: float
    step: float


@dataclass(frozen=True)
class ScoreRow:
    """This holds one metric of one set of questions, for each model that was scored on them."""

    task: str
    metric: str
    settings: str
    n_documents: int
    direction: int
    """It is 1 if higher is better, -1 if lower is, and 0 if the task does not say."""
    scores: dict[str, Score]


@dataclass(frozen=True)
class ScoreComparison:
    """This holds all scores of some models, and a sentence for each way in which they were not made alike."""

    models: list[str]
    """A baseline comes before the models that are set against it."""
    baselines: dict[str, str]
    """For each model that is set against another, this gives the other's name."""
    rows: list[ScoreRow]
    notes: list[str]


def score_table(data: Data, step: int | None = None, *, baseline: str | None = None) -> pd.DataFrame:
    """Return downstream scores side by side, with each model's difference from a baseline.

    Only scores of the very same questions share a row. If the shots, the limit or the task's version differ, each gets
    a row of its own and no difference. That comes with a `LensWarning`, as do different steps, dtypes and contexts.

    Args:
        data: Runs with stored scores, or results of `evaluate`, in a dict by name.
        step: Each run gives its latest scores up to this step. By default, its last.
        baseline: The name of the model that the others are set against. By default it is the first with standard
            residuals, or else the first.

    Returns:
        A row for each task, metric and settings. Each model has the columns `value`, `stderr`, `difference`,
        `difference_stderr` and `step`. The error of a difference is paired by document.

    Example:
        table = al.analysis.score_table(al.open_runs("runs"))
        table["block", "difference"]
    """
    comparison = compare_scores(data, step, baseline)
    if not comparison.rows:
        when = "" if step is None else f" up to step {step}"
        raise InputError(
            f"There are no scores here{when}. Make them with al.evaluate, and store them with save_scores."
        )
    for note in comparison.notes:
        warnings.warn(note, LensWarning, stacklevel=2)
    labels = [(row.task, row.metric, row.settings) for row in comparison.rows]
    columns = {
        (model, quantity): [getattr(row.scores.get(model), quantity, math.nan) for row in comparison.rows]
        for model in comparison.models
        for quantity in QUANTITIES
        if model != comparison.models[0] or not quantity.startswith("difference")
    }
    return pd.DataFrame(columns, pd.MultiIndex.from_tuples(labels, names=["task", "metric", "settings"]))


def compare_scores(data: Data, step: int | None = None, baseline: str | None = None) -> ScoreComparison:
    """Set the models' scores side by side, as `score_table` describes. Models without scores are left out."""
    parts, scored = _collect(by_name(data), step)
    if not scored:
        return ScoreComparison([], {}, [], [])
    return _against_one(parts, scored, baseline)


def compare_with_own_baselines(runs: Mapping[str, Run], step: int | None) -> ScoreComparison:
    """Set each run's scores against those of the standard model that the scorecard sets it against.

    Of that model's seeds, a run gets its own if that one has scores, or else the first that has. If the runs are all
    standard or none is, the first is the baseline of all, as in `compare_scores`.
    """
    parts, scored = _collect(runs, step)
    if not scored:
        return ScoreComparison([], {}, [], [])
    candidates = {name: others for name, others in own_baselines(runs, step).items() if name in scored}
    if not candidates:
        return _against_one(parts, scored, None)
    baselines, notes = {}, []
    for name, others in candidates.items():
        baseline = next((other for other in others if other in scored), None)
        if baseline is None:
            notes.append(f"{name} has no differences, since its standard model ({listed(others)}) has no scores.")
            continue
        baselines[name] = baseline
        differing = differing_settings(runs[name], runs[baseline])
        if differing:
            notes.append(f"{name} and its baseline {baseline} also differ in {listed(differing)}.")
    return _comparison(parts, scored, baselines, notes)


def _collect(runs: Mapping[str, Run], step: int | None) -> tuple[Parts, dict[str, Run]]:
    """Return all the latest scores up to a step, and the runs that have any."""
    if step is not None:
        require_count("step", step, least=0)
    by_task_and_digest: Parts = {}
    scored = {}
    for name, run in runs.items():
        for part in _scores_of(run, step):
            by_digest = by_task_and_digest.setdefault(part["task"].item(), {})
            by_digest.setdefault(part["digest"].item(), {})[name] = part
            scored[name] = run
    return by_task_and_digest, scored


def _against_one(parts: Parts, scored: Mapping[str, Run], baseline: str | None) -> ScoreComparison:
    baseline, notes = _choose_baseline(scored, baseline)
    return _comparison(parts, scored, {name: baseline for name in scored if name != baseline}, notes)


def _comparison(
    by_task_and_digest: Parts, scored: Mapping[str, Run], baselines: dict[str, str], notes: list[str]
) -> ScoreComparison:
    rows: list[ScoreRow] = []
    for task, by_digest in by_task_and_digest.items():
        by_settings = _by_settings(by_digest)
        notes += _other_questions(task, by_settings)
        for settings, parts in by_settings.items():
            rows += _rows(task, settings, parts, baselines)
            notes += _unlike(task, parts)
    models = []
    for name in scored:
        if name not in baselines:
            models += [name, *(other for other in scored if baselines.get(other) == name)]
    return ScoreComparison(models, baselines, rows, notes)


def with_error(value: float, stderr: float, signed: bool = False) -> str:
    """Write a value and its error, both to the error's second digit."""
    sign = "+" if signed and value else ""
    if not (math.isfinite(value) and math.isfinite(stderr) and stderr > 0):
        return f"{value:{sign}.4g}" + (" ± 0" if stderr == 0 else "")
    if abs(value) >= 1e6:
        return f"{value:{sign}.2e} ± {stderr:.1e}"
    decimals = min(8, max(0, 1 - math.floor(math.log10(stderr))))
    return f"{value:{sign},.{decimals}f} ± {stderr:,.{decimals}f}"


def _scores_of(run: Run, step: int | None) -> Iterator[xr.Dataset]:
    """Yield the latest scores of each set of questions. Those of a training have its `step`."""
    if isinstance(run, xr.Dataset):
        yield from by_task(run) if are_scores(run) else ()
        return
    for name in sorted(run.root.children):
        if name.startswith(SCORES_PREFIX):
            stored = run.root[name].to_dataset().sel(step=slice(None, step))
            if stored.sizes["step"]:
                yield load(stored.isel(step=-1, drop=is_one_look(run)))


def _choose_baseline(runs: Mapping[str, Run], baseline: str | None) -> tuple[str, list[str]]:
    """Return the baseline's name, and a note if it is but one of several standard models and nobody chose it."""
    if baseline is not None:
        if baseline not in runs:
            raise InputError(f"The baseline must be a model with scores, one of {listed(runs)}; got {baseline!r}.")
        return baseline, []
    standard = [name for name, run in runs.items() if _has_standard_residuals(run)]
    first = next(iter(standard or runs))
    if len(standard) < 2 or len(standard) == len(runs):
        return first, []
    note = (
        f"Every difference is from {first}, and none from another standard model ({listed(standard[1:])}). So it may "
        "come from the architecture, the size or the seed, and not from the residual scheme."
    )
    return first, [note]


def _has_standard_residuals(run: Run) -> bool:
    named = seeds.settings(run).get("residual")
    if named is not None or are_scores(run):
        return named == "standard"
    record = record_at(run)
    return record is not None and "mixing_error" in record and is_standard(run)


def _by_settings(by_digest: Mapping[str, dict[str, xr.Dataset]]) -> dict[str, dict[str, xr.Dataset]]:
    """Name each set of a task's questions by its settings, and by its digest too if those do not tell it apart."""
    labels = {}
    for digest, parts in by_digest.items():
        part = next(iter(parts.values()))
        shots, n_documents = int(part["shots"]), int(part["n_documents"])
        shots_label = "mixed shots" if shots == MIXED_SHOTS else f"{shots}-shot"
        labels[digest] = f"{shots_label}, {n_documents:,} document{'s' * (n_documents != 1)}"
    counts = Counter(labels.values())
    return {
        label if counts[label] == 1 else f"{label}, questions {digest[:6]}": by_digest[digest]
        for digest, label in sorted(labels.items(), key=lambda entry: entry[::-1])
    }


def _rows(
    task: str, settings: str, parts: Mapping[str, xr.Dataset], baselines: Mapping[str, str]
) -> Iterator[ScoreRow]:
    first = next(iter(parts.values()))
    for metric in first["metric"].values.tolist():
        of_metric = {name: part.sel(metric=metric) for name, part in parts.items() if metric in part["metric"]}
        references = {name: of_metric.get(baseline) for name, baseline in baselines.items()}
        scores = {name: _score(own, references.get(name)) for name, own in of_metric.items()}
        direction = int(first["direction"].sel(metric=metric))
        yield ScoreRow(task, metric, settings, int(first["n_documents"]), direction, scores)


def _score(own: xr.Dataset, baseline: xr.Dataset | None) -> Score:
    difference = difference_stderr = math.nan
    if baseline is not None:
        difference = float(own["value"]) - float(baseline["value"])
        difference_stderr = float(np.linalg.norm(own["deviation"].values - baseline["deviation"].values))
        if math.isnan(difference_stderr):  # a metric such as F1 cannot be paired, so the errors count as independent
            difference_stderr = math.hypot(own["stderr"].item(), baseline["stderr"].item())
    step = float(own.coords.get("step", math.nan))
    return Score(float(own["value"]), float(own["stderr"]), difference, difference_stderr, step)


def _other_questions(task: str, by_settings: Mapping[str, Mapping[str, xr.Dataset]]) -> list[str]:
    """Say so if models were scored on a task, but under no settings that all of them share."""
    models = {name for parts in by_settings.values() for name in parts}
    if any(parts.keys() == models for parts in by_settings.values()):
        return []
    sides = [f"{listed(parts)} ({settings})" for settings, parts in by_settings.items()]
    return [f"Scores of {task} on different questions are not compared: {' against '.join(sides)}."]


def _unlike(task: str, parts: Mapping[str, xr.Dataset]) -> Iterator[str]:
    """Yield a sentence for each way in which answers to the same questions were not got alike."""
    ways = {"step": "at different steps", "precision": "in different dtypes", "harness": "by different harnesses"}
    if any(part["n_cut"] for part in parts.values()):
        ways["max_length"] = "with different contexts, which some documents exceed"
    for variable, way in ways.items():
        sides: dict[object, list[str]] = {}
        for name, part in parts.items():
            if variable in part.variables:
                sides.setdefault(part[variable].item(), []).append(name)
        if len(sides) > 1:
            described = [f"{listed(names)} ({value})" for value, names in sides.items()]
            yield f"Scores of {task} were made {way}: {' against '.join(described)}."
