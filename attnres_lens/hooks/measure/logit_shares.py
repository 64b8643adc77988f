"""Each source's direct share of the predicted logit.

With the final norm's scale held at its value, the logit is linear in the final reader's input:
`logit = Σ_i k · w · (gain ⊙ centred(M_i v_i)) + bias`, where w is the head's row for the predicted token.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.calls import pick
from attnres_lens.hooks.core.inputs import logits_of, vocabulary_size
from attnres_lens.hooks.core.taps import Hook
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.core.wiring import Reader
from attnres_lens.hooks.measure.passes import Pass

LARGE = 128.0  # an input on which no norm's eps counts, and whose square float16 can hold


class Head:
    """The last linear layer after the final reader that is wide enough for the vocabulary, at the sampled tokens."""

    def __init__(self, model: nn.Module, final: Reader, current: Callable[[], Pass | None], guard: Callable) -> None:
        self._model, self._final, self._current, self._guard = model, final, current, guard
        self._seen: dict[str, Tensor] = {}

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as hooks:
            named = getattr(self._model, "get_output_embeddings", lambda: None)()
            least = vocabulary_size(self._model) or 1
            for module in [named] if isinstance(named, nn.Linear) else self._model.modules():
                if isinstance(module, nn.Linear) and (module is named or module.out_features >= least):
                    hooks.enter_context(module.register_forward_hook(Hook(self._guard()(self._see))))
            yield

    def _see(self, head: nn.Linear, args: tuple, output: Tensor) -> None:
        current = self._current()
        if current is None or len(current.n_seen) < len(current.wiring.readers) or not args:
            return
        self._seen = {}
        if args[0].shape[-1] != current.width or args[0].shape[:-1].numel() != current.grid.real.numel():
            return
        pos_first = self._final.pos_first and args[0].shape[:2] != current.grid.real.shape
        logit, predicted = current.sampled(output, pos_first).max(dim=-1)
        head_bias = torch.zeros_like(logit) if head.bias is None else head.bias.to(logit.device)[predicted]
        self._seen = {
            "predicted": predicted,
            "logit": logit,
            "head_bias": head_bias,
            "row": head.weight.to(logit.device)[predicted],
            "input": current.sampled(args[0], pos_first),
        } | self._norm(current.sample[f"reader.{len(current.n_seen) - 1}"])

    def see_output(self, output: Any) -> None:
        """Some models multiply the head's output by a constant. A soft cap is no constant, and is left out."""
        current, logits = self._current(), logits_of(output)
        if self._seen and current is not None and logits is not None and logits.shape[:-1] == current.grid.real.shape:
            own, predicted = at_least_float32(self._seen["logit"]), self._seen["predicted"]
            final = current.sampled(logits, False).gather(1, predicted.clamp(max=logits.shape[-1] - 1)[:, None])[:, 0]
            factor = (final * own).sum() / own.square().sum()
            fits = (final - factor * own).norm() <= 2 * torch.finfo(self._seen["logit"].dtype).eps * final.norm()
            for name in ("logit", "head_bias", "row"):
                self._seen[name] = self._seen[name] * torch.where(fits, factor, 1)

    def _norm(self, like: Float[Tensor, "token d"]) -> dict[str, Tensor]:
        """The final norm's gain and bias: from the wiring where it hides the stream, and otherwise by trying it."""
        final, ones = self._final, torch.ones_like(like[0])
        module = self._model.get_submodule(final.module)
        if final.normed or final.side != "input" or any(it.ndim > 1 for it in module.parameters()):
            gain, bias = (parameters.vector(self._model, it) if it else None for it in (final.gain, final.bias))
            return {
                "gain": ones if gain is None else final.gain_offset + gain,
                "bias": 0 * ones if bias is None else bias,
            }
        signs = 1 - 2 * (torch.arange(len(ones), device=ones.device) % 2).to(ones.dtype)
        tried = pick(module.forward(torch.stack([LARGE * signs, -LARGE * signs])[None]), ())
        assert tried is not None
        up, down = at_least_float32(tried.reshape(2, -1))
        return {"gain": (up - down) / 2 * signs, "bias": (up + down) / 2}

    @torch.no_grad()
    def shares(
        self, sources: list[Tensor], coefficient: Float[Tensor, "token source"], limit: float
    ) -> Mapping[str, Tensor]:
        """NaN for a token whose head input is not, within `limit`, a norm of the mix. Nothing if no head was seen."""
        if not self._seen:
            return {}
        seen = {name: it.to(coefficient.device, coefficient.dtype) for name, it in self._seen.items()}
        parts = coefficient[..., None] * torch.stack(sources, dim=1).to(coefficient)
        target = seen["input"] - seen["bias"]
        best, least = torch.full_like(coefficient, math.nan), torch.full_like(coefficient[:, :1], limit)
        for form in (parts - parts.mean(dim=-1, keepdim=True), parts):  # a LayerNorm's, and an RMSNorm's
            form = form * seen["gain"]
            mix = form.sum(dim=1)
            scale = (mix * target).sum(dim=-1, keepdim=True) / mix.square().sum(dim=-1, keepdim=True)
            miss = (target - scale * mix).norm(dim=-1, keepdim=True) / target.norm(dim=-1, keepdim=True)
            best = torch.where(miss < least, scale * (form * seen["row"][:, None]).sum(dim=-1), best)
            least = least.fmin(miss)
        return {
            "sample/token_logit_share": best,
            "sample/token_logit": seen["logit"],
            "sample/token_logit_bias": seen["head_bias"] + (seen["row"] * seen["bias"]).sum(dim=-1),
            "sample/token_predicted_id": self._seen["predicted"],
        }
