"""The recorder's half that runs off the device: from the ranks' joined reports to a record in the run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr

from attnres_lens.errors import InputError
from attnres_lens.files import PathLike
from attnres_lens.hooks.core.parameters import digest_of_sample
from attnres_lens.hooks.core.tensors import map_tensors
from attnres_lens.hooks.core.wiring import Wiring, named_as
from attnres_lens.hooks.measure.complaints import complaints
from attnres_lens.hooks.measure.gradients import GradientNorms, effective_queries
from attnres_lens.hooks.measure.labelling import label
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.results import MeasuredModel
from attnres_lens.hooks.measure.token_statistics import has_sampled_medians
from attnres_lens.hooks.recording.lost_step import LostStep, describe_fault
from attnres_lens.hooks.recording.parallel.gradient_shares import whole_vectors
from attnres_lens.hooks.recording.parallel.meeting import WholeStep
from attnres_lens.hooks.recording.retrying_writer import RetryingWriter
from attnres_lens.hooks.recording.step_order import StepPlace
from attnres_lens.hooks.recording.token_counter import TokenCounter
from attnres_lens.schema import listed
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
        self._counter = self._counter_before_last = TokenCounter()
        token_slots = 0 if self._has_probe else options.tokens
        access: dict[str, Any] = {} if storage_options is None else {"storage_options": storage_options}
        self.run = RunWriter(path, attrs, token_slots=token_slots, resume=resume, **access)
        self._stored_counts: xr.Dataset | None = None
        #: A wiring that is discovered takes the names of this one, which is that of a resumed run.
        self._stored_wiring = self.run.attrs.get("wiring", {}) if wiring is None else {}
        if self.run.resumed:
            try:
                self._require_same_model(attrs, wiring)
                # Read now, since a store that is down later must not hold up the training.
                depth = open_committed(self.run.path).children.get("depth")
                self._stored_counts = None if depth is None else depth.to_dataset()[["tokens_seen", "n_tokens"]].load()
            except (InputError, OSError):
                self.run.close(None)
                raise
            self._warn_of_changes(attrs)
            if "loss_name" in attrs:
                self.run.attrs["loss_name"] = attrs["loss_name"]
        self.writer = RetryingWriter(self.run, tell)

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
        counts = self._stored_counts
        n_kept = 0 if counts is None else int(np.searchsorted(counts["step"], step))
        if counts is not None and n_kept:
            last = counts.isel(step=n_kept - 1)
            size = None if self._has_probe else float(last["n_tokens"])
            self._counter = TokenCounter(int(last["step"]), float(last["tokens_seen"]), size)

    def add(self, place: StepPlace, whole: WholeStep) -> xr.Dataset | None:
        """Make the step's record and queue it. If that fails, the step is marked missing."""
        if place.step == self._counter.last_step:  # a second try takes the place of the first
            self._counter = self._counter_before_last
            self.writer.take_back(place.step)
        self._counter_before_last = replace(self._counter)
        try:
            record = self._build(place, whole)
        except Exception as error:
            self.lose(place.step, describe_fault(error))
            return None
        self.writer.add_record(place.step, record)
        return record

    def lose(self, step: int, reason: str) -> None:
        """Mark a step as missing, and warn once of each kind of reason."""
        self._tell(f"fault {reason[:52]}", f"Step {step} is not recorded, and training goes on. {reason}")
        self.writer.mark_missing(step)

    def _build(self, place: StepPlace, whole: WholeStep) -> xr.Dataset:
        own, summary = whole.own, whole.summary
        measurement = whole.measurement if own.probed is None else own.probed.measurement
        assert measurement is not None and own.weights_sample is not None
        self._options.statistics.try_out(torch.empty(measurement.width))  # this rank's stage may have no taps
        measured = own.probed
        if measured is None or not own.is_final:
            training = self._training_norms(whole, measurement.wiring)
        else:
            training = _unknown(measured.norms)
        if measured is None:
            if "zeroed" in summary.flags:
                raise LostStep("Gradients were set to zero inside the step, so what was trained on cannot be known.")
            queries = effective_queries(measurement.wiring.readers, whole_vectors(summary.vectors))
            measured = MeasuredModel(measurement, training, queries)
        further = {
            "train_grad_norm": training.of_sources.double().numpy(),
            "train_head_grad_norm": float(training.of_head),
            "train_model_grad_norm": float(training.of_model),
            "overflow": "scaled" in summary.flags and summary.gradients.has_overflowed,
            "tokens_seen": self._tokens_seen(place, whole),
            "sample_fingerprint": np.array(digest_of_sample(own.weights_sample), object),
        }
        measurement = replace(measurement, wiring=named_as(measurement.wiring, self._stored_wiring))
        record = label(replace(measured, measurement=measurement), self._options, further, {})
        for topic, complaint in complaints(record, measurement, self._options).items():
            self._tell(topic, f"Step {place.step}: {complaint}")
        if measurement.has_unsummed_gradients:
            message = "Some sources' gradients are DTensors that no rank has added up, so their statistics are NaN."
            self._tell("unsummed", message)
        if has_sampled_medians(measurement):
            self.run.attrs["median_tokens"] = int(measurement.tokens.real.sum())
        if own.replay_reason is not None:
            self.run.attrs["replayed"] = own.replay_reason
        return record

    def _training_norms(self, whole: WholeStep, wiring: Wiring) -> GradientNorms:
        """Return the norms of the training batch's gradient, or NaN with a warning where they are not known."""
        summary = whole.summary
        norms, unfit = summary.gradients.norms(wiring, summary.vectors)
        if not summary.gradients.squares:
            if self._options.grads:
                message = f"No backward pass ran inside rec.step({whole.own.step}), so it has no training gradients."
                self._tell("backward", message)
            return _unknown(norms)
        if "without backward" in summary.flags:
            self._tell("ranks", "Only some ranks ran a backward pass, so the gradients' norms are NaN.")
            return _unknown(norms)
        if "partial" in summary.flags:
            message = "The optimizer used up gradients between micro-batches, so the norms of their sum are NaN."
            self._tell("partial", message)
            return _unknown(norms)
        if unfit:
            late_norms, late_unfit = summary.late_gradients.norms(wiring, summary.vectors)
            if not late_unfit and late_norms.of_model > 0:  # the loop has reduced them itself
                norms, unfit = late_norms, []
        if unfit:
            self._tell(
                "ranks", f"The ranks' gradients differ, or are not all there, for {listed(unfit)}. Their norms are NaN."
            )
        if whole.is_pipeline and wiring.sources[0].tied:
            self._tell("tied", "The embedding is tied across stages, so its norm, the head's and the model's are NaN.")
            unknown = _unknown(norms)
            of_sources = torch.cat([unknown.of_sources[:1], norms.of_sources[1:]])
            norms = replace(unknown, of_sources=of_sources, of_queries=norms.of_queries)
        return norms

    def _tokens_seen(self, place: StepPlace, whole: WholeStep) -> float:
        if whole.own.is_final:
            size = n_slots = self._counter.last_size or math.nan
        else:
            size, n_slots = whole.summary.n_real, whole.summary.n_slots
        counted = self._counter.before(place, size, is_padded=size != n_slots)
        return counted if place.tokens_seen is None else place.tokens_seen


def _unknown(like: GradientNorms) -> GradientNorms:
    return map_tensors(lambda norm: torch.full(norm.shape, math.nan), like)
