"""The values that pass between the stages: what is collected, merged and solved."""

from dataclasses import dataclass, field

from jaxtyping import Bool, Float, Int
from torch import Tensor

from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.solver import Fit


@dataclass(frozen=True)
class TokenValues:
    """The tokens that medians are taken over: all of them, padding included, until `merge` has to draw a sample."""

    key: Int[Tensor, " token"]
    real: Bool[Tensor, " token"]
    reader_ran: Bool[Tensor, "token reader"]
    """False where the pass skipped a layer, as LayerDrop does."""
    source_ran: Bool[Tensor, "token source"]
    statistics: dict[str, Float[Tensor, "token tap"]]
    """By the name of the record's variable. Those of the gradient are of ∂(the pass's loss)/∂v times the number of
    tokens in that loss."""
    loss_share: Float[Tensor, " token"]
    """The weight of its pass's loss over that number of tokens; 0 for padding, and if no gradient reached the pass."""


@dataclass(frozen=True)
class StatisticTotals:
    """What the mean, the maximum and the first token's value of one variable follow from."""

    total: Float[Tensor, " tap"]
    count: Int[Tensor, " tap"]
    first_total: Float[Tensor, " tap"]
    """Over the first real token of each document."""
    first_count: Int[Tensor, " tap"]
    largest: Float[Tensor, " tap"]


@dataclass(frozen=True)
class TokenTotals:
    """Sums and extremes over every real token. Their size does not depend on how many tokens there were."""

    n_real: Int[Tensor, ""]
    n_slots: int
    """With the padding."""
    n_with_gradient: Int[Tensor, ""]
    least_loss_share: Float[Tensor, ""]
    most_loss_share: Float[Tensor, ""]
    statistics: dict[str, StatisticTotals]
    """Those of the gradient are as if each token's gradient had been multiplied by its `loss_share`."""
    peak_channels: dict[str, Int[Tensor, " tap"]]
    """For "input", "output" and "output_grad", the channel that holds the largest absolute value."""


@dataclass(frozen=True)
class HeadValues:
    """What the output layer did with the sampled tokens."""

    predicted: Int[Tensor, " token"]
    logit: Float[Tensor, " token"]
    head_bias: Float[Tensor, " token"]
    head_row: Float[Tensor, "token d"]
    """The head's weights for the predicted token."""
    head_input: Float[Tensor, "token d"]
    norm_gain: Float[Tensor, "token d"]
    norm_bias: Float[Tensor, "token d"]


@dataclass(frozen=True)
class SampledVectors:
    """The whole vectors of the sampled tokens. Those of a layer that was skipped are zero."""

    sources: list[Float[Tensor, "token d"]]
    readers: list[Float[Tensor, "token d"]]
    weights: dict[int, Float[Tensor, "token block"]]
    """By reader, for those that report their own."""
    head: HeadValues | None = None


@dataclass(frozen=True)
class Solution:
    """What follows from the sampled vectors, which are no longer needed once it is there."""

    fit: Fit
    block_rms: Float[Tensor, "token source"] | None
    """Only for a model that normalises its blocks before it weighs them."""
    per_token: dict[str, Tensor]
    """Further variables of the record that lie along `token`, by name."""


@dataclass(frozen=True)
class Sample:
    """The tokens on which the mixing matrix is solved, in the order of their keys."""

    key: Int[Tensor, " token"]
    token_id: Int[Tensor, " token"]
    position: Int[Tensor, " token"]
    sequence: Int[Tensor, " token"]
    reader_ran: Bool[Tensor, "token reader"]
    vectors: SampledVectors | None
    """Until it is solved."""
    solution: Solution | None = None


@dataclass(frozen=True)
class Measurement:
    """Everything that hooks saw of some tokens: of one forward pass, or of many that were merged."""

    wiring: Wiring
    tokens: TokenValues
    totals: TokenTotals
    sample: Sample
    n_sequences: Int[Tensor, ""]
    n_seen: list[int] | None
    """How many sources are made before each reader; None if every pass skipped a layer."""
    width: int
    dtypes: frozenset
    """Of the readers and sources. The coarsest sets what rounding can leave unexplained."""
    masked: bool
    total_loss_weight: float
    """The record's loss is the weighted sum of its passes' losses, divided by this."""
    failed_statistics: dict[str, str] = field(default_factory=dict)
    """What went wrong with a user's statistic, by its name."""
    has_unsummed_gradients: bool = False
    """Whether ranks held only summands of some source's gradient, whose statistics are therefore NaN."""
