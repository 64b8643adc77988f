"""A study's table and figure, from runs with planted losses."""

import csv
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import attnres_lens as al
from attnres_lens import studies


def planted(losses, against="arm", paper=None, points=None, folder="s"):
    """`losses[arm]` is by point and seed; None is a run that has not finished."""
    points, runs = points or {"": {}}, {}
    design = {
        "arms": list(losses),
        "points": list(points),
        "seeds": [0, 1, 2],
        "against": against,
        "paper": paper or {},
    }
    for arm, rows in losses.items():
        for (point, own), row in zip(points.items(), rows, strict=True):
            for seed, loss in enumerate(row):
                config = {"study": "s", "arm": arm, "point": point, "seed": seed, "design": design, "steps": 9}
                config |= {"text": "t", "text_digest": "0", "d_model": 8, "n_layers": 2}
                config |= {"parameters": 1, "tokens": 1, "compute": 6.0} | own
                scalars = xr.Dataset(
                    {"held_out_loss": ("step", [5.5, 0.1 if loss is None else loss])}, {"step": [0, 9]}
                )
                about = {"config": config, "created": "", "state": "running" if loss is None else "finished"}
                tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs=about), "scalars": scalars})
                runs[f"{folder}/{arm}-{point}-{seed}"] = tree
    return runs


def ends(data, name):
    return [data[name + end].item() for end in ("", "_low", "_high")]


def test_intervals_are_students_and_changes_are_paired_by_seed():
    base, other = [2.0, 2.5, 3.1], [1.9, 2.41, 2.98]
    table = studies.table(planted({"z": [base], "a": [other]}, paper={"loss": {"z": 1.766, "a": 1.737}}))
    arm = table.sel(arm="a")
    assert table["arm"].values.tolist() == ["z", "a"]
    assert ends(arm, "loss") == pytest.approx([np.mean(other), *stats.ttest_1samp(other, 0).confidence_interval()])
    low, high = stats.ttest_rel(other, base).confidence_interval()
    assert ends(arm, "change") == pytest.approx([-0.31 / 3, low, high])
    assert arm["paper_change"].item() == pytest.approx(-0.029)
    assert f"-0.103 [{low:+.3f}, {high:+.3f}]" in studies.summary(table)
    drawn = studies.figure(table).data[1]
    assert [drawn.x[1], drawn.error_x.array[1]] == pytest.approx([-0.31 / 3, (high - low) / 2])


def test_unfinished_runs_are_left_out_and_diverged_ones_are_not():
    losses = {
        "base": [[2.0, 3.0, 4.0]],
        "late": [[None, None, 3.5]],
        "wild": [[1.0, np.inf, 1.0]],
        "none": [[None] * 3],
    }
    table = studies.table(planted(losses)).squeeze("point")
    assert table["n_seeds"].values.tolist() == [3, 1, 3, 0]
    np.testing.assert_array_equal(table["loss"], [3, 3.5, np.nan, np.nan])
    np.testing.assert_array_equal(table["change"], [np.nan, -0.5, np.nan, np.nan])
    assert table["loss_low"][1:].isnull().all()
    assert table.attrs["caveats"] == [
        "Only 7 of 12 runs are finished.",
        "1 of the runs diverged, so their arms have no mean.",
    ]


def test_a_planted_power_law_and_multiplier_come_back():
    compute = np.array([1e9, 1e10, 1e11, 1e12])
    losses = {
        arm: np.outer(9 * (gain * compute) ** -0.06, [0.99, 1, 1.01]) for arm, gain in {"a": 1, "b": 1.25}.items()
    }
    table = studies.table(planted(losses, "compute", points={str(amount): {"compute": amount} for amount in compute}))
    np.testing.assert_allclose(table["exponent"], -0.06)
    np.testing.assert_allclose(table["multiplier"], [np.nan, 1.25])
    assert any("-0.06" in trace.name for trace in studies.figure(table).data)


def test_the_best_shape_spans_those_that_cannot_be_told_from_it():
    points = {str(width): {"d_model": width, "compute": float(width)} for width in (8, 16, 32, 64)}
    losses = {"a": [[2.5, 3.5, 4.51], [2.1, 2.95, 4.0], [2.0, 3.0, 4.0], [2.2, 3.21, 4.2]]}
    table = studies.table(planted(losses, "aspect", {"best_aspect": {"a": 60}}, points))
    assert ends(table, "best_aspect") == [16, 8, 16]
    assert "Compute is not fixed" in studies.summary(table)
    assert studies.figure(table).layout.shapes[0].x0 == 60


@pytest.mark.parametrize("against", ["arm", "compute", "aspect"])
def test_a_study_that_has_only_begun_shows_no_number(against):
    table = studies.table(planted({"a": [[None], []], "b": [[], []]}, against, points={"p": {}, "q": {}}))
    assert studies.frames(table)[0]["loss"].tolist() == ["–"] * 4
    assert np.isnan(studies.figure(table).data[0]["y" if against == "aspect" else "x"]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"text_digest": "1"}, "different data"), ({"steps": 3}, "in steps"), ({"seed": 0}, "same seed")],
)
def test_runs_that_do_not_compare_are_refused(change, message):
    runs = planted({"a": [[1.0, 2.0]]})
    runs["s/a--1"].attrs["config"] |= change
    with pytest.raises(al.InputError, match=message):
        studies.table(runs)


def test_studies_are_told_apart_by_folder():
    runs = planted({"a": [[1.0]]}) | planted({"a": [[2.0]]}, folder="again") | {"plain": xr.DataTree()}
    found = studies.find(runs)
    assert {name: studies.table(study)["loss"].item() for name, study in found.items()} == {"s": 1.0, "again (s)": 2.0}
    with pytest.raises(al.InputError, match="several studies"):
        studies.table(runs)


def test_names_stay_text(tmp_path):
    table = studies.table(planted({"<b>%{y}": [[1.0]], "=1+1": [[2.0]]}))
    with studies.save(table, tmp_path)[0].open(encoding="utf-8") as file:
        assert [(row["arm"], row["loss"]) for row in csv.DictReader(file)] == [("<b>%{y}", "1.0"), ("'=1+1", "2.0")]
    assert studies.figure(table).layout.yaxis.ticktext[0] == "&lt;b&gt;&#37;{y}"


@pytest.mark.slow
def test_results_need_no_torch():
    code = "import sys, attnres_lens.studies, attnres_lens.training.study; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
