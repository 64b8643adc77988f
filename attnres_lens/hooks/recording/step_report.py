"""What one rank found in one step, and its way off the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.results import MeasuredModel
from attnres_lens.hooks.measure.transfer import value_to_host
from attnres_lens.hooks.recording.lost_step import OtherRankFailed, describe_fault
from attnres_lens.hooks.recording.parallel.held_parameters import HeldVectors, Reading


@dataclass(frozen=True)
class BatchSize:
    """How many tokens a rank trained on in one step."""

    n_real: Int[Tensor, ""]
    n_slots: int
    """With the padding."""


@dataclass(frozen=True)
class TrainingGradients:
    """The gradient of the training batch, and whether it can be trusted."""

    readings: list[Reading]
    """One for each stage, taken as the backward passes ended."""
    late_readings: list[Reading]
    """Under a mesh, the same as the step ended."""
    is_scaled: bool
    were_zeroed: Bool[Tensor, ""] = field(default_factory=lambda: torch.tensor(False))
    are_partial: Bool[Tensor, ""] = field(default_factory=lambda: torch.tensor(False))


@dataclass(frozen=True)
class StepReport:
    """One rank's part of a record."""

    step: int
    passes: dict[int, Measurement] = field(default_factory=dict)
    """Of the training batch, by the stage's number. A model that is no pipeline is stage 0."""
    probed: MeasuredModel | None = None
    """A probe is measured by the writing rank alone."""
    is_beside_probe: bool = False
    training: TrainingGradients | None = None
    """None if no backward pass ran."""
    vectors: list[HeldVectors] = field(default_factory=list)
    loss_weight: float = 1.0
    size: BatchSize | None = None
    """Of the training batch beside a probe."""
    weights_sample: Float[Tensor, " parameter"] | None = None
    replay_reason: str | None = None
    is_final: bool = False
    """It is of the weights that the training ended with, so there was no step to watch."""
    fault: str | None = None
    is_fault_of_another: bool = False

    @classmethod
    def failed(cls, step: int, fault: BaseException) -> "StepReport":
        """Return the report of a rank that has nothing but the reason."""
        return cls(step, fault=describe_fault(fault), is_fault_of_another=isinstance(fault, OtherRankFailed))

    def leave_device(self) -> Callable[[], "StepReport"]:
        """Start the copy to the host. The returned function waits for it, and never raises: other ranks wait for us."""
        step = self.step
        try:
            arrival = value_to_host(self)
        except RuntimeError as fault:
            return partial(StepReport.failed, step, fault)

        def wait() -> StepReport:
            try:
                return arrival()
            except RuntimeError as fault:
                return StepReport.failed(step, fault)

        return wait
