"""The logit lens: what the model would predict if it stopped at each reader."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import nn

from attnres_lens.hooks.ablation.head_pass import HeadPass, StreamVectors, is_centred, wiring_to_head
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.core.inputs import Inputs, prepare
from attnres_lens.hooks.core.losses import IGNORED, Batch
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure import provenance
from attnres_lens.hooks.measure.documents import CorpusBatches, Documents, is_corpus
from attnres_lens.hooks.measure.intervals import interval_over_documents
from attnres_lens.hooks.measure.labelling import coordinates_along
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.schema import LENS, interval_variables


@torch.inference_mode(False)
def logit_lens(
    model: nn.Module,
    inputs: Inputs | Documents,
    *,
    batch_size: int | None = None,
    max_length: int | None = None,
    tokenizer: Any = None,
    wiring: Wiring | None = None,
) -> xr.Dataset:
    """Send each reader's input through the model's final norm and head, and compare with its real prediction.

    Args:
        model: Any model that `capture` takes and that returns logits. It is left as it was.
        inputs: One input or a corpus, as in `capture`.
        batch_size: Read `inputs` as a corpus, with this many documents in a pass.
        max_length: Cut a corpus's documents to this many tokens.
        tokenizer: Anything with `encode` and `decode`. By default it is the model's own.
        wiring: The readers and sources. By default they are found by measurement.

    Returns:
        A dataset with `kl`, `agreement` and `loss` along `reader`, as means over all real tokens. With several
        documents, each has a 95% interval in `NAME_low` and `NAME_high`.

    Example:
        >>> lens = al.logit_lens(model, "The quick brown fox jumps over the lazy dog.")
        >>> lens["kl"].sel(reader="attn.6")  # how far the prediction still is from the last one
    """
    model = unwrap(model)
    corpus = None
    if is_corpus(inputs, batch_size, max_length):
        corpus = CorpusBatches(model, inputs, tokenizer, batch_size, max_length)
    first_input: Any = inputs if corpus is None else corpus.first_ids
    batches = [prepare(model, first_input, tokenizer)] if corpus is None else corpus
    wiring = wiring_to_head(model, first_input, tokenizer, wiring)
    totals = []
    for batch in batches:
        head_pass = HeadPass(model, wiring, batch, keep_sources=False)
        totals.append(_totals(head_pass, batch))
    sums, counts = np.concatenate(totals, axis=1)

    variables = {}
    with np.errstate(invalid="ignore"):
        means = sums.sum(axis=0) / counts.sum(axis=0)
    ends = interval_over_documents(sums, counts) if len(sums) > 1 else ()
    for place, (name, definition) in enumerate(LENS.items()):
        variables[name] = ("reader", means[:, place], definition.attrs)
        for (end_name, about), end in zip(interval_variables(name, definition).items(), ends, strict=False):
            variables[end_name] = ("reader", end[:, place].clip(0, 1 if name == "agreement" else None), about.attrs)
    data = provenance.describe_data(batch.call, inputs) if corpus is None else corpus.describe()
    attrs = provenance.describe(model, MeasureOptions(), data)
    del attrs["measurement"]
    return xr.Dataset(variables, coordinates_along("reader", wiring, head_pass.n_seen), attrs)


@torch.no_grad()
def _totals(head_pass: HeadPass, batch: Batch) -> Float[np.ndarray, "sum_and_count sequence reader quantity"]:
    """Return each sequence's sums, and the numbers of their terms, for the quantities of `LENS` in their order."""
    counted, targets = head_pass.has_logits, batch.targets
    if targets is None or targets.shape != counted.shape or batch.largest_target >= head_pass.logits.shape[-1]:
        targets = torch.full(counted.shape, IGNORED)
    targets = targets.to(counted.device)
    counts = torch.stack([counted, counted, counted & (targets != IGNORED)], dim=-1)
    own = head_pass.logits.log_softmax(dim=-1)
    probability, prediction = own.exp(), own.argmax(dim=-1)
    by_reader = []
    for index in range(len(head_pass.readers)):
        logits = head_pass.tape.run(head_pass.as_final_input(_for_final_reader(head_pass, index)))
        lens = head_pass.by_place(logits).log_softmax(dim=-1)
        loss = -lens.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
        best, guess = lens.max(dim=-1)
        agreement = torch.where(best.isnan(), best, (guess == prediction).to(best))
        # A token that the head rules out has a logit of −∞, and adds nothing.
        kl = lens.sub_(own).mul_(probability).masked_fill_(probability == 0, 0).sum(dim=-1).neg()
        terms = torch.stack([kl.clamp(min=0), agreement, loss], dim=-1)
        by_reader.append(torch.where(counts, terms, 0).cpu().double().sum(dim=1))
    sums = torch.stack(by_reader, dim=1)
    return torch.stack([sums, counts.sum(dim=1)[:, None].to(sums).expand_as(sums)]).numpy()


def _for_final_reader(head_pass: HeadPass, index: int) -> StreamVectors:
    """Return a reader's input as the final reader would see it. If that sees only a norm's output, apply the norm."""
    last = len(head_pass.readers) - 1
    if index == last:
        return head_pass.readers[last]
    vectors = head_pass.without_gain(index).to(head_pass.readers[last].device)
    if not head_pass.wiring.readers[last].normed:
        return vectors
    final = head_pass.without_gain(last)
    if is_centred(final):
        vectors = vectors - vectors.mean(dim=-1, keepdim=True)
    gain, bias = head_pass.gain_and_bias(last)
    return gain * vectors * (final.norm(dim=-1, keepdim=True) / vectors.norm(dim=-1, keepdim=True)) + bias
