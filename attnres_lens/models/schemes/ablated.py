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
    """Its weights pass through `hook_alpha` as [..., block], or with several heads as [..., head, block]."""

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
        config, heads = self.config, self.config.depth_heads
        with no_autocast(blocks[0]):
            logits = self._logits(at_least_float32(torch.stack(blocks)))
        if config.window is not None:
            age = torch.arange(len(blocks) - 1, -1, -1, device=logits.device).view(-1, *[1] * (logits.ndim - 1))
            logits = logits.masked_fill((age >= config.window) & (age < len(blocks) - 1), -math.inf)
        weights = (logits.softmax(dim=0) if config.depth_gate == "softmax" else logits.sigmoid()).movedim(0, -1)
        weights = self.hook_alpha(weights) if heads > 1 else self.hook_alpha(weights.squeeze(-2)).unsqueeze(-2)
        return weighted_sum(weights.movedim(-1, 0), [it.unflatten(-1, (heads, -1)) for it in blocks])[0].flatten(-2)

    def _logits(self, blocks: Float[Tensor, "block *tokens d"]) -> Float[Tensor, "block *tokens head"]:
        config, heads = self.config, self.config.depth_heads
        if config.query == "static":
            shape = (len(blocks), *[1] * (blocks.ndim - 2), heads)
            return at_least_float32(self.logits).view(shape).expand(*blocks.shape[:-1], heads)
        query = at_least_float32(self.query)
        if config.query == "input":
            # Without 1/√d, one Adam step on d² entries can saturate the softmax.
            query = F.linear(F.rms_norm(blocks[-1], blocks.shape[-1:], eps=config.norm_eps), query) / len(query) ** 0.5
        if self.key_gain is None:
            return (blocks * query).unflatten(-1, (heads, -1)).sum(dim=-1)
        dots = (blocks * (query * self.key_gain)).unflatten(-1, (heads, -1)).sum(dim=-1)
        mean_square = torch.linalg.vector_norm(blocks, dim=-1, keepdim=True).square() / blocks.shape[-1]
        return dots * (mean_square + config.norm_eps).rsqrt()


class AblatedAttention(Scheme):
    """Its state is the embedding, each finished block, and the unfinished block's sum."""

    block_size: int

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.block_size, self.softmax = config, config.sublayers_per_block, config.depth_gate == "softmax"
        self.readers = nn.ModuleList(
            AblatedReader(config, 1 + math.ceil(index / self.block_size)) for index in range(config.n_sublayers + 1)
        )

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        return self.readers[index](state), state

    def write(self, state: State, output: Tensor, index: int) -> State:
        if index % self.block_size == 0:
            return [*state, output.to(state[0].dtype)]
        return [*state[:-1], state[-1] + output]

    def reported(self, index: int, path: str) -> dict[str, Any]:
        config, reader = self.config, f"{path}.readers.{index}"
        factors = ["query", "key_gain"][: 1 + config.key_norm] if config.query == "learned" else []
        query = tuple(f"{reader}.{it}" for it in factors)
        return {"weights": f"{reader}.hook_alpha", "heads": config.depth_heads, "window": config.window, "query": query}
