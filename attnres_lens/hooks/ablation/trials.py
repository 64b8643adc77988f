"""One model and input, and the change in loss under any number of edits."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from attnres_lens.errors import InputError, WiringError
from attnres_lens.hooks.ablation.embedding import tapped_where_made
from attnres_lens.hooks.ablation.passes import Edit, EditedPass, Reading, Tokens
from attnres_lens.hooks.core.inputs import IGNORED, Batch, default_loss, next_token_loss
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.probing import FLOAT16_SCALES

Loss = Callable[[Any, Any], Tensor]
Change = tuple[float, float, float]  # with the two ends of its interval
UNKNOWN: Change = (math.nan,) * 3


class Trials:
    def __init__(self, model: nn.Module, wiring: Wiring, batch: Batch, loss: Loss | None) -> None:
        self.model, self.wiring, self._batch, self._loss = model, wiring, batch, loss
        self._for_sources = tapped_where_made(model, wiring, batch.call)
        self.readings: list[Reading] = []
        clean = self._run(Edit(reader=self.readings.append))
        self.sources, self.explained = clean.sources, clean.is_explained()
        self._sums, self._counts = (it.cpu().double().numpy() for it in self._losses(clean.output))
        self.loss = float(self._sums.sum() / self._counts.sum())
        self.n_sequences = int((self._counts > 0).sum())

    def change(self, edit: Edit) -> Change:
        """Sequences are the independent units, and each counts by its tokens, as in the mean loss."""
        edited = self._run(edit)
        if edit.sources and self.explained and edited.is_explained() is False:
            return UNKNOWN  # the tap is on a copy, and the stream kept the old values
        used = self._counts > 0
        changes, counts = (self._losses(edited.output)[0].cpu().double().numpy() - self._sums)[used], self._counts[used]
        mean, count = float(changes.sum() / counts.sum()), len(counts)
        if count < 2 or not math.isfinite(mean):
            return mean, math.nan, math.nan
        error = np.sqrt(((changes - mean * counts) ** 2).sum() * count / (count - 1)) / counts.sum()
        margin = float(stats.t.ppf(0.975, count - 1) * error)
        return mean, mean - margin, mean + margin

    def gradients(self) -> list[Tokens]:
        """Of the loss, at each reader's own input, from one backward pass."""
        nudges: list[Tensor] = []

        def nudge(reading: Reading) -> Tensor:
            nudges.append(torch.zeros_like(reading.seen, requires_grad=True))
            return nudges[-1]

        with torch.enable_grad():
            sums, counts = self._losses(self._run(Edit(reader=nudge), grads=True).output)
            loss = sums.sum() / counts.sum()
            in_float16 = any(it.dtype == torch.float16 for it in self.model.parameters())
            for scale in FLOAT16_SCALES if in_float16 else (1.0,):
                found = torch.autograd.grad(loss * scale, nudges, retain_graph=in_float16, allow_unused=True)
                # A sublayer that runs without gradients has none to give.
                grads = [
                    torch.full_like(at, math.nan) if it is None else it / scale
                    for it, at in zip(found, nudges, strict=True)
                ]
                if all(it is None or it.isfinite().all() for it in found):
                    break
        return grads

    def require_separate_readers(self) -> None:
        """With all sources held, a change to one reader's input must reach no other."""
        places = [(it.module, it.side, it.call, it.key) for it in self.wiring.readers]

        def disturb(reading: Reading) -> Tokens | None:
            clean = self.readings[reading.index].seen
            if places.index(places[reading.index]) < reading.index:
                return None
            if (reading.seen - clean).norm() > 0.01 * clean.norm():
                raise WiringError(
                    f"A change to one reader's input is carried on to {reading.reader.name}, so edges cannot be "
                    "removed one by one. Each of `reads` must name a sublayer's own input, not the stream around it."
                )
            return clean.roll(1, dims=-1)

        self._run(Edit(dict(enumerate(self.sources)), disturb))

    def _run(self, edit: Edit, grads: bool = False) -> EditedPass:
        wiring = self._for_sources if 0 in edit.sources else self.wiring
        return EditedPass(self.model, wiring, self._batch.call, edit, grads)

    def _losses(self, output: Any) -> tuple[Tensor, Tensor]:
        """Each sequence's summed loss and its number of terms; one pair for all if the loss is a single number."""
        batch = self._batch
        if self._loss is not None:
            losses = self._loss(output, batch.given)
            if not isinstance(losses, Tensor) or losses.numel() not in (1, batch.call.batch):
                got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
                raise InputError(f"loss= must return one value, or one for each sequence; got {got}.")
        else:
            losses = default_loss(output, batch)
            # A causal model's own loss is one number, and scores the step from padding to the first real token.
            is_causal = batch.call.kwargs.get("labels") is None or getattr(self.model, "can_generate", bool)()
            if batch.targets is not None and is_causal:
                terms = next_token_loss(output, batch, "none").view(batch.targets.shape)
                wide = terms if terms.device.type == "mps" else terms.double()
                return wide.sum(dim=1), (batch.targets != IGNORED).sum(dim=1).to(terms.device)
        return losses.flatten(), torch.ones_like(losses.flatten()).detach()
