"""What the recorder knows about its model from one step to the next."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError, LensError, WiringError
from attnres_lens.hooks.core import compiling, parameters, sharding
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.inputs import Inputs, prepare
from attnres_lens.hooks.core.losses import Batch
from attnres_lens.hooks.core.saved_state import hook_state_kept
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.discovery.resolution import declared, resolve
from attnres_lens.hooks.measure import provenance
from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.probing import order_of_taps
from attnres_lens.hooks.measure.replay import KeptCall
from attnres_lens.hooks.recording.lost_step import LostStep
from attnres_lens.hooks.recording.parallel import held_parameters, refusals
from attnres_lens.hooks.recording.parallel.conversations import Conversation
from attnres_lens.hooks.recording.parallel.finding_engines import bare_model, find_engine
from attnres_lens.hooks.recording.parallel.layout import Layout
from attnres_lens.hooks.recording.parallel.stages import Holdings, Stage, plan_stages
from attnres_lens.hooks.recording.parallel.whole_model import is_spread, shown_whole, small_weights, with_whole_shapes
from attnres_lens.hooks.recording.ranks import Ranks

ASKED_FOR = "replay=True"


class WatchedModel:
    """A model or this rank's stages of it, how it is to be measured, and what has been found out about it.

    Every rank makes one, and a refusal on any is raised on all. The arguments are the recorder's.
    """

    def __init__(
        self,
        given: Sequence[nn.Module],
        options: MeasureOptions,
        probe: Inputs | None,
        wiring: Wiring | None,
        stack: str | None,
        replay: bool | None,
        ranks: Ranks,
        mesh: Any,
    ) -> None:
        self.modules = [bare_model(module) for module in given]
        self.module, self.options, self.probe = self.modules[0], options, probe
        self.layout = Layout.of(mesh, ranks.rank, ranks.count)
        self.wiring: Wiring | None = None
        self.declared_wiring: Wiring | None = None
        self.plan: list[Stage] = []
        """All stages of this rank's pipeline, if there is one."""
        self.last_calls: list[KeptCall] | None = None
        """Those of the latest recorded step, if this was set to a list, which asks for them."""
        self.replays_compiled = True
        """False once a replay has shown that compiled code hides some of our hooks."""
        self.probe_needs_autocast = False
        """True once the probe has failed outside the loop's autocast, as attention that takes only half does."""
        self.call_of_loop: KeptCall | None = None
        """One training pass, kept only for its autocast."""
        self.notes: dict[str, str] = {}
        """Warnings for the user, by topic."""
        self._given, self._stack, self._replay = given[0], stack, replay
        self._replay_reason = ASKED_FOR if replay else None
        self._n_seen: list[int] | None = None
        self._small_weights: dict[str, Tensor] | None = None
        self.is_pipeline = "pp" in self.layout.lines or len(given) > 1

        ranks.each(self.look_for_engine)
        if any(ranks.each(lambda: self.is_pipeline)):
            self.is_pipeline = True
            self.wiring = self.declared_wiring = whole = refusals.require_whole_wiring(wiring)
            stages = list(enumerate(self.modules))
            holdings = ranks.each(lambda: [Holdings.of(stage, whole, ranks.rank, place) for place, stage in stages])
            own_line = [stage for rank in self.layout.line("pp") for stage in holdings[rank]]
            ranks.each(lambda: self.plan.extend(plan_stages(own_line, whole)))
            return
        with with_whole_shapes(self.module, self.engine):
            refusals.require_same_model(ranks.each(lambda: parameters.architecture(self.module)), self.layout)
            self.declared_wiring = declared(self.module, wiring)

    def look_for_engine(self) -> None:
        """Find what trains the model, and refuse what cannot be recorded. A loop may wrap its model late."""
        self.engine = find_engine(self._given)
        refusals.require_known_layout(self.modules, self.layout, self.engine)
        if self.probe is not None and self.obstacle_to_own_passes:
            raise InputError(f"probe= cannot be used under {self.obstacle_to_own_passes}. Record the training batch.")
        if self.probe is None and self.replay_reason() and self.obstacle_to_own_passes:
            raise InputError(
                f"Because of {self.replay_reason()}, records would be taken by replay, which cannot be done under "
                f"{self.obstacle_to_own_passes}. Pass replay=False to run the recorded steps eagerly."
            )

    @property
    def obstacle_to_own_passes(self) -> str | None:
        """What keeps us from running the model ourselves, for a probe or a replay, if anything does."""
        return self.layout.description or self.engine.name or ("a pipeline" if self.is_pipeline else None)

    def describe(self) -> dict[str, Any]:
        """Return what a run's attributes say about the whole model and its data."""
        data = {"kind": "training batches"}
        if self.probe is not None:
            data = provenance.describe_data(prepare(self.module, self.probe, self.options.tokenizer).call, self.probe)
        with with_whole_shapes(self.module, self.engine):
            attrs = provenance.describe(self.module, self.options, data)
        if self.plan:
            digests = "".join(stage.holdings.architecture for stage in self.plan)
            attrs["model"]["architecture"] = hashlib.blake2b(digests.encode(), digest_size=8).hexdigest()
            attrs["model"]["n_parameters"] = sum(stage.holdings.n_parameters for stage in self.plan)
        return attrs

    def sample_weights(self) -> Tensor:
        """Return one value of each parameter that this rank has."""
        return torch.cat([held_parameters.sample_weights(module, self.engine) for module in self.modules])

    def loss_weight(self) -> float:
        """Return what this rank's loss adds to the number by which the training divides the sum of all gradients."""
        if self.layout.index("tp"):
            return 0.0  # it is the loss of the first tensor-parallel rank
        divisor = sharding.gradient_divisor(self.module)
        return 1.0 if divisor is None or self.layout.n_ranks == 1 else divisor / self.layout.n_losses

    @cached_property
    def probe_batch(self) -> Batch:
        """The probe, prepared at the first record, since a trainer may move the model after the recorder is made."""
        assert self.probe is not None
        return prepare(self.module, self.probe, self.options.tokenizer)

    @cached_property
    def compiled_wrappers(self) -> list[nn.Module]:
        """The modules that `torch.compile` has put around the model."""
        return compiling.compiled_wrappers(self.module)

    def find_wiring(self, call: Call, conversation: Conversation) -> Wiring:
        """Return the full wiring, which is found on the first call. This rank's failure to find it is a `LensError`."""
        if self.wiring is None:
            try:
                with self._ready_for_discovery(conversation), hook_state_kept(self.module):
                    self.wiring = resolve(self.module, call.with_a_real_token(), self.declared_wiring, self._stack)
            except (LensError, LostStep):
                raise
            except Exception as error:
                raise WiringError(
                    f"The model failed while its wiring was being found ({type(error).__name__}: {error}). "
                    "Give the wiring= that al.find_wiring returns for a small model with the same layers."
                ) from error
            self._small_weights = None
        return self.wiring

    def _ready_for_discovery(self, conversation: Conversation) -> AbstractContextManager[Any]:
        is_known = self.declared_wiring is not None and self.declared_wiring.complete
        if is_known or not is_spread(self.module, self.engine):
            return nullcontext()
        if self._small_weights is None:  # kept, since other ranks may not have to try again
            self._small_weights = small_weights(self.module, self.engine, conversation)
        return shown_whole(self.module, self.engine, self._small_weights)

    def replay_reason(self) -> str | None:
        """Return why records must be taken by replay, or None if the training step can be watched directly."""
        if self._replay is None and self._replay_reason is None:
            self._replay_reason = compiling.reason_to_stay_compiled(self.module)
        return self._replay_reason

    def note_flex_attention(self) -> None:
        """Take later records by replay, since an eager step has turned out to call FlexAttention."""
        if self._replay is None:
            self._replay_reason = compiling.FLEX_ATTENTION

    def with_order_of_taps(self, measurement: Measurement, call: Call) -> Measurement:
        """Fill in `n_seen` where every pass skipped a layer. A tap that even eval mode never reaches is an error."""
        self._n_seen = measurement.n_seen or self._n_seen
        if self._n_seen is None and self.obstacle_to_own_passes:
            raise WiringError("No pass of the step reached all readers and sources of the wiring.")
        if self._n_seen is None:
            with hook_state_kept(self.module):
                self._n_seen = order_of_taps(self.module, call, measurement.wiring, self.options)
        return replace(measurement, n_seen=self._n_seen)
