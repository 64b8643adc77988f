"""Scores are stored with the weights that earned them, and are compared only where that is fair."""

import math
import re

import numpy as np
import pytest
import xarray as xr
from oracles import next_token_loss, ours, tokens
from scipy.stats import sem
from store.planted import MODEL, files_in, record

import attnres_lens as al
from attnres_lens.reporting.scores import score_rows
from attnres_lens.store import RunWriter, verify_run

pytestmark = pytest.mark.slow

FEW = [1, 0, 0, 0, 1, 0, 0, 1, 0, 0, 0, 0]
MANY = [1, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 0]


def planted(right, weights="end", task="quiz", **changes):
    """The scores of a model that got these documents right."""
    right = np.array(right, float)
    deviation = (right - right.mean()) / math.sqrt(len(right) * (len(right) - 1))
    of_metric = {"value": right.mean(), "stderr": sem(right), "direction": 1.0}
    of_task = {"shots": 0, "n_documents": len(right), "n_cut": 0, "max_length": 64, "digest": "same"}
    of_task |= {"precision": "float32", "harness": "0.4"} | changes
    variables = {name: (("task", "metric"), [[value]]) for name, value in of_metric.items()}
    variables |= {name: ("task", [value]) for name, value in of_task.items()}
    variables["deviation"] = (("task", "metric", "document"), [[deviation]])
    return xr.Dataset(variables, {"task": [task], "metric": ["acc"]}, {"model": MODEL, "sample_fingerprint": weights})


def new_run(path):
    with RunWriter(path) as writer:
        for step, weights in {0: "start", 10: "middle"}.items():
            writer.append(step, record(step, sample_fingerprint=weights))
        writer.attrs["final_weights"] = {"step": 15, "sample_fingerprint": "end"}
    return writer.path


@pytest.fixture
def path(tmp_path):
    return new_run(tmp_path / "run.zarr")


def stored(path):
    return xr.open_datatree(path)["scores-quiz-same"]["value"].sel(metric="acc").to_series().to_dict()


def test_scores_go_to_the_step_of_their_weights_in_any_order(path):
    for right, weights in [(MANY, "end"), ([0] * 12, "start"), (FEW, "middle")]:
        al.save_scores(planted(right, weights), path)
    assert stored(path) == {0: 0, 10: 0.25, 15: 0.75}
    verify_run(path)
    run = al.open_run(path)
    assert (run.attrs["format_version"], run.attrs["state"], run.attrs["final_weights"]["step"]) == (1, "finished", 15)
    assert al.analysis.score_table(run, 12)["run"].iloc[0].tolist() == pytest.approx([0.25, sem(FEW), 10])


def test_scores_of_the_final_weights_outlive_a_training_that_goes_on_from_them(path):
    al.save_scores(planted(MANY, "end"), path)
    with RunWriter(path, resume=True) as writer:
        assert writer.holds_from(14) and not writer.holds_from(15)


def test_replaced_scores_are_set_aside(path):
    al.save_scores(planted(FEW), path)
    with pytest.raises(al.OccupiedError, match="quiz at step 15 already"):
        al.save_scores(planted(MANY), path)
    al.save_scores(planted(MANY), path, replace=True)
    assert stored(path) == {15: 0.75}
    assert stored(path.parent / al.open_run(path).attrs["set_aside"][0]) == {15: 0.25}


def test_a_rewound_training_loses_the_scores_of_its_old_weights(path):
    al.save_scores(planted(FEW), path)
    with RunWriter(path, resume=True) as writer:
        writer.rewind(10)
        writer.append(10, record(10, sample_fingerprint="again"))
    with pytest.raises(al.InputError, match="no scores here"):
        al.analysis.score_table(al.open_run(path))
    al.save_scores(planted(MANY, "again"), path)
    assert stored(path) == {10: 0.75}


@pytest.mark.parametrize(
    ("scores", "step", "message"),
    [
        (planted(FEW, "other"), None, "at any step"),
        (planted(FEW, "middle"), 15, "but of step 10"),
        (planted(FEW, "middle"), 11, "but of step 10"),
        (planted(FEW).assign_attrs(model=MODEL | {"architecture": "wider"}), None, "another than"),
        (record(0), None, "what evaluate returns"),
    ],
)
def test_scores_of_another_model_are_refused(path, scores, step, message):
    before = files_in(path)
    with pytest.raises(al.InputError, match=message):
        al.save_scores(scores, path, step)
    assert files_in(path) == before


def test_a_run_without_fingerprints_needs_the_step():
    path = al.save_run({0: record(0), 3: record(3)}, "memory://scores/run.zarr")
    with pytest.raises(al.InputError, match="one of 0, 3"):
        al.save_scores(planted(FEW), path)
    al.save_scores(planted(FEW), path, 3)
    assert al.analysis.score_table(al.open_run(path))["run", "step"].tolist() == [3]


def test_two_runs_give_the_difference_with_its_paired_error(tmp_path):
    for name, right in {"before": FEW, "after": MANY}.items():
        al.save_scores(planted(right), new_run(tmp_path / f"{name}.zarr"))
    new_run(tmp_path / "unscored.zarr")
    table = al.analysis.score_table(al.open_runs(tmp_path), baseline="before")
    assert table.index.tolist() == [("quiz", "acc", "0-shot, 12 documents")]
    paired = sem(np.subtract(MANY, FEW))
    assert table.iloc[0].tolist() == pytest.approx([0.25, sem(FEW), 15, 0.75, sem(MANY), 0.5, paired, 15])
    with pytest.raises(al.InputError, match="no scores here up to step 3"):
        al.analysis.score_table(al.open_runs(tmp_path), 3)
    with pytest.raises(al.InputError, match="got 'unscored'"):
        al.analysis.score_table(al.open_runs(tmp_path), baseline="unscored")


def test_a_metric_that_cannot_be_paired_has_independent_errors():
    scores = {"a": planted(FEW), "b": planted(MANY)}
    scores["b"]["deviation"][:] = np.nan
    assert al.analysis.score_table(scores)["b", "difference_stderr"].item() == math.hypot(sem(FEW), sem(MANY))


@pytest.mark.parametrize(
    ("other", "settings"),
    [
        (planted(MANY, shots=5, digest="shots"), "5-shot, 12 documents"),
        (planted(MANY[:4], digest="limit"), "0-shot, 4 documents"),
        (planted(MANY, digest="wording"), "0-shot, 12 documents, questions wordin"),
    ],
)
def test_scores_of_other_questions_are_never_compared(other, settings):
    with pytest.warns(al.LensWarning, match=rf"not compared.*b \({settings}\)"):
        table = al.analysis.score_table({"a": planted(FEW), "b": other})
    assert len(table) == 2 and table["b", "difference"].isna().all()


def test_a_run_keeps_a_trial_beside_the_whole_task(tmp_path):
    first, second = (new_run(tmp_path / f"{name}.zarr") for name in "ab")
    for scores, path in [(planted(FEW[:4], digest="trial"), first), (planted(FEW), first), (planted(MANY), second)]:
        al.save_scores(scores, path)
    differences = al.analysis.score_table(al.open_runs(tmp_path))["b", "difference"].droplevel(["task", "metric"])
    assert differences.fillna(-1).to_dict() == {"0-shot, 12 documents": 0.5, "0-shot, 4 documents": -1}


@pytest.mark.parametrize(
    ("weights", "changes", "message"),
    [
        ("middle", {}, r"at different steps: a \(15\) against b \(10\)"),
        ("end", {"precision": "bfloat16"}, "in different dtypes"),
        ("end", {"max_length": 16, "n_cut": 2}, r"different contexts.*a \(64\) against b \(16\)"),
    ],
)
def test_answers_that_were_not_got_alike_are_compared_with_a_warning(tmp_path, weights, changes, message):
    al.save_scores(planted(FEW), new_run(tmp_path / "a.zarr"))
    al.save_scores(planted(MANY, weights, **changes), new_run(tmp_path / "b.zarr"))
    with pytest.warns(al.LensWarning, match=message):
        assert al.analysis.score_table(al.open_runs(tmp_path))["b", "difference"].item() == 0.5


def words_of_scores(runs, folder):
    page = al.reporting.report(runs, folder / "report.html").read_text("utf-8")
    section = re.search(r'<section id="scores">.*?</section>', page, re.DOTALL)[0]
    return " ".join(re.sub("<.*?>", " ", section).split())


def test_the_report_sets_scores_against_the_standard_run(tmp_path):
    for residual, right, shots in [("block", MANY, 0), ("standard", FEW, 5)]:
        model, path = ours(residual, n_layers=1), tmp_path / f"{residual}.zarr"
        with al.Recorder(model, path) as recorder, recorder.step(0):
            next_token_loss(model, tokens()).backward()
        about = {"model": al.open_run(path).attrs["model"], **al.open_run(path).attrs["final_weights"]}
        al.save_scores(planted(right, task="<b>quiz/1").assign_attrs(about), path)
        al.save_scores(planted(right, task="exam", shots=shots, digest=str(shots)).assign_attrs(about), path)
    words = words_of_scores(al.open_runs(tmp_path), tmp_path)
    assert "standard block difference from standard" in words
    assert "&lt;b&gt;quiz/1 0-shot, 12 documents acc higher is better" in words
    assert "0.25 ± 0.13 step 0 0.75 ± 0.13 step 0 +0.50 ± 0.15 better" in words
    assert words.count("+0.50") == 1 and "Scores of exam on different questions are not compared" in words


@pytest.fixture(scope="module")
def two_widths(tmp_path_factory):
    """Runs named WIDTH-RESIDUAL-SEED, each with so many of twelve answers right. One has no scores."""
    folder = tmp_path_factory.mktemp("two_widths")
    n_right = {"16-standard-0": 1, "16-standard-1": 2, "16-block-0": 4, "16-block-1": 8, "16-full-2": 5}
    n_right |= {"32-standard-0": 11, "32-block-0": 10, "48-standard-0": None, "48-block-0": 7}
    for name, count in n_right.items():
        width, residual, seed = name.split("-")
        model, path = ours(residual, int(seed), n_layers=1, d_model=int(width)), folder / f"{name}.zarr"
        with al.Recorder(model, path, config={"seed": int(seed)}) as recorder, recorder.step(0):
            next_token_loss(model, tokens()).backward()
        if count is not None:
            about = {"model": al.open_run(path).attrs["model"], **al.open_run(path).attrs["final_weights"]}
            al.save_scores(planted(np.arange(12) < count).assign_attrs(about), path)
    return al.open_runs(folder)


def test_the_report_sets_each_run_against_the_scorecards_baseline_and_its_own_seed(two_widths, tmp_path):
    card = al.analysis.scorecard(two_widths)
    assert card["baseline"].values.tolist() == ["16-standard", "16-standard", "32-standard-0", "48-standard-0"]
    words = words_of_scores(two_widths, tmp_path)
    assert re.findall(r"(\S+) difference from (\S+)", words) == [
        ("16-block-0", "16-standard-0"),
        ("16-full-2", "16-standard-0"),
        ("16-block-1", "16-standard-1"),
        ("32-block-0", "32-standard-0"),
    ]
    differences = [float(number) for number in re.findall(r" ([+-]\d\.\d+) ±", words)]
    assert differences == pytest.approx(np.array([4 - 1, 5 - 1, 8 - 2, 10 - 11]) / 12, abs=0.005)
    assert "48-block-0 has no differences, since its standard model (48-standard-0) has no scores." in words
    assert "also differ" not in words


@pytest.mark.parametrize(
    ("names", "notes"),
    [
        (["16-standard-0", "32-block-0"], ["32-block-0 and its baseline 16-standard-0 also differ in d_model."]),
        (["16-standard-0", "32-standard-0"], []),
        (["16-block-0", "16-full-2"], []),
    ],
)
def test_runs_without_a_matching_standard_one_are_still_compared(two_widths, names, notes):
    table = score_rows({name: two_widths[name] for name in names}, None)
    assert (table["baselines"], table["notes"]) == ({names[1]: names[0]}, notes)


def test_a_baseline_that_is_one_of_several_standard_models_is_pointed_out():
    scores = {}
    for name in ("small-standard", "large-standard", "large-block"):
        scores[name] = planted(FEW).assign_attrs(model=MODEL | {"config": {"residual": name.partition("-")[2]}})
    with pytest.warns(al.LensWarning, match=r"is from small-standard.*\(large-standard\)"):
        al.analysis.score_table(scores)
    assert al.analysis.score_table(scores, baseline="large-standard").columns[0][0] == "large-standard"
