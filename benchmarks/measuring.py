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
    """Describe `device` and the version of torch, for the first line of a benchmark's output."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{os.cpu_count()} {platform.machine()} cores"
    return f"{name}, torch {torch.__version__}"


def interleaved(cases: Mapping[str, Callable[[], Any]], rounds: int, device: torch.device) -> dict[str, list[float]]:
    """Time each of `cases` on `device`, and return its seconds in each of `rounds` rounds.

    One more round comes first, to warm up. The order rotates, so that drift favours no case.
    """
    names = list(cases)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds + 1):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            cases[name]()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times[name].append(time.perf_counter() - start)
    return {name: values[1:] for name, values in times.items()}


def ratio(times: list[float], baseline: list[float]) -> str:
    """Format the median and the quartiles of `times` over `baseline`, taken round by round."""
    ratios = [seconds / baseline_seconds for seconds, baseline_seconds in zip(times, baseline, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4)
    return f"{middle:.2f}× ({low:.2f}–{high:.2f})"


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


class PeakBytes(TorchDispatchMode):
    """This finds the most bytes held at once in tensors made under a function whose file path holds `owner`."""

    def __init__(self, owner: str) -> None:
        super().__init__()
        self.owner, self.held, self.peak = owner, 0, 0

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        frame: Any = sys._getframe()
        while frame and self.owner not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame:
            old_addresses = {storage.data_ptr() for storage in _storages((args, kwargs))}
            for storage in _storages(result):
                if storage.data_ptr() not in old_addresses:
                    self._count(storage.nbytes())
                    weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)
