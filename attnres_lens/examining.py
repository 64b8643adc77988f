"""Examining a model, and keeping the answer with its run: the audit, and the logit lens."""

from typing import Any

from torch import nn

from attnres_lens.analysis.effects import LENS
from attnres_lens.errors import InputError
from attnres_lens.files import PathLike
from attnres_lens.hooks.ablation.lens import logit_lens
from attnres_lens.hooks.audit.checks import audit
from attnres_lens.hooks.audit.report import Audit
from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.core.inputs import Inputs
from attnres_lens.hooks.measure import provenance
from attnres_lens.hooks.measure.documents import Documents
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.store import Location, RunWriter, StorageOptions, open_run, reached, save_ablation
from attnres_lens.store.fingerprints import is_same_model


def add_audit(
    model: nn.Module, inputs: Inputs, path: PathLike, *, storage_options: StorageOptions = None, **options: Any
) -> Audit:
    """Audit a model, keep the result in its run's attribute `audit`, and return it.

    An audit is of the code, so it holds for every step, and takes the place of an earlier one.

    Args:
        model: The run's model, with any weights.
        inputs: Anything that `audit` takes.
        path: An existing run that nobody is writing.
        storage_options: For a URL: what fsspec needs to reach it, such as keys. They are never stored or shown.
        options: Passed on to `audit`. The stack is the run's.

    Example:
        al.add_audit(model, "Some text.", "runs/mine.zarr")
    """
    path = reached(path, storage_options)
    attrs = open_run(path).attrs
    _require_model_of_run(model, attrs, path)
    options.setdefault("stack", attrs.get("stack"))
    result = audit(model, inputs, **options)
    writer = RunWriter(path, resume=True)
    try:
        writer.attrs["audit"] = result.to_dict() | {"fresh": options.get("fresh", False)}
        del writer.attrs["audit"]["wiring"]  # the run has its own
        writer.commit()
    finally:
        writer.close(None)
    return result


def add_lens(
    model: nn.Module,
    inputs: Inputs | Documents,
    path: PathLike,
    step: int | None = None,
    *,
    replace: bool = False,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Location:
    """Take the logit lens of a model, keep it with its run, and return the run's path.

    The lens takes away all that follows a reader, so it is stored as an ablation, in the group `ablation-lens`. Like
    any ablation, it is refused if the run never held these weights.

    Args:
        model: The run's model, as it was at a recorded step or at the end of its training.
        inputs: One input or a corpus, as in `logit_lens`.
        path: An existing run that nobody is writing.
        step: As in `save_ablation`.
        replace: As in `save_ablation`.
        storage_options: For a URL: what fsspec needs to reach it, such as keys. They are never stored or shown.
        options: Passed on to `logit_lens`.

    Example:
        al.add_lens(model, documents, "runs/mine.zarr", batch_size=8)
    """
    path = reached(path, storage_options)
    run = open_run(path)
    _require_model_of_run(model, run.attrs, path)
    if run.attrs.get("stack") == "encoder":
        raise InputError(f"{path} is of an encoder, which has no head for a lens.")
    lens = logit_lens(model, inputs, **options)
    lens["loss_change"] = lens["loss"] - lens["loss"].values[-1]
    lens["loss_change"].attrs = {"long_name": "change in loss", "definition": "The loss less the last reader's."}
    lens["n_sequences"] = lens.attrs["data"]["sequences"]
    lens.attrs |= {
        "by": LENS,
        "how": "",
        "blocks": run["depth"].coords["source_block"].values.tolist() if "depth" in run.children else [],
        "fingerprint": parameters.fingerprint(unwrap(model)),
        "sample_fingerprint": parameters.sample_fingerprint(unwrap(model)),
    }
    return save_ablation(lens, path, step, replace=replace)


def _require_model_of_run(model: nn.Module, attrs: dict[Any, Any], path: Location) -> None:
    given = provenance.describe(unwrap(model), MeasureOptions(), {})["model"]
    if not is_same_model(given, attrs.get("model", {})):
        raise InputError(f"This is another model than that of {path}.")
