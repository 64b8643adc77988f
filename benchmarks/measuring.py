"""Timing and memory, measured the same way by every benchmark."""

import os
import platform
import statistics
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def hardware(device: torch.device) -> str:
    name = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{os.cpu_count()} {platform.machine()} cores"
    )
    return f"{name}, torch {torch.__version__}"


def interleaved(cases: Mapping[str, Callable[[], Any]], rounds: int, device: torch.device) -> dict[str, list[float]]:
    """Each case's seconds per round, after one round to warm up. The order rotates, so that drift favours none."""
    names = list(cases)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds + 1):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            start = time.perf_counter()
            cases[name]()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times[name].append(time.perf_counter() - start)
    return {name: values[1:] for name, values in times.items()}


def ratio(times: list[float], baseline: list[float]) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    low, middle, high = statistics.quantiles([a / b for a, b in zip(times, baseline, strict=True)], n=4)
    return f"{middle:.2f}× ({low:.2f}–{high:.2f})"


class PeakBytes(TorchDispatchMode):
    """The most bytes held at once in tensors that were made under a function whose file path holds `owner`."""

    def __init__(self, owner: str) -> None:
        super().__init__()
        self.owner, self.held, self.peak = owner, 0, 0

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        frame: Any = sys._getframe()
        while frame and self.owner not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame:
            old = {it.untyped_storage().data_ptr() for it in tree_leaves((args, kwargs)) if torch.is_tensor(it)}
            for storage in (it.untyped_storage() for it in tree_leaves(result) if torch.is_tensor(it)):
                if storage.data_ptr() not in old:
                    self._count(storage.nbytes())
                    weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)
