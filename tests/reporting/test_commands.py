"""`report` and `export` on runs as they are found: damaged, oddly named, or not yet at the step."""

import pandas as pd
import pytest
from oracles import ours, tokens
from planted import run_of

import attnres_lens as al
from attnres_lens.cli import main
from attnres_lens.reporting import export, to_csv
from attnres_lens.store import RunWriter


@pytest.fixture(scope="module")
def block():
    return al.capture(ours(), tokens())


@pytest.mark.parametrize("name", ["run", "row", "uniform", "reader", "source", "stat", "kind", "rule", "ablation-x"])
def test_a_scalar_may_have_the_name_of_a_column(block, tmp_path, name):
    runs = {"a": run_of({1: block}, {name: {1: 7, 2: 8}})}
    column = "scalars/run" if name == "run" else name
    table = pd.read_csv(export(runs, name, tmp_path / "t.csv"))
    assert table.to_dict("list") == {"run": ["a", "a"], "step": [1, 2], column: [7, 8]}
    assert al.analysis.history(runs, name).values.tolist() == [[7, 8]]
    assert to_csv(al.analysis.measure(runs["a"], name)) == f'"step","{column}"\n2,8.0\n'
    assert list(al.plot.history(runs, name).data[0].y) == [7, 8]


@pytest.mark.slow
def test_nothing_after_the_step_is_exported(block, tmp_path):
    result = al.ablate(ours(), tokens())
    for name, steps in {"early": (5, 41), "late": (41,)}.items():
        with RunWriter(tmp_path / f"{name}.zarr") as writer:
            for step in steps:  # each ablation is one step past a record
                writer.append(step - 1, block)
                writer.extend("ablation-source-zero", step, result.drop_attrs(deep=False).assign(digest="d"))
    runs = al.open_runs(tmp_path)
    for name, step in {"ablation-source-zero": 5, "mixing": 4}.items():
        table = pd.read_csv(export(runs, name, tmp_path / "t.csv", step=10))
        assert set(zip(table["run"], table["step"], strict=True)) == {("early", step)}
    with pytest.raises(al.InputError, match=r"up to step 10\. The first is at step 41"):
        export(runs["late"], "ablation-source-zero", tmp_path / "t.csv", step=10)
    assert al.analysis.ablations(runs["early"])["source-zero"]["step"] == 41


@pytest.mark.slow
@pytest.mark.filterwarnings("always::attnres_lens.LensWarning")
def test_a_damaged_run_is_named_and_left_out(block, tmp_path, capsys):
    for name in ("sound", "torn"):
        with RunWriter(tmp_path / "runs" / f"{name}.zarr") as writer:
            writer.append(1, block)
            writer.log({1: {"cost": 1.25}})
    next(tmp_path.glob("runs/torn.zarr/depth/mixing/c*")).write_bytes(b"torn")
    folder, page, table = (str(tmp_path / name) for name in ("runs", "r.html", "t.csv"))
    for command in (["report", folder, "-o", page, "--loss-name", "cost"], ["export", "mixing", folder, "-o", table]):
        assert main(command) == 0 and "torn is left out" in capsys.readouterr().err
    assert set(pd.read_csv(table)["run"]) == {"sound"} and "<td>1.2500</td>" in (tmp_path / "r.html").read_text("utf-8")
    assert main(["report", f"{folder}/torn.zarr", "-o", page]) == 2 and "Every run" in capsys.readouterr().err


def test_a_url_without_runs_is_named(tmp_path, capsys):
    assert main(["report", "memory://no/runs", "-o", str(tmp_path / "r.html")]) == 2
    assert "no folder of runs at memory://no/runs" in capsys.readouterr().err
