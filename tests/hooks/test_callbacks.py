"""The callbacks, in the real trainers."""

import csv
import time

import numpy as np
import pytest
import torch
import transformers
from logged import board_values, offline_wandb, wandb_axes, wandb_rows  # noqa: F401
from oracles import assert_same_record, assert_same_weights, gpt2, next_token_loss, ours, tokens

import attnres_lens as al
from attnres_lens.hooks.recording.record_builder import RecordBuilder

pytestmark = [pytest.mark.filterwarnings("ignore", "error::attnres_lens.LensWarning"), pytest.mark.slow]

BATCH, PROBE = tokens(4, 8), tokens(2, 6, seed=7)


def fit_with_trainer(folder, callbacks, steps=4, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.1,
        logging_steps=1,
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        **{"report_to": []} | options,
    )
    # The Trainer divides by the number of labels, and the first of a row is never predicted.
    rows = [{"input_ids": row, "labels": torch.cat([torch.tensor([-100]), row[1:]])} for row in BATCH]
    trainer = transformers.Trainer(gpt2(), arguments, train_dataset=rows, eval_dataset=rows, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize("probe", [None, PROBE], ids=["live", "probe"])
def test_the_trainer_is_recorded_before_it_clips(tmp_path, probe):
    trainer = fit_with_trainer(tmp_path / "a", [al.TrainerCallback(tmp_path / "run.zarr", every=2, probe=probe)])
    assert_same_weights(trainer.model, fit_with_trainer(tmp_path / "b", []).model)
    run = al.open_run(tmp_path / "run.zarr")
    depth = run["depth"].to_dataset()
    assert depth["step"].values.tolist() == [0, 2, 4] and run.attrs["state"] == "finished"
    saved = al.load_model(tmp_path / "a" / "checkpoint-2")
    assert_same_record(depth.sel(step=2), al.capture(saved, BATCH if probe is None else probe))
    assert_same_record(depth.sel(step=4), al.capture(trainer.model, BATCH if probe is None else probe))
    assert depth["tokens_seen"].values.tolist() == [0, 64, 128]
    unclipped = al.capture(saved, BATCH)["param_grad_norm"]
    assert unclipped.max() > 1
    np.testing.assert_allclose(depth["train_grad_norm"].sel(step=2), unclipped, rtol=1e-4)
    assert run["scalars"]["loss"].dropna("step").values.tolist() == [
        logs["loss"] for logs in trainer.state.log_history[:4]
    ]


def test_an_evaluation_is_logged_at_the_step_of_its_weights(tmp_path):
    callback = al.TrainerCallback(tmp_path / "run.zarr", every=2, probe=BATCH)
    fit_with_trainer(tmp_path, [callback], eval_strategy="steps", eval_steps=2, eval_on_start=True)
    run = al.open_run(tmp_path / "run.zarr")
    assert run["scalars"]["train_runtime"].sel(step=4) > 0
    np.testing.assert_allclose(run["scalars"]["eval_loss"].sel(step=[0, 2, 4]), run["depth"]["loss"], rtol=1e-6)


def test_a_new_callback_takes_over_from_a_trainer_that_crashed(tmp_path):
    class Crash(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 3:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_with_trainer(tmp_path, [al.TrainerCallback(tmp_path / "run.zarr", every=1), Crash()])
    fit_with_trainer(tmp_path, [al.TrainerCallback(tmp_path / "run.zarr", every=1)], resume=tmp_path / "checkpoint-2")
    assert al.open_run(tmp_path / "run.zarr")["depth"]["step"].values.tolist() == [0, 1, 2, 3, 4]
    assert torch._dynamo.eval_frame._stance.stance == "default"


def test_the_run_resumes_when_the_trainer_does(tmp_path):
    fit_with_trainer(tmp_path, [al.TrainerCallback(tmp_path / "run.zarr", every=1)])
    fit_with_trainer(tmp_path, [al.TrainerCallback(tmp_path / "run.zarr", every=1)], 5, tmp_path / "checkpoint-2")
    run = al.open_run(tmp_path / "run.zarr")
    assert run["depth"]["step"].values.tolist() == [0, 1, 2, 3, 4, 5] and run.attrs["rewinds"] == 1


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_is_recorded_across_micro_batches(tmp_path, precision):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = ours()

        def training_step(self, batch, _index):
            return next_token_loss(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(callbacks):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        options = {
            "accumulate_grad_batches": 2,
            "gradient_clip_val": 0.01,
            "accelerator": "cpu",
            "precision": precision,
        }
        trainer = lightning.Trainer(max_steps=3, callbacks=callbacks, **options, **quiet)
        trainer.fit(task := Task(), torch.utils.data.DataLoader(BATCH, batch_size=2))
        return task

    assert_same_weights(fit([al.LightningCallback(tmp_path / "run.zarr", every=2)]), fit([]))
    run, expected = al.open_run(tmp_path / "run.zarr"), al.capture(ours(), BATCH)
    assert run["depth"]["step"].values.tolist() == [0, 2, 3]
    rtol, atol = (1e-4, 1e-6) if precision == "32-true" else (0.1, 0.01)
    assert_same_record(run["depth"].to_dataset().sel(step=0), expected, rtol=rtol, atol=atol)
    assert float(run["scalars"]["loss"][0]) == pytest.approx(float(expected["loss"]), rel=rtol)


def test_lightning_counts_a_round_of_two_optimizers_as_one_step_also_after_a_resume(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = ours(), False

        def training_step(self, batch):
            loss = next_token_loss(self.net, batch)
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            return loss.detach()

        def configure_optimizers(self):
            weights = list(self.parameters())
            return torch.optim.SGD(weights[:3], lr=0.1), torch.optim.SGD(weights[3:], lr=0.1)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    for epochs, checkpoint in ((1, None), (2, tmp_path / "saved.ckpt")):
        callback = al.LightningCallback(tmp_path / "run.zarr", every=1)
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback], accelerator="cpu", **quiet)
        trainer.fit(task := Task(), torch.utils.data.DataLoader(BATCH, batch_size=2), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
    run = al.open_run(tmp_path / "run.zarr")
    assert run["depth"]["step"].values.tolist() == [0, 1, 2, 3, 4]
    assert run["depth"]["tokens_seen"].values.tolist() == [0, 16, 32, 48, 64]
    assert run["scalars"]["step"].values.tolist() == [0, 1, 2, 3]
    final = run["depth"].to_dataset().sel(step=4)
    assert_same_record(final, al.capture(task.net, BATCH[2:]), ["alpha", "output_rms"])
    assert final["param_grad_norm"].isnull().all()  # the task's loss is not known, and no other stands in for it


def test_headline_scalars_reach_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    model = ours()
    with SummaryWriter(tmp_path / "board") as board:

        def to_board(step, scalars):
            for name, value in scalars.items():
                board.add_scalar(f"depth/{name}", value, step)

        with al.Recorder(model, tmp_path / "run.zarr", every=3, on_record=to_board) as rec, rec.step(3):
            next_token_loss(model, BATCH).backward()
    (event,) = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("depth/final_input_rms")
    final = model.run_with_cache(BATCH)[1]["final.hook_in"]
    assert (event.step, event.value) == (3, pytest.approx(np.median(final.square().mean(-1).sqrt()), rel=1e-5))


@pytest.fixture
def late_records(offline_wandb, monkeypatch):  # noqa: F811
    """Make the writing thread slow, so that records are still on their way when the training ends."""
    add = RecordBuilder.add
    monkeypatch.setattr(RecordBuilder, "add", lambda *args, **kwargs: time.sleep(0.2) or add(*args, **kwargs))
    return offline_wandb


def assert_both_loggers_have_the_run(folder, steps):
    stored = al.open_run(folder / "run.zarr")["depth"]["output_rms"].sel(source="mlp.1", stat="median")
    expected = pytest.approx(dict(zip(steps, stored.values, strict=True)))
    name, board = "depth/output_rms/mlp.1", board_values(folder)  # one file: its writer was not opened again
    assert board[name] == expected and list(board["depth/contribution"]) == steps
    assert {row["depth/step"]: row[name] for row in wandb_rows(folder) if name in row} == expected
    assert wandb_axes(folder)[name] == "depth/step"


def test_the_trainers_own_loggers_get_every_record(tmp_path, late_records):
    callback = al.TrainerCallback(tmp_path / "run.zarr", every=1, background=True)
    trainer = fit_with_trainer(tmp_path, [callback], report_to=["tensorboard", "wandb"])
    late_records.finish()
    assert_both_loggers_have_the_run(tmp_path, [0, 1, 2, 3, 4])
    losses = {row["train/global_step"]: row["train/loss"] for row in wandb_rows(tmp_path) if "train/loss" in row}
    assert losses == {logs["step"]: logs["loss"] for logs in trainer.state.log_history[:4]}


def test_the_trainers_loggers_can_be_turned_off(tmp_path):
    fit_with_trainer(tmp_path, [al.TrainerCallback(tmp_path / "run.zarr", loggers=[])], report_to=["tensorboard"])
    sections = {name.partition("/")[0] for name in board_values(tmp_path)}
    assert "train" in sections and "depth" not in sections


def test_lightnings_own_loggers_get_every_record(tmp_path, late_records):
    import lightning
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = ours()

        def training_step(self, batch):
            return next_token_loss(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    loggers = [TensorBoardLogger(tmp_path), WandbLogger(save_dir=tmp_path, offline=True), CSVLogger(tmp_path / "csv")]
    callback = al.LightningCallback(tmp_path / "run.zarr", every=1, background=True)
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_steps=3, callbacks=[callback], logger=loggers, accelerator="cpu", **quiet)
    trainer.fit(Task(), torch.utils.data.DataLoader(BATCH, batch_size=2))
    late_records.finish()
    assert_both_loggers_have_the_run(tmp_path, [0, 1, 2, 3])
    (table,) = tmp_path.rglob("metrics.csv")
    logged = {
        int(row["step"]): float(row["depth/final_input_rms"]) for row in csv.DictReader(table.read_text().split())
    }
    stored = al.open_run(tmp_path / "run.zarr")["depth"]["input_rms"].sel(reader="final", stat="median")
    assert logged == pytest.approx(dict(enumerate(stored.values)))


def test_a_callback_records_to_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/run.zarr"
    fit_with_trainer(tmp_path, [al.TrainerCallback(url, every=2, storage_options={})])
    run = al.open_run(url)
    assert run["depth"]["step"].values.tolist() == [0, 2, 4] and run.attrs["state"] == "finished"
