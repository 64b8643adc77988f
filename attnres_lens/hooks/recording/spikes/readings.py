"""What one rank reads of its parameters at every step: each gradient's norm, and a fixed sample of the weights."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attnres_lens.hooks.measure.gradients import sum_of_squares
from attnres_lens.hooks.recording.parallel.engine import Engine
from attnres_lens.hooks.recording.parallel.pieces import UNSPLIT

#: How many values of each parameter, or of a rank's piece of it, the size of an update is taken from.
SAMPLE_SIZE = 256
#: On a CPU, one float32 sum over more squares than this loses digits.
LONG_SUM = 2**16
PLAIN = (Tensor, nn.Parameter)


@dataclass(frozen=True)
class GradientReading:
    """The gradients that a rank had at one moment. Parameters go by their numbers."""

    norms: list[tuple[list[int], Tensor]]
    """Groups of parameters with the norms of their pieces, still on the device and still times the loss scale."""
    pieces: dict[int, tuple[int, float]]
    """The `copy` and the `coverage` of each gradient that is split over ranks."""

    def squares(self, n_parameters: int) -> np.ndarray:
        """Wait for the device, and return the squared norms: infinite if not finite, NaN without a gradient."""
        squares = np.full(n_parameters, np.nan)
        for numbers, norms in self.norms:
            values = norms.cpu().numpy().astype(float)
            squares[numbers] = np.where(np.isfinite(values), values**2, np.inf)
        return squares


@dataclass(frozen=True)
class SampleLayout:
    """Which values of which parameters a sample holds, in its order."""

    numbers: np.ndarray
    starts: np.ndarray
    stands_for: np.ndarray
    """How many of the parameter's values each sampled one stands for."""


@dataclass(frozen=True)
class WeightSample:
    """The sampled weights at one moment."""

    values: list[Tensor]
    """One tensor for each device."""
    layout: SampleLayout

    def on_host(self) -> np.ndarray:
        """Wait for the device, and return the values in one row."""
        return np.concatenate([np.zeros(0, np.float32), *(values.cpu().numpy() for values in self.values)])


class ParameterReader:
    """Reads the parameters of a model, or of a rank's stages, in a few large operations. None is a collective.

    Args:
        modules: The model or the stages, without wrappers.
        engine: Where their parameters are kept.
        n_plain_copies: How many ranks hold each parameter that is not split.
    """

    def __init__(self, modules: Sequence[nn.Module], engine: Engine, n_plain_copies: int) -> None:
        self.engine, self._n_plain_copies = engine, n_plain_copies
        slots = [slot for module in modules for slot in engine.slots(module)]
        self.keys: list[Any] = list(dict.fromkeys(slot.key for slot in slots))
        self._is_plain = [engine.name is None and type(key) in PLAIN for key in self.keys]
        self._addresses: list[int] | None = None
        self._views: list[list[Tensor]] = []

    def first_trainable(self) -> Tensor | None:
        """Return the parameter that a backward pass is likely to reach last."""
        return next((key for key in self.keys if isinstance(key, Tensor) and key.requires_grad), None)

    def has_gradients(self) -> bool:
        """Return whether any parameter has a gradient now."""
        return any(self.engine.gradient(key) is not None for key in self.keys)

    def versions(self) -> list[int]:
        """Return numbers that most changes of the weights alter."""
        return [key._version for key in self.keys if isinstance(key, Tensor)]

    def gradients(self) -> GradientReading:
        """Take the norm of this rank's piece of every gradient, without waiting for the device."""
        by_kind: dict[tuple[torch.device, torch.dtype, bool], dict[int, Tensor]] = defaultdict(dict)
        pieces = {}
        for number, key in enumerate(self.keys):
            if self._is_plain[number]:
                grad = key.grad
            else:
                piece = self.engine.gradient(key)
                grad = None if piece is None else piece.values
                if piece is not None and piece.copy != UNSPLIT:
                    # The norm of a sum does not follow from those of its summands.
                    pieces[number] = piece.copy, piece.coverage if piece.n_summands == 1 else math.nan
            if grad is not None:
                one_by_one = grad.is_sparse or (grad.is_cpu and grad.numel() > LONG_SUM)
                by_kind[grad.device, grad.dtype, one_by_one][number] = grad
        norms = [
            (list(grads), _norms(list(grads.values()), one_by_one)) for (_, _, one_by_one), grads in by_kind.items()
        ]
        return GradientReading(norms, pieces)

    def sample(self) -> WeightSample:
        """Copy the sampled weights, without waiting for the device."""
        weights = [
            key if is_plain else self.engine.weight(key).values
            for key, is_plain in zip(self.keys, self._is_plain, strict=True)
        ]
        addresses = [tensor.data_ptr() if type(tensor) in PLAIN else 0 for tensor in weights]
        if addresses != self._addresses:  # it is the first step, or the model has been moved
            self._addresses = addresses
            self._choose_sample(weights)
        return WeightSample([torch.cat(views).float() for views in self._views], self._layout)

    def _choose_sample(self, weights: list[Tensor]) -> None:
        by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for number, tensor in enumerate(weights):
            is_quantised = type(tensor) not in PLAIN or not tensor.is_floating_point() or tensor.element_size() == 1
            if tensor.numel() and not tensor.is_meta and not is_quantised:
                by_device[tensor.device][number] = _spread_view(tensor.detach())
        self._views = [list(views.values()) for views in by_device.values()]
        sizes = {number: len(view) for views in by_device.values() for number, view in views.items()}
        stands_for = [weights[number].numel() / size / self._n_copies(number) for number, size in sizes.items()]
        starts = np.cumsum([0, *sizes.values()])[:-1]
        self._layout = SampleLayout(np.array(list(sizes), int), starts, np.array(stands_for))

    def _n_copies(self, number: int) -> int:
        return self._n_plain_copies if self.engine.weight(self.keys[number]).copy == UNSPLIT else 1


def _norms(grads: list[Tensor], one_by_one: bool) -> Tensor:
    if one_by_one:
        return torch.stack([sum_of_squares(grad) for grad in grads]).sqrt()
    return torch.stack(torch._foreach_norm(grads, 2, dtype=torch.promote_types(grads[0].dtype, torch.float32)))


def _spread_view(tensor: Tensor) -> Tensor:
    """Return a view of evenly spaced values. Their distance shares no factor with a row's length, so columns vary."""
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    while not in_memory_order.is_contiguous() and in_memory_order.ndim > 1:
        in_memory_order = in_memory_order[0]
    stride = max(1, in_memory_order.numel() // SAMPLE_SIZE)
    while stride > 1 and math.gcd(stride, in_memory_order.shape[-1]) > 1:
        stride += 1
    return in_memory_order.view(-1)[::stride][: 2 * SAMPLE_SIZE]


def update_squares(before: np.ndarray, after: np.ndarray, layout: SampleLayout, n_parameters: int) -> np.ndarray:
    """Return two rows of estimates, for each parameter: the squared norm of its change, and of its weights before."""
    squares = np.zeros((2, n_parameters))
    if len(before):
        with np.errstate(all="ignore"):
            for row, values in enumerate((after - before, before)):
                squares[row, layout.numbers] = np.add.reduceat(values * values, layout.starts) * layout.stands_for
    return squares
