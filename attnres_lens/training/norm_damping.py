"""Warning when the eps in the norms handicaps a residual scheme at the start of training."""

import warnings
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from attnres_lens.errors import LensWarning
from attnres_lens.models import Transformer
from attnres_lens.models.config import FAIR_NORM_EPS

TOLERATED_DAMPING = 0.03


@torch.no_grad()
def extra_damping(model: Transformer, ids: Tensor) -> float:
    """Return the largest share by which eps shrinks a reader's normed input, beyond what it does to the first reader's.

    The first reader gets the embedding in every scheme, and a standard stream only grows from there. So any further
    damping is a handicap that the standard model does not have.
    """
    scales: list[float] = []

    def keep_scale(_norm: nn.Module, args: tuple) -> None:
        mean_square = args[0].square().mean(dim=-1)
        scales.append(float((mean_square / (mean_square + model.config.norm_eps)).sqrt().mean()))

    with ExitStack() as hooks:
        for reader in model.lens_wiring().readers:
            hooks.enter_context(model.get_submodule(reader.module).register_forward_pre_hook(keep_scale))
        model(ids)
    return 1 - min(scales) / scales[0]


def warn_of_damping(model: Transformer, ids: Tensor) -> None:
    """Warn if, on `ids`, the norms damp the untrained `model` more than they would damp a standard one."""
    damping = extra_damping(model, ids)
    if damping > TOLERATED_DAMPING:
        warnings.warn(
            f"With norm_eps {model.config.norm_eps:g}, the norms shrink the first inputs of this "
            f"{model.config.residual!r} model by up to {damping:.0%} more than a standard model's, which can raise its "
            f"loss. To compare schemes, train all of them with --norm-eps {FAIR_NORM_EPS:g}.",
            LensWarning,
            stacklevel=2,
        )
