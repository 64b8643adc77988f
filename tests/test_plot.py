import re

import numpy as np
import pytest
import xarray as xr
from oracles import gpt2, ours, tokens
from zoo.families import FAMILIES
from zoo.ports import VOCAB, make_port

import attnres_lens as al
from attnres_lens.store import RunWriter


@pytest.fixture(scope="module")
def records():
    models = {"block": ours(block_size=4), "full": ours("full"), "gpt2": gpt2()}
    return {name: al.capture(model, tokens()) for name, model in models.items()}


def heatmaps(figure):
    return list(figure.select_traces({"type": "heatmap"}))


def test_mixing_has_a_panel_before_attention_and_one_before_the_mlp(records):
    record = records["block"]
    attention, mlp = heatmaps(al.plot.mixing(record))
    assert attention.y == ("attn.0", "attn.1", "attn.2", "final") and mlp.y == ("mlp.0", "mlp.1", "mlp.2")
    assert mlp.x == ("embed", "attn.0", "mlp.0", "attn.1", "mlp.1", "attn.2", "mlp.2")
    np.testing.assert_array_equal(mlp.z, record["mixing"].values[1::2])
    np.testing.assert_array_equal(np.isnan(attention.z), np.tri(7)[::2] == 0)


def test_block_boundaries_are_drawn_only_where_there_are_blocks(records):
    (shape,) = [it for it in al.plot.mixing(records["block"]).layout.shapes if it.xref == "x"]
    lines = np.array(re.findall(r"-?[\d.]+", shape.path), float).reshape(-1, 4)
    assert [x0 for x0, _, x1, _ in lines if x0 == x1] == [0.5, 4.5]
    assert [y0 for _, y0, _, y1 in lines if y0 == y1] == [1.5, 2.5]
    assert not al.plot.mixing(records["gpt2"]).layout.shapes and not al.plot.mixing(records["full"]).layout.shapes


def test_runs_share_one_colour_scale_that_noise_cannot_stretch(records):
    figure = al.plot.mixing(records)
    assert [it.coloraxis for it in heatmaps(figure)] == ["coloraxis"] * 6
    assert (figure.layout.coloraxis.cmin, figure.layout.coloraxis.cmax) == (0, 1)
    signed = records["gpt2"].assign(mixing=-3 * records["gpt2"]["mixing"])
    assert al.plot.mixing(signed).layout.coloraxis.cmin == pytest.approx(-3)


def test_alpha_is_shown_for_the_runs_that_have_one(records):
    figure = al.plot.alpha(records)
    assert [it.name for it in heatmaps(figure)] == ["block", "block", "full", "full"]
    np.testing.assert_allclose(np.nansum(heatmaps(figure)[0].z, axis=1), 1, rtol=1e-6)
    with pytest.raises(al.InputError, match="no alpha"):
        al.plot.alpha(records["gpt2"])


def test_an_unknown_cell_is_told_from_an_unseen_one():
    port = make_port()
    for parameter in port.steps[6].fn.proj.parameters():
        parameter.data.zero_()
    figure = al.plot.mixing(al.capture(port, tokens(vocab=VOCAB)))
    marked = {(x, y) for it in figure.select_traces({"type": "scatter"}) for x, y in zip(it.x, it.y, strict=True)}
    assert marked == {("attn.3", "mlp.3"), ("attn.3", "final")}


@pytest.mark.filterwarnings("ignore")
def test_a_model_without_mlps_has_one_panel():
    (panel,) = heatmaps(al.plot.mixing(al.capture(*FAMILIES["mamba"].make())))
    assert panel.y == ("mixer.0", "mixer.1", "mixer.2", "final")


def test_dilution_shows_the_median_and_the_two_contributions(records):
    record = records["gpt2"]
    figure = al.plot.dilution(record)
    expected = [record[name].sel(stat="median") for name in ("input_rms", "output_rms", "block_rms")]
    expected += [np.diag(record["contribution"]), record["contribution"][:, 0]]
    np.testing.assert_array_equal([trace.y for trace in figure.data], expected)
    assert figure.layout.yaxis.title.text == "input_rms (median)"
    np.testing.assert_array_equal(
        al.plot.gradients(record, stat="max").data[0].y, record["output_grad_rms"].sel(stat="max")
    )


def test_runs_of_different_depth_share_a_relative_axis_and_keep_their_colours(records):
    figure = al.plot.dilution(records)
    assert figure.layout.xaxis.title.text == "relative depth"
    assert {(trace.x[0], trace.x[-1]) for trace in figure.data} == {(0, 1)}
    assert len({(it.name, it.line.color) for it in figure.data}) == len({it.line.color for it in figure.data}) == 3


def test_each_run_shows_its_latest_record_up_to_the_step(records, tmp_path):
    al.save_run({0: records["block"], 10: al.capture(ours(block_size=4, seed=1), tokens())}, tmp_path / "a.zarr")
    al.save_run({20: records["gpt2"]}, tmp_path / "b.zarr")
    runs = al.open_runs(tmp_path)
    assert [it.name for it in al.plot.dilution(runs, step=9).data[:2]] == ["a · step 0", "b · step 20"]
    assert al.plot.dilution(runs["a"]).data[0].name == "a · step 10"
    np.testing.assert_array_equal(heatmaps(al.plot.mixing(runs, step=9))[1].z, records["block"]["mixing"][1::2])


def test_a_long_loss_curve_is_thinned_and_keeps_its_spikes(tmp_path):
    values = np.linspace(3, 1, 30_000)
    values[[7_001, 23_456]] = 50, 0
    with RunWriter(tmp_path / "run.zarr") as writer:
        writer.log({step: {"loss": value, "lr": 1} for step, value in enumerate(values)})
    (curve,) = al.plot.loss(al.open_run(writer.path)).data
    assert len(curve.x) <= 2000 and {0, 7_001, 23_456, 29_999} <= set(curve.x)
    np.testing.assert_array_equal(curve.y, values[curve.x])


@pytest.mark.parametrize("draw", [al.plot.mixing, al.plot.dilution, al.plot.gradients])
def test_a_runs_name_stays_text(records, draw):
    text = draw({"<i>$x$ %{z}": records["full"]}).to_json(engine="json").replace("\\u003c", "<")
    assert "&lt;i&gt;&#36;x&#36; &#37;{z}" in text.replace("\\u0026", "&") and "<i>" not in text


@pytest.mark.parametrize("data", [{}, "runs/", xr.DataTree()])
def test_what_cannot_be_plotted_is_said(data):
    with pytest.raises(al.InputError):
        al.plot.mixing(data)
