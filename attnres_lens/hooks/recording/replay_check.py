"""Checking that a replay got the gradient that the training did.

It does not if a part of the loss never went through the model's return value, such as a balancing loss that a layer
stores, or if compiled dropout drew other masks.
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.model_state import unobserved

#: Compiled and eager kernels may differ by this share of a gradient's norm, in half precision.
TOLERANCE = 0.05
#: A model that trains no vectors, as under LoRA, is checked on matrices up to this size.
MAX_WITNESS = 2**18
MISMATCH = (
    "The replay's gradients differ from the training's, so the statistics of the outputs' gradients are NaN. Either a "
    "part of the loss does not come from what the model returns, or compiled dropout draws other masks."
)


class ReplayCheck:
    """Compares the gradients of the model's small parameters, its witnesses, for one backward pass at a time.

    Args:
        model: The model, without wrappers. FSDP2 gives no gradient of a single pass, so a sharded one has no witness.
        hooks: Takes the hooks off when the step ends.
    """

    def __init__(self, model: nn.Module, hooks: ExitStack) -> None:
        trainable = [] if sharding.is_sharded(model) else [part for part in model.parameters() if part.requires_grad]
        vectors = [parameter for parameter in trainable if parameter.ndim == 1]
        self.witnesses = vectors or [parameter for parameter in trainable if parameter.numel() <= MAX_WITNESS]
        self._trained: dict[Tensor, Tensor] = {}
        self._replayed: dict[Tensor, Tensor] = {}
        for witness in self.witnesses:
            hooks.enter_context(witness.register_hook(partial(self._see_trained, witness)))

    def clear(self) -> None:
        """Begin another backward pass."""
        self._trained, self._replayed = {}, {}

    def add_replayed(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Take the witnesses' gradients in the replay of one pass."""
        _add(self._replayed, gradients.items())

    def agrees(self) -> bool:
        """Return whether three in four witnesses agree. This waits for the device."""
        if not self._trained:
            return True
        trained = torch.stack([grad.norm().cpu() for grad in self._trained.values()])
        replayed = torch.stack([self._replayed.get(key, torch.zeros(())).norm().cpu() for key in self._trained])
        differs = (trained - replayed).abs() > TOLERANCE * trained
        return 4 * int(differs.sum()) <= len(differs)

    def _see_trained(self, witness: Tensor, grad: Tensor | None) -> None:
        if grad is not None and not grad.is_sparse:
            with unobserved():
                _add(self._trained, [(witness, grad)])


def _add(totals: dict[Tensor, Tensor], gradients: Iterable[tuple[Tensor, Tensor]]) -> None:
    for witness, grad in gradients:
        totals[witness] = grad.float() + totals.get(witness, 0)
