"""`train --retrofit`."""

import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import assert_same_weights, gpt2, next_token_loss, tokens

import attnres_lens as al
from attnres_lens.cli import main

TEXT = Path(textwrap.__file__)
SMALL = ["--tokenizer=bytes", "--block-size=2", "--steps=4", "--checkpoint-every=2", "--seq-len=16", "--device=cpu"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ATTNRES_LENS_RUNS", raising=False)
    gpt2(dropout=0.1).save_pretrained("base")


def largest_changes(tuned, base):
    """Of the pretrained weights, and of the queries."""
    own, old = tuned.state_dict(), base.state_dict()
    queries = [weight for name, weight in own.items() if name.endswith(".query")]
    return max(float((own[name] - weight).abs().max()) for name, weight in old.items()), float(
        torch.cat(queries).abs().max()
    )


@pytest.mark.slow
def test_a_recorded_fine_tune_shows_alpha_leaving_uniform(pretrained):
    base = pretrained("distilbert/distilgpt2")
    text = TEXT.read_text(encoding="utf-8")
    options = ["--steps=8", "--every=8", "--batch-size=2", "--seq-len=16", "--held-out-sequences=1", "--device=cpu"]
    assert main(["train", str(TEXT), "--retrofit=distilbert/distilgpt2", *options]) == 0
    run = al.open_run("runs/distilgpt2-retrofit.zarr")
    alpha = run["depth"]["alpha"]
    off_uniform = abs(alpha - 1 / alpha["n_visible"]).max(["reader", "block"]).values
    assert off_uniform[0] < 1e-6 and off_uniform[-1] > 0.02

    tuned = al.load_model("runs/distilgpt2-retrofit.checkpoints/checkpoint-8")
    assert largest_changes(tuned, base)[0] == 0
    ids = tuned.tokenizer.encode(text, verbose=False)
    first_held_out = torch.tensor([ids[-(len(ids) // 20) :][:17]])
    with torch.no_grad():
        expected = [float(next_token_loss(model, first_held_out)) for model in (base, tuned)]
    np.testing.assert_allclose(run["scalars"]["held_out_loss"].dropna("step"), expected, atol=1e-4)
    assert abs(expected[0] - expected[1]) > 1e-3


@pytest.mark.slow
def test_everything_is_tuned_at_its_own_rate_and_resumes_to_the_same_weights():
    command = ["train", str(TEXT), "--retrofit=base", "--tune=all", "--pretrained-lr=1e-4", "--lr=0.01", *SMALL]
    assert main(command) == 0
    last = Path("runs/base-retrofit.checkpoints/checkpoint-4")
    unbroken = al.load_model(last)
    # While its gradient stays the same, Adam moves a weight by the learning rate each step.
    steps = sum(0.55 + 0.45 * np.cos(np.pi * step / 4) for step in range(4))
    assert largest_changes(unbroken, al.load_model("base")) == pytest.approx([1e-4 * steps, 0.01 * steps], rel=0.15)

    shutil.rmtree(last)
    assert main([*command, "--resume", "--pretrained-lr=1e-3"]) == 2
    assert main(["train", str(TEXT), "--out=runs/base-retrofit.zarr", "--lr=0.01", "--resume", *SMALL]) == 2
    assert main([*command, "--resume"]) == 0
    assert_same_weights(al.load_model(last), unbroken)


@pytest.mark.slow
def test_the_queries_alone_restore_the_result():
    assert main(["train", str(TEXT), "--retrofit=base", "--lr=0.1", *SMALL]) == 0
    last, model = Path("runs/base-retrofit.checkpoints/checkpoint-4"), al.load_model("base")
    before = model(tokens()).logits
    al.retrofit(model, block_size=2).load(last / "queries.safetensors")
    assert torch.equal(model(tokens()).logits, al.load_model(last)(tokens()).logits)
    assert not torch.allclose(model(tokens()).logits, before, atol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--retrofit=base"], "no tokenizer"),
        (["--retrofit=./nowhere"], "no model folder"),
        (["--retrofit=oracles:ours"], "causal language model"),
        (["--retrofit=base", "--n-layers=3"], "Leave out n_layers"),
        (["--retrofit=base", "--tokenizer=bytes", "--seq-len=65"], "context is 64"),
    ],
)
def test_what_cannot_be_tuned_is_refused_and_leaves_no_run(capsys, options, message):
    assert main(["train", str(TEXT), *options]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not Path("runs").exists()
