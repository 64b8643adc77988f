"""Talking to the other processes of a distributed training."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

TIMEOUT = timedelta(minutes=10)


class Ranks:
    """Talks on a gloo group of its own, so that a background thread never mixes with the training's collectives.

    Args:
        together: Whether every rank makes a recorder. If not, this process is treated as the only one.
    """

    def __init__(self, together: bool) -> None:
        together = together and dist.is_available() and dist.is_initialized()
        self.count = dist.get_world_size() if together else 1
        self.writes = not together or dist.get_rank() == 0
        self._group = dist.new_group(backend="gloo", timeout=TIMEOUT) if self.count > 1 else None

    def share(self, value: Any) -> Any:
        """Return the writer's value, on every rank."""
        box = [value]
        if self._group is not None:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value on the writer, and nothing on the others."""
        values = [value] * self.count if self.writes else []
        if self._group is not None:
            dist.gather_object(value, values if self.writes else None, dst=0, group=self._group)
        return values
