"""Where an image's tokens lie: which are class or register tokens, and which patch each other one is."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from attnres_lens.hooks.core.calls import Call

#: A class token, and in DeiT a second one for distillation.
MAX_CLASS_TOKENS = 2


@dataclass(frozen=True)
class PatchGrid:
    """The patches of each image in a call. Class tokens, and then registers, come before them."""

    rows: int
    columns: int
    n_registers: int

    @classmethod
    def of(cls, model: nn.Module, call: Call) -> "PatchGrid | None":
        """Return the grid if the input is images that the model cuts up by a convolution, and otherwise None."""
        images = call.main
        cutter = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
        if images.ndim != 4 or cutter is None or cutter.stride != cutter.kernel_size:
            return None
        config = getattr(model, "config", None)
        if getattr(config, "model_type", None) == "vit_mae":
            return None  # it shuffles its patches, even when it masks none
        in_config = getattr(config, "num_register_tokens", 0)
        n_registers = getattr(model, "num_reg_tokens", in_config)
        return cls(images.shape[2] // cutter.stride[0], images.shape[3] // cutter.stride[1], n_registers)

    @property
    def most_other_tokens(self) -> int:
        """How many tokens an image may have beside its patches."""
        return MAX_CLASS_TOKENS + self.n_registers

    def fits(self, length: int) -> bool:
        """Return whether a stream of this length can be these patches and the tokens before them."""
        return self.n_registers <= length - self.rows * self.columns <= self.most_other_tokens

    def token_variables(self, positions: np.ndarray, length: int) -> dict[str, np.ndarray]:
        """Return the record's variables for the tokens at these positions, in a stream of this length."""
        patch = positions - (length - self.rows * self.columns)
        kinds = np.select([patch >= 0, patch >= -self.n_registers], ["patch", "register"], "class")
        rows, columns = (np.where(patch >= 0, part, -1) for part in np.divmod(patch, self.columns))
        texts = [
            f"patch {row},{column}" if kind == "patch" else f"[{kind}]"
            for kind, row, column in zip(kinds, rows, columns, strict=True)
        ]
        return {
            "token_kind": kinds.astype(object),
            "token_row": rows,
            "token_column": columns,
            "token_text": np.array(texts, object),
        }
