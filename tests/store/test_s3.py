"""Runs on a real S3 server, which goes down, freezes and loses its writers."""

import os
import random
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec

import fsspec
import pytest
import xarray as xr
from conftest import unavailable
from loops import TESTS, train
from oracles import assert_same_weights, ours
from store.planted import ablation, record
from store.s3_server import KEY, SECRET, S3Server, free_ports, options_for

import attnres_lens as al
from attnres_lens.hooks.recording import retrying_writer
from attnres_lens.store import RunWriter, lease, remote

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if not shutil.which("weed") or not (find_spec("s3fs") or find_spec("obstore")):
        unavailable("needs SeaweedFS's weed on the PATH (source .ci/s3), and s3fs or obstore")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_PROXY", "127.0.0.1")
        server = S3Server(tmp_path_factory.mktemp("s3"))
        try:
            server.start()
            yield server
        finally:
            server.kill()


def test_a_resumed_training_gives_the_same_run_as_on_a_disk(s3, tmp_path):
    url = "s3://runs/resumed/run.zarr"
    for path in (url, tmp_path / "run.zarr"):
        for steps, offset in (([0, 1, 2], 0.0), ([1, 2], 5.0)):
            with al.Recorder(model := ours(), path, every=1, resume=True, storage_options=s3.options) as rec:
                train(model, rec, steps, offset)
    runs = al.open_runs("s3://runs/resumed", storage_options=s3.options)
    on_disk = al.open_run(tmp_path / "run.zarr")
    assert list(runs) == ["run"] and runs["run"].attrs["state"] == "finished"
    xr.testing.assert_equal(runs["run"], on_disk)
    assert runs["run"]["scalars"]["marker"].values.tolist() == [0, 5, 5]
    shelf = al.open_run(f"s3://runs/resumed/{runs['run'].attrs['set_aside'][0]}", storage_options=s3.options)
    assert shelf["scalars"]["marker"].values.tolist() == [0, 0]

    files = fsspec.filesystem("s3", **s3.options)
    stored = b"".join(files.cat_file(key) for key in files.find("runs/resumed"))
    assert b"mixing" in stored and SECRET.encode() not in stored and KEY.encode() not in stored


def test_an_ablation_is_added_and_replaced(s3):
    path = al.save_run({0: record(1)}, "s3://runs/ablated.zarr", storage_options=s3.options)
    al.save_ablation(ablation(1.0), path)
    al.save_ablation(ablation(2.0), str(path), replace=True, storage_options=s3.options)
    assert al.open_run(path)["ablation-source-zero"]["loss_change"].values.tolist() == [[2, -2]]


def test_a_killed_writer_loses_nothing_committed_and_a_live_one_keeps_others_out(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 2.0)
    url, moments = "s3://runs/killed.zarr", random.Random(0)

    def whole_records():
        run = al.open_run(url, storage_options=s3.options).load()
        steps = list(range(run["depth"].sizes["step"]))
        for group, name in [("depth", "mixing"), ("tokens", "token_mixing"), ("scalars", "loss")]:
            assert run[group][name].values.reshape(len(steps), -1)[:, 0].tolist() == steps
        return len(steps)

    command = [sys.executable, "-m", "store.endless_writer", url, str(s3.port)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)])}
    for kill in range(int(os.environ.get("KILLS", "3"))):
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
            try:
                committed = [child.stdout.readline()]
                assert whole_records() > int(committed[0])
                if kill == 0:
                    with pytest.raises(al.OccupiedError, match="Another writer"):
                        RunWriter(url, resume=True, storage_options=s3.options)
                time.sleep(moments.uniform(0, 0.3))
            finally:
                child.kill()
            committed += child.stdout.read().split()
        assert whole_records() > int(committed[-1])


def test_training_goes_on_while_the_store_is_down_and_the_run_lists_what_is_missing(s3, monkeypatch):
    monkeypatch.setattr(retrying_writer, "MAX_WAITING", 2)
    monkeypatch.setattr(retrying_writer, "RETRY_SECONDS", 0.2)
    url, model, twin = "s3://runs/outage.zarr", ours(), ours()
    rec = al.Recorder(model, url, every=1, background=False, storage_options=s3.options)
    with pytest.warns(al.LensWarning) as caught, rec:
        train(model, rec, [0])
        assert al.open_run(url, storage_options=s3.options)["depth"].sizes["step"] == 1
        s3.kill()
        try:
            train(model, rec, range(1, 8))
        finally:
            s3.start()
    assert_same_weights(model, train(train(twin, steps=[0]), steps=range(1, 8)))
    run = al.open_run(url, storage_options=s3.options)
    assert (run["depth"]["step"].values.tolist(), run.attrs["missing_steps"]) == ([0, 6, 7], [1, 2, 3, 4, 5])
    assert (run["scalars"]["step"].values.tolist(), run.attrs["state"]) == (list(range(8)), "finished")
    messages = " ".join(str(warning.message) for warning in caught)
    assert "Training goes on" in messages and SECRET not in messages


def test_a_frozen_store_holds_up_neither_the_training_nor_its_end(s3, monkeypatch):
    monkeypatch.setattr(retrying_writer, "CLOSE_SECONDS", 0.5)
    rec = al.Recorder(model := ours(), "s3://runs/frozen.zarr", every=1, storage_options=s3.options)
    monkeypatch.setattr(remote, "ANSWER_SECONDS", 0.3)
    with s3.frozen():
        with pytest.warns(al.LensWarning, match="8 records and the scalars of 8 steps"), rec:
            train(model, rec, range(8))
        with pytest.raises(al.StoreError, match=r"no answer in 0\.3 seconds"):
            al.Recorder(ours(), "s3://runs/other.zarr", storage_options=s3.options)


@pytest.mark.parametrize("fault", ["down", "wrong secret"])
def test_a_store_that_cannot_be_used_is_an_error_without_credentials(s3, fault):
    options = options_for(*free_ports(1)) if fault == "down" else options_for(s3.port, "another-secret")
    for call in (al.open_run, al.open_runs, lambda url, **access: al.Recorder(ours(), url, **access)):
        with pytest.raises(al.StoreError, match=r"Cannot reach s3://runs/none\.zarr") as caught:
            call("s3://runs/none.zarr", storage_options=options)
        assert not any(secret in str(caught.value) for secret in (KEY, SECRET, "another-secret"))
