import csv
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from oracles import next_token_loss, ours, tokens

import attnres_lens as al
from attnres_lens.cli import main
from attnres_lens.reporting import export, report, to_csv
from attnres_lens.store import RunWriter

NAMES = ["<b>$x$ %{y}", "=1+1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("runs"), tokens()
    ids[0, 0] = ord("=")
    for name, residual in zip(NAMES, ("block", "standard"), strict=True):
        with RunWriter(folder / f"{name}.zarr") as writer:
            for step in (0, 10):
                model = ours(residual, seed=step)
                if residual == "block" and step:
                    list(model.layers[1].mlp.fn.parameters())[-1].data.mul_(1e-6)
                writer.append(step, al.capture(model, ids, per_token=True))
            writer.log({step: {"val/loss": 3 - step / 10} for step in range(11)})
    return folder


@pytest.mark.slow
def test_the_report_opens_offline_with_its_findings_and_figures(folder, tmp_path, chromium):
    assert main(["report", str(folder), "-o", str(tmp_path / "new" / "r.html")]) == 0
    context = chromium.new_context(offline=True)
    page, requests, errors = context.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.goto((tmp_path / "new" / "r.html").as_uri())
    assert page.locator(".figure:has(.main-svg)").count() == page.locator(".figure").count() == 13
    assert page.locator("#runs td:first-child").all_text_contents() == NAMES
    assert f"{NAMES[0]}: Nothing reads mlp.1 at step 10" in page.locator("#findings").inner_text()
    assert "By val/loss" in page.locator("#scorecard").inner_text()
    assert f"{NAMES[0]} · step 10" in page.locator(".legendtext").all_text_contents()
    drawn = page.locator("section:has(h2:text-is('Depth mixing')) .figure").evaluate("it => [...it._fullData[0].z[3]]")
    np.testing.assert_allclose(drawn, al.open_runs(folder)[NAMES[0]]["depth"]["mixing"][-1, -1])
    assert errors == [] and [url for url in requests if not url.startswith(("data:", "blob:"))] == [page.url]
    context.close()


@pytest.mark.slow
def test_a_report_of_odd_runs_keeps_their_text_out_of_its_markup(tmp_path):
    broken = ours("full", n_layers=2)
    broken.embed.weight.data.fill_(np.nan)
    runs = {"</script><i>": al.capture(broken, tokens()), "no gradients": al.capture(ours(), "Other", grads=False)}
    page = report(runs | {"empty": xr.DataTree()}, tmp_path / "r.html").read_text(encoding="utf-8")
    assert "</script><i>" not in page and "&lt;/script&gt;&lt;i&gt;" in page
    assert "began in the output of embed" in page and "on different text" in page and "no record" in page


@pytest.mark.slow
def test_an_export_has_a_row_for_every_value(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("attnres_lens.reporting.tables.ROWS_AT_ONCE", 50)
    assert main(["export", "mixing", str(folder), "-o", str(tmp_path / "m.csv")]) == 0
    table, runs = pd.read_csv(tmp_path / "m.csv"), al.open_runs(folder)
    assert list(table) == ["run", "step", "reader", "source", "mixing"]
    assert table["run"].unique().tolist() == [NAMES[0], "'=1+1"]
    np.testing.assert_allclose(table["mixing"], np.ravel([run["depth"]["mixing"] for run in runs.values()]), rtol=1e-12)
    assert table.iloc[49 + 7 + 1, 1:4].tolist() == [10, "mlp.0", "attn.0"]

    metric = pd.read_csv(export(runs, "locality", tmp_path / "m.csv", step=4))
    assert set(metric["step"]) == {0} and metric["uniform"].iloc[[6, 13]].tolist() == pytest.approx([1 / 4, 1 / 7])
    assert pd.read_csv(export(runs, "val/loss", tmp_path / "m.csv"))["val/loss"].iloc[[0, -1]].tolist() == [3, 2]
    per_token = pd.read_csv(export(runs, "token_unexplained", tmp_path / "m.csv", step=10))
    assert len(per_token) == 2 * 10 * 7 and per_token["token_text"][0] == "'="


@pytest.mark.slow
def test_a_live_run_keeps_its_loss_beside_a_capture(tmp_path):
    model, logged = ours("standard"), [5.0, 4.0, 3.5]
    with al.Recorder(model, tmp_path / "mine.zarr", every=2) as rec:
        for step, loss in enumerate(logged):
            with rec.step(step):
                next_token_loss(model, tokens()).backward()
            rec.log(step, loss=loss)
    al.save_run({0: al.capture(model, tokens())}, tmp_path / "theirs.zarr")
    runs, theirs = al.open_runs(tmp_path), next_token_loss(model, tokens()).item()
    for figure in (al.plot.dynamics(runs), al.plot.loss(runs)):
        assert [list(trace.y) for trace in figure.data if trace.xaxis in (None, "x")] == [logged]
    table = pd.read_csv(export(runs, "loss", tmp_path / "loss.csv")).groupby("run")["loss"].agg(list)
    assert table.to_dict() == {"mine": logged, "theirs": [pytest.approx(theirs)]}
    assert al.analysis.history(runs["mine"], "loss").values.tolist() == logged


def test_text_stays_text_and_numbers_stay_numbers():
    texts = ["=1+1", "+1", "-1", "@x", " =1", "\t1", "'a", 'a,"b"\nc', "007"]
    values = xr.DataArray(-np.arange(1.0, 10), {"run": texts}, name="=name")
    rows = list(csv.reader(io.StringIO(to_csv(values)), quoting=csv.QUOTE_NONNUMERIC))
    assert rows[0] == ["run", "'=name"]
    assert [row[0] for row in rows[1:]] == [f"'{text}" for text in texts[:7]] + texts[7:]
    assert [row[1] for row in rows[1:]] == values.values.tolist()


@pytest.mark.slow
def test_every_kind_of_result_becomes_a_table(folder):
    runs = al.open_runs(folder)
    cases = [
        (al.analysis.scorecard(runs), 6, {"model", "claim", "verdict", "rule", "baseline"}),
        (al.analysis.findings(runs), 1, {"run", "text"}),
        (al.analysis.history(runs, "locality", kind="mlp"), 4, {"run", "step", "locality", "uniform"}),
        (al.analysis.measure(runs["=1+1"], "gradient_evenness"), 1, {"step", "gradient_evenness"}),
    ]
    for result, count, columns in cases:
        table = pd.read_csv(io.StringIO(to_csv(result)))
        assert len(table) == count and columns <= set(table)


@pytest.mark.slow
def test_bad_input_is_named_and_no_file_is_harmed(folder, tmp_path, capsys):
    (tmp_path / "train.py").write_text("kept")
    cases = {
        "not a .html file": ["report", folder, "-o", tmp_path / "train.py"],
        "cannot end in .pdf": ["report", folder, "-o", tmp_path / "r.pdf"],
        "no run at or below": ["report", folder, tmp_path, "-o", tmp_path / "r.html"],
        "no folder of runs": ["report", tmp_path / "absent", "-o", tmp_path / "r.html"],
        "Closest: alpha": ["export", "alhpa", folder, "-o", tmp_path / "a.csv"],
        "step must be": ["export", "alpha", folder, "--step", "-1", "-o", tmp_path / "a.csv"],
    }
    for cause, args in cases.items():
        assert main([str(argument) for argument in args]) == 2 and cause in capsys.readouterr().err
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("train.py", "kept")]


@pytest.mark.slow
def test_reading_runs_imports_neither_torch_nor_scipy():
    code = "import sys, attnres_lens.reporting; print([it for it in ('torch', 'scipy') if it in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
