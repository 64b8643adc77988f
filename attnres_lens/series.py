"""Capturing many checkpoints of one model into one run."""

import gc
import hashlib
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from attnres_lens.errors import InputError, LensWarning, OccupiedError, require_count
from attnres_lens.files import PathLike
from attnres_lens.function_digest import function_digest
from attnres_lens.hooks.capture import capture
from attnres_lens.hooks.core.calls import tensors
from attnres_lens.hooks.core.inputs import Inputs, find_tokenizer
from attnres_lens.hooks.measure.documents import Documents, StoredDocuments, is_corpus
from attnres_lens.loading import load_model
from attnres_lens.models.config import CONFIG_FILE
from attnres_lens.store import (
    Location,
    RunWriter,
    StorageOptions,
    is_run,
    open_run,
    reached,
    report_identical,
    require_free,
)

STEP_IN_NAME = re.compile(r"(?:^|checkpoint|ckpt|step|iter)[-_]?(\d+)", re.IGNORECASE)

#: The options of `capture` in a series' signature, with their defaults. Stored signatures depend on this order.
_SIGNED_OPTIONS = {"per_token": False, "grads": True, "tokens": 256, "seed": 0}
_LOSS = "loss"


def capture_checkpoints(
    paths: PathLike | Iterable[PathLike],
    inputs: Inputs | Documents,
    out: PathLike,
    *,
    steps: Sequence[int] | None = None,
    dtype: Any = None,
    device: Any = None,
    trust_remote_code: bool = False,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Location:
    """Capture each checkpoint on the same input into one run, and return the run's path.

    One model is in memory at a time, and checkpoints with identical weights are reported. A second call adds the
    later checkpoints that the run lacks. It must measure as the first did, but may bring new statistics.

    Args:
        paths: One or more of anything that `load_model` takes, or a folder of `checkpoint-N` folders.
        inputs: What each checkpoint is measured on, as in `capture`. A corpus is read once, into a temporary file.
        out: Where the run goes: a path or a URL.
        steps: Each checkpoint's step. By default it is the number in its name (`checkpoint-500`, `name@step500`).
            If no name has a number, the steps are 0, 1, 2, …
        dtype: As in `load_model`.
        device: As in `load_model`.
        trust_remote_code: As in `load_model`.
        storage_options: For an `out` that is a URL: what fsspec needs to reach it. They are never stored or shown.
        options: Passed on to `capture`, such as `loss=`, `statistics=`, `stack=` or `batch_size=`.

    Example:
        al.capture_checkpoints("runs/block.checkpoints", "Some text.", "runs/series.zarr")
    """
    out = reached(out, storage_options)
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    names = [name for path in given for name in _checkpoints_at(path)]
    plan = dict(sorted(zip(_steps_of(names, steps), names, strict=True)))
    if is_corpus(inputs, options.get("batch_size"), options.get("max_length")):
        inputs = StoredDocuments(inputs)
    signature = _signature(inputs, dtype, options)
    first_digests = _function_digests(options)

    done: dict[int, str] = {}
    stored = open_run(out).attrs.get("series") if is_run(out) else None
    if stored is None:
        require_free(out)
    else:
        done = {int(step): name for step, name in stored["checkpoints"].items()}
        if stored["input"] != signature:
            raise _occupied(out, "of another input, or measured another way")
        _require_same_functions(out, stored.get("functions", {}), first_digests, options.get("loss"))
        _require_only_later(out, done, plan)
    is_single_model = len(given) == 1 and names == [_full_name(given[0])]
    if is_single_model and done == plan:  # unlike a series, it cannot have grown, so the user meant a new run
        require_free(out)

    waiting = {step: name for step, name in plan.items() if step not in done}
    hide_progress = True if len(waiting) < 2 else None  # None hides it only outside a terminal
    with RunWriter(out, {"series": {"input": signature, "checkpoints": {}}}, resume=stored is not None) as writer:
        for step, name in tqdm(waiting.items(), unit="checkpoint", disable=hide_progress):
            model = load_model(name, dtype=dtype, device=device, trust_remote_code=trust_remote_code)
            if options.get("tokenizer") is None:
                options["tokenizer"] = find_tokenizer(model, _opening(inputs))
            record = capture(model, inputs, **options)
            del model
            gc.collect()  # modules hold cycles, and the next model must not be loaded beside this one
            _require_same_model_and_ids(writer, name, record.attrs)
            writer.append(step, record)
            writer.attrs["series"]["checkpoints"][str(step)] = name
            _note_functions(writer.attrs["series"], first_digests, _function_digests(options))
            writer.commit()
        fingerprints = open_run(out)["depth"].to_dataset()["fingerprint"]
        report_identical(writer, dict(zip(fingerprints["step"].values, fingerprints.values, strict=True)))
    return writer.path


def _opening(inputs: Any) -> Any:
    """Return a corpus's first document, or any other input as it is."""
    return next(iter(inputs)) if isinstance(inputs, StoredDocuments) else inputs


def _full_name(path: PathLike) -> str:
    """Return a folder's absolute path, or any other name as it is."""
    folder = Path(path).expanduser()
    if isinstance(path, str) and not folder.exists():
        return path
    return str(folder.resolve())


def _checkpoints_at(path: PathLike) -> list[str]:
    """Return a folder's numbered checkpoints, even if a last model is saved beside them, or else the name itself."""
    folder = Path(path).expanduser()
    children = sorted(folder.iterdir()) if folder.is_dir() else []
    numbered = [child for child in children if STEP_IN_NAME.match(child.name) and (child / CONFIG_FILE).is_file()]
    return [_full_name(checkpoint) for checkpoint in numbered] or [_full_name(path)]


def _step_in(name: str) -> int | None:
    last_part = re.split(r"[/\\@]", name)[-1]
    found = STEP_IN_NAME.search(last_part)
    return int(found[1]) if found else None


def _steps_of(names: list[str], steps: Sequence[int] | None) -> Sequence[int]:
    """Return the given steps once they are checked, or else those in the names."""
    if not names:
        raise InputError("There are no checkpoints to capture.")
    if steps is None:
        numbers = [_step_in(name) for name in names]
        steps = [number for number in numbers if number is not None]
        if not steps:
            return range(len(names))
        if None in numbers:
            raise InputError(f"{names[numbers.index(None)]} has no step in its name, as the others do. Give the steps.")
    for step in steps:
        require_count("A step", step, least=0)
    if len(set(steps)) != len(steps) or len(steps) != len(names):
        raise InputError(f"Each of the {len(names)} checkpoints needs a step of its own; got {list(steps)}.")
    return steps


def _signature(inputs: Any, dtype: Any, options: Mapping[str, Any]) -> str:
    """Return a digest of the input and the options, which tells whether a second call measures as the first did.

    Stored runs hold this digest, so for the same call it must never change.
    """
    values = [tensor.tolist() for _, tensor in tensors(inputs)]
    if isinstance(inputs, StoredDocuments):
        values = [[inputs.digest, options.get("max_length")]]
    elif not values:
        values = inputs.tolist() if hasattr(inputs, "tolist") else inputs
    settings = [options.get(name, default) for name, default in _SIGNED_OPTIONS.items()]
    settings += [_code_of(options.get("loss")), options.get("wiring")]
    if options.get("stack") is not None:
        settings.append(options["stack"])
    described = repr((values, str(dtype or "auto"), settings))
    return hashlib.blake2b(described.encode(), digest_size=8).hexdigest()


def _code_of(function: Any) -> tuple | None:
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    constants = [constant for constant in code.co_consts if isinstance(constant, int | float | str)]
    return code.co_code, code.co_names, constants


def _function_digests(options: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of the loss and of each statistic, under the words by which a message names it."""
    digests = {_LOSS: function_digest(options.get("loss"))}
    statistics = options.get("statistics")
    if isinstance(statistics, Mapping):  # `capture` refuses anything else
        digests |= {f"statistic {name!r}": function_digest(function) for name, function in statistics.items()}
    return digests


def _note_functions(series: dict[str, Any], first: Mapping[str, str], latest: Mapping[str, str]) -> None:
    """Store each function's first and latest digest. They differ if it keeps state, such as a count of its calls."""
    stored = series.setdefault("functions", {})
    for role, digest in latest.items():
        earliest = stored[role][0] if role in stored else first[role]
        stored[role] = [earliest, digest]


def _require_same_functions(
    out: Location, stored: Mapping[str, list[str]], digests: Mapping[str, str], loss: Any
) -> None:
    for role, digest in digests.items():
        if role in stored and digest not in stored[role]:
            raise _occupied(out, f"measured another way: its {role} was another function, or used other values")
    if _LOSS in stored or loss is None:
        return
    # Version 0.1.0 stored only the signature, which knows a loss by its code alone.
    if _code_of(loss) is None:
        raise _occupied(out, "that does not say which loss it was measured with, so it may have been another way")
    if any(getattr(loss, name, None) for name in ("__closure__", "__defaults__", "__kwdefaults__", "__self__")):
        warnings.warn(
            f"{out} knows the code of its loss, but not the values that the loss used. They are taken to be the same.",
            LensWarning,
            stacklevel=3,
        )


def _require_only_later(out: Location, done: Mapping[int, str], plan: Mapping[int, str]) -> None:
    last_step = max(done, default=-1)
    if any(done.get(step) != name for step, name in plan.items() if step <= last_step):
        raise _occupied(out, "of other checkpoints (only later ones can be added)")


def _occupied(out: Location, description: str) -> OccupiedError:
    return OccupiedError(f"{out} already holds a run {description}; it is never overwritten. Choose another path.")


def _require_same_model_and_ids(writer: RunWriter, name: str, attrs: dict[str, Any]) -> None:
    first = attrs | writer.attrs  # before the first record, the run has no model and no data of its own
    if first["model"]["architecture"] != attrs["model"]["architecture"]:
        raise InputError(f"{name} is another model than the earlier checkpoints. Give each model a run of its own.")
    if first["data"]["digest"] != attrs["data"]["digest"]:
        raise InputError(
            f"The input has other token ids for {name} than for the earlier checkpoints. Give one tokenizer."
        )
