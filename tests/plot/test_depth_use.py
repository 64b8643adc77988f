"""The figures of a study of depth: what they draw is what was measured."""

import numpy as np
import pytest
from oracles import gpt2, ours, tokens
from planted import run_of

import attnres_lens as al
from attnres_lens.plot.lines import INTERVAL
from attnres_lens.plot.profiles import CANNOT_CHOOSE

IDS = tokens(6, 9)


@pytest.fixture(scope="module")
def records():
    return {"<b>block": al.capture(ours(), IDS), "gpt2": al.capture(gpt2(), IDS)}


def panels(figure):
    """Each panel's traces, by its title without markup."""
    titles = {note.xref.split()[0]: note.text[3:].split("</b>")[0] for note in figure.layout.annotations}
    drawn = [trace for trace in figure.data if trace.x[0] is not None]
    return {title: [trace for trace in drawn if trace.xaxis == axis] for axis, title in titles.items()}


def lines(traces):
    return {trace.name: trace for trace in traces if trace.fill is None and trace.line.dash != "dot"}


def test_depth_use_draws_each_models_values_on_relative_depth(records):
    lens = al.logit_lens(gpt2(), IDS)
    drawn, record = panels(al.plot.depth_use(records, lens={"gpt2": lens})), records["gpt2"]
    cosines = record["reader_cosine"].values
    expected = {
        "How far each layer turns the stream": ([0.25, 0.75], 1 - cosines[[0, 2], [2, 4]]),
        "What attention writes": ([0.25, 0.75], record["write_ratio"][1::2]),
        "What the MLP writes": ([0.5, 1], record["write_ratio"][2::2]),
        "Likeness to the final state": (np.linspace(0, 1, 5), cosines[:, -1]),
        "Share of the final state so far": (np.linspace(0, 1, 5), record["signed_share"][-1].cumsum()),
        "Largest value in the stream": (np.linspace(0, 1, 5), record["input_absmax"].sel(stat="max")),
        "Distance from the prediction": (np.linspace(0, 1, 5), np.r_[lens["kl"][:-1], np.nan]),
        "Already predicts the same token": (np.linspace(0, 1, 5), lens["agreement"]),
    }
    assert list(drawn) == [*expected, "How far readers look back"]
    for title, (x, y) in expected.items():
        line = lines(drawn[title])["gpt2"]
        np.testing.assert_allclose([line.x, line.y], [x, y], err_msg=title)
    assert list(lines(drawn["How far readers look back"])) == ["&lt;b&gt;block"]
    (band,) = [trace for trace in drawn["What the MLP writes"] if trace.fill and trace.name == "gpt2"]
    np.testing.assert_allclose(band.y, np.r_[record["write_ratio_low"][2::2], record["write_ratio_high"][:1:-2]])


def test_what_a_standard_residual_cannot_choose_is_left_out_or_said(records):
    assert "How far readers look back" not in panels(al.plot.depth_use(records["gpt2"]))

    def legend(data, name):
        return [trace.name for trace in al.plot.profile(data, name).data]

    assert CANNOT_CHOOSE in legend(records, "locality")
    assert CANNOT_CHOOSE not in legend(records["<b>block"], "locality") + legend(records, "write_ratio")
    assert INTERVAL in legend(records, "block_influence")


def test_an_older_run_is_named_and_alone_is_refused(records):
    older = records["gpt2"].drop_vars("reader_cosine")
    assert "not measured: old" in [trace.name for trace in al.plot.depth_use(records | {"old": older}).data]
    with pytest.raises(al.InputError, match="Older runs lack it"):
        al.plot.depth_use(older)
    with pytest.raises(al.InputError, match="lens must be a dict"):
        al.plot.depth_use(records, lens={"other": older})


def test_by_position_has_a_line_for_each_bin_with_tokens(records):
    record = records["<b>block"]
    figure = al.plot.by_position(record, "contribution", reader="final")
    assert [trace.name for trace in figure.data] == ["first token", "position 1", "2–3", "4–7", "8–15"]
    np.testing.assert_array_equal([trace.y for trace in figure.data], record["position_contribution"][:5, -1])
    with pytest.raises(al.InputError, match="Choose a row"):
        al.plot.by_position(record, "contribution")


@pytest.mark.parametrize("name", ["source_cosine", "reader_cosine", "angular_distance"])
def test_pairs_are_drawn_whole(records, name):
    for trace, record in zip(al.plot.heatmap(records, name).data, records.values(), strict=True):
        np.testing.assert_array_equal(trace.z, al.analysis.measure(record, name))


def test_block_influence_over_training_is_the_mean_over_layers(records):
    run = run_of({0: records["gpt2"], 5: records["gpt2"]})
    influence = al.analysis.measure(records["gpt2"], "block_influence")
    np.testing.assert_allclose(al.plot.history(run, "block_influence").data[0].y, float(influence.mean()))
    np.testing.assert_allclose(al.plot.depth_by_step(run, "block_influence").data[0].z[:, 1], influence)


def test_the_ends_of_intervals_are_not_added_up(records):
    with pytest.raises(al.InputError, match="cannot be taken by block"):
        al.analysis.measure(records["<b>block"], "contribution_low", by="block")
    by_block = al.analysis.measure(records["<b>block"], "signed_share", by="block")
    np.testing.assert_allclose(by_block.sum("block"), 1, rtol=1e-5)


def test_the_theme_for_print_tells_runs_apart_without_colour(records):
    figure = al.plot.depth_use(records, theme="print")
    assert (figure.layout.paper_bgcolor, figure.layout.font.color) == ("white", "black")
    assert len({line.line.dash for line in lines(panels(figure)["What attention writes"]).values()}) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("chromium")
def test_a_figure_is_saved_as_a_pdf_of_vectors(records, tmp_path):
    figure = al.plot.depth_use(records)
    content = al.plot.save(figure, tmp_path / "new" / "depth.pdf").read_bytes()
    assert content.startswith(b"%PDF") and b"/Font" in content and b"/Subtype /Image" not in content
    assert figure.layout.paper_bgcolor is None
    with pytest.raises(al.InputError, match=r"must end in one of \.pdf"):
        al.plot.save(figure, tmp_path / "depth.docx")
