"""A path in a store that fsspec reaches, with the few methods of `Path` that a run needs.

Unlike a general path type, it never shows credentials, keeps no listing in a cache, and tells a file that is missing
from a store that does not answer.
"""

import hashlib
import posixpath
import threading
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, Self

from attnres_lens.errors import InputError, StoreError
from attnres_lens.files import DRAFT_SUFFIX
from attnres_lens.store.credentials import without_login, without_secrets

#: How long a store may take over its first answer.
ANSWER_SECONDS = 10.0

#: The names under which drivers give a file's version.
VERSION_FIELDS = ("ETag", "etag", "e_tag")


class UnreachableError(StoreError):
    """A store is down or refuses access. That says nothing about the runs in it."""


class Connection:
    """One store, and the only place where its driver is called."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self._url, self._storage_options = url, storage_options
        self.is_chained = "::" in url.partition("://")[0] or url.count("://") > 1
        self._filesystem, key = _open_filesystem(url, storage_options)
        self.first_key = key.rstrip("/")
        before, found, after = url.rstrip("/").rpartition(key.strip("/") or "\0")
        if not found:
            before, after = (url.partition("://")[0] + "://" if self.first_key else url.removesuffix("/") + "/"), ""
        #: What stands before and after a key in its URL.
        self.frame = before, after
        #: An object store shows a file only once it is whole, and has no folders to make.
        self.is_object_store = self._filesystem.async_impl or "memory" in self._filesystem.protocol

    def url_of(self, key: str) -> str:
        """Return the URL of a key, without credentials."""
        return without_login(self.frame[0] + key.lstrip("/") + self.frame[1])

    def call(self, method: str, key: str, *arguments: Any, **options: Any) -> Any:
        """Call the driver, and raise its errors anew, since their texts and their causes may hold credentials."""
        try:
            return getattr(self._filesystem, method)(key, *arguments, **options)
        except (FileNotFoundError, NotADirectoryError):
            failure: OSError = FileNotFoundError(f"There is no {self.url_of(key)}")
        except Exception as error:
            reason = _reason(error, self._url, self._storage_options)
            failure = UnreachableError(f"Cannot reach {self.url_of(key)}: {reason}")
        raise failure


@dataclass(frozen=True, repr=False)
class RemotePath:
    """Where a run, or a part of one, is in a store. As text it is the URL without credentials."""

    connection: Connection = field(compare=False)
    #: The URL of the store, by which paths are compared.
    store: str
    key: str

    @classmethod
    def at(cls, url: str, storage_options: Mapping[str, Any]) -> Self:
        """Return the path that a URL names."""
        connection = Connection(url, storage_options)
        return cls(connection, connection.url_of(""), connection.first_key)

    def __str__(self) -> str:
        return self.connection.url_of(self.key)

    def __fspath__(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=f"{self.key}/{name}" if self.key else name)

    @property
    def parent(self) -> Self:
        return replace(self, key=posixpath.dirname(self.key).rstrip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    def require_answer(self) -> None:
        """Raise an `UnreachableError` soon if the store is down. A driver would go on trying for minutes."""
        answer: Future[bool] = Future()

        def ask() -> None:
            try:
                answer.set_result((self / "zarr.json").is_file())
            except OSError as error:
                answer.set_exception(error)

        threading.Thread(target=ask, name="attnres-lens-probe", daemon=True).start()
        try:
            answer.result(ANSWER_SECONDS)
        except TimeoutError:
            raise UnreachableError(f"Cannot reach {self}: no answer in {ANSWER_SECONDS:g} seconds.") from None

    def read_bytes(self) -> bytes:
        return self.connection.call("cat_file", self.key)

    def write_bytes(self, content: bytes) -> None:
        """Replace the file, so that a reader gets all of the old content or all of the new."""
        if self.connection.is_object_store:
            self.connection.call("pipe_file", self.key, content)
            return
        draft = self.parent / f".{uuid.uuid4().hex}{DRAFT_SUFFIX}"
        self.connection.call("makedirs", self.parent.key, exist_ok=True)
        self.connection.call("pipe_file", draft.key, content)
        self.connection.call("mv", draft.key, self.key)

    def version(self) -> str:
        """Return a text that changes whenever the file's content does."""
        details = self.connection.call("info", self.key)
        versions = [str(details[name]) for name in VERSION_FIELDS if details.get(name)]
        return versions[0] if versions else hashlib.sha256(self.read_bytes()).hexdigest()

    def is_file(self) -> bool:
        try:
            return self.connection.call("info", self.key)["type"] == "file"
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        """Return whether there is a file below this path. An object store has no other kind of folder."""
        return next(self._files_below(), None) is not None

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def listing(self) -> dict[str, bool]:
        """Return the names in this folder, each with whether it is a folder too."""
        try:
            entries = self.connection.call("ls", self.key, detail=True)
        except FileNotFoundError:
            return {}
        is_folder = {entry["name"].strip("/"): entry["type"] == "directory" for entry in entries}
        is_folder.pop(self.key.strip("/"), None)  # a file lists itself, and so does a folder's marker
        return {posixpath.basename(key): verdict for key, verdict in is_folder.items()}

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            self.connection.call("rm_file", self.key)

    def remove(self) -> None:
        """Delete this file or folder. The driver's own `rm` would take brackets in a name for a pattern."""
        for file in list(self._files_below()):
            file.unlink()
        if self.is_file():
            self.unlink()

    def _files_below(self) -> Iterator[Self]:
        for name, is_folder in sorted(self.listing().items(), key=lambda entry: entry[1]):
            if is_folder:
                yield from (self / name)._files_below()
            else:
                yield self / name


def _open_filesystem(url: str, storage_options: Mapping[str, Any]) -> tuple[Any, str]:
    """Return the URL's driver and its key. The driver is ours alone, so turning off its cache affects nobody else."""
    import fsspec  # type: ignore[import-untyped]

    shown = without_login(url)
    try:
        filesystem, key = fsspec.url_to_fs(url, **{**storage_options, "skip_instance_cache": True})
    except ImportError as error:
        package = getattr(error.__cause__, "name", None) or error.name or "fsspec[full]"
        failure: Exception = InputError(
            f"{shown} is a URL whose driver is missing. Get it with: pip install {package.partition('.')[0]}"
        )
    except (ValueError, TypeError) as error:
        failure = InputError(f"Cannot use {shown}: {_reason(error, url, storage_options)}")
    except Exception as error:
        failure = UnreachableError(f"Cannot reach {shown}: {_reason(error, url, storage_options)}")
    else:
        filesystem.dircache.use_listings_cache = False
        return filesystem, key
    raise failure


def _reason(error: Exception, url: str, storage_options: Mapping[str, Any]) -> str:
    first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
    return without_secrets(first_line, url, storage_options)
