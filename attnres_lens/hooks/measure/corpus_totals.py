"""What is added up pass by pass over a corpus, beside the measurement: magnitudes by position, peaks and gradients."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.gradients import GradientNorms, ParameterGradient, WiredParameters
from attnres_lens.hooks.measure.measurement import TokenValues
from attnres_lens.schema import MAGNITUDES_BY_POSITION, POSITION_STARTS


@dataclass(frozen=True)
class CorpusTotals:
    """Sums over every real token, on the host. Their size does not depend on the number of tokens."""

    n_tokens: Int[Tensor, " bin"]
    sums: dict[str, Float[Tensor, "bin tap"]]

    @classmethod
    def of(cls, tokens: TokenValues, position: Int[Tensor, " token"]) -> "CorpusTotals":
        """Sum up the tokens of one pass. This waits for the device."""
        starts = torch.tensor(POSITION_STARTS, device=position.device)
        bins = torch.bucketize(position[tokens.real], starts, right=True).cpu() - 1
        sums = {}
        for name in MAGNITUDES_BY_POSITION:
            values = tokens.statistics[name][tokens.real].cpu().double()
            sums[name] = values.new_zeros(len(starts), values.shape[1]).index_add_(0, bins, values)
        return cls(bins.bincount(minlength=len(starts)), sums)

    def joined(self, other: "CorpusTotals") -> "CorpusTotals":
        """Return the totals over the tokens of both."""
        return CorpusTotals(
            self.n_tokens + other.n_tokens,
            {name: sums + other.sums[name] for name, sums in self.sums.items()},
        )

    def variables(self, wiring: Wiring) -> dict[str, np.ndarray]:
        """Return the record's magnitudes by position. A bin without tokens is NaN."""
        variables = {"position_n_tokens": self.n_tokens.numpy()}
        for name, sums in self.sums.items():
            means = (sums / self.n_tokens[:, None]).numpy()
            if name.startswith("input_"):
                means[:, [reader.normed for reader in wiring.readers]] = np.nan
            variables[f"position_{name}"] = means
        return variables


class GradientSum:
    """The weighted mean of the parameters' gradients over several passes.

    Args:
        wired: The model's parameters.
        is_one_pass: Then only the norms are kept, and no second copy of the model.
    """

    def __init__(self, wired: WiredParameters, is_one_pass: bool) -> None:
        self._wired, self._is_one_pass = wired, is_one_pass
        self._totals: dict[Tensor, Tensor] = {}
        self.begin(1)

    def begin(self, weight: int) -> None:
        """Begin a try at a pass whose loss has this weight. What an earlier try has left is forgotten."""
        self._weight = weight
        self._scale: float | None = None
        self._reduced: dict[Tensor, ParameterGradient] = {}
        self._held: dict[Tensor, Tensor] = {}

    def take(self, parameter: Tensor, grad: Tensor, scale: float | None) -> None:
        """Take one gradient of the pass, which is `scale` times too large."""
        self._scale = scale
        if self._is_one_pass or scale is not None:
            self._reduced[parameter] = self._wired.reduce(parameter, grad, scale)
        if self._is_one_pass:
            return
        if scale is None:
            self._add(parameter, grad)
        else:  # the pass may yet overflow, and be run again
            self._held[parameter] = grad

    def has_overflowed(self) -> bool:
        """Return whether a pass with a loss scale must be run again. This waits for the device."""
        return bool(self._wired.norms(self._reduced, self._scale).overflow)

    def accept(self) -> None:
        """Count the latest try."""
        while self._held:
            self._add(*self._held.popitem())

    def _add(self, parameter: Tensor, grad: Tensor) -> None:
        # Half precision would lose a batch's gradient in the sum of a few hundred.
        dtype = torch.promote_types(grad.dtype, torch.float32)
        if parameter not in self._totals:
            self._totals[parameter] = torch.zeros_like(parameter, dtype=dtype, requires_grad=False)
        self._totals[parameter].add_(grad.detach(), alpha=self._weight / (self._scale or 1))

    def norms(self, total_weight: int) -> GradientNorms:
        """Return the norms of the mean gradient."""
        if self._is_one_pass:
            return self._wired.norms(self._reduced, self._scale)
        means = {parameter: total.div_(total_weight) for parameter, total in self._totals.items()}
        return self._wired.norms(
            {parameter: self._wired.reduce(parameter, means[parameter], None) for parameter in means}
        )
