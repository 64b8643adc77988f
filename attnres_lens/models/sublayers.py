"""What a sublayer computes from its normalised input: rotary self-attention, or a SwiGLU MLP."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional as F

from attnres_lens.models.config import ModelConfig


class KVCache:
    """Each attention's keys and values of the tokens so far, in buffers that are made once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        """Tokens that have been through the whole model."""
        self._buffers: dict[nn.Module, Tensor] = {}

    def extend(self, owner: nn.Module, k: Float[Tensor, "batch head pos d_head"], v: Tensor) -> tuple[Tensor, Tensor]:
        if owner not in self._buffers:
            self._buffers[owner] = k.new_empty(2, *k.shape[:2], self.capacity, k.shape[3])
        keys, values = self._buffers[owner][..., : self.length + k.shape[2], :]
        keys[..., self.length :, :], values[..., self.length :, :] = k, v
        return keys, values


@dataclass(frozen=True)
class Positions:
    """Where each token stands and what it may attend to, worked out once per forward pass."""

    cos: Float[Tensor, "#batch 1 pos half_head"]
    sin: Float[Tensor, "#batch 1 pos half_head"]
    allowed: Bool[Tensor, "#batch 1 pos seen"] | None
    """None if causal attention says it all."""
    cache: KVCache | None = None

    @classmethod
    def of(
        cls, config: ModelConfig, embedded: Tensor, attention_mask: Tensor | None, cache: KVCache | None = None
    ) -> "Positions":
        """With a cache, `embedded` follows the tokens in it, and the mask covers both."""
        start = 0 if cache is None else cache.length
        seen = torch.arange(start + embedded.shape[1], device=embedded.device)
        index = seen[start:, None]
        position, allowed = index.T, None
        if attention_mask is not None:
            real = attention_mask.bool()
            position = (real.cumsum(-1) - 1).clamp(min=0)[:, start:]
            # Padding attends to itself: a row with nothing to attend to gives NaN on some kernels.
            allowed = (real[:, None, None] & (index >= seen)) | (index == seen)
        elif start:
            allowed = (index >= seen)[None, None]
        half = config.d_model // config.n_heads // 2
        wide = torch.promote_types(embedded.dtype, torch.float32)
        frequency = config.rope_base ** (-torch.arange(half, device=embedded.device, dtype=wide) / half)
        angle = position[:, None, :, None] * frequency
        return cls(angle.cos(), angle.sin(), allowed, cache)

    def rotate(self, x: Float[Tensor, "batch head pos d_head"]) -> Float[Tensor, "batch head pos d_head"]:
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * self.cos - b * self.sin, a * self.sin + b * self.cos], dim=-1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.n_heads = config.n_heads
        self.qkv = nn.Linear(config.d_model, 3 * config.d_model, bias=False)
        self.out = nn.Linear(config.d_model, config.d_model, bias=False)

    def forward(self, x: Float[Tensor, "batch pos d"], positions: Positions) -> Float[Tensor, "batch pos d"]:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = positions.rotate(q), positions.rotate(k)
        if positions.cache is not None:
            k, v = positions.cache.extend(self, k, v)
        heads = F.scaled_dot_product_attention(q, k, v, positions.allowed, is_causal=positions.allowed is None)
        return self.out(heads.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden = config.d_mlp or 8 * math.ceil(config.d_model / 3)
        self.gate_up = nn.Linear(config.d_model, 2 * hidden, bias=False)
        self.out = nn.Linear(hidden, config.d_model, bias=False)

    def forward(self, x: Float[Tensor, "batch pos d"], _positions: Positions) -> Float[Tensor, "batch pos d"]:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.out(F.silu(gate) * up)
