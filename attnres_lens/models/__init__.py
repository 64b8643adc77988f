"""One PreNorm decoder, with a choice of residual scheme."""

from typing import TYPE_CHECKING

from attnres_lens import lazy
from attnres_lens.models.config import ModelConfig

if TYPE_CHECKING:
    from attnres_lens.models.checkpoint import load_checkpoint, save_checkpoint
    from attnres_lens.models.transformer import Transformer

__all__ = ["ModelConfig", "Transformer", "load_checkpoint", "save_checkpoint"]

__getattr__ = lazy.exports(
    __name__, {"Transformer": ".transformer", "load_checkpoint": ".checkpoint", "save_checkpoint": ".checkpoint"}
)
