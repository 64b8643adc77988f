"""One run from many checkpoints."""

import gc
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from attnres_lens.errors import InputError, OccupiedError, require_count
from attnres_lens.hooks.capture import capture
from attnres_lens.hooks.core.calls import tensors
from attnres_lens.hooks.core.inputs import Inputs, find_tokenizer
from attnres_lens.loading import load_model
from attnres_lens.models.config import CONFIG_FILE
from attnres_lens.store import RunWriter, is_run, open_run, report_identical, require_free

PathLike = str | os.PathLike[str]
STEP = re.compile(r"(?:^|checkpoint|ckpt|step|iter)[-_]?(\d+)", re.IGNORECASE)


def capture_checkpoints(
    paths: PathLike | Iterable[PathLike],
    inputs: Inputs,
    out: PathLike,
    *,
    steps: Sequence[int] | None = None,
    dtype: Any = None,
    device: Any = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Path:
    """Capture each checkpoint on the same input into one run, with one model in memory at a time.

    Called again, it adds the checkpoints that the run lacks. Checkpoints with identical weights are reported.

    Args:
        paths: Anything that `load_model` takes, or a folder of `checkpoint-N` folders.
        steps: By default the number in each name (`checkpoint-500`, `name@step500`) or, without those, 0, 1, 2, …
        options: As in `capture`.
    """
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    names = [name for path in given for name in _checkpoints(path)]
    plan = dict(sorted(zip(_steps(names, steps), names, strict=True)))
    out = Path(out).expanduser()
    signature = _signature(inputs, dtype, options)
    done = _done(out, plan, signature)
    if done == plan and len(given) == len(names) == 1 and names[0] == _name(given[0]):
        require_free(out)

    with RunWriter(
        out, {"series": {"input": signature, "checkpoints": {}}}, resume=bool(done) or is_run(out)
    ) as writer:
        waiting = {step: name for step, name in plan.items() if step not in done}
        for step, name in tqdm(waiting.items(), unit="checkpoint", disable=True if len(waiting) < 2 else None):
            model = load_model(name, dtype=dtype, device=device, trust_remote_code=trust_remote_code)
            if options.get("tokenizer") is None:
                options["tokenizer"] = find_tokenizer(model, inputs)
            record = capture(model, inputs, **options)
            del model
            gc.collect()  # modules hold cycles, and the next model must not be loaded beside this one
            _require_same(writer, name, record.attrs)
            writer.append(step, record)
            writer.attrs["series"]["checkpoints"][str(step)] = name
            writer.commit()
        fingerprints = open_run(out)["depth"].to_dataset()["fingerprint"]
        report_identical(writer, dict(zip(fingerprints["step"].values, fingerprints.values, strict=True)))
    return writer.path


def _name(path: PathLike) -> str:
    folder = Path(path).expanduser()
    return str(folder.resolve()) if folder.exists() or not isinstance(path, str) else path


def _checkpoints(path: PathLike) -> list[str]:
    """A folder's numbered checkpoints, even if a last model is saved beside them; otherwise the name itself."""
    folder = Path(path).expanduser()
    inside = [it for it in sorted(folder.iterdir()) if STEP.match(it.name)] if folder.is_dir() else []
    return [_name(it) for it in inside if (it / CONFIG_FILE).is_file()] or [_name(path)]


def _steps(names: list[str], steps: Sequence[int] | None) -> Sequence[int]:
    if not names:
        raise InputError("There are no checkpoints to capture.")
    if steps is None:
        numbers = [STEP.search(re.split(r"[/\\@]", name)[-1]) for name in names]
        steps = [int(it[1]) for it in numbers if it]
        if len(names) == 1 or not steps:
            return steps or range(len(names))
        if len(steps) < len(names):
            raise InputError(f"{names[numbers.index(None)]} has no step in its name, as the others do. Give the steps.")
    for step in steps:
        require_count("A step", step, least=0)
    if len(set(steps)) != len(steps) or len(steps) != len(names):
        raise InputError(f"Each of the {len(names)} checkpoints needs a step of its own; got {list(steps)}.")
    return steps


def _signature(inputs: Inputs, dtype: Any, options: dict[str, Any]) -> str:
    """Tells whether a second call measures as the first did."""
    values = [it.tolist() for _, it in tensors(inputs)] or getattr(inputs, "tolist", lambda: inputs)()
    defaults = {name: it for name, it in capture.__wrapped__.__kwdefaults__.items() if isinstance(it, int)}  # type: ignore[attr-defined]
    settings = [options.get(name, default) for name, default in defaults.items()]
    code = getattr(options.get("loss"), "__code__", None)
    constants = [it for it in getattr(code, "co_consts", ()) if isinstance(it, int | float | str)]
    settings += [code and (code.co_code, code.co_names, constants), options.get("wiring")]
    return hashlib.blake2b(repr((values, str(dtype or "auto"), settings)).encode(), digest_size=8).hexdigest()


def _done(out: Path, plan: dict[int, str], signature: str) -> dict[int, str]:
    """The checkpoints that an earlier call has stored."""
    series = open_run(out).attrs.get("series") if is_run(out) else None
    if series is None:
        require_free(out)
        return {}
    done = {int(step): name for step, name in series["checkpoints"].items()}
    last = max(done, default=-1)
    if series["input"] != signature:
        why = "of another input, or measured another way"
    elif any(done.get(step) != name for step, name in plan.items() if step <= last):
        why = "of other checkpoints (only later ones can be added)"
    else:
        return done
    raise OccupiedError(f"{out} already holds a run {why}; it is never overwritten. Choose another path.")


def _require_same(writer: RunWriter, name: str, attrs: dict[str, Any]) -> None:
    first = attrs | writer.attrs
    if first["model"]["architecture"] != attrs["model"]["architecture"]:
        raise InputError(f"{name} is another model than the earlier checkpoints. Give each model a run of its own.")
    if first["data"]["digest"] != attrs["data"]["digest"]:
        raise InputError(
            f"The input has other token ids for {name} than for the earlier checkpoints. Give one tokenizer."
        )
