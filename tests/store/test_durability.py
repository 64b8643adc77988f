"""Killed writers and full disks. Set KILLS=40 for the long version."""

import errno
import os
import pickle
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import xarray as xr
from loops import train
from oracles import assert_same_record, assert_same_weights, ours, tokens
from workers import writer

import attnres_lens as al
from attnres_lens.hooks.recording import retrying_writer
from attnres_lens.store import RunWriter

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("KILLS", "4"))


def whole_records(path):
    """Return how many records both readers see, each of which must be whole."""
    counts = []
    for run in (al.open_run(path), xr.open_datatree(path)):
        count = run["depth"].sizes["step"]
        for group in run.children.values():
            assert group["step"].values.tolist() == list(range(count))
            for name in {"mixing", "param_grad_norm", "token_mixing", "loss"} & set(group.data_vars):
                np.testing.assert_array_equal(group[name].values.reshape(count, -1)[:, 0], range(count), err_msg=name)
        run.load()
        counts.append(count)
    return min(counts)


def test_a_killed_writer_loses_nothing_committed_and_shows_nothing_partial(tmp_path):
    template, path = tmp_path / "record.pickle", tmp_path / "run.zarr"
    template.write_bytes(pickle.dumps(al.capture(ours(), tokens(), per_token=True)))
    moments, stop = random.Random(0), Event()

    def poll():
        counts = [whole_records(path)]
        while not stop.wait(0.05):
            counts.append(whole_records(path))
        return counts

    with ThreadPoolExecutor(1) as pool:
        reader = None
        try:
            for _ in range(KILLS):
                with subprocess.Popen(
                    [sys.executable, writer.__file__, template, path], stdout=subprocess.PIPE
                ) as child:
                    committed = [child.stdout.readline()]
                    reader = reader or pool.submit(poll)
                    time.sleep(moments.uniform(0, 0.6))
                    child.kill()
                    committed += child.stdout.read().split()
                assert whole_records(path) > int(committed[-1])
        finally:
            stop.set()
        assert reader.result() == sorted(reader.result())
    (path / "depth" / "mixing" / ".left.partial").touch()  # in case no kill fell inside a write
    with RunWriter(path, resume=True) as resumed:  # it tidies a group before it first writes there
        step = resumed.last_step + 1
        resumed.append(step, writer.stamped(pickle.loads(template.read_bytes()), step))
        resumed.log({step: {"loss": step}})
    assert not list(path.glob("*/**/*.partial"))


@pytest.fixture
def disk(monkeypatch):
    """After `room` more files, every write stops halfway, as on a full disk."""
    state, open_file = {"room": None, "written": 0}, Path.open

    def limited(path, mode="r", *args, **kwargs):
        file = open_file(path, mode, *args, **kwargs)
        if "w" in mode:
            state["written"] += 1
            if state["room"] is not None and state["written"] > state["room"]:
                with file:
                    file.write(b"half" if "b" in mode else "half")
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return file

    monkeypatch.setattr(Path, "open", limited)
    return state


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken") / "run.zarr"
    with al.Recorder(model := ours(), path, every=1) as rec:
        for steps in ([0], [1, 2], [3]):
            train(model, rec, steps)
    return model, al.open_run(path)


@pytest.mark.parametrize("room", random.Random(0).sample(range(43), min(KILLS, 43)))
def test_a_full_disk_stops_no_training_and_the_records_are_retried(tmp_path, disk, unbroken, room):
    path = tmp_path / "run.zarr"
    with al.Recorder(model := ours(), path, every=1) as rec:
        train(model, rec, [0])
        disk["room"] = disk["written"] + room
        with pytest.warns(al.LensWarning, match="No space left"):
            train(model, rec, [1, 2])
        for run in (al.open_run(path), xr.open_datatree(path)):
            assert_same_record(
                run["depth"].to_dataset(), unbroken[1]["depth"].to_dataset().isel(step=[0]), rtol=0, atol=0
            )
        disk["room"] = None
        train(model, rec, [3])
    assert_same_weights(model, unbroken[0])
    for group in ("depth", "scalars"):
        xr.testing.assert_equal(al.open_run(path)[group].to_dataset(), unbroken[1][group].to_dataset())


def test_records_that_cannot_wait_any_longer_are_marked_missing(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(retrying_writer, "MAX_WAITING", 2)
    with pytest.warns(al.LensWarning), al.Recorder(model := ours(), tmp_path / "run.zarr", every=1) as rec:
        disk["room"] = 0
        train(model, rec, range(4))
        disk["room"] = None
    run = al.open_run(tmp_path / "run.zarr")
    assert (run["depth"]["step"].values.tolist(), run.attrs["missing_steps"]) == ([2, 3], [0, 1])


def test_a_disk_that_stays_full_is_reported_at_the_end(tmp_path, disk):
    with pytest.warns(al.LensWarning) as caught, al.Recorder(model := ours(), tmp_path / "run.zarr", every=1) as rec:
        train(model, rec, [0])
        disk["room"] = 0
        train(model, rec, [1, 2])
    assert any("2 records" in str(warning.message) for warning in caught)
    assert al.open_run(tmp_path / "run.zarr")["depth"]["step"].values.tolist() == [0]


def test_a_recorder_that_is_never_closed_is_drained_at_exit(tmp_path):
    code = (
        "import attnres_lens as al, sys; from oracles import ours; from loops import train;"
        "model = ours(); train(model, al.Recorder(model, sys.argv[1], every=1, background=True))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "run.zarr"], cwd=Path(__file__).parent.parent, check=True)
    run = al.open_run(tmp_path / "run.zarr")
    assert run["depth"].sizes["step"] == run["scalars"].sizes["step"] == 4
