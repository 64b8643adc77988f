"""The dashboard over many long, deep runs, in Chromium: `python benchmarks/dashboard.py`."""

import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL
from urllib.parse import urlencode

import numpy as np
import psutil
import torch
import tyro
import xarray as xr
from measuring import hardware, ratio
from playwright.sync_api import Browser, Page, sync_playwright

import attnres_lens as al
from attnres_lens.cli import launch
from attnres_lens.models import ModelConfig, Transformer
from attnres_lens.store import RunWriter, find_runs, root

CHECKOUT = Path(__file__).parent.parent
SCHEMES = ("block", "full")
#: The pages with a slider over these runs, and how many of their charts show its step.
PAGES = {"mixing": 1, "dilution": 2, "compare": 2}
BULK = 50
#: A user looks at a step for this long. What one dashboard prepares meanwhile must not slow the other's move.
LOOKING_SECONDS = 2
#: True once everything on the page has been sent anew, every chart is drawn, and enough of them name the step. It
#: knows Streamlit's own charts too, which older checkouts use.
DRAWN = """([text, count]) => {
    if (document.querySelector("[data-stale=true]:not(.st-key-hidden-next-step)")) return false;
    if (document.querySelector("[data-retained], [data-drawing]")) return false;
    const plots = [...document.querySelectorAll("[data-testid=stPlotlyChart], .lens-sheet:not([inert])")];
    return plots.every(plot => plot.querySelector(".main-svg .trace, .main-svg .hm"))
        && plots.filter(plot => plot.textContent.includes(text)).length >= count;
}"""


def write_run(path: Path, residual: str, records: int, losses: int) -> None:
    """Write one real record many times, varied by noise so that it compresses as badly as a real run."""
    model = Transformer(ModelConfig(residual=residual, n_layers=64, block_size=16))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("query"):
                parameter.normal_(std=0.1)
    record, noise = al.capture(model, "A run of 128 sublayers."), np.random.default_rng(0)

    def varied(values: xr.DataArray) -> xr.DataArray:
        if values.dtype.kind != "f":
            return values
        return values * noise.uniform(0.9, 1, values.shape).astype(values.dtype)

    with RunWriter(path, record.attrs) as writer:
        for start in range(0, records, BULK):
            steps = np.arange(start, min(start + BULK, records)) * (losses // records)
            rows = record.expand_dims(step=steps).map(varied, keep_attrs=True)
            writer._table("depth").write(rows.assign(tokens_seen=("step", 1024.0 * steps)), start)
        curve = 2 + 30 / np.sqrt(np.arange(losses) + 70) + noise.normal(0, 0.05, losses)
        writer.log({step: {"loss": value} for step, value in enumerate(curve)})


def fill(folder: Path, runs: int, originals: Path) -> None:
    """Make runs that link to the groups of the originals, under names and settings of their own."""
    for number in range(runs):
        path, original = folder / f"run-{number:03}.zarr", originals / f"{SCHEMES[number % len(SCHEMES)]}.zarr"
        path.mkdir(parents=True)
        for group in ("depth", "scalars"):
            (path / group).symlink_to((original / group).resolve())
        attrs, nodes = root.read_root(original)
        root.commit(path, attrs | {"id": path.name, "created": path.name, "config": {"lr": 1e-4 * (1 + number)}}, nodes)


@dataclass(frozen=True)
class Dashboard:
    """A running server, and a browser's tab for it."""

    page: Page
    url: str
    pid: int


@contextmanager
def served(browser: Browser, checkout: Path, folder: Path) -> Iterator[Dashboard]:
    """Start a checkout's dashboard on its own code, and a new browser profile."""
    port, script = _free_port(), checkout.resolve() / "app" / "dashboard.py"
    command = [sys.executable, "-m", "streamlit", "run", script, f"--server.port={port}", "--", folder.resolve()]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    with (
        browser.new_page(viewport={"width": 1440, "height": 1000}) as page,
        subprocess.Popen(command, cwd=checkout, env=environment, stdout=DEVNULL, stderr=DEVNULL) as server,
    ):
        try:
            page.set_default_timeout(120_000)
            while server.poll() is None and not _listens(port):
                time.sleep(0.02)
            yield Dashboard(page, f"http://{launch.HOST}:{port}", server.pid)
        finally:
            server.kill()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((launch.HOST, 0))
        return probe.getsockname()[1]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((launch.HOST, port)) == 0


def first_chart(browser: Browser, checkout: Path, folder: Path) -> float:
    """Return the seconds from the launch of a server until its first page has a chart."""
    start = time.perf_counter()
    with served(browser, checkout, folder) as dashboard:
        dashboard.page.goto(dashboard.url, wait_until="commit")
        dashboard.page.wait_for_function("document.querySelector('.js-plotly-plot .trace')", polling=20)
        return time.perf_counter() - start


def move(page: Page, key: str, step: int, charts: int) -> float:
    """Return the seconds from a key on the slider until the page is drawn at `step`."""
    start = time.perf_counter()
    page.keyboard.press(key)
    page.wait_for_function(DRAWN, arg=[f"step {step:,}", charts], polling="raf")
    seconds = time.perf_counter() - start
    time.sleep(LOOKING_SECONDS)
    return seconds


def slide(dashboards: list[Dashboard], path: str, runs: list[str], steps: list[int], moves: int) -> None:
    """Time moves to steps that were not shown before, on each dashboard in turn, and print them."""
    for dashboard in dashboards:
        dashboard.page.goto(f"{dashboard.url}/{path}?{urlencode({'run': runs, 'live': 'off'}, doseq=True)}")
        dashboard.page.wait_for_function(DRAWN, arg=[f"step {steps[-1]:,}", PAGES[path]], polling=100)
        dashboard.page.get_by_role("slider").focus()
    time.sleep(LOOKING_SECONDS)
    place = len(steps) - 1
    for kind, key, stride in (("next step", "ArrowLeft", 1), ("jump", "PageDown", round((len(steps) - 1) / 10))):
        seconds: list[list[float]] = [[] for _ in dashboards]
        for _ in range(moves):
            place -= stride
            for own, dashboard in zip(seconds, dashboards, strict=True):
                own.append(move(dashboard.page, key, steps[place], PAGES[path]))
        line = f"  {path}, {kind}: {statistics.median(seconds[0]):.2f} s"
        if len(dashboards) > 1:
            line += (
                f"; the other checkout {statistics.median(seconds[1]):.2f} s, {ratio(seconds[1], seconds[0])} as long"
            )
        print(line, flush=True)


def peak_megabytes(pid: int) -> float:
    """Return the kernel's high-water mark where there is one, and otherwise what is resident now."""
    status = Path(f"/proc/{pid}/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return psutil.Process(pid).memory_info().rss / 1e6


def main(
    against: Path | None = None,
    chosen: tuple[int, ...] = (6, 20),
    pages: tuple[str, ...] = tuple(PAGES),
    runs: int = 20,
    many_runs: int = 200,
    records: int = 1000,
    losses: int = 100_000,
    rounds: int = 3,
    moves: int = 5,
    keep: Path | None = None,
) -> None:
    """Time the first chart and the slider.

    Args:
        against: The folder of another checkout, whose slider is timed side by side with this one's.
        chosen: The numbers of runs with which the slider is timed.
        pages: The pages on which it is.
        runs: How many runs the folder has.
        many_runs: How many a second folder has, whose first chart is compared with that of the first.
        records: Of each run.
        losses: Of each run.
        rounds: How often the first chart is timed: 0, or at least 2.
        moves: How many moves of each kind are timed: 2 to 9.
        keep: A folder in which the runs are left for the next time.
    """
    print(f"{hardware(torch.device('cpu'))}; runs of 128 sublayers, {records:,} records and {losses:,} losses")
    with tempfile.TemporaryDirectory(dir=".") as scratch, sync_playwright() as playwright:
        home = keep or Path(scratch)
        for scheme in SCHEMES:
            if not (home / f"{scheme}.zarr").exists():
                write_run(home / f"{scheme}.zarr", scheme, records, losses)
        folders = {count: home / f"{count}-runs" for count in ((runs, many_runs) if rounds else (runs,))}
        for count, folder in folders.items():
            if not folder.exists():
                fill(folder, count, home)
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        if rounds:
            pairs = [[first_chart(browser, CHECKOUT, folder) for folder in folders.values()] for _ in range(rounds)]
            few, many = (list(seconds) for seconds in zip(*pairs, strict=True))
            print(f"first chart: {statistics.median(few):.2f} s with {runs} runs; {ratio(many, few)} with {many_runs}")
        steps = [number * (losses // records) for number in range(records)]
        for count in chosen:
            print(f"the slider, with {count} runs chosen:")
            with ExitStack() as stack:
                checkouts = [CHECKOUT, against] if against else [CHECKOUT]
                dashboards = [stack.enter_context(served(browser, path, folders[runs])) for path in checkouts]
                for path in pages:
                    slide(dashboards, path, list(find_runs(folders[runs]))[-count:], steps, moves)
                peaks = (f"{peak_megabytes(dashboard.pid):.0f} MB" for dashboard in dashboards)
                print(f"  the server's peak memory: {'; the other checkout '.join(peaks)}")


if __name__ == "__main__":
    tyro.cli(main)
