"""Carrying sources through the norms and gains that the stream itself goes through, as in a PostNorm model.

For one token, `gain ⊙ (h + v − mean) / σ + bias` is linear in each source, so every source has a *carried* form in
every later reader (Mickus et al., arXiv:2206.03529). Its coefficient is that form's length over its own.

Each reader is fitted to the reader before it and the sources added since, and the carried sources follow from those
few weights. One fit to all carried sources at once would be far less exact, since deep in a trained model they point
nearly the same way. Nothing here waits for the device.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional as F

from attnres_lens.hooks.core.wiring import CENTRE, ONE_PLUS, STREAM, Carried
from attnres_lens.hooks.measure.solver import MAX_RELATIVE_ERROR, TINY, Fit, least_squares, token_chunks
from attnres_lens.schema import SPARE_CHANNELS

#: Gains and biases, by their parameters' names.
NamedVectors = Mapping[str, Float[Tensor, " d"]]


def carried_parameters(carries: Sequence[Carried], source_names: Collection[str]) -> list[str]:
    """Return the names of the gains and biases in these readers' `carries`."""
    words = [word.removeprefix(ONE_PLUS) for terms in carries for term in terms for word in term]
    return [word for word in dict.fromkeys(words) if word not in (STREAM, CENTRE) and word not in source_names]


def apply_steps(values: Float[Tensor, "... d"], steps: Sequence[str], vectors: NamedVectors) -> Float[Tensor, "... d"]:
    """Centre the values and multiply them by gains, in the order of `steps`."""
    for step in steps:
        if step == CENTRE:
            values = values - values.mean(dim=-1, keepdim=True)
        elif step.startswith(ONE_PLUS):
            values = values * (1 + vectors[step.removeprefix(ONE_PLUS)])
        else:
            values = values * vectors[step]
    return values


def carry_sources(
    fit: Fit,
    sources: Mapping[str, Float[Tensor, "token d"]],
    readers: Sequence[Float[Tensor, "token d"]],
    carries: Sequence[Carried],
    vectors: NamedVectors,
) -> Fit:
    """Overwrite the rows of the readers that have `carries`, and return the same fit.

    Args:
        fit: The plain fit of these sources and readers.
        sources: By name, in the wiring's order.
        readers: In the wiring's order.
        carries: Each reader's own; empty for one whose plain fit stands.
        vectors: The values of `carried_parameters`.
    """
    if not any(carries):
        return fit
    device = fit.coefficient.device
    vectors = {name: vector.to(device).double() for name, vector in vectors.items()}
    for tokens in token_chunks(len(readers[0]), len(sources) * readers[0].shape[1], device):
        finite_sources = {name: _finite(source[tokens], device) for name, source in sources.items()}
        stream = _CarriedStream(finite_sources, vectors)
        values, follows_gap = _across_skipped_layers([_finite(reader[tokens], device) for reader in readers])
        for index, terms in enumerate(carries):
            if terms:
                stream.advance(values[index], terms, follows_gap[index])
                stream.write_row(fit, tokens, index)
    return fit


def _across_skipped_layers(readers: list[Float[Tensor, "token d"]]) -> tuple[list[Tensor], list[Tensor]]:
    """Return what each reader got or would have got, and at which tokens the reader before it was skipped.

    A reader that did not run, as under LayerDrop, is all zeros. The stream has then passed its layer by, so the next
    reader that ran got what this one would have, by way of this one's norm and not its own.
    """
    is_skipped = [(reader == 0).all(dim=-1) for reader in readers]
    values = list(readers)
    for index in reversed(range(len(readers) - 1)):
        values[index] = torch.where(is_skipped[index][:, None], values[index + 1], readers[index])
    return values, [torch.zeros_like(is_skipped[0]), *is_skipped[:-1]]


def _finite(values: Tensor, device: torch.device) -> Tensor:
    """A source that diverged must not spoil the readers before it. The plain fit has noted which those are."""
    return values.to(device).double().nan_to_num(0, 0, 0)


class _CarriedStream:
    """The latest reader, split into what each source has become. At first it is the embedding alone."""

    def __init__(self, sources: dict[str, Float[Tensor, "token d"]], vectors: NamedVectors) -> None:
        self._sources, self._vectors = sources, vectors
        self._places = {name: place for place, name in enumerate(sources)}
        embedding = next(iter(sources.values()))
        self._reader = embedding
        self._parts: Float[Tensor, "token seen d"] = embedding[:, None]
        self._relative_variance = embedding.new_zeros(len(embedding), 1)
        """Of each part's length."""
        self._error = self._length = self._relative_variance
        self._unexplained = embedding.new_zeros(len(embedding))
        """The most that any step so far has left over, since every later part is built on it."""

    def advance(self, reader: Float[Tensor, "token d"], terms: Carried, follows_gap: Bool[Tensor, " token"]) -> None:
        """Fit the next reader to its terms, and carry the parts on with the weights that this gives.

        At the tokens in `follows_gap` the stream is still what it was at the reader before, so the parts stay.
        """
        known = {**self._vectors, **self._sources, STREAM: self._reader}
        columns = [apply_steps(known[name], steps, self._vectors).expand_as(reader) for name, *steps in terms]
        stacked = torch.stack(columns, dim=1)
        n_terms = torch.full((1,), len(terms), device=reader.device)
        weights, errors = (result[:, 0] for result in least_squares(stacked, reader[:, None], n_terms))
        rest = reader - (weights[..., None] * stacked).sum(dim=1)
        unexplained = rest.norm(dim=-1) / reader.norm(dim=-1).clamp(min=TINY)
        if len(terms) > reader.shape[1] - SPARE_CHANNELS:
            unexplained, errors = unexplained * math.nan, errors * math.inf

        n_before = self._parts.shape[1]
        n_parts = max([n_before, *(self._places[name] + 1 for name, *_ in terms if name in self._places)])
        parts = reader.new_zeros(len(reader), n_parts, reader.shape[1])
        variance = reader.new_zeros(len(reader), n_parts)
        for number, (name, *steps) in enumerate(terms):
            weight, error = weights[:, number, None], errors[:, number, None]
            if name == STREAM:
                places, moved = slice(n_before), apply_steps(self._parts, steps, self._vectors)
                weight_variance = error.square() + weight.square() * self._relative_variance
                unexplained = torch.maximum(unexplained, self._unexplained)
            elif name in self._places:
                places, moved = slice(self._places[name], self._places[name] + 1), columns[number][:, None]
                weight_variance = error.square()
            else:
                continue  # what the biases give belongs to no source
            parts[:, places].addcmul_(moved, weight[..., None])
            length = moved.norm(dim=-1)
            variance[:, places] += torch.where(length > 0, weight_variance * length.square(), 0)

        stays = follows_gap & (self._reader == reader).all(dim=-1)
        n_new = n_parts - n_before
        parts = torch.where(stays[:, None, None], F.pad(self._parts, (0, 0, 0, n_new)), parts)
        variance = torch.where(stays[:, None], F.pad(self._error.square(), (0, n_new)), variance)
        unexplained = torch.where(stays, self._unexplained, unexplained)

        self._reader, self._parts, self._unexplained = reader, parts, unexplained
        self._length, self._error = parts.norm(dim=-1), variance.sqrt()
        self._relative_variance = (self._error / self._length.clamp(min=1e-150)).square()

    def write_row(self, fit: Fit, tokens: slice, index: int) -> None:
        """Put the latest reader's coefficients into the fit."""
        n_parts = self._parts.shape[1]
        finite, source_norm = fit.finite[tokens, index], fit.source_norm[tokens, :n_parts]
        coefficient, error = self._length / source_norm, self._error / source_norm
        largest = torch.where(error.isfinite(), coefficient, 0).amax(dim=-1, keepdim=True)
        known = (error <= MAX_RELATIVE_ERROR * largest) & finite[:, None]
        squared_norm = self._reader.square().sum(dim=-1, keepdim=True).clamp(min=TINY)
        along = (self._parts @ self._reader[..., None])[..., 0] / squared_norm
        for field, values in ((fit.coefficient, coefficient), (fit.error, error), (fit.part_along, along)):
            field[tokens, index] = 0
            field[tokens, index, :n_parts] = values.masked_fill(~known, math.nan)
        fit.unexplained[tokens, index] = self._unexplained.masked_fill(~finite, math.nan)
