"""From the ranks' pieces of the gradients to their norms, on the host. What does not add up to a whole is NaN."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.gradients import GradientNorms, query_gradient_norms
from attnres_lens.hooks.recording.parallel.held_parameters import HEAD, HeldVectors, Reading, vector_in
from attnres_lens.hooks.recording.parallel.layout import Layout
from attnres_lens.hooks.recording.parallel.pieces import UNSPLIT, KeptPieces, first_copies, is_whole, join_pieces

#: Two copies of a gradient agree if their squared norms are this close.
AGREEMENT = 2e-3


class _Holder(NamedTuple):
    """The ranks whose pieces of one gradient are added up, or must all be the same."""

    name: str
    copy: int
    place: tuple[int, ...] = ()
    """For a plain tensor: the ranks' place in tensor and expert parallelism."""


class _Square(NamedTuple):
    """A squared norm. For a plain tensor, the least and the most that any rank has."""

    least: float
    most: float
    coverage: float
    mark: float
    groups: tuple[int, ...]
    is_summand: bool


@dataclass(frozen=True)
class GradientShares:
    """What some ranks hold of the gradient. More ranks that hold the same make it no larger."""

    squares: Mapping[_Holder, _Square] = field(default_factory=dict)
    values: KeptPieces = field(default_factory=dict)

    @classmethod
    def of(cls, readings: Iterable[Reading], layout: Layout) -> "GradientShares":
        """Return one rank's share, from a reading of each of its stages."""
        shares = cls()
        for reading in readings:
            marks = [0.0] * len(reading.facts) if reading.marks is None else reading.marks.tolist()
            squares = {}
            for facts, square, mark in zip(reading.facts, reading.squares.tolist(), marks, strict=True):
                is_plain = facts.copy == UNSPLIT
                holder = _Holder(facts.name, facts.copy, (layout.index("tp"), layout.index("ep")) if is_plain else ())
                mark = mark if is_plain else 0.0
                squares[holder] = _Square(square, square, facts.coverage, mark, facts.groups, facts.is_summand)
            shares = shares.joined(cls(squares, reading.values))
        return shares

    def joined(self, other: "GradientShares") -> "GradientShares":
        """Return the share of both groups of ranks."""
        squares = {**self.squares, **other.squares}
        for holder in self.squares.keys() & other.squares.keys():
            squares[holder] = _joined(self.squares[holder], other.squares[holder], holder.copy == UNSPLIT)
        return GradientShares(squares, join_pieces(self.values, other.values))

    @property
    def has_overflowed(self) -> bool:
        """Whether any piece of the gradient is not finite."""
        return not all(math.isfinite(square.most) for square in self.squares.values())

    def norms(self, wiring: Wiring, vectors: HeldVectors) -> tuple[GradientNorms, list[str]]:
        """Return the norms over all ranks, and the names of the parameters whose pieces do not fit together."""
        by_name = defaultdict(list)
        for holder, square in self.squares.items():
            by_name[holder.name].append(self._with_summands_added(holder, square))
        squares = {name: _whole_square(copies) for name, copies in by_name.items()}
        by_group: dict[int, list[float | None]] = defaultdict(list)
        for name, whole_square in squares.items():
            for group in by_name[name][0].groups:
                by_group[group].append(whole_square)
        unfit = [name for name, square in squares.items() if square is None]

        gradients = first_copies(self.values)
        of_vectors = {
            name: vector_in(gradients[parameter], row) * (math.nan if parameter in unfit else 1)
            for name, (parameter, row) in vectors.rows.items()
            if parameter in gradients
        }
        norms = GradientNorms(
            of_sources=torch.stack([_norm(by_group[number]) for number in range(len(wiring.sources))]),
            of_head=_norm(by_group[HEAD]),
            of_model=_norm(list(squares.values())),
            of_queries=query_gradient_norms(wiring.readers, whole_vectors(vectors), of_vectors),
            overflow=torch.tensor(self.has_overflowed),
        )
        return norms, unfit

    def _with_summands_added(self, holder: _Holder, square: _Square) -> _Square:
        if not square.is_summand:
            return square
        values = self.values.get((holder.name, holder.copy))
        if values is None:
            return square._replace(coverage=0.0)
        total = float(values.whole().double().square().sum())
        return square._replace(least=total, most=total)


def whole_vectors(vectors: HeldVectors) -> dict[str, Tensor]:
    """Return the vectors by their names in the wiring, once all ranks' pieces have met."""
    wholes = first_copies(vectors.pieces)
    return {name: vector_in(wholes[parameter], row) for name, (parameter, row) in vectors.rows.items()}


def _joined(one: _Square, other: _Square, is_plain: bool) -> _Square:
    if is_plain:
        return one._replace(least=np.minimum(one.least, other.least), most=np.maximum(one.most, other.most))
    total = one.most + other.most
    is_summand = one.is_summand or other.is_summand
    return one._replace(least=total, most=total, coverage=one.coverage + other.coverage, is_summand=is_summand)


def _whole_square(copies: list[_Square]) -> float | None:
    """Return one parameter's squared norm, or None if a piece is missing or two copies differ.

    Plain tensors with different weights are shards that were made by hand, so their squares are added up.
    """
    shards: dict[float, list[float]] = defaultdict(list)
    for copy in copies:
        if not is_whole(copy.coverage):
            return None
        shards[copy.mark] += [copy.least, copy.most]
    for first, *others in shards.values():
        if math.isfinite(first) and not all(math.isclose(first, other, rel_tol=AGREEMENT) for other in others):
            return None
    return sum(squares[0] for squares in shards.values())


def _norm(squares: list[float | None]) -> Tensor:
    known = [square for square in squares if square is not None]
    is_known = known and len(known) == len(squares)
    return torch.tensor(math.sqrt(sum(known)) if is_known else math.nan, dtype=torch.float64)
