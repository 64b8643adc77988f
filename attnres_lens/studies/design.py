"""What each run of a study says about the whole, so that a folder of runs is all that its table needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

#: What the loss is set against: the arms alone, compute, or the width per layer.
Against = Literal["arm", "compute", "aspect"]

#: What a study may quote from the paper, arm by arm.
PAPER_NUMBERS = ("loss", "exponent", "multiplier", "best_aspect")


@dataclass(frozen=True)
class Design:
    """The plan of a study: what is compared, where, and under which seeds."""

    arms: Sequence[str]
    """The first is the baseline."""
    points: Sequence[str]
    """The points of the grid, at each of which the arms are compared; one blank label if there is no grid."""
    seeds: Sequence[int]
    against: Against
    paper: Mapping[str, Mapping[str, float]]
