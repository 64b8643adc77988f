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
        && plots.length && plots.every(it => it.querySelector(".main-svg .trace, .main-svg .hm"))
        && plots[0].textContent.includes(text);
}"""


def write_run(path: Path, residual: str, records: int, losses: int) -> None:
    """One real record, varied by noise so that it compresses as badly as a real run."""
    model = Transformer(ModelConfig(residual=residual, n_layers=64, block_size=16))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("query"):
                parameter.normal_(std=0.1)
    record, noise = al.capture(model, "A run of 128 sublayers."), np.random.default_rng(0)
    with RunWriter(path, record.attrs) as writer:
        for start in range(0, records, BULK):
            steps = np.arange(start, min(start + BULK, records)) * (losses // records)
            rows = record.expand_dims(step=steps).map(
                lambda it: it * noise.uniform(0.9, 1, it.shape).astype(it.dtype) if it.dtype.kind == "f" else it, True
            )
            writer._table("depth").write(rows.assign(tokens_seen=("step", 1024.0 * steps)), start)
        curve = 2 + 30 / np.sqrt(np.arange(losses) + 70) + noise.normal(0, 0.05, losses)
        writer.log({step: {"loss": value} for step, value in enumerate(curve)})


def fill(folder: Path, runs: int, records: int, losses: int) -> None:
    """One run of each scheme is written. The others link to its files, under a name and settings of their own."""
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
    """A new server and a new browser profile: the page, the seconds from launch to its first chart, and the process."""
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
    """Seconds from a key on the slider until the page is drawn anew, each time at a step that was not shown before."""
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
    """The kernel's high-water mark where there is one; otherwise what is resident now."""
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
    """`keep` is a folder in which the runs are left for the next time."""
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
        cases = {"trivial": (trivial, "")} | {name: (APP / "dashboard.py", it) for name, it in views.items()}
        first: dict[str, list[float]] = {name: [] for name in cases}
        for index in range(rounds):
            for name in np.roll(list(cases), index):
                with served(browser, cases[name][0], folder, cases[name][1]) as (_, seconds, _):
                    first[name].append(seconds)
        if rounds:
            print(f"first chart of a trivial page: {statistics.median(first['trivial']):.2f} s")
        for view, query in views.items():
            print(f"{view}:" + (f"\n  first chart: {ratio(first[view], first['trivial'])} of that" if rounds else ""))
            steps = [it * (losses // records) for it in range(records)]
            with served(browser, APP / "dashboard.py", folder, query) as (page, _, pid):
                page.wait_for_function(DRAWN, arg="")
                for name in PAGES:
                    seconds = slide(page, name, steps[-moves - 1 :])
                    steps = steps[:-moves]
                    print(f"  slider on {name}: {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s")
                print(f"  the server's peak memory: {peak_megabytes(pid):.0f} MB")


if __name__ == "__main__":
    tyro.cli(main)
