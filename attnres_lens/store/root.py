"""The root `zarr.json`, whose replacement is a run's only commit.

Readers take every array's shape from the consolidated metadata in this file. Rows written beyond those shapes do not
exist for them until the file is replaced, which is atomic.
"""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from attnres_lens.errors import NotFoundError, StoreError
from attnres_lens.schema import FORMAT_VERSION
from attnres_lens.store.disk import METADATA, replace_file

PRODUCER = "attnres-lens"


def read_root(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The last commit's attributes and nodes, or an error that says why this is not a run that can be read."""
    if not path.exists():
        raise NotFoundError(f"There is no run at {path}.")
    if not (path / METADATA).is_file():
        raise StoreError(f"{path} is not a run: it has no {METADATA}. For a folder of runs, use open_runs.")
    try:
        root = json.loads((path / METADATA).read_bytes())
        attrs = root["attributes"]
        if attrs.get("producer") != PRODUCER:
            raise StoreError(f"{path} is a zarr store, but not a run of {PRODUCER}.")
        if attrs["format_version"] > FORMAT_VERSION:
            raise StoreError(
                f"{path} is in format {attrs['format_version']}, and this version of {PRODUCER} reads up to "
                f"{FORMAT_VERSION}. Upgrade it."
            )
        return attrs, dict(root["consolidated_metadata"]["metadata"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StoreError(f"{path} is damaged: its {METADATA} cannot be read ({error!r}).") from error


def is_run(path: Path) -> bool:
    """Whether a folder is meant as a run. A damaged one counts, so that it is reported and not passed over."""
    try:
        return _is_ours(path, last_commit(path))
    except OSError:
        return False


@lru_cache(maxsize=16384)  # the dashboard asks of every run at every click
def _is_ours(path: Path, stamp: object) -> bool:
    try:
        return json.loads((path / METADATA).read_bytes())["attributes"].get("producer") == PRODUCER
    except (ValueError, KeyError, TypeError, AttributeError):
        return True


def last_commit(path: Path) -> tuple[int, int] | None:
    """A cheap stamp that changes with every commit; None once the run is gone."""
    try:
        stat = (path / METADATA).stat()
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_ino


def commit(path: Path, attrs: Mapping[str, Any], nodes: Mapping[str, Any]) -> None:
    """Publish these attributes, and these groups' and arrays' metadata.

    `zarr.consolidate_metadata` would publish whatever lies in the folder, could not change the attributes in the same
    step, and does not sync.
    """
    root = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": plain({**attrs, "producer": PRODUCER, "format_version": FORMAT_VERSION}),
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": dict(sorted(nodes.items()))},
    }
    replace_file(path / METADATA, json.dumps(root, allow_nan=False).encode())


def plain(value: Any) -> Any:
    """`value` as strict JSON: NaN, infinities and anything that JSON lacks become text."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
