"""Loading the harness's tasks and running them."""

import difflib
import os
import random
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from lm_eval import evaluator
from lm_eval.api.model import LM
from lm_eval.api.samplers import ContextSampler, FirstNSampler
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind, TaskIndex

from attnres_lens.errors import InputError, LensWarning, NotFoundError
from attnres_lens.files import PathLike
from attnres_lens.schema import listed

#: The harness resamples the documents this often for a metric that is no mean.
RESAMPLINGS = 1000


def load_tasks(names: list[str], shots: int | None, include_path: PathLike | None) -> Any:
    """Return the harness's loaded tasks and groups. `evaluate` says what the arguments are.

    With `answer_tasks` right after it, this does what the harness's `simple_evaluate` does, with the same seeds, but
    without its survey of the machine.
    """
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    loaded = _load(names, include_path)
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise InputError(f"The task {name} runs code that the model wrote, or is not text. Neither is supported.")
        own_shots = task.get_config("num_fewshot")
        is_fixed = shots is None or own_shots == 0  # a task that states 0 has no examples to show
        task.set_config("num_fewshot", (own_shots or 0) if is_fixed else shots)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        _require_examples(name, task)
        _warn_of_missing_columns(name, task)
    return loaded


def answer_tasks(model: LM, loaded: Any, limit: int | None, resamplings: int = RESAMPLINGS) -> Any:
    """Put the questions of the `loaded` tasks to the model, and return the harness's results."""
    # Its pool of processes would have one job, and would inherit the command's handler of the signal that ends them.
    with patch.dict(os.environ, DISABLE_MULTIPROC="1"), redirect_stdout(sys.stderr):
        return evaluator.evaluate(model, loaded, limit=limit, bootstrap_iters=resamplings)


def _require_examples(name: str, task: Any) -> None:
    """Refuse more shots than the task has examples for. A sampler of the task's own may find them elsewhere."""
    shots = task.get_config("num_fewshot")
    sampler_class = type(getattr(task, "sampler", None))
    if not shots or sampler_class not in (ContextSampler, FirstNSampler):
        return
    n_examples = len(task.sampler.fewshot_docs())
    if sampler_class is ContextSampler and task.fewshot_cfg.split == task.get_config("test_split"):
        n_examples -= 1  # it draws a spare one, in case it gets the document itself
    if shots > n_examples:
        raise InputError(f"The task {name} has examples for at most {n_examples:,} shots; got {shots:,}.")


def _warn_of_missing_columns(name: str, task: Any) -> None:
    """The harness takes a misspelt column for a template, and gives every document that word as its text."""
    columns = getattr(task, "features", None)
    for setting in ("doc_to_text", "doc_to_target"):
        word = task.get_config(setting)
        if columns and isinstance(word, str) and word.isidentifier() and word not in columns:
            warnings.warn(
                f"The {setting} of {name} is {word!r}, which is no column of its data, so every document gets that "
                f"very word. The columns are {listed(columns)}.",
                LensWarning,
                stacklevel=4,
            )


def _load(names: list[str], include_path: PathLike | None) -> Any:
    folder = None if include_path is None else Path(include_path).expanduser()
    if folder is not None and not folder.is_dir():
        raise NotFoundError(f"There is no folder of tasks at {folder}.")
    files = {name: _read_entry(name) for name in names if name.endswith((".yaml", ".yml"))}
    _require_distinct({name: files[name].name if name in files else name for name in names})
    manager = TaskManager(include_path=folder, include_defaults=False)
    are_own = [files[name].kind is Kind.TASK if name in files else name in manager.all_subtasks for name in names]
    if not all(are_own):  # the harness takes seconds to list its own tasks, of which it has thousands
        manager = TaskManager(include_path=folder)
    for name in names:
        if name not in files and name not in manager.all_tasks:
            closest = difflib.get_close_matches(name, manager.all_tasks)
            hint = f" Closest: {', '.join(closest)}." if closest else ""
            raise NotFoundError(f"lm-evaluation-harness has no task {name!r}.{hint}")
    try:
        # Otherwise `datasets` reports each load to Hugging Face, even that of a local file.
        with patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False):
            return manager.load(names)
    except OSError as error:
        raise NotFoundError(f"The data of {', '.join(names)} is not within reach: {_reason(error)}") from error
    except Exception as error:  # a task's file can be wrong in many ways, and runs code of its own
        raise InputError(
            f"Cannot load {', '.join(names)}. Check the names of its splits, columns and metrics. {_reason(error)}"
        ) from error


def _require_distinct(task_names: dict[str, str]) -> None:
    """Refuse two files that give their tasks one name, since the harness would score only one of them."""
    first_given: dict[str, str] = {}
    for given, name in task_names.items():
        if first_given.setdefault(name, given) != given:
            raise InputError(f"{first_given[name]} and {given} are both the task {name!r}. Give each its own name.")


def _read_entry(name: str) -> Entry:
    """Return the name and the kind of the task or group that a YAML file describes."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise NotFoundError(f"There is no task file at {name}.")
    try:
        entry = TaskIndex.entry_from_path(path)
    except Exception as error:
        raise InputError(f"{name} is not a task of lm-evaluation-harness: {_reason(error)}") from error
    if entry is None:
        raise InputError(f"{name} is not a task of lm-evaluation-harness: it has no name under task or group.")
    return entry


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
