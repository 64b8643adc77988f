"""Every quantity by name: the variables that a run stores, and the metrics that follow from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType

import xarray as xr

from attnres_lens.analysis import dilution, layers, structure, weights
from attnres_lens.analysis.selection import Data, by_name, group
from attnres_lens.analysis.weights import ReaderWeights
from attnres_lens.schema import VARIABLES, Definition, interval_variables
from attnres_lens.statistics import STATISTICS

MetricValues = xr.DataArray | xr.Variable
Formula = Callable[[xr.Dataset], MetricValues | tuple[MetricValues, ...]]


@dataclass(frozen=True)
class Metric:
    """A quantity that is computed from stored variables."""

    definition: Definition
    formula: Formula
    """Gives the value, or the value and what it would be under uniform weights."""
    needs: tuple[tuple[str, ...], ...]
    """Sets of stored variables, of which the first that a run has is read."""


def _metric(dims: str, long_name: str, text: str, formula: Formula, needs: str) -> Metric:
    options = tuple(tuple(option.split()) for option in needs.split("|"))
    return Metric(Definition(tuple(dims.split()), long_name, text), formula, options)


def _of_weights(dims: str, long_name: str, text: str, formula: Callable[[ReaderWeights], xr.Variable]) -> Metric:
    def both(record: xr.Dataset) -> tuple[xr.Variable, xr.Variable]:
        measured = ReaderWeights.of(record)
        return formula(measured), formula(measured.uniform())

    return _metric(dims, long_name, text, both, "alpha | mixing")


METRICS: dict[str, Metric] = {
    "share": _of_weights(
        "reader source",
        "share of the mix",
        "Each source's coefficient over the sum of its row's, in absolute value. Uniform is the same in all schemes.",
        weights.share,
    ),
    "ratio_to_uniform": _of_weights(
        "reader source",
        "ratio to uniform",
        "The weight of the source's block over 1/n, for a reader of n blocks. 1 is no preference.",
        weights.ratio_to_uniform,
    ),
    "locality": _of_weights("reader", "locality", "The weight on the newest block.", weights.locality),
    "embedding_weight": _of_weights(
        "reader", "embedding weight", "The weight on the embedding.", weights.embedding_weight
    ),
    "far_skips": _of_weights(
        "reader", "far skips", "The weight on all blocks but the embedding and the newest two.", weights.far_skips
    ),
    "look_back": _of_weights(
        "reader",
        "look-back distance",
        "The mean distance to the sources, in sublayers and weighted by share. The newest is 1 away.",
        weights.look_back,
    ),
    "preference": _of_weights(
        "reader",
        "distance from uniform",
        "How much of the mean weight would have to move to make it uniform.",
        weights.preference,
    ),
    "sink": _of_weights(
        "source",
        "depth sink",
        "The mean ratio to uniform over the readers that see a newer block. Far above 1 is a sink.",
        weights.sink,
    ),
    "entropy": _metric(
        "reader", "entropy", "The mean of each token's entropy, in nats.", weights.entropy, "alpha alpha_entropy"
    ),
    "effective_blocks": _metric(
        "reader",
        "effective number of blocks",
        "exp(entropy): among how many blocks a token's weight is spread.",
        weights.effective_blocks,
        "alpha alpha_entropy",
    ),
    "token_entropy": _metric(
        "token reader", "entropy of alpha", "One token's entropy, in nats.", weights.token_entropy, "token_alpha"
    ),
    "token_dependence": _metric(
        "reader",
        "token dependence",
        "The weights' standard deviations over tokens, summed, over the sum of their absolute means. 0 is static.",
        weights.token_dependence,
        "alpha alpha_std | mixing mixing_std",
    ),
    "newest_contribution": _metric(
        "reader",
        "contribution of the newest source",
        "‖M v‖ / ‖h‖ of the latest source that can reach the reader. Under PreNorm dilution it falls with depth.",
        dilution.newest_contribution,
        "contribution",
    ),
    "embedding_contribution": _metric(
        "reader",
        "contribution of the embedding",
        "‖M v‖ / ‖h‖ of the embedding.",
        dilution.embedding_contribution,
        "contribution",
    ),
    "final_share": _metric(
        "source",
        "share of the final state",
        "The source's signed_share in the final reader.",
        layers.final_share,
        "signed_share",
    ),
    "block_influence": _metric(
        "layer",
        "block influence",
        "1 less the mean cosine between a layer's input and the next layer's. Near 0, the layer changes little.",
        layers.block_influence,
        "reader_cosine",
    ),
    "angular_distance": _metric(
        "layer span",
        "angular distance",
        "The arccosine, over π, of the mean cosine between a layer's input and the input `span` layers later.",
        layers.angular_distance,
        "reader_cosine",
    ),
    "growth": _metric(
        "stat",
        "growth of the stream",
        "The slope of ln(input_rms) against ln(sources so far). Summing independent, equal outputs gives 0.5.",
        dilution.growth,
        "input_rms",
    ),
    "block_growth": _metric(
        "stat",
        "growth of the block's sum",
        "The peak of block_rms in the later half of the sublayers over its peak in the earlier half. 1 is bounded.",
        dilution.block_growth,
        "block_rms",
    ),
    "gradient_evenness": _metric(
        "",
        "evenness of gradients",
        "mean(g)² / mean(g²) of param_grad_norm among sublayers of a kind, averaged over kinds. 1 is flat.",
        dilution.gradient_evenness,
        "param_grad_norm",
    ),
    "semiseparable_rank": _metric(
        "token",
        "semiseparable rank",
        "The largest rank of a submatrix inside one token's visible triangle, as far as it stands out from errors.",
        structure.semiseparable_rank,
        "token_mixing token_mixing_error",
    ),
    "query_norm": _metric(
        "reader", "norm of the query", "The L2 norm of the effective query.", structure.query_norm, "query"
    ),
    "query_similarity": _metric(
        "reader other_reader",
        "similarity of queries",
        "The cosine between two readers' effective queries; NaN for a zero query.",
        structure.query_similarity,
        "query",
    ),
}


def _interval_metrics(name: str, falls: bool) -> dict[str, Metric]:
    """Return the ends of the interval of a metric whose every value rises, or `falls`, with one stored mean."""
    metric = METRICS[name]
    ((needed,),) = metric.needs

    def of_end(end: str, record: xr.Dataset) -> MetricValues | tuple[MetricValues, ...]:
        return metric.formula(record.assign({needed: record.variables[end]}))

    ends = [f"{needed}_low", f"{needed}_high"][:: -1 if falls else 1]
    definitions = interval_variables(name, metric.definition).items()
    return {
        key: Metric(definition, partial(of_end, end), ((end,),))
        for (key, definition), end in zip(definitions, ends, strict=True)
    }


for _name in ("newest_contribution", "embedding_contribution", "final_share"):
    METRICS |= _interval_metrics(_name, falls=False)
for _name in ("block_influence", "angular_distance"):
    METRICS |= _interval_metrics(_name, falls=True)

#: The dimensions, name and definition of every built-in quantity that `measure` and `history` take.
QUANTITIES = MappingProxyType(VARIABLES | {name: metric.definition for name, metric in METRICS.items()})


def statistics_of(data: Data) -> dict[str, dict[str, Definition]]:
    """Return the variables of each statistic that any of these runs stores, by its name, with the user's own first.

    RMS is left out, since it has figures of its own. A user's statistic is known only from its variables' attributes.
    """
    found: dict[str, dict[str, Definition]] = {}
    for run in by_name(data).values():
        depth = group(run, "depth") or xr.Dataset()
        for name, variable in depth.variables.items():
            about = variable.attrs
            if about.get("statistic", "rms") != "rms":
                dims = tuple(str(dim) for dim in variable.dims if dim != "step")
                definition = Definition(dims, about["long_name"], about["definition"])
                found.setdefault(about["statistic"], {})[str(name)] = definition
    own_first = sorted(found, key=lambda statistic: statistic in STATISTICS)
    # A store lists variables by name, which would put the gradient before the output.
    return {statistic: dict(sorted(found[statistic].items(), key=lambda pair: len(pair[0]))) for statistic in own_first}


def is_sibling(name: str) -> bool:
    """Return whether a quantity only says more about another: an end of its interval, or its channel."""
    return name in QUANTITIES and name.endswith(("_low", "_high", "_channel"))


def quantities_of(data: Data) -> dict[str, Definition]:
    """Return what to offer in a menu: `QUANTITIES` without siblings, then the user's own statistics in these runs."""
    quantities = {name: definition for name, definition in QUANTITIES.items() if not is_sibling(name)}
    for variables in statistics_of(data).values():
        quantities = quantities | variables
    return quantities
