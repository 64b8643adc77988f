"""From the sampled vectors to each token's mixing matrix, with all that the wiring says about its readers."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.errors import WiringError
from attnres_lens.hooks.core.blocks import spans
from attnres_lens.hooks.core.wiring import Reader, Wiring
from attnres_lens.hooks.measure.carrying import carried_parameters, carry_sources
from attnres_lens.hooks.measure.measurement import SampledVectors
from attnres_lens.hooks.measure.solver import Fit, check_heads, solve


def needed_vectors(wiring: Wiring) -> list[str]:
    """Return the names of the parameters that `fit_mixing` needs. They are copied before the optimizer moves them."""
    of_hidden_norms = [name for reader in wiring.readers for name in (reader.gain, reader.bias) if name]
    carries = [reader.carries for reader in wiring.readers]
    return of_hidden_norms + carried_parameters(carries, {source.name for source in wiring.sources})


def fit_mixing(
    wiring: Wiring, vectors: SampledVectors, n_seen: Sequence[int], parameters: Mapping[str, Float[Tensor, " d"]]
) -> Fit:
    """Solve for the mixing matrix, or check the one that the model reports. This does not wait for the device.

    Args:
        wiring: The full table of readers and sources.
        vectors: The sampled tokens' sources and readers.
        n_seen: How many sources are made before each reader.
        parameters: The values of `needed_vectors`, by name.
    """
    readers = [
        _undo_gain(reader, values, parameters) for reader, values in zip(wiring.readers, vectors.readers, strict=True)
    ]
    reported = {}
    for index, reader in enumerate(wiring.readers):
        reach = wiring.reach(reader, n_seen[index])
        if index in vectors.weights:
            reported[index] = _per_source(wiring, reader, vectors.weights[index], reach)
        elif reader.weights and not isinstance(reader.weights, str):
            embedding = vectors.sources[0]
            reported[index] = torch.full((len(embedding), reach), reader.weights, device=embedding.device)
    normed = [reader.normed for reader in wiring.readers]
    if wiring.heads > 1:
        return check_heads(wiring.heads, vectors.sources, readers, n_seen, reported, normed)
    fit = solve(vectors.sources, readers, n_seen, reported, normed)
    sources = {source.name: values for source, values in zip(wiring.sources, vectors.sources, strict=True)}
    return carry_sources(fit, sources, readers, [reader.carries for reader in wiring.readers], parameters)


def _undo_gain(reader: Reader, values: Tensor, parameters: Mapping[str, Tensor]) -> Tensor:
    if reader.bias:
        values = values - parameters[reader.bias].to(values.device)
    if reader.gain:
        values = values / (reader.gain_offset + parameters[reader.gain].to(values.device))
    return values


def _per_source(wiring: Wiring, reader: Reader, alpha: Tensor, reach: int) -> Float[Tensor, "token_and_head source"]:
    """Give each source the weight that the reader reports for its block."""
    names = wiring.blocks or [source.name for source in wiring.sources]
    blocks = spans(names[:reach])
    if alpha.shape[1] != reader.heads * len(blocks):
        given = alpha.shape[1] / reader.heads
        raise WiringError(f"{reader.name} sees {len(blocks)} blocks, but {reader.weights} gives {given:g}.")
    columns = alpha.reshape(-1, len(blocks)).split(1, dim=1)
    repeated = [column.expand(-1, span.stop - span.start) for column, span in zip(columns, blocks, strict=True)]
    return torch.cat(repeated, dim=1)
