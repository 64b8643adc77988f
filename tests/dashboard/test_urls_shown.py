"""The dashboard and the commands on runs at a URL, whose password is shown nowhere."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pandas as pd
import pytest
from oracles import ours, tokens
from store.stores import Vault, new_folder
from streamlit.testing.v1 import AppTest

import attnres_lens as al
from attnres_lens.cli import launch, main
from attnres_lens.models.checkpoint import save_checkpoint

pytestmark = pytest.mark.slow

APP = Path(__file__).parent.parent.parent / "app"
IN_PASSWORD = "rd-in-url"


def test_the_dashboard_shows_a_store_and_says_when_it_is_down(monkeypatch):
    folder = new_folder()
    al.save_run({0: al.capture(ours(), tokens())}, f"{folder}/far-away.zarr")
    monkeypatch.setenv("ATTNRES_LENS_RUNS", folder)
    monkeypatch.setattr(sys, "argv", ["dashboard.py"])
    monkeypatch.syspath_prepend(APP)

    def page():
        app = AppTest.from_file(str(APP / "dashboard.py"), default_timeout=60).run()
        assert not app.exception
        return " ".join(str(getattr(element, "proto", "")) for element in [*app.main, *app.sidebar])

    shown = page()
    assert "far-away" in shown and "vault://" in shown and IN_PASSWORD not in shown
    monkeypatch.setattr(Vault, "is_down", True)
    shown = page()
    assert "cannot be read now" in shown and "example runs" not in shown and IN_PASSWORD not in shown


def test_the_server_gets_the_url_outside_its_arguments(monkeypatch):
    folder, start = new_folder(), MagicMock()
    monkeypatch.setattr(subprocess, "Popen", start)
    with launch.dashboard(folder, browser=False):
        assert IN_PASSWORD not in repr(start.call_args.args)
        assert start.call_args.kwargs["env"]["ATTNRES_LENS_RUNS"] == folder


def test_capture_report_and_export_take_a_url(tmp_path, monkeypatch, capsys):
    folder, model = new_folder(), tmp_path / "model"
    monkeypatch.chdir(tmp_path)
    save_checkpoint(ours(), model)
    al.capture_checkpoints(model, tokens(), f"{folder}/series.zarr")
    expected = al.capture(ours(), tokens())["loss"].item()
    assert main(["export", "loss", folder, "-o", "loss.csv"]) == 0
    assert pd.read_csv("loss.csv")["loss"].tolist() == pytest.approx([expected])

    monkeypatch.setenv("ATTNRES_LENS_RUNS", folder)
    assert main(["capture", str(model), "--text=abc"]) == 0
    assert main(["capture", str(model), "--text=abc", f"--out={folder}/named.zarr"]) == 0
    assert list(al.open_runs(folder)) == ["model", "named", "series"]
    assert main(["report"]) == 0
    assert main(["report", "-o", f"{folder}/report.html"]) == 2
    page = Path("report.html").read_text()
    assert "named" in page and IN_PASSWORD not in page + repr(capsys.readouterr())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["loss.csv", "model", "report.html"]
