"""What the recorder knows about its model from one step to the next."""

from dataclasses import replace
from functools import cached_property

from torch import nn

from attnres_lens.errors import LensError, WiringError
from attnres_lens.hooks.core import compiling
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.inputs import Inputs, prepare
from attnres_lens.hooks.core.losses import Batch
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.discovery.resolution import declared, resolve
from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.probing import order_of_taps
from attnres_lens.hooks.measure.replay import KeptCall

ASKED_FOR = "replay=True"


class WatchedModel:
    """A model, how it is to be measured, and what has been found out about it. The arguments are the recorder's."""

    def __init__(
        self,
        module: nn.Module,
        options: MeasureOptions,
        probe: Inputs | None,
        wiring: Wiring | None,
        stack: str | None,
        replay: bool | None,
    ) -> None:
        self.module, self.options, self.probe = module, options, probe
        self.declared_wiring = declared(module, wiring)
        self.wiring: Wiring | None = None
        self.last_calls: list[KeptCall] | None = None
        """Those of the latest recorded step, if this was set to a list, which asks for them."""
        self.replays_compiled = True
        """False once a replay has shown that compiled code hides some of our hooks."""
        self._stack, self._replay = stack, replay
        self._replay_reason = ASKED_FOR if replay else None
        self._n_seen: list[int] | None = None

    @cached_property
    def probe_batch(self) -> Batch:
        """The probe, prepared at the first record, since a trainer may move the model after the recorder is made."""
        assert self.probe is not None
        return prepare(self.module, self.probe, self.options.tokenizer)

    @cached_property
    def compiled_wrappers(self) -> list[nn.Module]:
        """The modules that `torch.compile` has put around the model."""
        return compiling.compiled_wrappers(self.module)

    def find_wiring(self, call: Call) -> Wiring:
        """Return the full wiring, which is found on the first call. Any failure to find it is a `LensError`."""
        if self.wiring is None:
            try:
                self.wiring = resolve(self.module, call.with_a_real_token(), self.declared_wiring, self._stack)
            except LensError:
                raise
            except Exception as error:
                raise WiringError(
                    f"The model failed while its wiring was being found ({type(error).__name__}: {error}). "
                    "Give the wiring= that al.find_wiring returns for a small model with the same layers."
                ) from error
        return self.wiring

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
        if self._n_seen is None:
            self._n_seen = order_of_taps(self.module, call, measurement.wiring, self.options)
        return replace(measurement, n_seen=self._n_seen)
