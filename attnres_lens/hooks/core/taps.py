"""The hooks at a wiring's readers and sources, for those who watch them and those who change them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from attnres_lens.errors import WiringError
from attnres_lens.hooks.core.calls import arguments, pick, swap
from attnres_lens.hooks.core.operations import Operations
from attnres_lens.hooks.core.wiring import Side, Source, Tap, Wiring

#: Gets a row's number, the row and its tensor. A plain `Tap` is a reader's reported weights. What it returns, if
#: anything, takes the tensor's place.
See = Callable[[int, Tap, Tensor], Tensor | None]
Place = tuple[str, Side, bool]  # a module, its side, and whether the hook goes before all others


class Hook:
    """A hook that stays behind when its model is copied or pickled: the copy gets one that does nothing."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return None if self.function is None else self.function(*args)

    def __reduce__(self) -> tuple:
        return Hook, ()


class Taps:
    """`begin` and `end` frame each forward pass.

    Args:
        again: Sees the tensors of calls outside a pass, which activation checkpointing makes when it recomputes.
        guard: Is entered around `see` and `again`.
        sources_first: Sources are seen before any hook that the model has already.
    """

    def __init__(
        self,
        model: nn.Module,
        wiring: Wiring,
        see: See,
        *,
        again: See | None = None,
        guard: Callable[[], AbstractContextManager[Any]] = nullcontext,
        sources_first: bool = False,
    ) -> None:
        self._model, self._see, self._again, self._guard = model, see, again, guard
        self._rows: dict[Place, list[tuple[int, Tap]]] = defaultdict(list)
        for index, source in enumerate(wiring.sources):
            self._rows[source.module, source.side, sources_first].append((index, source))
        for index, reader in enumerate(wiring.readers):
            self._rows[reader.module, reader.side, False].append((index, reader))
            if isinstance(reader.weights, str):
                tap = Tap(reader.name, reader.weights, side="output", call=reader.call, pos_first=reader.pos_first)
                self._rows[reader.weights, "output", False].append((index, tap))
        self._at_start = [it for it in self._rows if it[:2] == ("", "input")]
        self._operations = ExitStack()
        self._calls: Counter[Place] | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(self._operations)
            for place in [it for it in self._rows if it not in self._at_start]:
                module, hook = self._model.get_submodule(place[0]), Hook(partial(self._observe, place))
                register = module.register_forward_pre_hook if place[1] == "input" else module.register_forward_hook
                hooks.enter_context(register(hook, with_kwargs=True, prepend=place[2]))
            yield

    def begin(self) -> None:
        self._calls = Counter()
        for place in self._at_start:
            self._observe(place, self._model, (), {})

    def end(self) -> None:
        self._operations.close()
        self._calls = None

    def _observe(self, place: Place, _module: nn.Module, *seen: Any) -> Any:
        self._operations.close()
        value = original = seen if place[1] == "input" else seen[2]
        rows, see = self._rows[place], self._again
        if self._calls is not None:
            rows, see = [it for it in rows if it[1].call == self._calls[place]], self._see
            self._calls[place] += 1
        unseen = [it for it in rows if isinstance(it[1], Source) and it[1].operation]
        with self._guard():
            for index, tap in (it for it in rows if it not in unseen):
                tensor = pick(arguments(*value) if place[1] == "input" else value, tap.key)
                if tensor is None and self._calls is not None:
                    raise WiringError(f"{tap.name}: the {tap.side} of {tap.module} holds no tensor at key {tap.key}.")
                if tensor is not None and see is not None and (changed := see(index, tap, tensor)) is not None:
                    value = swap(value, tensor, changed)
        for index, tap in unseen if self._calls is not None else ():
            self._operations.enter_context(Operations(partial(self._observe_operation, index, tap)))
        return None if value is original else value

    def _observe_operation(self, index: int, tap: Any, number: int, result: Tensor) -> None:
        if number == tap.operation:
            with self._guard():
                self._see(index, tap, result)
