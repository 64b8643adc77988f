"""Solving: the directions of the sampled tokens' sources and readers. Nothing here waits for the device."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.measurement import SampledVectors
from attnres_lens.hooks.measure.solver import Fit, token_chunks

#: The median size of an input's values is taken over at most this many channels, since sorting all is slow.
MEDIAN_CHANNELS = 64


def token_geometry(
    wiring: Wiring,
    vectors: SampledVectors,
    reader_ran: Bool[Tensor, "token reader"],
    n_seen: Sequence[int],
    fit: Fit,
    limit: float,
) -> dict[str, Tensor]:
    """Return each token's values, by the name of the variable that summarises them. A zero vector has NaN cosines.

    Args:
        wiring: The full table of readers and sources.
        vectors: The sampled tokens' sources and readers.
        reader_ran: False where the token's pass skipped the reader.
        n_seen: How many sources are made before each reader.
        fit: Their mixing matrix, from which an input that a norm hides is rebuilt.
        limit: The most that such an input may leave unexplained.
    """
    n_tokens, width = vectors.sources[0].shape
    device = vectors.sources[0].device

    def on_device(values: list) -> Tensor:
        return torch.tensor(values, device="cpu").to(device, non_blocking=True)

    own = on_device(own_readers(wiring, n_seen))
    is_hidden = on_device([reader.normed for reader in wiring.readers])
    columns: dict[str, Tensor] = {}
    for tokens in token_chunks(n_tokens, len(vectors.sources) * width, device):
        sources, readers = (
            at_least_float32(torch.stack([values[tokens] for values in group], dim=1))
            for group in (vectors.sources, vectors.readers)
        )
        if any(reader.normed for reader in wiring.readers):
            rebuilt = _rebuilt(sources, fit, tokens, limit if wiring.heads == 1 else -1.0)
            readers = torch.where(is_hidden[:, None], rebuilt, readers)
        has_scale = reader_ran[tokens] & ~is_hidden
        for name, values in _of_chunk(sources, readers, own, has_scale).items():
            if name not in columns:
                columns[name] = values.new_empty(n_tokens, *values.shape[1:])
            columns[name][tokens] = values
    return columns


def own_readers(wiring: Wiring, n_seen: Sequence[int]) -> list[int]:
    """Return the number of the reader that feeds each source's sublayer, or −1 if there is none.

    That is the reader of the same name. Failing that, it is the last one that is read just before the source is made.
    """
    by_name = {reader.name: index for index, reader in enumerate(wiring.readers)}
    just_before = {count: index for index, count in enumerate(n_seen)}
    return [by_name.get(source.name, just_before.get(index, -1)) for index, source in enumerate(wiring.sources)]


def _rebuilt(
    sources: Float[Tensor, "token source d"], fit: Fit, tokens: slice, limit: float
) -> Float[Tensor, "token reader d"]:
    """Return each reader's input up to its scale, or NaN where the sources do not tell it."""
    coefficient = fit.coefficient[tokens].to(sources)
    is_zero = (fit.source_norm[tokens] == 0).to(sources.device)
    mix = coefficient.masked_fill(is_zero[:, None], 0) @ sources.nan_to_num(0, 0, 0)
    is_explained = (fit.unexplained[tokens] <= limit).to(sources.device)
    return mix.masked_fill(~is_explained[..., None], math.nan)


def _of_chunk(
    sources: Float[Tensor, "token source d"],
    readers: Float[Tensor, "token reader d"],
    own: Tensor,
    has_scale: Bool[Tensor, "token reader"],
) -> dict[str, Tensor]:
    """Measure some tokens. The two tensors of vectors are used up."""
    stride = math.ceil(readers.shape[-1] / MEDIAN_CHANNELS)
    median = readers[..., ::stride].abs().median(dim=-1).values
    source_length, reader_length = sources.norm(dim=-1), readers.norm(dim=-1)
    # A length that overflows must not turn its vector into zeros.
    sources /= source_length.nan_to_num(math.nan, math.nan)[..., None]
    readers /= reader_length.nan_to_num(math.nan, math.nan)[..., None]
    has_reader = own >= 0
    ratio = source_length / reader_length[:, own]
    return {
        "source_cosine": (sources @ sources.mT).clamp_(-1, 1),
        "reader_cosine": (readers @ readers.mT).clamp_(-1, 1),
        "write_ratio": ratio.masked_fill(~(has_reader & has_scale[:, own]), math.nan),
        "write_cosine": (sources * readers[:, own]).sum(dim=-1).masked_fill(~has_reader, math.nan),
        "typical_input": median.masked_fill(~has_scale, math.nan),
    }
