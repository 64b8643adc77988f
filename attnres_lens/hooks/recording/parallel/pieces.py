"""One rank's piece of a parameter or of its gradient, and how the ranks' pieces make the whole."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from attnres_lens.hooks.core.tensors import at_least_float32

#: The `copy` of a tensor that no engine has split.
UNSPLIT = -1


@dataclass(frozen=True)
class Piece:
    """What this rank holds of a tensor. Where several ranks hold the same piece, it is empty on all but one."""

    values: Tensor
    shape: tuple[int, ...]
    """Of the whole tensor."""
    copy: int = UNSPLIT
    """The lowest of the ranks that hold one whole tensor between them. Other ranks may hold further copies."""
    locate: Callable[[], Int[Tensor, " value"]] | None = None
    """Gives the values' places in the flattened whole."""
    n_summands: int = 1
    """With more, that many ranks have values for each place, which have yet to be added up."""

    @classmethod
    def run(cls, values: Tensor, start: int, shape: tuple[int, ...], copy: int) -> "Piece":
        """Return the piece that lies in the flattened whole from `start` on."""
        return cls(values, shape, copy, partial(torch.arange, start, start + values.numel(), device=values.device))

    @property
    def coverage(self) -> float:
        """The share of the whole that this is. Over the ranks of one copy, it adds up to 1."""
        if self.copy == UNSPLIT:
            return 1.0
        return self.values.numel() / self.n_summands / max(1, math.prod(self.shape))

    def kept(self) -> "KeptValues":
        """Return a copy that can be sent to other ranks."""
        values = at_least_float32(self.values.to_dense()).flatten().clone()
        places = None if self.locate is None else self.locate().flatten()
        return KeptValues(values, places, self.shape, self.copy, self.coverage)


@dataclass(frozen=True)
class KeptValues:
    """The values of the pieces of one copy that have met so far."""

    values: Float[Tensor, " value"]
    places: Int[Tensor, " value"] | None
    """None if the values are all there, in order."""
    shape: tuple[int, ...]
    copy: int
    coverage: float

    def whole(self) -> Tensor:
        """Return the whole tensor, which is NaN unless all its pieces are there."""
        if self.places is None:
            return self.values.view(self.shape)
        if not is_whole(self.coverage):
            return self.values.new_full(self.shape, math.nan)
        return self.values.new_zeros(math.prod(self.shape)).index_add_(0, self.places, self.values).view(self.shape)


#: By the parameter's name and the copy.
KeptPieces = Mapping[tuple[str, int], KeptValues]


def is_whole(coverage: float) -> bool:
    """Return whether pieces with this coverage in all leave nothing out, and hold nothing twice."""
    return math.isclose(coverage, 1, rel_tol=1e-11)


def join_pieces(earlier: KeptPieces, later: KeptPieces) -> dict[tuple[str, int], KeptValues]:
    """Return the pieces of two groups of ranks together. Of a tensor that is not split, the earlier is kept."""
    joined = {**later, **earlier}
    for key in earlier.keys() & later.keys():
        one, other = earlier[key], later[key]
        if one.places is not None and other.places is not None:
            values, places = torch.cat([one.values, other.values]), torch.cat([one.places, other.places])
            joined[key] = KeptValues(values, places, one.shape, one.copy, one.coverage + other.coverage)
    return joined


def first_copies(pieces: KeptPieces) -> dict[str, Tensor]:
    """Return each tensor by its name, as its first copy has it."""
    first: dict[str, KeptValues] = {}
    for name, copy in sorted(pieces):
        first.setdefault(name, pieces[name, copy])
    return {name: kept.whole() for name, kept in first.items()}
