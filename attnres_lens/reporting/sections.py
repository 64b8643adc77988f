"""The titles and captions that the report and the dashboard share. They are plain text, and never a user's."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Section:
    """A heading, and the sentences below it that say how to read its figure."""

    title: str
    caption: str

    def adding(self, sentence: str) -> "Section":
        """Return the section with one more sentence in its caption."""
        return replace(self, caption=f"{self.caption} {sentence}".rstrip())


BANDS = "A band is the range over seeds."
SAME_TEXT = "Losses compare only on the same text and tokenizer."
NO_FINDINGS = (
    "None. The checks look for non-finite values, unexplained readers, runaway magnitudes, massive activations, "
    "loss spikes, gradient spikes, unread sources, collapsed readers, and weights that never left uniform."
)

CLAIMS = Section(
    "The paper's claims",
    "Those of “Attention Residuals” (arXiv:2603.15031), set against these runs at their last shared step.",
)
CLAIMS_TO_SCALE = Section(
    "The claims, to scale", "A claim holds if its whole bar is right of 0, and does not if all of it is left."
)
LOSS = Section("Loss", SAME_TEXT)
SPIKE = Section(
    "Loss spike",
    "The steps around this run's largest spike. A blue cell is a part whose gradient or update is far above its own "
    "level before. Weights that are to blame jump first, and the loss follows a step later.",
)
DYNAMICS = Section(
    "Training dynamics",
    "The paper's three panels. It claims that AttnRes lowers the loss, bounds outputs and evens out gradients. "
    + SAME_TEXT,
)
#: By the quantity that each one shows.
MATRICES = {
    "mixing": Section(
        "Depth mixing",
        "Each row is a reader, each column an earlier source, and the colour its mean coefficient. "
        "A standard residual is 1 everywhere.",
    ),
    "alpha": Section(
        "Alpha", "The mean softmax weight on each block, in the runs that have one. A row's blocks sum to 1."
    ),
    "contribution": Section(
        "Contribution",
        "Weight times size: what each source really adds to each reader's input. "
        "It compares across schemes, and is not causal.",
    ),
    "mixing_std": Section("Spread", "How much each weight varies from token to token. 0 is the same for every token."),
    "ratio_to_uniform": Section(
        "Ratio to uniform", "Each weight over what it would be with no preference. Blue is sought, orange is avoided."
    ),
}
METRICS_BY_DEPTH = Section(
    "Metrics by depth",
    "Read each line against its dotted twin, the value with no preference: "
    "a reader with more blocks has smaller weights.",
)
DEPTH_USE = Section(
    "Use of depth",
    "A model that uses its depth keeps turning the stream, and builds its final state all along the way. These are "
    "means over tokens, so a massive first token shows as a spike. None of them is causal: an ablation is.",
)
DILUTION = Section(
    "Dilution", "Under PreNorm dilution the stream grows with depth, and each new source counts for less in it."
)
GRADIENTS = Section(
    "Gradients",
    "How the learning signal is spread over depth, before clipping. Flat is even. An untied head, the norms and the "
    "queries have no depth: they count only in the whole model's norm, which older runs lack.",
)
STATISTIC = Section(
    "Statistic",
    "It is taken for each token: of each reader's input, of each sublayer's output, and of that output's gradient.",
)
OVER_TRAINING = Section(
    "Metrics over training",
    "A metric with a value at each depth is averaged over depth. Growth is the exponent of the stream's size against "
    "depth. An evenness of 1 is a flat gradient.",
)
DRIFT = Section("Drift", "How far the mixing has moved, and from when it stays near its last state.")
ABLATION = Section(
    "Ablation",
    "How the loss changes under each edit, with a 95% interval over sequences. Above 0, the model needs what was "
    "taken. Below rounding, a change is noise.",
)
LATER_EFFECTS = Section(
    "Effect on later sources",
    "How much each later output changes when one source is taken away. Later ones build on a source with a dark row.",
)
WEIGHT_AGAINST_EFFECT = Section("Weight against effect", "A large weight need not matter, and a small one may.")
