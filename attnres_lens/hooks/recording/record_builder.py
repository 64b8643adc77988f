"""The recorder's half that runs off the device: from each rank's report to a record in the run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr

from attnres_lens.errors import InputError
from attnres_lens.files import PathLike
from attnres_lens.hooks.core.parameters import digest_of_sample
from attnres_lens.hooks.core.tensors import map_tensors
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.complaints import complaints
from attnres_lens.hooks.measure.gradients import GradientNorms
from attnres_lens.hooks.measure.labelling import label
from attnres_lens.hooks.measure.merging import merge
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.recording.lost_step import LostStep, describe_fault
from attnres_lens.hooks.recording.retrying_writer import RetryingWriter
from attnres_lens.hooks.recording.step_order import StepPlace
from attnres_lens.hooks.recording.step_report import StepReport
from attnres_lens.hooks.recording.token_counter import TokenCounter
from attnres_lens.store import RunWriter, open_committed


class RecordBuilder:
    """Opens the run, and makes each step's record from the ranks' reports. It exists on the writing rank only.

    Args:
        path: Of the run.
        attrs: The attributes of a new run. A resumed one must be of the same model.
        options: How the model is measured.
        wiring: As the user or the model declared it.
        resume: Continue the run if there is one.
        tell: Warns of a topic with a message.
        storage_options: What fsspec needs to reach a `path` that is a URL.
    """

    def __init__(
        self,
        path: PathLike,
        attrs: Mapping[str, Any],
        options: MeasureOptions,
        wiring: Wiring | None,
        resume: bool,
        tell: Callable[[str, str], None],
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._options, self._tell = options, tell
        self._has_probe = attrs["data"]["kind"] != "training batches"
        self._counter = TokenCounter()
        token_slots = 0 if self._has_probe else options.tokens
        access: dict[str, Any] = {} if storage_options is None else {"storage_options": storage_options}
        self.run = RunWriter(path, attrs, token_slots=token_slots, resume=resume, **access)
        self.writer = RetryingWriter(self.run, tell)
        if self.run.resumed:
            try:
                self._require_same_model(attrs, wiring)
            except InputError:
                self.run.close(None)
                raise
            self._warn_of_changes(attrs)
            if "loss_name" in attrs:
                self.run.attrs["loss_name"] = attrs["loss_name"]

    def _require_same_model(self, attrs: Mapping[str, Any], wiring: Wiring | None) -> None:
        old, new = self.run.attrs.get("model", {}), attrs["model"]
        refusal = f"Cannot resume {self.run.path} with another model"
        if old.get("architecture") != new["architecture"]:
            raise InputError(
                f"{refusal}: it recorded a {old.get('class')} of {old.get('n_parameters')} parameters, and this "
                f"{new['class']} has {new['n_parameters']}, with other names or shapes."
            )
        if wiring is not None and wiring.complete:
            old_size = self.run.attrs.get("wiring", {}).get("block_size", wiring.block_size)
            if old_size != wiring.block_size:
                raise InputError(f"{refusal}: its block size is {old_size}, and this one's is {wiring.block_size}.")

    def _warn_of_changes(self, attrs: Mapping[str, Any]) -> None:
        old, new = self.run.attrs["measurement"], attrs["measurement"]
        changed = [option for option in ("tokens", "seed", "grads") if old[option] != new[option]]
        if self.run.attrs["data"].get("digest") != attrs["data"].get("digest"):
            changed.append("probe")
        if changed:
            message = f"{self.run.path} was recorded with another {', '.join(changed)}, so its curves may jump here."
            self._tell("changed", message)

    def begin(self, step: int) -> None:
        """Note the loop's first step. In a resumed run, it replaces that step and all later ones."""
        if not self.run.resumed:
            return
        self.writer.replace_from(step)
        depth = open_committed(self.run.path).children.get("depth")
        n_kept = 0 if depth is None else int(np.searchsorted(depth["step"], step))
        if depth is not None and n_kept:
            last = depth.to_dataset()[["tokens_seen", "n_tokens"]].isel(step=n_kept - 1)
            size = None if self._has_probe else float(last["n_tokens"])
            self._counter = TokenCounter(int(last["step"]), float(last["tokens_seen"]), size)

    def add(self, place: StepPlace, reports: Sequence[StepReport]) -> xr.Dataset | None:
        """Make the step's record and queue it. If any rank failed, the step is marked missing."""
        fault = next((report.fault for report in reports if report.fault), None)
        if fault is None:
            try:
                record = self._build(place, reports)
            except Exception as error:
                fault = describe_fault(error)
            else:
                self.writer.add_record(place.step, record)
                return record
        self._tell(f"fault {fault[:40]}", f"Step {place.step} is not recorded, and training goes on. {fault}")
        self.writer.mark_missing(place.step)
        return None

    def _build(self, place: StepPlace, reports: Sequence[StepReport]) -> xr.Dataset:
        if any(report.step != place.step for report in reports):
            raise LostStep("The ranks are not at the same step.")
        own = reports[0]
        assert own.measured is not None and own.weights_sample is not None
        parts = [report.measured.measurement for report in reports if report.measured is not None]
        measured = replace(own.measured, measurement=merge(parts, self._options.tokens))
        training = self._training_norms(reports, like=measured.norms)
        if not self._has_probe and not own.is_final:
            if any(report.training and report.training.were_zeroed for report in reports):
                raise LostStep("Gradients were set to zero inside the step, so what was trained on cannot be known.")
            measured = replace(measured, norms=training)
        gradients = [report.training for report in reports if report.training is not None]
        further = {
            "train_grad_norm": training.of_sources.double().numpy(),
            "train_head_grad_norm": float(training.of_head),
            "train_model_grad_norm": float(training.of_model),
            "overflow": any(part.is_scaled and bool(part.norms.overflow) for part in gradients),
            "tokens_seen": self._tokens_seen(place, reports),
            "sample_fingerprint": np.array(digest_of_sample(own.weights_sample), object),
        }
        record = label(measured, self._options, further, {})
        for topic, complaint in complaints(record, measured.measurement, self._options).items():
            self._tell(topic, f"Step {place.step}: {complaint}")
        if own.replay_reason is not None:
            self.run.attrs["replayed"] = own.replay_reason
        return record

    def _training_norms(self, reports: Sequence[StepReport], like: GradientNorms) -> GradientNorms:
        """Return the norms of the training batch's gradient, or NaN with a warning where they are not known."""
        unknown = map_tensors(lambda norm: torch.full(norm.shape, math.nan), like)
        own = reports[0]
        if own.training is None:
            if self._options.grads and not own.is_final:
                message = f"No backward pass ran inside rec.step({own.step}), so it has no training gradients."
                self._tell("backward", message)
            return unknown
        norms = own.training.norms
        for report in reports:
            if report.training is None or not _agree(report.training.norms, norms):
                self._tell("ranks", "The ranks' gradients differ after the backward pass, so their norms are NaN.")
                return unknown
            if report.training.are_partial:
                message = "The optimizer used up gradients between micro-batches, so the norms of their sum are NaN."
                self._tell("partial", message)
                return unknown
        return norms

    def _tokens_seen(self, place: StepPlace, reports: Sequence[StepReport]) -> float:
        if reports[0].is_final:
            size = n_slots = self._counter.last_size or math.nan
        else:
            size = sum(math.nan if report.size is None else float(report.size.n_real) for report in reports)
            n_slots = sum(math.nan if report.size is None else report.size.n_slots for report in reports)
        counted = self._counter.before(place, size, is_padded=size != n_slots)
        return counted if place.tokens_seen is None else place.tokens_seen


def _agree(first: GradientNorms, second: GradientNorms) -> bool:
    return torch.allclose(first.of_sources, second.of_sources, rtol=1e-3, atol=0, equal_nan=True)
