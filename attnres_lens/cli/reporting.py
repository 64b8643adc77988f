"""The commands that read runs: `report` and `export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import Positional, arg

from attnres_lens.cli import launch
from attnres_lens.errors import NotFoundError, StoreError

if TYPE_CHECKING:
    import xarray as xr

#: Text, since a `Path` would turn `s3://bucket` into `s3:/bucket`.
RunPaths = Annotated[Positional[tuple[str, ...]], arg(metavar="[PATH [PATH ...]]")]


def _open(given: tuple[str, ...]) -> "dict[str, xr.DataTree]":
    """Open the runs at or below these paths. A damaged one is named in a warning, and left out."""
    from attnres_lens.store import Location, find_runs, open_runs, run_location

    paths = [run_location(path) for path in given or (launch.runs_folder_as_given(),)]
    found: list[Location] = []
    for path in paths:
        below = find_runs(path)
        if not below:
            raise NotFoundError(f"There is no run at or below {path}.")
        found += below.values()
    runs = open_runs(paths[0] if len(paths) == 1 else found, skip_damaged=True)
    if not runs:
        raise StoreError(f"Every run at or below {', '.join(map(str, paths))} is damaged.")
    return runs


@dataclass(frozen=True, kw_only=True)
class Report:
    """Write the findings, the paper's scorecard and the figures as one page that opens offline."""

    runs: RunPaths = ()
    """Runs, or folders of them, as paths or URLs; by default the folder of runs."""
    out: Annotated[Path, arg(aliases=["-o"])] = Path("report.html")
    """The page."""
    step: int | None = None
    """Show each run's latest record up to this step."""
    loss_name: str | None = None
    """The logged scalar that is the loss, where its name does not tell."""

    def run(self) -> None:
        from attnres_lens.reporting import report

        print(f"Wrote {report(_open(self.runs), self.out, self.step, loss_name=self.loss_name)}.")


@dataclass(frozen=True, kw_only=True)
class Export:
    """Write a variable, a metric, a logged scalar or a stored ablation as a CSV table with one row per value."""

    name: Positional[str]
    """Such as alpha, locality, scalars/loss or ablation-source-zero."""
    runs: RunPaths = ()
    """Runs, or folders of them, as paths or URLs; by default the folder of runs."""
    out: Annotated[Path, arg(aliases=["-o"])] = Path("export.csv")
    """The table."""
    step: int | None = None
    """Only each run's latest record up to this step; by default all."""

    def run(self) -> None:
        from attnres_lens.reporting import export

        print(f"Wrote {export(_open(self.runs), self.name, self.out, self.step)}.")


COMMANDS: dict[str, type] = {"report": Report, "export": Export}
