"""One recorded step on one rank of a pipeline."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from attnres_lens.hooks.core import compiling
from attnres_lens.hooks.core.model_state import unobserved
from attnres_lens.hooks.measure.gradients import LossScale
from attnres_lens.hooks.recording.parallel.conversations import Conversation
from attnres_lens.hooks.recording.parallel.schedules import following_schedules
from attnres_lens.hooks.recording.parallel.stage_watcher import StageWatcher
from attnres_lens.hooks.recording.step_masks import StepMasks
from attnres_lens.hooks.recording.step_report import StepReport, TrainingGradients
from attnres_lens.hooks.recording.watched_model import WatchedModel


class PipelineWatcher:
    """Watches this rank's stages, as `StepWatcher` watches a whole model, and takes the same arguments."""

    def __init__(
        self, model: WatchedModel, masks: StepMasks | None, scale: LossScale, conversation: Conversation
    ) -> None:
        self._model, self._is_scaled = model, scale is not None
        self._weights_sample = model.sample_weights()
        own = [number for number, stage in enumerate(model.plan) if stage.holdings.rank == model.layout.rank]
        self._stages = [StageWatcher(model, number, conversation, masks, scale) for number in own]

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Keep the step's hooks on for the length of the block."""
        with ExitStack() as hooks:
            hooks.enter_context(compiling.eager())
            hooks.enter_context(compiling.exact_flex_attention())
            hooks.enter_context(following_schedules({stage.module: stage for stage in self._stages}))
            for stage in self._stages:
                hooks.enter_context(stage.watched())
            yield

    def report(self, step: int) -> StepReport:
        """Return what was seen, still on the device, or raise why there is nothing."""
        measurements = {stage.number: stage.finish() for stage in self._stages}
        with unobserved():
            late = [stage.read_gradients() for stage in self._stages]
        early = [stage.reading or reading for stage, reading in zip(self._stages, late, strict=True)]
        return StepReport(
            step,
            passes={number: found for number, found in measurements.items() if found is not None},
            training=TrainingGradients(early, late, self._is_scaled),
            vectors=[stage.parameters.vectors for stage in self._stages if stage.parameters is not None],
            loss_weight=self._model.loss_weight(),
            weights_sample=self._weights_sample,
        )
