"""The recorder's half that runs off the device: from each rank's reading to a committed record."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.meter import Options, Reading, with_arrays
from attnres_lens.hooks.measure.summary import complaints, summarise
from attnres_lens.hooks.measure.transfer import to_host
from attnres_lens.hooks.recording.ranks import merge
from attnres_lens.hooks.recording.retrying_writer import RetryingWriter
from attnres_lens.hooks.recording.token_counter import TokenCounter
from attnres_lens.store import RunWriter, open_run


@dataclass(frozen=True)
class Part:
    """What one rank found in one step."""

    reading: Reading | None = None
    training: Mapping[str, Any] | None = None
    """Of the training batch: gradient norms, and counts of tokens."""
    fault: str | None = None

    @classmethod
    def failed(cls, fault: Exception) -> "Part":
        return cls(fault=f"{type(fault).__name__}: {fault}")

    def leave_device(self) -> Callable[[], "Part"]:
        """Start the copy to the host. The returned function waits for it, and never raises: other ranks wait for us."""
        training = {f"training:{name}": it for name, it in (self.training or {}).items()}
        try:
            arrival = to_host(training | (self.reading.arrays if self.reading else {}))
        except RuntimeError as fault:
            return partial(Part.failed, fault)
        reading, fault_text = self.reading and replace(self.reading, arrays={}), self.fault

        def wait() -> Part:
            try:
                arrays = arrival()
            except RuntimeError as error:
                return Part.failed(error)
            on_host = {name.removeprefix("training:"): arrays.pop(name) for name in training}
            return Part(reading and replace(reading, arrays=arrays), on_host, fault_text)

        return wait


@dataclass(frozen=True)
class Clock:
    """Where a step stands among those that the loop has gone through."""

    step: int
    first_step: int
    consecutive: bool
    tokens_seen: float | None


class RecordBuilder:
    def __init__(
        self,
        path: str | os.PathLike[str],
        attrs: Mapping[str, Any],
        options: Options,
        wiring: Wiring | None,
        resume: bool,
        tell: Callable[[str, str], None],
    ) -> None:
        self._options, self._tell = options, tell
        self._probed = attrs["data"]["kind"] != "training batches"
        self._tally = TokenCounter()
        writer = RunWriter(path, attrs, token_slots=0 if self._probed else options.tokens, resume=resume)
        self.outbox = RetryingWriter(writer, tell)
        if writer.resumed:
            try:
                self._require_same(attrs, wiring)
            except InputError:
                writer.close(None)
                raise

    def _require_same(self, attrs: Mapping[str, Any], wiring: Wiring | None) -> None:
        path, stored = self.outbox.writer.path, self.outbox.writer.attrs
        old, new = stored.get("model", {}), attrs["model"]
        old_size = stored.get("wiring", {}).get("block_size", wiring and wiring.block_size)
        if old.get("architecture") != new["architecture"]:
            raise InputError(
                f"Cannot resume {path} with another model: it recorded a {old.get('class')} of "
                f"{old.get('n_parameters')} parameters, and this {new['class']} has {new['n_parameters']}, "
                "with other names or shapes."
            )
        if wiring is not None and wiring.complete and old_size != wiring.block_size:
            raise InputError(
                f"Cannot resume {path} with another model: its block size is {old_size}, and this one's is "
                f"{wiring.block_size}."
            )
        changed = [it for it in ("tokens", "seed", "grads") if stored["measurement"][it] != attrs["measurement"][it]]
        changed += ["probe"] if stored["data"].get("digest") != attrs["data"].get("digest") else []
        if changed:
            self._tell(
                "changed", f"{path} was recorded with another {', '.join(changed)}, so its curves may jump here."
            )

    def begin(self, step: int) -> None:
        """The loop's first step. In a resumed run, it replaces that step and all later ones."""
        if not self.outbox.writer.resumed:
            return
        self.outbox.replace_from(step)
        depth = open_run(self.outbox.writer.path).children.get("depth")
        if depth is not None and (count := int(np.searchsorted(depth["step"], step))):
            last = depth.to_dataset()[["tokens_seen", "n_tokens"]].isel(step=count - 1)
            self._tally = TokenCounter(
                int(last["step"]), float(last["tokens_seen"]), None if self._probed else float(last["n_tokens"])
            )

    def record(self, clock: Clock, parts: Sequence[Part]) -> xr.Dataset | None:
        """Make the step's record and queue it. If any rank failed, the step is marked missing."""
        fault = next((it.fault for it in parts if it.fault), None)
        if fault is None:
            try:
                record = self._summarise(clock, parts)
            except Exception as error:
                fault = Part.failed(error).fault or ""
            else:
                self.outbox.add_record(clock.step, record)
                return record
        self._tell(f"fault {fault[:40]}", f"Step {clock.step} is not recorded, and training goes on. {fault}")
        self.outbox.mark_missing(clock.step)
        return None

    def _summarise(self, clock: Clock, parts: Sequence[Part]) -> xr.Dataset:
        readings = [it.reading for it in parts if it.reading]
        reading = readings[0] if self._probed else merge(readings)
        training = [it.training or {} for it in parts]
        blank = np.full(len(reading.wiring.sources), np.nan)
        norms = [it.get("param_grad_norm", blank) for it in training]
        found = {"train_grad_norm": norms[0], "overflow": any(it.get("overflow", False) for it in training)}
        if not all(np.allclose(it, norms[0], rtol=1e-3, atol=0, equal_nan=True) for it in norms):
            self._tell("ranks", "The ranks' gradients differ after the backward pass, so their norms are NaN.")
            found["train_grad_norm"] = blank
            if not self._probed:
                found["param_grad_norm"] = blank
                found |= {name: np.nan * it for name, it in reading.arrays.items() if name == "query_grad_norm"}
        if self._options.grads and "param_grad_norm" not in training[0]:
            self._tell(
                "backward", f"No backward pass ran inside rec.step({clock.step}), so it has no training gradients."
            )

        if self._probed:
            size, slots = (sum(float(it.get(name, math.nan)) for it in training) for name in ("n_real", "n_slots"))
        else:
            size, slots = float(reading.arrays["all/real"].sum()), len(reading.arrays["all/real"])
        counted = self._tally.before(clock.step, size, size != slots, clock.first_step, clock.consecutive)
        found["tokens_seen"] = counted if clock.tokens_seen is None else clock.tokens_seen

        record = summarise(with_arrays(reading, **found), self._options, {})
        for topic, complaint in complaints(record, reading.width).items():
            self._tell(topic, f"Step {clock.step}: {complaint}")
        return record
