"""No rank can hang or shift another, and a layout that would give a wrong record is refused on all."""

import numpy as np
import pytest
from workers.forking import TIMEOUT, launch, outcomes

import attnres_lens as al

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return launch("failures", tmp_path_factory.mktemp("failures"))


@pytest.mark.parametrize(
    ("name", "recorded", "missing", "reason"),
    [
        ("a rank raises in the first step", [1, 2], [0], "On rank 1: The loop raised FloatingPointError"),
        ("the writer raises", [0, 2], [1], "On rank 0: The loop raised FloatingPointError"),
        ("a rank raises while others wait", [0, 2], [1], "On rank 1: The loop raised"),
        ("a far rank raises", [0, 2], [1], "On rank 3: The loop raised"),
        ("one tries again", [1, 2], [0], "On rank 1: The loop raised"),
        ("all try again", [0, 1, 2], [], None),
        ("out of memory in discovery", [1, 2], [0], "(OutOfMemoryError: planted)"),
        ("out of memory before a probe", [1, 2], [0], "goes on. On rank 1: WiringError"),
        ("one rank forces", [0, 7], [], None),
        ("one stage forces", [0, 2], [], None),
        ("a stage fails to measure", [0, 2], [1], "mask= has fewer rows"),
        ("one rank stops recording", [0], [1, 2], "Rank 1"),
        ("the group is destroyed first", [0, 1, 2], [], None),
    ],
)
def test_training_goes_on_and_the_run_lists_what_is_missing(folder, name, recorded, missing, reason):
    ranks = outcomes(folder, name)
    run = al.open_run(folder / f"{name}.zarr")
    assert run["depth"]["step"].values.tolist() == recorded
    assert (run.attrs.get("missing_steps", []), run.attrs["state"]) == (missing, "finished")
    assert reason in ranks[0]["warnings"][0] if reason else not ranks[0]["warnings"]
    assert max(rank["seconds"] for rank in ranks) < TIMEOUT.total_seconds(), "a rank waited until its patience ended"
    if "stage" not in name and "probe" not in name:  # each step has a size of its own
        assert run["depth"]["n_tokens"].values.tolist() == [8 * (step + 1) * len(ranks) for step in recorded]


def test_a_fault_of_the_set_up_on_one_rank_is_raised_on_all(folder):
    first, second = (outcome["result"] for outcome in outcomes(folder, "a lasting fault in discovery"))
    assert first == f"On rank 1: {second}" and "planted" in second


def test_gradients_that_differ_between_ranks_have_no_norm(folder):
    depth = al.open_run(folder / "gradients are not averaged.zarr")["depth"]
    assert depth["param_grad_norm"].isnull().all() and np.isfinite(depth["output_grad_rms"]).all()
    assert "gradients differ" in outcomes(folder, "gradients are not averaged")[0]["warnings"][0]


def test_shards_made_by_hand_are_not_taken_for_data_parallelism(folder):
    assert al.open_run(folder / "shards made by hand.zarr").attrs["missing_steps"] == [0]
    assert "Pass mesh=" in outcomes(folder, "shards made by hand")[0]["warnings"][0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tensor without mesh", "Pass mesh="),
        ("tensor on a mesh that says otherwise", "Pass mesh="),
        ("stage without mesh", "as in a pipeline"),
        ("stages without mesh", 'named "pp"'),
        ("stage without wiring", "Give the wiring="),
        ("whole model as a stage", "which 2 stages"),
        ("probe under tensor", "probe= cannot be used under tensor parallelism"),
        ("replay under tensor", "Pass replay=False"),
        ("probe under fsdp1", "probe= cannot be used under FSDP1"),
        ("other steps", "must record alike"),
    ],
)
def test_what_cannot_be_right_is_refused_on_every_rank(folder, name, message):
    assert all(message in outcome["result"][name] for outcome in outcomes(folder, "refusals"))
    assert not (folder / "refusals.zarr").exists()
