"""Handing out the rows of `rec.step(mask=...)` to the step's passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnres_lens.errors import InputError


class StepMasks:
    """One mask for the whole step, or one per micro-batch. Rows are used up in the order of the passes."""

    def __init__(self, masks: Tensor | Sequence[Tensor]) -> None:
        self._waiting = [masks] if isinstance(masks, Tensor) else list(masks)

    def peek(self, n_rows: int) -> Tensor:
        """Return the next rows, without using them up."""
        mask = torch.atleast_2d(self._waiting[0]) if self._waiting else None
        if mask is None or len(mask) < n_rows:
            raise InputError(
                "mask= has fewer rows than the step has sequences. Give the mask of all its micro-batches."
            )
        return mask[:n_rows] != 0

    def use_up(self, n_rows: int) -> None:
        """Move past the rows that `peek` gave."""
        rest = torch.atleast_2d(self._waiting.pop(0))[n_rows:]
        if len(rest):
            self._waiting.insert(0, rest)
