"""The models of `gpu_check.py`. They need only torch and transformers, and report no weights, so all is solved."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

VOCABULARY, WIDTH, HEAD_WIDTH, LENGTH = 256, 128, 64, 128

#: The shapes of Llama 3.2 1B and Llama 3 8B, and a stand-in. Width, width of the MLP, layers, and vocabulary.
LLAMAS = {"tiny": (WIDTH, 256, 2, VOCABULARY), "1B": (2048, 8192, 16, 128_256), "8B": (4096, 14_336, 32, 128_256)}


def llama(size: str = "tiny", dtype: torch.dtype = torch.float32) -> LlamaForCausalLM:
    """Return a Llama with random weights, on the default device."""
    torch.manual_seed(0)
    width, mlp_width, n_layers, vocabulary = LLAMAS[size]
    n_heads, n_key_heads = (2, 2) if size == "tiny" else (32, 8)
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=n_layers,
        num_attention_heads=n_heads,
        num_key_value_heads=n_key_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=size == "1B",
        use_cache=False,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype).train()


class Attention(nn.Module):
    """Causal attention, whose kernel can be swapped by setting `attend` and `attend_options`."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.attend: Callable[..., Tensor] = partial(F.scaled_dot_product_attention, is_causal=True)
        self.attend_options: Callable[[int], dict[str, Any]] = lambda length: {}

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.qkv(hidden).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4).contiguous()
        mixed = self.attend(query, key, value, **self.attend_options(hidden.shape[1]))
        return self.out(mixed.transpose(1, 2).flatten(2))


class DepthMix(nn.Module):
    """The paper's softmax over blocks. Its query is random, since one of zeros would hide a wrong weight."""

    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(WIDTH) / WIDTH**0.5)

    def forward(self, blocks: list[Tensor]) -> Tensor:
        values = torch.stack(blocks)
        logits = (F.rms_norm(values, (WIDTH,), eps=1e-6) * self.query).sum(-1, keepdim=True)
        return (logits.softmax(0) * values).sum(0)


class Layer(nn.Module):
    """Attention and an MLP, whose outputs add up to one block."""

    def __init__(self) -> None:
        super().__init__()
        self.attn_mix, self.attn_norm, self.attn = DepthMix(), nn.LayerNorm(WIDTH), Attention()
        self.mlp_mix, self.mlp_norm = DepthMix(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, blocks: list[Tensor]) -> Tensor:
        attended = self.attn(self.attn_norm(self.attn_mix(blocks)))
        return attended + self.mlp(self.mlp_norm(self.mlp_mix([*blocks, attended])))


class BlockAttnRes(nn.Module):
    """A Block AttnRes decoder of two layers, with the same weights each time that it is made."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.3)  # about as large as the sublayers' outputs
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.final_mix, self.final_norm = DepthMix(), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids: Tensor) -> Tensor:
        blocks = [self.embed(input_ids)]
        for layer in self.layers:
            blocks = [*blocks, layer(blocks)]
        return self.head(self.final_norm(self.final_mix(blocks)))


def batch(step: int) -> Tensor:
    """Return a step's token ids. The default sample of 256 tokens covers them all."""
    return torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(step))


def next_token_loss(model: Callable[[Tensor], Any], ids: Tensor) -> Tensor:
    """Return the loss that `al.capture` takes by default."""
    output = model(ids)
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())
