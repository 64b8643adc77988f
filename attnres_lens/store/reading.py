"""Finding and opening runs."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import xarray as xr
from zarr.storage import LocalStore

from attnres_lens.errors import InputError, LensWarning, NotFoundError, StoreError
from attnres_lens.files import PathLike
from attnres_lens.store.disk import CheckedStore
from attnres_lens.store.paths import local_path
from attnres_lens.store.pending import wait_for_writes
from attnres_lens.store.root import is_run, last_commit, read_root


def open_run(path: PathLike) -> xr.DataTree:
    """A run as of its last commit, read lazily: the groups `depth`, `scalars` and `tokens`, where it has them."""
    path = local_path(path)
    wait_for_writes(path)
    return open_committed(path)


def verify_run(path: PathLike) -> None:
    """Read every chunk of a run, and raise a `StoreError` that names the run if one is damaged."""
    for group in open_run(path).children.values():
        for variable in group.variables.values():
            variable.load()


def open_committed(path: Path) -> xr.DataTree:
    """Open a run without waiting for any write."""
    store = CheckedStore(LocalStore(path, read_only=True), _Unchanged(path))
    try:
        run = xr.open_datatree(store, engine="zarr", consolidated=True, chunks=None, cache=False)  # type: ignore[arg-type]
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise StoreError(f"{path} is damaged: {error}") from error
    run.encoding["source"] = str(path)
    return run


class _Unchanged:
    """Appending leaves an open run's rows as they are. Rewinding, or another run at the same path, does not."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = last_commit(path)
        self._history = self._read()

    def _read(self) -> tuple:
        attrs, _ = read_root(self._path)
        return attrs.get("id"), attrs.get("rewinds")

    def __call__(self) -> None:
        if (stamp := last_commit(self._path)) != self._stamp:
            if self._read() != self._history:
                raise StoreError(f"{self._path} was rewound or replaced after it was opened. Open it again.")
            self._stamp = stamp


def open_runs(paths: PathLike | Iterable[PathLike], *, skip_damaged: bool = False) -> dict[str, xr.DataTree]:
    """Open all runs below a folder, or those in a list, by name."""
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


def find_runs(paths: PathLike | Iterable[PathLike]) -> dict[str, Path]:
    """Each run's path by its name: the part of the path, without `.zarr`, that tells it from the others."""
    if isinstance(paths, str | os.PathLike):
        base = local_path(paths)
        if not base.is_dir():
            raise NotFoundError(f"There is no folder of runs at {paths}.")
        found, base = ([base], base.parent) if is_run(base) else (_below(base), base)
    else:
        found = list(dict.fromkeys(Path(os.path.abspath(local_path(path))) for path in paths))  # noqa: PTH100
        if not found:
            raise InputError("The list of runs is empty.")
        base = Path(os.path.commonpath([path.parent for path in found]))
    relative = {path.relative_to(base).as_posix(): path for path in found}
    short = {name: name.removesuffix(".zarr") for name in relative}
    return {name if short[name] in relative else short[name]: path for name, path in relative.items()}


def _below(folder: Path) -> list[Path]:
    found = []
    for parent, children, _ in os.walk(folder):
        visible = sorted(name for name in children if not name.startswith("."))
        runs = [name for name in visible if is_run(Path(parent, name))]
        found += [Path(parent, name) for name in runs]
        children[:] = [name for name in visible if name not in runs and not name.endswith(".zarr")]
    return found
