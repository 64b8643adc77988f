"""Logged scalars, which wait on the device until several can leave it in one transfer."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from attnres_lens.errors import InputError
from attnres_lens.hooks.measure.transfer import to_host
from attnres_lens.store import scalar_key

FLUSH_SECONDS = 5.0

#: Waits until the scalars are on the host, and returns them by step and name.
Arrival = Callable[[], Mapping[int, Mapping[str, float]]]


@dataclass(frozen=True, slots=True)
class LoggedValues:
    """Scalars of one call, kept together so that taking them costs the same however many they are."""

    step: int
    names: list[str]
    values: Tensor | list[float]


class Logbook:
    """Holds what `Recorder.log` was given until it is written. It runs on the training thread, so it does little."""

    def __init__(self) -> None:
        self._waiting: list[LoggedValues] = []
        self._known_names: set[str] = set()
        self._name_by_key: dict[str, str] = {}
        self._last_taken = time.monotonic()

    @property
    def is_due(self) -> bool:
        """Whether it is time to write the waiting scalars."""
        return time.monotonic() - self._last_taken > FLUSH_SECONDS

    def add(self, step: int, scalars: Mapping[str, Any], keep: bool) -> None:
        """Check the scalars of a step, and with `keep` hold a copy of them.

        A rank that keeps nothing still checks, so that a mistake stops all ranks alike.
        """
        numbers: dict[str, float] = {}
        tensors_by_kind: dict[tuple, dict[str, Tensor]] = defaultdict(dict)
        for name, value in scalars.items():
            if name not in self._known_names:
                self._admit_name(name)
            if isinstance(value, Tensor) and value.numel() == 1:
                tensor = value.to_local() if hasattr(value, "to_local") else value
                tensors_by_kind[tensor.device, tensor.dtype, tensor.ndim][name] = tensor
            elif isinstance(value, Real) or getattr(value, "shape", None) == ():
                numbers[name] = float(value)
            else:
                raise InputError(f"rec.log takes single numbers, but {name} is {value!r:.80}.")
        if not keep:
            return
        if numbers:
            self._waiting.append(LoggedValues(step, list(numbers), list(numbers.values())))
        for tensors in tensors_by_kind.values():
            self._waiting.append(LoggedValues(step, list(tensors), _copied_together(list(tensors.values()))))

    def take(self, but_newest: bool = False) -> Arrival:
        """Start moving the waiting scalars to the host. The returned function waits for them, on any thread.

        Args:
            but_newest: Leave the scalars of the latest step waiting.
        """
        taken, self._waiting = self._waiting, []
        self._last_taken = time.monotonic()
        if but_newest and taken:
            newest = max(logged.step for logged in taken)
            self._waiting = [logged for logged in taken if logged.step == newest]
            taken = [logged for logged in taken if logged.step != newest]
        arrival = to_host({str(position): logged.values for position, logged in enumerate(taken)})

        def wait() -> Mapping[int, Mapping[str, float]]:
            on_host = arrival()
            scalars: dict[int, dict[str, float]] = {}
            for position, logged in enumerate(taken):
                values = on_host[str(position)].astype(float).tolist()
                scalars.setdefault(logged.step, {}).update(zip(logged.names, values, strict=True))
            return scalars

        return wait

    def _admit_name(self, name: str) -> None:
        other = self._name_by_key.setdefault(scalar_key(name), name)
        if other != name:
            raise InputError(f"The scalars {other!r} and {name!r} would be stored under one name. Rename one.")
        self._known_names.add(name)


def _copied_together(tensors: list[Tensor]) -> Tensor:
    """Copy one-value tensors of one kind into a vector, since the loop may change them in place later."""
    with torch.no_grad():
        vector = torch.stack(tensors).flatten()
    is_narrow_float = vector.is_floating_point() and vector.element_size() < 4
    return vector.float() if is_narrow_float else vector  # numpy has no bfloat16
