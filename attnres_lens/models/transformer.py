"""The decoder. Every reader, source and alpha passes through a TransformerLens hook point."""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from attnres_lens.hooks.core.wiring import Reader, Source, Wiring
from attnres_lens.models.config import ModelConfig
from attnres_lens.models.generation import generate
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.registry import SCHEMES
from attnres_lens.models.sublayers import MLP, Attention, KVCache, Positions
from attnres_lens.schema import EMBED, FINAL
from attnres_lens.text import ByteTokenizer

INIT_STD = 0.02


class Read(nn.Module):
    """Mix the earlier sources, then normalise."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.hook_in = HookPoint()
        self.norm = nn.RMSNorm(config.d_model, eps=config.norm_eps)

    def read(self, state: State, scheme: Scheme) -> tuple[Float[Tensor, "batch pos d"], State]:
        h, state = scheme.read(state, self.index)
        return self.norm(self.hook_in(h)), state


class Sublayer(Read):
    def __init__(self, config: ModelConfig, fn: nn.Module, index: int) -> None:
        super().__init__(config, index)
        self.fn = fn
        self.hook_out = HookPoint()

    def forward(self, state: State, scheme: Scheme, positions: Positions) -> State:
        x, state = self.read(state, scheme)
        return scheme.write(state, self.hook_out(self.fn(x, positions)), self.index)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.attn = Sublayer(config, Attention(config), 2 * index)
        self.mlp = Sublayer(config, MLP(config), 2 * index + 1)

    def forward(self, state: State, scheme: Scheme, positions: Positions) -> State:
        return self.mlp(self.attn(state, scheme, positions), scheme, positions)


class Transformer(HookedRootModule):
    """Token ids to logits. Under one seed, all schemes start from the same values of the weights that they share.

    Hook points: `hook_embed`; `layers.N.attn` and `layers.N.mlp`, each with `.hook_in` (the reader), `.hook_out`
    (the source) and, under AttnRes, `.hook_alpha`; `final.hook_in` and `final.hook_alpha`.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = ByteTokenizer() if config.vocab_size == ByteTokenizer.vocab_size else None
        self.embed = nn.Embedding(config.vocab_size, config.d_model)
        self.hook_embed = HookPoint()
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.n_layers))
        self.final = Read(config, config.n_sublayers)
        self.head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.head.weight = self.embed.weight
        for parameter in self.parameters():
            if parameter.ndim == 2:
                torch.nn.init.normal_(parameter, std=INIT_STD)
        # Last, so that whatever random numbers it draws, the shared weights stay the same.
        self.scheme = SCHEMES[config.residual](config)
        for (_, path), reader in zip(self._places(), getattr(self.scheme, "readers", ()), strict=False):
            if hasattr(reader, "hook_alpha"):  # one hook point in two places, named after the first
                self.get_submodule(path).hook_alpha = reader.hook_alpha = HookPoint()
        self.setup()

    def forward(
        self, input_ids: Int[Tensor, "batch pos"], attention_mask: Int[Tensor, "batch pos"] | None = None
    ) -> Float[Tensor, "batch pos vocab"]:
        return self.head(self.features(input_ids, attention_mask, self.scheme))

    def features(
        self, input_ids: Tensor, attention_mask: Tensor | None, scheme: Scheme, cache: KVCache | None = None
    ) -> Float[Tensor, "batch pos d"]:
        """What the head reads."""
        embedding = self.hook_embed(self.embed(input_ids))
        state, positions = scheme.start(embedding), Positions.of(self.config, embedding, attention_mask, cache)
        for layer in self.layers:
            state = layer(state, scheme, positions)
        return self.final.read(state, scheme)[0]

    generate = generate

    def lens_wiring(self) -> Wiring:
        """This model's own account of its readers and sources, which spares measuring them."""
        places = list(self._places())
        return Wiring(
            reads=[
                Reader(name, f"{path}.norm", **self.scheme.reported(index, "scheme"))
                for index, (name, path) in enumerate(places)
            ],
            writes=[
                Source(EMBED, "hook_embed", params=("embed",), tied=self.config.tie_embeddings),
                *(Source(name, f"{path}.hook_out", params=(f"{path}.fn",)) for name, path in places[:-1]),
            ],
            block_size=self.scheme.block_size,
            softmax=self.scheme.softmax,
        )

    def _places(self) -> Iterator[tuple[str, str]]:
        """Each reader's name and path."""
        for layer in range(self.config.n_layers):
            for kind in ("attn", "mlp"):
                yield f"{kind}.{layer}", f"layers.{layer}.{kind}"
        yield FINAL, "final"
