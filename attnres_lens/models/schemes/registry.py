"""The table of schemes, by the names that a configuration gives them."""

from collections.abc import Callable

from attnres_lens.errors import InputError
from attnres_lens.models.config import RESIDUALS, ModelConfig
from attnres_lens.models.schemes.ablated import AblatedAttention
from attnres_lens.models.schemes.attnres import DepthAttention
from attnres_lens.models.schemes.denseformer import DenseFormer
from attnres_lens.models.schemes.highway import Highway
from attnres_lens.models.schemes.hyper import HyperConnections
from attnres_lens.models.schemes.interface import Scheme
from attnres_lens.models.schemes.standard import RunningSum

SchemeFactory = Callable[[ModelConfig], Scheme]


def _attnres(config: ModelConfig) -> Scheme:
    if config.ablations:
        return AblatedAttention(config)
    return DepthAttention(config.d_model, config.n_sublayers, config.sublayers_per_block, config.norm_eps)


_BUILT_IN: dict[str, SchemeFactory] = {
    "standard": lambda _: RunningSum(),
    "full": _attnres,
    "block": _attnres,
    "denseformer": DenseFormer,
    "highway": Highway,
    "hc": HyperConnections,
    "mhc": HyperConnections,
}
SCHEMES = dict(_BUILT_IN)


def register_scheme(name: str, make: SchemeFactory) -> None:
    """Add a scheme of your own, so that `ModelConfig(residual=name)` uses it.

    A checkpoint of such a model loads only after the scheme has been registered again.

    Args:
        name: The scheme's name. It cannot be that of a built-in scheme.
        make: It takes the `ModelConfig` and returns a `Scheme`.

    Example:
        register_scheme("halving", lambda config: Halving())
    """
    if name in _BUILT_IN:
        raise InputError(f"{name!r} is a built-in scheme. Give yours another name.")
    SCHEMES[name] = make
    if name not in RESIDUALS:
        RESIDUALS.append(name)
