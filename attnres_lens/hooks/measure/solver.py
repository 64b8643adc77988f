"""Each token's mixing matrix, by least squares: the M with `h = Σ M_i v_i`, and how well it is known.

All readers share one Gram matrix and one Cholesky factor, since each reader's problem is a leading block of it.
Nothing here waits for the device.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
    """The most that rounding alone leaves unexplained. It grows as a random walk over a long sum."""
    return max(_ROUNDING.get(dtype, _ROUNDING[torch.bfloat16]) for dtype in dtypes) * math.sqrt(max(1, n_sources / 64))


@dataclass(frozen=True)
class Fit:
    coefficient: Float[Tensor, "token reader source"]
    """NaN where it cannot be known; 0 where the source comes after the reader."""
    error: Float[Tensor, "token reader source"]
    unexplained: Float[Tensor, "token reader"]
    finite: Bool[Tensor, "token reader"]
    """Whether the reader and all that it sees are finite."""
    reader_norm: Float[Tensor, "token reader"]
    source_norm: Float[Tensor, "token source"]


def solve(
    sources: Sequence[Float[Tensor, "token d"]],
    readers: Sequence[Float[Tensor, "token d"]],
    n_seen: Sequence[int],
    reported: Mapping[int, Float[Tensor, "token seen"]] | None = None,
    normed: Sequence[bool] = (),
) -> Fit:
    """Explain reader r by the first `n_seen[r]` sources, in float64. Rows in `reported` are checked, not solved."""
    device = torch.device("cpu") if sources[0].device.type == "mps" else sources[0].device  # it has no float64
    n_tokens = len(sources[0])
    seen = torch.tensor(n_seen).to(device, non_blocking=True)
    hidden = torch.tensor(normed).to(device, non_blocking=True) if any(normed) else None
    results: dict[str, Tensor] = {}
    stride = max(4, (CPU_CHUNK if device.type == "cpu" else DEVICE_CHUNK) // (len(sources) * sources[0].shape[1]))
    for start in range(0, n_tokens, stride):
        rows = slice(start, start + stride)
        v, h = (torch.stack([it[rows].to(device) for it in group], dim=1).double() for group in (sources, readers))
        given = {reader: weights[rows].to(device) for reader, weights in (reported or {}).items()}
        for name, value in vars(_solve_chunk(v, h, seen, given, hidden)).items():
            if not start:
                results[name] = value.new_empty(n_tokens, *value.shape[1:])
            results[name][rows] = value
    return Fit(**results)


@dataclass(frozen=True)
class FitOfHeads(Fit):
    part_norm: Float[Tensor, "token reader source"]
    """‖M_i v_i‖, which the heads' mean coefficient does not tell."""


def check_heads(heads: int, sources: Sequence[Tensor], readers: Sequence[Tensor], *rest: Any) -> FitOfHeads:
    """As `solve`, for weights reported per group of channels. Each group is checked; coefficients are their mean."""
    sources, readers = ([it.reshape(len(it) * heads, -1) for it in group] for group in (sources, readers))
    fit = solve(sources, readers, *rest)
    by = {name: it.unflatten(0, (-1, heads)) for name, it in vars(fit).items()}
    reader_norm = by["reader_norm"].norm(dim=1)
    return FitOfHeads(
        by["coefficient"].mean(dim=1),
        by["error"].mean(dim=1),
        (by["unexplained"] * by["reader_norm"]).norm(dim=1) / reader_norm.clamp(min=TINY),
        by["finite"].all(dim=1),
        reader_norm,
        by["source_norm"].norm(dim=1),
        (by["coefficient"] * by["source_norm"][:, :, None]).norm(dim=1),
    )


def _solve_chunk(v: Tensor, h: Tensor, seen: Tensor, given: Mapping[int, Tensor], normed: Tensor | None) -> Fit:
    source_norm, reader_norm = v.norm(dim=-1), h.norm(dim=-1)
    finite = reader_norm.isfinite() & (source_norm.isfinite().cumprod(dim=1)[:, seen - 1] > 0)
    # A source that diverged must not spoil the readers before it.
    v, h = v.nan_to_num_(0, 0, 0), h.nan_to_num_(0, 0, 0)
    raw = v
    if normed is not None:  # a LayerNorm took the mean out; taking it out everywhere keeps every linear relation
        v, h = v - v.mean(dim=-1, keepdim=True), h - h.mean(dim=-1, keepdim=True)

    coefficient = v.new_zeros(len(v), h.shape[1], v.shape[1])
    error = torch.zeros_like(coefficient)
    solvable = min(v.shape[1], v.shape[2] - SPARE_CHANNELS)
    visible = torch.arange(v.shape[1], device=v.device) < seen[:, None]
    solved = seen <= solvable
    error.masked_fill_(visible, math.inf)
    if len(given) < h.shape[1] and solvable > 0:
        coefficient[..., :solvable], error[..., :solvable] = _least_squares(
            v[:, :solvable], h, seen.clamp(max=solvable)
        )
        error.masked_fill_(visible & ~solved[:, None], math.inf)
    for reader, weights in given.items():
        coefficient[:, reader, : weights.shape[1]] = weights
        error[:, reader] = 0
        solved[reader].fill_(True)

    unexplained = torch.baddbmm(h, coefficient, v, alpha=-1).norm(dim=-1) / h.norm(dim=-1).clamp(min=TINY)
    if normed is not None:
        reader_norm = torch.where(normed, (coefficient @ raw).norm(dim=-1), reader_norm)
    largest = coefficient.abs().masked_fill(error.isinf(), 0).amax(dim=-1, keepdim=True)
    known = (error <= MAX_RELATIVE_ERROR * largest) & finite[..., None]
    return Fit(
        coefficient.masked_fill(visible & ~known, math.nan),
        error.masked_fill(error.isinf() | ~finite[..., None], math.nan),
        unexplained.masked_fill(~(finite & solved), math.nan),
        finite,
        reader_norm,
        source_norm,
    )


def _least_squares(v: Tensor, h: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Coefficients and standard errors as [token, reader, source]; the error is infinite where nothing can be known."""
    # Rounding noise follows the few huge channels, so those count for less.
    energy = v.square().sum(dim=1, keepdim=True)
    energy = energy + 0.01 * energy.sort(dim=-1).values[..., energy.shape[-1] // 2, None]
    weight = torch.where(energy > 0, energy, 1).rsqrt()
    unit, h = v * weight, h * weight
    length = unit.norm(dim=-1)
    length = torch.where(length > 0, length, 1)
    unit /= length[..., None]

    identity = torch.eye(v.shape[1], dtype=v.dtype, device=v.device)
    factor, _ = torch.linalg.cholesky_ex(unit @ unit.mT + RIDGE * identity)
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
    visible = torch.arange(v.shape[1], device=v.device) < seen[:, None]
    coefficient = ((h @ unit.mT @ inverse.mT) * visible) @ inverse
    inflation = inverse.square().cumsum(dim=1)[:, seen - 1]  # G⁻¹ᵢᵢ of each reader's leading block

    # The weights cannot even out the noise for every reader at once. So it is also estimated on the channels where
    # each source lies, as a sandwich estimator would, and the larger estimate counts.
    squares = torch.baddbmm(h, coefficient, unit, alpha=-1).square_()
    own = (inverse @ unit).square_()
    leverage = own.cumsum(dim=1)[:, seen - 1]  # the share of a channel's noise that the fit has absorbed
    local = (squares / (1 - leverage).clamp_(min=0.01)) @ own.mT
    noise = torch.maximum(local, (squares.sum(dim=-1) / (v.shape[2] - seen))[..., None]).sqrt()
    # The second term bounds the ridge's own pull, which is all the error there is when a fit is exact.
    error = noise * inflation.sqrt() + RIDGE * inflation * coefficient.norm(dim=-1, keepdim=True)
    return coefficient / length[:, None], (error / length[:, None]).masked_fill(~(inflation <= MAX_INFLATION), math.inf)
