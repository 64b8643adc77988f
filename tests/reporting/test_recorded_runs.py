"""From the recorder to the report, with nothing planted in between."""

import numpy as np
import pytest
import torch
from oracles import next_token_loss, ours, tokens

import attnres_lens as al

pytestmark = pytest.mark.slow


def test_a_statistic_gained_on_resuming_and_a_named_loss_reach_the_report(tmp_path):
    model, path = ours("standard"), tmp_path / "run.zarr"
    for step, statistics in enumerate([None, {"mean": lambda v: v.mean(-1)}]):
        with al.Recorder(model, path, every=1, resume=step > 0, statistics=statistics, loss_name="cost") as rec:
            model.zero_grad()
            with rec.step(step):
                next_token_loss(model, tokens()).backward()
            rec.log(step, cost=1.25, val_loss=9)
    run = al.open_run(path)
    curve = al.analysis.history(run, "output_mean", source="embed", stat="max")
    np.testing.assert_allclose(curve, [np.nan, model.embed(tokens()).mean(-1).max().item()], rtol=1e-5)
    whole = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert al.analysis.headline(al.analysis.record_at(run))["param_grad_norm"] == pytest.approx(whole.item(), rel=1e-5)
    assert not al.analysis.findings(run).sizes["finding"]
    page = al.reporting.report(run, tmp_path / "r.html").read_text("utf-8")
    assert "<h2>Statistic: mean</h2>" in page and "<td>1.2500</td>" in page


def test_layerdrop_is_no_finding_and_divergence_under_it_is_traced(tmp_path):
    from transformers import OPTConfig, OPTForCausalLM

    sizes = {"hidden_size": 32, "word_embed_proj_dim": 32, "ffn_dim": 64, "num_attention_heads": 2}
    model = OPTForCausalLM(OPTConfig(vocab_size=64, num_hidden_layers=4, layerdrop=0.4, dropout=0.0, **sizes)).train()
    ids = torch.randint(3, 64, (2, 16))
    with al.Recorder(model, tmp_path / "run.zarr", every=1) as rec:
        for step in range(8):
            model.zero_grad()
            with rec.step(step):
                model(ids, labels=ids).loss.backward()
    run = al.open_run(tmp_path / "run.zarr")
    assert run["depth"]["output_rms"].isnull().any()
    for step in range(8):
        assert al.analysis.findings(run, step)["text"].values.tolist() == []
        assert np.isfinite(al.analysis.headline(al.analysis.record_at(run, step))["max_output_rms"])
    assert "not finite" not in al.plot.mixing(run).to_json()
    assert "Non-finite values" not in al.reporting.report(run, tmp_path / "r.html").read_text("utf-8")

    with al.Recorder(model, tmp_path / "run.zarr", every=1, resume=True) as rec:
        for step in range(8, 16):
            if step == 9:
                model.model.decoder.layers[3].fc2.weight.data.fill_(np.nan)
            with rec.step(step):
                model(ids, labels=ids).loss.backward()
    found = al.analysis.findings(al.open_run(tmp_path / "run.zarr"))
    assert found["where"][found["kind"] == "non_finite"].item() == "mlp.3"
