"""The hooks at a wiring's readers and sources, for those who watch them and those who change them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnres_lens.errors import WiringError
from attnres_lens.hooks.core.calls import arguments, pick, swap
from attnres_lens.hooks.core.operations import Operations
from attnres_lens.hooks.core.wiring import Side, Source, Tap, Wiring

#: Gets a row's number, the row and its tensor. A plain `Tap` is a reader's reported weights. What it returns, if
#: anything, takes the tensor's place.
SeeTensor = Callable[[int, Tap, Tensor], Tensor | None]


class HookPlace(NamedTuple):
    """Where one hook sits."""

    module: str
    side: Side
    goes_first: bool = False


class Hook:
    """A hook that stays out of copies and compiled code. A copied or pickled model gets one that does nothing."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self.function is None:
            return None
        return self.function(*args)

    def __reduce__(self) -> tuple:
        return Hook, ()


class Taps:
    """Shows a function the tensor at each row of a wiring. `begin` and `end` frame each forward pass.

    Args:
        model: The model, without wrappers.
        wiring: Its full table of readers and sources.
        see: Gets each tensor of a pass.
        again: Gets the tensors of calls outside a pass, which activation checkpointing makes when it recomputes.
        guard: Is entered around `see` and `again`.
        sources_first: Sources are seen before any hook that the model has already.
    """

    def __init__(
        self,
        model: nn.Module,
        wiring: Wiring,
        see: SeeTensor,
        *,
        again: SeeTensor | None = None,
        guard: Callable[[], AbstractContextManager[Any]] = nullcontext,
        sources_first: bool = False,
    ) -> None:
        self._model, self._see, self._again, self._guard = model, see, again, guard
        self._rows: dict[HookPlace, list[tuple[int, Tap]]] = defaultdict(list)
        for index, source in enumerate(wiring.sources):
            self._rows[HookPlace(source.module, source.side, sources_first)].append((index, source))
        for index, reader in enumerate(wiring.readers):
            self._rows[HookPlace(reader.module, reader.side)].append((index, reader))
            if isinstance(reader.weights, str):
                weights = Tap(reader.name, reader.weights, side="output", call=reader.call, pos_first=reader.pos_first)
                self._rows[HookPlace(reader.weights, "output")].append((index, weights))
        # The model's own input needs no hook: `begin` stands for it.
        self._at_start = [place for place in self._rows if (place.module, place.side) == ("", "input")]
        self._operations = ExitStack()
        self._calls: Counter[HookPlace] | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Keep the hooks on the model for the length of the block."""
        with ExitStack() as hooks:
            hooks.enter_context(self._operations)
            for place in self._rows:
                if place in self._at_start:
                    continue
                module = self._model.get_submodule(place.module)
                register = module.register_forward_pre_hook if place.side == "input" else module.register_forward_hook
                hook = Hook(partial(self._observe, place))
                hooks.enter_context(register(hook, with_kwargs=True, prepend=place.goes_first))
            yield

    def begin(self) -> None:
        """Note that a forward pass begins."""
        self._calls = Counter()
        for place in self._at_start:
            self._observe(place, self._model, (), {})

    def end(self) -> None:
        """Note that the forward pass has ended."""
        self._operations.close()
        self._calls = None

    def _observe(self, place: HookPlace, _module: nn.Module, args: tuple, kwargs: dict, output: Any = None) -> Any:
        self._operations.close()
        value = original = (args, kwargs) if place.side == "input" else output
        in_pass = self._calls is not None
        see = self._see if in_pass else self._again
        if see is None:
            return None
        rows = self._due_rows(place)
        with self._guard():
            for index, tap in rows:
                if _operation_of(tap):
                    continue
                tensor = pick(arguments(*value) if place.side == "input" else value, tap.key)
                if tensor is None and in_pass:
                    raise WiringError(f"{tap.name}: the {tap.side} of {tap.module} holds no tensor at key {tap.key}.")
                changed = None if tensor is None else see(index, tap, tensor)
                if tensor is not None and changed is not None:
                    value = swap(value, tensor, changed)
        for index, tap in rows:
            if in_pass and _operation_of(tap):
                self._operations.enter_context(Operations(partial(self._observe_operation, index, tap)))
        return None if value is original else value

    def _due_rows(self, place: HookPlace) -> list[tuple[int, Tap]]:
        """Count this call of the module, and return the rows that mean it. Outside a pass, any row may."""
        if self._calls is None:
            return self._rows[place]
        number = self._calls[place]
        self._calls[place] += 1
        return [(index, tap) for index, tap in self._rows[place] if tap.call == number]

    def _observe_operation(self, index: int, tap: Tap, number: int, result: Tensor) -> None:
        if number == _operation_of(tap):
            with self._guard():
                self._see(index, tap, result)


def _operation_of(tap: Tap) -> int:
    return tap.operation if isinstance(tap, Source) else 0
