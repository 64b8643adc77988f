"""What the pages say and draw, without a browser."""

import colorsys
import html
import re
import shutil
import sys
from dataclasses import asdict
from importlib import import_module
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from oracles import gpt2, ours, paper_formula, tokens
from spiking import BAD_BATCH, BAD_TEXT, BAD_UPDATE, CULPRIT, train_with_faults
from streamlit.testing.v1 import AppTest
from torch.nn import functional as F

import attnres_lens as al
from attnres_lens.examining import add_audit, add_lens
from attnres_lens.store import RunWriter
from attnres_lens.studies.design import Design

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent.parent
IDS, OTHER_IDS = tokens(3, 6), tokens(3, 6, seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    train_with_faults(folder / "trained.zarr")
    for seed in (0, 1):
        model, path = ours(seed=seed), folder / f"look-seed{seed}.zarr"
        with RunWriter(path, {"config": {"seed": seed}}) as writer:
            own = {"l1": lambda vectors: vectors.abs().mean(-1)}
            writer.append(0, al.capture(model, IDS, per_token=True, tokens=256 if seed == 0 else 8, statistics=own))
        al.save_ablation(al.ablate(model, OTHER_IDS if seed else IDS), path)
    add_lens(ours(), IDS, folder / "look-seed0.zarr")
    add_audit(ours(), IDS, folder / "look-seed0.zarr", fresh=True)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    vit = transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=12, patch_size=4))
    al.save_run(
        {0: al.capture(vit, {"pixel_values": torch.randn(1, 3, 12, 12)}, per_token=True, grads=False)},
        folder / "vit.zarr",
    )
    shutil.copytree(next((ROOT / "tests/data/format-1").glob("*.zarr")), folder / "old.zarr")
    study = {"study": "tiny", "point": "small", "text": "text", "text_digest": "0", "steps": 5, "seed": 0}
    study |= {"design": asdict(Design(["standard", "block"], ["small", "large"], [0], "compute", {}))}
    study |= dict.fromkeys(("d_model", "n_layers", "parameters", "tokens", "compute"), 1)
    for arm, loss in {"standard": 2.0, "block": 1.9}.items():
        with RunWriter(folder / f"{arm}.zarr", {"config": study | {"arm": arm}}) as writer:
            writer.log({5: {"held_out_loss": loss}})
    return folder


def script(page):
    import shell

    shell.show(page)


@pytest.fixture
def look(folder, monkeypatch):
    """`look(page, **query)` gives the page's `text`, and by key each chart's figure, its table and its click."""
    monkeypatch.setattr(sys, "argv", ["dashboard.py", str(folder)])
    monkeypatch.syspath_prepend(ROOT / "app")
    charts = {}

    def chart(key, draw, data, on_click=None, height=None):
        charts[key] = SimpleNamespace(figure=draw(), table=pd.read_csv(StringIO(data())), on_click=on_click)

    def look_at(page, **query):
        charts.clear()
        app = AppTest.from_function(script, args=(page,), default_timeout=60)
        app.query_params.update(query)
        assert not app.run().exception
        text = " ".join(str(getattr(element, "proto", "")) for element in app.main)
        return SimpleNamespace(text=html.unescape(re.sub(r"<[^<>]*>", " ", text)), charts=dict(charts), app=app)

    for name in ("depth", "spikes", "scalars", "tokens", "compare", "studies", "dilution", "mixing"):
        monkeypatch.setattr(import_module(f"views.{name}"), "chart", chart)
    return look_at


def legend(chart):
    return [trace.name for trace in chart.figure.data]


def test_depth_use_draws_one_view_at_a_time_with_the_numbers_of_the_formula(look):
    readers, sources, logits, _ = paper_formula(ours(), IDS)
    page = look("depth", run=["look-seed0", "old"])
    (summary,) = page.charts.values()
    assert "from before this was measured" in page.text and "95% interval over documents" in legend(summary)
    final = torch.stack([F.cosine_similarity(reader[1], readers[-1][1], dim=-1).mean() for reader in readers])
    likeness = summary.table.query("panel == 'likeness to the final state'")
    np.testing.assert_allclose(likeness["value"], final.detach(), atol=1e-5)
    assert (likeness["value_low"] <= likeness["value"] + 1e-9).all()

    (lens,) = look("depth", run="look-seed0", show="lens").charts.values()
    loss = F.cross_entropy(logits[:, :-1].transpose(1, 2), IDS[:, 1:]).item()
    assert lens.table.query("panel == 'loss if the model stopped here'")["value"].iloc[-1] == pytest.approx(loss, 1e-5)

    (outliers,) = look("depth", run="look-seed0", show="outliers").charts.values()
    assert outliers.figure.data[1].y[0] == pytest.approx(sources[0].abs().max().item(), rel=1e-5)

    writes, geometry = look("depth", run="look-seed0", show="directions", matrix="source_cosine").charts.values()
    assert writes.table["write_ratio_high"].count() == 6  # the table has the ends of the bands
    cosine = F.cosine_similarity(sources[0], sources[2], dim=-1).mean().item()
    assert geometry.figure.data[0].z[0, 2] == pytest.approx(cosine, abs=1e-5)

    page = look("depth", run=["look-seed0", "trained"], show="positions", quantity="alpha")
    first_token = page.charts["positions"].figure.data[0]
    np.testing.assert_allclose(first_token.y, readers[-1][0][:, 0].mean(0).detach(), atol=1e-5)
    assert re.search(r"no such profile:\s+trained", page.text)


@pytest.mark.parametrize(
    ("page", "query", "hint"),
    [
        *(("depth", {"show": show}, "attnres-lens capture") for show in ("summary", "directions", "outliers")),
        ("depth", {"show": "positions"}, "come from a capture"),
        ("depth", {"show": "lens"}, "add_lens"),
        ("diagnostics", {"show": "audit"}, "add_audit"),
        ("diagnostics", {"show": "spikes", "run": "vit"}, "spikes=True"),
        ("diagnostics", {"show": "scalars", "run": "vit"}, "rec.log"),
        ("tokens", {"run": "trained"}, "--per-token"),
    ],
)
def test_a_run_that_lacks_an_answer_gets_the_line_that_gives_it(look, page, query, hint):
    shown = look(page, **{"run": "old"} | query)
    assert hint in shown.text and not shown.charts


def test_diagnostics_open_on_a_spike_with_its_evidence_and_its_batch(look):
    page = look("diagnostics", run=["trained", "old"], spike=str(BAD_UPDATE + 1))
    assert f"It began in {CULPRIT}" in page.text
    updates = (
        page.charts[f"spike-{BAD_UPDATE + 1}"].table.query(f"step == {BAD_UPDATE}").set_index("part")["update_ratio"]
    )
    assert updates.idxmax() == CULPRIT
    assert BAD_TEXT in look("diagnostics", run="trained", spike=str(BAD_BATCH)).text
    assert "every-step" in look("diagnostics", run="trained", spike="all").charts


def test_every_scalar_with_a_value_has_a_panel_under_its_own_name(look):
    def titles(**query):
        figure = look("diagnostics", run="trained", show="scalars", **query).charts["scalars"].figure
        return [note.text for note in figure.layout.annotations], figure

    assert titles()[0] == ["<b>loss</b>", "<b>&lt;i&gt;Speed/lr</b>"]
    names, figure = titles(filter="speed")
    assert len(names) == 1 and figure.data[0].y.tolist() == [step / 100 for step in range(BAD_UPDATE + 8)]
    assert "None of the 2 names" in look("diagnostics", run="trained", show="scalars", filter="x").text


def test_the_audit_and_the_wiring_of_a_run(look):
    page = look("diagnostics", run=["old", "look-seed0"], show="audit")
    assert "Block AttnRes, 2 sublayers per block" in page.text and "not_uniform" in page.text
    (code,) = page.app.code
    assert eval(code.value, {"al": al}) == al.find_wiring(ours(), IDS)
    order = re.findall(r"(\S+)\s+(reader|source)\s+(?:[\de-]+\s+)?(?:in|out)put of", page.text)
    assert order[:3] == [("embed", "source"), ("attn.0", "reader"), ("attn.0", "source")] and len(order) == 14


def test_a_statistic_of_ones_own_is_drawn(look):
    chart = look("dilution", run="look-seed0", show="statistic", stat="mean").charts["statistic-by-depth"]
    embedding = paper_formula(ours(), IDS)[1][0]
    assert chart.figure.data[1].y[0] == pytest.approx(embedding.abs().mean().item(), rel=1e-5)


def test_tokens_say_what_is_left_out_and_what_does_not_compare(look):
    both = ["look-seed0", "look-seed1"]
    page = look("tokens", run=both, of="look-seed1")
    assert "8 of 18 tokens were kept" in page.text and "--tokens 18" in page.text
    assert re.search(r"Later seeds are not shown:\s+look-seed1", page.text) and "different texts" not in page.text

    page = look("tokens", run=both, seeds="off")
    assert "do not compare: look-seed0 against look-seed1" in page.text and "tokens were kept" not in page.text
    layout = page.charts["ablations"].figure.layout
    assert layout.yaxis.range != layout.yaxis2.range and layout.yaxis2.title.text


def test_an_image_is_a_grid_whose_patches_can_be_chosen(look):
    page = look("tokens", run="vit")
    (cells,) = page.charts["text"].figure.data
    assert [[number for (number,) in row] for row in cells.customdata[2:]] == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert "Click a patch" in page.text
    assert "patch 1, 1" in page.charts["token-matrix"].figure.layout.annotations[0].text


def test_the_table_of_a_difference_names_its_runs_and_steps(look):
    query = {"first": "trained", "second": "look-seed0", "show": "mixing"}
    table = look("compare", run=["trained", "look-seed0"], **query).charts["difference"].table
    about = table[["first_run", "first_step", "second_run"]].drop_duplicates()
    assert about.values.tolist() == [["trained", 50, "look-seed0"]] and table["second_step"].isna().all()


def test_depth_mixing_names_the_runs_that_it_leaves_out(look):
    page = look("mixing", run=["look-seed0", "look-seed1", "vit"], show="alpha")
    assert re.search(r"no such matrix:\s+vit", page.text)
    assert re.search(r"Later seeds are not shown:\s+look-seed1", page.text)


def test_nothing_is_said_of_a_run_before_it_begins(look, tmp_path, monkeypatch):
    model, planted = gpt2().double(), torch.zeros(48)
    planted[3] = 500
    ordinary = al.capture(model, IDS, grads=False)
    model.transformer.h[0].mlp.register_forward_hook(lambda _module, _args, output: output + planted)
    massive = al.capture(model, IDS, wiring=al.find_wiring(gpt2(), IDS), grads=False)
    for name, record, steps in (("early", ordinary, (0, 10)), ("late", massive, (10, 20))):
        with RunWriter(tmp_path / f"{name}.zarr") as writer:
            for step in steps:
                writer.append(step, record)
    monkeypatch.setattr(sys, "argv", ["dashboard.py", str(tmp_path)])
    assert "channel 3" in look("depth", show="outliers", step="10").text
    assert "channel 3" not in look("depth", show="outliers", step="0").text
    page = look("compare", step="0")
    assert "difference begins at step 10" in page.text and "difference" not in page.charts


def test_a_run_that_was_still_being_copied_does_not_stay_damaged(look, folder, tmp_path, monkeypatch):
    copy = shutil.copytree(folder / "trained.zarr", tmp_path / "copy.zarr")
    chunks = {chunk: chunk.read_bytes() for chunk in copy.glob("*/*/c*")}
    for chunk, content in chunks.items():
        chunk.write_bytes(content[:5])
    monkeypatch.setattr(sys, "argv", ["dashboard.py", str(tmp_path)])
    assert "copy is left out" in look("overview", run="").text
    for chunk, content in chunks.items():
        chunk.write_bytes(content)
    assert "copy is left out" not in look("overview", run="").text


def test_models_chosen_from_a_sweep_get_different_hues(look):
    groups = {f"lr{number}": [f"lr{number}-seed0", f"lr{number}-seed1"] for number in range(20)}
    distinct_colors = import_module("controls").distinct_colors
    assert distinct_colors(groups, ["lr3-seed1", "lr9-seed0"]) == al.plot.seed_colors(groups)

    chosen = ["lr0-seed0", "lr8-seed0", "lr16-seed0", "lr1-seed0"]
    colors = distinct_colors(groups, chosen)
    hues = sorted(colorsys.rgb_to_hsv(*bytes.fromhex(colors[name][1:]))[0] for name in chosen)
    assert min(np.diff(hues)) > 0.05
    with_fewer = distinct_colors(groups, chosen[:2])
    assert all(colors[name] == with_fewer[name] for name in chosen[:2])


def test_a_study_of_one_seed_and_one_size_claims_no_law_and_no_winner(look):
    page = look("studies", run="old")
    assert "Loss by arm" in page.text and "A power law through" not in page.text
    assert "no power law for standard, block" in page.text and "shows no winner" in page.text
    figure = page.charts["study-figure"].figure
    change = next(trace for trace in figure.data if trace.xaxis == "x2")
    assert change.x[1] == pytest.approx(-0.1) and change.marker.symbol[1] == "circle-open"
    assert "only one seed: no interval, so it cannot tell" in legend(page.charts["study-figure"])
