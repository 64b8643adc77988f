"""Real models, downloaded by name."""

import json
from pathlib import Path

import numpy as np
import pytest

import attnres_lens as al
from attnres_lens.cli import main
from attnres_lens.cli.measuring import DEFAULT_TEXT

pytestmark = pytest.mark.slow

REFERENCE = json.loads((Path(__file__).parent.parent / "data" / "gpt2.json").read_text())


@pytest.fixture(scope="module")
def gpt2(pretrained, tmp_path_factory):
    pretrained(REFERENCE["model"])
    out = tmp_path_factory.mktemp("runs") / "gpt2.zarr"
    assert main(["capture", REFERENCE["model"], "--text", REFERENCE["text"], "--per-token", "--out", str(out)]) == 0
    run = al.open_run(out)
    return run["depth"].to_dataset().merge(run["tokens"].to_dataset(), compat="equals").isel(step=0).load()


@pytest.mark.parametrize(
    ("name", "rtol"), [("input_rms", 1e-5), ("output_rms", 1e-5), ("output_grad_rms", 5e-4), ("param_grad_norm", 5e-4)]
)
def test_gpt2_matches_plain_hooks_in_float64(gpt2, name, rtol):
    values = gpt2[name].sel(stat="mean") if "stat" in gpt2[name].dims else gpt2[name]
    assert values[values.dims[0]].values.tolist() == list(REFERENCE[name])
    np.testing.assert_allclose(values, list(REFERENCE[name].values()), rtol=rtol)


def test_gpt2_mixes_with_ones(gpt2):
    assert gpt2["token_id"].values.tolist() == REFERENCE["input_ids"]
    assert "".join(gpt2["token_text"].values) == REFERENCE["text"]
    assert float(gpt2["loss"]) == pytest.approx(REFERENCE["loss"], rel=1e-5)
    expected = np.where(np.tri(25), 1.0, np.nan)
    np.testing.assert_allclose(gpt2["token_mixing"], np.broadcast_to(expected, (17, 25, 25)), atol=1e-4)
    assert "alpha" not in gpt2


def test_first_and_median_tell_gpt2s_first_token_from_the_rest(gpt2):
    rms = gpt2["output_rms"].sel(source="mlp.2")
    assert float(rms.sel(stat="first")) == pytest.approx(83.7, abs=0.1)
    assert float(rms.sel(stat="median")) == pytest.approx(0.47, abs=0.05)


def test_final_is_the_input_of_the_last_norm(gpt2):
    assert float(gpt2["input_rms"].sel(reader="final", stat="mean")) == pytest.approx(17.2, abs=0.05)


@pytest.mark.parametrize(
    ("name", "dtype"), [("HuggingFaceTB/SmolLM2-135M", "bfloat16"), ("EleutherAI/pythia-70m", "float16")]
)
def test_half_precision_knows_its_own_error(pretrained, name, dtype):
    model = pretrained(name)
    wiring = al.find_wiring(model, DEFAULT_TEXT)
    for text in (REFERENCE["text"], DEFAULT_TEXT):
        record = al.capture(model, text, per_token=True, grads=False, wiring=wiring)
        assert record.attrs["model"]["dtype"] == dtype
        truth = np.where(np.tri(record.sizes["reader"]), 1.0, np.nan)
        if "pythia" in name:  # its MLP reads the same state as its attention
            truth[np.arange(1, 13, 2), np.arange(1, 13, 2)] = 0
            assert al.analysis.measure(record, "newest_contribution").min() > 0.1
        within = abs(record["token_mixing"] - truth) <= 4 * record["token_mixing_error"]
        assert within.values[:, np.isfinite(truth)].mean() >= 0.99
        # Rounding differs between CPUs, and a faint source's mean over 17 tokens has a standard error of up to 0.02.
        errors = record["token_mixing_error"].where(record["token_mixing"].notnull())
        allowed = np.fmax(0.025, 4 * (errors**2).sum("token") ** 0.5 / errors.count("token")).values
        np.testing.assert_array_equal(record["mixing"].isnull(), np.isnan(truth))
        assert not (abs(record["mixing"] - truth) > allowed).any()
        assert (allowed[np.isfinite(truth)] == 0.025).mean() > 0.9
        assert (record["mixing_std"] > 0).sum() <= 0.01 * np.isfinite(truth).sum()
        figure = al.plot.mixing(record)
        assert (figure.layout.coloraxis.cmin, figure.layout.coloraxis.cmax) == (0, 1)
        assert {trace.type for trace in figure.data} == {"heatmap"}


def test_a_transformer_lens_bridge_gives_the_record_of_its_model(gpt2):
    from transformer_lens import TransformerBridge

    bridge = TransformerBridge.boot_transformers(REFERENCE["model"], device="cpu")
    record = al.capture(bridge, REFERENCE["input_ids"])
    assert record["source"].values.tolist() == gpt2["source"].values.tolist()
    assert record.attrs["model"]["compatibility_mode"] is False
    for name in ("mixing", "input_rms", "output_rms", "output_grad_rms", "param_grad_norm"):
        np.testing.assert_allclose(record[name], gpt2[name], rtol=2e-3, atol=1e-7, err_msg=name)
