"""A user's own statistics, against plain hooks."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from loops import train
from oracles import assert_same_weights, gpt2, last_record, next_token_loss, ours, tokens

import attnres_lens as al

pytestmark = pytest.mark.slow

BATCH = tokens(4, 8)
L1 = {"l1": lambda v: v.abs().mean(-1)}
SCALING = L1 | {"energy": lambda v: v.square().sum(-1), "peak": lambda v: v.amax(-1) / v.std(-1).clamp(min=1e-30)}
LARGE = {"large": lambda v: (v.abs() > 0.1).sum(-1)}


def by_plain_hooks(function):
    """The statistic's mean at the input, the output and the output's gradient of the last MLP."""
    model, seen = gpt2(), {}
    layer = model.transformer.h[1]
    layer.ln_2.register_forward_pre_hook(lambda _, args: seen.update(input=args[0]))
    layer.mlp.register_forward_hook(lambda *call: seen.update(output=call[2]))
    loss = next_token_loss(model, BATCH)
    seen["output_grad"] = torch.autograd.grad(loss, seen["output"])[0] * BATCH.numel()
    return {site: float(function(values.detach().double()).double().mean()) for site, values in seen.items()}


def means(record, name):
    sites = {"input": "reader", "output": "source", "output_grad": "source"}
    return {site: float(record[f"{site}_{name}"].sel({dim: "mlp.1", "stat": "mean"})) for site, dim in sites.items()}


def in_unequal_parts(model):
    for part in BATCH.split([1, 3]):
        (next_token_loss(model, part) * len(part) / 4).backward()


def test_statistics_equal_plain_hooks_in_a_capture_and_over_micro_batches(record):
    captured = al.capture(gpt2(), BATCH, statistics=SCALING | LARGE)
    recorded, _ = record(gpt2, in_unequal_parts, statistics=SCALING)
    for name, function in SCALING.items():
        assert means(captured, name) == pytest.approx(by_plain_hooks(function), rel=1e-4)
        assert means(recorded, name) == pytest.approx(by_plain_hooks(function), rel=1e-4)
    assert means(captured, "large") == pytest.approx(by_plain_hooks(LARGE["large"]))
    assert recorded["output_grad_l1"].attrs["statistic"] == "l1"


def test_a_threshold_on_a_gradient_whose_scale_is_not_yet_known_is_nan(record):
    tiny = {"tiny": lambda v: (v.abs() < 1e-4).sum(-1)}
    with pytest.warns(al.LensWarning, match="large, tiny of the gradient are NaN"):
        recorded, _ = record(gpt2, in_unequal_parts, statistics=LARGE | tiny)
    expected = by_plain_hooks(LARGE["large"]) | {"output_grad": np.nan}
    assert means(recorded, "large") == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("statistics", "message"),
    [
        ({"rms": torch.sum}, "'rms' is taken"),
        ({"RMS": torch.sum}, "'RMS' is taken"),
        (L1 | {"grad_l1": torch.sum}, "has output_grad_l1 already"),
        ({"a/b": torch.sum}, "letters, digits"),
        ({"l1": "abs"}, "must be a function"),
        ([torch.sum], "must map names"),
        ({"l1": lambda v: v.abs().mean()}, r"one real number per token.*shape \[\]"),
        ({"l1": lambda v: v.numpy().mean(-1)}, "it gave ndarray"),
        ({"l1": lambda v: 1 / 0}, "'l1' failed with ZeroDivisionError"),
        ({"l1": lambda v: (v - v.mean(0)).norm(dim=-1)}, "beside other tokens"),
        ({"l1": lambda v: v[:6, 0]}, "one real number per token"),
    ],
)
def test_a_bad_statistic_gets_a_clear_error(path, statistics, message):
    model = ours()
    with pytest.raises(al.InputError, match=message):
        al.capture(model, BATCH, statistics=statistics)
    with pytest.raises(al.InputError, match=message), al.Recorder(model, path, statistics=statistics) as rec:
        train(model, rec)
    assert not path.exists()


def test_a_statistic_that_writes_draws_and_later_fails_harms_nothing(path):
    def careless(v):
        torch.manual_seed(1)
        return v.abs_().mean(-1) / is_well

    model, is_well = gpt2(dropout=0.2).train(), 1
    with al.Recorder(model, path, every=1, statistics={"careless": careless}) as rec:
        train(model, rec, [0])
        is_well = None
        with pytest.warns(al.LensWarning, match="'careless' failed"):
            train(model, rec, [1])
    assert_same_weights(model, train(train(gpt2(dropout=0.2).train(), steps=[0]), steps=[1]))
    depth = al.open_run(path)["depth"]
    assert depth["output_careless"].notnull().all(["source", "stat"]).values.tolist() == [True, False]
    assert depth["output_rms"].notnull().all()


def test_a_format_1_run_resumes_with_a_new_statistic(path):
    old = Path(__file__).parent.parent / "data" / "format-1"
    shutil.copytree(old / "run.zarr", path)
    model, ids = al.load_model(old / "block"), torch.tensor(al.open_run(path)["tokens"]["token_id"][0].values)
    ids = ids.reshape(int(al.open_run(path)["tokens"]["token_sequence"].max()) + 1, -1)
    with al.Recorder(model, path, every=1, probe=ids, per_token=True, resume=True, statistics=L1) as rec, rec.step(2):
        next_token_loss(model, ids).backward()
    run = al.open_run(path)
    assert run["depth"]["output_l1"].isnull().all(["source", "stat"]).values.tolist() == [True, True, False]
    np.testing.assert_allclose(last_record(path)["output_l1"], al.capture(model, ids, statistics=L1)["output_l1"], 1e-5)
    assert "non_finite" not in al.analysis.findings(run)["kind"].values
