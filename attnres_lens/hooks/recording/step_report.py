"""What one rank found in one step, and its way off the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jaxtyping import Bool, Float, Int
from torch import Tensor

from attnres_lens.hooks.measure.gradients import GradientNorms
from attnres_lens.hooks.measure.results import MeasuredModel
from attnres_lens.hooks.measure.transfer import value_to_host
from attnres_lens.hooks.recording.lost_step import describe_fault


@dataclass(frozen=True)
class BatchSize:
    """How many tokens a rank trained on in one step."""

    n_real: Int[Tensor, ""]
    n_slots: int
    """With the padding."""


@dataclass(frozen=True)
class TrainingGradients:
    """The gradient of the training batch, and whether it can be trusted."""

    norms: GradientNorms
    is_scaled: bool
    were_zeroed: Bool[Tensor, ""]
    are_partial: Bool[Tensor, ""]


@dataclass(frozen=True)
class StepReport:
    """One rank's part of a record."""

    step: int
    measured: MeasuredModel | None = None
    """Of the training batch, or of the probe. A probe is measured by the writing rank alone."""
    training: TrainingGradients | None = None
    """None if no backward pass ran."""
    size: BatchSize | None = None
    weights_sample: Float[Tensor, " parameter"] | None = None
    replay_reason: str | None = None
    is_final: bool = False
    """It is of the weights that the training ended with, so there was no step to watch."""
    fault: str | None = None

    @classmethod
    def failed(cls, step: int, fault: BaseException) -> "StepReport":
        """Return the report of a rank that has nothing but the reason."""
        return cls(step, fault=describe_fault(fault))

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
