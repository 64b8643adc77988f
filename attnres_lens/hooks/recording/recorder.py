"""`Recorder`, which records a model while somebody else's loop trains it."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, is_dataclass
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError, LensWarning, require_count
from attnres_lens.files import PathLike
from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.inputs import Inputs, device_of, find_tokenizer
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.gradients import LossScale
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.statistics import OwnStatistics, StatisticTable
from attnres_lens.hooks.recording.jobs import at_exit
from attnres_lens.hooks.recording.lost_step import LostStep
from attnres_lens.hooks.recording.parallel import refusals
from attnres_lens.hooks.recording.parallel.finding_engines import bare_model
from attnres_lens.hooks.recording.parallel.meeting import Meeting
from attnres_lens.hooks.recording.parallel.pipeline_watcher import PipelineWatcher
from attnres_lens.hooks.recording.parallel.set_up import agree_on_set_up
from attnres_lens.hooks.recording.ranks import Ranks, Turn
from attnres_lens.hooks.recording.record_builder import RecordBuilder
from attnres_lens.hooks.recording.repeated_step import RepeatedStep
from attnres_lens.hooks.recording.run_feed import OnRecord, RunFeed
from attnres_lens.hooks.recording.spikes.watcher import SpikeWatcher
from attnres_lens.hooks.recording.step_masks import StepMasks
from attnres_lens.hooks.recording.step_order import StepOrder
from attnres_lens.hooks.recording.step_report import StepReport
from attnres_lens.hooks.recording.step_watcher import StepWatcher
from attnres_lens.hooks.recording.watched_model import WatchedModel


class Recorder:
    """Records a model into a run while somebody else's loop trains it, and changes nothing about the training.

        with al.Recorder(model, "runs/full.zarr", every=100) as rec:
            for step, batch in enumerate(batches):
                with rec.step(step):
                    loss = compute_loss(model, batch)
                    loss.backward()
                rec.log(step, loss=loss)
                optimizer.step()
                optimizer.zero_grad()

    If the recorder cannot measure the model, it raises an error on the first recorded step. Later problems only warn,
    so they never stop a long run.

    Args:
        model: The model that the loop calls or, under a pipeline, a list of this rank's stages.
        path: Where to write the run, as `NAME.zarr`.
        every: Record the steps that are multiples of this.
        probe: Measure this fixed input, in eval mode, instead of the training batch.
        scaler: The loop's `GradScaler`, whose scale is divided out.
        resume: Continue the run at `path` if there is one. Its records from the loop's first step on are set aside.
        config: The training's settings, stored with the run.
        on_record: Called as `on_record(step, scalars)` with each record's headline numbers, on the writing rank.
        loggers: Each gets `logger.log_record(step, record)` with every whole record, on the writing rank.
        storage_options: For a `path` that is a URL: what fsspec needs to reach it. They are never stored.
        background: Do not wait for records to be written. This is the default if the model is not on the CPU, if
            `path` is a URL, and with more than one rank.
        distributed: Under `torch.distributed`, every rank makes a recorder and rank 0 writes. False: this one is alone.
        mesh: The `DeviceMesh` of all ranks, if they are not all data parallel. Dimensions named "pp", "tp", "cp" and
            "ep" are pipeline, tensor, context and expert parallel.
        loss_name: Which of the logged scalars is the training loss, if its name does not say so.
        replay: Put no hook inside the training's passes, and measure by running them again. By default this is done
            where running eagerly is unsafe: with FlexAttention, and with CUDA graphs.
        spikes: Also watch every step, so that a loss spike can be explained: store the size of each part's gradient
            and update, and take a record of the batch at which the loss jumps. Each step then waits for the device.
        spike_text: Keep the text of the sequences and tokens of such a batch whose loss was highest.
        per_token, tokenizer, grads, tokens, seed, loss, wiring, statistics, stack: As in `capture`. `loss` is the
            probe's.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        path: PathLike,
        every: int = 100,
        *,
        probe: Inputs | None = None,
        scaler: Any = None,
        resume: bool = False,
        config: Any = None,
        on_record: OnRecord | None = None,
        loggers: Sequence[Any] = (),
        storage_options: Mapping[str, Any] | None = None,
        background: bool | None = None,
        distributed: bool = True,
        mesh: Any = None,
        loss_name: str | None = None,
        replay: bool | None = None,
        spikes: bool = False,
        spike_text: bool = True,
        per_token: bool = False,
        tokenizer: Any = None,
        grads: bool = True,
        tokens: int = 256,
        seed: int = 0,
        loss: Callable[[Any, Any], Tensor] | None = None,
        wiring: Wiring | None = None,
        statistics: OwnStatistics | None = None,
        stack: str | None = None,
    ) -> None:
        require_count("every", every)
        if not isinstance(loss_name, str | None):
            raise InputError(f"loss_name must be the name of a logged scalar; got {loss_name!r}.")
        given = _as_list(model)
        options = MeasureOptions(
            per_token=per_token,
            tokenizer=find_tokenizer(bare_model(given[0]), probe) if tokenizer is None else tokenizer,
            grads=grads,
            tokens=tokens,
            seed=seed,
            loss=loss,
            statistics=StatisticTable(statistics),
        )
        if loss is not None and probe is None:
            message = "loss= is the probe's loss, and there is no probe=. Gradients are of the loop's own loss."
            warnings.warn(message, LensWarning, stacklevel=2)
        self._every, self._scaler = every, scaler
        self._order = StepOrder()
        self._unfinished: tuple[int, LostStep, Turn] | None = None
        self._versions_at_record: list[int] = []
        self._is_set_up = self._is_inside = self._is_closed = False

        self._ranks = ranks = Ranks(distributed)
        try:
            refusals.require_same_options(ranks.each(lambda: {"every": every, "tokens": tokens, "seed": seed}))
            self._model = watched = WatchedModel(given, options, probe, wiring, stack, replay, ranks, mesh)
            attrs = _run_attributes(watched, every, config, loss_name) | ({"spikes": True} if spikes else {})
            if background is None:
                background = device_of(watched.module).type != "cpu" or "://" in str(path) or ranks.count > 1
            wiring = watched.declared_wiring
            open_run = partial(RecordBuilder, path, attrs, options, wiring, resume, storage_options=storage_options)
            meeting = Meeting(watched.layout, watched.plan, watched.wiring, tokens)
            self._feed = RunFeed(ranks, meeting, open_run, background, on_record, loggers)
        except BaseException:
            ranks.close()
            raise
        ranks.connect(watched.layout.peers)
        self._spikes = SpikeWatcher(watched, ranks, self._feed, loss_name, spike_text) if spikes else None
        self._cancel_end_at_exit = at_exit(partial(self._end, "interrupted"))

    @contextmanager
    def step(
        self,
        step: int,
        *,
        mask: Tensor | Sequence[Tensor] | None = None,
        tokens_seen: float | None = None,
        force: bool = False,
    ) -> Iterator[None]:
        """Frame the forward and backward passes of one optimizer step, whose losses add up to the step's mean loss.

        If the block raises, the step may be tried again. If the loop goes on to another, it is listed as missing.

        Args:
            step: The number of optimizer steps taken so far.
            mask: Which tokens are real, if the model's call has no `attention_mask`: all the step's rows in order,
                or one mask per micro-batch.
            tokens_seen: Tokens trained on before this step, where the recorder cannot count them.
            force: Record this step although it is not due.
        """
        step = self._admit(step)
        repeat = RepeatedStep() if self._may_be_second_try(step) else None
        is_due = self._begin(step, is_due=force or step % self._every == 0, may_repeat=repeat is not None)
        spikes = nullcontext(nullcontext()) if self._spikes is None else self._spikes.step(step, mask, self._loss_scale)
        with spikes as around_passes, self._framed(step, is_due, repeat, mask, tokens_seen), around_passes:
            yield

    @contextmanager
    def _framed(
        self,
        step: int,
        is_due: bool,
        repeat: RepeatedStep | None,
        mask: Tensor | Sequence[Tensor] | None,
        tokens_seen: float | None,
    ) -> Iterator[None]:
        """Keep account of a step, and record it if it is due."""
        if not is_due:
            self._ranks.pass_by(step)
            yield
            self._order.complete(step)
            return
        turn = self._ranks.take_turn(step)
        self._is_inside = True
        try:
            watcher = self._watcher(mask, turn)
            with watcher.watched(), nullcontext() if repeat is None else repeat.watched(self._model.module):
                yield
        except BaseException as error:
            self._unfinished = (
                step,
                LostStep(f"The loop raised {type(error).__name__}, and did not try it again."),
                turn,
            )
            turn.give_up(f"The loop raised {type(error).__name__}.")
            raise
        finally:
            self._is_inside = False
        if repeat is not None and repeat.adds_to_earlier is not False:
            turn.give_up("The step was entered again.")
            self._refuse_step(step)
            return
        self._record(step, turn, partial(watcher.report, step), tokens_seen)

    def log(self, step: int, /, **scalars: Any) -> None:
        """Store scalars under a step, without waiting for the device. Only rank 0's are kept.

        With `spikes=True` it does wait for a loss that is logged after its step, to see whether that is a spike.

        Args:
            step: The step that they belong to.
            scalars: Numbers or one-value tensors, by name.
        """
        step = self._admit(step)
        self._feed.log(step, scalars)
        if self._spikes is not None:
            self._spikes.see_logged(step, scalars)

    def flush(self) -> None:
        """Send the scalars logged so far on their way to the run. It also happens with each record, and every 5 s."""
        self._feed.flush()
        self._feed.deliver()

    def close(self) -> None:
        """Write all that is waiting, and mark the run finished. Leaving the `with` block does this."""
        self._end("finished")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._end("finished" if kind is None else "interrupted")

    def _admit(self, step: int) -> int:
        if self._is_closed:
            raise InputError("This recorder is closed. To go on with its run, make a Recorder with resume=True.")
        require_count("The step", step, least=0)
        self._feed.deliver()
        return int(step)

    def _watcher(self, mask: Tensor | Sequence[Tensor] | None, turn: Turn) -> StepWatcher | PipelineWatcher:
        model = self._model
        if not self._is_set_up:
            model.look_for_engine()
        masks = None if mask is None else StepMasks(mask)
        return (PipelineWatcher if model.plan else StepWatcher)(model, masks, self._loss_scale(), turn.passes)

    def _loss_scale(self) -> LossScale:
        if self._scaler is not None and self._scaler.is_enabled():
            return self._scaler.scale(torch.ones((), device=device_of(self._model.module)))
        return self._model.engine.loss_scale()

    def _begin(self, step: int, is_due: bool, may_repeat: bool) -> bool:
        """Note that the loop enters a step, and return whether it is to be recorded."""
        order = self._order
        if order.first is None:
            order.first = step
            self._feed.begin(step)
        if self._unfinished is not None and self._unfinished[0] == step:
            self._unfinished, is_due = None, True
        self._give_up_on_unfinished()
        if may_repeat and self._ranks.count == 1:
            return True
        if not self._is_inside and not order.is_behind(step, is_due):
            return is_due
        self._refuse_step(step, may_raise=not may_repeat)
        return False

    def _may_be_second_try(self, step: int) -> bool:
        """Return whether the recorded step comes again with the same weights, as when the optimizer has failed."""
        is_same_step = step == self._order.last_recorded == self._order.last_completed
        return is_same_step and not self._is_inside and self._weight_versions() == self._versions_at_record

    def _weight_versions(self) -> list[int]:
        return [weight._version for weight in self._model.module.parameters()]

    def _refuse_step(self, step: int, may_raise: bool = True) -> None:
        """Say that a step is out of order: by an error at the start of the run, and later by a warning."""
        message = (
            f"Step {step} cannot be recorded after step {self._order.last_recorded}. Enter rec.step once per optimizer "
            "step, around all its micro-batches; to go back to an earlier step, make a Recorder with resume=True."
        )
        if may_raise and (self._is_inside or self._order.n_recorded <= 1):
            raise InputError(message)
        self._feed.tell("order", message)

    def _give_up_on_unfinished(self) -> None:
        if self._unfinished is not None:
            step, reason, turn = self._unfinished
            self._unfinished = None
            self._order.last_recorded = step
            self._feed.add_report(self._order.place(step), StepReport.failed(step, reason), turn.report)

    def _record(
        self, step: int, turn: Turn, make_report: Callable[[], StepReport], tokens_seen: float | None = None
    ) -> None:
        """Send the step's report, or the reason why there is none. A fault of the set-up is raised as well."""
        self._order.complete(step, recorded=True)
        self._ranks.complete(step)
        self._versions_at_record = self._weight_versions()
        place = self._order.place(step, tokens_seen)
        fault = None
        try:
            report = make_report()
            if not self._is_set_up:
                _require_working_statistics(report)
        except Exception as error:
            report, fault = StepReport.failed(step, error), error
        turn.passes.end(fault)
        try:
            self._is_set_up = self._is_set_up or agree_on_set_up(turn.set_up, fault)
        except BaseException as error:
            turn.give_up(error)
            raise
        turn.set_up.end()
        for topic, message in self._model.notes.items():
            self._feed.tell(topic, message)
        self._feed.add_report(place, report, turn.report)
        self._feed.deliver()

    def _end(self, state: str) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._cancel_end_at_exit()
        attrs = {}
        try:
            if self._spikes is not None:
                self._spikes.close()
            if state == "finished":
                self._give_up_on_unfinished()
                attrs = self._final_weights()
        finally:
            # After a failure the other ranks may be gone, so they are not waited for.
            self._feed.close(state, None if self._unfinished is None else self._unfinished[0], attrs)

    def _final_weights(self) -> dict[str, Any]:
        """Return the attribute by which an ablation of the trained model finds its step."""
        if self._order.last_completed < 0 or not self._ranks.writes:
            return {}
        fingerprint = parameters.digest_of_sample(self._model.sample_weights())
        return {"final_weights": {"step": self._order.last_completed + 1, "sample_fingerprint": fingerprint}}


def _as_list(model: Any) -> list[nn.Module]:
    """Return the model or this rank's stages. A `PipelineStage` stands for its module."""
    given = list(model) if isinstance(model, list | tuple) else [model]
    if not given:
        raise InputError("The list of this rank's stages is empty.")
    return [stage if isinstance(stage, nn.Module) else getattr(stage, "submod", stage) for stage in given]


def _run_attributes(model: WatchedModel, every: int, config: Any, loss_name: str | None) -> dict[str, Any]:
    attrs = model.describe()
    attrs["config"] = asdict(config) if is_dataclass(config) and not isinstance(config, type) else config or {}
    attrs["measurement"] |= {"every": every, "torch_seed": torch.initial_seed()}
    if loss_name is not None:
        attrs["loss_name"] = loss_name
    return attrs


def _require_working_statistics(report: StepReport) -> None:
    probed = [] if report.probed is None else [report.probed.measurement]
    for measurement in [*report.passes.values(), *probed]:
        for failure in measurement.failed_statistics.values():
            raise InputError(failure)
