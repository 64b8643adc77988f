"""Attention Residuals (Kimi Team, arXiv:2603.15031): a softmax over earlier blocks, per token."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from attnres_lens.errors import InputError, require_count
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.products import key_logits, weighted_sum
from attnres_lens.models.schemes.two_phase import TwoPhase


def depth_attention(
    blocks: Sequence[Float[Tensor, "*tokens d"]], query: Float[Tensor, " d"], eps: float = 1e-6
) -> Float[Tensor, "*tokens d"]:
    """One reader on its own: `Σ softmax_i(query · RMSNorm(b_i)) b_i`. `DepthAttention` shares work among readers."""
    logits, values = zip(*(key_logits(it, query[None], eps) for it in blocks), strict=True)
    return weighted_sum(torch.cat(logits).softmax(dim=0), values)[0]


class Query(nn.Module):
    """One reader's parameters. Its weights pass through `hook_alpha` as [..., block]."""

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(d_model))
        self.key_gain = nn.Parameter(torch.ones(d_model))
        self.hook_alpha: nn.Module = nn.Identity()

    def forward(self, logits: Float[Tensor, "block *tokens"]) -> Float[Tensor, "block *tokens"]:
        return self.hook_alpha(logits.softmax(dim=0).movedim(0, -1)).movedim(-1, 0)


class DepthAttention(Scheme):
    """Block AttnRes for a model of `n_sublayers`; Full AttnRes is `block_size=1`. See `Scheme` for the loop.

    Only keys are normalised, and there is no 1/√d. Queries do not depend on the input, so a finished block is scored
    against all later queries at once. Each reader must therefore be read once, in order.

    The state is the effective queries, the finished blocks' logits as [reader still to come, block, ...], the
    finished blocks, and the unfinished block's sum if there is one.
    """

    softmax = True
    block_size: int

    def __init__(self, d_model: int, n_sublayers: int, block_size: int = 1, eps: float = 1e-6) -> None:
        super().__init__()
        for name, value in {"d_model": d_model, "n_sublayers": n_sublayers, "block_size": block_size}.items():
            require_count(name, value)
        self.block_size, self.eps = block_size, eps
        self.readers = nn.ModuleList(Query(d_model) for _ in range(n_sublayers + 1))

    def queries(self) -> Float[Tensor, "reader d"]:
        """The effective queries: each times its key norm's gain."""
        query, gain = (torch.stack([getattr(it, name) for it in self.readers]) for name in ("query", "key_gain"))
        return at_least_float32(query) * gain

    def start(self, embedding: Tensor) -> State:
        queries = self.queries()
        logits, embedding = key_logits(embedding, queries, self.eps)
        return [queries, logits[:, None], embedding]

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        queries, scores, *blocks = state
        if not len(scores) or index != len(queries) - len(scores):
            raise InputError(
                f"Readers 0 to {len(queries) - 1} are read once each, in order, and each from the state that the last "
                f"call returned. This state is at reader {len(queries) - len(scores)}; got {index}."
            )
        own, later = scores.split([1, len(scores) - 1])
        logits = own.squeeze(0)
        if len(blocks) > len(logits):
            unfinished, blocks[-1] = key_logits(blocks[-1], queries[index : index + 1], self.eps)
            logits = torch.cat([logits, unfinished])
        h, blocks = weighted_sum(self.readers[index](logits), blocks)
        return h, [queries, later, *blocks]

    def write(self, state: State, output: Tensor, index: int) -> State:
        queries, scores, *blocks = state
        if len(blocks) != 1 + -(-index // self.block_size):
            raise InputError(f"Each sublayer is written once, in order; this state does not fit sublayer {index}.")
        # Under autocast, sums stay in the embedding's precision, as a standard stream does.
        total = output.to(blocks[0].dtype) if index % self.block_size == 0 else blocks.pop() + output
        if (index + 1) % self.block_size == 0:
            logits, total = key_logits(total, queries[len(queries) - len(scores) :], self.eps)
            scores = torch.cat([scores, logits[:, None]], dim=1)
        return [queries, scores, *blocks, total]

    def reported(self, index: int, path: str) -> dict[str, Any]:
        reader = f"{path}.readers.{index}"
        return {"weights": f"{reader}.hook_alpha", "query": (f"{reader}.query", f"{reader}.key_gain")}

    def for_inference(self) -> Scheme:
        """Two-phase inference never forms alpha, so a hook on it keeps the one-phase path."""
        hooked = any(it._forward_hooks or it._forward_pre_hooks for it in self.readers.modules())
        return self if hooked else TwoPhase(self.queries().detach(), self.block_size, self.eps)
