"""The GPU check tells right from wrong. `.ci/run` rehearses the whole of it."""

import os
import time
import warnings
from pathlib import Path

import pytest
import torch

import attnres_lens as al

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")]
CPU = torch.device("cpu")


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    import gpu_check

    return gpu_check


def test_a_row_that_raises_dies_hangs_or_warns_fails_alone(gpu_check):
    rows = {
        "raises": lambda *_: 1 / 0,
        "dies": lambda *_: os._exit(1),
        "hangs": lambda *_: time.sleep(60),
        "warns": lambda *_: warnings.warn("Step 2 is not recorded.", al.LensWarning, stacklevel=1),
        "needs a GPU": gpu_check.rows.no_host_sync,
        "passes": lambda *_: "fine",
    }
    outcomes = gpu_check.run_round(rows, 5, CPU)
    assert [outcome.verdict for outcome in outcomes.values()] == ["FAILED"] * 4 + ["not run", "ok"]
    for name, words in {"raises": "ZeroDivision", "dies": "died", "hangs": "after 5 s", "warns": "Step 2"}.items():
        assert words in outcomes[name].detail


def test_a_wrong_number_fails_its_row(gpu_check, monkeypatch, tmp_path):
    loss = gpu_check.rows.next_token_loss
    monkeypatch.setattr(gpu_check.rows, "next_token_loss", lambda model, ids: 1.01 * loss(model, ids))
    outcome = gpu_check.outcome_of(gpu_check.rows.float32, CPU, tmp_path)
    assert outcome.verdict == "FAILED" and "is off by 1.0e-02" in outcome.detail
