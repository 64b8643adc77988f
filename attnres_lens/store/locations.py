"""Where a run is: on a disk or at a URL. The rest of the store treats both alike, through these functions."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from attnres_lens.errors import InputError
from attnres_lens.files import PathLike, atomic_write, sync_folder, write_synced
from attnres_lens.store.credentials import without_login
from attnres_lens.store.remote import RemotePath

Location = Path | RemotePath
StorageOptions = Mapping[str, Any] | None

#: `Path` turns `s3://bucket` into `s3:/bucket`. A single letter is a Windows drive. fsspec chains schemes with `::`.
URL = re.compile(r"((?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+:)(?://|[/\\]|$)")


def run_location(path: PathLike, storage_options: StorageOptions = None) -> Location:
    """Return where a run or a folder of runs is, in a form that can be compared and that shows no credentials.

    Args:
        path: A local path, which is made absolute, or any URL that fsspec knows.
        storage_options: What fsspec needs to reach a URL.
    """
    if not isinstance(storage_options, Mapping | None):
        raise InputError(f"storage_options must be a dict; got a {type(storage_options).__name__}.")
    if isinstance(path, RemotePath):
        return path
    url = _url_in(path)
    if url is None:
        return local_path(path)
    if url.startswith("file://"):  # a disk keeps its lock and its syncing, however it is named
        return local_path(unquote(url.removeprefix("file://")) if isinstance(path, str) else "/" + url[7:])
    return RemotePath.at(url, storage_options or {})


def reached(path: PathLike, storage_options: StorageOptions = None) -> Location:
    """Return `run_location(path)`, once its store has answered."""
    location = run_location(path, storage_options)
    if isinstance(location, RemotePath):
        location.require_answer()
    return location


def local_path(path: PathLike) -> Path:
    """Return the absolute path of something that must be on a disk, with `~` expanded.

    A URL is refused. It would become a local folder called `s3:`, which is lost with the machine.
    """
    url = _url_in(path)
    if url is not None:
        raise InputError(
            f"{without_login(url)} is a URL, but this can only be kept on a file system. Give a local or mounted "
            "path, and copy to or from there."
        )
    return Path(path).expanduser().absolute()


def write_file(path: Location, content: bytes, synced: bool = True) -> None:
    """Replace a file whole. With `synced`, a disk that loses power keeps it whole too."""
    if isinstance(path, RemotePath):
        path.write_bytes(content)
    elif synced:
        write_synced(path, content)
    else:
        with atomic_write(path) as draft:
            draft.write_bytes(content)


def sync(folder: Location) -> None:
    """Wait until a folder's new files are safe. In a store, they are once they have been written."""
    if isinstance(folder, Path):
        sync_folder(folder)


def listing(folder: Location) -> dict[str, bool]:
    """Return the names in a folder, each with whether it is a folder too. A missing folder is empty."""
    if isinstance(folder, RemotePath):
        return folder.listing()
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry.is_dir() for entry in entries}
    except FileNotFoundError:
        return {}


def remove(path: Location) -> None:
    """Delete a file, or a folder with all that is in it."""
    if isinstance(path, RemotePath):
        path.remove()
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _url_in(path: PathLike) -> str | None:
    """Return the URL that this is, with the slash put back that a `Path` takes out, or None for a local path."""
    text = os.fspath(path)
    scheme = URL.match(text)
    return None if scheme is None else f"{scheme[1]}//{text[scheme.end() :]}"
