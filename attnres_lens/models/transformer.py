"""The decoder. Every reader, source and alpha passes through a TransformerLens hook point."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from attnres_lens.hooks.wiring import Source, Wiring
from attnres_lens.models.attnres import DepthAttention
from attnres_lens.models.config import ModelConfig
from attnres_lens.models.standard import Sum
from attnres_lens.models.sublayers import MLP, Attention, Positions
from attnres_lens.schema import EMBED, FINAL
from attnres_lens.text import ByteTokenizer

SCHEMES: dict[str, type[Sum | DepthAttention]] = {"standard": Sum, "full": DepthAttention, "block": DepthAttention}
INIT_STD = 0.02


class Read(nn.Module):
    """Mix the earlier sources, then normalise."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.mix = SCHEMES[config.residual](config)
        self.hook_in = HookPoint()
        self.norm = nn.RMSNorm(config.d_model, eps=config.norm_eps)

    def read(self, state: list[Tensor]) -> Float[Tensor, "batch pos d"]:
        return self.norm(self.hook_in(self.mix(state)))


class Sublayer(Read):
    def __init__(self, config: ModelConfig, fn: nn.Module, index: int) -> None:
        super().__init__(config)
        self.index = index
        self.fn = fn
        self.hook_out = HookPoint()

    def forward(self, state: list[Tensor], positions: Positions) -> list[Tensor]:
        output = self.hook_out(self.fn(self.read(state), positions))
        return self.mix.add(state, output, self.index)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.attn = Sublayer(config, Attention(config), 2 * index)
        self.mlp = Sublayer(config, MLP(config), 2 * index + 1)

    def forward(self, state: list[Tensor], positions: Positions) -> list[Tensor]:
        return self.mlp(self.attn(state, positions), positions)


class Transformer(HookedRootModule):
    """Token ids to logits. Under one seed, all schemes start from the same values of the weights that they share.

    Hook points: `hook_embed`; `layers.N.attn` and `layers.N.mlp`, each with `.hook_in` (the reader), `.hook_out`
    (the source) and, under AttnRes, `.mix.hook_alpha`; `final.hook_in` and `final.mix.hook_alpha`.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = ByteTokenizer() if config.vocab_size == ByteTokenizer.vocab_size else None
        self.embed = nn.Embedding(config.vocab_size, config.d_model)
        self.hook_embed = HookPoint()
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.n_layers))
        self.final = Read(config)
        self.head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.head.weight = self.embed.weight
        for parameter in self.parameters():
            if parameter.ndim == 2:
                torch.nn.init.normal_(parameter, std=INIT_STD)
        self.setup()

    def forward(
        self, input_ids: Int[Tensor, "batch pos"], attention_mask: Int[Tensor, "batch pos"] | None = None
    ) -> Float[Tensor, "batch pos vocab"]:
        state = [self.hook_embed(self.embed(input_ids))]
        positions = Positions.of(self.config, state[0], attention_mask)
        for layer in self.layers:
            state = layer(state, positions)
        return self.head(self.final.read(state))

    def lens_wiring(self) -> Wiring:
        """This model's own account of its readers and sources, which spares measuring them."""
        paths = {f"{kind}.{n}": f"layers.{n}.{kind}" for n in range(self.config.n_layers) for kind in ("attn", "mlp")}
        return Wiring(
            reads=[
                self.get_submodule(path).mix.describe(name, f"{path}.norm", f"{path}.mix")
                for name, path in (paths | {FINAL: "final"}).items()
            ],
            writes=[
                Source(EMBED, "hook_embed", params=("embed",), tied=self.config.tie_embeddings),
                *(Source(name, f"{path}.hook_out", params=(f"{path}.fn",)) for name, path in paths.items()),
            ],
            block_size=self.final.mix.block_size,
            softmax=self.final.mix.block_size is not None,
        )
