"""A reading's one trip from the device to the host."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Layout = dict[str, tuple[torch.dtype, torch.Size]]


def to_host(values: Mapping[str, Any]) -> Callable[[], dict[str, np.ndarray]]:
    """Start one copy per device, without waiting. The returned function waits for them, and may run on any thread."""
    away = {name: it for name, it in values.items() if isinstance(it, Tensor) and it.device.type != "cpu"}
    here = {name: it for name, it in values.items() if name not in away}
    copies = []
    for device in {it.device for it in away.values()}:
        packed, layout = pack({name: it for name, it in away.items() if it.device == device})
        copies.append((packed.to("cpu", non_blocking=True), layout, _arrival(device)))

    def wait() -> dict[str, np.ndarray]:
        arrays = {name: np.asarray(it.detach().numpy() if isinstance(it, Tensor) else it) for name, it in here.items()}
        for packed, layout, arrived in copies:
            arrived()
            arrays |= unpack(packed, layout)
        return arrays

    return wait


def pack(tensors: Mapping[str, Tensor]) -> tuple[Tensor, Layout]:
    """All as one row of bytes: widest first, so that each starts at a multiple of its element size."""
    ordered = dict(sorted(tensors.items(), key=lambda pair: -pair[1].element_size()))
    packed = torch.cat([it.detach().contiguous().view(-1).view(torch.uint8) for it in ordered.values()])
    return packed, {name: (it.dtype, it.shape) for name, it in ordered.items()}


def unpack(packed: Tensor, layout: Layout) -> dict[str, np.ndarray]:
    parts = dict(zip(layout, packed.split([it.numel() * dtype.itemsize for dtype, it in layout.values()]), strict=True))
    return {name: parts[name].view(dtype).reshape(shape).numpy() for name, (dtype, shape) in layout.items()}


def _arrival(device: torch.device) -> Callable[[], None]:
    stream = torch.accelerator.current_stream(device)
    return stream.record_event().synchronize
