"""Use an installed `attnres-lens` as a stranger would, outside the checkout: `installed.py PATH_OF_THE_COMMAND`."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Error, Page, expect, sync_playwright

SECONDS = 300  # nothing in the new environment is compiled yet, so its first imports are slow


@contextmanager
def served(page: Page, *arguments: str) -> Iterator[None]:
    """Run the command with `arguments` in an empty folder, and keep its dashboard open in `page` for the block."""
    command = [sys.argv[1], *arguments, "--no-browser"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            (url,) = re.findall(r"http://\S+", server.stdout.readline())  # type: ignore[union-attr]
            for _ in range(SECONDS):
                try:
                    page.goto(url)
                    break
                except Error:
                    page.wait_for_timeout(1000)
            yield
            expect(page.get_by_test_id("stException")).to_have_count(0)
        finally:
            server.terminate()


with sync_playwright() as playwright:
    expect.set_options(timeout=1000 * SECONDS)
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
    )
    for command, run_name in {("dashboard",): "gpt2|standard", ("demo", "--steps=4"): "demo-full"}.items():
        with browser.new_page() as page, served(page, *command):
            figures = page.locator(".js-plotly-plot", has_text=re.compile(run_name))
            expect(figures.first).to_be_visible()
        print(f"attnres-lens {command[0]} draws its runs.")
