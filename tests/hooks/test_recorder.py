"""The recorder in a plain loop: what it stores, and what it refuses."""

import gc
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from loops import train
from oracles import assert_same_record, assert_same_weights, gpt2, hooks_on, last_record, next_token_loss, ours, tokens
from zoo.ports import VOCAB, make_port

import attnres_lens as al
from attnres_lens.hooks.measure.forward_pass import ForwardPass
from attnres_lens.hooks.recording import record_builder
from attnres_lens.store.table import Table

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("probe", [None, tokens(seed=9, vocab=VOCAB)], ids=["live", "probe"])
@pytest.mark.parametrize("make", [ours, make_port, lambda: gpt2(dropout=0.2)])
def test_training_with_and_without_the_recorder_is_bit_identical(path, make, probe, background):
    expected = train(make())
    state = torch.get_rng_state()
    model = make()
    with al.Recorder(model, path, every=2, probe=probe, per_token=True, background=background) as rec:
        train(model, rec)
    assert_same_weights(model, expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert not hooks_on(model)
    run = al.open_run(path)
    assert run["depth"]["step"].values.tolist() == run["tokens"]["step"].values.tolist() == [0, 2]
    assert run["depth"]["tokens_seen"].values.tolist() == [0, 20]
    assert run["depth"]["unexplained"].max() < 1e-5
    assert run["scalars"]["loss"].count() == 4


@pytest.mark.parametrize("probe", [None, tokens(seed=9)], ids=["live", "probe"])
@pytest.mark.parametrize("make", [ours, gpt2])
def test_a_record_is_the_capture_of_its_batch(path, make, probe):
    model = make()
    with al.Recorder(model, path, probe=probe) as rec, rec.step(0):
        next_token_loss(model, tokens()).backward()
    assert_same_record(last_record(path), al.capture(model, tokens() if probe is None else probe))
    np.testing.assert_allclose(
        last_record(path)["train_grad_norm"], al.capture(model, tokens())["param_grad_norm"], rtol=1e-5
    )


def test_steps_that_are_not_due_have_no_hook(path):
    model = ours()
    with al.Recorder(model, path, every=5) as rec:
        assert not hooks_on(model)
        with rec.step(1):
            assert not hooks_on(model)


def test_the_mask_comes_from_the_call_or_from_the_step(path):
    model, ids = make_port(), tokens(4, 6, vocab=VOCAB)
    mask = torch.arange(6) < torch.tensor([6, 3, 2, 5])[:, None]
    with al.Recorder(model, path, every=1) as rec:
        for step, given in enumerate([mask, mask.split([1, 3]), None]):
            with rec.step(step, mask=given):
                for part in ids.split([1, 3]):
                    next_token_loss(model, part).backward()
    depth = al.open_run(path)["depth"].to_dataset()
    assert depth["n_tokens"].values.tolist() == [16, 16, 24]
    assert depth["tokens_seen"].values.tolist() == [0, 16, 32]
    expected = al.capture(model, {"input_ids": ids, "attention_mask": mask})
    assert_same_record(depth.isel(step=1), expected, ["alpha", "input_rms"])

    model = ours()
    with al.Recorder(model, path.with_name("call.zarr"), every=2) as rec:
        for step in range(3):
            with rec.step(step):
                model(ids, mask).sum().backward()
    record = last_record(path.with_name("call.zarr"))
    assert record["n_tokens"] == 16
    assert np.isnan(record["tokens_seen"])  # step 1 was not counted, and padded batches vary


def test_scalars_of_any_name_at_any_pace(path):
    with al.Recorder(ours(), path, config={"lr": float("nan"), "out": path}) as rec:
        counter = torch.tensor(1.0)
        rec.log(0, loss=counter, **{"train/lr": np.float32(0.5)})
        counter += 1
        rec.flush()
        rec.log(3, loss=torch.tensor([2.0], dtype=torch.bfloat16))
        rec.log(0, late=7)
        for bad, message in [
            ({"loss": "high"}, "single numbers"),
            ({"train.lr": 1}, "one name"),
            ({"step": 1}, "name"),
        ]:
            with pytest.raises(al.InputError, match=message):
                rec.log(3, **bad)
        rec.flush()
        rec.log(2, loss=1)
        with pytest.warns(al.LensWarning, match=r"left out \(step 2: {'loss': 1.0}"):
            rec.close()
    scalars = al.open_run(path)["scalars"].to_dataset()
    np.testing.assert_equal(
        {name: variable.values.tolist() for name, variable in scalars.variables.items()},
        {"step": [0, 3], "loss": [1, 2], "train.lr": [0.5, np.nan], "late": [7, np.nan]},
    )
    json.loads((path / "zarr.json").read_text(), parse_constant=pytest.fail)


def test_an_error_in_the_loop_keeps_what_was_recorded_and_leaves_no_hook(path):
    model = ours()
    with pytest.raises(ZeroDivisionError), al.Recorder(model, path, every=1) as rec:
        train(model, rec, range(2))
        with rec.step(2):
            model(tokens())
            _ = 1 / 0
    run = al.open_run(path)
    assert (run["depth"].sizes["step"], run["scalars"].sizes["step"], run.attrs["state"]) == (2, 2, "interrupted")
    assert not hooks_on(model)


def test_mistakes_in_the_set_up_are_errors_and_leave_no_run(path):
    model = ours()
    with pytest.raises(al.InputError, match=r"not model\.forward"), al.Recorder(model, path) as rec, rec.step(0):
        model.forward(tokens()).sum().backward()
    with pytest.raises(al.WiringError, match="Closest"):
        al.Recorder(model, path, wiring=al.Wiring(reads=["layer.*.norm"], writes=["layers.*.*.fn"]))
    assert not path.exists()
    with al.Recorder(model, path, every=1) as rec:
        train(model, rec, [0])
        with pytest.raises(al.InputError, match="once per optimizer step"):
            train(model, rec, [0])


def test_a_step_without_backward_says_so(path):
    model = ours()
    with pytest.warns(al.LensWarning, match="No backward pass"), al.Recorder(model, path) as rec, rec.step(0):
        model(tokens())
    assert last_record(path)["output_grad_rms"].isnull().all() and last_record(path)["alpha"].notnull().any()


def test_a_failed_measurement_is_marked_missing_and_training_goes_on(path, monkeypatch):
    model, label, calls = ours(), record_builder.label, iter(range(9))
    monkeypatch.setattr(record_builder, "label", lambda *args: 1 / 0 if next(calls) == 1 else label(*args))
    with pytest.warns(al.LensWarning, match="Step 1 is not recorded"), al.Recorder(model, path, every=1) as rec:
        train(model, rec)
    run = al.open_run(path)
    assert (run["depth"]["step"].values.tolist(), run.attrs["missing_steps"]) == ([0, 2, 3], [1])
    assert_same_weights(model, train(ours()))


def test_a_diverged_model_is_recorded_with_its_nans(path):
    model = ours()
    with al.Recorder(model, path, every=1) as rec:
        train(model, rec, [0])
        with torch.no_grad():
            model.layers[1].mlp.fn.out.weight.fill_(torch.inf)
        train(model, rec, [1])
    record = last_record(path)
    assert record["mixing"][:, 0].isnull().values.tolist() == [False] * 4 + [True] * 3
    assert not record["overflow"]


def test_resuming_from_an_earlier_step_sets_the_replaced_records_aside(path):
    with al.Recorder(model := ours(), path, every=1, resume=True, per_token=True) as rec:
        train(model, rec, range(16))
    before = al.open_run(path)
    old = before["depth"]["mixing"].values
    with al.Recorder(model := ours(seed=1), path, every=1, resume=True, per_token=True) as rec:
        train(model, rec, range(10, 13), offset=1.0)

    run = al.open_run(path)
    for group in ("depth", "scalars", "tokens"):
        assert run[group]["step"].values.tolist() == list(range(13))
    assert run["scalars"]["marker"].values.tolist() == [0] * 10 + [1] * 3
    assert run["depth"]["tokens_seen"].values.tolist() == list(range(0, 130, 10))
    np.testing.assert_array_equal(run["depth"]["mixing"][:10], old[:10])
    assert_same_record(run["depth"].to_dataset().sel(step=10), al.capture(ours(seed=1), tokens(seed=10, vocab=VOCAB)))
    aside = al.open_run(path.parent / run.attrs["set_aside"][0])
    np.testing.assert_array_equal(aside["depth"]["mixing"], old[10:])
    assert aside["scalars"]["step"].values.tolist() == list(range(10, 16))
    assert list(al.open_runs(path.parent)) == ["run"]
    with pytest.raises(al.StoreError, match="rewound"):
        before["depth"]["mixing"].load()


@pytest.mark.parametrize("other", [gpt2, lambda: ours(d_model=32), lambda: ours("full")])
def test_resuming_with_another_model_is_refused(path, other):
    with al.Recorder(model := ours(), path) as rec:
        train(model, rec)
    root = (path / "zarr.json").read_bytes()
    with pytest.raises(al.InputError, match="another model"):
        al.Recorder(other(), path, resume=True)
    assert (path / "zarr.json").read_bytes() == root


def test_a_resumed_run_keeps_the_names_that_an_earlier_discovery_gave(path):
    found = al.find_wiring(model := gpt2(), tokens(vocab=VOCAB))
    readers, sources = (
        [replace(row, name=row.name.replace("mlp", "ffn")) for row in rows] for rows in (found.reads, found.writes)
    )
    with al.Recorder(model, path, every=1, wiring=replace(found, reads=readers, writes=sources)) as rec:
        train(model, rec, range(2))
    with al.Recorder(model, path, every=1, resume=True) as rec:
        train(model, rec, range(2, 4))
    depth = al.open_run(path)["depth"]
    assert depth["step"].values.tolist() == [0, 1, 2, 3]
    assert depth["source"].values.tolist()[:3] == ["embed", "attn.0", "ffn.0"]
    np.testing.assert_allclose(depth["mixing"].sel(reader="final"), 1, atol=1e-3)


def test_a_resume_that_is_refused_or_fails_at_once_replaces_nothing(path):
    with al.Recorder(model := make_port(2), path, every=1) as rec:
        train(model, rec)
    root = (path / "zarr.json").read_bytes()
    model = make_port(4)
    with pytest.raises(al.InputError, match="differs"), al.Recorder(model, path, every=2, resume=True) as rec:
        train(model, rec, [1])
        rec.flush()
        train(model, rec, [2])
    with pytest.raises(ZeroDivisionError), al.Recorder(make_port(2), path, resume=True) as rec, rec.step(0):
        _ = 1 / 0
    assert (path / "zarr.json").read_bytes() == root


def test_logging_before_a_resumed_loop_does_not_rewind_the_run(path):
    for steps in (range(4), range(3, 5)):
        with al.Recorder(model := ours(), path, every=1, resume=True) as rec:
            rec.log(0, size=steps.start)
            rec.flush()
            train(model, rec, steps)
    run = al.open_run(path)
    assert run["depth"]["step"].values.tolist() == [0, 1, 2, 3, 4] and run["scalars"]["size"][0] == 3


def test_ctrl_c_in_the_middle_of_a_write_leaves_whole_records(path, monkeypatch):
    create, arrays = Table._create, iter(range(99))

    def interrupting(*args):
        if next(arrays) == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return create(*args)

    monkeypatch.setattr(Table, "_create", interrupting)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt), al.Recorder(model := ours(), path, every=1) as rec:
            train(model, rec)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert al.open_run(path)["depth"]["step"].values.tolist() == [0]
    assert_same_record(last_record(path), al.capture(ours(), tokens(vocab=VOCAB)))


@pytest.mark.parametrize("where", ["their backward", "our hook"])
def test_a_step_whose_backward_pass_went_wrong_is_missing_and_not_wrong(path, monkeypatch, where):
    def fail(*_):
        raise torch.OutOfMemoryError

    model = ours()
    with pytest.warns(al.LensWarning, match="Step 0 is not recorded"), al.Recorder(model, path) as rec, rec.step(0):
        if where == "our hook":
            monkeypatch.setattr(ForwardPass, "_keep_gradient", fail)
        else:
            with model.embed.weight.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
                next_token_loss(model, tokens()).backward()
        next_token_loss(model, tokens()).backward()
    assert al.open_run(path).attrs["missing_steps"] == [0]


def test_passes_on_two_threads_at_once_are_refused(path):
    model, both_inside = ours(), threading.Barrier(2, timeout=30)
    model.head.register_forward_hook(lambda *_: [both_inside.wait(), None][1])
    with pytest.raises(al.InputError, match="DataParallel"), al.Recorder(model, path) as rec, rec.step(0):
        with ThreadPoolExecutor(2) as pool:
            losses = list(pool.map(lambda _: next_token_loss(model, tokens()), range(2)))
        sum(losses).backward()


@pytest.mark.parametrize("resume", [False, True])
def test_a_second_writer_is_refused(path, resume):
    with al.Recorder(ours(), path), pytest.raises(al.OccupiedError, match="Another writer"):
        al.Recorder(ours(), path, resume=resume)


def test_a_slow_background_write_does_not_hold_up_the_loop_and_is_drained(path, monkeypatch):
    model, gate, label, seen = ours(), threading.Event(), record_builder.label, []
    monkeypatch.setattr(record_builder, "label", lambda *args: gate.wait(30) and label(*args))
    on_record = lambda step, _: seen.append((step, threading.current_thread()))  # noqa: E731
    with al.Recorder(model, path, every=1, background=True, on_record=on_record) as rec:
        train(model, rec, range(3))
        assert "depth" not in al.open_run(path).children
        gate.set()
        train(model, rec, range(3, 12))
    assert al.open_run(path)["depth"]["step"].values.tolist() == list(range(12))
    assert seen == [(step, threading.current_thread()) for step in range(12)]


def test_memory_is_flat_over_200_records(path):
    def live_tensors():
        gc.collect()
        return sum(type(alive) is torch.Tensor for alive in gc.get_objects())

    model = ours(n_layers=1)
    with al.Recorder(model, path, every=1) as rec:
        train(model, rec, range(10))
        early = live_tensors()
        train(model, rec, range(10, 200))
        assert live_tensors() == early
