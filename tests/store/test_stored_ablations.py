"""An ablation is stored at a step that had its weights, and can be replaced without loss."""

import pytest
from store.planted import ablation, files_in, record

import attnres_lens as al
from attnres_lens.store import RunWriter

GROUP = "ablation-source-zero"
ENDING = {"step": 15, "sample_fingerprint": "end"}


@pytest.fixture
def path(tmp_path):
    with RunWriter(tmp_path / "run.zarr") as writer:
        for step, weights in {0: "start", 5: "start", 10: "middle"}.items():
            writer.append(step, record(step, sample_fingerprint=weights))
        writer.attrs["final_weights"] = ENDING
    return writer.path


def stored(path):
    return al.open_run(path)[GROUP]["loss_change"].isel(source=0).to_series().to_dict()


def test_an_ablation_goes_to_the_latest_step_with_its_weights(path):
    for value, weights in enumerate(["start", "middle", "end"]):
        al.save_ablation(ablation(value, sample_fingerprint=weights), path)
    assert stored(path) == {5: 0, 10: 1, 15: 2}
    assert al.open_run(path).attrs["final_weights"] == ENDING


def test_an_ending_without_an_update_leaves_the_ablation_at_the_last_record(path):
    with RunWriter(path, resume=True) as writer:
        writer.append(20, record(20, sample_fingerprint="last"))
        writer.attrs["final_weights"] = {"step": 21, "sample_fingerprint": "last"}
    al.save_ablation(ablation(1.0, sample_fingerprint="last"), path)
    assert stored(path) == {20: 1}


@pytest.mark.parametrize(("weights", "step", "cause"), [("other", None, "any step"), ("start", 10, "of step 5")])
def test_weights_that_the_run_did_not_have_are_refused(path, weights, step, cause):
    before = files_in(path)
    with pytest.raises(al.InputError, match=f"other weights.*{cause}"):
        al.save_ablation(ablation(1.0, sample_fingerprint=weights), path, step)
    assert files_in(path) == before


def test_a_run_without_fingerprints_takes_an_ablation_at_its_last_step(tmp_path):
    path = al.save_run({0: record(0), 3: record(3)}, tmp_path / "run.zarr")
    al.save_ablation(ablation(1.0, sample_fingerprint="any", fingerprint="any"), path)
    assert stored(path) == {3: 1}


def test_a_short_fingerprint_matches_a_longer_one_that_it_begins(tmp_path):
    fingerprints = {0: "aa", 1: "aa11", 2: "bb11", 3: "bb22"}
    with pytest.warns(al.LensWarning, match=r"identical weights: 0, 1\.$"):
        records = {step: record(step, fingerprint=digest) for step, digest in fingerprints.items()}
        path = al.save_run(records, tmp_path / "run.zarr")
    al.save_ablation(ablation(1.0, fingerprint="aa11"), path, step=0)
    al.save_ablation(ablation(2.0, fingerprint="bb11"), path)
    assert stored(path) == {0: 1, 2: 2}


def test_a_replaced_ablation_is_set_aside_and_later_ones_stay(path):
    al.save_ablation(ablation(1.0, sample_fingerprint="middle"), path)
    al.save_ablation(ablation(2.0, sample_fingerprint="end"), path)
    with pytest.raises(al.OccupiedError, match="replace=True"):
        al.save_ablation(ablation(3.0, sample_fingerprint="middle"), path)
    al.save_ablation(ablation(3.0, sample_fingerprint="middle"), path, replace=True)
    run = al.open_run(path)
    assert stored(path) == {10: 3, 15: 2}
    assert stored(path.parent / run.attrs["set_aside"][0]) == {10: 1, 15: 2}
    assert run["depth"].sizes["step"] == 3
    assert (run.attrs["state"], run.attrs["final_weights"]) == ("finished", ENDING)


@pytest.mark.parametrize(
    "go_on",
    [lambda run: run.rewind(10), lambda run: run.append(15, record(1)), lambda run: run.log({15: {"loss": 1.0}})],
)
@pytest.mark.parametrize("ending", [None, {"step": 16, "sample_fingerprint": "later"}])
def test_a_training_that_goes_on_drops_the_earlier_final_weights(path, go_on, ending):
    with RunWriter(path, resume=True) as writer:
        if ending:
            writer.attrs["final_weights"] = ending
        go_on(writer)
    assert al.open_run(path).attrs.get("final_weights") == ending


def test_an_ablation_of_the_final_weights_is_replaced_only_by_a_training_from_before_them(path):
    al.save_ablation(ablation(1.0, sample_fingerprint="end"), path)
    with RunWriter(path, resume=True) as writer:
        assert writer.holds_from(14) and not writer.holds_from(15)
        writer.rewind(14)
    assert GROUP not in al.open_run(path).children
