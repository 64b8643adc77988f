"""Appending to a run, one atomic commit at a time."""

import os
import re
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError, OccupiedError, StoreError, require_count
from attnres_lens.store import root
from attnres_lens.store.paths import local_path, lock, require_free, shelf_for
from attnres_lens.store.pending import note_writing_thread
from attnres_lens.store.reading import open_committed
from attnres_lens.store.table import Table, blank

COPY_BYTES = 2**26


def scalar_key(name: str) -> str:
    """A scalar's name as an array's: slashes and other signs that a path cannot hold become dots."""
    key = re.sub(r'[/\\:*?"<>|\x00-\x1f]', ".", name)
    if not key.strip(". ") or key in ("step", root.METADATA) or key.startswith("__") or len(key.encode()) > 200:
        raise InputError(f"{name!r} cannot be a scalar's name in a run. Choose another.")
    return key


class RunWriter:
    """Creates a run, or with `resume` reopens one, and holds its lock. Rows become visible together, at `commit`.

    `token_slots` is the length of the `token` dimension, for records whose number of tokens varies.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        attrs: Mapping[str, Any] | None = None,
        *,
        token_slots: int = 0,
        resume: bool = False,
    ) -> None:
        self.path = local_path(path)
        self.resumed = resume and root.is_run(self.path)
        self._token_slots = token_slots
        if not self.resumed and not root.is_run(self.path):
            require_free(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = lock(self.path)
        except OccupiedError:
            raise
        except OSError as error:
            raise StoreError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            if not self.resumed:
                require_free(self.path)
                new = {
                    "id": uuid.uuid4().hex,
                    "created": datetime.now(UTC).isoformat(),
                    "rewinds": 0,
                    "state": "running",
                }
                root.commit(self.path, {**(attrs or {}), **new}, {})
            self.attrs = root.read_root(self.path)[0]
            self.roll_back()
        except BaseException:
            self._lock.release()
            raise

    def roll_back(self) -> None:
        """Forget all that was written since the last commit."""
        _, nodes = root.read_root(self.path)
        self._tables = {name: Table(self.path, name, nodes) for name in nodes if "/" not in name}
        steps = {name: table.read(names=["step"])["step"] for name, table in self._tables.items()}
        self.last_step = int(max(steps.get("depth", ()), default=-1))
        self._scalar_steps = steps.get("scalars", np.empty(0, np.int64))
        self._layout = None
        if "depth" in nodes:
            run = open_committed(self.path)
            self._layout = Layout.of(*(run[name].to_dataset() for name in ("depth", "tokens") if name in run.children))
            self._token_slots = run["tokens"].sizes["token"] if "tokens" in run.children else 0

    def append(self, step: int, record: xr.Dataset) -> None:
        """Add a record. The first one gives the run its attributes, variables and labels."""
        require_count("The step", step, least=self.last_step + 1)
        self.require_fitting(step, record)
        record = record.drop_vars("step", errors="ignore")
        if self._layout is None:
            self._layout = Layout.of(record)
            self._token_slots = max(self._token_slots, record.sizes.get("token", 0))
            self.attrs = record.attrs | self.attrs
        per_token = [name for name in record.data_vars if "token" in record[name].dims]
        groups = {"depth": record.drop_vars(per_token)}
        if per_token:
            groups["tokens"] = self._padded(record[per_token])
        for name, group in groups.items():
            self.extend(name, step, group)
        self.last_step = step

    def require_fitting(self, step: int, record: xr.Dataset) -> None:
        if not isinstance(record, xr.Dataset) or "mixing" not in record or "step" in record.dims:
            raise InputError(f"Step {step} is not one record, as `capture` returns; got {type(record).__name__}.")
        differing = self._layout.differences(Layout.of(record)) if self._layout else []
        differing += (
            ["its number of tokens"] if self._layout and record.sizes.get("token", 0) > self._token_slots else []
        )
        if differing:
            raise InputError(
                f"The record of step {step} differs from those in {self.path} in {', '.join(differing)}. "
                "A run holds one model, measured one way; give the other a run of its own."
            )

    def log(self, scalars: Mapping[int, Mapping[str, float]]) -> list[int]:
        """Add scalars by step; one already stored gains them. Returns the new steps that came too late.

        A row cannot go between stored ones, since moving those would not be atomic.
        """
        last = self._scalar_steps[-1] if len(self._scalar_steps) else -1
        late = [it for it in scalars if it < last and self._scalar_steps[np.searchsorted(self._scalar_steps, it)] != it]
        scalars = {step: values for step, values in scalars.items() if step not in late}
        names = {name: scalar_key(name) for values in scalars.values() for name in values}
        if not names:
            return late
        table = self._table("scalars")
        start = int(np.searchsorted(self._scalar_steps, min(scalars)))
        steps = np.union1d(self._scalar_steps[start:], list(scalars)).astype(np.int64)
        stored = {key: np.empty(0) for key in names.values()} | table.read(start)
        stored.pop("step", None)
        columns = {key: np.pad(old, (0, len(steps) - len(old)), constant_values=np.nan) for key, old in stored.items()}
        for row, values in zip(np.searchsorted(steps, list(scalars)), scalars.values(), strict=True):
            for name, value in values.items():
                columns[names[name]][row] = value
                if np.isnan(value):  # in the array, it looks like a scalar that was not logged
                    first = self.attrs.setdefault("first_nan", {})
                    first[name] = min(int(steps[row]), first.get(name, int(steps[row])))
        long_names = {key: name for name, key in names.items()}
        variables = {key: ("step", it, {"long_name": long_names.get(key, key)}) for key, it in columns.items()}
        table.write(xr.Dataset(variables, {"step": steps}), start)
        self._scalar_steps = np.concatenate([self._scalar_steps[:start], steps])
        return late

    def extend(self, group: str, step: int, values: xr.Dataset) -> None:
        """Add a row to a further group."""
        table = self._table(group)
        table.write(values.expand_dims(step=np.array([step], np.int64)), table.length)

    def commit(self) -> None:
        note_writing_thread(self.path)
        nodes = {node: it for table in self._tables.values() for node, it in table.nodes().items()}
        root.commit(self.path, self.attrs, nodes)

    def holds_from(self, step: int) -> bool:
        return step <= max([self.last_step, *self._scalar_steps[-1:]])

    def rewind(self, step: int) -> Path | None:
        """Take out everything from `step` on. It is kept as a run of its own, whose path is returned."""
        run = open_committed(self.path)
        kept = {name: int(np.searchsorted(group["step"], step)) for name, group in run.children.items()}
        replaced = {name: run[name].to_dataset().isel(step=slice(count, None)) for name, count in kept.items()}
        replaced = {name: rows for name, rows in replaced.items() if rows.sizes["step"]}
        if not replaced:
            return None
        with RunWriter(shelf_for(self.path), self.attrs | {"replaced_from_step": step}) as copy:
            for name, rows in replaced.items():
                table, stride = copy._table(name), max(1, COPY_BYTES * rows.sizes["step"] // rows.nbytes)
                for start in range(0, rows.sizes["step"], stride):
                    table.write(rows.isel(step=slice(start, start + stride)).load(), start)
        _, nodes = root.read_root(self.path)
        for node, metadata in nodes.items():
            if metadata.get("dimension_names", [])[:1] == ["step"]:
                metadata["shape"][0] = kept[node.partition("/")[0]]
        self.attrs["rewinds"] += 1
        self.attrs["missing_steps"] = [it for it in self.attrs.get("missing_steps", []) if it < step]
        self.attrs["first_nan"] = {name: it for name, it in self.attrs.get("first_nan", {}).items() if it < step}
        root.commit(self.path, self.attrs, nodes)
        self.roll_back()
        return copy.path

    def close(self, state: str | None) -> None:
        """Note how the run ended, and publish no more rows than the last commit did. With None, change nothing."""
        try:
            _, nodes = root.read_root(self.path)
            if state is not None:
                root.commit(self.path, self.attrs | {"state": state}, nodes)
        finally:
            self._lock.release()
        if not nodes and state != "finished" and not self.resumed:  # it failed before it held anything
            shutil.rmtree(self.path)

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

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = Table(self.path, name, {})
        return self._tables[name]

    def _padded(self, tokens: xr.Dataset) -> xr.Dataset:
        width = (0, self._token_slots - tokens.sizes["token"])
        return tokens.map(lambda it: it.pad(token=width, constant_values=blank(it.dtype)), keep_attrs=True)


@dataclass(frozen=True)
class Layout:
    """What all records of a run have in common: for each variable, its labels or else its shape."""

    entries: Mapping[str, Any]

    @classmethod
    def of(cls, *groups: xr.Dataset) -> "Layout":
        entries: dict[str, Any] = {}
        for group in groups:
            entries |= {str(name): it.values.tolist() for name, it in group.coords.items() if name != "step"}
            for name, variable in group.data_vars.items():
                entries[str(name)] = [size for dim, size in variable.sizes.items() if dim not in ("step", "token")]
        return cls(entries)

    def differences(self, other: "Layout") -> list[str]:
        """The first few, labels before variables."""
        names = {**self.entries, **other.entries}
        return [name for name in names if self.entries.get(name) != other.entries.get(name)][:4]
