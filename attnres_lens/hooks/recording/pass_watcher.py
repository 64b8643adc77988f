"""Telling which of a step's forward passes were trained on: those whose gradient is in `.grad` at the end.

An evaluation, a pass that failed or was abandoned, and passes whose gradients the loop threw away all do not count.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.model_state import in_backward, unobserved
from attnres_lens.hooks.core.taps import Hook
from attnres_lens.hooks.core.tensors import gradient_carrier
from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.merging import merge
from attnres_lens.hooks.measure.replay import KeptCall, outputs_of
from attnres_lens.hooks.measure.token_totals import without_gradient_statistics
from attnres_lens.hooks.recording.gradient_watcher import GradientWatcher, after_this_backward
from attnres_lens.hooks.recording.late_gradients import LateGradients
from attnres_lens.hooks.recording.lost_step import LostStep
from attnres_lens.hooks.recording.pass_measurers import PassMeasurer, TrainingPass
from attnres_lens.hooks.recording.replay_check import MISMATCH
from attnres_lens.hooks.recording.step_masks import StepMasks
from attnres_lens.hooks.recording.watched_model import WatchedModel


@dataclass
class CountedPasses:
    """The passes that count so far, and their merged measurement."""

    passes: list[TrainingPass] = field(default_factory=list)
    measurement: Measurement | None = None
    fault: Exception | None = None
    has_unknown_gradients: bool = False
    """A pass had two backward passes, whose statistics do not add up, or a replay did not get the same gradient."""


class PassWatcher:
    """Follows the model's calls and the backward passes through them, during one step.

    Args:
        model: The watched model.
        masks: From `rec.step(mask=...)`.
        gradients: Tells whether the loop has thrown gradients away.
        measurer: Measures each pass. Without one, passes are only counted.
    """

    def __init__(
        self,
        model: WatchedModel,
        masks: StepMasks | None,
        gradients: GradientWatcher | LateGradients,
        measurer: PassMeasurer | None,
    ) -> None:
        self._model, self._masks, self._gradients, self._measurer = model, masks, gradients, measurer
        self._was_training = model.module.training
        self._counted = CountedPasses()
        self._waiting: list[TrainingPass] = []
        self._current: TrainingPass | None = None
        self._fault: Exception | None = None
        self._has_dropped = self._has_seen_forward = self._is_own_pass = False
        self._backward_task: int | None = None
        self._landings_before, self._names_its_inputs = 0, False
        self._depth = 0
        self._thread = threading.get_ident()
        self._hooks = ExitStack()

    @contextmanager
    def watched(self, outside_compiled_code: bool = False) -> Iterator[None]:
        """Keep the hooks on for the length of the block, if need be around a compiled model and not inside it."""
        module = self._model.module
        with self._hooks:
            if outside_compiled_code and self._model.compiled_wrappers:
                for wrapper in self._model.compiled_wrappers:
                    self._wrap(wrapper, "forward")
            elif outside_compiled_code and module._compiled_call_impl is not None:
                self._wrap(module, "_compiled_call_impl")
            else:
                # First of all hooks, so as to see the call as it was made, before FSDP2 gathers anything.
                before = module.register_forward_pre_hook(Hook(self._before), with_kwargs=True, prepend=True)
                self._hooks.enter_context(before)
                self._hooks.enter_context(module.register_forward_hook(Hook(self._after), always_call=True))
            yield

    def finish(self) -> CountedPasses:
        """Return the passes that count, or raise why they cannot be known."""
        if self._backward_task is not None:
            raise LostStep("A backward pass of the step failed.")
        with unobserved():
            self._count([waiting for waiting in self._waiting if waiting.is_trained_on])
            if not self._counted.passes:  # no backward pass ran, and the forward passes are all there is
                self._count([waiting for waiting in self._waiting if not waiting.is_evaluation] or list(self._waiting))
            self._drop(list(self._waiting))
        counted = self._counted
        if self._fault is not None:
            raise self._fault
        if self._has_dropped and (self._masks is not None or not counted.passes):
            raise LostStep("A pass of the step failed or was abandoned, and what was trained on cannot be known.")
        if counted.fault is not None:
            raise counted.fault
        if counted.has_unknown_gradients and counted.measurement is not None:
            counted.measurement = without_gradient_statistics(counted.measurement)
        return counted

    def _wrap(self, module: nn.Module, attribute: str) -> None:
        function: Callable[..., Any] = getattr(module, attribute)

        def watched_call(*args: Any, **kwargs: Any) -> Any:
            output = None
            self._before(module, args, kwargs)
            try:
                output = function(*args, **kwargs)
            finally:
                self._after(module, args, output)
            return output

        vars(module)[attribute] = watched_call
        self._hooks.callback(vars(module).__setitem__, attribute, function)

    def _before(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if getattr(module, "_is_replica", False) or (self._depth and self._thread != threading.get_ident()):
            self._fault = InputError(
                "The model runs on several threads at once, as under nn.DataParallel, whose passes cannot be told "
                "apart. Use torchrun and DDP, or record with probe=."
            )
        self._depth, self._thread = self._depth + 1, threading.get_ident()
        # A checkpoint around the whole model calls it again in backward. With the reentrant kind, that is the
        # only call with gradients.
        is_recomputation = in_backward() and self._has_seen_forward
        if self._depth > 1 or self._is_own_pass or self._fault or is_recomputation or not torch.is_grad_enabled():
            return
        self._has_seen_forward |= not in_backward()
        try:
            with unobserved():
                self._begin(Call.of(self._model.module, args, kwargs))
        except Exception as fault:
            self._fault = fault
        if self._fault is not None and self._measurer is not None:
            self._measurer.conversation.end(self._fault)  # no rank must wait for this one's tokens

    def _begin(self, call: Call) -> None:
        current = TrainingPass(call, is_evaluation=self._was_training and not self._model.module.training)
        if self._masks is not None:
            try:
                current.mask = self._masks.peek(call.batch)
            except InputError as fault:
                current.fault = fault  # it matters only if this pass turns out to count
            if current.mask is not None and not current.is_evaluation:
                self._masks.use_up(call.batch)
        if self._model.probe_needs_autocast and self._model.call_of_loop is None:
            self._model.call_of_loop = KeptCall(call)
        if self._measurer is not None:
            self._gradients.wired = self._measurer.set_up(call)
            self._measurer.begin(current)
        self._current = current

    def _after(self, _module: nn.Module, _args: tuple, output: Any) -> None:
        self._depth -= 1
        current = self._current
        if self._depth or current is None:
            return
        self._current = None
        self._waiting.append(current)
        outputs = outputs_of(output)
        if self._measurer is not None:
            self._measurer.end(current, outputs)
        if output is None:  # the forward pass raised
            self._drop([current])
        for place, tensor in enumerate(outputs):
            if tensor.grad_fn is not None:
                hook = partial(self._see_gradient, current, place)
                self._hooks.enter_context(gradient_carrier(tensor).register_hook(hook))

    def _see_gradient(self, reached: TrainingPass, place: int, grad: Tensor | None) -> None:
        if grad is None:
            return
        try:
            with unobserved():
                if self._backward_task != torch._C._current_graph_task_id():
                    self._begin_backward()
                self._reach(reached)
                if reached.replay is not None:
                    reached.replay.see_gradient(place, grad)
        except Exception as fault:
            self._fault = fault

    def _reach(self, reached: TrainingPass) -> None:
        if reached not in self._waiting:
            self._counted.has_unknown_gradients = True
            if reached not in self._counted.passes:
                self._counted.fault = LostStep("A pass was trained on again after its gradients were thrown away.")
        elif not reached.is_reached:
            reached.is_reached = True
            self._counted.has_unknown_gradients |= reached.is_only_differentiated
            reached.is_only_differentiated = False
            if reached.is_evaluation and reached.mask is not None and self._masks is not None:
                self._masks.use_up(len(reached.mask))

    def _begin_backward(self) -> None:
        if self._backward_task is not None:  # the one before never ended
            self._drop([waiting for waiting in self._waiting if waiting.is_reached])
        if self._gradients.begin_backward():
            self._has_dropped |= bool(self._counted.passes)
            self._counted = CountedPasses()
            if self._gradients.wired is not None:
                self._gradients.wired.copy_vectors()  # an optimizer may have stepped in between
        if self._measurer is not None and self._measurer.check is not None:
            self._measurer.check.clear()
        self._backward_task = torch._C._current_graph_task_id()
        self._landings_before = self._gradients.n_landings
        self._names_its_inputs = not torch.autograd._is_checkpoint_valid()  # as `autograd.grad` does
        after_this_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._backward_task = None
        reached = [waiting for waiting in self._waiting if waiting.is_reached]
        if self._names_its_inputs and self._gradients.n_landings == self._landings_before:
            for training_pass in reached:  # its gradient went to the caller, and not into `.grad`
                training_pass.is_reached, training_pass.is_only_differentiated = False, True
            return
        with unobserved():
            self._count(reached)
            check = None if self._measurer is None else self._measurer.check
            if check is not None and self._counted.fault is None and not check.agrees():
                self._counted.has_unknown_gradients = True
                self._model.notes["replay"] = MISMATCH

    def _count(self, passes: list[TrainingPass]) -> None:
        counted = self._counted
        for training_pass in passes:
            self._waiting.remove(training_pass)
            counted.passes.append(training_pass)
            counted.fault = counted.fault or training_pass.fault
            if self._measurer is None:
                continue
            self._is_own_pass = True
            try:
                earlier = [] if counted.measurement is None else [counted.measurement]
                counted.measurement = merge([*earlier, self._measurer.take(training_pass)], self._model.options.tokens)
            except Exception as fault:
                counted.fault = counted.fault or fault
            finally:
                self._is_own_pass = False

    def _drop(self, passes: list[TrainingPass]) -> None:
        for training_pass in passes:
            self._waiting.remove(training_pass)
            self._has_dropped |= not training_pass.is_evaluation
            if self._measurer is not None:
                self._measurer.discard(training_pass)
