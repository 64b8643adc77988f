"""DeepSpeed, which keeps its own loss scale and, under ZeRO, each rank's run of the gradients."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from attnres_lens.errors import InputError
from attnres_lens.hooks.measure.gradients import LossScale
from attnres_lens.hooks.recording.parallel.engine import Engine
from attnres_lens.hooks.recording.parallel.pieces import Piece


class DeepSpeed(Engine):
    """Reads what ZeRO 1 and 2 keep of a gradient, and what ZeRO 3 keeps of a parameter too.

    Args:
        engine: The `DeepSpeedEngine` that trains the model.
    """

    name = "DeepSpeed"
    reduces_in_backward = False

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine = engine
        self.hides_parameters = engine.zero_optimization_stage() == 3
        unsupported = {
            "pipeline engine": engine.pipeline_parallelism,
            "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
            "sequence parallelism": engine.sequence_parallel_size > 1,
            "expert parallelism": engine.has_moe_layers,
            # Whether the loss is scaled there depends on DeepSpeed's version.
            "float16 without ZeRO": engine.fp16_enabled() and not engine.zero_optimization_stage(),
        }
        for feature, is_used in unsupported.items():
            if is_used:
                raise InputError(f"DeepSpeed's {feature} cannot be recorded. ZeRO 1 to 3 can.")

    def weight(self, key: Any) -> Piece:
        """Return this rank's piece of a parameter."""
        return _partition(key, key.ds_tensor) if hasattr(key, "ds_id") else super().weight(key)

    def gradient(self, key: Any) -> Piece | None:
        """Return this rank's piece of a gradient, which is there between the last backward pass and the update."""
        if hasattr(key, "_z3_optimizer"):
            grad = key._z3_optimizer.get_local_fp32_grad_for_param(key)
            return None if grad is None else _partition(key, grad)
        if not hasattr(key, "_hp_mapping"):
            return super().gradient(key)
        shape, copy = tuple(key.shape), dist.get_global_rank(key._dp_group, 0)
        if key._hp_mapping is None:
            return Piece.run(key.new_empty(0), 0, shape, copy)
        try:
            values = key._hp_mapping.get_lp_grad_fragment(key._index_in_param_group).detach().flatten()
        except ValueError:  # the accumulation has not come to its end
            return None
        run = key._hp_mapping.lp_fragment_address
        start = run.start if len(values) == key.numel() else 0
        return Piece.run(values.narrow(0, start, run.numel), run.start, shape, copy)

    def loss_scale(self) -> LossScale:
        """Return the factor that the engine puts on the loss, in float16 or under its autocast."""
        engine = self._engine
        if engine.fp16_enabled():
            return float(engine.optimizer.loss_scale)
        scaler = engine.torch_autocast_z0_gradscaler or getattr(engine.optimizer, "torch_autocast_gradscaler", None)
        return None if scaler is None else scaler.scale(torch.ones((), device=engine.device))

    def before_update(self, action: Callable[[], None]) -> AbstractContextManager[Any]:
        """Under accelerate, the engine updates the weights before the backward call returns."""
        update = self._engine._take_model_step

        def announced_update(*args: Any, **kwargs: Any) -> Any:
            action()
            return update(*args, **kwargs)

        return patch.object(self._engine, "_take_model_step", announced_update)


def _partition(parameter: Any, values: Tensor) -> Piece:
    """Every rank has an equally long run, so the last ones end in padding."""
    group, shape = parameter.ds_process_group, tuple(parameter.ds_shape)
    start = dist.get_rank(group) * parameter.ds_tensor.ds_numel
    length = max(0, math.prod(shape) - start)
    return Piece.run(values.detach().flatten()[:length], start, shape, dist.get_global_rank(group, 0))
