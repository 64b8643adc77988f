"""Scoring a model on the tasks of lm-evaluation-harness."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import xarray as xr
from torch import nn

from attnres_lens.errors import InputError, LensWarning, require_count
from attnres_lens.files import PathLike
from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.provenance import describe


def evaluate(
    model: nn.Module,
    tasks: PathLike | Sequence[PathLike],
    *,
    shots: int | None = None,
    limit: int | None = None,
    max_length: int | None = None,
    tokenizer: Any = None,
    use_bos: bool | None = None,
    batch_size: int = 8,
    include_path: PathLike | None = None,
) -> xr.Dataset:
    """Score a causal language model with lm-evaluation-harness. The model is left as it was.

    Args:
        model: A model that turns token ids into next-token logits, such as `load_model` returns.
        tasks: The names of the harness's tasks, groups or tags, or the YAML files of your own.
        shots: How many solved examples go before each question. By default each task has its own number.
        limit: Score only this many documents of each task, the first ones.
        max_length: The most tokens that the model reads at once. By default it is the context that its configuration
            states, or the length used by `train --architecture`. Our own models state none, so give their length.
        tokenizer: By default the model's own. A model with 256 tokens and no tokenizer reads bytes.
        use_bos: Use the tokenizer's start token as the harness does. `train` never shows one to a model, so by default
            our own models and those of `train --architecture` get none.
        batch_size: How many sequences go into one pass.
        include_path: A folder of further YAML files, whose tasks can then be given by name.

    Returns:
        The `value` and `stderr` of each `task` and `metric`, and the settings that they were made under.

    Example:
        scores = al.evaluate(model, ["hellaswag", "arc_easy"], max_length=1024)
        scores["value"].sel(task="hellaswag", metric="acc_norm")
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"evaluate takes a model, such as al.load_model returns; got {model!r:.60}.")
    require_count("batch_size", batch_size)
    for name, count, least in [("shots", shots, 0), ("limit", limit, 1), ("max_length", max_length, 2)]:
        if count is not None:
            require_count(name, count, least)
    names = task_names(tasks)
    # The harness is an extra, so it is imported only now.
    from attnres_lens.scoring.harness_model import HarnessModel
    from attnres_lens.scoring.harness_tasks import answer_tasks, load_tasks
    from attnres_lens.scoring.results import HarnessRun, as_dataset

    with preserve_model_state(model), torch.no_grad():  # the harness seeds every global generator
        answering = HarnessModel(model, tokenizer, max_length, batch_size, use_bos)
        loaded = load_tasks(names, shots, include_path)
        results = answer_tasks(answering, loaded, limit)
    about = identify(model)
    _warn_of_cut_questions(answering)
    return as_dataset(HarnessRun(loaded, results), answering, about["model"]["dtype"]).assign_attrs(about)


def identify(model: nn.Module) -> dict[str, Any]:
    """Return what tells which run and step a model's scores belong to."""
    return {
        "model": describe(model, MeasureOptions(), {})["model"],
        "fingerprint": parameters.fingerprint(model),
        "sample_fingerprint": parameters.sample_fingerprint(model),
    }


def task_names(tasks: Any) -> list[str]:
    """Return each task once. As in the harness's own command, commas may separate names."""
    given = tasks if isinstance(tasks, list | tuple) else [tasks]
    names: list[str] = []
    for task in given:
        if not isinstance(task, str | os.PathLike):
            raise InputError(f"A task is a name or the path of a YAML file; got {task!r:.60}.")
        names += task.split(",") if isinstance(task, str) else [os.fspath(task)]
    names = [name.strip() for name in names if name.strip()]
    if not names:
        raise InputError("Name at least one task, such as hellaswag.")
    return list(dict.fromkeys(names))


def _warn_of_cut_questions(answering: Any) -> None:
    counts = [f"{len(documents):,} of {task}" for task, documents in answering.cut_questions.items()]
    if counts:
        warnings.warn(
            f"Some questions do not fit into the context of {answering.max_length:,} tokens, so the model did not see "
            f"their beginning: {', '.join(counts)}.",
            LensWarning,
            stacklevel=3,
        )
