"""What each rank does, as the names of a device mesh's dimensions tell."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnres_lens.errors import InputError

#: Every other dimension is data parallel.
ROLES = {"pp": "pipeline", "tp": "tensor", "cp": "context", "ep": "expert"}

MESH_HINT = (
    'Pass mesh=, a DeviceMesh of all ranks whose dimensions are named "pp", "tp", "cp" or "ep" where they are not '
    "data parallel."
)


@dataclass(frozen=True)
class Layout:
    """One rank's place among all."""

    rank: int
    n_ranks: int
    batch_part: int
    """Which part of the step's sequences it works on. Ranks that share sequences have the same."""
    is_first_copy: bool
    """Whether no earlier rank has the same place in the model, apart from data and context parallelism."""
    lines: Mapping[str, list[int]] = field(default_factory=dict)
    """For each role that takes several ranks: those that differ from this one only there, in order."""
    has_mesh: bool = False

    @classmethod
    def of(cls, mesh: Any, rank: int, n_ranks: int) -> "Layout":
        """Read a rank's place from the mesh. Without one, all ranks are data parallel."""
        if mesh is None:
            return cls(rank, n_ranks, rank, rank == 0)
        names = getattr(mesh, "mesh_dim_names", None)
        if not names:
            raise InputError(f"mesh must be a DeviceMesh with mesh_dim_names; got {mesh!r:.80}.")
        ranks = np.array(mesh.mesh.tolist())
        if sorted(ranks.flat) != list(range(n_ranks)):
            raise InputError(
                f"The mesh must hold all {n_ranks} ranks that record together, and this one has {ranks.size}. "
                "Pass the whole mesh and not a slice of it, and leave distributed=True."
            )
        place = np.argwhere(ranks == rank)[0].tolist()
        lines, batch_part, is_first_copy = {}, 0, True
        for dim, (name, size, index) in enumerate(zip(names, ranks.shape, place, strict=True)):
            if name in ROLES and size > 1:
                lines[name] = ranks[(*place[:dim], slice(None), *place[dim + 1 :])].tolist()
            if name not in ("pp", "tp", "cp"):
                batch_part = batch_part * size + index
            if name not in ("pp", "tp", "ep") and index:
                is_first_copy = False
        return cls(rank, n_ranks, batch_part, is_first_copy, lines, has_mesh=True)

    def line(self, role: str) -> list[int]:
        """Return the ranks that differ from this one only in this role, itself included."""
        return self.lines.get(role, [self.rank])

    def index(self, role: str) -> int:
        """Return this rank's place in that line."""
        return self.line(role).index(self.rank)

    def neighbour(self, role: str, distance: int) -> int | None:
        """Return the rank that is this far along that line, if there is one."""
        line, index = self.line(role), self.index(role) + distance
        return line[index] if 0 <= index < len(line) else None

    @property
    def peers(self) -> set[int]:
        """The ranks that this one talks to about the tokens that they share."""
        beside = [self.neighbour("ep", distance) for distance in (-1, 1)]
        return {*self.line("pp"), *self.line("cp"), *(rank for rank in beside if rank is not None)}

    @property
    def n_losses(self) -> int:
        """How many ranks have a loss of their own, whose gradients the training averages."""
        return self.n_ranks // math.prod(len(self.line(role)) for role in ("pp", "tp"))

    @property
    def description(self) -> str | None:
        """The kinds of parallelism in words, or None if there is only data parallelism."""
        kinds = [ROLES[role] for role in self.lines]
        return f"{' and '.join(kinds)} parallelism" if kinds else None
