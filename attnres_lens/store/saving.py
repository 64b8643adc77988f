"""Saving finished records as a run."""

import os
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import xarray as xr

from attnres_lens.errors import InputError, LensWarning, require_count
from attnres_lens.store.writer import RunWriter


def save_run(records: Mapping[int, xr.Dataset], path: str | os.PathLike[str]) -> Path:
    """Store records, keyed by step, as a new run. Nothing is overwritten, and a failure leaves no run behind."""
    if not isinstance(records, Mapping) or isinstance(records, xr.Dataset) or not records:
        raise InputError("save_run takes records by step, and at least one: save_run({0: record}, path).")
    for step in records:
        require_count("A step", step, least=0)
    slots = max(getattr(record, "sizes", {}).get("token", 0) for record in records.values())
    with RunWriter(path, token_slots=slots) as writer:
        for step in sorted(records):
            writer.append(step, records[step])
        fingerprints = {step: str(it["fingerprint"].item()) for step, it in records.items() if "fingerprint" in it}
        report_identical(writer, fingerprints)
    return writer.path


def report_identical(writer: RunWriter, fingerprints: Mapping[int, str]) -> None:
    """Warn of steps with the same weights, whose flat curves would pass for a finding, and note them in the run."""
    steps = defaultdict(list)
    for step in sorted(fingerprints):
        steps[fingerprints[step]].append(int(step))
    if groups := [group for group in steps.values() if len(group) > 1]:
        writer.attrs["identical_weights"] = groups
        listed = "; ".join(", ".join(map(str, group)) for group in groups)
        warnings.warn(f"These steps hold identical weights: {listed}.", LensWarning, stacklevel=3)
