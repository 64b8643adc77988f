"""A reading's one trip from the device to the host."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_host(values: Mapping[str, Any]) -> Callable[[], dict[str, np.ndarray]]:
    """Start one copy per device, without waiting. The returned function waits for them, and may run on any thread."""
    here = {name: it for name, it in values.items() if not isinstance(it, Tensor) or it.device.type == "cpu"}
    copies = []
    for device in {it.device for name, it in values.items() if name not in here}:
        # Widest first, so that every tensor starts at a multiple of its element size.
        group = sorted(
            ((name, it.detach()) for name, it in values.items() if name not in here and it.device == device),
            key=lambda pair: -pair[1].element_size(),
        )
        packed = torch.cat([it.contiguous().view(-1).view(torch.uint8) for _, it in group])
        layout = [(name, it.dtype, it.shape, it.numel() * it.element_size()) for name, it in group]
        copies.append((packed.to("cpu", non_blocking=True), layout, _arrival(device)))

    def wait() -> dict[str, np.ndarray]:
        arrays = {name: np.asarray(it.detach().numpy() if isinstance(it, Tensor) else it) for name, it in here.items()}
        for packed, layout, arrived in copies:
            arrived()
            for part, (name, dtype, shape, _) in zip(packed.split([it[3] for it in layout]), layout, strict=True):
                arrays[name] = part.view(dtype).reshape(shape).numpy()
        return arrays

    return wait


def _arrival(device: torch.device) -> Callable[[], None]:
    event = torch.Event(device)
    event.record(torch.accelerator.current_stream(device))
    return event.synchronize
