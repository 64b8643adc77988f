"""Finding, opening and checking runs."""

import os
import warnings
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path, PurePath

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError, LensWarning, NotFoundError, StoreError
from attnres_lens.files import PathLike
from attnres_lens.store.array import COPY_ADVICE, committed_arrays
from attnres_lens.store.disk import CheckedStore
from attnres_lens.store.locations import Location, StorageOptions, listing, reached, run_location
from attnres_lens.store.pending import wait_for_writes
from attnres_lens.store.remote import UnreachableError
from attnres_lens.store.root import LEDGER, is_run, read_snapshot


def open_run(path: PathLike, *, storage_options: StorageOptions = None) -> xr.DataTree:
    """Open a run as of its last commit.

    Values are read only when they are used, so the `StoreError` for a damaged chunk may come then.

        run = al.open_run("runs/full.zarr")
        mixing = run["depth"]["mixing"].sel(step=100)

    Args:
        path: The run's folder or URL.
        storage_options: For a URL: what fsspec needs to reach it, such as keys. They are never stored or shown.

    Returns:
        A tree with the groups `depth`, `scalars`, `tokens` and `ablation-…`, where the run has them.
    """
    path = reached(path, storage_options)
    wait_for_writes(path)
    return open_committed(path)


def open_committed(path: Location) -> xr.DataTree:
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


def open_runs(
    paths: PathLike | Iterable[PathLike], *, skip_damaged: bool = False, storage_options: StorageOptions = None
) -> dict[str, xr.DataTree]:
    """Open several runs, and return them by name.

        runs = al.open_runs("runs", skip_damaged=True)

    Args:
        paths: A folder, which is searched downwards, or a list of runs. Each may be a URL.
        skip_damaged: Check every chunk now. A damaged run is named in a `LensWarning` and left out.
        storage_options: For a URL: what fsspec needs to reach it, such as keys. They are never stored or shown.
    """
    runs = {}
    for name, path in find_runs(paths, storage_options).items():
        try:
            if skip_damaged:
                verify_run(path)
            runs[name] = open_run(path)
        except StoreError as error:
            if not skip_damaged or isinstance(error, UnreachableError):
                raise
            warnings.warn(f"The run {name} is left out. {error}", LensWarning, stacklevel=2)
    return runs


def verify_run(path: PathLike) -> None:
    """Check every chunk of a run's last commit, and raise a `StoreError` that names the run if one is damaged."""
    path = run_location(path)
    for node, array in committed_arrays(read_snapshot(path)).items():
        for chunk in range(array.n_chunks):
            array.checked_bytes(chunk)
        group, _, name = node.partition("/")
        if name == "step":
            _require_ascending(path, group, array.read())


def find_runs(paths: PathLike | Iterable[PathLike], storage_options: StorageOptions = None) -> dict[str, Location]:
    """Return each run's path by its name: the part of the path, without `.zarr`, that tells it from the others."""
    if isinstance(paths, str | os.PathLike):
        folder = reached(paths, storage_options)
        if is_run(folder):
            by_full_name = {folder.name: folder}
        elif folder.is_dir():
            by_full_name = _runs_below(folder)
        else:
            raise NotFoundError(f"There is no folder of runs at {folder}.")
    else:
        by_full_name = _by_distinct_ending([run_location(path, storage_options) for path in paths])
    by_name = {}
    for full_name, path in by_full_name.items():
        short_name = full_name.removesuffix(".zarr")
        by_name[full_name if short_name in by_full_name else short_name] = path
    return by_name


def _by_distinct_ending(paths: list[Location]) -> dict[str, Location]:
    """Name these runs by what is left of their paths after the folders that all of them share."""
    if not paths:
        raise InputError("The list of runs is empty.")
    by_parts = {}
    for path in paths:
        normal = os.path.normpath(path)
        by_parts[PurePath(normal).parts] = Path(normal) if isinstance(path, Path) else path
    levels = zip(*(parts[:-1] for parts in by_parts), strict=False)
    n_shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {PurePath(*parts[n_shared:]).as_posix(): path for parts, path in by_parts.items()}


def _runs_below(folder: Location, prefix: str = "") -> dict[str, Location]:
    """Return the runs in a folder and then those further down, by their paths from that folder."""
    try:
        visible = sorted(name for name, is_folder in listing(folder).items() if is_folder and not name.startswith("."))
    except (PermissionError, NotADirectoryError):
        return {}
    found = {prefix + name: folder / name for name in visible if is_run(folder / name)}
    for name in visible:
        child = folder / name
        is_link = isinstance(child, Path) and child.is_symlink()  # a link may lead in a circle
        if prefix + name not in found and not name.endswith(".zarr") and not is_link:
            found |= _runs_below(child, f"{prefix}{name}/")
    return found


def _require_ascending(path: Location, group: str, steps: np.ndarray) -> None:
    """Catch an outdated chunk of steps in a run of version 0.1, whose chunks have no stamp to check."""
    if (np.diff(steps, prepend=-1) <= 0).any():
        raise StoreError(f"{path} is damaged: the steps of {group} are incomplete or out of order. {COPY_ADVICE}")
