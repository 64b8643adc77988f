"""The real dashboard, in Chromium."""

import re
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

import psutil
import pytest
from oracles import gpt2, ours, tokens
from playwright.sync_api import expect
from test_recorder import train

import attnres_lens as al
from attnres_lens import launch

NAME = "![x](y) <b>$z$ %{y}"
HEATMAPS = ".st-key-heatmaps:not([data-retained])"  # Streamlit keeps the old chart until the new one is drawn
CELLS = f"{HEATMAPS} .hm image"
expect.set_options(timeout=30_000)


@contextmanager
def opened(chromium, folder):
    with socket.socket() as probe:
        probe.bind((launch.HOST, 0))
        port = probe.getsockname()[1]
    with (
        launch.dashboard(folder, port, browser=False) as server,
        chromium.new_page(viewport={"width": 1400, "height": 1000}) as page,
    ):
        assert launch.wait_until_up(server, port)
        hosts = set()
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        page.goto(f"http://{launch.HOST}:{port}")
        yield page
        expect(page.get_by_test_id("stException")).to_have_count(0)
        assert hosts - {None} == {launch.HOST}
        assert {it.laddr.ip for it in psutil.Process(server.pid).net_connections()} == {launch.HOST}


def first_cell(page):
    """The weight of the embedding in the final reader of the first run, as plotly holds it."""
    return page.locator(f"{HEATMAPS} .js-plotly-plot").evaluate("plot => plot.calcdata[0][0].z.at(-1)[0]")


def test_runs_are_drawn_side_by_side_and_the_slider_moves_through_steps(chromium, tmp_path):
    records = {10 * n: al.capture(ours(seed=n), tokens()) for n in range(3)}
    al.save_run(records, tmp_path / "block.zarr")
    al.save_run({0: al.capture(gpt2(), tokens())}, tmp_path / f"{NAME}.zarr")
    (tmp_path / "broken.zarr").mkdir()
    (tmp_path / "broken.zarr" / "zarr.json").write_text("{")

    with opened(chromium, tmp_path) as page:
        expect(page.locator(CELLS)).to_have_count(4)
        expect(page.locator(CELLS).first).to_have_attribute("href", re.compile("^data:image/png"))
        expect(page.locator(".js-plotly-plot")).to_have_count(4)
        expect(page.locator(HEATMAPS)).to_contain_text(f"{NAME} · pre-MLP")
        expect(page.locator(".st-key-dilution")).to_contain_text("relative depth")
        expect(page.get_by_text(re.compile("broken.zarr is damaged"))).to_be_visible()
        assert first_cell(page) == pytest.approx(float(records[20]["mixing"][-1, 0]))

        page.get_by_role("slider").press("ArrowLeft")
        expect(page.locator(HEATMAPS)).to_contain_text("block · step 10")
        assert first_cell(page) == pytest.approx(float(records[10]["mixing"][-1, 0]))

        page.get_by_text("Alpha", exact=True).click()
        expect(page.locator(CELLS)).to_have_count(2)
        expect(page.locator(HEATMAPS)).to_contain_text("block.3")


def test_an_empty_folder_says_what_to_type_and_a_live_run_grows(chromium, tmp_path):
    with opened(chromium, tmp_path / "runs") as page:
        expect(page.get_by_text("attnres-lens demo")).to_be_visible()
        with al.Recorder(model := ours(), tmp_path / "runs" / "live.zarr", every=1) as rec:
            for steps in ([0], [1, 2], [3]):
                train(model, rec, steps)
                expect(page.locator(HEATMAPS)).to_contain_text(f"live · step {steps[-1]}")
            page.get_by_role("slider").press("ArrowLeft")
            expect(page.locator(HEATMAPS)).to_contain_text("live · step 2")
            train(model, rec, [4])
            expect(page.get_by_role("slider")).to_have_attribute("max", "4")
            expect(page.locator(HEATMAPS)).to_contain_text("live · step 2")
