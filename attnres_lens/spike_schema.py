"""What `spikes=True` adds to a run: its groups, and every name in them with its definition."""

from attnres_lens.schema import Definition

#: The groups with a row for every step, with a row for every `STRETCH` of those, and with the records of spikes.
STEPS, PEAKS, SPIKES = "steps", "steps-peaks", "spikes"
STRETCH = 512

#: The parts of a model are its sources and these two.
HEAD, OTHER = "head", "other"
#: Where a spike began if no weights are to blame.
BATCH = "batch"

#: How many of a spike's sequences and tokens are kept, and how many tokens of such a sequence.
WORST_SEQUENCES, WORST_TOKENS, SEQUENCE_TOKENS = 4, 16, 512

PART = Definition(("part",), "part", "Each source, the head, and all other parameters, such as norms and queries.")

#: In these, a value that was not finite is stored as infinity. NaN means that it is not known.
OF_STEPS = {
    "loss": Definition((), "loss", "The step's loss, as logged or as the model returned it; the mean over ranks."),
    "grad_norm": Definition(
        ("part",), "norm of the gradient", "L2 norm over the part's parameters; unscaled, before clipping."
    ),
    "model_grad_norm": Definition((), "norm of the whole gradient", "The root of the sum of the parts' squares."),
    "update_ratio": Definition(
        ("part",), "size of the update", "‖w' − w‖ / ‖w‖ from this step's weights w to the next step's, on a sample."
    ),
    "update_jump": Definition(
        (), "jump of the update", "The most, over the parts, by which an update exceeds that part's 8 updates before."
    ),
}

#: What a spike's record has beside the variables of any record.
OF_SPIKES = {
    "trigger": Definition((), "trigger", "What set the record off: loss, gradient or non_finite."),
    "worst_sequence": Definition(("sequence_rank",), "sequence", "Its row in the step's batch; −1 in an unused slot."),
    "worst_sequence_loss": Definition(("sequence_rank",), "loss of the sequence", "The mean over its tokens."),
    "worst_sequence_text": Definition(
        ("sequence_rank",), "text of the sequence", f"Its first {SEQUENCE_TOKENS} tokens; ids without a tokenizer."
    ),
    "worst_token_loss": Definition(("token_rank",), "loss of the token", "The cross-entropy of predicting it."),
    "worst_token_sequence": Definition(("token_rank",), "sequence of the token", "Its row in the step's batch."),
    "worst_token_position": Definition(("token_rank",), "position", "The column whose output was to predict it."),
    "worst_token_text": Definition(("token_rank",), "text of the token", "Its id without a tokenizer."),
}
