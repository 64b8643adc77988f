"""Refusing the layouts that would give a wrong record."""

from collections.abc import Mapping, Sequence

from torch import nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core import sharding
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.recording.parallel.engine import Engine
from attnres_lens.hooks.recording.parallel.layout import MESH_HINT, Layout


def require_known_layout(modules: Sequence[nn.Module], layout: Layout, engine: Engine) -> None:
    """Raise an error if this rank's parameters are split in a way that the layout does not account for."""
    if engine.name is not None and (layout.description or len(modules) > 1):
        raise InputError(f"{engine.name} cannot be recorded with {layout.description or 'a pipeline'}. FSDP2 can.")
    if "tp" in layout.lines or "ep" in layout.lines:
        return
    for module in modules:
        sharding.reshard(module)
        n_data_dims = sharding.data_parallel_dims(module)
        for name, parameter in module.named_parameters():
            mesh = getattr(parameter, "device_mesh", None)
            if mesh is None:
                continue
            for dim in range(n_data_dims.get(parameter, 0), mesh.ndim):
                # Experts may have a mesh of their own, made of ranks that the given one calls data parallel.
                is_for_experts = layout.has_mesh and mesh.mesh_dim_names and mesh.mesh_dim_names[dim] == "ep"
                if mesh.size(dim) > 1 and not is_for_experts:
                    raise InputError(
                        f"{name} is a DTensor over ranks that FSDP2 does not manage, as under tensor or expert "
                        f"parallelism. {MESH_HINT}"
                    )


def require_same_options(of_each_rank: Sequence[Mapping[str, int]]) -> None:
    """Raise an error if the ranks would record different steps or sample different tokens."""
    for rank, options in enumerate(of_each_rank):
        if options != of_each_rank[0]:
            raise InputError(
                f"All ranks must record alike, but rank 0 has {of_each_rank[0]} and rank {rank} {options}."
            )


def require_same_model(architectures: Sequence[str], layout: Layout) -> None:
    """Raise an error if the ranks hold different parts of a model, and the layout gives no reason for it."""
    if len(set(architectures)) > 1 and "tp" not in layout.lines and "ep" not in layout.lines:
        raise InputError(f"The ranks have parameters of different names or shapes, as in a pipeline. {MESH_HINT}")


def require_whole_wiring(wiring: Wiring | None) -> Wiring:
    """Return the wiring of a pipeline, where nothing can be left to discovery."""
    if not isinstance(wiring, Wiring) or not wiring.complete:
        raise InputError(
            "No rank of a pipeline has the whole model, so its wiring cannot be found there. Give the wiring= that "
            "al.find_wiring returns for a narrow model with the same layers."
        )
    return wiring
