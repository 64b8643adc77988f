"""What one rank reads of its parameters and their gradients, grouped as the wiring says. None of it is a collective."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from attnres_lens.hooks.core import parameters, sharding
from attnres_lens.hooks.core.parameters import NamedVector
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.fitting import needed_vectors
from attnres_lens.hooks.measure.gradients import LossScale, sum_of_squares, unscaled
from attnres_lens.hooks.recording.parallel.engine import Engine
from attnres_lens.hooks.recording.parallel.layout import Layout
from attnres_lens.hooks.recording.parallel.pieces import UNSPLIT, KeptValues, Piece
from attnres_lens.hooks.recording.parallel.whole_model import with_whole_shapes

#: The group of the output layer's parameters. The others are numbered as their sources are.
HEAD = -1
#: A gradient that the ranks have not added up yet has to travel whole. One with more values than this has no norm.
MAX_SUMMAND = 2**22
#: So many of a plain parameter's first values tell a shard of it from a copy.
MARK_LENGTH = 64


class GradientFacts(NamedTuple):
    """What is known of a piece of a gradient without looking at its values."""

    name: str
    groups: tuple[int, ...]
    copy: int
    coverage: float
    is_summand: bool


@dataclass(frozen=True)
class HeldGradient:
    """What is kept of this rank's piece of one gradient, with the loss scale divided out."""

    facts: GradientFacts
    square: Float[Tensor, ""]
    values: KeptValues | None
    """For a part of a query, and for a summand."""


@dataclass(frozen=True)
class Reading:
    """This rank's pieces of all gradients, at one moment."""

    facts: list[GradientFacts]
    squares: Float[Tensor, " parameter"]
    marks: Float[Tensor, " parameter"] | None
    """Only under tensor or expert parallelism, where a plain tensor may be a shard."""
    values: dict[tuple[str, int], KeptValues]


@dataclass(frozen=True)
class HeldVectors:
    """This rank's pieces of the parameters that the wiring names as vectors."""

    pieces: dict[tuple[str, int], KeptValues]
    rows: dict[str, tuple[str, int | slice]]
    """For each name in the wiring: its parameter's name, and its row in that."""


class HeldParameters:
    """A model's or a stage's parameters, with a copy of the small ones as they are now.

    Args:
        model: The model or the stage, without wrappers.
        wiring: Its own readers and sources.
        engine: Where its parameters are kept.
        layout: This rank's place.
        first_source: The number of its first source in the whole model.
        has_head: Whether the output layer is to be looked for in it.
    """

    def __init__(
        self,
        model: nn.Module,
        wiring: Wiring,
        engine: Engine,
        layout: Layout,
        first_source: int = 0,
        has_head: bool = True,
    ) -> None:
        self._engine, self._layout = engine, layout
        query_names = [name for reader in wiring.readers for name in reader.query]
        self._for_solving = needed_vectors(wiring)
        with with_whole_shapes(model, engine) as keys:
            by_source = parameters.by_source(model, wiring)
            head = parameters.of_head(model, by_source[0 if first_source else 1 :]) if has_head else []
            vectors = {name: NamedVector.find(model, name) for name in [*query_names, *self._for_solving]}
            names = {parameter: name for name, parameter in model.named_parameters()}

        def key_of(parameter: Tensor) -> Hashable:
            return keys.get(parameter, parameter)

        self.everything: list[Any] = list(map(key_of, names))
        """The engine's keys. Under plain torch they are the parameters."""
        self.embedding = by_source[0] if by_source and not first_source else []
        self._trainable = [key_of(parameter) for parameter in names if parameter.requires_grad]
        self._names = {key_of(vector.parameter): name for name, vector in vectors.items()}  # it may be a buffer
        self._names |= {key_of(parameter): name for parameter, name in names.items()}
        self._groups: dict[Hashable, tuple[int, ...]] = defaultdict(tuple)
        for number, group in [*enumerate(by_source, first_source), (HEAD, head)]:
            for parameter in group:
                self._groups[key_of(parameter)] += (number,)
        self._vectors = {name: (key_of(vector.parameter), vector.row) for name, vector in vectors.items()}
        self._in_queries = {self._vectors[name][0] for name in query_names}
        self.copy_vectors()

    def groups_of(self, key: Hashable) -> tuple[int, ...]:
        """Return the sources that a parameter belongs to, in order, and then `HEAD` if it is the output layer's."""
        return self._groups[key]

    def copy_vectors(self) -> None:
        """Copy the named vectors, so that they are still there when the optimizer has moved."""
        pieces = {key: self._engine.weight(key) for key, _ in self._vectors.values()}
        kept = {key: piece.kept() for key, piece in pieces.items()}
        self.vectors = HeldVectors(
            {(self._names[key], piece.copy): kept[key] for key, piece in pieces.items() if self._sends(piece)},
            {name: (self._names[key], row) for name, (key, row) in self._vectors.items()},
        )
        needed = {name: self._vectors[name] for name in self._for_solving}
        self.for_solving: dict[str, Tensor] | None = None
        """The vectors that solving needs, if this rank has them whole."""
        if all(pieces[key].copy == UNSPLIT for key, _ in needed.values()):
            self.for_solving = {name: vector_in(kept[key].whole(), row) for name, (key, row) in needed.items()}

    def reduce(self, key: Hashable, grad: Tensor | Piece, scale: LossScale) -> HeldGradient:
        """Return what must be kept of a parameter's gradient, which is `scale` times too large."""
        piece = grad if isinstance(grad, Piece) else self._engine.piece_of(grad)
        is_summand = piece.n_summands > 1
        facts = GradientFacts(self._names[key], self._groups[key], piece.copy, piece.coverage, is_summand)
        values = None
        if (key in self._in_queries and self._sends(piece)) or (is_summand and math.prod(piece.shape) <= MAX_SUMMAND):
            values = piece.kept()
            values.values.copy_(unscaled(values.values, scale))
        return HeldGradient(facts, sum_of_squares(piece.values, scale), values)

    def reading(self, gradients: Mapping[Hashable, HeldGradient]) -> Reading:
        """Return these gradients in the form in which they leave the device."""
        kept = list(gradients.values())
        marks = None
        if "tp" in self._layout.lines or "ep" in self._layout.lines:
            marks = _stacked([self._mark(key) for key in gradients])
        values = {(one.facts.name, one.facts.copy): one.values for one in kept if one.values is not None}
        return Reading([one.facts for one in kept], _stacked([one.square for one in kept]), marks, values)

    def read(self, scale: LossScale) -> Reading:
        """Return the gradients that the engine has now."""
        gradients = {}
        for key in self._trainable:
            piece = self._engine.gradient(key)
            if piece is not None:
                gradients[key] = self.reduce(key, piece, scale)
        return self.reading(gradients)

    def _sends(self, piece: Piece) -> bool:
        return piece.copy != UNSPLIT or self._layout.is_first_copy

    def _mark(self, key: Hashable) -> Tensor:
        return at_least_float32(self._engine.weight(key).values.flatten()[:MARK_LENGTH]).sum()


def vector_in(whole: Tensor, row: int | slice) -> Float[Tensor, " d"]:
    """Return the vector that a wiring means by this row of a parameter."""
    return NamedVector(whole, row).read()  # type: ignore[arg-type]


def sample_weights(model: nn.Module, engine: Engine) -> Float[Tensor, " parameter"]:
    """Return the first value of each parameter, or of this rank's piece of it where an engine hides them."""
    if not engine.hides_parameters:
        sharding.reshard(model)
        return parameters.sample_weights(model)
    pieces = [engine.weight(slot.key).values for slot in engine.slots(model)]
    return _stacked([values.flatten()[0].float() for values in pieces if values.numel()])


def _stacked(numbers: list[Tensor]) -> Tensor:
    return torch.stack([number.to(numbers[0].device) for number in numbers]) if numbers else torch.zeros(0)
