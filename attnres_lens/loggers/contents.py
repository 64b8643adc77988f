"""What a logger shows of a record, and under which names."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Self

import xarray as xr

from attnres_lens.analysis import headline
from attnres_lens.errors import InputError, LensWarning, MissingPackageError
from attnres_lens.schema import VARIABLES

if TYPE_CHECKING:
    from PIL.Image import Image

PREFIX = "depth"
PER_SUBLAYER = ("input_rms", "output_rms", "output_grad_rms", "param_grad_norm", "alpha_entropy")
MATRICES = ("contribution", "alpha")


@dataclass(frozen=True)
class Contents:
    """The small part of a record that is logged."""

    step: int
    numbers: dict[str, float]
    matrices: dict[str, xr.DataArray]

    @classmethod
    def of(cls, step: int, record: xr.Dataset, variables: Sequence[str]) -> Self:
        """Take the headline numbers, these variables for each sublayer, and the matrices."""
        numbers = headline_numbers(record)
        for name in variables:
            numbers |= _per_sublayer(record, name)
        matrices = {name: record[name] for name in MATRICES if name in record}
        return cls(step, numbers, matrices)

    def heatmaps(self) -> dict[str, "Image"]:
        """Draw the matrices. Without Pillow there are none, and the numbers are still worth logging."""
        try:
            from attnres_lens.loggers.heatmap import draw_heatmap
        except MissingPackageError as error:
            _warn_once(f"Heatmaps are not logged. {error}")
            return {}
        return {
            f"{PREFIX}/{name}": draw_heatmap(matrix, f"{name} at step {self.step}")
            for name, matrix in self.matrices.items()
        }


def headline_numbers(record: xr.Dataset) -> dict[str, float]:
    """Return the numbers that sum up the whole model."""
    return {f"{PREFIX}/{name}": value for name, value in headline(record).items()}


def checked_variables(variables: Sequence[str]) -> tuple[str, ...]:
    """Return a logger's `variables`. A statistic of the user's own is not known until the first record."""
    if isinstance(variables, str):
        raise InputError(f"variables must be a list of names, such as [{variables!r}].")
    for name in variables:
        if name in VARIABLES:
            _require_per_sublayer(name, VARIABLES[name].dims)
    return tuple(variables)


def _require_per_sublayer(name: str, dims: Sequence[object]) -> None:
    if [dim for dim in dims if dim != "stat"] not in (["reader"], ["source"]):
        raise InputError(f"A logger's variables have one value for each reader or source, and {name} does not.")


def _per_sublayer(record: xr.Dataset, name: str) -> dict[str, float]:
    """Return a variable's value at each reader or source. Of a statistic, that is the median over tokens."""
    if name not in record:
        if name not in VARIABLES:  # one that this model merely lacks, such as alpha_entropy, is no mistake
            _warn_once(f"Records have no variable {name!r}, so it is not logged.")
        return {}
    values = record[name]
    _require_per_sublayer(name, values.dims)
    if "stat" in values.dims:
        values = values.sel(stat="median")
    labels = values[values.dims[0]].values
    return {f"{PREFIX}/{name}/{label}": float(value) for label, value in zip(labels, values.values, strict=True)}


@cache
def _warn_once(message: str) -> None:
    """Warn only the first time, since the same trouble comes with every record."""
    warnings.warn(message, LensWarning, stacklevel=2)
