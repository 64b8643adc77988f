"""`spikes=True` in real loops: its numbers against plain torch, and planted faults."""

import copy
import math
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from oracles import gpt2, hooks_on, next_token_loss, ours, tokens
from torch.nn import functional as F

import attnres_lens as al
from attnres_lens.hooks.recording.spikes import triggers

pytestmark = pytest.mark.slow

FAULT = 30


def counting(step, n_rows=4):
    """Rows that count upwards, which a model learns in a few steps. At `FAULT`, `bad_batch` breaks row 2."""
    starts = torch.randint(8, (n_rows, 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(12)) % 8 + ord("a")


def bad_batch(step):
    ids = counting(step)
    if step == FAULT:
        ids[2] = torch.tensor(list(b"#not a text!"))
    return ids


def small(**config):
    return ours(n_layers=2, d_model=32, **config)


def train(model, path=None, batch=counting, steps=FAULT + 6, before=None, logs="in time", call=None, **options):
    """`before(step, optimizer)` may plant a fault. Without a path, it is the same loop without a recorder."""
    optimizer = torch.optim.AdamW([{"params": [weight]} for weight in model.parameters()], 3e-3, fused=True)
    options = {"every": 1000, "tokens": 16, "spikes": True} | options
    with al.Recorder(model, path, **options) if path else nullcontext() as rec:
        for step in range(steps):
            if before:
                before(step, optimizer)
            with rec.step(step) if rec else nullcontext():
                loss = next_token_loss(model if call is None else call, batch(step))
                loss.backward()
                if logs == "after moving inside":
                    optimizer.step()
            if rec and logs == "in time":
                rec.log(step, loss=loss)
            if logs != "after moving inside":
                optimizer.step()
            if rec and logs != "in time":
                rec.log(step, loss=loss)
            optimizer.zero_grad()
    return al.open_run(path) if path else None


def found(run, kind="loss_spike"):
    table = al.analysis.findings(run).to_dataframe()
    return table[table["kind"] == kind][["step", "where"]].values.tolist()


def same_weights(model, twin):
    return all(map(torch.equal, model.parameters(), twin.parameters()))


def part_of(name):
    """Our decoder's parameters by their names."""
    words = name.split(".")
    if words[0] == "layers" and words[3] == "fn":
        return f"{words[2]}.{words[1]}"
    return words[0] if words[0] in ("embed", "head") else "other"


def norms_by_part(tensors, parts):
    squares = {
        part: [tensor.double().square().sum() for name, tensor in tensors if part_of(name) == part] for part in parts
    }
    return [math.sqrt(sum(found)) if found else math.nan for found in squares.values()]


@pytest.mark.parametrize("tied", [False, True])
def test_each_steps_numbers_are_those_of_plain_torch_before_unscaling_and_clipping(path, tied):
    model, scaler = small(tie_embeddings=tied), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    parts = ["embed", "attn.0", "mlp.0", "attn.1", "mlp.1", "head", "other"]
    gradients, updates = [], []
    with al.Recorder(model, path, every=3, scaler=scaler, spikes=True) as rec:
        for step in range(1, 5):  # the first is not recorded
            before = copy.deepcopy(model.state_dict())
            with rec.step(step):
                for half in tokens(4, 8, seed=step).chunk(2):
                    scaler.scale(next_token_loss(model, half) / 2).backward()
                scaler.unscale_(optimizer)
                gradients.append(norms_by_part([(name, w.grad) for name, w in model.named_parameters()], parts))
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            moved = norms_by_part([(name, w.detach() - before[name]) for name, w in model.named_parameters()], parts)
            updates.append(
                np.divide(moved, norms_by_part([(n, before[n]) for n, _ in model.named_parameters()], parts))
            )
    rows = al.open_run(path)["steps"]
    assert rows["part"].values.tolist() == parts and rows["step"].values.tolist() == [1, 2, 3, 4]
    np.testing.assert_allclose(rows["grad_norm"], gradients, rtol=1e-5)
    np.testing.assert_allclose(rows["model_grad_norm"], np.nansum(np.square(gradients), axis=1) ** 0.5, rtol=1e-5)
    np.testing.assert_allclose(rows["update_ratio"][:3], updates[:3], rtol=0.25)
    assert rows["update_ratio"][3].isnull().all()


def test_no_module_is_hooked_and_a_copy_made_inside_a_step_is_plain(path):
    model = gpt2()
    with al.Recorder(model, path, spikes=True) as rec:
        for step in range(2):
            with rec.step(step):
                next_token_loss(model, tokens()).backward()
                if step:
                    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
                    assert pickle.loads(pickle.dumps(model))._compiled_call_impl is None
    assert not hooks_on(model) and "_compiled_call_impl" not in vars(model)


@pytest.mark.parametrize(("residual", "where"), [("block", "mlp.0"), ("standard", "head")])
def test_a_jump_of_one_parts_learning_rate_is_placed(path, residual, where):
    model = small(residual=residual)

    def jump(step, optimizer):
        """On so easy a task a long step may do good, so this one goes uphill."""
        for (name, _), group in zip(model.named_parameters(), optimizer.param_groups, strict=True):
            group["lr"] = -0.3 if step == FAULT and part_of(name) == where else 3e-3

    run = train(model, path, before=jump)
    assert found(run) == [[FAULT + 1, where]]
    assert al.analysis.spike_records(run)["step"].values.tolist() == [FAULT + 1]


def test_a_bad_batch_is_recorded_as_it_was_and_the_training_is_unchanged(path, tmp_path):
    model, twin, stopped = small(), small(), small()
    run = train(model, path, bad_batch)
    train(twin, None, bad_batch)
    assert found(run) == [[FAULT, "batch"]] and same_weights(model, twin)
    assert run["depth"]["step"].values.tolist() == [0]

    train(stopped, None, bad_batch, steps=FAULT)
    ids, record = bad_batch(FAULT), al.analysis.spike_records(run).sel(step=FAULT)
    losses = F.cross_entropy(stopped(ids)[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none").detach()
    assert record["trigger"] == "loss" and record["worst_sequence_text"].values[0] == "#not a text!"
    np.testing.assert_allclose(record["worst_sequence_loss"], losses.mean(1).sort(descending=True).values, rtol=1e-5)
    rows, positions = record["worst_token_sequence"].values, record["worst_token_position"].values
    np.testing.assert_allclose(losses[rows, positions], losses.flatten().topk(16).values, rtol=1e-6)
    assert record["worst_token_text"].values.tolist() == [chr(token) for token in ids[rows, positions + 1]]
    expected = al.capture(stopped, ids, tokens=16)
    for name in ("mixing", "output_rms", "output_grad_rms", "param_grad_norm", "loss"):
        np.testing.assert_allclose(record[name], expected[name], rtol=1e-4, atol=1e-6)
    assert "Loss spike: run" in al.reporting.report(run, tmp_path / "report.html").read_text("utf-8")


def test_a_replay_draws_no_random_number_and_text_can_be_left_out(path):
    model = gpt2(dropout=0.1)
    run = train(model, path, bad_batch, spike_text=False, per_token=True, probe=counting(0))
    twin = gpt2(dropout=0.1)
    train(twin, None, bad_batch)
    record = al.analysis.spike_records(run).sel(step=FAULT)
    assert same_weights(model, twin) and record["worst_sequence"][0] == 2 and "token_id" not in record
    assert not any(record["worst_sequence_text"].values) and not any(record["worst_token_text"].values)


def test_where_the_loss_is_logged_late_the_gradient_sets_the_record_off(path):
    def wild_batch(step, optimizer):
        handles[:] = [handle.remove() for handle in handles if handle]
        if step == FAULT:
            handles.append(model.head.weight.register_hook(lambda grad: grad * 50))

    model, handles = small(), []
    run = train(model, path, bad_batch, before=wild_batch, logs="after moving")
    assert al.analysis.spike_records(run)["trigger"].sel(step=FAULT) == "gradient"
    assert found(run, "gradient_spike") == [[FAULT, "head"]]


def test_weights_that_have_moved_are_never_replayed(path):
    with pytest.warns(al.LensWarning, match="weights had moved"):
        run = train(small(), path, bad_batch, logs="after moving inside")
    assert "spikes" not in run.children and found(run) == [[FAULT, "batch"]]


def test_the_first_non_finite_value_is_placed_and_recorded_once(path):
    model = small()

    def overflow(step, optimizer):
        if step == 5:
            model.layers[1].attn.fn.register_forward_hook(lambda module, args, output: output * math.inf)

    run = train(model, path, steps=9, before=overflow)
    assert found(run, "non_finite") == [[5, "attn.1"]]
    assert al.analysis.spike_records(run)["trigger"].values.tolist() == ["non_finite"]
    assert "first not finite at step 5" in al.plot.spike(run).to_json()


def test_a_gradient_that_is_not_finite_is_placed_where_the_backward_pass_met_it(path):
    model = small()

    def poison(step, optimizer):
        if step == 3:
            model.layers[0].mlp.fn.register_full_backward_pre_hook(lambda module, grads: (grads[0] * math.nan,))

    assert found(train(model, path, steps=5, before=poison), "non_finite") == [[3, "mlp.0"]]


def test_an_update_that_breaks_all_weights_is_not_laid_on_the_first_source(path):
    def overflow(step, optimizer):
        for group in optimizer.param_groups:
            group["lr"] = math.inf if step == 3 else 3e-3

    run = train(small(), path, steps=6, before=overflow)
    assert found(run, "non_finite") == [[4, ""]] and "Look at the optimizer" in al.analysis.findings(run)["text"].item()


def test_a_head_that_overflows_is_blamed(path):
    model = small()

    def overflow(step, optimizer):
        if step == 3:
            model.head.register_forward_hook(lambda module, args, output: output * math.inf)

    assert found(train(model, path, steps=5, before=overflow), "non_finite") == [[3, "head"]]


def test_the_nan_of_a_batch_without_targets_is_not_laid_on_the_head(path):
    model, ids = gpt2(n_layer=1), counting(0)
    with pytest.warns(al.LensWarning, match="without targets"), al.Recorder(model, path, spikes=True) as rec:
        for step, labels in enumerate([ids, torch.full_like(ids, -100), ids]):
            with rec.step(step):
                model(ids, labels=labels).loss.backward()
            model.zero_grad()
    run = al.open_run(path)
    assert found(run, "non_finite") == [[1, ""]] and "without targets" in al.analysis.findings(run)["text"].item()


@pytest.mark.parametrize(
    ("logged_steps", "logs_inside", "expected"),
    [
        ([0, 1, 2, 3, 4], False, [math.nan, 3, 3, 3, 3]),
        ([0, 1, 2, 4], False, [math.nan, 3, 3, math.nan, 3]),
        ([0, 3], True, [math.nan, 1, 1, 1, 1]),
        ([2, 3], False, [1, 1, 1, 1, 1]),
    ],
)
def test_a_logged_loss_is_never_mixed_with_a_returned_one_of_another_size(path, logged_steps, logs_inside, expected):
    model, ids = gpt2(n_layer=1), counting(0)
    with al.Recorder(model, path, spikes=True, tokens=16) as rec:
        for step in range(5):
            with rec.step(step):
                loss = model(ids, labels=ids).loss
                loss.backward()
                if logs_inside and step in logged_steps:
                    rec.log(step, loss=3 * loss)
            if not logs_inside and step in logged_steps:
                rec.log(step, loss=3 * loss)
    np.testing.assert_allclose(al.open_run(path)["steps"]["loss"] / loss.item(), expected, rtol=1e-5)


def test_a_replica_of_data_parallel_runs_its_own_weights(path):
    model = small()
    wrapper = torch.nn.DataParallel(model)
    with al.Recorder(model, path, probe=tokens(), spikes=True) as rec, rec.step(1):
        next_token_loss(wrapper, tokens()).backward()
        assert model._replicate_for_data_parallel()._compiled_call_impl is None
    assert al.open_run(path)["steps"]["model_grad_norm"].item() > 0


def test_train_watches_spikes_when_asked_and_trains_the_same(tmp_path):
    from attnres_lens.cli import main

    (tmp_path / "text.txt").write_text("Some text to train on.\n" * 99)
    sizes = ["--steps", "4", "--batch-size", "2", "--seq-len", "16", "--n-layers", "1", "--held-out-sequences", "2"]
    for name, flags in {"plain": [], "watched": ["--spikes"]}.items():
        main(["train", str(tmp_path / "text.txt"), "--out", str(tmp_path / f"{name}.zarr"), *sizes, *flags])
    plain, watched = al.open_runs(tmp_path).values()
    assert "steps" not in plain.children and plain["scalars"]["loss"].equals(watched["scalars"]["loss"])
    np.testing.assert_allclose(watched["steps"]["model_grad_norm"], plain["scalars"]["grad_norm"], rtol=1e-5)
    np.testing.assert_allclose(watched["steps"]["loss"], plain["scalars"]["loss"])


def test_records_are_limited_and_go_with_a_rewind(path, monkeypatch):
    monkeypatch.setitem(triggers.MAX_RECORDS, "loss", 2)
    model = small()

    def log(steps, **options):
        with al.Recorder(model, path, every=20, tokens=16, spikes=True, **options) as rec:
            for step in steps:
                with rec.step(step):
                    next_token_loss(model, counting(0, 1)).backward()
                rec.log(step, loss=9.0 if step in (15, 16, 25, 35) else 2.0)
                model.zero_grad()
        return al.open_run(path)

    assert log(range(40))["spikes"]["step"].values.tolist() == [15, 25]
    resumed = log(range(20, 23), resume=True)
    assert resumed["spikes"]["step"].values.tolist() == [15]
    assert resumed["steps"]["step"].values.tolist() == list(range(23))


@pytest.mark.parametrize("how", ["wrapped", "in place", "function"])
def test_a_compiled_model_is_compiled_once_and_trains_as_without(path, how):
    def compiled(model):
        if how == "in place":
            return model.compile(backend=backend, fullgraph=True)
        return torch.compile(model if how == "wrapped" else lambda ids: model(ids), backend=backend, fullgraph=True)

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    model, twin, graphs = gpt2(n_layer=1), gpt2(n_layer=1), []
    with pytest.warns(al.LensWarning, match="No call of the model") if how == "function" else nullcontext():
        run = train(model, path, bad_batch, call=compiled(model), probe=counting(0))
    train(twin, None, bad_batch)
    assert len(graphs) == 1 and same_weights(model, twin) and found(run) == [[FAULT, "batch"]]
    assert run["steps"]["model_grad_norm"].notnull().all() and ("spikes" in run.children) == (how != "function")


def test_a_step_that_fails_and_is_tried_again_has_one_row_and_a_replayed_record_is_not_disturbed(path):
    model = small()
    with al.Recorder(model, path, every=1, replay=True, spikes=True) as rec:
        with pytest.raises(MemoryError), rec.step(0):
            next_token_loss(model, tokens(seed=1)).backward()
            raise MemoryError
        model.zero_grad()
        with rec.step(0):
            next_token_loss(model, tokens()).backward()
    run, whole = al.open_run(path), torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert run["steps"]["model_grad_norm"].item() == pytest.approx(whole.item(), rel=1e-5)
    assert run["depth"]["n_tokens"].item() == tokens().numel()


def test_the_trainers_spike_is_caught_although_it_logs_late_and_seldom(path, tmp_path):
    import transformers

    class InOrder(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"input_ids": ids, "labels": ids} for step in range(99) for ids in bad_batch(step))

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": FAULT + 6}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_steps": 2}
    args = transformers.TrainingArguments(tmp_path / "out", learning_rate=3e-3, **sizes, **quiet)
    callback = al.TrainerCallback(path, spikes=True, tokens=16)
    transformers.Trainer(gpt2(), args, train_dataset=InOrder(), callbacks=[callback]).train()
    run = al.open_run(path)
    assert found(run) == [[FAULT, "batch"]]
    assert al.analysis.spike_records(run)["worst_sequence"].sel(step=FAULT)[0] == 2
    means = run["steps"]["loss"].values.reshape(-1, 2).mean(axis=1)
    np.testing.assert_allclose(means, run["scalars"]["loss"].dropna("step"), rtol=1e-3)


@pytest.mark.filterwarnings("ignore")  # Lightning's advice on workers and on its own internals
def test_lightnings_spike_is_caught_before_its_optimizer_moves(path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = small()

        def training_step(self, ids):
            return next_token_loss(self.model, ids)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 3e-3)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callback = al.LightningCallback(path, spikes=True, tokens=16)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, callbacks=[callback], **quiet
    )
    trainer.fit(Module(), iter([half for step in range(FAULT + 6) for half in bad_batch(step).chunk(2)]))
    run = al.open_run(path)
    record = al.analysis.spike_records(run).sel(step=FAULT)
    assert found(run) == [[FAULT, "batch"]] and record["trigger"] == "loss" and record["worst_sequence"][0] == 2
    np.testing.assert_allclose(run["steps"]["loss"], run["scalars"]["loss"], rtol=1e-6)
