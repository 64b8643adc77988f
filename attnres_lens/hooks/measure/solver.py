"""Each token's mixing matrix, by least squares: the M with `h = Σ M_i v_i`, and how well it is known.

All readers share one Gram matrix and one Cholesky factor, since each reader's problem is a leading block of it.
Nothing here waits for the device.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from attnres_lens.schema import SPARE_CHANNELS

# Source values solved at once: on a CPU few enough to stay in cache, elsewhere enough to outweigh launching kernels.
CPU_CHUNK, DEVICE_CHUNK = 2**18, 2**22
RIDGE = 1e-12  # one zero source would otherwise make the whole Gram matrix singular
MAX_INFLATION = 1e10  # of G⁻¹ᵢᵢ: beyond it a source is zero, or a mix of the others
MAX_RELATIVE_ERROR = 0.1  # of a standard error over the row's largest coefficient
TINY = torch.finfo(torch.float64).tiny

_ROUNDING = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-5}


def rounding_limit(dtypes: set[torch.dtype], n_sources: int = 1) -> float:
    """Return the most that rounding alone leaves unexplained. It grows as a random walk over a long sum."""
    coarsest = max(_ROUNDING.get(dtype, _ROUNDING[torch.bfloat16]) for dtype in dtypes)
    return coarsest * math.sqrt(max(1, n_sources / 64))


@dataclass(frozen=True)
class Fit:
    """The mixing matrix of each token, and how far it can be trusted."""

    coefficient: Float[Tensor, "token reader source"]
    """NaN where it cannot be known; 0 where the source comes after the reader."""
    error: Float[Tensor, "token reader source"]
    """The coefficient's standard error."""
    unexplained: Float[Tensor, "token reader"]
    finite: Bool[Tensor, "token reader"]
    """Whether the reader and all that it sees are finite."""
    reader_norm: Float[Tensor, "token reader"]
    source_norm: Float[Tensor, "token source"]
    part_along: Float[Tensor, "token reader source"]
    """⟨M_i v_i, h⟩ / ‖h‖², with the carried source in place of M_i v_i where there is one. NaN where M_i is."""


@dataclass(frozen=True)
class FitOfHeads(Fit):
    """The fit of a model whose groups of channels have weights of their own. Coefficients are the groups' mean."""

    part_norm: Float[Tensor, "token reader source"]
    """‖M_i v_i‖, which the mean coefficient does not tell."""


def solve(
    sources: Sequence[Float[Tensor, "token d"]],
    readers: Sequence[Float[Tensor, "token d"]],
    n_seen: Sequence[int],
    reported: Mapping[int, Float[Tensor, "token seen"]] | None = None,
    normed: Sequence[bool] = (),
) -> Fit:
    """Explain each reader as a weighted sum of the sources before it, in float64.

    Args:
        sources: In the order in which they are made.
        readers: Without the gain and bias of any norm that hides them.
        n_seen: How many of the sources are made before each reader.
        reported: By a reader's number, the coefficients that the model reports. Those are checked, not solved for.
        normed: Whether each reader is seen only after a norm, so that its scale and mean are lost.
    """
    device = torch.device("cpu") if sources[0].device.type == "mps" else sources[0].device  # it has no float64
    n_tokens, width = sources[0].shape
    seen = torch.tensor(n_seen).to(device, non_blocking=True)
    hidden = torch.tensor(normed).to(device, non_blocking=True) if any(normed) else None
    fields: dict[str, Tensor] = {}
    for tokens in token_chunks(n_tokens, len(sources) * width, device):
        source_chunk, reader_chunk = (
            torch.stack([vectors[tokens].to(device) for vectors in group], dim=1).double()
            for group in (sources, readers)
        )
        given = {reader: weights[tokens].to(device) for reader, weights in (reported or {}).items()}
        for name, values in vars(_solve_chunk(source_chunk, reader_chunk, seen, given, hidden)).items():
            if name not in fields:
                fields[name] = values.new_empty(n_tokens, *values.shape[1:])
            fields[name][tokens] = values
    return Fit(**fields)


def token_chunks(n_tokens: int, values_per_token: int, device: torch.device) -> Iterator[slice]:
    """Split the tokens into as many as are best solved at once."""
    stride = max(4, (CPU_CHUNK if device.type == "cpu" else DEVICE_CHUNK) // values_per_token)
    return (slice(start, start + stride) for start in range(0, n_tokens, stride))


def check_heads(
    heads: int,
    sources: Sequence[Tensor],
    readers: Sequence[Tensor],
    n_seen: Sequence[int],
    reported: Mapping[int, Float[Tensor, "token_and_head seen"]] | None = None,
    normed: Sequence[bool] = (),
) -> FitOfHeads:
    """Do as `solve` does, for weights that are reported for each of `heads` equal groups of channels."""
    sources = [source.reshape(len(source) * heads, -1) for source in sources]
    readers = [reader.reshape(len(reader) * heads, -1) for reader in readers]
    flat = solve(sources, readers, n_seen, reported, normed)
    by_head = Fit(**{name: values.unflatten(0, (-1, heads)) for name, values in vars(flat).items()})
    reader_norm = by_head.reader_norm.norm(dim=1)
    head_share = by_head.reader_norm / reader_norm[:, None].clamp(min=TINY)
    return FitOfHeads(
        coefficient=by_head.coefficient.mean(dim=1),
        error=by_head.error.mean(dim=1),
        unexplained=(by_head.unexplained * head_share).norm(dim=1),
        finite=by_head.finite.all(dim=1),
        reader_norm=reader_norm,
        source_norm=by_head.source_norm.norm(dim=1),
        part_along=(by_head.part_along * head_share[..., None].square()).sum(dim=1),
        part_norm=(by_head.coefficient * by_head.source_norm[:, :, None]).norm(dim=1),
    )


def _solve_chunk(
    sources: Float[Tensor, "token source d"],
    readers: Float[Tensor, "token reader d"],
    seen: Tensor,
    given: Mapping[int, Tensor],
    normed: Tensor | None,
) -> Fit:
    n_tokens, n_sources, width = sources.shape
    source_norm, reader_norm = sources.norm(dim=-1), readers.norm(dim=-1)
    finite_so_far = source_norm.isfinite().cumprod(dim=1) > 0
    finite = reader_norm.isfinite() & finite_so_far[:, seen - 1]
    # A source that diverged must not spoil the readers before it.
    whole_sources, whole_readers = sources.nan_to_num_(0, 0, 0), readers.nan_to_num_(0, 0, 0)
    if normed is not None:  # a LayerNorm took the mean out; taking it out everywhere keeps every linear relation
        sources = sources - sources.mean(dim=-1, keepdim=True)
        readers = readers - readers.mean(dim=-1, keepdim=True)

    coefficient = sources.new_zeros(n_tokens, len(seen), n_sources)
    error = torch.zeros_like(coefficient)
    solvable = min(n_sources, width - SPARE_CHANNELS)
    visible = torch.arange(n_sources, device=sources.device) < seen[:, None]
    solved = seen <= solvable
    error.masked_fill_(visible, math.inf)
    if len(given) < len(seen) and solvable > 0:
        solution = least_squares(sources[:, :solvable], readers, seen.clamp(max=solvable))
        coefficient[..., :solvable], error[..., :solvable] = solution
        error.masked_fill_(visible & ~solved[:, None], math.inf)
    for reader, weights in given.items():
        coefficient[:, reader, : weights.shape[1]] = weights
        error[:, reader] = 0
        solved[reader].fill_(True)

    rest = torch.baddbmm(readers, coefficient, sources, alpha=-1)
    unexplained = rest.norm(dim=-1) / readers.norm(dim=-1).clamp(min=TINY)
    if normed is not None:  # what went into the norm is rebuilt from the sources
        whole_readers = torch.where(normed[:, None], coefficient @ whole_sources, whole_readers)
        reader_norm = torch.where(normed, whole_readers.norm(dim=-1), reader_norm)
    part_along = coefficient * (whole_readers @ whole_sources.mT) / reader_norm[..., None].square().clamp(min=TINY)
    largest = coefficient.abs().masked_fill(error.isinf(), 0).amax(dim=-1, keepdim=True)
    known = (error <= MAX_RELATIVE_ERROR * largest) & finite[..., None]
    return Fit(
        coefficient=coefficient.masked_fill(visible & ~known, math.nan),
        error=error.masked_fill(error.isinf() | ~finite[..., None], math.nan),
        unexplained=unexplained.masked_fill(~(finite & solved), math.nan),
        finite=finite,
        reader_norm=reader_norm,
        source_norm=source_norm,
        part_along=part_along.masked_fill(visible & ~known, math.nan),
    )


def least_squares(
    sources: Float[Tensor, "token source d"], readers: Float[Tensor, "token reader d"], seen: Tensor
) -> tuple[Float[Tensor, "token reader source"], Float[Tensor, "token reader source"]]:
    """Return the coefficients of each reader's first `seen` sources, and their standard errors.

    The error is infinite where nothing can be known: for a source that is zero, or a mix of the others.
    """
    _, n_sources, width = sources.shape
    # Rounding noise follows the few huge channels, so those count for less.
    energy = sources.square().sum(dim=1, keepdim=True)
    median_energy = energy.sort(dim=-1).values[..., width // 2, None]
    energy = energy + 0.01 * median_energy
    channel_weight = torch.where(energy > 0, energy, 1).rsqrt()
    unit, readers = sources * channel_weight, readers * channel_weight
    length = unit.norm(dim=-1)
    length = torch.where(length > 0, length, 1)
    unit /= length[..., None]

    identity = torch.eye(n_sources, dtype=sources.dtype, device=sources.device)
    factor, _ = torch.linalg.cholesky_ex(unit @ unit.mT + RIDGE * identity)
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
    visible = torch.arange(n_sources, device=sources.device) < seen[:, None]
    coefficient = ((readers @ unit.mT @ inverse.mT) * visible) @ inverse
    inflation = inverse.square().cumsum(dim=1)[:, seen - 1]  # G⁻¹ᵢᵢ of each reader's leading block

    # The weights cannot even out the noise for every reader at once. So it is also estimated on the channels where
    # each source lies, as a sandwich estimator would, and the larger estimate counts.
    squared_rest = torch.baddbmm(readers, coefficient, unit, alpha=-1).square_()
    channel_share = (inverse @ unit).square_()
    leverage = channel_share.cumsum(dim=1)[:, seen - 1]  # the share of a channel's noise that the fit has absorbed
    local_variance = (squared_rest / (1 - leverage).clamp_(min=0.01)) @ channel_share.mT
    overall_variance = squared_rest.sum(dim=-1) / (width - seen)
    noise = torch.maximum(local_variance, overall_variance[..., None]).sqrt()
    # The second term bounds the ridge's own pull, which is all the error there is when a fit is exact.
    error = noise * inflation.sqrt() + RIDGE * inflation * coefficient.norm(dim=-1, keepdim=True)
    error = (error / length[:, None]).masked_fill(~(inflation <= MAX_INFLATION), math.inf)
    return coefficient / length[:, None], error
