"""The root `zarr.json`, whose replacement is a run's only commit.

Readers take every array's shape from the consolidated metadata in this file. Rows written beyond those shapes do not
exist for them until the file is replaced, which is atomic.
"""

import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnres_lens.errors import NotFoundError, StoreError
from attnres_lens.schema import FORMAT_VERSION
from attnres_lens.store.locations import Location, sync, write_file
from attnres_lens.store.remote import RemotePath, UnreachableError

PRODUCER = "attnres-lens"
METADATA = "zarr.json"

#: The root attribute in which the store lists the version of every chunk. Users of a run do not see it.
LEDGER = "chunk_ledger"

#: A folder that has one of these was a run, even if its root is gone or has not been copied yet.
TRACES_OF_A_RUN = ("depth/mixing", f"depth/{METADATA}", f"scalars/{METADATA}")

#: By path, the commit last seen there and whether it was ours. The dashboard asks of every run at every click.
_verdicts: dict[str, tuple[object, bool]] = {}


@dataclass(frozen=True)
class Snapshot:
    """A run's root as of one commit."""

    path: Location
    content: bytes
    attrs: dict[str, Any]
    #: The zarr metadata of each group and array, by its path in the run.
    nodes: dict[str, Any]
    #: Empty in a run of version 0.1.
    ledger: dict[str, Any]

    @property
    def run_tag(self) -> int:
        """The number that this run's chunks are stamped with."""
        return self.ledger.get("run_tag", zlib.crc32(str(self.attrs.get("id")).encode()))

    @property
    def rewinds(self) -> int:
        """How often committed rows have been taken out of the run."""
        return self.attrs.get("rewinds", 0)

    @property
    def identity(self) -> tuple[str | None, str | None]:
        """What tells this commit from every other one, of this run or of another."""
        return self.attrs.get("id"), self.ledger.get("commit")


def read_snapshot(path: Location) -> Snapshot:
    """Read the last commit, or raise an error that says why this is not a run that can be read."""
    if not (path / METADATA).is_file():
        if not path.exists():
            raise NotFoundError(f"There is no run at {path}.")
        if is_run(path):
            raise StoreError(f"{path} is damaged: its {METADATA} is missing.")
        raise StoreError(f"{path} is not a run: it has no {METADATA}. For a folder of runs, use open_runs.")
    content = (path / METADATA).read_bytes()
    try:
        root = json.loads(content)
        attrs = root["attributes"]
        if attrs.get("producer") != PRODUCER:
            raise StoreError(f"{path} is a zarr store, but not a run of {PRODUCER}.")
        if attrs["format_version"] > FORMAT_VERSION:
            raise StoreError(
                f"{path} is in format {attrs['format_version']}, and this version of {PRODUCER} reads up to "
                f"{FORMAT_VERSION}. Upgrade it."
            )
        ledger = dict(attrs.pop(LEDGER, {}))
        return Snapshot(path, content, attrs, dict(root["consolidated_metadata"]["metadata"]), ledger)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StoreError(f"{path} is damaged: its {METADATA} cannot be read ({error!r}).") from error


def read_root(path: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the last commit's attributes and nodes, in the form that `commit` takes."""
    snapshot = read_snapshot(path)
    return snapshot.attrs | {LEDGER: snapshot.ledger}, snapshot.nodes


def is_run(path: Location) -> bool:
    """Return whether a folder is meant as a run. A damaged one counts, so that it is reported and not passed over."""
    try:
        commit_time = last_commit(path)
        if commit_time is None:
            return any((path / trace).exists() for trace in TRACES_OF_A_RUN)
        known = _verdicts.get(str(path))
        if known is None or known[0] != commit_time:
            known = _verdicts[str(path)] = commit_time, _is_ours(path)
        return known[1]
    except UnreachableError:
        raise
    except OSError:
        return False


def _is_ours(path: Location) -> bool:
    try:
        return json.loads((path / METADATA).read_bytes())["attributes"].get("producer") == PRODUCER
    except (ValueError, KeyError, TypeError, AttributeError):
        return True


def last_commit(path: Location) -> tuple[int, int] | str | None:
    """Return a value that is cheap to get and changes with every commit, or None once the run is gone."""
    try:
        if isinstance(path, RemotePath):
            return (path / METADATA).version()
        stat = (path / METADATA).stat()
    except UnreachableError:
        raise
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_ino


def commit(path: Location, attrs: Mapping[str, Any], nodes: Mapping[str, Any]) -> None:
    """Publish these attributes, and these groups' and arrays' metadata.

    `zarr.consolidate_metadata` would publish whatever lies in the folder, could not change the attributes in the same
    step, and does not sync.
    """
    attributes = plain({**attrs, LEDGER: {}, "producer": PRODUCER, "format_version": FORMAT_VERSION})
    attributes[LEDGER] = attrs.get(LEDGER, {})
    # One call for thousands of arrays would keep the training thread from running until it returns.
    entries = ", ".join(f"{json.dumps(name)}: {json.dumps(nodes[name])}" for name in sorted(nodes))
    root = (
        f'{{"zarr_format": 3, "node_type": "group", "attributes": {json.dumps(attributes, allow_nan=False)}, '
        f'"consolidated_metadata": {{"kind": "inline", "must_understand": false, "metadata": {{{entries}}}}}}}'
    )
    write_file(path / METADATA, root.encode())
    sync(path)


def plain(value: Any) -> Any:
    """Return `value` as strict JSON: NaN, infinities and anything that JSON lacks become text."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
