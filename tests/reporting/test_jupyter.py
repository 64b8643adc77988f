import pytest
import xarray as xr
from IPython.core.formatters import DisplayFormatter
from oracles import ours, tokens

import attnres_lens as al
from attnres_lens import jupyter


@pytest.fixture
def shown(monkeypatch):
    shell = type("Shell", (), {"display_formatter": DisplayFormatter()})
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    jupyter.register()
    return lambda value: shell.display_formatter.format(value)[0]["text/html"].partition("<details><summary>All var")


@pytest.mark.slow
def test_records_and_runs_get_a_summary_and_other_data_does_not(shown, tmp_path):
    model = ours()
    record = al.capture(model, tokens())
    summary, fold, _ = shown(record)
    assert fold and "6 sublayers, softmax over 4 blocks" in summary
    assert f"10 tokens, loss {float(record['loss']):.4f}" in summary
    assert summary.count("h1v1h-1z") == 28

    model.layers[1].mlp.fn.out.weight.data.fill_(float("nan"))
    run = al.open_run(al.save_run({0: record, 9: al.capture(model, tokens())}, tmp_path / "<b>x.zarr"))
    summary, _, _ = shown(run)
    assert "&lt;b&gt;x" in summary and "steps 0 to 9" in summary and "mlp.1" in summary

    for other in (xr.Dataset({"a": 1}), record.sel(reader="final"), record.isel(reader=[0]), record[["alpha"]]):
        own, fold, _ = shown(other)
        assert not fold and "xarray.Dataset" in own
