"""Naming a model's residual scheme, and each way in which it departs from the paper."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.audit.evidence import Evidence
from attnres_lens.hooks.audit.report import Audit, AuditedScheme, Departure
from attnres_lens.hooks.core.blocks import spans
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.core.inputs import Inputs, prepare
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.discovery.carries import post_normed
from attnres_lens.hooks.discovery.resolution import declared
from attnres_lens.hooks.discovery.softmax_detection import SoftmaxTest
from attnres_lens.hooks.measure.rows import Weights
from attnres_lens.schema import EMBED, FINAL, SIGNIFICANT, SPARE_CHANNELS, listed

MIN_TOKENS = 4
BASELINES = ("standard", "scaled", "postnorm", "channel_scaled")


@torch.inference_mode(False)
def audit(
    model: nn.Module,
    inputs: Inputs,
    *,
    fresh: bool = False,
    tokenizer: Any = None,
    wiring: Wiring | None = None,
    stack: str | None = None,
) -> Audit:
    """Name a model's residual scheme, and list its departures from the Attention Residuals paper.

    The audit is of the code. It runs on random stand-ins for the weights, so that zero queries hide nothing.

    Args:
        model: Any model. It is left as it was.
        inputs: Anything that `capture` takes.
        fresh: The model is untrained, so its own weights must be uniform too.
        tokenizer: Anything with `encode`; by default the model's own.
        wiring: The readers and sources; by default they are found by measurement.
        stack: "encoder" or "decoder", for an encoder-decoder; by default the decoder.

    Example:
        `assert al.audit(model, "Some text.", fresh=True).ok`
    """
    model = unwrap(model)
    found = Evidence(model, prepare(model, inputs, tokenizer).call, declared(model, wiring), stack)
    if len(found.mixes.rows[0].value) < MIN_TOKENS:
        raise InputError(f"An audit compares tokens, and needs at least {MIN_TOKENS}. Give a longer input.")
    if not found.inner and not found.unexplained:
        raise InputError(
            "The audit can measure no sublayer's mixing: either the model has only one sublayer, or it is under "
            f"{SPARE_CHANNELS + 2} wide. Audit a larger configuration."
        )
    scheme = scheme_of(found)
    departures = list(_of_any_scheme(found))
    if scheme not in BASELINES and not _is_mostly_unexplained(found):
        departures += [*_of_the_end(found), *_of_the_sources(found), *_of_the_weights(found, scheme, fresh)]

    notes = []
    unmeasured = [name for name in found.names if name not in found.rows]
    if unmeasured:
        notes.append(f"Readers {listed(unmeasured)} could not be measured, so nothing is said of them.")
    structure = found.mixes.structure
    unseen = [name for name, part in zip(found.sources[1:], structure.sublayers, strict=True) if not part.readers]
    unseen += [] if structure.final else ["the head"]
    if unseen:
        notes.append(f"The wiring has no reader for {listed(unseen)}, so what is read there is unchecked.")
    is_attnres = scheme in ("full", "block")
    if is_attnres and found.wiring.softmax and not any(reader.query for reader in found.wiring.readers):
        notes += ["No parameters were found with logits = query · RMSNorm(block), so queries and keys are unchecked."]
    return Audit(scheme, found.block_size if is_attnres else None, tuple(departures), tuple(notes), found.wiring)


def scheme_of(found: Evidence) -> AuditedScheme:
    """Return the name of the scheme that the evidence shows."""
    if _is_mostly_unexplained(found):
        return "other"
    if not found.wiring.softmax and any(reader.carries for reader in found.wiring.readers if reader.name != FINAL):
        return "postnorm" if any(post_normed(found.mixes.structure)) else "channel_scaled"
    if found.dynamic:
        if not found.wiring.softmax and (_is_cumulative(found) or not _counting_embedding_twice(found)):
            return "other"
        n_sharing_a_block = len(found.blocks) - len(set(found.blocks))
        return "full" if n_sharing_a_block <= int(found.blocks[0] != EMBED) else "block"
    rows = list(found.rows.values())
    if not any(row.differs(1.0, found.slack).any() for row in rows):
        return "standard"
    # Only ratios count, since a norm follows.
    ratios = [row.over(row[:1]) for row in rows]
    readers_differ = any(row.differs(ratios[-1][: row.value.shape[1]], found.slack).any() for row in ratios)
    return "static" if readers_differ or found.wiring.softmax or any(map(found.mixes.varies, rows)) else "scaled"


def _is_mostly_unexplained(found: Evidence) -> bool:
    return len(found.unexplained) > len(found.inner)


def _of_any_scheme(found: Evidence) -> Iterator[Departure]:
    if found.unexplained:
        evidence = (
            f"More than rounding is left over at {listed(found.unexplained)}. Channels may have weights of their own, "
            "or something is added that is not among the sources."
        )
        yield Departure("unexplained", "Some readers are not a weighted sum of the sources.", evidence)
    unread = []
    for index, source in enumerate(found.sources):
        cells = [row[index : index + 1] for row in found.mixes.shapes if row.value.shape[1] > index]
        is_known = cells and all(np.isfinite(cell.value).any() for cell in cells)
        if is_known and not any(cell.differs(0.0, found.slack / 100).any() for cell in cells):
            unread.append(source)
    if unread:
        evidence = f"Under random queries, the coefficient of {listed(unread)} is 0 in every later reader."
        yield Departure("unread_sources", "Some sources are read by nothing.", evidence)


def _of_the_end(found: Evidence) -> Iterator[Departure]:
    final = found.rows.get(FINAL)
    if final is None:
        return
    last_block_start = spans(found.blocks)[-1].start
    values = f"The final reader's coefficients are {_shown(final)}"
    if last_block_start and not final[:last_block_start].differs(0.0, found.slack / 100).any():
        evidence = f"{values}: 0 for everything before {found.sources[last_block_start]}."
        yield Departure("head_sees_last_block", "The head sees only the last block.", evidence)
    elif not final.differs(1.0, found.slack).any():
        summary = "There is no final mix: the head reads a plain sum."
        yield Departure("no_final_mix", summary, f"{values} on every token.")
    elif found.final_has_no_query:
        yield Departure("no_final_mix", "There is no final mix.", f"{values}, and it has no query of its own.")


def _of_the_sources(found: Evidence) -> Iterator[Departure]:
    name, row = list(found.inner.items())[-1]
    if _is_cumulative(found):
        evidence = f"On every token, coefficients never rise from the embedding on. In {name} they are {_shown(row)}."
        yield Departure("cumulative_sources", "Cumulative states are mixed, not the sublayers' own outputs.", evidence)
    elif _counting_embedding_twice(found):
        name = _counting_embedding_twice(found)[-1]
        evidence = f"With zero queries, {name} weighs the blocks {_shown(found.at_zero[name])}."
        yield Departure("embedding_counted_twice", "The embedding is counted twice.", evidence)
    elif found.wiring.softmax and found.blocks[0] == found.blocks[1]:
        summary = "The embedding is folded into block 1, and has no block of its own."
        evidence = f"{EMBED} and {found.sources[1]} have one coefficient on every token. In {name}: {_shown(row)}."
        yield Departure("embedding_in_first_block", summary, evidence)
    eps = found.wiring.value_eps
    if eps is not None:
        evidence = f"Weights sum to 1 only once each is multiplied by its block's RMS (eps {eps:.2g})."
        yield Departure("normalised_values", "The values are normalised, not only the keys.", evidence)


def _of_the_weights(found: Evidence, scheme: AuditedScheme, fresh: bool) -> Iterator[Departure]:
    name, row = list(found.inner.items())[-1]
    without_alpha = [reader.name for reader in found.wiring.readers if not reader.softmax]
    without_alpha = [name for name in without_alpha if name in found.inner]
    if scheme == "static":
        evidence = f"Under random parameters, {name} has {_shown(row)} on every token."
        yield Departure("token_independent", "The weights do not depend on the token.", evidence)
    elif scheme == "other" and not _is_cumulative(found):
        evidence = f"Under random parameters, {name} has {_shown(row)}."
        if SoftmaxTest(found.mixes, found.blocks).in_doubt:
            evidence += " A norm hides their sum, and no product of parameters predicts them."
            yield Departure("softmax_unproved", "The weights cannot be shown to be a softmax over blocks.", evidence)
        else:
            yield Departure("not_softmax", "The weights are not a softmax over blocks.", evidence)
    elif without_alpha and not _counting_embedding_twice(found):
        last = without_alpha[-1]
        evidence = f"There is no alpha in {listed(without_alpha)}; {last} has {_shown(found.inner[last])}."
        if all(reader.query for reader in found.wiring.readers if reader.name in without_alpha):
            summary = "Some blocks weigh more than the queries say: they are averaged or scaled, or have a bias."
            yield Departure("softmax_unproved", summary, f"{evidence} A norm hides which of these it is.")
        else:
            yield Departure("not_softmax", "Some readers do not weigh the blocks by a softmax.", evidence)

    scales = {reader.query_scale for reader in found.wiring.readers} - {1.0}
    if scales:
        evidence = f"The weights follow from the queries only with a factor of {min(scales):.3g}."
        yield Departure("scaled_logits", "The logits are scaled, as by 1/√d.", evidence)
    uneven = [name for name in (*found.inner, FINAL) if fresh and name in found.rows and _is_uneven(found, name)]
    if uneven:
        evidence = f"Uneven in {listed(uneven)}; {uneven[-1]} weighs the blocks {_shown(found.as_given[uneven[-1]])}."
        yield Departure("not_uniform", "A fresh model's weights are not uniform.", evidence)


def _is_uneven(found: Evidence, name: str) -> bool:
    """Return whether a reader's mixing parameters do not start at zero, or a fixed bias favours some blocks."""
    given = found.as_given[name]
    if given.differs(found.at_zero[name], found.slack).any():
        return True
    is_softmax = found.wiring.softmax and found.wiring.readers[found.names.index(name)].softmax
    if not is_softmax or _counting_embedding_twice(found):
        return False
    read = given[np.flatnonzero(given.differs(0.0, found.slack)).tolist()]
    return bool(read.differs(read[:1], found.slack).any())


def _is_cumulative(found: Evidence) -> bool:
    """A mix of running sums gives each source the weights of all sums that hold it, so no later source has more."""

    def falls_from_one(row: Weights) -> bool:
        margin = SIGNIFICANT * (row.error[:, 1:] + row.error[:, :-1]) + found.slack
        rises = (np.diff(row.value, axis=1) > margin).any()
        return not rises and not row[:1].differs(1.0, found.slack).any()

    rows = found.inner.values()
    is_flat = not any(row[:1].differs(row[-1:], found.slack).any() for row in rows)
    return not is_flat and not found.wiring.softmax and all(map(falls_from_one, rows))


def _counting_embedding_twice(found: Evidence) -> list[str]:
    """Return the readers in which zero queries give the embedding twice the weight of the last block, if most do."""
    shares = {name: row for name, row in found.at_zero.items() if name in found.inner and row.value.shape[1] > 1}
    doubled = []
    for name, row in shares.items():
        is_twice = not row[:1].differs(row[-1:].scaled(np.array(2.0)), found.slack).any()
        if np.isfinite(row.value).any() and is_twice and found.may_be_softmax(name):
            doubled.append(name)
    return doubled if 2 * len(doubled) >= len(shares) else []


def _shown(row: Weights) -> str:
    """Return the values of the first token that has them all, as text."""
    first_complete = np.isfinite(row.value).all(axis=1).argmax()
    numbers = [f"{round(value, 3) + 0:.3g}" for value in row.value[first_complete]]  # adding 0 turns −0 into 0
    return f"[{listed(numbers)}]"
