"""Whether a record fits a run: variables may come and go, but labels and shapes may not change."""

from dataclasses import dataclass
from typing import Any, Self

import xarray as xr

from attnres_lens.store.array import is_text
from attnres_lens.store.table import Table

#: Dimensions whose length differs from record to record.
VARYING_DIMS = ("step", "token")


@dataclass(frozen=True)
class RunLayout:
    """What the records of a run have in common."""

    #: For each dimension its labels, or else its length; for each other coordinate its values.
    labels: dict[str, Any]
    #: For each variable, its dimensions and whether it is text.
    variables: dict[str, tuple[tuple[str, ...], bool]]

    @classmethod
    def of_record(cls, record: xr.Dataset) -> Self:
        """Return the layout of one record or ablation."""
        labels: dict[str, Any] = {str(dim): size for dim, size in record.sizes.items() if dim not in VARYING_DIMS}
        variables = {}
        for name, variable in record.variables.items():
            if name not in record.coords:
                variables[str(name)] = (tuple(map(str, variable.dims)), is_text(variable.dtype))
            elif name != "step":
                labels[str(name)] = variable.values.tolist()
        return cls(labels, variables)

    @classmethod
    def of_tables(cls, *tables: Table) -> Self:
        """Return the layout of what these groups hold."""
        lengths: dict[str, Any] = {}
        labels, variables = {}, {}
        for table in tables:
            for name, array in table.arrays.items():
                sizes = zip(array.dims, array.shape, strict=True)
                lengths |= {dim: size for dim, size in sizes if dim not in VARYING_DIMS}
                if "step" not in array.dims:
                    labels[name] = array.read().reshape(array.shape).tolist()
                elif name != "step":
                    variables[name] = (array.dims[1:], is_text(array.dtype))
        return cls(lengths | labels, variables)

    def joined(self, other: "RunLayout") -> "RunLayout":
        """Return the layout of a run that holds both."""
        return RunLayout(self.labels | other.labels, self.variables | other.variables)

    def differences(self, other: "RunLayout") -> list[str]:
        """Return the first few names that keep the two from sharing a run, labels before variables."""
        ours, theirs = self.labels | self.variables, other.labels | other.variables
        differing = []
        for name in ours | theirs:
            if name in ours and name in theirs:
                if ours[name] != theirs[name]:
                    differing.append(name)
            elif _shows_another_measurement(name):
                differing.append(name)
        return differing[:4]


def _shows_another_measurement(name: str) -> bool:
    """Return whether only another residual scheme, or another way of measuring, makes this variable come or go."""
    return name in ("alpha", "query") or name.startswith("token_")
