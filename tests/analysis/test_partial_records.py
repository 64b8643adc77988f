"""Whole-model gradients, and NaN that is no divergence: in older rows, and where a sublayer was skipped."""

import numpy as np
import pytest
import xarray as xr
from oracles import ours, tokens
from planted import run_of, with_skipped

import attnres_lens as al
from attnres_lens.analysis import findings, headline


@pytest.fixture(scope="module")
def block():
    return al.capture(ours(), tokens())


@pytest.fixture(scope="module")
def standard():
    return al.capture(ours("standard"), tokens())


def with_norms(record, whole, head, each=0.1):
    norms = xr.full_like(record["param_grad_norm"], each)
    return record.assign(param_grad_norm=norms, model_grad_norm=whole, head_grad_norm=head)


def test_the_gradients_norm_is_the_whole_models(standard):
    record = with_norms(standard, 0.86, 0.8)
    assert headline(record)["param_grad_norm"] == headline(record)["model_grad_norm"] == 0.86
    (bars,) = al.plot.gradients(record).select_traces({"type": "bar"})
    assert list(bars.y) == [0.86, 0.8]
    older = record.drop_vars(["model_grad_norm", "head_grad_norm"])
    assert headline(older)["param_grad_norm"] == pytest.approx(0.1 * 7**0.5) and "model_grad_norm" not in headline(
        older
    )
    assert [list(bar.y) for bar in al.plot.gradients({"a": older, "b": record}).select_traces({"type": "bar"})] == [
        [0.86, 0.8]
    ]


def test_trouble_in_the_heads_gradient_is_found(standard):
    calm = dict.fromkeys(range(6), with_norms(standard, 1.0, 0.5))
    spike = findings(run_of(calm | {6: with_norms(standard, 90.0, 89.0)})).isel(finding=0)
    assert (spike["where"], spike["value"]) == ("head", 90) and "The gradient's norm spiked to 90" in spike[
        "text"
    ].item()
    infinite = findings(run_of(calm | {6: with_norms(standard, np.inf, np.inf)}))
    assert infinite["kind"].item() == "non_finite" and infinite["where"].item() == "head"


def test_rows_from_before_the_whole_norm_was_stored_are_judged_apart(standard):
    older = dict.fromkeys(range(6), with_norms(standard, np.nan, np.nan, each=0.001))
    assert not findings(run_of(older | {6: with_norms(standard, 1.0, 0.9, each=0.001)})).sizes["finding"]
    spiked = findings(run_of(older | {6: with_norms(standard, np.nan, np.nan, each=1)}))
    assert "without an untied head" in spiked["text"].item()


def test_a_skipped_sublayer_is_neither_diverged_nor_unread(standard):
    skipped = with_skipped(standard, "attn.1", "attn.1")
    assert not findings(run_of({0: standard, 1: skipped, 2: standard, 3: skipped})).sizes["finding"]
    assert headline(skipped)["max_output_rms"] == skipped["output_rms"].sel(stat="median").max()
    diverged = skipped.copy(deep=True)
    diverged["output_rms"].loc[{"source": "mlp.2"}] = np.nan
    found = findings(run_of({1: skipped, 2: diverged}))
    assert (found["step"].item(), found["where"].item()) == (2, "mlp.2")
    assert np.isnan(headline(diverged)["max_output_rms"])
    huge = skipped.copy(deep=True)
    huge["output_rms"].loc[{"source": "mlp.2"}] = 1e5
    assert findings(run_of({1: skipped, 2: huge}))["kind"].item() == "runaway_magnitude"


def test_a_replayed_run_has_a_caveat_and_no_warning(block):
    run = run_of({0: block}, replayed="the model uses FlexAttention")
    (caveat,) = al.analysis.caveats({"flex": run, "plain": block})
    assert "of flex were" in caveat and "eval mode" in caveat and "FlexAttention" in caveat
    assert al.analysis.measure(run, "loss") == block["loss"]
