"""The real dashboard, in Chromium. One server serves every test."""

import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from browsing import chart, click_at, download, drawn, query, settle, turn_to
from loops import train
from oracles import gpt2, ours, paper_formula, rms
from planted import with_statistic
from playwright.sync_api import expect

import attnres_lens as al
from attnres_lens.store import RunWriter
from attnres_lens.studies.design import Design

pytestmark = pytest.mark.slow

NAME = "=1+1 ![x](y) <b>$z$ %{y}"
IDS = torch.tensor([list(b"<b>$x$"), list(b"%{y}=1")])
STEPS = (0, 10, 20)
LOSSES = {("standard", 0): 2.0, ("standard", 1): 2.2, ("block", 0): 1.9, ("block", 1): 2.0}


def model_at(step):
    return ours(seed=step)


@pytest.fixture(scope="module")
def truth():
    """By step: each reader's alpha for each token, and each source, from the paper's formula."""
    found = {step: paper_formula(model_at(step), IDS) for step in STEPS}
    return {
        step: SimpleNamespace(
            alpha=[row[0].detach().flatten(0, 1).numpy() for row in readers], sources=sources, logits=z
        )
        for step, (readers, sources, z, _) in found.items()
    }


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    with RunWriter(folder / f"{NAME}.zarr") as writer:
        for step in STEPS:
            writer.append(step, with_statistic(al.capture(model_at(step), IDS, per_token=True), "less", -1))
        writer.log({step: {"loss": 3 - step / 20} for step in range(21)})
    al.save_ablation(al.ablate(model_at(20), IDS), writer.path)
    al.save_run({0: al.capture(gpt2(), IDS)}, folder / "gpt2.zarr")
    diverged = ours("full")
    diverged.layers[1].mlp.norm.weight.data.fill_(torch.nan)
    al.save_run({10: al.capture(diverged, IDS)}, folder / "diverged.zarr")
    RunWriter(folder / "unborn.zarr").close("finished")
    shutil.copytree(folder / "gpt2.zarr", folder / "torn.zarr")
    for chunk in folder.glob("torn.zarr/depth/*/c.0.0.0"):
        chunk.write_bytes(b"torn chunk")
    (folder / "broken.zarr").mkdir()
    (folder / "broken.zarr" / "zarr.json").write_text("{")
    shared = {"study": "tiny", "point": "", "text": "<i>text", "text_digest": "0", "steps": 5, "d_model": 8}
    shared |= {"design": asdict(Design(["standard", "block"], [""], [0, 1], "arm", {}))}
    shared |= dict.fromkeys(("n_layers", "parameters", "tokens", "compute"), 1)
    for (arm, seed), loss in LOSSES.items():
        with RunWriter(folder / f"{arm}-seed{seed}.zarr", {"config": shared | {"arm": arm, "seed": seed}}) as writer:
            writer.log({5: {"held_out_loss": loss}})
    return folder


@pytest.fixture
def filled(site, prepared, visit):
    return shutil.copytree(prepared, site.folder)


def test_the_slider_a_click_and_the_url_give_a_cell_and_its_history(filled, visit, truth):
    page = visit("mixing", run=[NAME, "gpt2"])
    expect(chart(page, "heatmaps")).to_contain_text(f"{NAME} step 20")
    expect(chart(page, "heatmaps").locator(".hm image")).to_have_count(4)
    assert drawn(page, "heatmaps", "z")[-1, 0] == pytest.approx(truth[20].alpha[-1][:, 0].mean(), abs=1e-5)
    assert drawn(page, "heatmaps", "z", 2)[-1] == pytest.approx(1, abs=1e-3)

    page.get_by_role("slider").press("ArrowLeft")
    expect(chart(page, "heatmaps")).to_contain_text("step 10")
    page.get_by_role("radio", name="Alpha").click()
    expect(chart(page, "heatmaps").locator(".hm image")).to_have_count(2)
    click_at(page, "heatmaps", "block.2", "final")
    expect(chart(page, "history")).to_contain_text("reader final · block block.2")

    assert (query(page)["step"], query(page)["show"]) == (["10"], ["alpha"])
    page.reload()
    assert drawn(page, "history", "y") == pytest.approx(
        [truth[step].alpha[-1][:, 2].mean() for step in STEPS], abs=1e-5
    )
    assert drawn(page, "heatmaps", "z")[-1] == pytest.approx(truth[10].alpha[-1].mean(0), abs=1e-5)

    table = pd.read_csv(download(page, "heatmaps", "CSV")).query("reader == 'final'")
    assert table["alpha"].values == pytest.approx(truth[10].alpha[-1].mean(0), abs=1e-5)
    assert set(table["run"]) == {f"'{NAME}"} and set(table["step"]) == {10}
    assert NAME in "".join(ElementTree.parse(download(page, "heatmaps", "SVG")).getroot().itertext())

    page.get_by_role("button", name="Close").click()
    expect(chart(page, "history")).to_have_count(0)
    page.get_by_role("button", name="Play").click()
    expect(chart(page, "heatmaps")).to_contain_text("step 20")
    expect(page.get_by_role("button", name="Play")).to_be_visible()
    assert "step" not in query(page)


def test_every_page_draws_the_good_runs_beside_the_bad(filled, visit, truth):
    chosen = [NAME, "gpt2", "diverged", "unborn", "torn"]
    page = visit("", run=chosen, step=10)
    expect(page.locator(".runs tr", has_text=NAME)).to_contain_text(re.compile(r"blocks of 2.*6\s*20\s*2.0000"))
    expect(page.locator(".runs tr", has_text="gpt2")).to_contain_text("standard")
    expect(page.locator(".st-key-notices")).to_contain_text("broken.zarr is damaged")
    expect(page.locator(".st-key-card-findings")).to_contain_text(re.compile(r"diverged .*mlp\.1"))
    expect(page.locator(".claims")).to_contain_text("sharper pre-MLP readers")
    assert drawn(page, "loss", "y") == pytest.approx(3 - np.arange(21) / 20)
    color = page.locator(".runs tr", has_text=NAME).locator(".dot").evaluate("dot => dot.style.background")

    def expect_its_color(key):
        expect(chart(page, key).locator(".legend .traces", has_text=NAME).locator(".js-line")).to_have_css(
            "stroke", color
        )

    expect_its_color("loss")
    turn_to(page, "Depth mixing")
    expect(page.get_by_role("radio", name="Contribution")).to_be_checked()
    expect(chart(page, "heatmaps")).to_contain_text("not finite")
    expect(page.locator(".st-key-card-heatmaps")).to_contain_text("torn.zarr is damaged")
    assert (query(page)["run"], query(page)["step"]) == (chosen, ["10"])

    turn_to(page, "Dilution and gradients")
    expect_its_color("dynamics")
    page.get_by_role("radio", name="Max").click()
    expect(chart(page, "dynamics")).to_contain_text("block_rms (max)")
    assert drawn(page, "dynamics", "y")[0] == pytest.approx(rms(truth[10].sources[0]).max().item(), rel=1e-5)
    page.get_by_role("radio", name="Depth by step").click()
    expected = [rms(truth[step].sources[0]).max().item() for step in STEPS]
    assert 10 ** drawn(page, "depth-by-step", "z")[0] == pytest.approx(expected, rel=1e-4)

    turn_to(page, "Compare")
    expect_its_color("training")
    newest = [alpha[:, -1].mean() for alpha in truth[10].alpha[1:]]
    assert drawn(page, "profiles", "y")[1:] == pytest.approx(newest, abs=1e-5)
    expect(chart(page, "difference")).to_contain_text(f"{NAME} · step 10 − diverged")

    turn_to(page, "Tokens")
    expect(chart(page, "text").locator(".bartext")).to_have_text(list("<b>$x$%{y}=1"))
    click_at(page, "text", 2.2, 0)
    expect(chart(page, "logit-shares")).to_contain_text("“b” at position 1")
    expect(chart(page, "token-matrix")).to_contain_text("“b” at position 1")
    assert drawn(page, "token-matrix", "z")[-1, 0] == pytest.approx(truth[10].alpha[-1][1, 0], abs=1e-5)
    assert drawn(page, "logit-shares", "y").sum() == pytest.approx(truth[10].logits[0, 1].max().item(), abs=1e-4)
    on_embedding = np.mean([alpha[:, 0].mean() for alpha in truth[20].alpha])
    assert drawn(page, "weight-against-effect", "x")[0] == pytest.approx(on_embedding, abs=1e-5)

    turn_to(page, "Studies")
    expect(page.locator(".results tr", has_text="block")).to_contain_text(re.compile(r"1\.950 .*-0\.150"))
    assert drawn(page, "study-figure", "x") == pytest.approx([2.1, 1.95])
    expect(page.get_by_text("<i>text")).to_be_visible()


def test_a_statistic_that_one_run_has_is_offered_like_rms(filled, visit, truth):
    expected = [rms(truth[step].sources[0]).max().item() - 1 for step in STEPS]
    page = visit("dilution", run=["gpt2", NAME], stat="max")
    page.get_by_role("radio", name="Statistic").click()
    expect(chart(page, "statistic-by-depth")).to_contain_text("output_grad_less (max)")
    assert drawn(page, "statistic-by-depth", "y", 1)[0] == pytest.approx(expected[-1], rel=1e-5)
    visit("dilution", run=["gpt2", NAME], stat="max", show="steps", quantity="output_less")
    assert drawn(page, "depth-by-step", "z")[0] == pytest.approx(expected, rel=1e-5)
    visit("compare", run=["gpt2", NAME], metric="input_less", curve="output_less")
    expect(chart(page, "profiles")).to_contain_text("input_less (median)")
    expect(chart(page, "training")).to_contain_text("output_less (median)")


def test_seeds_are_a_band_and_a_run_may_be_deleted_while_it_is_open(filled, visit):
    page = visit("", run=["standard-seed0", "standard-seed1"], live="off")
    expect(chart(page, "loss")).to_contain_text("standard · 2 seeds")
    assert drawn(page, "loss", "y", 0) == pytest.approx([2.0, 2.2]) and drawn(page, "loss", "y", 1) == pytest.approx(
        2.1
    )
    shutil.rmtree(filled / "standard-seed0.zarr")
    page.get_by_text("Group seeds").click()
    expect(chart(page, "loss")).to_contain_text("standard-seed1")
    assert drawn(page, "loss", "y") == pytest.approx([2.2])


def test_examples_give_way_to_a_live_run_that_grows_unless_paused(site, visit):
    page = visit("mixing")
    expect(page.get_by_text("These are example runs.")).to_be_visible()
    expect(page.get_by_text("attnres-lens demo").first).to_be_visible()
    expect(page.locator(".st-key-run [data-tag]", has_text="gpt2")).to_be_visible()
    expect(chart(page, "heatmaps")).to_contain_text("block-seed0 step 500")
    page.get_by_role("slider").press("Home")  # this step must not stick to the user's own run
    page.wait_for_url(re.compile("step=0"))
    with al.Recorder(model := ours(), site.folder / "mine.zarr", every=1) as rec:
        train(model, rec, [0, 1])
        expect(chart(page, "heatmaps")).to_contain_text("mine step 1")
        expect(page.get_by_text("These are example runs.")).to_have_count(0)
        train(model, rec, [2])
        expect(chart(page, "heatmaps")).to_contain_text("mine step 2")
        page.get_by_text("Refresh live").click()
        page.wait_for_url(re.compile("live=off"))
        settle(page)
        train(model, rec, [3])
        page.wait_for_timeout(7000)  # longer than the folder is left alone between two looks
        expect(page.get_by_role("slider")).to_have_attribute("max", "2")
        page.get_by_role("slider").press("ArrowLeft")
        expect(page.get_by_role("slider")).to_have_attribute("max", "3")
        expect(chart(page, "heatmaps")).to_contain_text("mine step 1")
        turn_to(page, "Overview")
        expect(page.locator(".runs tr", has_text="mine")).to_contain_text("live")


def test_no_page_imports_torch():
    app = Path(__file__).parent.parent.parent / "app"
    modules = ", ".join(["shell", *(f"views.{view.stem}" for view in app.glob("views/[a-z]*.py"))])
    command = [sys.executable, "-c", f"import sys, {modules}; print('torch' in sys.modules)"]
    assert subprocess.run(command, cwd=app, capture_output=True, text=True).stdout == "False\n"
