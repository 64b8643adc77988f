"""Saving finished records as a run."""

from collections.abc import Mapping

import xarray as xr

from attnres_lens.errors import InputError, require_count
from attnres_lens.files import PathLike
from attnres_lens.store.fingerprints import report_identical
from attnres_lens.store.locations import Location, StorageOptions
from attnres_lens.store.writer import RunWriter


def save_run(records: Mapping[int, xr.Dataset], path: PathLike, *, storage_options: StorageOptions = None) -> Location:
    """Store records as a new run, and return its path. Nothing is overwritten, and a failure leaves no run behind.

        al.save_run({0: al.capture(model, text)}, "runs/start.zarr")

    Args:
        records: What `capture` returned for one model, by training step.
        path: Where the run's folder is made. It may be a URL.
        storage_options: For a URL: what fsspec needs to reach it, such as keys. They are never stored or shown.
    """
    if not isinstance(records, Mapping) or isinstance(records, xr.Dataset) or not records:
        raise InputError("save_run takes records by step, and at least one: save_run({0: record}, path).")
    for step in records:
        require_count("A step", step, least=0)
    token_slots = max(getattr(record, "sizes", {}).get("token", 0) for record in records.values())
    fingerprints = {}
    with RunWriter(path, token_slots=token_slots, storage_options=storage_options) as writer:
        for step in sorted(records):
            writer.append(step, records[step])
            if "fingerprint" in records[step]:
                fingerprints[step] = str(records[step]["fingerprint"].item())
        report_identical(writer, fingerprints)
    return writer.path
