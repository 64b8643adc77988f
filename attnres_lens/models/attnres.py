"""Attention Residuals (Kimi Team, arXiv:2603.15031): a softmax over earlier blocks, per token."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from attnres_lens.hooks.wiring import Reader
from attnres_lens.models.config import ModelConfig


class DepthAttention(nn.Module):
    """`alpha = softmax_i(query · RMSNorm(b_i))` and `h = Σ alpha_i b_i`.

    Its state is the embedding, each finished block, and the unfinished block's sum so far.
    Only keys are normalised, and there is no 1/√d. Full AttnRes is the case of one sublayer per block.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.block_size = 1 if config.residual == "full" else config.block_size
        self.eps = config.norm_eps
        self.query = nn.Parameter(torch.zeros(config.d_model))
        self.key_gain = nn.Parameter(torch.ones(config.d_model))
        self.hook_alpha = HookPoint()  # [batch, pos, block]

    def forward(self, state: list[Float[Tensor, "batch pos d"]]) -> Float[Tensor, "batch pos d"]:
        blocks = torch.stack(state)
        # Squares overflow float16, and autocast would round the logits to 8 bits.
        wide = blocks.to(torch.promote_types(blocks.dtype, torch.float32))
        with torch.autocast(blocks.device.type, enabled=False):
            mean_square = torch.linalg.vector_norm(wide, dim=-1).square() / wide.shape[-1]
            logits = wide @ (self.query * self.key_gain).to(wide.dtype) * (mean_square + self.eps).rsqrt()
            alpha = self.hook_alpha(logits.softmax(dim=0).movedim(0, -1))
            return (alpha.movedim(-1, 0)[..., None] * wide).sum(dim=0).to(blocks.dtype)

    def add(self, state: list[Tensor], output: Tensor, index: int) -> list[Tensor]:
        if index % self.block_size == 0:
            return [*state, output]
        return [*state[:-1], state[-1] + output]

    def describe(self, name: str, module: str, path: str) -> Reader:
        return Reader(name, module, weights=f"{path}.hook_alpha", query=(f"{path}.query", f"{path}.key_gain"))
