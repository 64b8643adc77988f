"""Finding a reader's query: the product of parameters that predicts its softmax weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from attnres_lens.hooks.core.blocks import spans
from attnres_lens.hooks.discovery.mixes import Mixes
from attnres_lens.hooks.discovery.stream_trace import StreamTrace
from attnres_lens.hooks.measure.rows import Weights

MAX_PAIRED = 8  # among more parameters than this, a gain is paired only with the vectors of its own module
QUERY_MARGIN = 0.03  # allows for another eps in the key norm; a wrong product misses by a tenth or more

#: A vector, with its name if a wiring can name it.
Factor = tuple[str | None, np.ndarray]


@dataclass(frozen=True)
class FoundQuery:
    """A product of parameters that predicts how a reader's weights change from token to token."""

    parameters: tuple[str, ...]
    """Empty if a wiring cannot name them."""
    scale: float
    miss: float
    """The relative error of the logits that it predicts."""
    has_bias: bool
    """Some blocks weigh more than it predicts, by the same factor on every token."""


def find_query(
    mixes: Mixes, index: int, alpha: Weights, blocks: Sequence[str], sums: Float[np.ndarray, "token source d"]
) -> FoundQuery | None:
    """Return the query of one reader, or None if no product of its parameters predicts its weights.

    Args:
        mixes: The trace's mixing matrix.
        index: The reader's number.
        alpha: Its weight for each block.
        blocks: Each source's block.
        sums: The blocks' running sums.
    """
    keys = sums[:, [span.stop - 1 for span in spans(blocks[: mixes.n_seen[index]])]]
    read_blocks = np.flatnonzero(alpha.differs(0.0, mixes.slack / 100)).tolist()
    keys, alpha = keys[:, read_blocks], alpha[read_blocks]
    is_well_known = (alpha.value > 30 * alpha.error).all(axis=1)
    products = _products(mixes, index)
    if is_well_known.sum() < 3 or not mixes.varies(alpha) or not products:
        return None

    keys = keys[is_well_known]
    keys = keys / np.sqrt((keys**2).mean(axis=-1, keepdims=True) + 1e-6)
    vectors = np.array([np.prod([vector for _, vector in factors], axis=0) for factors in products])
    predicted, predicted_bias = _split_logits(np.moveaxis(keys @ vectors.T, -1, 0))
    observed, observed_bias = _split_logits(np.log(alpha.value[is_well_known]))
    scales = (predicted * observed).sum(axis=(1, 2)) / (predicted**2).sum(axis=(1, 2))
    misses = np.linalg.norm(scales[:, None, None] * predicted - observed, axis=(1, 2)) / np.linalg.norm(observed)
    best = int(np.nan_to_num(misses, nan=np.inf).argmin())
    if not misses[best] < QUERY_MARGIN:
        return None

    usual = [scale for scale in (1.0, mixes.tensors.width**-0.5) if abs(scales[best] / scale - 1) < QUERY_MARGIN]
    names = [name for name, _ in products[best] if name]
    bias = np.abs(observed_bias - scales[best] * predicted_bias[best]).max()
    return FoundQuery(
        parameters=tuple(sorted(names)) if len(names) == len(products[best]) else (),
        scale=usual[0] if usual else float(f"{scales[best]:.3g}"),
        miss=float(misses[best]),
        has_bias=bool(bias > QUERY_MARGIN * max(1.0, np.abs(observed_bias).max())),
    )


def _split_logits(logits: Float[np.ndarray, "... token block"]) -> tuple[np.ndarray, np.ndarray]:
    """Return the part that depends on the token, and each block's mean. A softmax ignores what all blocks share."""
    logits = logits - logits.mean(axis=-1, keepdims=True)
    means = logits.mean(axis=-2, keepdims=True)
    return logits - means, means


def _products(mixes: Mixes, index: int) -> list[list[Factor]]:
    """Return each vector among the reader's parameters, alone and times each gain."""
    reader = mixes.readers[index]
    names = [*mixes.mixer_parameters(reader), *filter(None, [reader.view.gain])]
    groups: dict[str, list[str]] = {}
    for name in names:
        module = name.rpartition(".")[0] if len(names) > MAX_PAIRED else ""
        groups.setdefault(module, []).append(name)
    return [factors for group in groups.values() for factors in _products_within(mixes.tensors, group)]


def _products_within(tensors: StreamTrace, names: list[str]) -> list[list[Factor]]:
    """A column of a matrix, or a gain of 1 + w, can prove a softmax but has no name in a wiring."""
    width = tensors.width
    vectors: list[Factor] = []
    gains: list[Factor] = []
    for name in names:
        parameter = tensors.trace.weights[name]
        if parameter.numel() >= width**2 or parameter.is_meta:
            continue
        weight = parameter.detach().cpu().double().numpy()
        if weight.size == width:
            vector = (name, weight.ravel())
            vectors.append(vector)
            gains += [vector, (None, 1 + weight.ravel())]
        elif weight.shape[-1:] == (width,):
            vectors += [(f"{name}[{number}]", row) for number, row in enumerate(weight.reshape(-1, width))]
        elif weight.ndim == 2 and len(weight) == width:
            vectors += [(None, column) for column in weight.T]
    gains = gains[: 2 * MAX_PAIRED]
    pairs = [[vector, gain] for vector in vectors for gain in gains if vector is not gain]
    return [[vector] for vector in vectors] + pairs
