"""Finding the engine that trains a model. Trainers hand their callbacks the model alone, from inside its wrappers."""

import gc
import sys
from typing import Any

from torch import nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.calls import unwrap
from attnres_lens.hooks.recording.parallel.engine import Engine
from attnres_lens.hooks.recording.parallel.fsdp1 import Fsdp1
from attnres_lens.hooks.recording.parallel.zero import DeepSpeed

_DEEPSPEED = "deepspeed.runtime.engine", "DeepSpeedEngine"
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"


def bare_model(given: nn.Module) -> nn.Module:
    """Return the model inside the wrappers of DeepSpeed, FSDP1, DDP and `torch.compile`."""
    model: Any = unwrap(given)
    return bare_model(model.module) if _is_a(model, _DEEPSPEED) or _is_a(model, _FSDP1) else model


def find_engine(given: nn.Module) -> Engine:
    """Return the engine of a model, which may be given with or without its wrappers."""
    model = bare_model(given)
    if _DEEPSPEED[0] in sys.modules:
        engines = [engine for engine in _around(given, _DEEPSPEED) if not vars(engine).get("_destroyed")]
        if len(engines) == 1:
            return DeepSpeed(engines[0])
        if engines or any(hasattr(weight, "ds_id") or hasattr(weight, "_hp_mapping") for weight in model.parameters()):
            raise InputError(
                f"DeepSpeed has split this model, and {len(engines)} of its engines hold it. "
                "Give the recorder the engine that deepspeed.initialize returned."
            )
    inside = [module for module in model.modules() if _is_a(module, _FSDP1)]
    is_managed = vars(model).get("_is_fsdp_managed_module") and not sharding.is_sharded(model)
    around = _around(given, _FSDP1) if is_managed and _FSDP1[0] in sys.modules else []
    return Fsdp1([*around, *inside]) if around or inside else Engine()


def _is_a(value: Any, kind: tuple[str, str]) -> bool:
    """Check for a class without importing it."""
    module, name = kind
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _around(given: nn.Module, kind: tuple[str, str]) -> list[Any]:
    """Return the wrappers of this class around the model. A module does not know its parents, so all are looked at."""
    if _is_a(unwrap(given), kind):
        return [unwrap(given)]
    model, cls = bare_model(given), getattr(sys.modules[kind[0]], kind[1])
    wrappers = [found for found in gc.get_objects() if issubclass(type(found), cls) and "_modules" in vars(found)]
    return [wrapper for wrapper in wrappers if any(module is model for module in wrapper.modules())]
