"""Seeing a tensor that no module takes or returns, such as `wte(ids) * 8` in a model's own loop."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Operations(TorchFunctionMode):
    """Shows `seen` each floating-point result of a torch call, with its number from 1. It changes none of them."""

    def __init__(self, seen: Callable[[int, Tensor], None]) -> None:
        super().__init__()
        self._seen = seen
        self.count: int | None = 0
        """None while our own code runs."""

    def __torch_function__(self, function: Any, _types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        may_be_stream = isinstance(result, Tensor) and result.is_floating_point() and result.ndim in (2, 3)
        if self.count is not None and may_be_stream:
            self.count += 1
            self._seen(self.count, result)
        return result
