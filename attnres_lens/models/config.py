"""The shape of a model. The command line shows these docstrings as its help."""

from dataclasses import dataclass
from typing import Literal, get_args

from attnres_lens.errors import InputError, require_count

Residual = Literal["standard", "full", "block", "denseformer", "highway", "hc", "mhc"]

#: The built-in schemes, and those added by `register_scheme`.
RESIDUALS: list[str] = list(get_args(Residual))
Gate = Literal["softmax", "sigmoid"]
QueryKind = Literal["learned", "input", "static"]
ABLATIONS = ("depth_gate", "key_norm", "depth_heads", "query", "window")

#: The file that marks a folder as one of our checkpoints, and the value of its "format" key.
CONFIG_FILE = "config.json"
CHECKPOINT_FORMAT = "attnres-lens"

#: A retrofit's name among its model's modules, and the key of its settings in a Hugging Face configuration.
RETROFIT = "attnres_retrofit"

#: The key by which a Hugging Face configuration says that its model was trained on UTF-8 bytes.
READS_BYTES = "attnres_reads_bytes"

#: The key under which a Hugging Face configuration keeps the length of the sequences that `train` showed its model.
TRAINED_LENGTH = "attnres_trained_length"

#: A `norm_eps` so small that it damps no scheme's first inputs, so that all schemes start as the same function.
FAIR_NORM_EPS = 1e-12


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """These settings describe a PreNorm decoder with RMSNorm, rotary attention and SwiGLU."""

    residual: Residual | str = "block"
    """How a sublayer's input is built from earlier outputs."""
    block_size: int = 4
    """Sublayers (not layers) per block. Only the block scheme uses it."""
    n_layers: int = 8
    """Layers, each one attention and one MLP."""
    d_model: int = 64
    """Width of the stream."""
    n_heads: int = 2
    """Attention heads."""
    d_mlp: int | None = None
    """Hidden width of the MLP; by default 8/3 of d_model, rounded up to a multiple of 8."""
    vocab_size: int = 256
    """With 256, the model reads text as UTF-8 bytes."""
    norm_eps: float = 1e-6
    """Added to the mean square in every RMSNorm. To compare schemes, use 1e-12: the default can damp AttnRes."""
    rope_base: float = 10_000.0
    """Base of the rotary frequencies."""
    tie_embeddings: bool = False
    """Use the embedding matrix as the output head."""
    n_streams: int = 4
    """Parallel streams. Only hc and mhc use it."""
    depth_gate: Gate = "softmax"
    """Ablation of AttnRes: what turns logits into weights."""
    key_norm: bool = True
    """Ablation of AttnRes: without it, logits are taken on the raw blocks."""
    depth_heads: int = 1
    """Ablation of AttnRes: groups of channels, each with weights of its own."""
    query: QueryKind = "learned"
    """Ablation of AttnRes: input projects the query from the newest block; static learns the logits themselves."""
    window: int | None = None
    """Ablation of Full AttnRes: read only the embedding and this many of the latest outputs."""

    @property
    def n_sublayers(self) -> int:
        """Return the number of sublayers: one attention and one MLP for each layer."""
        return 2 * self.n_layers

    @property
    def sublayers_per_block(self) -> int:
        """Return the block size in effect, which is 1 for Full AttnRes."""
        return 1 if self.residual == "full" else self.block_size

    @property
    def ablations(self) -> list[str]:
        """Return the names of the fields in which this AttnRes departs from the paper's."""
        return [name for name in ABLATIONS if getattr(self, name) != getattr(ModelConfig, name)]

    def __post_init__(self) -> None:
        choices = {
            "residual": RESIDUALS,
            "depth_gate": get_args(Gate),
            "query": get_args(QueryKind),
            "key_norm": (True, False),
            "tie_embeddings": (True, False),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise InputError(f"{name} must be one of {', '.join(map(str, allowed))}; got {getattr(self, name)!r}.")
        for name in ("block_size", "n_layers", "d_model", "n_heads", "vocab_size", "n_streams", "depth_heads"):
            require_count(name, getattr(self, name))
        for name in ("d_mlp", "window"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        self._check_ablations()
        if self.d_model % (2 * self.n_heads):
            raise InputError(
                f"Rotary attention needs heads of even width, so d_model must be a multiple of 2 × n_heads; "
                f"got d_model={self.d_model} and n_heads={self.n_heads}."
            )
        if not (self.norm_eps >= 0 and self.rope_base > 0):
            raise InputError(
                f"norm_eps must be at least 0 and rope_base above 0; got {self.norm_eps} and {self.rope_base}."
            )

    def _check_ablations(self) -> None:
        if self.ablations and self.residual not in ("full", "block"):
            raise InputError(
                f"{', '.join(self.ablations)} can be set only for residual full or block; got {self.residual!r}."
            )
        if self.window is not None and self.residual != "full":
            raise InputError("window counts single outputs, which blocks do not keep apart. Use residual full.")
        if self.query == "static" and not self.key_norm:
            raise InputError("Static logits have no keys, so key_norm=False would change nothing. Leave one out.")
        if self.d_model % self.depth_heads:
            raise InputError(f"depth_heads must divide d_model; got {self.depth_heads} and {self.d_model}.")
