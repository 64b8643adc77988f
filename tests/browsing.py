"""Using the dashboard in a browser, and reading what it has drawn."""

from urllib.parse import parse_qs, urlsplit

import numpy as np
from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def settle(page):
    """The script has ended, with no traceback and no markup from a name."""
    expect(page.locator("[data-test-script-state=notRunning]")).to_be_attached()
    expect(page.locator("[data-drawing], [data-filling]")).to_have_count(0)
    assert page.get_by_test_id("stException").all_inner_texts() == []
    assert page.locator(".katex, img[src$='y']").count() == 0


def chart(page, key):
    return page.locator(f".st-key-{key} .js-plotly-plot:not([inert])")


def drawn(page, key, field, trace=0):
    """A trace's values, as plotly holds them."""
    expect(chart(page, key).locator(".main-svg").first).to_be_attached()
    script = f"plot => Array.from(plot._fullData[{trace}].{field}, row => row.length >= 0 ? Array.from(row) : row)"
    return np.array(chart(page, key).evaluate(script), float)


def click_at(page, key, x, y):
    """With the mouse, at these data coordinates of the first panel. It moves until it presses, as a quick hand does."""
    settle(page)
    script = """(plot, [x, y]) => {
        const { xaxis, yaxis } = plot._fullLayout;
        return { x: xaxis._offset + xaxis.d2p(x), y: yaxis._offset + yaxis.d2p(y) };
    }"""
    spot = chart(page, key).evaluate(script, [x, y])
    chart(page, key).hover(position=spot)
    box = chart(page, key).bounding_box()
    left, top = box["x"] + spot["x"], box["y"] + spot["y"]
    page.mouse.move(left + 1, top)
    page.mouse.click(left, top, delay=60)


def turn_to(page, title):
    settle(page)
    page.get_by_role("link", name=title).click()


def query(page):
    return parse_qs(urlsplit(page.url).query)


def download(page, key, kind):
    """Press a chart's "CSV" or "SVG" button, and return the path of the file."""
    with page.expect_download() as event:
        page.locator(f".st-key-{key} button.{kind.lower()}").click()
    return event.value.path()
