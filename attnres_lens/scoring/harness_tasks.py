"""Loading the harness's tasks and running them."""

import difflib
import os
import random
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from lm_eval import evaluator
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Kind, TaskIndex

from attnres_lens.errors import InputError, NotFoundError
from attnres_lens.files import PathLike

#: The harness resamples the documents this often for a metric that is no mean.
RESAMPLINGS = 1000


def run_tasks(
    model: LM, names: list[str], shots: int | None, limit: int | None, include_path: PathLike | None
) -> tuple[Any, Any]:
    """Return the harness's loaded tasks and groups, and its results. `evaluate` says what the arguments are.

    This does what the harness's `simple_evaluate` does, with the same seeds, but without its survey of the machine.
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
    # Its pool of processes would have one job, and would inherit the command's handler of the signal that ends them.
    with patch.dict(os.environ, DISABLE_MULTIPROC="1"), redirect_stdout(sys.stderr):
        return loaded, evaluator.evaluate(model, loaded, limit=limit, bootstrap_iters=RESAMPLINGS)


def _load(names: list[str], include_path: PathLike | None) -> Any:
    folder = None if include_path is None else Path(include_path).expanduser()
    if folder is not None and not folder.is_dir():
        raise NotFoundError(f"There is no folder of tasks at {folder}.")
    kinds_of_files = {name: _kind_of_file(name) for name in names if name.endswith((".yaml", ".yml"))}
    manager = TaskManager(include_path=folder, include_defaults=False)
    are_own = [kinds_of_files.get(name) is Kind.TASK or name in manager.all_subtasks for name in names]
    if not all(are_own):  # the harness takes seconds to list its own tasks, of which it has thousands
        manager = TaskManager(include_path=folder)
    for name in names:
        if name not in kinds_of_files and name not in manager.all_tasks:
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
        raise InputError(f"Cannot load {', '.join(names)}: {_reason(error)}") from error


def _kind_of_file(name: str) -> Kind:
    """Return whether a YAML file describes a task or a group."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise NotFoundError(f"There is no task file at {name}.")
    try:
        entry = TaskIndex.entry_from_path(path)
    except Exception as error:
        raise InputError(f"{name} is not a task of lm-evaluation-harness: {_reason(error)}") from error
    if entry is None:
        raise InputError(f"{name} is not a task of lm-evaluation-harness: it has no name under task or group.")
    return entry.kind


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
