"""What a sublayer computes from its normalised input: rotary self-attention, or a SwiGLU MLP."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional as F

from attnres_lens.models.config import ModelConfig


class KVCache:
    """This keeps each attention's keys and values of up to `capacity` tokens, in buffers that are made once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        """This many tokens have been through the whole model."""
        self._buffers: dict[nn.Module, Tensor] = {}

    def extend(
        self, owner: nn.Module, new_keys: Float[Tensor, "batch head pos d_head"], new_values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Store the newest tokens' keys and values for the attention `owner`, and return those of all tokens so far."""
        batch, n_heads, n_new, d_head = new_keys.shape
        if owner not in self._buffers:
            self._buffers[owner] = new_keys.new_empty(2, batch, n_heads, self.capacity, d_head)
        keys, values = self._buffers[owner][..., : self.length + n_new, :]
        keys[..., self.length :, :] = new_keys
        values[..., self.length :, :] = new_values
        return keys, values


@dataclass(frozen=True)
class Positions:
    """This says where each token stands and what it may attend to. It is worked out once per forward pass."""

    cos: Float[Tensor, "#batch 1 pos half_head"]
    sin: Float[Tensor, "#batch 1 pos half_head"]
    allowed: Bool[Tensor, "#batch 1 pos seen"] | None
    """It is None if plain causal attention is all that is needed."""
    cache: KVCache | None = None

    @classmethod
    def of(
        cls, config: ModelConfig, embedded: Tensor, attention_mask: Tensor | None, cache: KVCache | None = None
    ) -> "Positions":
        """Work out the positions of some tokens. Padding takes up no position.

        Args:
            config: The model's shape.
            embedded: The tokens' embeddings. With a cache, they follow the tokens in it.
            attention_mask: It marks the real tokens, the cached ones included.
            cache: The keys and values of earlier tokens.
        """
        n_cached = 0 if cache is None else cache.length
        key_index = torch.arange(n_cached + embedded.shape[1], device=embedded.device)
        query_index = key_index[n_cached:, None]
        position = query_index.T
        allowed = None
        if attention_mask is not None:
            is_real = attention_mask.bool()
            position = (is_real.cumsum(-1) - 1).clamp(min=0)[:, n_cached:]
            allowed = is_real[:, None, None] & (query_index >= key_index)
            # Padding attends to itself: a row with nothing to attend to gives NaN on some kernels.
            allowed = allowed | (query_index == key_index)
        elif n_cached:
            allowed = (query_index >= key_index)[None, None]
        half_head = config.d_model // config.n_heads // 2
        dtype = torch.promote_types(embedded.dtype, torch.float32)
        frequency = config.rope_base ** (-torch.arange(half_head, device=embedded.device, dtype=dtype) / half_head)
        angle = position[:, None, :, None] * frequency
        return cls(angle.cos(), angle.sin(), allowed, cache)

    def rotate(self, heads: Float[Tensor, "batch head pos d_head"]) -> Float[Tensor, "batch head pos d_head"]:
        """Turn each pair of channels of the queries or keys in `heads` by its position's angle."""
        first, second = heads.chunk(2, dim=-1)
        turned = [first * self.cos - second * self.sin, first * self.sin + second * self.cos]
        return torch.cat(turned, dim=-1).to(heads.dtype)


class Attention(nn.Module):
    """This is causal self-attention with rotary positions."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.n_heads = config.n_heads
        self.qkv = nn.Linear(config.d_model, 3 * config.d_model, bias=False)
        self.out = nn.Linear(config.d_model, config.d_model, bias=False)

    def forward(self, x: Float[Tensor, "batch pos d"], positions: Positions) -> Float[Tensor, "batch pos d"]:
        """Let each token of `x` attend to those that `positions` allows."""
        projected = self.qkv(x).unflatten(-1, (3, self.n_heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)  # each is [batch, head, pos, d_head]
        queries, keys = positions.rotate(queries), positions.rotate(keys)
        if positions.cache is not None:
            keys, values = positions.cache.extend(self, keys, values)
        is_causal = positions.allowed is None
        heads = F.scaled_dot_product_attention(queries, keys, values, positions.allowed, is_causal=is_causal)
        return self.out(heads.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """This is a SwiGLU MLP."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden = config.d_mlp or 8 * math.ceil(config.d_model / 3)
        self.gate_up = nn.Linear(config.d_model, 2 * hidden, bias=False)
        self.out = nn.Linear(hidden, config.d_model, bias=False)

    def forward(self, x: Float[Tensor, "batch pos d"], _positions: Positions) -> Float[Tensor, "batch pos d"]:
        """Transform each token of `x` on its own. The positions are taken only so that it is called like attention."""
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.out(F.silu(gate) * up)
