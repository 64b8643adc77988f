"""The audit and the logit lens that are kept with a run."""

import pytest
import torch
from loops import train
from oracles import ours, tokens
from torch.nn import functional as F

import attnres_lens as al
from attnres_lens.analysis.effects import each_lens
from attnres_lens.cli import main
from attnres_lens.examining import add_audit, add_lens
from attnres_lens.models import ModelConfig, Transformer
from attnres_lens.reporting.model_facts import stored_audit, stored_wiring

pytestmark = pytest.mark.slow

IDS = tokens(3, 6)


def unseeded():
    """A function for the command line, which draws other weights at each call."""
    return Transformer(ModelConfig(residual="block", block_size=2, n_layers=2, d_model=32))


def loss_of(model, ids):
    return F.cross_entropy(model(ids)[:, :-1].transpose(1, 2), ids[:, 1:]).item()


def test_a_recorded_run_gains_a_lens_and_an_audit_and_can_be_resumed(tmp_path):
    model, path = ours(n_layers=2), tmp_path / "run.zarr"
    with al.Recorder(model, path, every=2) as rec:
        train(model, rec, range(3))
    add_lens(model, IDS, path)
    audit = add_audit(model, IDS, path, fresh=True)

    run = al.open_run(path)
    lens = each_lens({"run": run}, None)["run"]
    assert lens["step"] == 3 and lens["loss"].sel(reader="final") == pytest.approx(loss_of(model, IDS), rel=1e-5)
    assert [departure.name for departure in stored_audit(run).departures] == ["not_uniform"]
    assert stored_audit(run).departures == audit.departures and run.attrs["state"] == "finished"
    assert stored_wiring(run) == al.find_wiring(model, IDS)
    assert al.analysis.ablations(run) == {}
    titles = " ".join(note.text for note in al.plot.depth_use(run).layout.annotations)
    assert "Distance from the prediction" in titles

    with al.Recorder(model, path, every=2, resume=True) as rec:
        train(model, rec, range(3, 5))
    assert al.open_run(path).attrs["rewinds"] == 0 and each_lens({"run": al.open_run(path)}, None)


def test_another_model_or_other_weights_are_refused(tmp_path):
    path = al.save_run({0: al.capture(ours(n_layers=2), IDS)}, tmp_path / "run.zarr")
    with pytest.raises(al.InputError, match="other weights"):
        add_lens(ours(n_layers=2, seed=1), IDS, path)
    with pytest.raises(al.InputError, match="another model"):
        add_audit(ours(n_layers=2, block_size=4), IDS, path)
    run = al.open_run(path)
    assert "audit" not in run.attrs and list(run.children) == ["depth"]


def test_the_command_keeps_both_unless_told_not_to(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["capture", "test_examining:unseeded", "--text=Some text.", "--out=both.zarr"]) == 0
    run = al.open_run("both.zarr")
    lens = each_lens({"run": run}, None)["run"]
    assert lens["loss"].sel(reader="final").item() == pytest.approx(run["depth"]["loss"].item(), rel=1e-5)
    assert (stored_audit(run).scheme, stored_audit(run).block_size) == ("block", 2)
    assert capsys.readouterr().err == ""

    assert main(["capture", "test_examining:unseeded", "--no-lens", "--no-audit", "--out=plain.zarr"]) == 0
    plain = al.open_run("plain.zarr")
    assert "audit" not in plain.attrs and list(plain.children) == ["depth"]


def test_a_corpus_is_captured_whole_and_a_failed_lens_costs_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text("\n\n".join(f"Paragraph {number}." for number in range(20)))
    command = ["capture", "test_examining:unseeded", "--corpus=corpus.txt", "--no-audit"]
    assert main([*command, "--out=run.zarr"]) == 0
    run = al.open_run("run.zarr")
    assert (run.attrs["data"]["sequences"], each_lens({"run": run}, None)["run"]["n_sequences"]) == (20, 16)

    def out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("Out of memory.")

    monkeypatch.setattr("attnres_lens.examining.logit_lens", out_of_memory)
    assert main([*command, "--out=other.zarr"]) == 0
    assert capsys.readouterr().err == "The run has no lens. Out of memory.\n"
    assert al.open_run("other.zarr")["depth"]["loss"].size == 1
