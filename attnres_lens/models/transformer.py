"""The decoder. Every reader, source and alpha passes through a TransformerLens hook point."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from attnres_lens.errors import InputError, require_count
from attnres_lens.hooks.core.wiring import Reader, Source, Wiring
from attnres_lens.models.config import ModelConfig
from attnres_lens.models.generation import check_prompt, choose_tokens
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.one_token import for_decoding
from attnres_lens.models.schemes.registry import SCHEMES
from attnres_lens.models.sublayers import MLP, Attention, KVCache, Positions
from attnres_lens.schema import EMBED, FINAL
from attnres_lens.text import ByteTokenizer

INIT_STD = 0.02


class NormedReader(nn.Module):
    """This module asks the scheme for the mix of earlier sources that reader `index` gets, and normalises it."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.hook_in = HookPoint()
        self.norm = nn.RMSNorm(config.d_model, eps=config.norm_eps)

    def read(self, state: State, scheme: Scheme) -> tuple[Float[Tensor, "batch pos d"], State]:
        """Return the normalised mix that `scheme` makes of `state`, and the state after that."""
        mix, state = scheme.read(state, self.index)
        return self.norm(self.hook_in(mix)), state


class DecoderSublayer(NormedReader):
    """A sublayer reads its input, applies `fn` (attention or an MLP), and hands the output to the scheme."""

    def __init__(self, config: ModelConfig, fn: nn.Module, index: int) -> None:
        super().__init__(config, index)
        self.fn = fn
        self.hook_out = HookPoint()

    def forward(self, state: State, scheme: Scheme, positions: Positions) -> State:
        """Return the scheme's state after this sublayer."""
        normed, state = self.read(state, scheme)
        output = self.hook_out(self.fn(normed, positions))
        return scheme.write(state, output, self.index)


class DecoderLayer(nn.Module):
    """A layer is two sublayers: attention, and then an MLP."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.attn = DecoderSublayer(config, Attention(config), 2 * index)
        self.mlp = DecoderSublayer(config, MLP(config), 2 * index + 1)

    def forward(self, state: State, scheme: Scheme, positions: Positions) -> State:
        """Return the scheme's state after both sublayers."""
        state = self.attn(state, scheme, positions)
        return self.mlp(state, scheme, positions)


class Transformer(HookedRootModule):
    """This PreNorm decoder turns token ids into logits, with the residual scheme that its configuration names.

    Under one seed, all schemes start from the same values of the weights that they share.

    Its hook points are `hook_embed`; `layers.N.attn` and `layers.N.mlp`, each with `.hook_in` (the reader),
    `.hook_out` (the source) and, under AttnRes, `.hook_alpha`; and `final.hook_in` and `final.hook_alpha`.

    Args:
        config: The model's shape and scheme.

    Example:
        model = Transformer(ModelConfig(residual="block", block_size=4))
        logits, cache = model.run_with_cache(torch.tensor([[72, 105]]))
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = ByteTokenizer() if config.vocab_size == ByteTokenizer.vocab_size else None
        self.embed = nn.Embedding(config.vocab_size, config.d_model)
        self.hook_embed = HookPoint()
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.n_layers))
        self.final = NormedReader(config, config.n_sublayers)
        self.head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.head.weight = self.embed.weight
        for parameter in self.parameters():
            if parameter.ndim == 2:
                torch.nn.init.normal_(parameter, std=INIT_STD)
        # The scheme comes last, so that whatever random numbers it draws, the shared weights stay the same.
        self.scheme = SCHEMES[config.residual](config)
        for path, reader in zip(self._reader_paths().values(), getattr(self.scheme, "readers", ()), strict=False):
            if hasattr(reader, "hook_alpha"):  # one hook point stands in two places, and is named after the first
                self.get_submodule(path).hook_alpha = reader.hook_alpha = HookPoint()
        self.setup()

    def forward(
        self, input_ids: Int[Tensor, "batch pos"], attention_mask: Int[Tensor, "batch pos"] | None = None
    ) -> Float[Tensor, "batch pos vocab"]:
        """Return the logits of the token that follows each position.

        Args:
            input_ids: The token ids.
            attention_mask: It is 1 for a real token and 0 for padding, which may be on either side.
        """
        return self.head(self.features(input_ids, attention_mask, self.scheme))

    def features(
        self, input_ids: Tensor, attention_mask: Tensor | None, scheme: Scheme, cache: KVCache | None = None
    ) -> Float[Tensor, "batch pos d"]:
        """Return what the head reads.

        Args:
            input_ids: The token ids. With a cache, they are only those that follow the cached ones.
            attention_mask: It covers the cached tokens as well.
            scheme: The model's own scheme, or its form for inference.
            cache: The keys and values of earlier tokens, to which these tokens' are added.
        """
        embedding = self.hook_embed(self.embed(input_ids))
        state = scheme.start(embedding)
        positions = Positions.of(self.config, embedding, attention_mask, cache)
        for layer in self.layers:
            state = layer(state, scheme, positions)
        features, _ = self.final.read(state, scheme)
        return features

    @torch.no_grad()
    def generate(
        self,
        input_ids: Int[Tensor, "batch pos"],
        max_new_tokens: int = 32,
        *,
        attention_mask: Int[Tensor, "batch pos"] | None = None,
        temperature: float = 0.0,
        generator: torch.Generator | None = None,
        chunk_size: int = 1024,
        on_logits: Callable[[Float[Tensor, "batch vocab"]], object] | None = None,
    ) -> Int[Tensor, "batch pos+new"]:
        """Return the prompt followed by its continuation. This uses a KV cache. AttnRes reads prompts in two phases.

        Args:
            input_ids: The prompts.
            max_new_tokens: How many tokens to add to each.
            attention_mask: It marks the real tokens of prompts of different lengths, which are padded on the left.
            temperature: At 0, the likeliest token is taken. Above that, tokens are drawn.
            generator: The random numbers for drawing them.
            chunk_size: The prompt is read this many tokens at a time. Blocks are kept for one chunk only.
            on_logits: It is called with the logits of each new token.
        """
        check_prompt(self, input_ids, attention_mask)
        if not temperature >= 0:
            raise InputError(f"temperature must be at least 0; got {temperature}.")
        require_count("max_new_tokens", max_new_tokens, least=0)
        require_count("chunk_size", chunk_size)
        ids = F.pad(input_ids, (0, max_new_tokens))
        mask = None if attention_mask is None else F.pad(attention_mask, (0, max_new_tokens), value=1)
        prompt_scheme = self.scheme.for_inference()
        token_scheme = for_decoding(prompt_scheme, self.config.n_sublayers)
        cache = KVCache(capacity=ids.shape[1])
        for n_known in range(input_ids.shape[1], ids.shape[1]):
            while cache.length < n_known:
                stop = min(n_known, cache.length + chunk_size)
                mask_so_far = None if mask is None else mask[:, :stop]
                scheme = token_scheme if stop - cache.length == 1 else prompt_scheme
                features = self.features(ids[:, cache.length : stop], mask_so_far, scheme, cache)
                cache.length = stop
            logits = self.head(features[:, -1])
            if on_logits is not None:
                on_logits(logits)
            ids[:, n_known] = self._next_tokens(logits, temperature, generator)
        return ids

    def _next_tokens(self, logits: Tensor, temperature: float, generator: torch.Generator | None) -> Tensor:
        """Choose each row's next token. A sharded model overrides this, so that its ranks agree."""
        return choose_tokens(logits, temperature, generator)

    def lens_wiring(self) -> Wiring:
        """Return this model's readers and sources, so that they need not be found by measurement."""
        readers = []
        sources = [Source(EMBED, "hook_embed", params=("embed",), tied=self.config.tie_embeddings)]
        for index, (name, path) in enumerate(self._reader_paths().items()):
            readers.append(Reader(name, f"{path}.norm", **self.scheme.reported(index, "scheme")))
            if name != FINAL:
                sources.append(Source(name, f"{path}.hook_out", params=(f"{path}.fn",)))
        return Wiring(readers, sources, block_size=self.scheme.block_size, softmax=self.scheme.softmax)

    def _reader_paths(self) -> dict[str, str]:
        """Return each reader's module path by its name, in the order in which they read."""
        paths = {}
        for layer in range(self.config.n_layers):
            for kind in ("attn", "mlp"):
                paths[f"{kind}.{layer}"] = f"layers.{layer}.{kind}"
        return paths | {FINAL: "final"}
