"""Figures of ablations and of single tokens."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import next_token_loss, ours, paper_formula, tokens
from scipy.stats import entropy

import attnres_lens as al
from attnres_lens.analysis.claims import PAPER
from attnres_lens.models.config import ABLATIONS, ModelConfig
from attnres_lens.reporting import export, report, to_csv

IDS = torch.tensor([list(b"<b>\n%"), list(b"$x$ =")])


@pytest.fixture(scope="module")
def results():
    return {by: al.ablate(ours(), IDS, by, exact=3) for by in ("source", "edge", "alpha")}


@pytest.fixture(scope="module")
def run(tmp_path_factory, results):
    path = tmp_path_factory.mktemp("runs") / "=run.zarr"
    models = {0: ours(seed=1), 10: ours()}
    al.save_run({step: al.capture(model, IDS, per_token=True) for step, model in models.items()}, path)
    al.save_ablation(al.ablate(models[0], IDS), path, step=0)
    for result in results.values():
        al.save_ablation(result, path)
    return al.open_run(path)


def words(figure):
    return " ".join([*(note.text for note in figure.layout.annotations), *(trace.name or "" for trace in figure.data)])


@torch.no_grad()
def test_a_stored_ablation_is_drawn_with_its_interval_and_its_floor(run, results):
    for step, seed in ((5, 1), (None, 0)):
        model = ours(seed=seed)
        before = next_token_loss(model, IDS)
        model.layers[1].mlp.fn.register_forward_hook(lambda _m, _a, output: 0 * output)
        figure = al.plot.ablation(run, "source-zero", step)
        dots = figure.data[0]
        assert dots.y[dots.x.index("mlp.1")] == pytest.approx(float(next_token_loss(model, IDS) - before), abs=1e-5)
        assert f"step {0 if step else 10}" in words(figure)
    np.testing.assert_allclose(dots.y + dots.error_y.array, results["source"]["loss_change_high"])
    np.testing.assert_allclose(dots.y - dots.error_y.arrayminus, results["source"]["loss_change_low"])
    noisy = al.plot.ablation(results["source"].assign(rounding=-0.5))
    assert (noisy.layout.shapes[0].y0, noisy.layout.shapes[0].y1) == (-0.5, 0.5) and "rounding 0.5" in words(noisy)
    assert noisy.layout.yaxis.range[1] > 5
    assert list(al.analysis.ablations(run)) == ["source-zero", "edge-zero", "alpha"]
    with pytest.raises(al.InputError, match="only source-zero"):
        al.plot.ablation(run, "block-mean")


def test_a_logarithmic_change_lies_on_its_ticks(results):
    planted = [1, 0.1, 0, -0.1, -1, 0.01, 10]
    figure = al.plot.ablation(results["source"].assign(loss_change=("source", planted)), log=True)
    ticks = dict(zip(map(float, figure.layout.yaxis.ticktext), figure.layout.yaxis.tickvals, strict=True))
    assert [y for y, change in zip(figure.data[0].y, planted, strict=True) if change != 0.01] == pytest.approx(
        [ticks[change] for change in planted if change != 0.01]
    )


def test_edges_show_the_estimate_with_the_exact_cells_marked(run, results):
    cells, discs = al.plot.ablation(run, "edge-zero").data[:2]
    np.testing.assert_array_equal(cells.z, results["edge"]["estimate"])
    exact = results["edge"]["loss_change"].to_series().dropna().to_dict()
    assert dict(zip(zip(discs.y, discs.x, strict=True), discs.marker.color, strict=True)) == exact and len(exact) == 3
    faint, dots = al.plot.weight_against_effect(results["edge"]).data
    assert len(faint.x) == 7 * 8 // 2 - 3
    assert dict(zip(dots.x, dots.y, strict=True)) == {
        results["edge"]["weight"].loc[k].item(): v for k, v in exact.items()
    }
    with pytest.raises(al.InputError, match="no weight"):
        al.plot.weight_against_effect(run, "alpha")


@pytest.mark.slow
def test_ablations_are_exported_and_reported(run, results, tmp_path):
    table = pd.read_csv(export(run, "ablation-source-zero", tmp_path / "a.csv"))
    assert table["step"].tolist() == [0] * 7 + [10] * 7 and set(table["run"]) == {"'=run"}
    np.testing.assert_allclose(table["loss_change"][7:], results["source"]["loss_change"])
    assert pd.read_csv(io.StringIO(to_csv(results["alpha"])))["alpha"].tolist() == ["uniform", "frozen"]
    page = report(run, tmp_path / "r.html").read_text(encoding="utf-8")
    figure = json.loads(re.search(r"Ablation: alpha.*?application/json\">(.*?)</script>", page, re.DOTALL)[1])
    assert figure["data"][0]["x"] == ["uniform", "frozen"] and "Weight against effect: edge-zero" in page


def test_the_text_is_coloured_by_each_tokens_own_weight_or_entropy(run):
    alphas = [alpha[0].detach().flatten(0, 1).numpy() for alpha in paper_formula(ours(), IDS)[0]]
    (bars,) = al.plot.text(run, "token_alpha", reader="final", block="block.1").data
    np.testing.assert_allclose(bars.marker.color, alphas[-1][:, 1], atol=1e-5)
    assert bars.text == ("&lt;", "b", "&gt;", "↵", "&#37;", "&#36;", "x", "&#36;", "\u00a0", "=")
    assert bars.y.tolist() == [0] * 5 + [1] * 5
    expected = np.mean([entropy(alpha, axis=1) for alpha in alphas[1:]], axis=0)
    np.testing.assert_allclose(al.plot.text(run).data[0].marker.color, expected, atol=1e-5)
    seeing = np.mean([alpha[:, 2] for alpha in alphas[3:]], axis=0)
    np.testing.assert_allclose(
        al.plot.text(run, "token_mixing", source="attn.1").data[0].marker.color, seeing, atol=1e-5
    )
    with pytest.raises(al.InputError, match="choice of source"):
        al.plot.text(run, "token_mixing")


def test_tokens_outside_the_sample_leave_a_mark():
    record = al.capture(ours(), tokens(1, 12), per_token=True, tokens=4)
    gaps = np.diff(record["token_position"].values, prepend=-1) > 1
    assert len(al.plot.text(record).data[1].x) == gaps.sum() > 0


def test_a_token_has_its_own_matrix_and_shares_that_add_up_to_its_logit(run):
    readers, _, logits, _ = paper_formula(ours(), IDS)
    figure = al.plot.token_matrix(run, 6, name="token_alpha")
    np.testing.assert_allclose(figure.data[0].z[-1], readers[-1][0][1, 1].detach(), atol=1e-5)
    assert "“x” at position 1" in words(figure)
    assert sum(al.plot.logit_shares(run, 6).data[0].y) == pytest.approx(logits[1, 1].max().item(), abs=1e-4)
    with pytest.raises(al.InputError, match="keeps 10 tokens"):
        al.plot.token_matrix(run, 10)
    with pytest.raises(al.InputError, match="per_token=True"):
        al.plot.logit_shares(al.capture(ours(), IDS), 0)


def test_a_mean_over_heads_is_called_so_and_only_for_its_run():
    looks = {"many": al.capture(ours(depth_heads=4), IDS, per_token=True), "one": al.capture(ours(), IDS)}
    runs = {key: look.expand_dims(step=[1, 2]) for key, look in looks.items()}
    for figure in (
        al.plot.heatmap(runs, "ratio_to_uniform"),
        al.plot.depth_by_step(runs, "locality"),
        al.plot.text(looks["many"]),
        al.plot.token_matrix(looks["many"], 0),
    ):
        assert "mean of 4 heads" in words(figure)
    for figure in (al.plot.profile(runs, "alpha_entropy"), al.plot.history(runs, "locality"), al.plot.drift(runs)):
        assert {trace.name[:3] for trace in figure.data if "mean of 4 heads" in trace.name} == {"man"}
        assert "heads" not in figure.layout.annotations[0].text
    assert words(al.plot.difference(runs, "share")).count("mean of 4 heads") == 1


def test_an_ablated_model_is_no_seed_of_the_papers_and_no_match_for_a_baseline():
    assert {name: getattr(ModelConfig, name) for name in ABLATIONS} == PAPER
    models = {"plain": ours(), "raw": ours(key_norm=False), "standard": ours("standard")}
    runs = {key: al.capture(model, IDS).assign_attrs(config={"seed": len(key)}) for key, model in models.items()}
    assert list(al.analysis.group_seeds(runs).values()) == [["plain"], ["raw"], ["standard"]]
    card = al.analysis.scorecard(runs).sel(claim="lower loss")
    assert np.isfinite(card["value"].values).tolist() == [True, False]
    assert "no match: they differ in key_norm" in card["evidence"].values[1]


@pytest.mark.slow
@pytest.mark.parametrize("by", ["source", "edge"])
def test_only_ablations_on_the_same_text_share_a_scale(results, by):
    on_other_text = al.ablate(ours(), IDS.flip(1), by, exact=3)
    alike, unlike = (al.plot.ablation({"a": results[by], "b": other}) for other in (results[by], on_other_text))
    assert "different texts" in words(unlike) and "text 2" in words(unlike) and "text" not in words(alike)
    if by == "source":
        assert alike.layout.yaxis.range == alike.layout.yaxis2.range
        assert unlike.layout.yaxis2.range == al.plot.ablation(on_other_text).layout.yaxis.range
    else:
        assert {trace.coloraxis for trace in alike.select_traces({"type": "heatmap"})} == {"coloraxis"}
        assert unlike.layout.coloraxis2.cmax == al.plot.ablation(on_other_text).layout.coloraxis.cmax
