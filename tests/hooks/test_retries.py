"""Loops that run out of memory, try again, skip a batch or go back. The record is of what was trained on."""

import numpy as np
import pytest
import torch
from loops import train
from oracles import assert_same_record, gpt2, hooks_on, last_record, next_token_loss, ours, tokens

import attnres_lens as al

pytestmark = pytest.mark.slow

BATCH = tokens(4, 8)


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def in_halves(model):
    for half in BATCH.split(2):
        (next_token_loss(model, half) / 2).backward()


def fail_in_forward(model):
    with model.layers[1].register_forward_hook(out_of_memory):
        model(BATCH)


def fail_in_loss(model):
    model(BATCH)
    out_of_memory()


def fail_as_backward_begins(model):
    logits = model(BATCH)
    logits.grad_fn.register_prehook(out_of_memory)
    logits.sum().backward()


def fail_as_backward_ends(model):
    with model.embed.weight.register_hook(out_of_memory):
        next_token_loss(model, BATCH).backward()


def fail_after_a_micro_batch(model):
    next_token_loss(model, BATCH[:1]).backward()
    out_of_memory()


FAILURES = [fail_in_forward, fail_in_loss, fail_as_backward_begins, fail_as_backward_ends, fail_after_a_micro_batch]


@pytest.mark.parametrize("replay", [False, True], ids=["live", "replay"])
@pytest.mark.parametrize("fail", FAILURES)
def test_a_try_that_is_abandoned_inside_the_step_does_not_count(record, fail, replay):
    def body(model):
        with pytest.raises(torch.OutOfMemoryError):
            fail(model)
        model.zero_grad()
        in_halves(model)

    assert_same_record(record(ours, body, replay=replay)[0], al.capture(ours(), BATCH))


@pytest.mark.parametrize("mask", [None, BATCH > 0], ids=["zeroed in place", "rows of a mask used up"])
def test_the_record_is_missing_where_it_cannot_be_known_what_counts(path, mask):
    model = ours()
    with (
        pytest.warns(al.LensWarning, match="Step 0 is not recorded.*cannot be known"),
        al.Recorder(model, path) as rec,
        rec.step(0, mask=mask),
    ):
        next_token_loss(model, BATCH[:1]).backward()
        model.zero_grad(set_to_none=mask is not None)
        in_halves(model)
    assert al.open_run(path).attrs["missing_steps"] == [0]


@pytest.mark.parametrize("bad_step", [0, 2, 3])
def test_a_step_that_is_tried_again_is_recorded_from_its_second_try(path, bad_step):
    model = ours()
    with al.Recorder(model, path, every=2) as rec:
        for step in range(5):
            if step == bad_step:
                with pytest.raises(torch.OutOfMemoryError), rec.step(step):
                    fail_after_a_micro_batch(model)
            model.zero_grad()
            with rec.step(step):
                in_halves(model)
    run = al.open_run(path)
    assert run["depth"]["tokens_seen"].values.tolist() == [0, 64, 128]
    assert not run.attrs.get("missing_steps") and not hooks_on(model)
    for step in (0, 2, 4):
        assert_same_record(run["depth"].to_dataset().sel(step=step), al.capture(ours(), BATCH))


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_step_that_starts_over_when_the_optimizer_fails_is_recorded_anew(path, bad_step, set_to_none):
    model = ours()
    with al.Recorder(model, path, every=2) as rec:
        for step in range(5):
            for ids in [tokens(8, 8), BATCH] if step == bad_step else [BATCH]:
                with rec.step(step):
                    model.zero_grad(set_to_none)
                    next_token_loss(model, ids).backward()
    depth = al.open_run(path)["depth"].to_dataset()
    assert depth["tokens_seen"].values.tolist() == [0, 64, 128]
    assert_same_record(depth.sel(step=bad_step), al.capture(ours(), BATCH))


def test_entering_the_step_for_each_micro_batch_is_an_error(path):
    model = ours()
    with pytest.raises(al.InputError, match="once per optimizer step"), al.Recorder(model, path) as rec:
        for half in BATCH.split(2):
            with rec.step(0):
                next_token_loss(model, half).backward()


def test_the_record_is_missing_if_only_some_gradients_are_thrown_away(path):
    model = ours()
    with pytest.warns(al.LensWarning, match="Only some gradients"), al.Recorder(model, path) as rec, rec.step(0):
        in_halves(model)
        model.layers.zero_grad()
        in_halves(model)
    assert al.open_run(path).attrs["missing_steps"] == [0]


@pytest.mark.parametrize("replay", [False, True], ids=["live", "replay"])
def test_a_pass_that_is_only_differentiated_does_not_count(record, replay):
    def body(model):
        torch.autograd.grad(next_token_loss(model, tokens()), [model.embed.weight])
        next_token_loss(model, BATCH).backward(inputs=list(model.parameters()))

    assert_same_record(record(ours, body, replay=replay)[0], al.capture(ours(), BATCH))


@pytest.mark.parametrize("skipped", [1, 3])
def test_a_skipped_step_is_listed_as_missing(path, skipped):
    model = ours()
    with pytest.warns(al.LensWarning, match="raised OutOfMemoryError"), al.Recorder(model, path, every=1) as rec:
        train(model, rec, range(skipped))
        with pytest.raises(torch.OutOfMemoryError), rec.step(skipped):
            fail_in_loss(model)
        train(model, rec, range(skipped + 1, 4))
    run = al.open_run(path)
    assert (run.attrs["missing_steps"], run.attrs["state"]) == ([skipped], "finished")
    assert run["depth"]["step"].values.tolist() == [step for step in range(4) if step != skipped]


def test_a_loop_that_goes_back_is_warned_and_goes_on(path):
    model = ours()
    with pytest.warns(al.LensWarning, match="resume=True"), al.Recorder(model, path, every=1) as rec:
        train(model, rec, [0, 1, 2, 1, 2, 3])
    assert al.open_run(path)["depth"]["step"].values.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("probe", [None, BATCH], ids=["live", "probe"])
@pytest.mark.parametrize("error", [KeyError, torch.OutOfMemoryError])
def test_any_failure_of_the_first_discovery_is_an_error(path, probe, error):
    def fail_in_eval_mode(module, *_):
        if not module.training:
            raise error("no kernel for that")

    model = gpt2().train()
    model.transformer.ln_f.register_forward_hook(fail_in_eval_mode)
    with pytest.raises(al.WiringError, match="no kernel for that"), al.Recorder(model, path, probe=probe) as rec:
        train(model, rec)
    assert not path.exists()


def test_two_backward_passes_through_one_graph_leave_only_the_outputs_gradients_unknown(path):
    model = ours()
    with al.Recorder(model, path) as rec, rec.step(0):
        half = next_token_loss(model, BATCH) / 2
        half.backward(retain_graph=True)
        half.backward()
    assert last_record(path)["output_grad_rms"].isnull().all()
    np.testing.assert_allclose(last_record(path)["param_grad_norm"], al.capture(ours(), BATCH)["param_grad_norm"], 1e-5)
