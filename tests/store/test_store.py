import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from oracles import gpt2, ours, tokens

import attnres_lens as al
from attnres_lens.store import RunWriter


@pytest.fixture(scope="module")
def records():
    return {10 * n: al.capture(ours(seed=n), "héllo"[: 5 - n], per_token=True) for n in range(3)}


@pytest.fixture
def path(records, tmp_path):
    return al.save_run(records, tmp_path / "a run #1 [x]::y.zarr")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_saved_run_gives_back_its_records(records, path):
    run = al.open_run(path)
    assert run["depth"]["step"].values.tolist() == [0, 10, 20]
    assert run.attrs["format_version"] == 1 and run.attrs["state"] == "finished"
    assert run.attrs["model"]["config"]["residual"] == "block" and run.attrs["versions"]["torch"]
    for step, record in records.items():
        for name, variable in record.variables.items():
            stored = run["tokens" if "token" in variable.dims else "depth"].to_dataset().sel(step=step)[name]
            stored = stored.isel(token=slice(record.sizes["token"]), missing_dims="ignore")
            np.testing.assert_equal(stored.values.tolist(), variable.values.tolist())
            assert stored.attrs == variable.attrs
    assert run["tokens"]["token_id"][2].values.tolist() == [104, 195, 169, 108, -1, -1]
    assert set(run["depth"].coords) == {*records[0].coords, "step"}


@pytest.mark.slow
def test_plain_xarray_opens_it_without_a_warning_or_this_package(records, tmp_path):
    al.save_run(records, tmp_path / "run.zarr")
    code = (
        "import sys, xarray as xr; run = xr.open_datatree('run.zarr').load();"
        "print(float(run['depth']['alpha'].sel(step=10, reader='final', block='block.2')));"
        "assert not {'torch', 'attnres_lens'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-W", "error", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert float(done.stdout) == records[10]["alpha"].sel(reader="final", block="block.2")


@pytest.mark.slow
def test_opening_and_plotting_need_no_torch(path):
    code = "import sys, attnres_lens as al; al.plot.dilution(al.open_runs(sys.argv[1])); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, path.parent], text=True) == "False\n"


def test_nothing_is_ever_overwritten(records, path, tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "draft.txt").write_text("years of work")
    before = contents(tmp_path)
    for taken, why in [(path, "already holds a run"), ("thesis", "not a run"), ("thesis/draft.txt", "not a run")]:
        with pytest.raises(FileExistsError, match=why):
            al.save_run(records, tmp_path / taken)
        with pytest.raises(al.OccupiedError, match=why):
            al.Recorder(ours(), tmp_path / taken)
    with pytest.raises(al.OccupiedError, match="not a run"):
        al.Recorder(ours(), tmp_path / "thesis", resume=True)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_records_of_two_models_are_refused_and_leave_no_run(records, tmp_path):
    with pytest.raises(al.InputError, match="step 1 differs"):
        al.save_run({0: records[0], 1: al.capture(gpt2(), tokens())}, tmp_path / "run.zarr")
    assert not list(tmp_path.iterdir())


def test_identical_weights_are_reported(records, tmp_path):
    with pytest.warns(al.LensWarning, match="identical weights: 0, 7"):
        path = al.save_run({0: records[0], 3: records[10], 7: records[0]}, tmp_path / "run.zarr")
    assert al.open_run(path).attrs["identical_weights"] == [[0, 7]]


def test_runs_are_named_by_what_tells_them_apart(path, tmp_path):
    for name in ("sweep/a/run.zarr", "sweep/b/run.zarr", "sweep/.hidden/run.zarr"):
        shutil.copytree(path, tmp_path / name)
    (tmp_path / "sweep" / "notes").mkdir()
    assert list(al.open_runs(tmp_path / "sweep")) == ["a/run", "b/run"]
    assert list(al.open_runs([tmp_path / "sweep/b/run.zarr", tmp_path / "sweep/a/run.zarr"])) == ["b/run", "a/run"]
    assert list(al.open_runs(path)) == ["a run #1 [x]::y"]
    with pytest.raises(FileNotFoundError, match="no folder"):
        al.open_runs(tmp_path / "nowhere")


def test_uncommitted_rows_do_not_exist(records, tmp_path):
    with RunWriter(tmp_path / "run.zarr") as writer:
        writer.append(0, records[0])
        writer.commit()
        writer.append(10, records[10])
        writer.log({0: {"loss": 1.0}})
        for run in (al.open_run(writer.path), xr.open_datatree(writer.path)):
            assert run["depth"]["step"].values.tolist() == [0] and "scalars" not in run.children
        writer.roll_back()
        writer.append(5, records[20])
    stored = al.open_run(writer.path)["depth"]
    assert stored["step"].values.tolist() == [0, 5]
    np.testing.assert_array_equal(stored["mixing"][1], records[20]["mixing"])


def test_a_scalar_may_first_appear_after_many_chunks(tmp_path):
    with RunWriter(tmp_path / "run.zarr") as writer:
        writer.log({step: {"loss": step} for step in range(9000)})
        writer.log({8999: {"eval/loss": 2}, 9000: {"loss": -1}})
    scalars = al.open_run(writer.path)["scalars"].to_dataset().load()
    assert scalars["loss"].values.tolist() == [*range(9000), -1]
    assert scalars["eval.loss"].dropna("step").to_series().to_dict() == {8999: 2}
    assert scalars["eval.loss"].attrs["long_name"] == "eval/loss"


@pytest.mark.parametrize("damage", ["missing", "checksum"])
def test_a_damaged_chunk_is_an_error_and_not_nan(path, damage):
    chunk = path / "depth" / "mixing" / "c.0.0.0"
    content = bytearray(chunk.read_bytes())
    content[40] ^= 1
    chunk.unlink() if damage == "missing" else chunk.write_bytes(content)
    with pytest.raises(al.StoreError, match=f"damaged.*depth/mixing.*{damage}"):
        al.open_run(path)["depth"]["mixing"].load()


def test_a_newer_or_damaged_root_says_so(path):
    root = json.loads((path / "zarr.json").read_text())
    root["attributes"]["format_version"] = 2
    (path / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(al.StoreError, match=r"format 2.*Upgrade"):
        al.open_run(path)
    (path / "zarr.json").write_text("{")
    with pytest.raises(al.StoreError, match="damaged"):
        al.open_runs(path.parent)
