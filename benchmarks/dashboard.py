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
from contextlib import contextmanager
from pathlib import Path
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

APP = Path(__file__).parent.parent / "app"
TRIVIAL = "import plotly.graph_objects as go, streamlit as st\nst.plotly_chart(go.Figure(go.Scatter(y=[1, 3, 2])))"
SCHEMES = ("block", "full")
#: Those with a slider over these runs, and their first card.
PAGES = {"Depth mixing": "heatmaps", "Dilution and gradients": "dynamics", "Compare": "profiles"}
BULK = 50
#: True once the script has ended, and every chart on the page is drawn and says this.
DRAWN = """text => {
    const plots = [...document.querySelectorAll("[data-testid=stPlotlyChart]")];
    return document.querySelector("[data-test-script-state=notRunning]") && !document.querySelector("[data-retained]")
        && plots.length && plots.every(plot => plot.querySelector(".main-svg .trace, .main-svg .hm"))
        && plots[0].textContent.includes(text);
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


def fill(folder: Path, runs: int, records: int, losses: int) -> None:
    """Write one run of each scheme. The others link to its files, under a name and settings of their own."""
    for number in range(runs):
        path, scheme = folder / f"run-{number:02}.zarr", number % len(SCHEMES)
        if number == scheme:
            write_run(path, SCHEMES[scheme], records, losses)
        else:
            shutil.copytree(folder / f"run-{scheme:02}.zarr", path, copy_function=os.link)
        attrs, nodes = root.read_root(path)
        root.commit(path, attrs | {"id": path.name, "created": path.name, "config": {"lr": 1e-4 * (1 + number)}}, nodes)


@contextmanager
def served(browser: Browser, script: Path, folder: Path, query: str = "") -> Iterator[tuple[Page, float, int]]:
    """Start a server and a browser profile. Yield the page, the seconds to its first chart, and the process id."""
    port = _free_port()
    command = [sys.executable, "-m", "streamlit", "run", script, f"--server.port={port}", "--", folder]
    with browser.new_page(viewport={"width": 1440, "height": 1000}) as page:
        page.set_default_timeout(60_000)
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None and not _listens(port):
                    time.sleep(0.02)
                page.goto(f"http://{launch.HOST}:{port}/?{query}", wait_until="commit")
                page.wait_for_function("document.querySelector('.js-plotly-plot .trace')", polling=20)
                yield page, time.perf_counter() - start, server.pid
            finally:
                server.kill()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((launch.HOST, 0))
        return probe.getsockname()[1]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((launch.HOST, port)) == 0


def slide(page: Page, name: str, steps: list[int]) -> list[float]:
    """Return the seconds from each key on the slider until the page is drawn, at steps that were not shown before."""
    page.get_by_role("link", name=name).click()
    page.locator(f".st-key-card-{PAGES[name]}").wait_for()
    page.wait_for_function(DRAWN, arg=f"step {steps.pop():,}", polling=20)
    page.get_by_role("slider").focus()
    seconds = []
    for step in reversed(steps):
        time.sleep(0.3)
        start = time.perf_counter()
        page.keyboard.press("ArrowLeft")
        page.wait_for_function(DRAWN, arg=f"step {step:,}", polling=20)
        seconds.append(time.perf_counter() - start)
    return seconds


def peak_megabytes(pid: int) -> float:
    """Return the kernel's high-water mark where there is one, and otherwise what is resident now."""
    status = Path(f"/proc/{pid}/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return psutil.Process(pid).memory_info().rss / 1e6


def main(
    runs: int = 20,
    records: int = 1000,
    losses: int = 100_000,
    rounds: int = 5,
    moves: int = 7,
    keep: Path | None = None,
) -> None:
    """Time the first chart and the slider. `keep` is a folder in which the runs are left for the next time."""
    print(f"{hardware(torch.device('cpu'))}; {runs} runs of 128 sublayers, {records:,} records and {losses:,} losses")
    with (
        tempfile.TemporaryDirectory(dir=".") as scratch,
        sync_playwright() as playwright,
    ):
        folder, trivial = keep or Path(scratch, "runs"), Path(scratch, "trivial.py")
        if not folder.exists():
            fill(folder, runs, records, losses)
        trivial.write_text(TRIVIAL)
        shutil.copytree(APP / ".streamlit", Path(scratch, ".streamlit"))
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        views = {"as it opens": "", "all runs chosen": urlencode({"run": list(find_runs(folder))}, True)}
        cases = {"trivial": (trivial, "")} | {name: (APP / "dashboard.py", query) for name, query in views.items()}
        first: dict[str, list[float]] = {name: [] for name in cases}
        for index in range(rounds):
            for name in np.roll(list(cases), index):
                with served(browser, cases[name][0], folder, cases[name][1]) as (_, seconds, _):
                    first[name].append(seconds)
        if rounds:
            print(f"first chart of a trivial page: {statistics.median(first['trivial']):.2f} s")
        for view, query in views.items():
            print(f"{view}:" + (f"\n  first chart: {ratio(first[view], first['trivial'])} of that" if rounds else ""))
            steps = [number * (losses // records) for number in range(records)]
            with served(browser, APP / "dashboard.py", folder, query) as (page, _, pid):
                page.wait_for_function(DRAWN, arg="")
                for name in PAGES:
                    seconds = slide(page, name, steps[-moves - 1 :])
                    steps = steps[:-moves]
                    print(f"  slider on {name}: {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s")
                print(f"  the server's peak memory: {peak_megabytes(pid):.0f} MB")


if __name__ == "__main__":
    tyro.cli(main)
