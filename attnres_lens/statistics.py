"""The table of statistics. To add one, add a row to `STATISTICS`.

A statistic gives one number for each token's vector. It is taken at three sites, and so makes three variables:
`input_NAME`, `output_NAME` and `output_grad_NAME`. Measuring, merging, the store, analysis, figures and the dashboard
all follow from this table.

Reading a run must not wait for torch, so the functions here use only a tensor's own methods.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Statistic:
    """One row of the table."""

    label: str
    """How it is written in a sentence, such as "RMS"."""
    function: Callable[["Tensor"], Any]
    """Maps `[token, d]`, in at least float32, to `[token]`."""
    part: str | None = None
    """Rows that share their work have one function, which returns a dict. This is the row's key in it."""


def rms(vectors: "Tensor") -> "Tensor":
    """Return each vector's root mean square."""
    return vectors.norm(dim=-1) / vectors.shape[-1] ** 0.5


def outliers(vectors: "Tensor") -> dict[str, "Tensor"]:
    """Return each vector's largest absolute value, its centred kurtosis, and whether it has one.

    A constant vector has no kurtosis, and gets 0. The gradient at a sequence's last token is such a vector.
    """
    width = vectors.shape[-1]
    peak = vectors.amax(dim=-1, keepdim=True).abs_().maximum(vectors.amin(dim=-1, keepdim=True).abs_())
    # Dividing by the peak keeps the fourth powers inside float32's range.
    squares = (vectors - vectors.mean(dim=-1, keepdim=True)).div_(peak).square_()
    total = squares.sum(dim=-1)
    is_constant = (peak[..., 0] == 0) | (total == 0)
    kurtosis = width * (squares.norm(dim=-1) / total).square()
    return {
        "absmax": peak[..., 0],
        "kurtosis": kurtosis.masked_fill(is_constant, 0),
        "has_kurtosis": (~is_constant).to(vectors.dtype),
    }


STATISTICS: dict[str, Statistic] = {
    "rms": Statistic("RMS", rms),
    "absmax": Statistic("largest absolute value", outliers, "absmax"),
    "kurtosis": Statistic("kurtosis", outliers, "kurtosis"),
}

#: These are collected like the rows above, but make no variables of their own. A user's statistic has no such name.
HAS_KURTOSIS = "has a kurtosis"
SIDE_STATISTICS: dict[str, Statistic] = {HAS_KURTOSIS: Statistic(HAS_KURTOSIS, outliers, "has_kurtosis")}
