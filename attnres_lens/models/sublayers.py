"""What a sublayer computes from its normalised input: rotary self-attention, or a SwiGLU MLP."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional as F

from attnres_lens.models.config import ModelConfig


@dataclass(frozen=True)
class Positions:
    """Where each token stands and what it may attend to, worked out once per forward pass."""

    cos: Float[Tensor, "#batch 1 pos half_head"]
    sin: Float[Tensor, "#batch 1 pos half_head"]
    allowed: Bool[Tensor, "batch 1 pos pos"] | None

    @classmethod
    def of(cls, config: ModelConfig, embedded: Tensor, attention_mask: Tensor | None) -> "Positions":
        index = torch.arange(embedded.shape[1], device=embedded.device)
        position, allowed = index[None], None
        if attention_mask is not None:
            real = attention_mask.bool()
            position = (real.cumsum(-1) - 1).clamp(min=0)
            # Padding attends to itself: a row with nothing to attend to gives NaN on some kernels.
            allowed = (real[:, None, None] & (index[:, None] >= index)) | (index[:, None] == index)
        half = config.d_model // config.n_heads // 2
        wide = torch.promote_types(embedded.dtype, torch.float32)
        frequency = config.rope_base ** (-torch.arange(half, device=embedded.device, dtype=wide) / half)
        angle = position[:, None, :, None] * frequency
        return cls(angle.cos(), angle.sin(), allowed)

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
        heads = F.scaled_dot_product_attention(
            positions.rotate(q), positions.rotate(k), v, positions.allowed, is_causal=positions.allowed is None
        )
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
