"""Each finding on a real run that is broken on purpose, and none on healthy ones."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import gpt2, next_token_loss, ours, tokens

import attnres_lens as al
from attnres_lens.analysis import findings, health
from attnres_lens.models import ModelConfig, Transformer

TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes()))


def train(path, residual="block", seed=0, steps=12, every=2, lr=3e-3, before=None, factor=None, skip=()):
    """`before(model, step)` may break the model, and `factor(step)` scales the loss."""
    torch.manual_seed(seed)
    model = Transformer(ModelConfig(residual=residual, n_layers=2, d_model=32, block_size=2))
    optimizer = torch.optim.AdamW([weight for name, weight in model.named_parameters() if not name.endswith(skip)], lr)
    with al.Recorder(model, path / "run.zarr", every=every, tokens=32) as rec:
        for step in range(steps + 1):
            if before:
                with torch.no_grad():
                    before(model, step)
            with rec.step(step):
                loss = next_token_loss(model, TEXT[torch.randint(len(TEXT) - 32, (8, 1)) + torch.arange(32)])
                (loss * (factor(step) if factor else 1)).backward()
            rec.log(step, loss=loss, grad_norm=torch.nn.utils.clip_grad_norm_(model.parameters(), 1))
            optimizer.step()
            model.zero_grad()
    return al.open_run(path / "run.zarr")


def found(run, step=None):
    return [(row["kind"], row["step"], row["where"]) for row in findings(run, step).to_dataframe().to_dict("records")]


@pytest.mark.parametrize(("residual", "seed"), [("standard", 201), ("block", 202), ("full", 203)])
@pytest.mark.slow
def test_a_healthy_run_has_no_finding(tmp_path, residual, seed):
    run = train(tmp_path, residual, seed, steps=102, every=17)
    assert run["scalars"]["loss"][-10:].mean() < 3
    assert found(run) == []


@pytest.mark.slow
def test_non_finite_values_are_traced_to_where_they_began(tmp_path, monkeypatch):
    def poison(model, step):
        if step == 6:
            next(model.layers[1].attn.fn.parameters()).fill_(np.nan)

    run = train(tmp_path, before=poison)
    assert found(run) == [("non_finite", 6, "attn.1")] and found(run, step=5) == []
    assert "All was finite at step 4" in findings(run)["text"].item()
    monkeypatch.setattr(health, "VECTORS", 3)  # which reads steps 0, 8 and 12
    assert found(run) == [("non_finite", 6, "attn.1")]


@pytest.mark.slow
def test_an_infinite_gradient_counts_unless_the_loss_scale_overflowed(tmp_path):
    def poison(model, step):
        if step == 4:
            next(model.layers[0].mlp.fn.parameters()).register_hook(lambda grad: grad + np.inf)

    run = train(tmp_path, steps=4, before=poison)
    assert found(run) == [("non_finite", 4, "mlp.0")]
    depth = run["depth"].to_dataset()
    assert found(depth.assign(overflow=depth["step"] == 4)) == []


@pytest.mark.parametrize("gain", [0, 1e-5])
@pytest.mark.slow
def test_a_source_that_nothing_reads(tmp_path, gain):
    def mute(model, step):
        if step == 0:
            model.layers[1].attn.fn.register_forward_hook(lambda module, args, output: output * gain)

    assert found(train(tmp_path, "full", steps=4, before=mute)) == [("unread_source", 4, "attn.1")]


@pytest.mark.slow
def test_a_reader_collapsed_onto_one_block(tmp_path):
    def aim(model, step):
        """Give the embedding a channel of its own, and a query that looks for it."""
        model.embed.weight[:, 0] = 1
        (query,) = [weight for name, weight in model.named_parameters() if name.endswith("query")][-1:]
        query[0] = 10

    run = train(tmp_path, steps=4, before=aim)
    assert ("collapsed_reader", 4, "final") in found(run)
    assert any("final puts 100.0% on embed" in text for text in findings(run)["text"].values)


@pytest.mark.slow
def test_queries_left_out_of_the_optimizer_never_leave_uniform(tmp_path):
    run = train(tmp_path, steps=100, every=50, skip=("query",))
    assert found(run) == [("uniform_weights", 100, "mlp.0, attn.1, mlp.1, final")] and found(run, step=50) == []


@pytest.mark.slow
def test_magnitudes_run_away_under_a_huge_learning_rate(tmp_path):
    run = train(tmp_path, "standard", lr=1.0)
    sizes = run["depth"]["output_rms"].sel(step=12, stat="median")
    assert ("runaway_magnitude", 12, sizes["source"].values[sizes.values.argmax()]) in found(run)


@pytest.mark.slow
def test_a_gradient_spike_is_found_in_the_records_and_between_them(tmp_path):
    run = train(tmp_path, steps=14, factor=lambda step: {9: 2000, 12: 500}.get(step, 1))
    assert [finding[:2] for finding in found(run)] == [("gradient_spike", 9), ("gradient_spike", 12)]
    norms = run["scalars"]["grad_norm"].values
    assert findings(run)["value"][0] == pytest.approx(norms[9] / np.median(norms[:9]))


@pytest.mark.slow
def test_readers_that_the_sources_do_not_explain(tmp_path):
    def leak(model, step):
        """Add to a source after it has been seen."""
        if step == 2:
            model.layers[1].attn.hook_in.register_forward_hook(lambda module, args, h: h + h.roll(1, -1))

    with pytest.warns(al.LensWarning, match="do not explain"):
        run = train(tmp_path, steps=4, before=leak)
    assert found(run) == [("unexplained_reader", 4, "attn.1")]


def test_lone_records_are_judged_too_and_named(tmp_path):
    broken = ours()
    next(broken.layers[0].mlp.fn.parameters()).data.fill_(np.inf)
    records = {"fine": al.capture(gpt2(), tokens(), grads=False), "broken": al.capture(broken, tokens())}
    result = findings(records)
    assert (result["run"].item(), result["where"].item()) == ("broken", "mlp.0") and "step" not in result["text"].item()


@pytest.mark.slow
def test_a_loss_that_diverges_between_records_is_found_until_the_run_is_rewound(tmp_path):
    from oracles import next_token_loss, ours, tokens

    model, path = ours(), tmp_path / "run.zarr"
    with al.Recorder(model, path, every=100) as rec:
        for step in range(6):
            with rec.step(step):
                next_token_loss(model, tokens()).backward()
            rec.log(step, loss=3.0 if step < 4 else float("nan"))
    assert al.analysis.findings(al.open_run(path))["text"].values.tolist() == [
        "The logged loss was first NaN at step 4."
    ]
    assert "at step 3, then NaN" in al.reporting.report(al.open_run(path), tmp_path / "r.html").read_text("utf-8")
    assert "3.0" in al.reporting.export(al.open_run(path), "loss", tmp_path / "loss.csv").read_text("utf-8")
    with al.Recorder(model, path, every=2, resume=True) as rec, rec.step(2):
        next_token_loss(model, tokens()).backward()
    assert not al.analysis.findings(al.open_run(path)).sizes["finding"]
