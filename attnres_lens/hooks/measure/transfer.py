"""The one trip from the device to the host, which nobody waits for until its values are needed."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from attnres_lens.hooks.core.tensors import all_tensors, map_tensors

Held = TypeVar("Held")
PackedLayout = dict[str, tuple[torch.dtype, torch.Size]]


def value_to_host(value: Held) -> Callable[[], Held]:
    """Start to copy all tensors inside a value. The returned function waits, and gives it with tensors on the CPU."""
    arrival = to_host({str(number): _known_to_numpy(tensor) for number, tensor in enumerate(all_tensors(value))})
    # Only the dtypes are kept, so that the device's memory is free again.
    skeleton = map_tensors(lambda tensor: torch.empty(0, dtype=tensor.dtype, device="cpu"), value)

    def wait() -> Held:
        arrays = arrival()
        in_order = (torch.from_numpy(arrays[str(number)]) for number in range(len(arrays)))
        return map_tensors(lambda empty: next(in_order).view(empty.dtype), skeleton)

    return wait


def _known_to_numpy(tensor: Tensor) -> Tensor:
    return tensor.detach().view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor


def to_host(values: Mapping[str, Any]) -> Callable[[], dict[str, np.ndarray]]:
    """Start one copy per device, without waiting. The returned function waits for them, and may run on any thread."""
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    here = {}
    for name, value in values.items():
        if isinstance(value, Tensor) and value.device.type != "cpu":
            by_device.setdefault(value.device, {})[name] = value
        else:
            here[name] = value
    copies = []
    for device, tensors in by_device.items():
        packed, layout = pack(tensors)
        copies.append((packed.to("cpu", non_blocking=True), layout, _arrival(device)))

    def wait() -> dict[str, np.ndarray]:
        arrays = {
            name: value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
            for name, value in here.items()
        }
        for packed, layout, arrived in copies:
            arrived()
            arrays |= unpack(packed, layout)
        return arrays

    return wait


def pack(tensors: Mapping[str, Tensor]) -> tuple[Tensor, PackedLayout]:
    """Return all as one row of bytes, widest first, so that each starts at a multiple of its element size."""
    ordered = dict(sorted(tensors.items(), key=lambda pair: -pair[1].element_size()))
    rows = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in ordered.values()]
    return torch.cat(rows), {name: (tensor.dtype, tensor.shape) for name, tensor in ordered.items()}


def unpack(packed: Tensor, layout: PackedLayout) -> dict[str, np.ndarray]:
    """Undo `pack`, on the host."""
    parts = packed.split([shape.numel() * dtype.itemsize for dtype, shape in layout.values()])
    return {
        name: part.view(dtype).reshape(shape).numpy()
        for part, (name, (dtype, shape)) in zip(parts, layout.items(), strict=True)
    }


def _arrival(device: torch.device) -> Callable[[], None]:
    stream = torch.accelerator.current_stream(device)
    return stream.record_event().synchronize
