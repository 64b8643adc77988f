"""The runs that ship with the package show what they are meant to."""

import pytest

import attnres_lens as al
from attnres_lens.cli.launch import example_runs


@pytest.mark.slow
def test_only_the_planted_spike_and_gpt2_have_findings():
    runs = al.open_runs(example_runs())
    found = al.analysis.findings(runs).to_dataframe()
    assert len(runs) == 11 and set(found["run"]) == {"gpt2", "planted-spike"}
    spike = found[found["kind"] == "loss_spike"][["run", "step", "where"]]
    assert runs["planted-spike"].attrs["config"]["planted_fault"].endswith("mlp.3 at step 310")
    assert spike.values.tolist() == [["planted-spike", 311, "mlp.3"]]
