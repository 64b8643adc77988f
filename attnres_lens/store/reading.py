"""Finding, opening and checking runs."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError, LensWarning, NotFoundError, StoreError
from attnres_lens.files import PathLike
from attnres_lens.store.array import COPY_ADVICE, committed_arrays
from attnres_lens.store.disk import CheckedStore
from attnres_lens.store.paths import local_path
from attnres_lens.store.pending import wait_for_writes
from attnres_lens.store.root import LEDGER, is_run, read_snapshot


def open_run(path: PathLike) -> xr.DataTree:
    """Open a run as of its last commit.

    Values are read only when they are used, so the `StoreError` for a damaged chunk may come then.

        run = al.open_run("runs/full.zarr")
        mixing = run["depth"]["mixing"].sel(step=100)

    Args:
        path: The run's folder.

    Returns:
        A tree with the groups `depth`, `scalars`, `tokens` and `ablation-…`, where the run has them.
    """
    path = local_path(path)
    wait_for_writes(path)
    return open_committed(path)


def open_committed(path: Path) -> xr.DataTree:
    """Open a run without waiting for the writes that this process has promised. Code that makes them uses this."""
    store = CheckedStore.at(path)
    try:
        run = xr.open_datatree(store, engine="zarr", consolidated=True, chunks=None, cache=False)  # type: ignore[arg-type]
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise StoreError(f"{path} is damaged: {error}") from error
    for name, group in run.children.items():
        if "step" in group.coords:
            _require_ascending(path, name, group.coords["step"].values)
    run.attrs.pop(LEDGER, None)
    run.encoding["source"] = str(path)
    return run


def open_runs(paths: PathLike | Iterable[PathLike], *, skip_damaged: bool = False) -> dict[str, xr.DataTree]:
    """Open several runs, and return them by name.

        runs = al.open_runs("runs", skip_damaged=True)

    Args:
        paths: A folder, which is searched downwards, or a list of runs.
        skip_damaged: Check every chunk now. A damaged run is named in a `LensWarning` and left out.
    """
    runs = {}
    for name, path in find_runs(paths).items():
        try:
            if skip_damaged:
                verify_run(path)
            runs[name] = open_run(path)
        except StoreError as error:
            if not skip_damaged:
                raise
            warnings.warn(f"The run {name} is left out. {error}", LensWarning, stacklevel=2)
    return runs


def verify_run(path: PathLike) -> None:
    """Check every chunk of a run's last commit, and raise a `StoreError` that names the run if one is damaged."""
    path = local_path(path)
    for node, array in committed_arrays(read_snapshot(path)).items():
        for chunk in range(array.n_chunks):
            array.checked_bytes(chunk)
        group, _, name = node.partition("/")
        if name == "step":
            _require_ascending(path, group, array.read())


def find_runs(paths: PathLike | Iterable[PathLike]) -> dict[str, Path]:
    """Return each run's path by its name: the part of the path, without `.zarr`, that tells it from the others."""
    if isinstance(paths, str | os.PathLike):
        folder = local_path(paths)
        if not folder.is_dir():
            raise NotFoundError(f"There is no folder of runs at {paths}.")
        found, base = ([folder], folder.parent) if is_run(folder) else (_runs_below(folder), folder)
    else:
        found = list(dict.fromkeys(Path(os.path.normpath(local_path(path))) for path in paths))
        if not found:
            raise InputError("The list of runs is empty.")
        base = Path(os.path.commonpath([path.parent for path in found]))
    by_full_name = {path.relative_to(base).as_posix(): path for path in found}
    by_name = {}
    for full_name, path in by_full_name.items():
        short_name = full_name.removesuffix(".zarr")
        by_name[full_name if short_name in by_full_name else short_name] = path
    return by_name


def _runs_below(folder: Path) -> list[Path]:
    found = []
    for parent, children, _ in os.walk(folder):
        visible = sorted(name for name in children if not name.startswith("."))
        runs = [name for name in visible if is_run(Path(parent, name))]
        found += [Path(parent, name) for name in runs]
        children[:] = [name for name in visible if name not in runs and not name.endswith(".zarr")]
    return found


def _require_ascending(path: Path, group: str, steps: np.ndarray) -> None:
    """Catch an outdated chunk of steps in a run of version 0.1, whose chunks have no stamp to check."""
    if (np.diff(steps, prepend=-1) <= 0).any():
        raise StoreError(f"{path} is damaged: the steps of {group} are incomplete or out of order. {COPY_ADVICE}")
