import copy
import random

import numpy as np
import pytest
import torch
from oracles import (
    BY_HAND,
    assert_same_record,
    assert_same_weights,
    gpt2,
    hooks_on,
    next_token_loss,
    ours,
    paper_formula,
    rms,
    sublayer_grad_norms,
    tokens,
)

import attnres_lens as al
from attnres_lens.models import ModelConfig, Transformer
from attnres_lens.schema import VARIABLES, Status

SHAPES = [("full", 1), ("block", 2), ("block", 4)]  # of six sublayers, so the last is uneven


def stats(per_token):
    values = per_token.numpy()
    return [values.mean(), np.median(values), values.max(), values[:, 0].mean()]


@pytest.mark.parametrize("wiring", [None, BY_HAND], ids=["reported", "solved"])
@pytest.mark.parametrize(("residual", "block_size"), SHAPES)
def test_every_variable_equals_the_formula_in_float64(residual, block_size, wiring):
    model, ids = ours(residual, block_size=block_size).double(), tokens()
    readers, sources, _, reference = paper_formula(model, ids)
    record = al.capture(model, ids, per_token=True, wiring=wiring)
    close = lambda actual, expected: np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-8)  # noqa: E731

    assert (record["mixing_error"].max() == 0) == (wiring is None)
    for index, (alpha, h, query) in enumerate(readers):
        row, alpha = record.isel(reader=index), alpha.detach().flatten(0, 1)
        n_blocks, n_seen = alpha.shape[1], index + 1
        mixing = alpha[:, [0, *(1 + np.arange(index) // block_size)]]
        assert row["n_visible"] == n_blocks
        close(row["token_alpha"][:, :n_blocks], alpha)
        close(row["alpha"][:n_blocks], alpha.mean(0))
        close(row["alpha_std"][:n_blocks], alpha.std(0, correction=0))
        close(row["alpha_entropy"], torch.special.entr(alpha).sum(1).mean())
        close(row["token_mixing"][:, :n_seen], mixing)
        close(row["mixing"][:n_seen], mixing.mean(0))
        close(row["mixing_std"][:n_seen], mixing.std(0, correction=0))
        sizes = torch.stack([rms(source) / rms(h) for source in sources[:n_seen]], -1).flatten(0, 1)
        close(row["contribution"][:n_seen], (mixing * sizes).mean(0))
        close(row["input_rms"], stats(rms(h)))
        assert row["status"].values.tolist() == [Status.MEASURED] * n_seen + [Status.NOT_VISIBLE] * (7 - n_seen)
        assert row["mixing"][n_seen:].isnull().all() and row["alpha"][n_blocks:].isnull().all()
        if index or wiring is None:  # with one block to choose from, a query cannot be found by measurement
            close(row["query"], query.detach())
            close(row["query_grad_norm"], query.grad.norm())
    for index, source in enumerate(sources):
        start = index and index - (index - 1) % block_size
        close(record["output_rms"][index], stats(rms(source)))
        close(record["block_rms"][index], stats(rms(sum(sources[start : index + 1]))))
        close(record["output_grad_rms"][index], stats(10 * rms(source.grad)))
    close(record["param_grad_norm"], sublayer_grad_norms(reference))
    close(record["loss"], next_token_loss(model, ids).detach())
    assert record["unexplained"].max() < 1e-9
    assert record["token_id"].values.tolist() == ids.flatten().tolist()
    assert record["token_position"].values.tolist() == [0, 1, 2, 3, 4] * 2
    of_images = {"token_kind", "token_row", "token_column"}
    assert set(record.data_vars) == set(VARIABLES) - of_images - {
        name for name in VARIABLES if name.startswith("train_")
    }
    assert all(variable.attrs["long_name"] and variable.attrs["definition"] for variable in record.variables.values())


@pytest.mark.parametrize("wiring", [None, BY_HAND], ids=["reported", "solved"])
def test_zero_queries_read_the_standard_stream_over_n(wiring):
    records = {}
    for residual in ("standard", "block"):
        torch.manual_seed(0)
        model = Transformer(ModelConfig(residual=residual, block_size=4, n_layers=3, norm_eps=0)).double()
        records[residual] = al.capture(model, tokens(), wiring=wiring)
    block, standard = records["block"], records["standard"]
    assert "alpha" not in standard
    assert abs(standard["mixing"] - 1).max() < 1e-9
    assert abs(block["alpha"] * block["n_visible"] - 1).max() < 1e-9
    np.testing.assert_allclose(block["input_rms"] * block["n_visible"], standard["input_rms"], rtol=1e-12)
    np.testing.assert_allclose(block["alpha_entropy"], np.log([1, 2, 2, 2, 2, 3, 3]), atol=1e-9)


@pytest.mark.parametrize("residual", ["standard", "full"])
def test_our_models_report_exactly_with_more_sources_than_dimensions(residual):
    model = ours(residual, n_layers=12, d_model=16)
    record = al.capture(model, tokens())
    expected = np.ones(25) if residual == "standard" else paper_formula(model, tokens())[0][-1][0].detach().mean((0, 1))
    np.testing.assert_allclose(record["mixing"][-1], expected, atol=1e-5)


@pytest.mark.parametrize("make", [ours, gpt2])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(make, side):
    model, ids = make(), tokens(1, 12)
    pads = (15, 0) if side == "left" else (0, 15)
    padded = {
        name: torch.nn.functional.pad(value, pads)
        for name, value in {"input_ids": ids, "attention_mask": ids > 0}.items()
    }
    record, expected = (al.capture(model, given, tokens=7, per_token=True) for given in (padded, ids))
    assert_same_record(record, expected)
    assert_same_record(record, expected, ["loss", "token_id", "token_position", "token_mixing"])
    assert "all tokens count" in expected.attrs["mask"] and "left out" in record.attrs["mask"]


def test_texts_of_different_lengths_are_masked():
    model = ours()
    both = al.capture(model, ["a longer one", "hé"], per_token=True)
    apart = [al.capture(model, text) for text in ("a longer one", "hé")]
    assert both["n_tokens"] == 15
    assert "".join(both["token_text"].values) == "a longer oneh\\xc3\\xa9"
    np.testing.assert_allclose(both["alpha"], (12 * apart[0]["alpha"] + 3 * apart[1]["alpha"]) / 15, atol=1e-6)
    np.testing.assert_allclose(both["loss"], (11 * apart[0]["loss"] + 2 * apart[1]["loss"]) / 13, rtol=1e-5)


def test_the_sample_depends_on_content_and_seed_but_not_on_order():
    model, ids = ours(), tokens(6, 10)

    def sample(batch, seed=0):
        record = al.capture(model, batch, tokens=9, seed=seed, per_token=True, grads=False)
        assert (record["n_tokens"], record["n_solved"]) == (60, 9)
        return sorted(zip(record["token_id"].values, record["token_position"].values, strict=True))

    assert sample(ids) == sample(ids.flip(0)) != sample(ids, seed=1)


def test_float16_squares_do_not_overflow():
    model = gpt2()
    with torch.no_grad():
        model.transformer.h[0].mlp.c_proj.bias[3] = 3000
    half, full = al.capture(copy.deepcopy(model).half(), tokens()), al.capture(model, tokens())
    assert full["output_rms"].sel(source="mlp.0", stat="max") > 256
    assert_same_record(half, full, ["input_rms", "output_rms", "block_rms"], rtol=5e-3)
    assert_same_record(half, full, ["output_grad_rms", "param_grad_norm"], rtol=0.05, atol=0)


@pytest.mark.parametrize("make", [gpt2, lambda: ours(tie_embeddings=True)])
def test_a_tied_embedding_is_counted_once_and_labelled(make):
    model = make()
    record = al.capture(model, tokens())
    next_token_loss(model, tokens()).backward()
    np.testing.assert_allclose(record["param_grad_norm"], sublayer_grad_norms(model), rtol=1e-5)
    assert record["source"][record["source_tied"]].values.tolist() == ["embed"]
    assert any("tied" in trace.name for trace in al.plot.gradients(record).data)


def test_a_frozen_model_has_output_gradients_and_stays_frozen():
    model = gpt2()
    expected = al.capture(model, tokens())
    record = al.capture(model.requires_grad_(False), tokens())
    assert_same_record(record, expected, ["output_grad_rms"])
    assert record["param_grad_norm"].isnull().all()
    assert not any(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_taken_where_the_caller_has_them_off(mode):
    model = gpt2()
    with mode():
        record = al.capture(model, tokens())
    assert_same_record(record, al.capture(model, tokens()))


def test_a_custom_loss_and_no_gradients():
    model = ours()
    doubled = al.capture(model, tokens(), loss=lambda logits, ids: 2 * next_token_loss(lambda _: logits, ids))
    plain, without = al.capture(model, tokens()), al.capture(model, tokens(), grads=False)
    np.testing.assert_allclose(doubled["param_grad_norm"], 2 * plain["param_grad_norm"], rtol=1e-5)
    assert_same_record(without, plain, ["mixing", "loss"])
    assert without["output_grad_rms"].isnull().all() and without["param_grad_norm"].isnull().all()


def test_a_diverged_model_shows_where_it_began():
    model = gpt2()
    with torch.no_grad():
        model.transformer.h[1].attn.c_proj.weight[0, 0] = torch.nan
    record = al.capture(model, tokens())
    assert record["status"][:, 0].values.tolist() == [Status.MEASURED] * 3 + [Status.NOT_FINITE] * 2
    assert record["output_rms"].sel(stat="median").isnull().values.tolist() == [False] * 3 + [True] * 2


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("make", [ours, lambda: gpt2(dropout=0.5)])
def test_capture_leaves_no_trace(make, fails):
    model = make().train()
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_hook(lambda module, *_: [module.calls.add_(torch.rand(())), None][1])
    next_token_loss(model, tokens()).backward()
    first, *_, last = model.parameters()
    last.grad = None
    list(model.modules())[3].eval()
    twin, grad, hooks = copy.deepcopy(model), first.grad.clone(), hooks_on(model)
    modes, states = [module.training for module in model.modules()], (torch.get_rng_state(), random.getstate())

    if fails:
        with pytest.raises(ZeroDivisionError):
            al.capture(model, tokens(), loss=lambda *_: 1 / 0)
    else:
        assert_same_record(al.capture(model, tokens()), al.capture(model, tokens()), rtol=0, atol=0)

    assert_same_weights(model, twin)
    assert torch.equal(first.grad, grad) and last.grad is None
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert hooks_on(model) == hooks


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("", "empty"),
        ([[1, 2], []], "Sequence 1"),
        ([5], "at least two tokens"),
        ([1, 256], "256 is outside the vocabulary"),
        ([1] * 65, "context is 64"),
        ("text", "no tokenizer"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, 0]]}, "no real token"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1, 1, 1]]}, "shape"),
        ((tokens(), tokens()), "several tensors"),
        (object(), "Cannot make a tensor"),
    ],
)
def test_bad_input_names_its_cause(inputs, message):
    with pytest.raises(al.InputError, match=message):
        al.capture(gpt2(), inputs)


@pytest.mark.cuda
@pytest.mark.parametrize("make", [ours, gpt2])
def test_cuda_gives_the_record_of_the_cpu(make):
    model = make()
    expected = al.capture(model, tokens())
    assert_same_record(al.capture(model.cuda(), tokens()), expected, rtol=1e-3, atol=1e-5)


def test_what_would_not_fit_is_refused_before_the_model_runs():
    model = ours(n_layers=64, d_model=4)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(al.InputError, match="tokens=8065"):
        al.capture(model, tokens(100, 100), per_token=True, tokens=10_000)
    with pytest.raises(al.InputError, match="2,051 sources, and the limit is 2,049"):
        al.capture(ours(n_layers=1025, d_model=4), tokens())
