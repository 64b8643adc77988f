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
MARKED_LOSS = LOSS.adding("A ring marks a spike: click it to see where it began.")
EVIDENCE = Section(
    "Where it began",
    "A blue cell is a part whose gradient or update is far above its own level before. Weights that are to blame jump "
    "first, and the loss follows a step later. A red frame marks the part in which it began.",
)
EVIDENCE_OF_LOSS = Section("The steps around it", "This run did not watch every step, so it has only the loss.")
BATCH = Section("Its batch", "The sequences with the highest loss, from a replay before the optimizer moved.")
EVERY_STEP = Section(
    "Every step",
    "Each part's gradient and update over its recent level. A column has the greatest value of its steps, so one wild "
    "step still shows.",
)
SCALARS = Section("Logged scalars", "All that the chosen runs logged. Long curves are thinned so that spikes survive.")
AUDIT = Section(
    "Audit", "The model's residual scheme, and its departures from the paper. It is of the code, not of the weights."
)
WIRING = Section(
    "Wiring",
    "Where each source and each reader was measured, in the model's order. Unexplained is the share of a reader's "
    "input that the sources do not account for, in the last record. Green is within rounding.",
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
WRITES = Section(
    "What each sublayer writes",
    "How large its output is beside its own input, whether it amplifies (above 0) or erases (below) that input, and "
    "how much of it is left in the final state.",
)
#: By the quantity that each one shows.
GEOMETRY = {
    "reader_cosine": Section(
        "Likeness of inputs", "The cosine between each two readers' inputs. In a dark square, the stream hardly turns."
    ),
    "source_cosine": Section(
        "Likeness of outputs", "The cosine between each two sources. Blue ones write alike, and orange ones cancel."
    ),
    "angular_distance": Section(
        "Angular distance", "The angle, over π, by which a stretch of layers turns the stream. A pale one does little."
    ),
    "signed_share": Section(
        "Signed share", "How much of a reader's input each source makes up. One that later ones cancel is negative."
    ),
}
OUTLIERS = Section(
    "Outliers",
    "Each token's largest value, and its kurtosis over channels, which is 3 for normal values and nears the "
    "width if one channel dominates.",
)
MASSIVE = Section(
    "Massive activations", "Values in the stream that are above 100, and about a thousand times its median value."
)
LENS = Section(
    "Logit lens",
    "What the model would predict if it stopped at each reader. The lens is not trained, so a large distance may only "
    "mean that early layers use other directions. A band is a 95% interval over documents, or the range of seeds.",
)
POSITIONS = Section(
    "Profiles by position",
    "The first token, and then bins of later positions. A first token that stands apart can own a mean over all.",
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
