"""One PreNorm decoder, with a choice of residual scheme."""

from typing import TYPE_CHECKING

from attnres_lens import lazy
from attnres_lens.models.config import ModelConfig

if TYPE_CHECKING:
    from attnres_lens.models.checkpoint import load_checkpoint, save_checkpoint
    from attnres_lens.models.schemes.attnres import DepthAttention, depth_attention
    from attnres_lens.models.schemes.interface import Scheme
    from attnres_lens.models.schemes.registry import register_scheme
    from attnres_lens.models.transformer import Transformer

__all__ = [
    "DepthAttention",
    "ModelConfig",
    "Scheme",
    "Transformer",
    "depth_attention",
    "load_checkpoint",
    "register_scheme",
    "save_checkpoint",
]

__getattr__ = lazy.exports(
    __name__,
    {
        "DepthAttention": ".schemes.attnres",
        "Scheme": ".schemes.interface",
        "Transformer": ".transformer",
        "depth_attention": ".schemes.attnres",
        "load_checkpoint": ".checkpoint",
        "register_scheme": ".schemes.registry",
        "save_checkpoint": ".checkpoint",
    },
)
