"""The paper's ablations of AttnRes, as the plain formula over stacked blocks."""

import math
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.models.config import ModelConfig
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.products import no_autocast, weighted_sum


class AblatedReader(nn.Module):
    """This is one reader of `n_blocks` blocks.

    Its weights pass through `hook_alpha` as [..., block], or with several heads as [..., head, block].
    """

    def __init__(self, config: ModelConfig, n_blocks: int) -> None:
        super().__init__()
        self.config = config
        width = config.d_model
        if config.query == "static":
            self.logits = nn.Parameter(torch.zeros(n_blocks * config.depth_heads))
        else:
            self.query = nn.Parameter(torch.zeros((width, width) if config.query == "input" else width))
            self.key_gain = nn.Parameter(torch.ones(width)) if config.key_norm else None
        self.hook_alpha: nn.Module = nn.Identity()

    def forward(self, blocks: list[Float[Tensor, "*tokens d"]]) -> Float[Tensor, "*tokens d"]:
        """Return this reader's mix of the `blocks`."""
        n_heads = self.config.depth_heads
        with no_autocast(blocks[0]):
            logits = self._logits(at_least_float32(torch.stack(blocks)))
        if self.config.window is not None:
            logits = _within_window(logits, self.config.window)
        weights = logits.softmax(dim=0) if self.config.depth_gate == "softmax" else logits.sigmoid()
        weights = weights.movedim(0, -1)
        weights = self.hook_alpha(weights) if n_heads > 1 else self.hook_alpha(weights.squeeze(-2)).unsqueeze(-2)
        blocks_by_head = [block.unflatten(-1, (n_heads, -1)) for block in blocks]
        mix, _ = weighted_sum(weights.movedim(-1, 0), blocks_by_head)
        return mix.flatten(-2)

    def _logits(self, blocks: Float[Tensor, "block *tokens d"]) -> Float[Tensor, "block *tokens head"]:
        n_heads, eps = self.config.depth_heads, self.config.norm_eps
        width = blocks.shape[-1]
        if self.config.query == "static":
            token_axes = [1] * (blocks.ndim - 2)
            logits = at_least_float32(self.logits).view(len(blocks), *token_axes, n_heads)
            return logits.expand(*blocks.shape[:-1], n_heads)
        query = at_least_float32(self.query)
        if self.config.query == "input":
            newest = F.rms_norm(blocks[-1], [width], eps=eps)
            # Without 1/√d, one Adam step on d² entries can saturate the softmax.
            query = F.linear(newest, query) / width**0.5
        if self.key_gain is not None:
            query = query * self.key_gain
        dots = (blocks * query).unflatten(-1, (n_heads, -1)).sum(dim=-1)
        if self.key_gain is None:
            return dots
        mean_square = torch.linalg.vector_norm(blocks, dim=-1, keepdim=True).square() / width
        return dots * (mean_square + eps).rsqrt()


def _within_window(logits: Float[Tensor, "block ..."], window: int) -> Float[Tensor, "block ..."]:
    """Set the logits to −∞, but for those of the embedding and of the latest `window` blocks."""
    other_axes = [1] * (logits.ndim - 1)
    index = torch.arange(len(logits), device=logits.device).view(-1, *other_axes)
    is_too_old = (index > 0) & (index < len(logits) - window)
    return logits.masked_fill(is_too_old, -math.inf)


class AblatedAttention(Scheme):
    """This is AttnRes with the ablations that its configuration names.

    The state is the embedding, each finished block, and the unfinished block's sum.
    """

    block_size: int

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.block_size = config.sublayers_per_block
        self.softmax = config.depth_gate == "softmax"
        self.readers = nn.ModuleList(
            AblatedReader(config, n_blocks=1 + math.ceil(index / self.block_size))
            for index in range(config.n_sublayers + 1)
        )

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        """Return the mix that reader `index` makes of the blocks in `state`."""
        return self.readers[index](state), state

    def write(self, state: State, output: Tensor, index: int) -> State:
        """Begin a new block with `output`, or add it to the unfinished one."""
        if index % self.block_size == 0:
            return [*state, output.to(state[0].dtype)]
        return [*state[:-1], state[-1] + output]

    def reported(self, index: int, path: str) -> dict[str, Any]:
        """Say where the weights of reader `index` are and, if its query is one learned vector, where that is."""
        config = self.config
        reader = f"{path}.readers.{index}"
        query: tuple[str, ...] = ()
        if config.query == "learned":
            query = (f"{reader}.query", f"{reader}.key_gain") if config.key_norm else (f"{reader}.query",)
        return {"weights": f"{reader}.hook_alpha", "heads": config.depth_heads, "window": config.window, "query": query}
