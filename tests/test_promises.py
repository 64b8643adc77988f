"""What was released keeps working: its interface, and what it stored. The files in `data/format-1` never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from interface import facts, pinned
from oracles import MEASURED, assert_same_record, next_token_loss

import attnres_lens as al

OLD = Path(__file__).parent / "data" / "format-1"
EXPECTED = json.loads((OLD / "expected.json").read_text(encoding="utf-8"))
IDS = torch.tensor(EXPECTED["ids"])


def test_no_name_argument_or_flag_has_gone_or_changed():
    now, before = set(facts()), pinned()
    assert sorted(before - now) == []
    functions = {fact.partition("(")[0] for fact in before}
    assert [fact for fact in now - before if fact.endswith("required)") and fact.partition("(")[0] in functions] == []
    assert sorted(now - before) == [], "New names are kept for good too. Pin them with: python tests/interface.py"


@pytest.mark.parametrize("opener", [al.open_run, xr.open_datatree])
def test_a_format_1_run_opens_whole(opener):
    run = opener(OLD / "run.zarr")
    assert run.attrs["format_version"] == 1
    for path, values in EXPECTED["run"].items():
        np.testing.assert_array_equal(run[path].values.tolist(), values, err_msg=path)
    assert {f"{name}/{key}" for name, group in run.children.items() for key in group.variables} == set(EXPECTED["run"])


def test_a_format_1_run_can_be_reported_and_continued(tmp_path):
    path = shutil.copytree(OLD / "run.zarr", tmp_path / "run.zarr")
    model = al.load_model(OLD / "block")
    assert "Ablation" in al.reporting.report(al.open_run(path), tmp_path / "report.html").read_text(encoding="utf-8")
    with al.Recorder(model, path, every=1, probe=IDS, per_token=True, resume=True) as rec, rec.step(2):
        next_token_loss(model, IDS).backward()
    depth = al.open_run(path)["depth"].to_dataset()
    gained = ["head_grad_norm", "model_grad_norm"]
    assert_same_record(depth.sel(step=2), depth.sel(step=1), [name for name in MEASURED if name not in gained])
    assert [depth[name].notnull().values.tolist() for name in gained] == [[False, False, True]] * 2


@pytest.mark.parametrize("name", EXPECTED["losses"])
def test_format_1_checkpoints_compute_what_they_did(name):
    model = al.load_model(OLD / name.removesuffix("+queries"))
    if name.endswith("+queries"):
        al.retrofit(model, block_size=2).load(OLD / "queries.safetensors")
    assert next_token_loss(model, IDS).item() == pytest.approx(EXPECTED["losses"][name], rel=1e-5)
