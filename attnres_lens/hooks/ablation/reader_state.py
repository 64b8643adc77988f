"""What one reader is about to get in an edited pass: its input, its sources, and the weights that mix them."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.core.blocks import running_sums, spans
from attnres_lens.hooks.core.wiring import Reader, Wiring
from attnres_lens.hooks.measure.solver import solve
from attnres_lens.schema import SIGNIFICANT

TokenVectors = Float[Tensor, "token d"]

#: A coefficient counts as a constant if at most this share of the tokens differs from its median.
MAX_DIFFERING_SHARE = 0.02


@dataclass(frozen=True)
class ReaderState:
    """One reader in one pass, on the real tokens.

    The weights are those of this very pass, since an edit before this reader may have changed them.
    """

    wiring: Wiring
    index: int
    seen: TokenVectors
    """The reader's input. If a norm hides that, it is the norm's output without its gain and bias."""
    sources: list[TokenVectors]
    """The sources that can reach the reader."""
    reported: Float[Tensor, "token head block"] | None
    """The reader's alpha, if a module of the model gives it."""

    @property
    def reader(self) -> Reader:
        return self.wiring.readers[self.index]

    @property
    def is_softmax(self) -> bool:
        return bool(self.wiring.softmax) and self.reader.softmax

    @property
    def has_choice(self) -> bool:
        """Whether the reader weighs several blocks by a softmax."""
        return self.is_softmax and len(self.blocks) > 1

    @property
    def input(self) -> TokenVectors:
        """The reader's input, which is rebuilt from the sources where a norm hides it."""
        return weighted_sum(self.mixing, self.sources) if self.reader.normed else self.seen

    @cached_property
    def blocks(self) -> list[TokenVectors]:
        """The values that a softmax weighs: each block's sum, normalised if the model does that."""
        sums_so_far = running_sums(self.sources, self._block_names)
        sums = [sums_so_far[span.stop - 1] for span in spans(self._block_names)]
        eps = self.wiring.value_eps
        if eps is None:
            return sums
        return [total * (total.square().mean(dim=-1, keepdim=True) + eps).rsqrt() for total in sums]

    @cached_property
    def alpha(self) -> Float[Tensor, "token head block"]:
        """Each block's weight.

        A solved alpha is NaN where one block has all the weight, to within the error. The proportions of the other
        blocks are then unknown, so they cannot be renormalised.
        """
        if self.reported is not None:
            return self.reported
        alpha, error = self._solve_for(self.blocks)
        total = alpha.sum(dim=-1, keepdim=True)
        if len(self.blocks) == 1:
            return alpha / total
        weight_of_others = total - alpha.amax(dim=-1, keepdim=True)
        is_unknown = weight_of_others < SIGNIFICANT * error.norm(dim=-1, keepdim=True)
        return (alpha / total).masked_fill(is_unknown, math.nan)

    @cached_property
    def mixing(self) -> Float[Tensor, "token head source"]:
        """Each source's coefficient, on the scale that a record uses."""
        if isinstance(self.reader.weights, int | float):
            return self.seen.new_full((len(self.seen), 1, len(self.sources)), self.reader.weights)
        if self.reported is not None and self.wiring.value_eps is None:
            members = spans(self._block_names)
            block_of_source = [block for block, span in enumerate(members) for _ in self.sources[span]]
            return self.reported[..., block_of_source]
        value, error = self._solve_for(self.sources)
        if self.reader.normed:
            # The norm hides the scale. A record takes alpha's sum as 1, or else the embedding's coefficient.
            scale = self._solve_for(self.blocks)[0].sum(dim=-1, keepdim=True) if self.is_softmax else value[..., :1]
            value, error = value / scale, error / scale.abs()
        is_zero = torch.stack([~source.any(dim=-1) for source in self.sources], dim=-1)[:, None]
        return _median_where_constant(value, error).masked_fill(is_zero & value.isnan(), 0)

    @cached_property
    def _block_names(self) -> list[str]:
        """Each source's block. In a model without blocks, every source is a block of its own."""
        names = self.wiring.blocks or [source.name for source in self.wiring.sources]
        return names[: len(self.sources)]

    def _solve_for(self, values: list[TokenVectors]) -> tuple[Tensor, Tensor]:
        """Return the coefficients of `values` in the reader's input, and their errors."""
        fit = solve(values, [self.seen], [len(values)], normed=[self.reader.normed])
        return fit.coefficient.to(self.seen), fit.error.to(self.seen)


def weighted_sum(weights: Float[Tensor, "token head value"], values: list[TokenVectors]) -> TokenVectors:
    """Return `Σ weights_i values_i`, where each head weighs its own group of channels."""
    n_heads = weights.shape[1]
    total = torch.zeros(())
    for weight, value in zip(weights.unbind(-1), values, strict=True):
        total = total + weight[..., None] * value.unflatten(-1, (n_heads, -1))
    return total.flatten(-2)


def _median_where_constant(value: Tensor, error: Tensor) -> Tensor:
    """Replace each coefficient that is the same on nearly all tokens by its median, which is more exact."""
    n_tokens = len(value)
    median = value.nanmedian(dim=0, keepdim=True).values
    n_differing = ((value - median).abs() > SIGNIFICANT * error).sum(dim=0)
    n_known = value.isfinite().sum(dim=0)
    is_constant = (n_differing <= MAX_DIFFERING_SHARE * n_tokens) & (2 * n_known > n_tokens)
    return torch.where(is_constant, median, value)
