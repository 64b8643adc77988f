"""The recorder under all that real loops do, each against the same loop without hooks."""

import copy
import io
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from oracles import (
    MEASURED,
    assert_same_record,
    assert_same_weights,
    gpt2,
    last_record,
    next_token_loss,
    ours,
    rms,
    sublayer_grad_norms,
    tokens,
)
from torch.utils.checkpoint import checkpoint
from zoo.families import tiny

import attnres_lens as al

pytestmark = pytest.mark.slow

BATCH, PROBE = tokens(4, 8), tokens(2, 6, seed=7)
live_and_probe = pytest.mark.parametrize("probe", [None, PROBE], ids=["live", "probe"])
both_models = pytest.mark.parametrize("make", [ours, gpt2])


def plain(model):
    next_token_loss(model, BATCH).backward()


@live_and_probe
@both_models
def test_micro_batches_give_the_record_of_the_whole_batch(record, make, probe):
    def accumulate(model):
        for part in BATCH.split([1, 3]):
            (next_token_loss(model, part) * len(part) / 4).backward()

    (split, twin), (whole, _) = (record(make, body, probe=probe, tokens=9) for body in (accumulate, plain))
    assert_same_record(split, whole)
    np.testing.assert_allclose(split["train_grad_norm"], sublayer_grad_norms(twin), rtol=1e-5)


def checkpointed_gpt2(reentrant):
    model = gpt2(dropout=0.1).train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    return model


def checkpointed_ours(reentrant):
    model = ours()
    for layer in model.layers:

        def forward(state, *rest, inner=layer.forward):
            step = lambda *state: tuple(inner(list(state), *rest))  # noqa: E731
            return list(checkpoint(step, *state, use_reentrant=reentrant))

        layer.forward = forward
    return model


@live_and_probe
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("wrapped", "make"), [(checkpointed_gpt2, lambda: gpt2(dropout=0.1)), (checkpointed_ours, ours)]
)
def test_activation_checkpointing_changes_nothing(record, wrapped, make, reentrant, probe):
    def two_passes_then_backward(model):
        sum(next_token_loss(model, part) / 2 for part in BATCH.split(2)).backward()

    actual, twin = record(lambda: wrapped(reentrant), two_passes_then_backward, probe=probe)
    assert actual["output_grad_rms"].notnull().all()
    assert_same_record(actual, record(make, two_passes_then_backward, probe=probe)[0])
    np.testing.assert_allclose(actual["train_grad_norm"], sublayer_grad_norms(twin), rtol=1e-5)


@live_and_probe
@both_models
@pytest.mark.parametrize("outside", [False, True], ids=["autocast_inside", "autocast_outside"])
def test_bfloat16_autocast(tmp_path, make, probe, outside):
    def run(model, rec):
        autocast = torch.autocast("cpu", torch.bfloat16)
        with autocast if outside else nullcontext(), rec.step(0) if rec else nullcontext():
            with nullcontext() if outside else autocast:
                loss = next_token_loss(model, BATCH)
            loss.backward()

    run(twin := make(), None)
    with al.Recorder(model := make(), tmp_path / "run.zarr", probe=probe) as rec:
        run(model, rec)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), twin.parameters(), strict=True))
    actual = last_record(tmp_path / "run.zarr")
    np.testing.assert_allclose(actual["train_grad_norm"], sublayer_grad_norms(twin), rtol=1e-5)
    expected = al.capture(make(), BATCH if probe is None else probe)
    assert_same_record(
        actual, expected, ["mixing", "input_rms", "output_grad_rms", "param_grad_norm"], rtol=0.08, atol=2e-3
    )


@live_and_probe
@both_models
def test_the_loss_scale_is_divided_out_and_an_overflow_is_marked(record, make, probe):
    def scaled(scale):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)

        def body(model):
            with torch.autocast("cpu", torch.float16):
                loss = next_token_loss(model, BATCH)
            scaler.scale(loss).backward()
            model.optimizer = torch.optim.SGD(model.parameters())  # kept alive: the scaler knows it by its id
            scaler.unscale_(model.optimizer)

        return record(make, body, scaler=scaler, probe=probe)

    (small, _), (large, twin), (overflowed, _) = scaled(1.0), scaled(65536.0), scaled(2.0**30)
    np.testing.assert_allclose(large["train_grad_norm"], sublayer_grad_norms(twin), rtol=1e-5)
    assert_same_record(small, large, ["param_grad_norm", "output_grad_rms", "query_grad_norm"], rtol=0.01, atol=1e-5)
    assert [bool(result["overflow"]) for result in (small, large, overflowed)] == [False, False, True]


def test_a_loss_scale_whose_square_overflows_is_no_overflow(record):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**90)
    actual, _ = record(ours, lambda model: scaler.scale(next_token_loss(model, BATCH)).backward(), scaler=scaler)
    assert_same_record(actual, record(ours, plain)[0], [*MEASURED, "overflow"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_whole_model_counts_its_tokens_once(record, reentrant):
    def body(model):
        loss = lambda _: next_token_loss(model, BATCH)  # noqa: E731
        checkpoint(loss, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()

    assert_same_record(record(gpt2, body)[0], record(gpt2, plain)[0])


@live_and_probe
def test_clipping_and_zeroing_inside_the_step_do_not_hide_the_gradient(record, probe):
    def whole_loop(model):
        plain(model)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        torch.optim.SGD(model.parameters(), lr=1).step()
        model.zero_grad()

    assert_same_record(*(record(ours, body, probe=probe)[0] for body in (whole_loop, plain)))


@live_and_probe
def test_frozen_parameters_have_no_norm_and_the_others_keep_theirs(record, probe):
    def frozen():
        model = gpt2()
        model.transformer.h[1].attn.requires_grad_(False)
        return model

    actual, expected = record(frozen, plain, probe=probe)[0], record(gpt2, plain, probe=probe)[0]
    assert_same_record(actual, expected, ["mixing", "output_grad_rms"])
    np.testing.assert_allclose(
        actual["param_grad_norm"], expected["param_grad_norm"].where(expected["source"] != "attn.1")
    )


def test_dropout_is_recorded_as_it_fell(record):
    outputs = []

    def body(model):
        with model.transformer.h[0].mlp.register_forward_hook(lambda *call: outputs.append(call[2])):
            plain(model)

    actual, _ = record(lambda: gpt2(dropout=0.5), body)
    assert (outputs[0] == 0).float().mean() > 0.4
    assert float(actual["output_rms"].sel(source="mlp.0", stat="mean")) == pytest.approx(float(rms(outputs[0]).mean()))
    assert abs(actual["mixing"] - 1).max() < 1e-4


def test_dropout_that_no_hook_can_see_suggests_a_probe(record):
    def opt():
        torch.manual_seed(0)
        return tiny("opt", vocab_size=256, ffn_dim=96, word_embed_proj_dim=64, dropout=0.3)().train()

    with pytest.warns(al.LensWarning, match="probe="):
        assert record(opt, plain)[0]["mixing"][-1].isnull().all()
    assert abs(record(opt, plain, probe=PROBE)[0]["mixing"] - 1).max() < 1e-4


def test_evaluation_and_generation_do_not_leak_in(record):
    def with_evaluation(model):
        with torch.no_grad():
            model(PROBE)
        plain(model)
        model.eval()(PROBE)
        model.generate(PROBE, attention_mask=PROBE > 0, max_new_tokens=2, pad_token_id=0)

    assert_same_record(record(gpt2, with_evaluation)[0], record(gpt2, plain)[0], rtol=0, atol=0)


@both_models
def test_a_watched_model_can_be_copied_and_saved_and_the_copy_records_nothing(record, make):
    def with_copies(model):
        plain(model)
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
            next_token_loss(twin, PROBE).backward()

    assert_same_record(record(make, with_copies)[0], record(make, plain)[0], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@live_and_probe
@pytest.mark.parametrize("passed", ["wrapper", "inner"])
@pytest.mark.parametrize("first_due", [0, 1])
def test_a_compiled_model_is_recorded_and_never_recompiled(tmp_path, probe, passed, first_due):
    def run(path):
        torch.compiler.reset()
        model, graphs, runs = gpt2(dropout=0 if probe is None else 0.1), [], []

        def backend(graph, _inputs):
            graphs.append(graph)
            return lambda *args: runs.append(1) or graph(*args)

        compiled = torch.compile(model, backend=backend, fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        watched = compiled if passed == "wrapper" else model
        with al.Recorder(watched, path, every=2, probe=probe) if path else nullcontext() as rec:
            for step in range(first_due, 5):
                optimizer.zero_grad()
                with rec.step(step) if rec else nullcontext():
                    plain(compiled)
                if step < 4:
                    optimizer.step()
        return model, len(graphs), len(runs)

    try:
        twin, _, n_steps = run(None)
        model, n_graphs, n_compiled = run(tmp_path / "run.zarr")
    finally:
        torch.compiler.reset()
    assert n_graphs == 1
    assert n_compiled == (2 if probe is None else n_steps)
    assert_same_weights(model, twin)
    assert_same_record(last_record(tmp_path / "run.zarr"), al.capture(twin, BATCH if probe is None else probe))
    np.testing.assert_allclose(
        last_record(tmp_path / "run.zarr")["train_grad_norm"], sublayer_grad_norms(twin), rtol=1e-5
    )
