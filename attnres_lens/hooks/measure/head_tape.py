"""All that a model does between its final reader and its logits, kept so that it can be run on other vectors.

The operations are noted as the model runs them. So a head needs no adapter, whether it is tied, scaled, capped, written
as a function, or has layers of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from attnres_lens.hooks.core.tensors import at_least_float32

#: Functions of each value alone. Held, they multiply by the ratio of what came out to what went in.
ELEMENTWISE = ("tanh", "hardtanh", "sigmoid", "erf", "gelu", "silu", "relu", "clamp", "clamp_min", "clamp_max")

#: The tensors of one run of the tape, by the number of their slot.
Values = dict[int, Tensor]


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that depends on the final reader's input, which has the number 0."""

    number: int


@dataclass(frozen=True)
class _Step:
    operation: Any
    args: tuple
    kwargs: dict[str, Any]
    results: list[int]
    """The slots of the tensors that it gives."""

    @property
    def name(self) -> str:
        return self.operation.overloadpacket.__name__.removesuffix("_")

    def run(self, values: Values) -> Any:
        """Run the operation with these values in the slots. An argument that it writes to is copied first."""
        args, kwargs = tree_map_only(_Slot, lambda slot: values[slot.number], (list(self.args), self.kwargs))
        if self.operation._schema.is_mutable:
            args[0] = args[0].clone()
        return self.operation(*args, **kwargs)

    def store(self, output: Any, values: Values) -> None:
        values.update(zip(self.results, _tensors_in(output), strict=False))


class HeadTape(TorchDispatchMode):
    """Enter this at the final reader, and call `finish` with the logits. It changes nothing that the model computes."""

    def __init__(self, final_input: Tensor) -> None:
        super().__init__()
        self.final_input = final_input.detach().clone()
        self._steps: list[_Step] = []
        self._alive = [final_input]  # so that no other tensor takes one of their ids
        self._slots = {id(final_input): _Slot(0)}
        self._output = 0

    def __torch_dispatch__(self, operation: Any, _types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = operation(*args, **kwargs)
        if any(id(tensor) in self._slots for tensor in _tensors_in((args, kwargs))):
            noted = tree_map_only(Tensor, lambda tensor: self._slots.get(id(tensor)) or tensor.detach(), (args, kwargs))
            results = []
            for tensor in _tensors_in(output):
                results.append(len(self._alive))
                self._slots[id(tensor)] = _Slot(len(self._alive))
                self._alive.append(tensor)
            self._steps.append(_Step(operation, noted[0], noted[1], results))
        return output

    def finish(self, logits: Tensor) -> bool:
        """Keep only the steps that lead to the logits. Return whether running them again gives those logits."""
        slot = self._slots.get(id(logits))
        self._alive, self._slots = [], {}
        if slot is None:
            return False
        self._output = slot.number
        needed, kept = {slot.number}, []
        for step in reversed(self._steps):
            if needed.intersection(step.results):
                kept.append(step)
                needed |= {leaf.number for leaf in tree_leaves((step.args, step.kwargs)) if isinstance(leaf, _Slot)}
        self._steps = kept[::-1]
        # The same operations on the same values differ at most by the order of a sum.
        again, slack = self.run(self.final_input), 16 * torch.finfo(logits.dtype).eps
        largest = float(logits.nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(again, logits, rtol=0, atol=slack * largest, equal_nan=True)

    def run(self, vectors: Tensor) -> Tensor:
        """Return the logits that the model would give if its final reader got these vectors."""
        values = {0: torch.empty_like(self.final_input).copy_(vectors)}
        for step in self._steps:
            step.store(step.run(values), values)
        return values[self._output]

    def run_held(self, vectors: Tensor) -> Tensor:
        """Do as `run` does, with each norm's scale, each gate and each soft cap held at its value for the real input.

        The result is linear in `vectors`, plus a constant, and for the real input it is the real logits. An operation
        that is not known here stays as it is, so the caller must check that.
        """
        real, held = {0: self.final_input}, {0: vectors}
        for step in self._steps:
            step.store(step.run(real), real)
            step.store(_HELD.get(step.name, _as_it_is)(step, held, real), held)
        return held[self._output]


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _as_it_is(step: _Step, held: Values, _real: Values) -> Any:
    return step.run(held)


def _held_elementwise(step: _Step, held: Values, real: Values) -> Tensor:
    slot = step.args[0].number
    before, after = real[slot], real[step.results[0]]
    return torch.where(before == 0, after, held[slot] * (after / before).nan_to_num(0, 0, 0))


def _held_product(step: _Step, held: Values, real: Values) -> Tensor:
    """Of two factors that both depend on the input, hold the smaller, which is a norm's scale, or else the second."""
    if not all(isinstance(factor, _Slot) for factor in step.args[:2]):
        return step.run(held)
    first, second = (factor.number for factor in step.args[:2])
    if step.name == "div":
        return held[first] / real[second]
    return real[first] * held[second] if real[first].numel() < real[second].numel() else held[first] * real[second]


def _held_layer_norm(step: _Step, held: Values, real: Values) -> Tensor:
    slot, _, gain, bias, eps = step.args
    scale = (at_least_float32(real[slot.number]).var(dim=-1, correction=0, keepdim=True) + eps).rsqrt()
    vectors = at_least_float32(held[slot.number])
    normed = (vectors - vectors.mean(dim=-1, keepdim=True)) * scale
    return (normed * (1 if gain is None else gain) + (0 if bias is None else bias)).to(real[step.results[0]].dtype)


def _held_rms_norm(step: _Step, held: Values, real: Values) -> Tensor:
    slot, _, gain, *_ = step.args
    vectors = held[slot.number]
    normed, scale = (real[result] for result in step.results)
    return (vectors * scale.reshape(*vectors.shape[:-1], 1) * (1 if gain is None else gain)).to(normed.dtype)


#: How each operation that is not linear is held, by its name.
_HELD: dict[str, Callable[[_Step, Values, Values], Any]] = {
    **dict.fromkeys(ELEMENTWISE, _held_elementwise),
    "mul": _held_product,
    "div": _held_product,
    "native_layer_norm": _held_layer_norm,
    "_fused_rms_norm": _held_rms_norm,
}
