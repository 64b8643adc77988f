"""What a record holds: every name, its dimensions and its definition, said once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, get_args

import numpy as np
import xarray as xr

from attnres_lens.statistics import STATISTICS

FORMAT_VERSION = 1

Stat = Literal["mean", "median", "max", "first"]
STATS: tuple[Stat, ...] = get_args(Stat)

AuditedScheme = Literal["standard", "scaled", "full", "block", "static", "postnorm", "channel_scaled", "other"]

EMBED = "embed"
FINAL = "final"

#: A stored ablation's group is named `ablation-BY-HOW`.
ABLATION_PREFIX = "ablation-"

#: With fewer channels than this left over after the sources, a fit has too few residuals to judge itself by.
SPARE_CHANNELS = 16

#: The most sources in a model, and the most values in tokens × readers × sources: while solving, and kept per token.
MAX_SOURCES, MAX_SOLVED, MAX_KEPT = 2049, 2**29, 2**27

#: A difference counts as real from this many standard errors.
SIGNIFICANT = 4

#: The first position in each bin of a profile by position: the first token apart, and then bins that double.
#: Every record has all of them, so that records of texts of any length can share a run.
POSITION_STARTS = (0, *(2**power for power in range(16)))

#: The means that `capture` gives an interval for, as `NAME_low` and `NAME_high`.
WITH_INTERVALS = (
    "contribution",
    "alpha",
    "alpha_max",
    "signed_share",
    "source_cosine",
    "reader_cosine",
    "write_ratio",
    "write_cosine",
)

#: What `capture` also gives by position, as `position_NAME`: from all tokens, and from the sampled ones.
MAGNITUDES_BY_POSITION = ("input_rms", "output_rms", "input_absmax", "output_absmax")
SAMPLED_BY_POSITION = ("contribution", "alpha", "write_ratio")


class Status(IntEnum):
    """Why a cell of the mixing matrix has a value, or has none."""

    MEASURED = 0
    NOT_VISIBLE = 1
    UNKNOWN = 2
    NOT_FINITE = 3


@dataclass(frozen=True)
class Definition:
    """A variable's dimensions, its name for people, and what it means."""

    dims: tuple[str, ...]
    long_name: str
    text: str

    @property
    def attrs(self) -> dict[str, str]:
        """The attributes that the variable carries."""
        return {"long_name": self.long_name, "definition": self.text}


def _define(dims: str, long_name: str, text: str) -> Definition:
    return Definition(tuple(dims.split()), long_name, text)


def statistic_variables(name: str, label: str) -> dict[str, Definition]:
    """Return the three variables that a statistic makes: of a reader's input, a source's output and its gradient."""
    return {
        f"input_{name}": _define(
            "reader stat",
            f"{label} of the reader's input",
            f"Per-token {label} of h, before the PreNorm; NaN where a norm hides it.",
        ),
        f"output_{name}": _define("source stat", f"{label} of the sublayer's output", f"Per-token {label} of v."),
        f"output_grad_{name}": _define(
            "source stat",
            f"{label} of the output's gradient",
            f"Per-token {label} of ∂loss/∂v for the step's mean loss, times n_tokens.",
        ),
    }


VARIABLES: dict[str, Definition] = {
    "mixing": _define("reader source", "mixing coefficient", "Mean over tokens of M, where h = Σ M_i v_i."),
    "mixing_std": _define(
        "reader source", "spread of mixing", "Standard deviation of M over tokens, with rounding noise taken out."
    ),
    "mixing_error": _define(
        "reader source",
        "standard error of mixing",
        "Median over tokens of the standard error of one token's coefficient; 0 where the model reports M.",
    ),
    "status": _define(
        "reader source",
        "status of mixing",
        "0 measured, 1 not visible to this reader, 2 cannot be known, 3 not finite.",
    ),
    "alpha": _define(
        "reader block",
        "depth-attention weight",
        "Mean over tokens of the softmax weight. An unfinished block uses its own column.",
    ),
    "alpha_std": _define(
        "reader block", "spread of alpha", "Standard deviation of alpha over tokens, with rounding noise taken out."
    ),
    "alpha_entropy": _define("reader", "entropy of alpha", "Mean over tokens of each token's entropy, in nats."),
    "contribution": _define("reader source", "contribution", "Mean over tokens of ‖M_i v_i‖ / ‖h‖."),
    "alpha_max": _define("reader", "largest weight", "Mean over tokens of each token's largest alpha."),
    "signed_share": _define(
        "reader source",
        "signed share",
        "Mean over tokens of ⟨M_i v_i, h⟩ / ‖h‖². A row sums to 1, less any biases; a cancelled source is negative.",
    ),
    "source_cosine": _define("source other_source", "cosine between outputs", "Mean over tokens of cos(v_i, v_j)."),
    "reader_cosine": _define("reader other_reader", "cosine between inputs", "Mean over tokens of cos(h_i, h_j)."),
    "write_ratio": _define(
        "source",
        "size of the write",
        "Mean over tokens of ‖v‖ / ‖h‖, where h is the sublayer's own input; NaN where a norm hides that.",
    ),
    "write_cosine": _define(
        "source", "direction of the write", "Mean over tokens of cos(v, h), where h is the sublayer's own input."
    ),
    "typical_input": _define(
        "reader",
        "typical value in the reader's input",
        "Median over tokens of the median absolute value of h, in up to 64 evenly spread channels.",
    ),
    "unexplained": _define("reader", "unexplained share", "Median over tokens of ‖h − Σ M_i v_i‖ / ‖h‖."),
    "unexplained_limit": _define(
        "reader", "limit of the unexplained share", "The most that rounding in the model's dtype can leave unexplained."
    ),
    **{
        variable: definition
        for name, statistic in STATISTICS.items()
        for variable, definition in statistic_variables(name, statistic.label).items()
    },
    **{
        f"{variable}_channel": Definition(
            definition.dims[:1],
            "channel of the largest value",
            f"The channel in which {variable} has its maximum. In a step of very many tokens, of those of the medians.",
        )
        for variable, definition in statistic_variables("absmax", "").items()
    },
    "block_rms": _define(
        "source stat",
        "RMS of the block's running sum",
        "Per-token RMS of the block's sum once this source is added; without blocks, of all sources so far.",
    ),
    "param_grad_norm": _define(
        "source",
        "norm of the parameters' gradient",
        "L2 norm over the sublayer's trainable parameters, without its PreNorm and depth query; unscaled, before "
        "clipping. Where source_tied is set, it includes the share of the parameters' other uses.",
    ),
    "train_grad_norm": _define(
        "source",
        "norm of the training gradient",
        "As param_grad_norm, but from .grad after the step's last backward pass, so always of the training batch.",
    ),
    "head_grad_norm": _define(
        "", "norm of the head's gradient", "As param_grad_norm, of the output layer. A tied head's is the embedding's."
    ),
    "model_grad_norm": _define(
        "", "norm of the whole gradient", "L2 norm over all trainable parameters, each counted once; before clipping."
    ),
    "train_head_grad_norm": _define(
        "", "norm of the head's training gradient", "As head_grad_norm, but always of the training batch."
    ),
    "train_model_grad_norm": _define(
        "", "norm of the whole training gradient", "As model_grad_norm, but always of the training batch."
    ),
    "query": _define("reader channel", "effective query", "The pseudo-query times its key norm's gain."),
    "query_grad_norm": _define("reader", "norm of the query's gradient", "L2 norm of ∂loss/∂(effective query)."),
    "loss": _define("", "loss", "The loss of these gradients, where known."),
    "n_tokens": _define("", "real tokens", "Tokens measured, without padding."),
    "n_solved": _define("", "sampled tokens", "Tokens on which M, and all that derives from it, was taken."),
    "position_n_tokens": _define("position", "real tokens, by position", "Tokens measured in each bin of positions."),
    "position_n_solved": _define("position", "sampled tokens, by position", "Sampled tokens in each bin of positions."),
    "tokens_seen": _define("", "tokens seen", "Tokens trained on before this step, where known."),
    "overflow": _define("", "loss-scale overflow", "Whether the scaled gradients overflowed at this step."),
    "fingerprint": _define("", "fingerprint of the weights", "Equal for equal weights. Not taken by the recorder."),
    "sample_fingerprint": _define(
        "", "fingerprint of a sample of the weights", "Of one value of each parameter. Equal for equal weights."
    ),
    "token_mixing": _define("token reader source", "mixing coefficient", "One token's M."),
    "token_mixing_error": _define(
        "token reader source", "standard error of mixing", "Standard error of one token's coefficient."
    ),
    "token_contribution": _define("token reader source", "contribution", "One token's ‖M_i v_i‖ / ‖h‖."),
    "token_alpha": _define("token reader block", "depth-attention weight", "One token's softmax weights."),
    "token_unexplained": _define("token reader", "unexplained share", "One token's ‖h − Σ M_i v_i‖ / ‖h‖."),
    "token_logit_share": _define(
        "token source",
        "direct share of the logit",
        "What M_i v_i in the final reader adds to the predicted token's logit, at the final norm's actual scale.",
    ),
    "token_logit_bias": _define("token", "bias in the logit", "What the biases of the final norm and the head add."),
    "token_logit": _define("token", "predicted logit", "The head's largest output: the shares plus the bias."),
    "token_predicted_id": _define("token", "predicted token id", "The token with that logit."),
    "token_predicted_text": _define("token", "predicted token", "That token as text; empty without a tokenizer."),
    "token_id": _define("token", "token id", "The token's id; −1 where the input has none."),
    "token_text": _define("token", "token text", "The token as text; empty without a tokenizer."),
    "token_kind": _define("token", "kind of token", "In an image: class, register or patch."),
    "token_row": _define("token", "row of the patch", "From the image's top; −1 for a token that is no patch."),
    "token_column": _define("token", "column of the patch", "From the image's left; −1 for a token that is no patch."),
    "token_position": _define("token", "position", "Place among its sequence's real tokens; −1 in an unused slot."),
    "token_sequence": _define("token", "sequence", "Which sequence of the step the token is in; −1 in an unused slot."),
}


def interval_variables(name: str, mean: Definition) -> dict[str, Definition]:
    """Return the two variables that hold the ends of a mean's interval."""
    text = f"Of a 95% interval over documents for {name}."
    return {
        f"{name}_low": Definition(mean.dims, f"{mean.long_name}, lower end", text),
        f"{name}_high": Definition(mean.dims, f"{mean.long_name}, upper end", text),
    }


def _by_position(name: str) -> Definition:
    whole = VARIABLES[name]
    dims = ("position", *(dim for dim in whole.dims if dim != "stat"))
    tokens = "sampled" if name in SAMPLED_BY_POSITION else "real"
    return Definition(dims, f"{whole.long_name}, by position", f"Mean of {name} over the {tokens} tokens in each bin.")


for _name in WITH_INTERVALS:
    VARIABLES |= interval_variables(_name, VARIABLES[_name])
VARIABLES |= {f"position_{name}": _by_position(name) for name in (*MAGNITUDES_BY_POSITION, *SAMPLED_BY_POSITION)}

#: The variables of an ablation. They lie along what was removed: sources, blocks, or readers and one of those.
ABLATION: dict[str, Definition] = {
    "loss_change": _define("", "change in loss", "The loss with the edit, less the loss without it."),
    "loss_change_low": _define("", "lower end of the change", "Of a 95% Student-t interval over sequences."),
    "loss_change_high": _define("", "upper end of the change", "Of a 95% Student-t interval over sequences."),
    "output_change": _define(
        "source other_source",
        "change in a later output",
        "Mean over tokens of ‖v′ − v‖ / ‖v‖ of other_source, where v′ is its output with source taken away.",
    ),
    "estimate": _define("", "first-order change in loss", "∂loss/∂h times the change in h, summed over tokens."),
    "weight": _define("", "mean weight", "Of what is removed, over tokens and over the readers that see it."),
    "loss": _define("", "loss", "Without any edit."),
    "rounding": _define(
        "", "change under an empty edit", "When every reader's input is rebuilt as Σ M_i v_i. Less than this is noise."
    ),
    "n_sequences": _define("", "sequences", "Those that the intervals rest on."),
}

#: The variables of `logit_lens`, where q is the prediction from a reader's input, and p the model's own.
LENS: dict[str, Definition] = {
    "kl": _define("reader", "divergence from the model's prediction", "Mean over tokens of Σ p ln(p / q), in nats."),
    "agreement": _define("reader", "agreement with the model", "The share of tokens at which q and p peak together."),
    "loss": _define("reader", "loss of the lens", "Mean of −ln q(target), in nats; NaN where there are no targets."),
}

#: The variables of `attribute`.
ATTRIBUTION: dict[str, Definition] = {
    "logit_share": _define(
        "sequence source",
        "direct share of the logit",
        "What M_i v_i in the final reader adds to the logit, with the norm's scale and any cap held at their values.",
    ),
    "logit_bias": _define("sequence", "bias in the logit", "What the biases of the norms and the head add."),
    "logit": _define(
        "sequence", "logit", "The model's logit of the target, less that of the contrast if there is one."
    ),
    "target_id": _define("sequence", "target", "The id of the token whose logit is split."),
    "contrast_id": _define("sequence", "contrast", "The id of the token whose logit is subtracted."),
}

COORDINATES: dict[str, Definition] = {
    "source": _define("source", "source", "The embedding, then each sublayer's output, in order of depth."),
    "source_kind": _define("source", "kind of source", "embed, attn, mlp, or another sublayer's own name."),
    "source_layer": _define("source", "layer of source", "Counted from 0; −1 for the embedding."),
    "source_block": _define("source", "block of source", "Empty where the model has no blocks."),
    "source_tied": _define(
        "source", "shared parameters", "Whether its parameters are also used elsewhere, as a tied embedding's are."
    ),
    "reader": _define("reader", "reader", "Each place where sources are mixed, in order of depth."),
    "reader_kind": _define("reader", "kind of reader", "attn, mlp, final, or another sublayer's own name."),
    "reader_layer": _define("reader", "layer of reader", "Counted from 0; the final reader follows the last layer."),
    "reader_depth": _define("reader", "depth of reader", "How many sublayers have run before it."),
    "reader_newest": _define("reader", "newest source", "The latest source that can reach it."),
    "reader_normed": _define(
        "reader",
        "seen only after a norm",
        "The norm hides its row's scale, which is set so that alpha sums to 1, or else M[reader, embed] is 1.",
    ),
    "n_visible": _define("reader", "visible blocks", "How many blocks it sees; without blocks, how many sources."),
    "other_source": _define("other_source", "other source", "The sources again, for a value of each pair."),
    "other_reader": _define("other_reader", "other reader", "The readers again, for a value of each pair."),
    "position": _define("position", "position", "A bin's first position. It reaches up to the next bin's."),
    "block": _define("block", "block", "Sources that are summed and weighed as one."),
    "stat": _define("stat", "statistic", "Over real tokens; first is the mean over each sequence's first token."),
}


def listed(names: Iterable[Any]) -> str:
    """Join names for a message, cut short if there are many."""
    labels = [str(name) for name in names]
    return ", ".join(labels if len(labels) <= 12 else [*labels[:9], f"… {labels[-1]} ({len(labels)} in all)"])


def make_record(
    values: Mapping[str, Any],
    coords: Mapping[str, Any],
    attrs: Mapping[str, Any],
    variables: Mapping[str, Definition] = VARIABLES,
) -> xr.Dataset:
    """Give plain arrays their dimensions and definitions. `variables` may add those of a user's statistics."""

    def label(arrays: Mapping[str, Any], definitions: Mapping[str, Definition]) -> dict[str, xr.Variable]:
        return {
            name: xr.Variable(definition.dims, np.asarray(arrays[name]), definition.attrs)
            for name, definition in definitions.items()
            if name in arrays
        }

    record = xr.Dataset(label(values, variables), label(coords, COORDINATES), dict(attrs))
    record["status"].attrs |= {
        "flag_values": [status.value for status in Status],
        "flag_meanings": " ".join(status.name.lower() for status in Status),
    }
    return record
