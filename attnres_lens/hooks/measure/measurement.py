"""The values that pass between the stages: what is collected, merged and solved."""

from dataclasses import dataclass, field

from jaxtyping import Bool, Float, Int
from torch import Tensor

from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.solver import Fit


@dataclass(frozen=True)
class TokenValues:
    """What is kept of every token, padding included."""

    real: Bool[Tensor, " token"]
    first: Bool[Tensor, " token"]
    """Whether it is the first real token of its document."""
    reader_ran: Bool[Tensor, "token reader"]
    """False where the pass skipped a layer, as LayerDrop does."""
    source_ran: Bool[Tensor, "token source"]
    statistics: dict[str, Float[Tensor, "token tap"]]
    """By the name of the record's variable."""
    pass_size: Int[Tensor, " token"]
    """The real tokens in its pass. Statistics of the gradient were taken of ∂(the pass's loss)/∂v times this."""
    loss_weight: Int[Tensor, " token"]
    """The weight of its pass's loss; 0 for padding, and if no gradient reached the pass."""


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
    sample: Sample
    n_sequences: Int[Tensor, ""]
    n_seen: list[int] | None
    """How many sources are made before each reader; None if every pass skipped a layer."""
    width: int
    dtypes: frozenset
    """Of the readers and sources. The coarsest sets what rounding can leave unexplained."""
    masked: bool
    total_loss_weight: int
    """The record's loss is the weighted sum of its passes' losses, divided by this."""
    failed_statistics: dict[str, str] = field(default_factory=dict)
    """What went wrong with a user's statistic, by its name."""
