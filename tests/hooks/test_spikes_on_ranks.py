"""On several ranks, `spikes=True` stores what one process would, or NaN with a warning."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from conftest import unavailable
from workers.forking import launch, outcomes
from workers.spikes import FAULT, LAYOUTS
from workers.splittable import N_STEPS, Splittable, batch_of, loss_of

import attnres_lens as al

pytestmark = pytest.mark.slow

#: The parts whose gradient no rank has added up, or that were split by hand.
UNKNOWN = {"sequence": "other", "experts with the same tokens": "mlp"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return launch("spikes", tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    model, path = Splittable(), tmp_path_factory.mktemp("alone") / "run.zarr"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with al.Recorder(model, path, spikes=True) as rec:
        for step in range(N_STEPS):
            ids, targets, others = batch_of(step)
            with rec.step(step):
                loss_of(model(ids, **others), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
    return al.open_run(path)["steps"].to_dataset().load()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_numbers_of_one_process(folder, alone, layout):
    ranks = outcomes(folder, layout)
    assert all(rank["result"] for rank in ranks)
    rows = al.open_run(folder / f"{layout}.zarr")["steps"].to_dataset().load()
    unknown = rows["part"].values[rows["grad_norm"].isnull().any("step")].tolist()
    assert {part.split(".")[0] for part in unknown} == ({UNKNOWN[layout]} if layout in UNKNOWN else set())
    warnings = [warning for warning in ranks[0]["warnings"] if "spikes=True" in warning]
    assert len(warnings) == bool(unknown) and all(part in warnings[0] for part in unknown)
    expected = alone.where(~alone["part"].isin(unknown))
    np.testing.assert_allclose(rows["grad_norm"], expected["grad_norm"], rtol=2e-4)
    np.testing.assert_allclose(rows["model_grad_norm"], np.nan if unknown else alone["model_grad_norm"], rtol=2e-4)
    np.testing.assert_allclose(rows["update_ratio"], alone["update_ratio"], rtol=0.3)  # the samples differ


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_a_bad_row_on_one_rank_is_replayed_by_all(folder, how):
    ranks = outcomes(folder, f"bad batch under {how}")
    assert all(rank["result"] for rank in ranks)
    run = al.open_run(folder / f"bad batch under {how}.zarr")
    spike = al.analysis.findings(run).isel(finding=0)
    assert (spike["kind"], spike["step"], spike["where"]) == ("loss_spike", FAULT, "batch")
    record, row = al.analysis.spike_records(run).sel(step=FAULT), run["steps"].sel(step=FAULT)
    assert record["worst_sequence"][0] == 3 and record["worst_sequence_text"].values[0] == "#not a text!"
    assert record["n_tokens"] == 48 and float(record["loss"]) == pytest.approx(float(row["loss"]), rel=1e-5)
    np.testing.assert_allclose(
        record["model_grad_norm"], row["model_grad_norm"] if how == "fsdp" else np.nan, rtol=1e-4
    )
    assert (5 in run["steps"]["step"]) == (how == "fsdp")  # under DDP, rank 1 raised in that step
    assert any("rank 1: The loop raised KeyError" in text for text in ranks[0]["warnings"]) == (how == "ddp")


def test_deepspeed_gives_the_numbers_of_one_process(tmp_path, alone):
    if find_spec("deepspeed") is None:
        unavailable("needs deepspeed")
    launch("spikes_zero", tmp_path, DS_ACCELERATOR="cpu")
    for name, tolerance in {"zero 2": 2e-4, "zero 3": 2e-4, "zero 2 in float16": 0.03}.items():
        assert all(rank["result"] and not rank["warnings"] for rank in outcomes(tmp_path, name))
        rows = al.open_run(tmp_path / f"{name}.zarr")["steps"]
        np.testing.assert_allclose(rows["grad_norm"], alone["grad_norm"], rtol=tolerance)
        if "float16" not in name:  # there, rounding is a part of each update
            np.testing.assert_allclose(rows["update_ratio"], alone["update_ratio"], rtol=0.3)
