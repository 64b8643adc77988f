"""Appending to a run, one atomic commit at a time."""

import time
import uuid
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, Self

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError, OccupiedError, StoreError, require_count
from attnres_lens.files import PathLike
from attnres_lens.schema import ABLATION_PREFIX
from attnres_lens.score_schema import SCORES_PREFIX
from attnres_lens.store import root
from attnres_lens.store.array import blank, committed_arrays
from attnres_lens.store.layout import RunLayout
from attnres_lens.store.lease import Lease
from attnres_lens.store.locations import Location, StorageOptions, reached, remove
from attnres_lens.store.paths import lock, require_free, shelf_for
from attnres_lens.store.pending import note_writing_thread
from attnres_lens.store.reading import open_committed, verify_run
from attnres_lens.store.remote import RemotePath, UnreachableError
from attnres_lens.store.scalars import ScalarsByStep, first_nan_steps, write_scalars
from attnres_lens.store.table import Table

#: Rows that are set aside are copied in pieces of about this size.
COPY_BYTES = 2**26

#: Groups with these prefixes are added after the training, and tell of the weights at one of its steps.
OF_WEIGHTS = (ABLATION_PREFIX, SCORES_PREFIX)


class RunWriter:
    """Creates or reopens a run, and holds its lock. New rows become visible together, at `commit`.

    Args:
        path: The run's folder or URL.
        attrs: The attributes of a new run. The writer's `attrs` may be changed, and each commit publishes them.
        token_slots: The length of the `token` dimension, for records whose number of tokens varies.
        resume: Reopen the run at `path` if there is one. A damaged run is refused.
        storage_options: For a URL: what fsspec needs to reach it, such as keys. They are never stored or shown.
    """

    def __init__(
        self,
        path: PathLike,
        attrs: Mapping[str, Any] | None = None,
        *,
        token_slots: int = 0,
        resume: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        self.path = reached(path, storage_options)
        self.is_remote = isinstance(self.path, RemotePath)
        self.resumed = resume and root.is_run(self.path)
        self._token_slots = token_slots
        self._era = 0
        if self.resumed:
            verify_run(self.path)
        elif not root.is_run(self.path):  # for a run, the lock gives the better message if it is being written
            require_free(self.path)
        try:
            self._lock = lock(self.path)
        except (OccupiedError, UnreachableError):
            raise
        except OSError as error:
            raise StoreError(
                f"Cannot write to {self.path}: {error.strerror or 'its bucket does not exist'}."
            ) from error
        try:
            if not self.resumed:
                self._create_run(attrs or {})
            self._commit_time = root.last_commit(self.path)
            snapshot = root.read_snapshot(self.path)
            self._own_commits = [snapshot.identity]
            self.attrs = snapshot.attrs
            self._earlier_final_weights = self.attrs.get("final_weights")
            self.roll_back()
            # An ablation or a score of a step is of the weights that a training from that step starts with.
            last_steps = [table.last_step - name.startswith(OF_WEIGHTS) for name, table in self._tables.items()]
            self._last_step_at_opening = max(last_steps)
        except BaseException:
            self._lock.release()
            raise

    def roll_back(self) -> None:
        """Forget all that was written since the last commit. The next write to a group clears it from the disk."""
        self._snapshot = snapshot = self._own_snapshot()
        # The clock keeps this era apart from that of a writer which was killed before its first commit.
        self._era = max(self._era + 1, snapshot.ledger.get("era", 0) + 1, time.time_ns() // 1_000_000)
        self._tables: dict[str, Table] = {}
        arrays = committed_arrays(snapshot)
        for node in snapshot.nodes:
            group, _, name = node.partition("/")
            if name and node not in arrays:
                raise StoreError(f"{self.path} was rewritten by another program, so nothing can be added to it.")
            if name:
                self._table(group).arrays[name] = arrays[node]
        self.last_step = self._table("depth").last_step
        self._layout = self.layout_of("depth", "tokens") if "depth" in snapshot.nodes else None
        if self._layout is not None:
            per_token = [array for array in self._table("tokens").arrays.values() if "token" in array.dims]
            self._token_slots = per_token[0].shape[per_token[0].dims.index("token")] if per_token else 0

    def append(self, step: int, record: xr.Dataset) -> None:
        """Add a record. The first one gives the run its attributes and labels; any one may bring new variables."""
        require_count("The step", step, least=self.last_step + 1)
        self.require_fitting(step, record)
        record = record.drop_vars("step", errors="ignore")
        layout = RunLayout.of_record(record)
        if self._layout is None:
            self._token_slots = max(self._token_slots, record.sizes.get("token", 0))
            for name, value in record.attrs.items():  # in place, since another thread may be adding to them
                self.attrs.setdefault(name, value)
        self._layout = self._layout.joined(layout) if self._layout else layout
        self._forget_earlier_ending()
        per_token = [name for name in record.data_vars if "token" in record.variables[name].dims]
        self.extend("depth", step, record.drop_vars(per_token))
        if per_token:
            self.extend("tokens", step, self._padded(record[per_token]))
        self.last_step = step

    def require_fitting(self, step: int, record: xr.Dataset) -> None:
        """Raise an `InputError` unless this is one record, of the run's model and measured in the run's way."""
        if not isinstance(record, xr.Dataset) or "mixing" not in record or "step" in record.dims:
            raise InputError(f"Step {step} is not one record, as `capture` returns; got {type(record).__name__}.")
        for name, variable in record.variables.items():
            if variable.dtype.kind not in "fiubOUT":
                raise InputError(f"A run holds real numbers and text, but {name} of step {step} is {variable.dtype}.")
        layout = self._layout  # another thread may be rolling back
        if layout is None:
            return
        differing = layout.differences(RunLayout.of_record(record))
        if record.sizes.get("token", 0) > self._token_slots:
            differing.append("its number of tokens")
        if differing:
            raise InputError(
                f"The record of step {step} differs from those in {self.path} in {', '.join(differing)}. "
                "A run holds one model, measured one way; give the other a run of its own."
            )

    def layout_of(self, *groups: str) -> RunLayout:
        """Return the labels and variables that these groups hold."""
        return RunLayout.of_tables(*map(self._table, groups))

    def log(self, scalars: ScalarsByStep) -> list[int]:
        """Add scalars by step, also to a step that is stored already.

        Returns:
            The steps that are left out, because they are new and come before the last stored one.
        """
        if not scalars:
            return []
        self._require_own_run()
        too_late = write_scalars(self._table("scalars"), scalars)
        self._forget_earlier_ending()
        stored = {step: scalars[step] for step in scalars.keys() - too_late}
        for name, step in first_nan_steps(stored).items():
            first_nan = self.attrs.setdefault("first_nan", {})
            first_nan[name] = min(step, first_nan.get(name, step))
        return too_late

    def extend(self, group: str, step: int, values: xr.Dataset) -> None:
        """Add one row to a group."""
        table = self._table(group)
        table.write(values.expand_dims(step=np.array([step], np.int64)), table.length)

    def commit(self) -> None:
        """Publish the attributes and all rows written so far."""
        nodes: dict[str, Any] = {}
        versions: dict[str, Any] = {}
        for table in self._tables.values():
            nodes |= table.nodes()
            versions |= {array.node: array.versions.changes for array in table.arrays.values()}
        self._publish(self.attrs, nodes, versions)

    def holds_from(self, step: int) -> bool:
        """Return whether a training that starts at this step would replace something that the run was opened with."""
        note_writing_thread(self.path)
        return step <= self._last_step_at_opening

    def rewind(self, step: int, groups: Collection[str] | None = None) -> Location | None:
        """Take out the committed rows from `step` on, and keep them as a run of their own.

        Args:
            step: The first step to take out.
            groups: Rewind only these groups. By default the training itself goes back, with every group.

        Returns:
            The path of the run that holds the rows, or None if there were none.
        """
        self.roll_back()
        run = open_committed(self.path)
        n_kept, replaced = {}, {}
        for name, group in run.children.items():
            n_kept[name] = int(np.searchsorted(group["step"], step))
            if n_kept[name] < group.sizes["step"] and (groups is None or name in groups):
                replaced[name] = group.to_dataset().isel(step=slice(n_kept[name], None))
        if not replaced:
            return None
        shelf = shelf_for(self.path)
        self._copy_aside(replaced, step, self.path.parent / shelf)
        for name in replaced:
            self._tables[name].resize(n_kept[name])
            if name.startswith(OF_WEIGHTS) and not n_kept[name]:
                del self._tables[name]
        self.attrs["rewinds"] += 1
        self.attrs["set_aside"] = [*self.attrs.get("set_aside", []), shelf]
        if groups is None:
            self._forget_notes_from(step)
        self.commit()
        self.roll_back()
        return self.path.parent / shelf

    def close(self, state: str | None) -> None:
        """Note how the run ended, and give up the lock. No row is published that the last commit did not have.

        Args:
            state: "finished" or "interrupted". With None, the run's attributes stay as they are.
        """
        try:
            snapshot = self._own_snapshot()
            if state is not None:
                self._publish(self.attrs | {"state": state}, snapshot.nodes, snapshot.ledger.get("versions", {}))
            for table in self._tables.values():
                if table.nodes().items() <= snapshot.nodes.items():
                    table.save_metadata()
        finally:
            self._lock.release()
        if not snapshot.nodes and state != "finished" and not self.resumed:  # it failed before it held anything
            remove(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        state = "interrupted"
        try:
            if kind is None:
                self.commit()
                state = "finished"
        finally:
            self.close(state)

    def _create_run(self, attrs: Mapping[str, Any]) -> None:
        require_free(self.path)
        identity = {"id": uuid.uuid4().hex, "created": datetime.now(UTC).isoformat()}
        root.commit(self.path, {**attrs, **identity, "rewinds": 0, "state": "running", root.LEDGER: {}}, {})

    def _publish(self, attrs: Mapping[str, Any], nodes: Mapping[str, Any], versions: Mapping[str, Any]) -> None:
        note_writing_thread(self.path)
        self._require_own_run()
        commit_id = uuid.uuid4().hex
        ledger = {"commit": commit_id, "run_tag": self._snapshot.run_tag, "era": self._era, "versions": versions}
        ledger["time"] = time.time()
        identity = (attrs["id"], commit_id)
        self._own_commits.append(identity)  # a commit can succeed and still report an error
        root.commit(self.path, {**attrs, root.LEDGER: ledger}, nodes)
        self._own_commits = [identity]
        self._commit_time = root.last_commit(self.path)

    def _require_own_run(self) -> None:
        """Raise a `StoreError` unless the run at the path is still as this writer left it.

        The lock cannot promise that: it goes with the folder when that is moved or deleted.
        """
        commit_time = root.last_commit(self.path)
        if commit_time is None or commit_time != self._commit_time:
            self._own_snapshot()
            self._commit_time = commit_time
        else:
            self._require_lease()

    def _require_lease(self) -> None:
        if isinstance(self._lock, Lease):
            self._lock.require_held()

    def _own_snapshot(self) -> root.Snapshot:
        if root.last_commit(self.path) is None:
            raise StoreError(f"The run at {self.path} was moved or deleted while it was being written.")
        snapshot = root.read_snapshot(self.path)
        if snapshot.identity not in self._own_commits:
            raise StoreError(f"The run at {self.path} was replaced while it was being written. The new one is kept.")
        self._require_lease()
        return snapshot

    def _copy_aside(self, groups: Mapping[str, xr.Dataset], step: int, shelf: Location) -> None:
        with RunWriter(shelf, self.attrs | {"replaced_from_step": step}) as copy:
            for name, rows in groups.items():
                stride = max(1, COPY_BYTES * rows.sizes["step"] // rows.nbytes)
                for start in range(0, rows.sizes["step"], stride):
                    copy._table(name).write(rows.isel(step=slice(start, start + stride)).load(), start)

    def _forget_notes_from(self, step: int) -> None:
        """Drop what the attributes say about this step and later ones."""
        self.attrs["missing_steps"] = [missing for missing in self.attrs.get("missing_steps", []) if missing < step]
        spans = self.attrs.pop("missing_scalars", [])
        if any(first < step for first, _ in spans):
            self.attrs["missing_scalars"] = [[first, min(last, step - 1)] for first, last in spans if first < step]
        first_nan = self.attrs.get("first_nan", {})
        self.attrs["first_nan"] = {name: first for name, first in first_nan.items() if first < step}
        self._forget_earlier_ending()

    def _forget_earlier_ending(self) -> None:
        """Drop the `final_weights` that the run was opened with, now that its training goes on. Newer ones stay."""
        if self._earlier_final_weights and self.attrs.get("final_weights") is self._earlier_final_weights:
            del self.attrs["final_weights"]

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = Table(self._snapshot, name, {}, self._era, self._require_own_run)
        return self._tables[name]

    def _padded(self, tokens: xr.Dataset) -> xr.Dataset:
        """Fill the unused token slots with blanks."""
        width = (0, self._token_slots - tokens.sizes["token"])
        if not any(width):
            return tokens
        return tokens.map(lambda values: values.pad(token=width, constant_values=blank(values.dtype)), keep_attrs=True)
