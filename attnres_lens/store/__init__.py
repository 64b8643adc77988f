"""Runs on a disk or at a URL. The only code that touches zarr."""

from attnres_lens.store.ablations import save_ablation
from attnres_lens.store.fingerprints import report_identical
from attnres_lens.store.locations import Location, StorageOptions, local_path, reached, run_location
from attnres_lens.store.paths import require_free, set_aside
from attnres_lens.store.pending import expect_write
from attnres_lens.store.reading import find_runs, open_committed, open_run, open_runs, verify_run
from attnres_lens.store.remote import UnreachableError
from attnres_lens.store.root import is_run, last_commit
from attnres_lens.store.saving import save_run
from attnres_lens.store.scalars import scalar_key
from attnres_lens.store.scores import save_scores
from attnres_lens.store.writer import RunWriter

__all__ = [
    "Location",
    "RunWriter",
    "StorageOptions",
    "UnreachableError",
    "expect_write",
    "find_runs",
    "is_run",
    "last_commit",
    "local_path",
    "open_committed",
    "open_run",
    "open_runs",
    "reached",
    "report_identical",
    "require_free",
    "run_location",
    "save_ablation",
    "save_run",
    "save_scores",
    "scalar_key",
    "set_aside",
    "verify_run",
]
