"""Naming a model's residual scheme, and each way in which it departs from the paper."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.audit.evidence import Evidence
from attnres_lens.hooks.audit.report import Audit, Departure
from attnres_lens.hooks.core.blocks import spans
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.core.inputs import Inputs, prepare
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.discovery.resolution import declared
from attnres_lens.hooks.measure.rows import Weights
from attnres_lens.schema import EMBED, FINAL, SPARE_CHANNELS, Scheme, listed

MIN_TOKENS = 4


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
    """How this model's residuals depart from the Attention Residuals paper.

    The audit is of the code: it runs on stand-in weights, so that zero queries hide nothing. With `fresh`, the model
    is said to be untrained, and its own weights must be uniform too.
    """
    model = unwrap(model)
    found = Evidence(model, prepare(model, inputs, tokenizer).call, declared(model, wiring), stack)
    if len(found.mixes.rows[0].value) < MIN_TOKENS:
        raise InputError(f"An audit compares tokens, and needs at least {MIN_TOKENS}. Give a longer input.")
    if not found.inner:
        raise InputError(
            "The audit can measure no sublayer's mixing: either the wiring does not explain the model, or the model is "
            f"under {SPARE_CHANNELS + 2} wide. Check the wiring with capture, or audit a wider configuration."
        )
    scheme = scheme_of(found)
    departures = list(_of_any_scheme(found))
    if scheme not in ("standard", "scaled"):
        departures += [*_of_the_end(found), *_of_the_sources(found), *_of_the_weights(found, scheme, fresh)]
    unmeasured = [name for name in found.names if name not in found.rows]
    notes = [f"Readers {listed(unmeasured)} could not be measured, so nothing is said of them."] if unmeasured else []
    if scheme in ("full", "block") and found.wiring.softmax and not any(it.query for it in found.wiring.readers):
        notes += ["No parameters were found with logits = query · RMSNorm(block), so queries and keys are unchecked."]
    block_size = found.block_size if scheme in ("full", "block") else None
    return Audit(scheme, block_size, tuple(departures), tuple(notes), found.wiring)


def scheme_of(found: Evidence) -> Scheme:
    if found.dynamic:
        if not found.wiring.softmax and (_cumulative(found) or not _doubled(found)):
            return "other"
        return "full" if len(set(found.blocks)) >= len(found.blocks) - (found.blocks[0] != EMBED) else "block"
    rows = list(found.rows.values())
    if not any(row.differs(1.0, found.slack).any() for row in rows):
        return "standard"
    # Only ratios count, since a norm follows.
    ratios = [row.over(row[:1]) for row in rows]
    fixed = not any(row.differs(ratios[-1][: row.value.shape[1]], found.slack).any() for row in ratios)
    return "scaled" if fixed and not found.wiring.softmax and not any(map(found.mixes.varies, rows)) else "static"


def _of_any_scheme(found: Evidence) -> Iterator[Departure]:
    if unexplained := [name for name, fine in zip(found.names, found.mixes.explained, strict=True) if not fine]:
        evidence = f"More than rounding is left over at {listed(unexplained)}. A source may be missing from the wiring."
        yield Departure("unexplained", "Some readers are not a weighted sum of the sources.", evidence)
    unread = []
    for index, source in enumerate(found.sources):
        columns = [row[index : index + 1] for row in found.mixes.shapes if row.value.shape[1] > index]
        known = columns and all(np.isfinite(it.value).any() for it in columns)
        if known and not any(it.differs(0.0, found.slack / 100).any() for it in columns):
            unread.append(source)
    if unread:
        evidence = f"Under random queries, the coefficient of {listed(unread)} is 0 in every later reader."
        yield Departure("unread_sources", "Some sources are read by nothing.", evidence)


def _of_the_end(found: Evidence) -> Iterator[Departure]:
    final = found.rows.get(FINAL)
    if final is None:
        return
    last = spans(found.blocks)[-1].start
    values = f"The final reader's coefficients are {_shown(final)}"
    if last and not final[:last].differs(0.0, found.slack / 100).any():
        evidence = f"{values}: 0 for everything before {found.sources[last]}."
        yield Departure("head_sees_last_block", "The head sees only the last block.", evidence)
    elif not final.differs(1.0, found.slack).any():
        yield Departure(
            "no_final_mix", "There is no final mix: the head reads a plain sum.", f"{values} on every token."
        )
    elif found.final_has_no_query:
        yield Departure("no_final_mix", "There is no final mix.", f"{values}, and it has no query of its own.")


def _of_the_sources(found: Evidence) -> Iterator[Departure]:
    name, row = list(found.inner.items())[-1]
    if _cumulative(found):
        evidence = f"On every token, coefficients never rise from the embedding on. In {name} they are {_shown(row)}."
        yield Departure("cumulative_sources", "Cumulative states are mixed, not the sublayers' own outputs.", evidence)
    elif doubled := _doubled(found):
        evidence = f"With zero queries, {doubled[-1]} weighs the blocks {_shown(found.at_zero[doubled[-1]])}."
        yield Departure("embedding_counted_twice", "The embedding is counted twice.", evidence)
    elif found.wiring.softmax and found.blocks[0] == found.blocks[1]:
        evidence = f"{EMBED} and {found.sources[1]} have one coefficient on every token. In {name}: {_shown(row)}."
        yield Departure(
            "embedding_in_first_block", "The embedding is folded into block 1, and has no block of its own.", evidence
        )
    if found.wiring.value_eps is not None:
        evidence = (
            f"Weights sum to 1 only once each is multiplied by its block's RMS (eps {found.wiring.value_eps:.2g})."
        )
        yield Departure("normalised_values", "The values are normalised, not only the keys.", evidence)


def _of_the_weights(found: Evidence, scheme: Scheme, fresh: bool) -> Iterator[Departure]:
    name, row = list(found.inner.items())[-1]
    if scheme == "static":
        evidence = f"Under random parameters, {name} has {_shown(row)} on every token."
        yield Departure("token_independent", "The weights do not depend on the token.", evidence)
    elif scheme == "other" and not _cumulative(found):
        evidence = f"Under random parameters, {name} has {_shown(row)}."
        if found.mixes.in_doubt:
            evidence += " A norm hides their sum, and no product of parameters predicts them."
            yield Departure("softmax_unproved", "The weights cannot be shown to be a softmax over blocks.", evidence)
        else:
            yield Departure("not_softmax", "The weights are not a softmax over blocks.", evidence)
    elif others := [it.name for it in found.wiring.readers if not it.softmax and it.name in found.inner]:
        evidence = f"There is no alpha in {listed(others)}; {others[-1]} has {_shown(found.inner[others[-1]])}."
        yield Departure("not_softmax", "Some readers do not weigh the blocks by a softmax.", evidence)
    if scales := {it.query_scale for it in found.wiring.readers} - {1.0}:
        evidence = f"The weights follow from the queries only with a factor of {min(scales):.3g}."
        yield Departure("scaled_logits", "The logits are scaled, as by 1/√d.", evidence)
    if fresh and (uneven := [it for it in (*found.inner, FINAL) if it in found.rows and _uneven(found, it)]):
        evidence = f"Uneven in {listed(uneven)}; {uneven[-1]} weighs the blocks {_shown(found.as_given[uneven[-1]])}."
        yield Departure("not_uniform", "A fresh model's weights are not uniform.", evidence)


def _uneven(found: Evidence, name: str) -> bool:
    """Its mixing parameters do not start at zero, or a fixed bias favours some of the blocks that it reads."""
    given = found.as_given[name]
    if given.differs(found.at_zero[name], found.slack).any():
        return True
    read = given[np.flatnonzero(given.differs(0.0, found.slack)).tolist()]
    is_softmax = found.wiring.softmax and found.wiring.readers[found.names.index(name)].softmax
    return bool(is_softmax and not _doubled(found) and read.differs(read[:1], found.slack).any())


def _cumulative(found: Evidence) -> bool:
    """A mix of running sums gives each source the weights of all sums that hold it, so no later source has more."""

    def never_rises(row: Weights) -> bool:
        return not (np.diff(row.value, axis=1) > 4 * (row.error[:, 1:] + row.error[:, :-1]) + found.slack).any()

    rows = found.inner.values()
    falls = any(row[:1].differs(row[-1:], found.slack).any() for row in rows)
    return (
        falls
        and not found.wiring.softmax
        and all(never_rises(it) and not it[:1].differs(1.0, found.slack).any() for it in rows)
    )


def _doubled(found: Evidence) -> list[str]:
    """The readers in which zero queries give the embedding twice the weight of the next block, if most do."""
    shares = {name: it for name, it in found.at_zero.items() if name in found.inner and it.value.shape[1] > 1}
    doubled = [
        name
        for name, it in shares.items()
        if np.isfinite(it.value).any() and not it[:1].differs(it[-1:].scaled(np.array(2.0)), found.slack).any()
    ]
    doubled = [name for name in doubled if found.may_be_softmax(name)]
    return doubled if 2 * len(doubled) >= len(shares) else []


def _shown(row: Weights) -> str:
    """The first token's values."""
    values: Iterable[float] = row.value[np.isfinite(row.value).all(axis=1).argmax()]
    return f"[{listed(f'{round(value, 3) + 0:.3g}' for value in values)}]"
