"""A two-way connection between two ranks, on which sending never waits."""

import io
import pickle
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

#: A timeout would break gloo's connections for good, so a link has none to speak of. Its users count the time.
FOREVER = timedelta(days=3650)
CLOSING_SECONDS = 30.0


def encode(message: Any) -> Tensor:
    """Return a message with tensors of the CPU in it as one row of bytes."""
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(message)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def decode(data: Tensor) -> Any:
    """Undo `encode`."""
    return pickle.loads(data.numpy().data)


class _Pickler(pickle.Pickler):
    """A tensor's own pickling is slow, and takes along all of the storage that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        flat.view(value.shape).copy_(value.detach())
        return _restored, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _restored(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(data).view(dtype).view(shape)


class Link:
    """One thread sends and another listens, so that a message arrives whatever the peer's other threads are doing.

    Either side ends the link with an empty message, which the other answers with its own.

    Args:
        group: A gloo process group that nothing else sends on.
        peer: The other side's rank.
        on_message: Gets each message that arrives, and None once no more can.
    """

    def __init__(self, group: Any, peer: int, on_message: Callable[[Any], None]) -> None:
        self._group, self._peer, self._on_message = group, peer, on_message
        self._outgoing: queue.SimpleQueue[Tensor | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=work, name=f"attnres-lens link to {peer}", daemon=True)
            for work in (self._send_all, self._listen)
        ]

    def start(self) -> None:
        """Begin to send and to listen."""
        for thread in self._threads:
            thread.start()

    def send(self, message: Any) -> None:
        """Queue a message. It is dropped if the peer has gone."""
        if self._threads[0].is_alive():
            self._outgoing.put(encode(message))

    def close(self) -> None:
        """Send what is queued, and end the link."""
        self._outgoing.put(None)
        for thread in self._threads:
            thread.join(CLOSING_SECONDS)

    def _send_all(self) -> None:
        with suppress(RuntimeError):  # the peer has died, which the listener reports
            while self._send_next():
                pass

    def _send_next(self) -> bool:
        data = self._outgoing.get()
        size = torch.tensor([0 if data is None else len(data)], device="cpu")
        self._group.send([size], self._peer, 0).wait(FOREVER)
        if data is not None:
            self._group.send([data], self._peer, 0).wait(FOREVER)
        return data is not None

    def _listen(self) -> None:
        try:
            with suppress(RuntimeError):  # the peer has died
                while self._receive_next():
                    pass
        finally:
            self._outgoing.put(None)
            self._on_message(None)

    def _receive_next(self) -> bool:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._group.recv([size], self._peer, 0).wait(FOREVER)
        if size:
            data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            self._group.recv([data], self._peer, 0).wait(FOREVER)
            self._on_message(decode(data))
        return bool(size)
