"""What the checks behind `findings` read of a run, and what they return."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from attnres_lens.analysis.evaluation import BATCH
from attnres_lens.analysis.selection import Run, group, load, record_at
from attnres_lens.analysis.skipped import skipped_sources

#: What the checks need of the latest record.
OF_LATEST = {"status", "contribution", "alpha", "unexplained", "unexplained_limit", "output_rms"}
OF_LATEST |= {"input_absmax", "input_absmax_channel", "output_absmax", "output_absmax_channel", "typical_input"}


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run."""

    kind: str
    step: float
    where: str
    value: float
    text: str


@dataclass(frozen=True)
class RunHistory:
    """A run's records up to a step. Methods take `places`, which count those records from 0."""

    depth: xr.Dataset
    """Lazy, and along `step` even for a lone record, whose step is NaN."""
    latest: xr.Dataset

    @classmethod
    def of(cls, run: Run, step: int | None) -> "RunHistory | None":
        """Return the run's history up to a step, or None if it has no record."""
        depth, latest = group(run, "depth"), record_at(run, step)
        if depth is None or latest is None:
            return None
        if "step" in latest.coords and "step" in depth.dims:
            depth = depth.sel(step=slice(None, int(latest["step"])))
        else:
            only_step = float(latest.coords.get("step", np.nan))
            depth = latest.drop_vars("step", errors="ignore").expand_dims(step=[only_step])
        return cls(depth, load(latest.drop_vars(set(latest.data_vars) - OF_LATEST)))

    @property
    def steps(self) -> np.ndarray:
        return self.depth["step"].values

    @property
    def step(self) -> float:
        """The step of the latest record."""
        return float(self.steps[-1])

    @property
    def sources(self) -> np.ndarray:
        return self.latest["source"].values

    def read(self, name: str, places: np.ndarray) -> np.ndarray:
        """Read some records of one variable."""
        return self.depth[name].variable.isel(step=places).values

    def rms(self, stat: str, places: np.ndarray) -> np.ndarray:
        """Read one summary of `output_rms`, as `[place, source]`."""
        return self.read("output_rms", places)[..., self.latest["stat"].values.tolist().index(stat)]

    def not_finite(self, stat: str, places: np.ndarray) -> np.ndarray:
        """Return which sources ran and gave an output that is not finite, as `[place, source]`."""
        sizes = self.rms(stat, places)
        bad = ~np.isfinite(sizes)
        suspects = np.flatnonzero(bad.any(axis=1))
        for start in range(0, len(suspects), BATCH):  # `status` is a matrix, so it is read only where it matters
            rows = suspects[start : start + BATCH]
            bad[rows] &= ~skipped_sources(sizes[rows], self.read("status", places[rows]), self.latest)
        return bad

    def gradient_norms(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Read the gradient's norm for each source, for the head, and for the whole model.

        They are of the training batch where the run has that. They are NaN where the run does not store them, and
        where the loss scale overflowed, which a `GradScaler` does on purpose.
        """
        names = ("param_grad_norm", "head_grad_norm", "model_grad_norm")
        if "train_grad_norm" in self.depth:
            names = ("train_grad_norm", "train_head_grad_norm", "train_model_grad_norm")
        absent = np.full(len(places), np.nan)
        by_source, head, whole = (self.read(name, places) if name in self.depth else absent for name in names)
        counted = np.where(self.read("overflow", places), np.nan, 1.0)
        return by_source * counted[:, None], head * counted, whole * counted


def at_step_text(step: float) -> str:
    """Return " at step N" for a sentence, or nothing for a record without a step."""
    return "" if np.isnan(step) else f" at step {int(step):,}"
