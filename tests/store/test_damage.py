"""Damaged runs give whole records or an error that names them, and a writer harms no run but its own."""

import errno
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from store.planted import ablation, files_in, record

import attnres_lens as al
from attnres_lens.files import atomic_write
from attnres_lens.hooks.recording import retrying_writer
from attnres_lens.store import RunWriter, root, table, verify_run

pytestmark = pytest.mark.slow

RELEASED_RUN = Path(__file__).parent.parent / "data" / "format-1" / "run.zarr"
ACTIONS = ["append", "append", "gain", "late", "rewind", "kill", "ablate"]


class History:
    """Writes a run action by action, and keeps its files and the values that it must hold after each commit."""

    def __init__(self, path):
        self.path, self.states, self.cells, self.value = path, [], {}, 0.0
        self.uncommitted_files = []
        self.act("append")

    def act(self, action):
        self.value += 1
        if action == "ablate":
            al.save_ablation(ablation(self.value), self.path, replace=True)
            self.cells["ablation-source-zero", "loss_change", self.last_step] = self.value
        elif action == "kill":
            writer = RunWriter(self.path, resume=True)
            writer.append(self.last_step + 1, record(-7.0, per_token=True, gained=-7.0))
            writer.log({self.last_step + 1: {"loss": -7.0, "late": -7.0}})
            writer.close(None)
            self.uncommitted_files.append(files_in(self.path))
            return
        else:
            with RunWriter(self.path, resume=True) as writer:
                self.write(writer, action)
        self.states.append((files_in(self.path), dict(self.cells)))

    def write(self, writer, action):
        if action == "late":
            writer.log({self.last_step // 2: {"late": self.value}})
            self.cells["scalars", "late", self.last_step // 2] = self.value
            return
        if action == "rewind":
            first = max(0, self.last_step - 1)
            writer.rewind(first)
            self.cells = {cell: value for cell, value in self.cells.items() if cell[2] < first}
        self.last_step = step = writer.last_step + 1
        gained = {"gained": self.value} if action == "gain" else {}
        writer.append(step, record(self.value, per_token=True, **gained))
        writer.log({step: {"loss": self.value}})
        names = [("depth", "mixing"), ("depth", "n_tokens"), ("tokens", "token_mixing"), ("scalars", "loss")]
        self.cells |= {(group, name, step): self.value for group, name in names + [("depth", name) for name in gained]}


def cells_of(run):
    """Return the first number of each row that is not blank."""
    cells = {}
    for group_name, group in run.load().children.items():
        for name, variable in group.data_vars.items():
            if variable.dtype.kind in "fi":
                rows = zip(group["step"].values.tolist(), variable.values, strict=True)
                cells |= {(group_name, name, step): row.flat[0] for step, row in rows if not np.isnan(row).all()}
    return cells


def assert_holds(path, expected, later_states):
    """A root that is older than its chunks may show late scalars that were committed after it."""
    found = cells_of(al.open_run(path))
    for cell in found.keys() | expected.keys():
        possible = [expected.get(cell)] + [cells[cell] for cells in later_states if cell[1] == "late" and cell in cells]
        assert found.get(cell) in possible, cell


@settings(max_examples=8)
@given(actions=st.lists(st.sampled_from(ACTIONS), min_size=4, max_size=8), draws=st.randoms(use_true_random=True))
def test_any_damage_gives_whole_records_or_an_error_that_names_the_run(actions, draws):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "CHUNK_ROWS", 3)
        patch.setattr(os, "fsync", lambda descriptor: None)
        history = History(Path(folder, "live.zarr"))
        for action in [*actions, "append"]:
            history.act(action)
        files, cells = history.states[-1]
        assert cells_of(al.open_run(history.path)) == cells_of(xr.open_datatree(history.path)) == cells

        earlier = [state_files for state_files, _ in history.states[:-1]] + history.uncommitted_files
        stale = sorted(
            {(name, old[name]) for old in earlier for name in files if old.get(name, files[name]) != files[name]}
        )
        damages = draws.sample([damage for damage in stale if "/c." in damage[0]], 4)
        damages.append(draws.choice([damage for damage in stale if damage[0] == "zarr.json"]))
        for name in draws.sample(sorted(files), 3):
            damages.append((name, draws.choice([None, b"", files[name][: draws.randrange(len(files[name]))]])))

        for number, (name, content) in enumerate(damages):
            copy = shutil.copytree(history.path, Path(folder, f"copy-{number}.zarr"))
            (copy / name).unlink() if content is None else (copy / name).write_bytes(content)
            states = [state_cells for _, state_cells in history.states]
            roots = [state_files["zarr.json"] for state_files, _ in history.states]
            position = roots.index(content) if content in roots else len(roots) - 1
            check_damaged_copy(copy, states[position], states[position:])


def check_damaged_copy(path, expected, later_states):
    before = files_in(path)
    try:
        assert_holds(path, expected, later_states)
    except al.StoreError as error:
        assert str(path) in str(error)
        with pytest.raises(al.StoreError, match=path.name):
            RunWriter(path, resume=True)
        assert files_in(path) == before
        return
    with RunWriter(path, resume=True) as writer:
        writer.log({99: {"loss": 1.0}})
    assert_holds(path, expected | {("scalars", "loss", 99): 1.0}, later_states)


@pytest.mark.parametrize("name", ["depth/mixing/c.0.0", "depth/step/c.0", "depth/note/c.0", "scalars/loss/c.0"])
def test_one_chunk_that_is_older_than_the_root_is_refused(tmp_path, name):
    with RunWriter(tmp_path / "run.zarr") as writer:
        for step in range(2):
            earlier = files_in(writer.path)
            writer.append(step, record(step))
            writer.log({step: {"loss": 1.0}})
            writer.commit()
    (writer.path / name).write_bytes(earlier[name])
    with pytest.raises(al.StoreError, match=f"run.zarr is damaged: the chunk {name} is older"):
        al.open_run(writer.path).load()


def test_a_chunk_of_an_earlier_run_at_the_same_path_is_refused(tmp_path):
    first, second = (al.save_run({0: record(value)}, tmp_path / f"{value}.zarr") for value in (1, 2))
    shutil.copy(second / "depth/mixing/c.0.0", first / "depth/mixing/c.0.0")
    with pytest.raises(al.StoreError, match="another run"):
        verify_run(first)


def test_a_released_run_is_protected_once_it_is_resumed(tmp_path):
    path = shutil.copytree(RELEASED_RUN, tmp_path / "run.zarr")
    losses = xr.open_datatree(path)["scalars"]["loss"].values.tolist()
    with RunWriter(path, resume=True) as writer:
        writer.log({1000: {"loss": 0.25}})
    assert al.open_run(path)["scalars"]["loss"].values.tolist() == [*losses, 0.25]
    shutil.copy(RELEASED_RUN / "scalars/loss/c.0", path / "scalars/loss/c.0")
    with pytest.raises(al.StoreError, match="is older"):
        verify_run(path)


def test_a_released_run_whose_root_is_ahead_of_its_steps_is_refused(tmp_path):
    path = shutil.copytree(RELEASED_RUN, tmp_path / "run.zarr")
    attrs, nodes = root.read_root(path)
    for node, metadata in nodes.items():
        if node.startswith("scalars/"):
            metadata["shape"][0] += 1
    root.commit(path, attrs, nodes)
    for read in (al.open_run, verify_run):
        with pytest.raises(al.StoreError, match="steps of scalars"):
            read(path)


@pytest.mark.parametrize("lost", ["zarr.json", "depth/n_tokens/c.0"])
def test_a_damaged_run_can_be_left_out_of_its_folder(tmp_path, lost):
    for name in ("good", "half"):
        al.save_run({0: record(1)}, tmp_path / f"{name}.zarr")
    (tmp_path / "half.zarr" / lost).unlink()
    with pytest.warns(al.LensWarning, match="half.zarr is damaged.*missing"):
        assert list(al.open_runs(tmp_path, skip_damaged=True)) == ["good"]


@pytest.mark.parametrize("successor", ["none", "new run", "empty run", "backup"])
def test_a_writer_leaves_alone_whatever_takes_its_path(tmp_path, successor):
    path, warnings = tmp_path / "run.zarr", []
    old = retrying_writer.RetryingWriter(RunWriter(path), lambda _, message: warnings.append(message))
    shutil.copytree(path, tmp_path / "backup")
    if successor != "empty run":  # a writer that has stored nothing removes its folder
        old.add_record(0, record(1))
        old.send()
    shutil.rmtree(path)
    if successor == "backup":
        (tmp_path / "backup").rename(path)
    elif successor != "none":
        with RunWriter(path) as new:
            if successor == "new run":
                new.append(0, record(2))
    before = files_in(tmp_path)
    for step in (1, 2):
        old.add_record(step, record(3))
        old.add_scalars({step: {"loss": 3.0}})
        old.send()
    old.close("interrupted")
    assert files_in(tmp_path) == before
    assert path.exists() == (successor != "none")
    assert "while it was being written" in warnings[0]


def test_scalars_that_cannot_be_written_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(retrying_writer, "MAX_WAITING_VALUES", 3)
    path, warnings = tmp_path / "run.zarr", []
    retrying = retrying_writer.RetryingWriter(RunWriter(path), lambda _, message: warnings.append(message))
    path.rename(tmp_path / "away")
    retrying.add_scalars({step: {"loss": step} for step in range(5)})
    retrying.send()
    (tmp_path / "away").rename(path)
    retrying.close("finished")
    assert al.open_run(path)["scalars"]["loss"].values.tolist() == [2, 3, 4]
    assert "some are lost" in warnings[1]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no flock")
@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_file_system_without_flock_or_synced_folders_holds_runs(tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr(os, "fsync", files_only)
    for step in (0, 1):
        with RunWriter(tmp_path / "run.zarr", resume=True) as writer:
            writer.append(step, record(step))
            with pytest.raises(al.OccupiedError):
                RunWriter(writer.path, resume=True)
    assert al.open_run(writer.path)["depth"]["n_tokens"].values.tolist() == [0, 1]


def test_a_rename_that_windows_refuses_at_first_is_tried_again(tmp_path, monkeypatch):
    replace, refusals = Path.replace, [5, 32]

    def busy(draft, target):
        if refusals:
            error = PermissionError("in use")
            error.winerror = refusals.pop()
            raise error
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", busy)
    with atomic_write(tmp_path / "file") as draft:
        draft.write_bytes(b"new")
    assert files_in(tmp_path) == {"file": b"new"} and not refusals
