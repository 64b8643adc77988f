"""The hooks that give each reader its depth attention in place of the model's own stream."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from attnres_lens.errors import InputError, WiringError
from attnres_lens.hooks.core.calls import arguments, pick, swap
from attnres_lens.hooks.core.model_state import in_backward
from attnres_lens.hooks.core.wiring import Reader, Source
from attnres_lens.models.schemes.attnres import DepthAttention
from attnres_lens.models.schemes.interface import State


@dataclass
class Flow:
    """One forward pass, from its first reader to its last."""

    embedding: Tensor
    state: State = field(default_factory=list)
    waiting: list[Tensor] = field(default_factory=list)
    """Sources that no reader has seen yet: in a parallel layer, the MLP does not see the attention's."""
    written: int = 0
    mixes: list[Tensor] = field(default_factory=list)
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    without_graph: bool = False


class Rewiring:
    """The model still adds up its own stream, but nothing reads that sum any more.

    An activation checkpoint knows nothing of the state that passes from hook to hook. So depth attention keeps its
    own graph outside the checkpoint, and a recomputed layer is handed the inputs that it had the first time.
    """

    def __init__(
        self, depth: DepthAttention, readers: Sequence[Reader], sources: Sequence[Source], reach: Sequence[int]
    ) -> None:
        """`sources` are without the embedding, which is the first reader's input. Reader r sees `reach[r]` of them."""
        self.depth, self.readers, self.sources, self.reach = depth, readers, sources, reach
        self.gains: Sequence[int] | None = None
        """If set, each reader's input is multiplied by its own."""
        self._flows: dict[int, Flow] = {}  # by thread
        self._replay: Sequence[Tensor] | None = None

    def hooks(self, model: nn.Module) -> Iterator[RemovableHandle]:
        """They go before all others, which so see what the model really reads."""
        yield model.register_forward_pre_hook(self._forget)
        for index, reader in enumerate(self.readers):
            module = model.get_submodule(reader.module)
            yield module.register_forward_pre_hook(partial(self._read, index), with_kwargs=True, prepend=True)
        for path, side in dict.fromkeys((it.module, it.side) for it in self.sources):
            module = model.get_submodule(path)
            register = module.register_forward_pre_hook if side == "input" else module.register_forward_hook
            yield register(partial(self._write, path, side), with_kwargs=True)

    @torch.compiler.disable
    def _forget(self, *_: Any) -> None:
        self._replay = None

    @torch.compiler.disable
    def _write(self, path: str, side: str, _module: nn.Module, *seen: Any) -> None:
        flow = self._flows.get(threading.get_ident())
        if flow is None:
            return
        call = flow.calls[path, side]
        flow.calls[path, side] += 1
        for source in self.sources:
            if (source.module, source.side, source.call) == (path, side, call):
                output = pick(arguments(*seen) if side == "input" else seen[2], source.key)
                assert output is not None
                # A copy, since some models add to a sublayer's output in place.
                flow.waiting.append(output.to(flow.embedding.device, copy=True).reshape(flow.embedding.shape))

    @torch.compiler.disable
    def _read(self, index: int, _module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
        reader, thread = self.readers[index], threading.get_ident()
        stream = pick(arguments(args, kwargs), reader.key)
        assert stream is not None
        if in_backward() and self._replay is not None:
            return swap((args, kwargs), stream, self._replay[index - 1]) if index else None
        if index == 0:
            self._flows[thread], self._replay = Flow(stream.clone()), None
        if thread not in self._flows:
            if in_backward():
                raise InputError("Under activation checkpointing, a retrofitted model's loss must use its last state.")
            return None  # a norm that is called on its own, as by a logit lens
        try:
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda it: it):
                return swap((args, kwargs), stream, self._mix(self._flows[thread], index, stream))
        except BaseException:
            self._flows.pop(thread, None)
            raise

    def _mix(self, flow: Flow, index: int, stream: Tensor) -> Tensor:
        if index != len(flow.mixes) or flow.written + len(flow.waiting) < self.reach[index]:
            raise WiringError(f"A sublayer before {self.readers[index].name} was skipped, which AttnRes cannot follow.")
        flow.state = flow.state or self.depth.start(flow.embedding)
        while flow.written < self.reach[index]:
            flow.state = self.depth.write(flow.state, flow.waiting.pop(0), flow.written)
            flow.written += 1
        h, flow.state = self.depth.read(flow.state, index)
        h = stream if index == 0 else h  # the same values, but the embedding's own gradient for a hook to see
        h = (h if self.gains is None else h * self.gains[index]).to(stream).reshape(stream.shape)
        flow.mixes.append(h)
        flow.without_graph |= not torch.is_grad_enabled()
        if index + 1 < len(self.readers):
            return h
        del self._flows[threading.get_ident()]
        if flow.without_graph and torch.is_grad_enabled():
            raise InputError(
                "A retrofitted model cannot train under reentrant activation checkpointing, which would silently lose "
                "the gradients between layers. Use use_reentrant=False."
            )
        return _Replay.apply(h, self, flow.mixes[1:]) if h.requires_grad else h


class _Replay(torch.autograd.Function):
    """Tells the rewiring which forward pass a backward pass is entering. Autograd frees the tensors with the graph."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, rewiring: Rewiring, mixes: list[Tensor]) -> Tensor:
        ctx.rewiring = rewiring
        ctx.save_for_backward(*mixes)
        return h.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.rewiring._replay = ctx.saved_tensors
        torch.autograd.Variable._execution_engine.queue_callback(ctx.rewiring._forget)
        return grad, None, None
