"""The table of statistics. To add one, add a row to `STATISTICS`.

A statistic gives one number for each token's vector. It is taken at three sites, and so makes three variables:
`input_NAME`, `output_NAME` and `output_grad_NAME`. Measuring, merging, the store, analysis, figures and the dashboard
all follow from this table.

Reading a run must not wait for torch, so the functions here use only a tensor's own methods.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Statistic:
    """One row of the table."""

    label: str
    """How it is written in a sentence, such as "RMS"."""
    function: Callable[["Tensor"], "Tensor"]
    """Maps `[token, d]`, in at least float32, to `[token]`."""


def rms(vectors: "Tensor") -> "Tensor":
    """Return each vector's root mean square."""
    return vectors.norm(dim=-1) / vectors.shape[-1] ** 0.5


STATISTICS: dict[str, Statistic] = {
    "rms": Statistic("RMS", rms),
}
