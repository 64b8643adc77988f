"""Direct attribution: what each source adds to a chosen logit, or to its lead over another.

With the final norm's scale and any soft cap held at their values, the logit is `⟨direction, h⟩ + bias`, where h is the
final reader's input. Since h is a sum over the sources, so is that.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from attnres_lens.errors import InputError, LensWarning, require_count
from attnres_lens.hooks.ablation.head_pass import HeadPass, StreamVectors, is_centred, wiring_to_head
from attnres_lens.hooks.ablation.reader_state import ReaderState, TokenVectors
from attnres_lens.hooks.ablation.targets import Targets, target_ids
from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.core.inputs import Inputs, find_tokenizer, prepare
from attnres_lens.hooks.core.tensors import at_least_float32, to_batch_first
from attnres_lens.hooks.core.wiring import STREAM, Wiring
from attnres_lens.hooks.measure import provenance
from attnres_lens.hooks.measure.carrying import apply_steps
from attnres_lens.hooks.measure.fitting import needed_vectors
from attnres_lens.hooks.measure.labelling import coordinates_along
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.solver import least_squares, rounding_limit
from attnres_lens.schema import ATTRIBUTION, listed

#: The mixing is also solved on this many other tokens, which show the coefficients that are the same for all.
OTHER_TOKENS = 64


@torch.inference_mode(False)
def attribute(
    model: nn.Module,
    prompts: Inputs,
    target: Targets | None = None,
    contrast: Targets | None = None,
    *,
    batch_size: int | None = None,
    tokenizer: Any = None,
    wiring: Wiring | None = None,
) -> xr.Dataset:
    """Split a logit at each prompt's last token among the sources. The shares and the bias add up to that logit.

    These are direct shares: what a source does through a later sublayer counts as that sublayer's.

    Args:
        model: Any model that `capture` takes and that returns logits. It is left as it was.
        prompts: Texts, token ids or any other input, as in `capture`.
        target: One token for each prompt, or one for all, as text or as an id. By default, the model's prediction.
        contrast: Tokens in the same form. What is split is then the target's logit minus theirs.
        batch_size: How many prompts of a list go into one pass. By default all do.
        tokenizer: Anything with `encode` and `decode`. By default it is the model's own.
        wiring: The readers and sources. By default they are found by measurement.

    Returns:
        A dataset with `logit_share` along `sequence` and `source`, and `logit_bias` and `logit` along `sequence`.

    Example:
        >>> result = al.attribute(model, ["The capital of France is"], target=[" Paris"], contrast=[" Rome"])
        >>> result["logit_share"].idxmax("source")  # the source that does most for Paris
    """
    model = unwrap(model)
    if tokenizer is None:
        tokenizer = find_tokenizer(model, prompts) or find_tokenizer(model, target) or find_tokenizer(model, contrast)
    parts = _in_batches(prompts, batch_size)
    batches = [prepare(model, part, tokenizer) for part in parts]
    n_prompts = sum(batch.call.batch for batch in batches)
    chosen = {
        role: target_ids(role, given, prompts, n_prompts, tokenizer)
        for role, given in (("target", target), ("contrast", contrast))
        if given is not None
    }
    wiring = wiring_to_head(model, parts[0], tokenizer, wiring)
    results, start = [], 0
    for batch in batches:
        head_pass = HeadPass(model, wiring, batch, keep_sources=True)
        ids = {role: values[start : start + batch.call.batch] for role, values in chosen.items()}
        results.append(_split(head_pass, ids.get("target"), ids.get("contrast")))
        start += batch.call.batch

    values = {name: np.concatenate([result[name] for result in results]) for name in results[0]}
    values |= {"contrast_id": np.array(chosen["contrast"])} if "contrast" in chosen else {}
    lacking = np.flatnonzero(np.isnan(values["logit_share"]).any(axis=1))
    if lacking.size:
        warnings.warn(
            f"The shares of prompts {listed(lacking)} are NaN, since they would not add up to the logit: the sources "
            "do not explain the final reader in this dtype, or the head has a step that cannot be held linear.",
            LensWarning,
            stacklevel=3,
        )
    return _labelled(values, head_pass)


def _in_batches(prompts: Any, batch_size: int | None) -> Sequence[Any]:
    if batch_size is None:
        return [prompts]
    require_count("batch_size", batch_size)
    is_list = isinstance(prompts, list | tuple) and not all(isinstance(row, int | np.integer) for row in prompts)
    if not is_list and getattr(prompts, "ndim", 0) < 2:
        return [prompts]
    return [prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)]


def _labelled(values: dict[str, np.ndarray], head_pass: HeadPass) -> xr.Dataset:
    variables = {name: (about.dims, values[name], about.attrs) for name, about in ATTRIBUTION.items() if name in values}
    attrs = provenance.describe(head_pass.model, MeasureOptions(), {})
    coords = coordinates_along("source", head_pass.wiring, head_pass.n_seen)
    return xr.Dataset(variables, coords, {name: attrs[name] for name in ("model", "versions")})


def _split(head_pass: HeadPass, target: list[int] | None, contrast: list[int] | None) -> dict[str, np.ndarray]:
    """Return the result's variables for one batch."""
    logits = head_pass.logits
    rows = torch.arange(len(logits), device=logits.device)
    last = head_pass.has_logits.cumsum(dim=1).argmax(dim=1)
    targets = logits[rows, last].argmax(dim=-1) if target is None else _checked(target, logits)
    contrasts = None if contrast is None else _checked(contrast, logits)

    def chosen(values: Tensor) -> Float[Tensor, " batch"]:
        return values[rows, last, targets] - (0 if contrasts is None else values[rows, last, contrasts])

    zeros = torch.zeros_like(head_pass.tape.final_input, requires_grad=True)
    with torch.enable_grad():
        head_bias = chosen(head_pass.by_place(head_pass.tape.run_held(zeros)))
        (direction,) = torch.autograd.grad(head_bias.sum(), zeros)
    direction = to_batch_first(direction, head_pass.is_real.shape, head_pass.wiring.readers[-1].pos_first)
    with torch.no_grad():
        shares, stream_bias = _by_source(head_pass, at_least_float32(direction))
    logit, bias = chosen(logits).cpu().double(), head_bias.detach().cpu().double() + stream_bias

    # Rounding follows the size of the terms, which may be far larger than their sum.
    dtypes = {head_pass.tape.final_input.dtype, *(source.dtype for source in head_pass.sources)}
    size = shares.abs().sum(dim=1) + bias.abs() + logits[rows, last].nan_to_num(0, 0, 0).abs().amax(dim=-1).cpu()
    slack = max(1e-4, 3 * rounding_limit(dtypes, len(head_pass.sources)))
    adds_up = (shares.sum(dim=1) + bias - logit).abs() <= slack * size
    return {
        "logit_share": shares.masked_fill(~adds_up[:, None], torch.nan).numpy(),
        "logit_bias": bias.masked_fill(~adds_up, torch.nan).numpy(),
        "logit": logit.numpy(),
        "target_id": targets.cpu().numpy(),
    }


def _checked(ids: list[int], logits: Tensor) -> Int[Tensor, " batch"]:
    outside = [token for token in ids if not 0 <= token < logits.shape[-1]]
    if outside:
        raise InputError(f"Token id {outside[0]} is outside the head's {logits.shape[-1]} logits.")
    return torch.tensor(ids, device=logits.device)


def _by_source(head_pass: HeadPass, direction: StreamVectors) -> tuple[Float[Tensor, "batch source"], Tensor]:
    """Return `⟨direction, h⟩` of each sequence as the sources' shares, and what the stream's own biases add."""
    matters = (direction != 0).any(dim=-1)  # only the last token, unless the head pools several
    n_real_before = head_pass.is_real.flatten().cumsum(dim=0).view_as(matters)
    taken = matters | (head_pass.is_real & (n_real_before <= OTHER_TOKENS))
    split = _carried_shares if head_pass.wiring.readers[-1].carries else _mixed_shares
    shares, bias = split(head_pass, direction[taken], taken)
    columns = torch.cat([shares, bias[:, None]], dim=1)[matters[taken]].cpu().double()
    totals = columns.new_zeros(len(matters), columns.shape[1]).index_add_(0, matters.nonzero()[:, 0].cpu(), columns)
    return totals[:, :-1], totals[:, -1]


def _at(vectors: Tensor, taken: Bool[Tensor, "batch pos"]) -> TokenVectors:
    return at_least_float32(vectors.to(taken.device)[taken])


def _mixed_shares(head_pass: HeadPass, direction: TokenVectors, taken: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's shares and bias, where the final reader is a weighted sum of the sources."""
    wiring, last = head_pass.wiring, len(head_pass.readers) - 1
    reach = wiring.reach(wiring.readers[last], head_pass.n_seen[last])
    sources = [_at(source, taken) for source in head_pass.sources[:reach]]
    reported = head_pass.reported.get(last)
    if reported is not None:
        reported = at_least_float32(reported.to(taken.device)).reshape(*taken.shape, wiring.heads, -1)[taken]
    state = ReaderState(wiring, last, _at(head_pass.without_gain(last), taken), sources, reported)
    gain, norm_bias = head_pass.gain_and_bias(last)
    bias, direction = (direction * norm_bias).sum(dim=-1), direction * gain
    if state.reader.normed:  # the norm came before the tape, so it is held here
        mix = state.input
        if is_centred(state.seen):
            mix, direction = (vectors - vectors.mean(dim=-1, keepdim=True) for vectors in (mix, direction))
        direction = direction * (state.seen * mix).sum(dim=-1, keepdim=True) / mix.square().sum(dim=-1, keepdim=True)
    n_heads = state.mixing.shape[1]
    along = torch.stack([(direction * source).unflatten(-1, (n_heads, -1)).sum(dim=-1) for source in sources], dim=-1)
    shares = (state.mixing * along).sum(dim=1)
    return nn.functional.pad(shares, (0, len(head_pass.sources) - reach)), bias


def _carried_shares(head_pass: HeadPass, direction: TokenVectors, taken: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's shares and bias, where the stream goes through norms: the direction is carried back."""
    wiring = head_pass.wiring

    def exact(tensor: Tensor) -> Tensor:
        return tensor.cpu().double()

    vectors = {name: exact(parameters.vector(head_pass.model, name)) for name in needed_vectors(wiring)}
    places = {source.name: place for place, source in enumerate(wiring.sources)}
    sources = {name: exact(_at(head_pass.sources[place], taken)) for name, place in places.items()}
    direction = exact(direction)
    shares, bias = direction.new_zeros(len(direction), len(sources)), direction.new_zeros(len(direction))
    for index in reversed(range(len(wiring.readers))):
        terms = wiring.readers[index].carries
        reader, before = (exact(_at(head_pass.readers[place], taken)) for place in (index, index - 1))
        known = {**vectors, **sources, STREAM: before}
        columns = [apply_steps(known[name], steps, vectors).expand_as(reader) for name, *steps in terms]
        weights = least_squares(torch.stack(columns, dim=1), reader[:, None], torch.tensor([len(terms)]))[0][:, 0]
        earlier = torch.zeros_like(direction)
        for (name, *steps), column, weight in zip(terms, columns, weights.T, strict=True):
            if name == STREAM:  # centring and gains are symmetric, so their transposes are themselves
                earlier += weight[:, None] * apply_steps(direction, steps[::-1], vectors)
            else:
                total = shares[:, places[name]] if name in places else bias
                total += weight * (direction * column).sum(dim=-1)
        if not earlier.any():
            break
        direction = earlier
    return shares.to(taken.device), bias.to(taken.device)
