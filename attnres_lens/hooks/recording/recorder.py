"""Recording a training run."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, is_dataclass
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn

from attnres_lens.analysis import headline
from attnres_lens.errors import InputError, LensError, LensWarning, require_count
from attnres_lens.hooks.core import parameters, sharding
from attnres_lens.hooks.core.calls import Call, unwrap
from attnres_lens.hooks.core.inputs import Batch, Inputs, find_tokenizer, prepare
from attnres_lens.hooks.core.model_state import compile_in_use, eager
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.discovery.resolution import declared, resolve
from attnres_lens.hooks.measure import provenance
from attnres_lens.hooks.measure.meter import Meter, Options, Reading, with_arrays
from attnres_lens.hooks.measure.probing import probe as run_probe
from attnres_lens.hooks.recording.jobs import Jobs, at_exit
from attnres_lens.hooks.recording.logbook import Arrival, Logbook
from attnres_lens.hooks.recording.ranks import Ranks
from attnres_lens.hooks.recording.record_builder import Clock, Part, RecordBuilder
from attnres_lens.hooks.recording.watching import Gradients, Passes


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

    A mistake in the set-up is an error by the first record. After that, a failed measurement or write only warns.

    Args:
        every: Record the steps that are multiples of this.
        probe: Measure this fixed input, in eval mode, instead of the training batch.
        scaler: The loop's `GradScaler`, whose scale is divided out.
        resume: Continue the run at `path` if there is one. Its records from the loop's first step on are set aside.
        config: The training's settings, stored with the run.
        on_record: Called as `on_record(step, scalars)` with each record's headline numbers, on the writing rank.
        background: Write on a thread; by default, if the model is not on the CPU.
        distributed: Under `torch.distributed`, every rank makes a recorder and rank 0 writes. False: this one is alone.
        per_token, tokenizer, grads, tokens, seed, loss, wiring: As in `capture`; `loss` is the probe's.
    """

    def __init__(
        self,
        model: nn.Module,
        path: str | os.PathLike[str],
        every: int = 100,
        *,
        probe: Inputs | None = None,
        scaler: Any = None,
        resume: bool = False,
        config: Any = None,
        on_record: Callable[[int, dict[str, float]], Any] | None = None,
        background: bool | None = None,
        distributed: bool = True,
        per_token: bool = False,
        tokenizer: Any = None,
        grads: bool = True,
        tokens: int = 256,
        seed: int = 0,
        loss: Callable[[Any, Any], Tensor] | None = None,
        wiring: Wiring | None = None,
    ) -> None:
        require_count("every", every)
        self._model = model = unwrap(model)
        tokenizer = find_tokenizer(model, probe) if tokenizer is None else tokenizer
        self._options = Options(
            per_token=per_token, tokenizer=tokenizer, grads=grads, tokens=tokens, seed=seed, loss=loss
        )
        self._every, self._probe, self._scaler, self._on_record = every, probe, scaler, on_record
        self._declared = declared(model, wiring)
        self._wiring: Wiring | None = None
        self._batch: Batch | None = None
        self._first_step: int | None = None
        self._last_step, self._last_record, self._consecutive = -1, -1, True
        self._logbook = Logbook()
        self._told: set[str] = set()
        self._inside = self._closed = False

        data = {"kind": "training batches"}
        if probe is not None:
            data = provenance.describe_data(prepare(model, probe, tokenizer).call, probe)
        attrs = provenance.describe(model, self._options, data)
        attrs["config"] = asdict(config) if is_dataclass(config) and not isinstance(config, type) else config or {}
        attrs["measurement"] |= {"every": every, "torch_seed": torch.initial_seed()}
        self._ranks = Ranks(distributed)
        self._jobs = Jobs(self._device.type != "cpu" if background is None else background)
        self._scribe, refusal = None, None
        try:
            if self._ranks.writes:
                self._scribe = RecordBuilder(path, attrs, self._options, self._declared, resume, self._tell)
        except (LensError, OSError) as error:
            refusal = error
        if refusal := self._ranks.share(refusal):
            self._jobs.drain()
            raise refusal
        self._forget = at_exit(partial(self._end, "interrupted"))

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

        Args:
            mask: Which tokens are real, if the model's call has no `attention_mask`: all the step's rows in order,
                or one mask per micro-batch.
            tokens_seen: Tokens trained on before this step, where the recorder cannot count them.
            force: Record this step although it is not due.
        """
        step = self._admit(step)
        due = force or step % self._every == 0
        if self._first_step is None:
            self._first_step = step
            if self._scribe is not None:
                self._jobs.submit(partial(self._scribe.begin, step))
        if self._inside or step < self._first_step or (due and step <= self._last_record):
            raise InputError(
                f"Step {step} cannot be recorded after step {self._last_record}. Enter rec.step once per optimizer "
                "step, around all its micro-batches; to go back to an earlier step, make a Recorder with resume=True."
            )
        self._consecutive &= self._last_step in (-1, step - 1)
        self._last_step = step
        if not due:
            yield
            return
        is_first, self._last_record, self._inside = self._last_record < 0, step, True
        try:
            with ExitStack() as hooks:
                finish = self._watch(hooks, mask, is_first)
                yield
        finally:
            self._inside = False
        part = finish()
        clock = Clock(step, self._first_step or 0, self._consecutive, tokens_seen)
        self._jobs.submit(partial(self._write, clock, part.leave_device(), self._logbook.take()))
        self._jobs.deliver()

    def log(self, step: int, /, **scalars: Any) -> None:
        """Store numbers or one-value tensors under a step, without waiting for the device. Only rank 0's are kept."""
        step = self._admit(step)
        self._logbook.add(step, scalars, keep=self._ranks.writes)
        if self._ranks.writes and self._logbook.is_due:
            # The newest step waits, so that the one before it can still be logged.
            self._flush(self._logbook.take(but_newest=True))

    def flush(self) -> None:
        """Send the scalars logged so far on their way to the run. It also happens with each record, and every 5 s."""
        self._flush(self._logbook.take())

    def close(self) -> None:
        """Write all that is waiting, and mark the run finished. Leaving the `with` block does this."""
        self._end("finished")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._end("finished" if kind is None else "interrupted")

    @property
    def _device(self) -> torch.device:
        return next(self._model.parameters(), torch.empty(0)).device

    def _admit(self, step: int) -> int:
        if self._closed:
            raise InputError("This recorder is closed. To go on with its run, make a Recorder with resume=True.")
        require_count("The step", step, least=0)
        self._jobs.deliver()
        return int(step)

    def _watch(self, hooks: ExitStack, mask: Tensor | Sequence[Tensor] | None, is_first: bool) -> Callable[[], Part]:
        """Set the hooks of a due step. The returned function collects what they saw."""
        model, probed = self._model, self._probe is not None
        is_scaled = self._scaler is not None and self._scaler.is_enabled()
        scale = self._scaler.scale(torch.ones((), device=self._device)) if is_scaled else None
        passes = Passes(model, mask, None if probed else partial(self._make_meter, scale))
        gradients = Gradients(model, lambda: self._wiring, scale)

        def attempt(measure: Callable[[], Reading | None]) -> Part:
            try:
                return Part(measure())
            except Exception as fault:
                if is_first and isinstance(fault, LensError):
                    raise
                return Part.failed(fault)

        # The probe comes first: between micro-batches, FSDP2 may hold gradients that are not yet reduced.
        probe = attempt(self._read_probe) if probed else None
        if not probed:
            hooks.enter_context(eager())
        if not (probed and compile_in_use()):
            hooks.enter_context(passes.watched())
        hooks.enter_context(gradients.watched())

        def finish() -> Part:
            part = probe or attempt(partial(self._read_passes, passes, gradients))
            training: dict[str, Any] = {
                it: gradients.found[it] for it in ("param_grad_norm", "overflow") if gradients.found
            }
            if not is_scaled:
                training.pop("overflow", None)
            if passes.n_real and not passes.fault:
                training |= {"n_real": sum(passes.n_real), "n_slots": passes.n_slots}
            return Part(part.reading, training, part.fault)

        return finish

    def _resolve(self, call: Call) -> Wiring:
        self._wiring = self._wiring or resolve(self._model, call, self._declared)
        return self._wiring

    def _make_meter(self, scale: parameters.Scale, call: Call) -> Meter:
        return Meter(self._model, self._resolve(call), self._options, scale)

    def _read_probe(self) -> Reading | None:
        assert self._probe is not None
        # Prepared at the first record, since a trainer may move the model after the recorder is made.
        batch = self._batch = self._batch or prepare(self._model, self._probe, self._options.tokenizer)
        wiring = self._resolve(batch.call)
        if not self._ranks.writes and not sharding.is_sharded(self._model):
            return None
        reading = run_probe(self._model, batch, wiring, self._options)
        return reading if self._ranks.writes else None

    def _read_passes(self, passes: Passes, gradients: Gradients) -> Reading:
        if fault := passes.fault or gradients.fault or (passes.meter and passes.meter.fault):
            raise fault
        if passes.meter is None or not passes.meter.passes:
            raise InputError(
                "The model was not called with gradients on inside rec.step. Call the module that the recorder was "
                "given, as model(...) and not model.forward(...), or record with probe=."
            )
        found = gradients.found or parameters.gradients(self._model, passes.meter.wiring, lambda _: None)
        return with_arrays(passes.meter.read(), **found)

    def _flush(self, scalars: Arrival) -> None:
        self._jobs.submit(partial(self._send, scalars, self._first_step is not None))
        self._jobs.deliver()

    def _write(self, clock: Clock, arrival: Callable[[], Part], scalars: Arrival) -> None:
        parts = self._ranks.gather(arrival())
        if self._scribe is not None:
            record = self._scribe.record(clock, parts)
            self._send(scalars)
            if record is not None and self._on_record is not None:
                self._jobs.reply(partial(self._on_record, clock.step, headline(record)))

    def _send(self, scalars: Arrival, begun: bool = True) -> None:
        """Before the loop's first step, a resumed run does not know yet which of its rows will be replaced."""
        if self._scribe is not None:
            self._scribe.outbox.add_scalars(scalars())
            if begun or not self._scribe.outbox.writer.resumed:
                self._scribe.outbox.send()

    def _tell(self, topic: str, message: str) -> None:
        """Warn once of each kind of trouble."""
        if topic not in self._told:
            self._told.add(topic)
            self._jobs.reply(partial(warnings.warn, message, LensWarning, stacklevel=2))

    def _end(self, state: str) -> None:
        if self._closed:
            return
        self._closed = True
        self._forget()
        if self._scribe is not None:
            outbox, scalars = self._scribe.outbox, self._logbook.take()
            self._jobs.submit(lambda: outbox.add_scalars(scalars()))
            self._jobs.submit(partial(outbox.close, state))
        self._jobs.drain()
        self._jobs.deliver()
