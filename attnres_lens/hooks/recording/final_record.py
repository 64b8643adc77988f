"""A record of the weights that a training ends with, for which there is no step to watch."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.losses import IGNORED, Batch
from attnres_lens.hooks.core.saved_state import hook_state_kept
from attnres_lens.hooks.measure.probing import probe
from attnres_lens.hooks.measure.replay import KeptCall
from attnres_lens.hooks.measure.results import MeasuredModel
from attnres_lens.hooks.recording.parallel.conversations import Conversation
from attnres_lens.hooks.recording.recorder import Recorder
from attnres_lens.hooks.recording.step_report import StepReport
from attnres_lens.hooks.recording.step_watcher import measure_probe


class RecorderWithFinalRecord(Recorder):
    """A recorder that can also measure the final weights: on the probe, or else on the latest recorded batch."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._model.last_calls = []
        self._has_final_record = False

    def record_final(self, step: int) -> None:
        """Record the weights as they are now, after `step` updates. It does nothing a second time."""
        if self._order.first is None or self._order.is_behind(step, due=True):
            return
        if self._model.probe is None and not self._model.last_calls:
            return
        self._give_up_on_unfinished()
        self._has_final_record = True
        turn = self._ranks.take_turn(step)
        self._record(step, turn, partial(self._final_report, step, turn.passes))

    def _final_weights(self) -> dict[str, Any]:
        return {} if self._has_final_record else super()._final_weights()

    def _final_report(self, step: int, conversation: Conversation) -> StepReport:
        model = self._model
        measured = None
        if model.probe is not None:
            measured = measure_probe(model, conversation)
        elif self._ranks.writes or sharding.is_sharded(model.module):
            measured = self._measure_again(model.last_calls or [])
        return StepReport(step, probed=measured, weights_sample=model.sample_weights(), is_final=True)

    def _measure_again(self, calls: list[KeptCall]) -> MeasuredModel:
        """There are gradients only if the model computes its own loss, since the loop's is not known."""
        model = self._model
        assert model.wiring is not None
        batches = [_as_batch(kept) for kept in calls]
        measure = partial(probe, model.module, batches, model.wiring, logits=False)
        measured = None
        with calls[0].autocast(), hook_state_kept(model.module):
            if all(batch.call.kwargs.get("labels") is not None for batch in batches):
                with suppress(InputError):  # it took the labels, and gave no loss
                    measured = measure(replace(model.options, loss=None))
            measured = measured or measure(replace(model.options, loss=None, grads=False))
        return replace(measured, loss=None)  # as in every other record of training batches


def _as_batch(kept: KeptCall) -> Batch:
    # The Trainer has each micro-batch divide by the whole step's count, where a probe takes the mean of their means.
    kwargs = {name: value for name, value in kept.call.kwargs.items() if name != "num_items_in_batch"}
    return Batch(replace(kept.call, kwargs=kwargs), kwargs, None, IGNORED)
