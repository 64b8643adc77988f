"""Logged scalars, which wait on the device until several can leave it in one transfer."""

import time
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.measure.transfer import to_host
from attnres_lens.store import scalar_key

FLUSH_SECONDS = 5.0

Arrival = Callable[[], Mapping[int, Mapping[str, float]]]


class Logbook:
    def __init__(self) -> None:
        self._waiting: dict[int, dict[str, Tensor | float]] = {}
        self._names: dict[str, str] = {}
        self._taken = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._taken > FLUSH_SECONDS

    def add(self, step: int, scalars: Mapping[str, Any], keep: bool) -> None:
        """A rank that keeps nothing still checks, so that a mistake stops all ranks alike."""
        values = {name: self._checked(name, value) for name, value in scalars.items()}
        if keep:
            self._waiting.setdefault(step, {}).update(values)

    def take(self, but_newest: bool = False) -> Arrival:
        """Start the transfer. The returned function waits for it."""
        scalars, self._waiting, self._taken = self._waiting, {}, time.monotonic()
        if but_newest and scalars:
            newest = max(scalars)
            self._waiting[newest] = scalars.pop(newest)
        arrival = to_host({f"{step} {name}": it for step, values in scalars.items() for name, it in values.items()})

        def wait() -> Mapping[int, Mapping[str, float]]:
            host = arrival()
            return {step: {name: float(host[f"{step} {name}"]) for name in values} for step, values in scalars.items()}

        return wait

    def _checked(self, name: str, value: Any) -> Tensor | float:
        if (other := self._names.setdefault(scalar_key(name), name)) != name:
            raise InputError(f"The scalars {other!r} and {name!r} would be stored under one name. Rename one.")
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.to_local() if hasattr(value, "to_local") else value
            return at_least_float32(value.detach()).reshape(()).clone()
        if isinstance(value, Real) or getattr(value, "shape", None) == ():
            return float(value)
        raise InputError(f"rec.log takes single numbers, but {name} is {value!r:.80}.")
