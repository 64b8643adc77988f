"""A statistic of the user's, which only some runs have, and one of them only from step 5 on."""

import numpy as np
import pandas as pd
import pytest
from oracles import ours, tokens
from planted import run_of, with_statistic

import attnres_lens as al
from attnres_lens.analysis import findings
from attnres_lens.reporting import export, report


@pytest.fixture(scope="module")
def block():
    return al.capture(ours(), tokens())


@pytest.fixture(scope="module")
def runs(block):
    return {
        "early": run_of({0: with_statistic(block, "skew", -1), 5: with_statistic(block, "skew", -2)}),
        "late": run_of({0: with_statistic(block, "skew", np.nan), 5: with_statistic(block, "skew", -3)}),
        "never": run_of({0: block, 5: block}),
    }


def test_it_is_analysed_like_rms(runs, block):
    rms = block["output_rms"].values
    np.testing.assert_array_equal(al.analysis.measure(runs, "output_skew"), [rms - 2, rms - 3, rms * np.nan])
    assert al.analysis.align(runs)["output_skew"].sel(run="never").isnull().all()
    curve = al.analysis.history(runs["late"], "output_skew", source="embed", stat="mean")
    np.testing.assert_array_equal(curve, [np.nan, rms[0, 0] - 3])
    gap = al.analysis.difference({name: runs[name] for name in ("early", "late")}, "input_skew")
    np.testing.assert_allclose(gap, 1, rtol=1e-5)
    assert findings(runs["late"])["text"].values.tolist() == findings(runs["never"])["text"].values.tolist()
    with pytest.raises(al.InputError, match="Closest: output_skew"):
        al.analysis.measure(runs, "output_skwe")


def test_values_at_or_below_zero_are_not_lost_to_a_log_scale(runs, block):
    median = block["output_rms"].sel(stat="median")
    figure = al.plot.profile(runs, ["output_skew", "output_rms"], log=True)
    np.testing.assert_array_equal(figure.data[0].y, median - 2)
    assert (figure.layout.yaxis.type, figure.layout.yaxis2.type) == (None, "log")
    assert al.plot.history(runs, "output_skew", log=True).layout.yaxis.type is None
    np.testing.assert_array_equal(al.plot.depth_by_step(runs, "output_skew", log=True).data[0].z[:, 0], median - 1)
    touching_zero = with_statistic(block, "gap", -float(median.min()))
    assert al.plot.profile(touching_zero, "output_gap", log=True).layout.yaxis.type is None


@pytest.mark.slow
def test_it_is_exported_and_reported(runs, block, tmp_path):
    table = pd.read_csv(export(runs, "output_grad_skew", tmp_path / "t.csv", step=5))
    assert table["run"].unique().tolist() == ["early", "late"]
    np.testing.assert_allclose(table["output_grad_skew"][:28], block["output_grad_rms"].values.ravel() - 2, rtol=1e-6)
    page = report(runs, tmp_path / "r.html").read_text("utf-8")
    assert "<h2>Statistic: skew</h2>" in page and "output_grad_skew (median)" in page
