"""All that one record is made from, as it leaves the device."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.measure.corpus_totals import CorpusTotals
from attnres_lens.hooks.measure.gradients import GradientNorms
from attnres_lens.hooks.measure.measurement import Measurement


@dataclass(frozen=True)
class MeasuredModel:
    """A solved measurement, with what was read from the parameters at the same time."""

    measurement: Measurement
    norms: GradientNorms
    queries: Float[Tensor, "reader channel"] | None
    loss: Float[Tensor, ""] | None = None
    totals: CorpusTotals | None = None
    """Of a corpus, and with `MeasureOptions.by_document`."""
