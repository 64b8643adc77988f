"""From what each rank has read in a step to the numbers of the whole model. A few kilobytes travel, on the host."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from attnres_lens.hooks.recording.parallel.gradient_shares import AGREEMENT

#: Of a gradient that is split over ranks, this many copies are kept and compared.
MAX_COPIES = 4


@dataclass(frozen=True)
class StageShare:
    """What some ranks with the same parameters have read. Each array has a column for each parameter."""

    parts: np.ndarray
    """The number of the part that each belongs to."""
    plain: np.ndarray
    """The least and the greatest squared norm of each gradient that is not split. NaN where there is none."""
    copies: Mapping[int, np.ndarray]
    """Of each copy of the split gradients: the sum of its pieces' squared norms, and the share that they cover."""
    updates: np.ndarray
    """As `update_squares` gives them; NaN if the step before was not seen."""

    @classmethod
    def of(
        cls, parts: np.ndarray, squares: np.ndarray, pieces: Mapping[int, tuple[int, float]], updates: np.ndarray
    ) -> "StageShare":
        """Return one rank's share. `pieces` has the copy and the coverage of each gradient that is split."""
        copies: dict[int, np.ndarray] = {}
        plain = np.array([squares, squares])
        for number, (copy, coverage) in pieces.items():
            if copy not in copies:
                copies[copy] = np.zeros((2, len(parts)))
            copies[copy][:, number] = squares[number], coverage
            plain[:, number] = np.nan
        return cls(parts, plain, copies, updates)

    def joined(self, other: "StageShare") -> "StageShare":
        """Return the share of both groups of ranks."""
        first_copies = sorted({*self.copies, *other.copies})[:MAX_COPIES]
        return StageShare(
            self.parts,
            np.array([np.fmin(self.plain[0], other.plain[0]), np.fmax(self.plain[1], other.plain[1])]),
            {copy: np.add(self.copies.get(copy, 0), other.copies.get(copy, 0)) for copy in first_copies},
            self.updates + other.updates,
        )

    def gradient_squares(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each gradient's squared norm, NaN if it has none, and whether its copies differ or lack a piece."""
        least, most = self.plain
        is_split = np.zeros(len(self.parts), bool)
        for squares, coverage in self.copies.values():
            whole = np.where(abs(coverage - 1) < 1e-9, squares, np.nan)
            least, most, is_split = np.fmin(least, whole), np.fmax(most, whole), is_split | (coverage != 0)
        differs = np.isfinite(most) & (least < most * (1 - AGREEMENT))
        return most, differs | (is_split & np.isnan(most))


@dataclass(frozen=True)
class StepShare:
    """What some ranks know of a step."""

    stages: Mapping[int, StageShare]
    """By the ranks' place in the pipeline, which is 0 without one."""
    losses: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    """For the logged loss and the returned one: the sum over the ranks that know it, and their number."""

    def joined(self, other: "StepShare") -> "StepShare":
        """Return the share of both groups of ranks."""
        stages, losses = {**self.stages, **other.stages}, {**self.losses, **other.losses}
        for place in self.stages.keys() & other.stages.keys():
            stages[place] = self.stages[place].joined(other.stages[place])
        for kind in self.losses.keys() & other.losses.keys():
            (total, count), (other_total, other_count) = self.losses[kind], other.losses[kind]
            losses[kind] = total + other_total, count + other_count
        return StepShare(stages, losses)

    @property
    def n_unfit(self) -> int:
        """The number of gradients whose copies differ or lack a piece."""
        return sum(int(stage.gradient_squares()[1].sum()) for stage in self.stages.values())

    def gradient_norms(self, n_parts: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each part's norm, NaN if it has no gradient, and whether any of its pieces do not fit together."""
        totals, counts, unfit = np.zeros((3, n_parts))
        for stage in self.stages.values():
            squares, is_unfit = stage.gradient_squares()
            is_known = ~np.isnan(squares)
            totals += np.bincount(stage.parts[is_known], squares[is_known], n_parts)
            counts += np.bincount(stage.parts, is_known, n_parts)
            unfit += np.bincount(stage.parts, is_unfit, n_parts)
        return np.where((counts > 0) & (unfit == 0), np.sqrt(totals), np.nan), unfit > 0

    def update_ratios(self, n_parts: int) -> np.ndarray:
        """Return each part's last update over its weights: infinite if they ceased to be finite, NaN if not known."""
        changes, sizes = np.zeros((2, n_parts))
        for stage in self.stages.values():
            changes += np.bincount(stage.parts, stage.updates[0], n_parts)
            sizes += np.bincount(stage.parts, stage.updates[1], n_parts)
        has_size = np.isfinite(sizes) & (sizes > 0)
        ratios = np.sqrt(np.divide(changes, sizes, out=np.full(n_parts, np.nan), where=has_size))
        return np.where(has_size & ~np.isfinite(changes), np.inf, ratios)
