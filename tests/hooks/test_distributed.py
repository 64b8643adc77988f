"""Two real gloo processes, on loopback."""

import json
import shutil

import numpy as np
import pytest
from loops import torchrun
from oracles import MEASURED, assert_same_record, assert_same_weights
from workers.ranks import CASES, MODELS, PROBE, train

import attnres_lens as al
from attnres_lens.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun("-m", "workers.ranks", folder)
    return folder


def results(folder, rank):
    return json.loads((folder / f"rank{rank}.json").read_text())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_give_the_record_of_one_process(folder, tmp_path, name, how, case):
    train(name, None, tmp_path / "alone.zarr", probe=PROBE if case == "probe" else None)
    alone, together = al.open_run(tmp_path / "alone.zarr"), al.open_run(folder / f"{name}-{how}-{case}.zarr")
    names = [
        *MEASURED,
        "train_grad_norm",
        "train_model_grad_norm",
        "input_l1",
        "output_l1",
        "output_grad_l1",
        "tokens_seen",
        "step",
    ]
    assert_same_record(together["depth"].to_dataset(), alone["depth"].to_dataset(), names)
    assert_same_record(together["tokens"].to_dataset(), alone["tokens"].to_dataset(), ["token_id", "token_sequence"])
    assert all(results(folder, rank)[f"{name}-{how}-{variant}"] for rank in (0, 1) for variant in (case, "no-grads"))


def test_every_rank_hears_of_a_refusal(folder):
    assert results(folder, 0)["refused"] and results(folder, 1)["refused"]


def test_a_failing_writer_or_rank_stops_nobody(folder):
    assert all(results(folder, rank)[case] for rank in (0, 1) for case in ("writer fails", "rank fails"))
    assert al.open_run(folder / "writer-fails.zarr")["depth"]["step"].values.tolist() == [0]
    assert al.open_run(folder / "rank-fails.zarr").attrs["missing_steps"] == [1]
    assert any("No space left" in message for message in results(folder, 0)["warnings"])


def test_train_under_torchrun_resumes_to_the_same_weights(tmp_path):
    arguments = ["train", __file__, "--steps=6", "--every=2", "--checkpoint-every=3", "--n-layers=2", "--device=cpu"]
    torchrun("-m", "attnres_lens", *arguments, "--out", tmp_path / "two.zarr")
    unbroken = al.load_model(tmp_path / "two.checkpoints" / "checkpoint-6")
    depth = al.open_run(tmp_path / "two.zarr")["depth"].to_dataset().load()

    shutil.rmtree(tmp_path / "two.checkpoints" / "checkpoint-6")
    torchrun("-m", "attnres_lens", *arguments, "--out", tmp_path / "two.zarr", "--resume")
    assert_same_weights(al.load_model(tmp_path / "two.checkpoints" / "checkpoint-6"), unbroken)
    assert_same_record(al.open_run(tmp_path / "two.zarr")["depth"].to_dataset(), depth, rtol=0, atol=0)

    assert main([*arguments, "--out", str(tmp_path / "one.zarr")]) == 0
    losses = [al.open_run(tmp_path / run)["scalars"]["loss"] for run in ("one.zarr", "two.zarr")]
    np.testing.assert_allclose(*losses, rtol=1e-4)
