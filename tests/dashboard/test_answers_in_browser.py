"""What needs Chromium: planted spikes followed from the loss, and a text that is set for the window's width."""

import pytest
from browsing import chart, click_at, drawn, query
from oracles import ours
from playwright.sync_api import expect
from spiking import BAD_BATCH, BAD_TEXT, BAD_UPDATE, CULPRIT, train_with_faults

import attnres_lens as al

pytestmark = pytest.mark.slow


def test_a_click_on_a_spike_opens_its_sublayer_or_its_batch(site, visit):
    _, losses = train_with_faults(site.folder / "mine.zarr")
    peak = max(range(BAD_UPDATE, len(losses)), key=losses.__getitem__)
    page = visit("")
    page.set_viewport_size({"width": 1400, "height": 700})
    assert sorted(drawn(page, "loss", "x", 1)) == [BAD_BATCH, peak]

    click_at(page, "loss", peak, losses[peak])
    expect(page.locator(".st-key-card-spike")).to_contain_text(f"It began in {CULPRIT}")
    expect(page.locator(".st-key-card-spike .lens-note")).to_be_in_viewport(ratio=1)
    assert (query(page)["of"], query(page)["spike"]) == (["mine"], [str(BAD_UPDATE + 1)])
    evidence = f"spike-{BAD_UPDATE + 1}"
    updates = drawn(page, evidence, "customdata", 2)
    steps = drawn(page, evidence, "x", 2).tolist()
    parts = chart(page, evidence).evaluate("plot => plot._fullData[2].y")
    at_fault = dict(zip(parts, updates[:, steps.index(BAD_UPDATE)], strict=True))
    assert max(at_fault, key=at_fault.get) == CULPRIT

    click_at(page, "loss", BAD_BATCH, losses[BAD_BATCH])
    expect(page.locator(".st-key-card-spike")).to_contain_text("It came from the batch")
    expect(page.locator(".st-key-card-batch tbody tr").first).to_contain_text(BAD_TEXT)
    page.get_by_role("button", name="Close").click()
    expect(page.locator(".st-key-card-spike")).to_have_count(0)


def test_tokens_keep_their_size_and_stay_apart_in_a_narrow_window(site, visit):
    words = ["a", "line", "of", "much", "longer", "words", "overflowing"]
    record = al.capture(ours(n_layers=1), list(range(60)), per_token=True, grads=False)
    record["token_text"].values[:] = [f" {word}" for word in words * 9][:60]
    al.save_run({0: record}, site.folder / "text.zarr")
    page = visit("tokens")
    are_apart_and_whole = """() => {
        const texts = [...document.querySelectorAll(".st-key-text .bartext")];
        const boxes = texts.map((text) => text.getBoundingClientRect());
        const sizes = texts.map((text) => text.getScreenCTM().a);
        const covers = (box, before) => before && box.top < before.bottom - 4 && box.left < before.right;
        const overlaps = boxes.some((box, place) => covers(box, boxes[place - 1]));
        return texts.length === 60 && !overlaps && Math.min(...sizes) > 0.9;
    }"""
    for width in (900, 390):
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function(f"document.querySelector('.st-key-text .main-svg')?.clientWidth < {width}")
        page.wait_for_function(are_apart_and_whole, timeout=30_000)
