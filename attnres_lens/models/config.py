"""The shape of a model."""

from dataclasses import dataclass
from typing import Literal, get_args

from attnres_lens.errors import InputError, require_count

Residual = Literal["standard", "full", "block"]

#: The file that marks a folder as one of our checkpoints, and the value of its "format" key.
CONFIG_FILE = "config.json"
CHECKPOINT_FORMAT = "attnres-lens"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A PreNorm decoder with RMSNorm, rotary attention and SwiGLU."""

    residual: Residual = "block"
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
    """Added to the mean square in every RMSNorm."""
    rope_base: float = 10_000.0
    """Base of the rotary frequencies."""
    tie_embeddings: bool = False
    """Use the embedding matrix as the output head."""

    def __post_init__(self) -> None:
        if self.residual not in get_args(Residual):
            raise InputError(f"residual must be one of {', '.join(get_args(Residual))}; got {self.residual!r}.")
        for name in ("block_size", "n_layers", "d_model", "n_heads", "vocab_size"):
            require_count(name, getattr(self, name))
        if self.d_mlp is not None:
            require_count("d_mlp", self.d_mlp)
        if self.d_model % (2 * self.n_heads):
            raise InputError(
                f"Rotary attention needs heads of even width, so d_model must be a multiple of 2 × n_heads; "
                f"got d_model={self.d_model} and n_heads={self.n_heads}."
            )
        if not (self.norm_eps >= 0 and self.rope_base > 0):
            raise InputError(
                f"norm_eps must be at least 0 and rope_base above 0; got {self.norm_eps} and {self.rope_base}."
            )
