"""The commands that read runs: `report` and `export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import Positional, arg

from attnres_lens.cli import launch
from attnres_lens.errors import NotFoundError

if TYPE_CHECKING:
    import xarray as xr


def _open(paths: tuple[Path, ...]) -> "dict[str, xr.DataTree]":
    from attnres_lens.store import find_runs, open_runs

    paths = paths or (launch.runs_folder(),)
    found = {path: list(find_runs(path).values()) for path in paths}
    if empty := [path for path, runs in found.items() if not runs]:
        raise NotFoundError(f"There is no run at or below {empty[0]}.")
    return open_runs(paths[0] if len(paths) == 1 else [run for runs in found.values() for run in runs])


@dataclass(frozen=True, kw_only=True)
class Report:
    """Write the findings, the paper's scorecard and the figures as one page that opens offline."""

    runs: Positional[tuple[Path, ...]] = ()
    """Runs, or folders of them; by default the folder of runs."""
    out: Annotated[Path, arg(aliases=["-o"])] = Path("report.html")
    """The page."""
    step: int | None = None
    """Show each run's latest record up to this step."""

    def run(self) -> None:
        from attnres_lens.reporting import report

        print(f"Wrote {report(_open(self.runs), self.out, self.step)}.")


@dataclass(frozen=True, kw_only=True)
class Export:
    """Write a variable, a metric, a logged scalar or a stored ablation as a CSV table with one row per value."""

    name: Positional[str]
    """Such as alpha, locality, scalars/loss or ablation-source-zero."""
    runs: Positional[tuple[Path, ...]] = ()
    """Runs, or folders of them; by default the folder of runs."""
    out: Annotated[Path, arg(aliases=["-o"])] = Path("export.csv")
    """The table."""
    step: int | None = None
    """Only each run's latest record up to this step; by default all."""

    def run(self) -> None:
        from attnres_lens.reporting import export

        print(f"Wrote {export(_open(self.runs), self.name, self.out, self.step)}.")


COMMANDS: dict[str, type] = {"report": Report, "export": Export}
