import re

import numpy as np
import pytest
import xarray as xr
from oracles import gpt2, ours, tokens
from planted import run_of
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
    (shape,) = [shape for shape in al.plot.mixing(records["block"]).layout.shapes if shape.xref == "x"]
    lines = np.array(re.findall(r"-?[\d.]+", shape.path), float).reshape(-1, 4)
    assert [x0 for x0, _, x1, _ in lines if x0 == x1] == [0.5, 4.5]
    assert [y0 for _, y0, _, y1 in lines if y0 == y1] == [1.5, 2.5]
    assert not al.plot.mixing(records["gpt2"]).layout.shapes and not al.plot.mixing(records["full"]).layout.shapes


def test_runs_share_one_colour_scale_that_noise_cannot_stretch(records):
    figure = al.plot.mixing(records)
    assert [trace.coloraxis for trace in heatmaps(figure)] == ["coloraxis"] * 6
    assert (figure.layout.coloraxis.cmin, figure.layout.coloraxis.cmax) == (0, 1)
    signed = records["gpt2"].assign(mixing=-3 * records["gpt2"]["mixing"])
    assert al.plot.mixing(signed).layout.coloraxis.cmin == pytest.approx(-3)


def test_alpha_is_shown_for_the_runs_that_have_one(records):
    figure = al.plot.alpha(records)
    assert [trace.name for trace in heatmaps(figure)] == ["block", "block", "full", "full"]
    np.testing.assert_allclose(np.nansum(heatmaps(figure)[0].z, axis=1), 1, rtol=1e-6)
    with pytest.raises(al.InputError, match="no alpha"):
        al.plot.alpha(records["gpt2"])


def test_an_unknown_cell_is_told_from_an_unseen_one():
    port = make_port()
    for parameter in port.steps[6].fn.proj.parameters():
        parameter.data.zero_()
    figure = al.plot.mixing(al.capture(port, tokens(vocab=VOCAB)))
    marked = {
        (x, y) for trace in figure.select_traces({"type": "scatter"}) for x, y in zip(trace.x, trace.y, strict=True)
    }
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
    assert (
        len({(trace.name, trace.line.color) for trace in figure.data})
        == len({trace.line.color for trace in figure.data})
        == 3
    )


@pytest.mark.slow
def test_each_run_shows_its_latest_record_up_to_the_step(records, tmp_path):
    al.save_run({0: records["block"], 10: al.capture(ours(block_size=4, seed=1), tokens())}, tmp_path / "a.zarr")
    al.save_run({20: records["gpt2"]}, tmp_path / "b.zarr")
    runs = al.open_runs(tmp_path)
    assert [trace.name for trace in al.plot.dilution(runs, step=9).data[:2]] == ["a · step 0", "b · step 20"]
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


def test_a_training_loss_fades_only_behind_its_own_held_out_loss(tmp_path):
    for name, held_out in {"both": (0, 50, 99), "plain": ()}.items():
        with RunWriter(tmp_path / f"{name}.zarr") as writer:
            writer.log(
                {step: {"loss": 2.0} | ({"held_out_loss": 3.0} if step in held_out else {}) for step in range(100)}
            )
    dense = {trace.name: trace.opacity for trace in al.plot.loss(al.open_runs(tmp_path)).data if len(trace.x) == 100}
    assert dense["both"] < dense["plain"] == 1


@pytest.mark.parametrize("name", ["mixing", "dilution", "dynamics", "loss", "drift", "depth_by_step", "difference"])
def test_a_runs_name_stays_text(seeds, name):
    quantity = {"depth_by_step": ["sink"], "difference": ["share"]}.get(name, [])
    figure = getattr(al.plot, name)({"<i>$x$ %{z}": seeds["b-seed0"], "b": seeds["b-seed1"]}, *quantity)
    text = figure.to_json(engine="json").replace("\\u003c", "<")
    assert "&lt;i&gt;&#36;x&#36; &#37;{z}" in text.replace("\\u0026", "&") and "<i>" not in text


@pytest.mark.parametrize("data", [{}, "runs/", xr.DataTree()])
def test_what_cannot_be_plotted_is_said(data):
    with pytest.raises(al.InputError):
        al.plot.mixing(data)


@pytest.fixture(scope="module")
def seeds():
    """Three seeds of a run with three records, in memory."""
    found = [al.capture(ours(seed=seed), tokens()) for seed in range(5)]
    steps = xr.DataArray([0, 5, 10], dims="step", name="step")
    runs = [xr.concat(found[start : start + 3], steps).assign(tokens_seen=7.0 * steps) for start in range(3)]
    return {f"b-seed{seed}": run.assign_attrs(config={"seed": seed}) for seed, run in enumerate(runs)}


def test_ratios_are_drawn_in_log_space_around_uniform(records):
    record = records["block"]
    figure = al.plot.heatmap(record, "ratio_to_uniform", by="block")
    expected = (record["alpha"] * record["n_visible"])[::2]
    np.testing.assert_allclose(heatmaps(figure)[0].customdata, expected, rtol=1e-6)
    np.testing.assert_allclose(10 ** heatmaps(figure)[0].z, expected, rtol=1e-5)
    assert figure.layout.coloraxis.cmin == -figure.layout.coloraxis.cmax < 0
    spread = heatmaps(al.plot.heatmap(record, "alpha_std", by="source"))[1]
    np.testing.assert_allclose(spread.z, record["mixing_std"][1::2], rtol=1e-5)


def test_a_difference_has_a_diverging_scale_that_noise_cannot_fill(records):
    figure = al.plot.difference({name: records[name] for name in ("full", "block")}, "mixing")
    gap = (records["full"]["mixing"].values - records["block"]["mixing"].values)[1::2]
    np.testing.assert_array_equal(heatmaps(figure)[1].z, gap)
    assert figure.layout.coloraxis.cmin == -figure.layout.coloraxis.cmax <= -np.nanmax(abs(gap))
    noise = al.plot.difference({"a": records["gpt2"], "b": al.capture(ours("standard"), tokens())}, "mixing")
    assert noise.layout.coloraxis.cmax == 0.05 and "relative depth" in noise.layout.annotations[0].text


def test_a_cells_history_and_depth_by_step(seeds):
    run = seeds["b-seed0"]
    (cell,) = al.plot.history(run, "alpha", reader="final", block="embed", along="tokens_seen").data
    np.testing.assert_array_equal([cell.x, cell.y], [[0, 35, 70], run["alpha"][:, -1, 0]])
    mean, uniform, _ = al.plot.history(run, "embedding_weight").data
    np.testing.assert_allclose([mean.y, uniform.y], [run["alpha"][:, 1:, 0].mean("reader"), [13 / 36] * 3], 1e-6)
    figure = al.plot.depth_by_step(run, "output_rms", stat="max")
    np.testing.assert_array_equal(heatmaps(figure)[0].z, run["output_rms"].sel(stat="max").T)
    assert figure.layout.coloraxis.colorbar.title.text == "output_rms (max)"


def test_the_three_panels_show_seeds_as_a_mean_and_a_range(seeds):
    figure = al.plot.dynamics(seeds, step=5, seeds=True)
    titles = [figure.layout[axis].title.text for axis in ("yaxis", "yaxis2", "yaxis3")]
    assert titles == ["loss of the record", "block_rms (median)", "param_grad_norm"]
    panels = {"y": [run["loss"] for run in seeds.values()], "y3": [run["param_grad_norm"][1] for run in seeds.values()]}
    for axis, values in panels.items():
        band, line = figure.select_traces({"yaxis": axis})
        np.testing.assert_allclose(line.y, np.mean(values, 0))
        np.testing.assert_array_equal(band.y, [*np.min(values, 0), *np.max(values, 0)[::-1]])
    assert [trace.name for trace in figure.data if trace.showlegend] == ["b · 3 seeds · step 5"]


def test_means_by_kind_stand_beside_uniform_and_ranks_are_counted(records):
    bars, uniform = al.plot.profile(records["full"], "embedding_weight", by_kind=True).data
    assert bars.y[2] == pytest.approx(float(records["full"]["alpha"][1::2, 0].mean()))
    assert uniform.y[2] == pytest.approx((1 / 2 + 1 / 4 + 1 / 6) / 3)
    (counts,) = al.plot.profile(al.capture(gpt2(), tokens(), per_token=True), "semiseparable_rank").data
    assert (list(counts.x), list(counts.y)) == ([1], [100])


def test_drift_and_the_scorecard_are_drawn_as_computed(seeds):
    run = seeds["b-seed0"]
    np.testing.assert_array_equal(al.plot.drift(run).data[1].y, al.analysis.drift(run)["to_last"])
    locality = al.analysis.measure(run, "locality", by="kind").sel(kind="all")
    (dots,) = al.plot.scorecard(al.analysis.scorecard(run)).data
    assert dots.x[3] == pytest.approx(100 * float(locality / locality["uniform"] - 1))


@pytest.mark.parametrize(
    ("draw", "name", "labels", "cause"),
    [
        (al.plot.heatmap, "locality", {}, "not a matrix"),
        (al.plot.profile, "mixing", {}, "as a heatmap"),
        (al.plot.profile, "fingerprint", {}, "is text"),
        (al.plot.history, "mixing", {"reader": "final"}, "choice of source"),
        (al.plot.history, "locality", {"reader": "attn.9"}, "reader 'attn.9'"),
        (al.plot.depth_by_step, "mixing", {}, "one dimension of depth"),
    ],
)
def test_a_quantity_that_does_not_fit_a_figure_is_said(seeds, draw, name, labels, cause):
    with pytest.raises(al.InputError, match=cause):
        draw(seeds, name, **labels)


@pytest.mark.parametrize("name", ["mixing", "ratio_to_uniform"])
@pytest.mark.parametrize("by", ["source", "block"])
def test_holes_that_stretching_makes_are_not_called_unknown(records, name, by):
    pair = {"deep": records["block"], "shallow": records["gpt2"]}
    marks = list(al.plot.difference(pair, name, by=by).select_traces({"type": "scatter"}))
    assert {mark.name for mark in marks} == {"only one of the two runs has this cell"}
    if by == "source":
        # Layers 1 and 2 of the deep model both stand for layer 1 of the shallow one, which cannot read itself.
        marked = {cell for mark in marks for cell in zip(mark.y, mark.x, strict=True)}
        assert marked == {("attn.2", "attn.1"), ("attn.2", "mlp.1"), ("mlp.2", "mlp.1")}

    pair["deep"] = records["block"].copy(deep=True)
    pair["deep"]["mixing"].loc["final", "embed"] = np.nan
    assert "no value: cannot be known" in {mark.name for mark in al.plot.difference(pair, "mixing", by=by).data}


def test_every_kind_of_loss_has_a_line_of_its_own(records):
    dense = dict.fromkeys(range(100), 3.0)
    scalars = {"loss": dense, "train/loss": dense, "lm_loss": dense, "val/loss": {0: 3.0, 99: 2.0}}
    figure = al.plot.loss(run_of({0: records["block"], 1: records["block"]}, scalars))
    looks = {trace.name: (trace.line.dash, trace.line.width) for trace in figure.data if trace.name in scalars}
    assert len(set(looks.values())) == len(scalars)
