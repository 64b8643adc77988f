"""What must outlast a refresh, a move of the slider, the Back button, and runs that come and go."""

import base64
import json
import os
import re
import shutil
import time
from itertools import pairwise

import pytest
from browsing import chart, download, drawn, query, settle, turn_to
from oracles import ours, tokens
from playwright.sync_api import expect
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

import attnres_lens as al
from attnres_lens.store import RunWriter

pytestmark = pytest.mark.slow

SWEEP = "sweep-of-the-learning-rate-on-a-small-corpus-lr-{}-with-warmup-and-cosine-decay"


@pytest.fixture(scope="module")
def record():
    return al.capture(ours(), tokens())


@pytest.fixture
def add_run(site, visit, record):
    def add(name, steps=(0, 10, 20), **config):
        with RunWriter(site.folder / f"{name}.zarr", {"config": config}) as writer:
            for step in steps:
                writer.append(step, record)
            writer.log(falling_losses(steps[0], steps[-1]))
        return writer.path

    return add


def falling_losses(first, last):
    return {step: {"loss": 3 - step / 50} for step in range(first, last + 1)}


def ranges(page, key):
    return chart(page, key).evaluate("plot => [plot._fullLayout.xaxis.range, plot._fullLayout.yaxis.range]")


def zoom_in(page, key):
    """Drag a box in the first panel, and return the ranges that it gives."""
    settle(page)
    before, panel = ranges(page, key), chart(page, key).locator(".nsewdrag").first
    panel.drag_to(panel, source_position={"x": 40, "y": 40}, target_position={"x": 160, "y": 150}, steps=4, force=True)
    after = ranges(page, key)
    assert after[0] != before[0] and after[1] != before[1]
    return after


def test_a_zoom_a_hidden_line_and_the_scroll_outlast_a_live_refresh_and_a_move(site, add_run, visit, record):
    add_run("done")
    with RunWriter(site.folder / "growing.zarr") as writer:
        for step in (0, 20):
            writer.append(step, record)
        writer.log(falling_losses(0, 20))
        writer.commit()
        page = visit("dilution")
        page.set_viewport_size({"width": 1400, "height": 800})
        entry = chart(page, "dynamics").locator(".legend .traces", has_text="done")
        entry.locator(".legendtoggle").click()
        expect(entry).to_have_css("opacity", "0.5")
        zoomed = zoom_in(page, "dynamics")
        main = page.get_by_test_id("stMain")
        main.evaluate("main => main.scrollTo(0, 60)")

        writer.log(falling_losses(21, 40))  # which changes the range that the loss's axis has of its own
        writer.append(40, record)
        writer.commit()
        expect(chart(page, "dynamics")).to_contain_text("growing · step 40")
    assert ranges(page, "dynamics") == zoomed
    assert main.evaluate("main => main.scrollTop") == 60

    frames = []
    session = site.context.new_cdp_session(page)
    session.on("Network.webSocketFrameReceived", lambda event: frames.append(event["response"]["payloadData"]))
    session.send("Network.enable")
    page.get_by_role("slider").press("ArrowLeft")
    expect(chart(page, "dynamics")).to_contain_text("growing · step 20")
    assert ranges(page, "dynamics") == zoomed
    expect(entry).to_have_css("opacity", "0.5")
    expect(chart(page, "dynamics").locator(".subplot.xy .scatterlayer .trace")).to_have_count(1)
    sent = b"".join(map(base64.b64decode, frames))
    assert b"%{text}" in sent
    assert b"step %{x:,}" not in sent  # the hover text of the losses, which have not changed

    chart(page, "dynamics").get_by_label("Reset axes").click()
    page.wait_for_function("document.querySelector('.lens-sheet:not([inert])')._fullLayout.xaxis.range[1] >= 40")


def test_a_step_that_was_drawn_ahead_is_shown_only_if_it_is_the_one_asked_for(site, visit, record):
    with RunWriter(site.folder / "mine.zarr") as writer:
        for step in range(0, 70, 10):
            writer.append(step, record.assign(input_rms=record["input_rms"] * (1 + step / 100)))
    page = visit("compare", metric="input_rms", curve="")
    ahead = page.locator(".st-key-profiles .lens-sheet[inert]")

    def move(key, step, next_step):
        settle(page)
        page.get_by_role("slider").press(key)
        expect(chart(page, "profiles")).to_contain_text(f"mine · step {step}")
        expected = record["input_rms"].sel(stat="median").values * (1 + step / 100)
        assert drawn(page, "profiles", "y") == pytest.approx(expected)
        expect(ahead).to_contain_text(f"mine · step {next_step}")
        expect(ahead).not_to_be_visible()

    expect(chart(page, "profiles")).to_contain_text("mine · step 60")
    move("ArrowLeft", 50, next_step=40)
    sheet = ahead.element_handle()
    sheet.evaluate("plot => plot.once('plotly_react', () => { plot.isRedrawn = true; })")
    move("ArrowLeft", 40, next_step=30)
    assert sheet.evaluate("plot => !plot.inert && !plot.isRedrawn")

    zoomed = zoom_in(page, "profiles")  # which the sheet of step 30 does not have
    page.mouse.move(0, 0)
    for step in (30, 20):
        move("ArrowLeft", step, next_step=step - 10)
        assert ranges(page, "profiles") == zoomed
    move("ArrowRight", 30, next_step=40)
    page.get_by_role("button", name="Reset zoom").click()
    expect(page.get_by_role("button", name="Reset zoom")).to_have_count(0)
    move("ArrowRight", 40, next_step=50)
    assert ranges(page, "profiles") != zoomed


def test_a_timer_that_overtakes_a_slow_answer_does_not_undo_a_choice(site, add_run, visit, record):
    path, page = add_run("mine"), visit("")
    held, requests, sockets = [], [], []

    def delay(browser):
        server = browser.connect_to_server()
        sockets.append(browser)
        server.on_message(lambda message: held.append(message) if is_slow else browser.send(message))
        browser.on_message(lambda message: (requests.append(message), server.send(message)))

    def wait_for_two_requests():
        requests.clear()
        for _ in range(300):
            page.wait_for_timeout(100)
            if len(requests) >= 2:
                return
        pytest.fail("The page's timer has stopped.")

    is_slow = False
    page.route_web_socket(re.compile("_stcore/stream"), delay)
    visit("mixing", show="contribution")
    expect(chart(page, "heatmaps")).to_contain_text("step 20")
    settle(page)
    is_slow = True
    page.get_by_role("radio", name="Alpha").click()  # which also changes the default of another control
    wait_for_two_requests()
    with RunWriter(path, resume=True) as writer:
        writer.append(30, record)
    wait_for_two_requests()
    is_slow = False
    for message in held:
        sockets[-1].send(message)

    expect(chart(page, "heatmaps")).to_contain_text("step 30")
    expect(page.get_by_role("radio", name="Alpha")).to_be_checked()
    assert query(page) == {"run": ["mine"], "show": ["alpha"]}
    written = {ForwardMsg.FromString(message).page_info_changed.query_string for message in held}
    assert written == {"", "run=mine&show=alpha"}


#: Notes where Streamlit puts the components' scripts, so that a test can call them as it does.
NOTE_SCRIPTS = """
const makeUrl = URL.createObjectURL;
window.scripts = [];
URL.createObjectURL = (blob) => { const url = makeUrl(blob); scripts.push({ blob, url }); return url; };
"""
#: Calls a component from two elements. The second is removed before its call if `goesFirst`, and otherwise after it.
CALL_WITH_A_TWIN = """async ([name, newer, older, goesFirst]) => {
  const texts = await Promise.all(scripts.map(({ blob }) => blob.text()));
  const script = await import(scripts[texts.findIndex((text) => text.includes(`sourceURL=st-bidi-${name}-`))].url);
  const [stays, twin] = ["stays", "twin"].map((id) => Object.assign(document.createElement("div"), { id }));
  document.body.append(stays, twin);
  await script.default({ data: newer, parentElement: stays, setTriggerValue() {} });
  if (goesFirst) twin.remove();
  const cleanUp = await script.default({ data: older, parentElement: twin, setTriggerValue() {} });
  twin.remove();
  cleanUp?.();
}"""


def chart_saying(text):
    layout = json.dumps({"height": 200, "margin": dict.fromkeys("lrtb", 40), "title": {"text": text}})
    return {"show": {"key": "twinned", "digests": [text], "fresh": {text: layout}}}


def table_saying(text):
    rows = [{"name": text, "cells": {"run": {"text": text}}}]
    return {"columns": ["run"], "rows": rows, "chosen": [], "is_filling": False}


@pytest.mark.parametrize("goes_first", [True, False])
@pytest.mark.parametrize(("name", "saying"), [("chart", chart_saying), ("run_table", table_saying)])
def test_a_component_stays_when_streamlit_calls_a_passing_twin_of_it_last(add_run, visit, name, saying, goes_first):
    add_run("mine")
    page = visit("", live="off")
    page.add_init_script(NOTE_SCRIPTS)
    page.reload()
    drawn(page, "loss", "y")
    settle(page)
    page.evaluate(CALL_WITH_A_TWIN, [name, saying("newer"), saying("older"), goes_first])
    expect(page.locator("#stays")).to_contain_text("newer")
    expect(page.locator("#stays")).not_to_contain_text("older")


def test_a_zoom_says_that_it_is_there_and_does_not_pass_to_another_quantity(add_run, visit):
    add_run("one")
    add_run("other", lr=1)
    page = visit("compare", metric=["locality", "look_back"], curve="")
    reset = page.get_by_role("button", name="Reset zoom")
    chart(page, "profiles").locator(".legend .traces", has_text="other").locator(".legendtoggle").click()
    expect(chart(page, "profiles").locator(".legend .traces", has_text="other")).to_have_css("opacity", "0.5")
    whole_depth, _ = ranges(page, "profiles")
    expect(reset).to_have_count(0)
    zoom_in(page, "profiles")
    expect(reset).to_be_visible()

    page.locator(".st-key-metric [data-tag]", has_text="locality").get_by_role("button").click()
    expect(chart(page, "profiles")).not_to_contain_text("Locality")
    expect(reset).to_have_count(0)
    first, last = ranges(page, "profiles")[0]
    assert (first, last) == pytest.approx(whole_depth, abs=0.5)

    page.locator(".st-key-run [data-tag]", has_text="one").get_by_role("button").click()
    expect(chart(page, "profiles")).not_to_contain_text("one ·")
    expect(chart(page, "profiles").locator(".legend .traces", has_text="other")).to_have_css("opacity", "1")


def test_a_figure_saved_in_the_dark_theme_can_be_read_on_white(add_run, visit):
    add_run("mine")
    page = visit("mixing")
    page.emulate_media(color_scheme="dark")
    page.reload()
    drawn(page, "heatmaps", "z")
    inks = re.findall(r"<text[^>]*fill: rgb\((\d+), (\d+), (\d+)\)", download(page, "heatmaps", "SVG").read_text())
    assert inks and all(90 < int(channel) < 160 for ink in inks for channel in ink)


def test_back_returns_to_the_view_on_the_page_before(add_run, visit):
    add_run("mine", steps=range(0, 120, 10))
    page = visit("dilution", step=10)
    page.wait_for_url(re.compile("run=mine"))
    entries = page.evaluate("history.length")
    for choice in ("Max", "Linear"):
        page.get_by_role("radio", name=choice).click()
        page.wait_for_url(re.compile(choice.lower()))
    view = page.url
    page.get_by_role("link", name="Depth mixing").click()
    expect(chart(page, "heatmaps")).to_contain_text("step 10")
    assert query(page) == {"run": ["mine"], "step": ["10"], "show": ["contribution"]}
    assert page.evaluate("history.length") == entries + 3

    page.go_back()
    expect(chart(page, "dynamics")).to_contain_text("block_rms (max)")
    expect(page.get_by_role("radio", name="Linear")).to_be_checked()
    assert page.url == view
    page.go_back()
    expect(page.get_by_role("radio", name="Log", exact=True)).to_be_checked()
    page.go_forward()
    expect(page.get_by_role("radio", name="Linear")).to_be_checked()
    page.go_forward()
    expect(chart(page, "heatmaps")).to_contain_text("step 10")
    assert page.evaluate("history.length") == entries + 3

    page.get_by_role("button", name="Play").click()
    page.get_by_role("button", name="Pause").wait_for()
    page.get_by_role("link", name="Dilution and gradients").click()
    expect(page.get_by_role("radio", name="Max")).to_be_checked()  # as that page was left
    settle(page)
    assert page.get_by_role("button", name="Pause").count() == 0
    assert "step" in query(page)  # a playback that had gone on to its end would have taken it out
    assert page.evaluate("history.length") == entries + 4


def test_a_link_shows_the_same_runs_after_others_come_and_says_which_are_gone(add_run, visit):
    first = add_run("first")
    second = add_run("second")
    page = visit("mixing")
    page.wait_for_url(re.compile("run=first&run=second$"))
    expect(page.get_by_role("radio", name="Mixing")).to_be_checked()
    link = page.url
    add_run("late", steps=(15, 20))
    page.wait_for_url(re.compile("run=late"))  # the page that is open goes on to show new runs
    page.get_by_role("slider").press("Home")
    expect(page.locator(".st-key-card-heatmaps")).to_contain_text("late begins at step 15")
    expect(chart(page, "heatmaps")).not_to_contain_text("late")

    page.goto(link + "&live=off")
    expect(chart(page, "heatmaps").locator(".annotation-text", has_text="step 20")).to_have_count(2)
    expect(chart(page, "heatmaps")).not_to_contain_text("late")
    settle(page)
    shutil.rmtree(first)
    page.get_by_role("button", name="CSV").click()
    notices = page.locator(".st-key-notices")
    expect(notices).to_contain_text(re.compile(r"The CSV could not be made.*first\.zarr"))
    expect(notices).to_contain_text("first is not in this folder.")
    assert download(page, "heatmaps", "CSV").read_text().count('"first"') == 0

    shutil.rmtree(second)
    page.reload()
    expect(notices).to_contain_text(re.compile("first, second are not in this folder.*newest runs are shown instead"))
    expect(chart(page, "heatmaps")).to_contain_text("late")


def test_a_run_that_stops_writing_turns_silent_on_the_open_page(site, add_run, visit):
    root = add_run("killed") / "zarr.json"
    content = json.loads(root.read_text())
    content["attributes"]["state"] = "running"
    root.write_text(json.dumps(content))
    page = visit("")
    row = page.locator(".runs tr", has_text="killed")
    expect(row).to_contain_text("live")
    settle(page)
    almost = time.time() - 15 * 60 + 8
    os.utime(root, (almost, almost))
    page.get_by_text("Group seeds").click()  # the page now knows of that last write, and no file changes again
    page.wait_for_url(re.compile("seeds=off"))
    expect(row).to_contain_text("silent for 15 min")


def test_a_sweep_is_sorted_filtered_chosen_and_told_apart(add_run, visit):
    rates = ("0.01", "3e-4", "0.002")
    for rate in rates:
        add_run(SWEEP.format(rate), steps=(0, 10), lr=float(rate))
    page = visit("")
    names = page.locator(".runs tbody label")
    page.get_by_role("button", name="Sort by lr").click()
    expect(names).to_have_text(["…lr-3e-4…", "…lr-0.002…", "…lr-0.01…"])
    page.get_by_role("button", name="Sort by lr").click()
    page.get_by_label("Filter the runs").fill("cosine lr=2e-3")
    expect(names).to_have_text(["…lr-0.002…"])
    page.get_by_role("button", name="Choose only these").click()
    expect(page.locator(".st-key-run [data-tag]")).to_have_text(["…lr-0.002…"])
    page.get_by_label("Filter the runs").fill("")
    expect(names).to_have_text(["…lr-0.01…", "…lr-0.002…", "…lr-3e-4…"])
    page.get_by_role("checkbox", name=SWEEP.format("3e-4")).check()
    expect(chart(page, "loss").locator(".legendtext")).to_have_text(["…lr-0.002…", "…lr-3e-4…"])
    assert query(page)["run"] == [SWEEP.format("0.002"), SWEEP.format("3e-4")]
    assert drawn(page, "loss", "y") == pytest.approx([3 - step / 50 for step in range(11)])

    turn_to(page, "Depth mixing")
    expect(chart(page, "heatmaps")).to_contain_text(re.compile("…lr-0.002….*…lr-3e-4…"))
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.querySelector('.js-plotly-plot')._fullLayout.width < 390")
    script = "panels => panels.map(panel => panel.getBoundingClientRect().toJSON())"
    boxes = chart(page, "heatmaps").locator(".nsewdrag").evaluate_all(script)
    assert len(boxes) == 4 and all(box["width"] > 230 for box in boxes)
    boxes.sort(key=lambda box: box["top"])
    assert all(upper["bottom"] + 50 < lower["top"] for upper, lower in pairwise(boxes))
