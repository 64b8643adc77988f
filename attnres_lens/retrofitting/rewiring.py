"""The hooks that give each reader its depth attention in place of the model's own stream."""

import threading
from collections import Counter, defaultdict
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
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.one_token import for_decoding


@dataclass
class RewiredPass:
    """What the hooks know of one forward pass, from its first reader to its last."""

    embedding: Tensor
    scheme: Scheme
    """The depth attention, or its form for decoding."""
    state: State = field(default_factory=list)
    """The depth attention's own state."""
    waiting: list[Tensor] = field(default_factory=list)
    """Sources that no reader has seen yet. In a parallel layer, the MLP does not see the attention's output."""
    n_written: int = 0
    """The number of sources that are in `state`."""
    mixes: list[Tensor] = field(default_factory=list)
    """What each reader so far was given."""
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How often each module's hook on each side has been called."""
    ran_without_graph: bool = False
    """Some reader ran with gradients off."""


class Rewiring:
    """Replaces each reader's input. The model still adds up its own stream, but nothing reads that sum any more.

    An activation checkpoint knows nothing of the state that passes from hook to hook. So depth attention keeps its
    own graph outside the checkpoint, and a recomputed layer is handed the inputs that it had the first time.

    Args:
        depth: Mixes the sources for each reader.
        readers: One for each query.
        sources: All but the embedding, which is the first reader's input.
        reach: For each reader, how many of those sources it sees.
    """

    def __init__(
        self, depth: DepthAttention, readers: Sequence[Reader], sources: Sequence[Source], reach: Sequence[int]
    ) -> None:
        self.depth, self.readers, self.sources, self.reach = depth, readers, sources, reach
        self.gains: Sequence[int] | None = None
        """If set, each reader's input is multiplied by its entry here."""
        self._flows: dict[int, RewiredPass] = {}
        """The forward pass that each thread is in."""
        self._replay: Sequence[Tensor] | None = None
        """During a backward pass, what each reader after the first was given in the forward pass."""

    def hooks(self, model: nn.Module) -> Iterator[RemovableHandle]:
        """Register the hooks. A reader's goes before all others, so that those see what the model really reads."""
        yield model.register_forward_pre_hook(self._forget)
        for index, reader in enumerate(self.readers):
            module = model.get_submodule(reader.module)
            yield module.register_forward_pre_hook(partial(self._read, index), with_kwargs=True, prepend=True)
        sources_at = defaultdict(list)
        for source in self.sources:
            sources_at[source.module, source.side].append(source)
        for (path, side), sources in sources_at.items():
            module = model.get_submodule(path)
            register = module.register_forward_pre_hook if side == "input" else module.register_forward_hook
            yield register(partial(self._write, sources), with_kwargs=True)

    @torch.compiler.disable
    def _forget(self, *_: Any) -> None:
        self._replay = None

    @torch.compiler.disable
    def _write(self, sources: list[Source], _module: nn.Module, args: tuple, kwargs: dict, output: Any = None) -> None:
        """Keep the `sources`, which are all seen at one side of one module, until a reader needs them."""
        current = self._flows.get(threading.get_ident())
        if current is None:
            return
        path, side = sources[0].module, sources[0].side
        call = current.calls[path, side]
        current.calls[path, side] += 1
        for source in sources:
            if source.call == call:
                tensor = pick(arguments(args, kwargs) if side == "input" else output, source.key)
                assert tensor is not None
                # It is copied, since some models add to a sublayer's output in place.
                copy = tensor.to(current.embedding.device, copy=True)
                current.waiting.append(copy.reshape(current.embedding.shape))

    @torch.compiler.disable
    def _read(self, index: int, _module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
        """Return the module's arguments with the reader's mix in the place of the stream."""
        thread = threading.get_ident()
        stream = pick(arguments(args, kwargs), self.readers[index].key)
        assert stream is not None
        if in_backward() and self._replay is not None:
            return _with_input(args, kwargs, stream, self._replay[index - 1]) if index else None
        if index == 0:
            self._flows[thread] = RewiredPass(stream.clone(), self._scheme_for(stream))
            self._replay = None
        if thread not in self._flows:
            if in_backward():
                raise InputError("Under activation checkpointing, a retrofitted model's loss must use its last state.")
            return None  # a norm that is called on its own, as by a logit lens
        try:
            # These hooks keep what depth attention saves out of any activation checkpoint around it.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                mix = self._mix(self._flows[thread], index, stream)
                if index + 1 == len(self.readers):
                    mix = self._finish(self._flows.pop(thread), mix)
        except BaseException:
            self._flows.pop(thread, None)
            raise
        return _with_input(args, kwargs, stream, mix)

    def _scheme_for(self, embedding: Tensor) -> Scheme:
        """Return the scheme for one pass. A form for decoding is made anew each time, since the queries may change."""
        is_decoding = embedding.shape[1:-1] == (1,) and not torch.is_grad_enabled()
        return for_decoding(self.depth.for_inference(), len(self.sources)) if is_decoding else self.depth

    def _mix(self, current: RewiredPass, index: int, stream: Tensor) -> Tensor:
        """Return a reader's input, in the shape and dtype of the stream that it replaces."""
        n_sources = current.n_written + len(current.waiting)
        if index != len(current.mixes) or n_sources < self.reach[index]:
            raise WiringError(f"A sublayer before {self.readers[index].name} was skipped, which AttnRes cannot follow.")
        if current.ran_without_graph and torch.is_grad_enabled():
            raise InputError(
                "A retrofitted model cannot train under reentrant activation checkpointing, which would silently lose "
                "the gradients between layers. Use use_reentrant=False."
            )
        current.state = current.state or current.scheme.start(current.embedding)
        while current.n_written < self.reach[index]:
            current.state = current.scheme.write(current.state, current.waiting.pop(0), current.n_written)
            current.n_written += 1
        mix, current.state = current.scheme.read(current.state, index)
        if index == 0:
            mix = stream  # the values are the same, but a hook here then sees the embedding's whole gradient
        if self.gains is not None:
            mix = mix * self.gains[index]
        mix = mix.to(stream).reshape(stream.shape)
        current.mixes.append(mix)
        current.ran_without_graph |= not torch.is_grad_enabled()
        return mix

    def _finish(self, finished: RewiredPass, last_mix: Tensor) -> Tensor:
        """Return the last reader's input, through which a backward pass will hand the mixes back."""
        return _RestoreMixes.apply(last_mix, self, finished.mixes[1:]) if last_mix.requires_grad else last_mix


def _with_input(args: tuple, kwargs: dict[str, Any], stream: Tensor, mix: Tensor) -> tuple[tuple, dict]:
    """Return a call's arguments with `mix` in the place of `stream`.

    Most norms take nothing else. In decoding, a search of their arguments would cost as much as the depth attention.
    """
    if len(args) == 1 and args[0] is stream and not kwargs:
        return (mix,), kwargs
    return swap((args, kwargs), stream, mix)


class _RestoreMixes(torch.autograd.Function):
    """Hands the rewiring the mixes of the forward pass that a backward pass is entering.

    They are saved with the graph, so autograd frees them with it.
    """

    @staticmethod
    def forward(ctx: Any, last_mix: Tensor, rewiring: Rewiring, mixes: list[Tensor]) -> Tensor:
        ctx.rewiring = rewiring
        ctx.save_for_backward(*mixes)
        return last_mix.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.rewiring._replay = ctx.saved_tensors
        torch.autograd.Variable._execution_engine.queue_callback(ctx.rewiring._forget)
        return grad, None, None
