"""Runs gain variables and scalars, and only the chunks that change are written."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from store.planted import files_in, record

import attnres_lens as al
from attnres_lens.hooks.recording.logbook import Logbook
from attnres_lens.store import RunWriter, expect_write, verify_run
from attnres_lens.store.chunks import NEVER_WRITTEN, ChunkVersion, ChunkVersions

RELEASED_RUN = Path(__file__).parent.parent / "data" / "format-1" / "run.zarr"
NAN = float("nan")


def changed_chunks(before, after):
    return sorted(name for name in after if "/c." in name and before.get(name) != after[name])


@pytest.mark.parametrize("open_run", [al.open_run, xr.open_datatree])
def test_variables_come_and_go(tmp_path, open_run):
    path = al.save_run({0: record(0)}, tmp_path / "run.zarr")
    richer = record(1, output_l1=(("source", "stat"), [[1.0], [2.0]]), count=7, digest="abc")
    with RunWriter(path, resume=True) as writer:
        writer.append(1, richer.assign_coords(stat=["mean"], source_width=("source", [8, 9])))
    with RunWriter(path, resume=True) as writer:
        writer.append(2, record(2))
    depth = open_run(path)["depth"]
    np.testing.assert_equal(depth["output_l1"].sel(stat="mean", source="attn.0").values, [NAN, 2, NAN])
    np.testing.assert_equal(depth["count"].values, [NAN, 7, NAN])
    assert depth["digest"].values.tolist() == ["", "abc", ""]
    assert depth["mixing"].coords["source_width"].values.tolist() == [8, 9]
    assert depth["mixing"][:, 0].values.tolist() == [0, 1, 2]


@pytest.mark.slow
def test_a_released_run_gains_a_variable(tmp_path):
    path = shutil.copytree(RELEASED_RUN, tmp_path / "run.zarr")
    old = al.open_run(RELEASED_RUN).load()
    last = xr.merge([old[name].to_dataset().isel(step=-1, drop=True) for name in ("depth", "tokens")], compat="equals")
    with RunWriter(path, resume=True) as writer:
        writer.append(100, last.assign(output_l1=last["output_rms"]))
    depth = al.open_run(path)["depth"].to_dataset()
    xr.testing.assert_identical(depth.drop_vars("output_l1").isel(step=slice(-1)), old["depth"].to_dataset())
    assert depth["output_l1"][:-1].isnull().all()
    np.testing.assert_equal(depth["output_l1"][-1].values, last["output_rms"].values)


@pytest.mark.parametrize(
    ("other", "name"),
    [
        (record(1, alpha=0.5), "alpha"),
        (record(1, query=0.5), "query"),
        (record(1, per_token=True), "token_mixing"),
        (record(1).assign_coords(source=["embed", "mlp.0"]), "source"),
        (record(1).drop_vars("source"), "source"),
        (record(1, n_tokens=("source", [1, 2])), "n_tokens"),
        (record(1, note=1.5), "note"),
    ],
)
def test_another_model_or_way_of_measuring_is_refused_in_either_order(tmp_path, other, name):
    for number, (first, second) in enumerate([(record(0), other), (other, record(0))]):
        path = al.save_run({0: first}, tmp_path / f"{number}.zarr")
        with RunWriter(path, resume=True) as writer, pytest.raises(al.InputError, match=f"differs.* in {name}"):
            writer.append(1, second)


def test_a_new_variable_of_a_long_run_writes_one_chunk(tmp_path):
    with RunWriter(tmp_path / "run.zarr") as writer:
        writer._table("depth").write(record(0).drop_vars("note").expand_dims(step=np.arange(100_000)), 0)
    with RunWriter(writer.path, resume=True) as writer:
        writer.append(100_000, record(1, gained=3.0))
    assert [path.name for path in (writer.path / "depth/gained").glob("c.*")] == ["c.24"]
    verify_run(writer.path)
    assert al.open_run(writer.path)["depth"]["gained"].dropna("step").to_series().to_dict() == {100_000: 3.0}
    assert (writer.path / "zarr.json").stat().st_size < 6000


def test_scalars_touch_only_their_own_chunks(tmp_path):
    with RunWriter(tmp_path / "run.zarr") as writer:
        writer.log({step: {"loss": step, "lr": 0.5} for step in range(0, 20_000, 2)})
        writer.commit()
        before = files_in(writer.path)
        assert writer.log({10_000: {"loss": -1}, 10_001: {"loss": -2}}) == [10_001]
        assert changed_chunks(before, files_in(writer.path)) == ["scalars/loss/c.1"]
        before = files_in(writer.path)
        writer.log({20_000: {"loss": -3}})
        assert changed_chunks(before, files_in(writer.path)) == ["scalars/loss/c.2", "scalars/step/c.2"]
    scalars = al.open_run(writer.path)["scalars"].to_dataset().sel(step=[9998, 10_000, 20_000])
    np.testing.assert_equal(scalars[["loss", "lr"]].to_array().values, [[9998, -1, -3], [0.5, 0.5, NAN]])
    assert json.loads((writer.path / "scalars/lr/zarr.json").read_text())["shape"] == [10_001]


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 2)), max_size=20))
def test_the_short_list_of_versions_says_what_a_full_one_would(edits):
    versions, full = ChunkVersions([]), [NEVER_WRITTEN] * 9
    for chunk, era in edits:
        if era:
            versions[chunk] = full[chunk] = ChunkVersion(era, 1)
        else:
            versions.forget_from(chunk)
            full[chunk:] = [NEVER_WRITTEN] * (9 - chunk)
        assert [versions[chunk] for chunk in range(9)] == full


def test_the_logbook_keeps_each_value_as_it_was_when_logged():
    logbook, counter = Logbook(), torch.tensor([2**40 + 1])
    half = torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True)
    logbook.add(0, {"count": counter, "half": half, "lr": 0.1, "flag": torch.tensor(True)}, keep=True)
    counter += 1
    logbook.add(0, {"lr": torch.tensor(0.25)}, keep=True)
    logbook.add(1, {"count": counter, "size": np.float32(3)}, keep=True)
    logbook.add(2, {"count": 5}, keep=False)
    assert logbook.take(but_newest=True)() == {0: {"count": 2**40 + 1, "half": 0.5, "lr": 0.25, "flag": 1}}
    assert logbook.take()() == {1: {"count": 2**40 + 2, "size": 3}}


def test_a_reader_waits_for_a_promised_write_and_its_writer_does_not(tmp_path):
    with RunWriter(tmp_path / "run.zarr") as writer:
        writer.commit()
        finish = expect_write(writer.path)

        def write():
            try:
                writer.holds_from(0)
                al.open_run(writer.path)
                writer.log({0: {"loss": 2.0}})
                writer.commit()
            finally:
                finish()

        thread = threading.Timer(0.05, write)
        thread.start()
        assert al.open_runs(tmp_path)["run"]["scalars"]["loss"].values.tolist() == [2.0]
        thread.join()
