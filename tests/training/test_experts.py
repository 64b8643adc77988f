"""Training a mixture of experts: its balance, its losses, and several processes or threads."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from architectures import DEEPSEEK, KIMI, MIXTRAL, command, job_of
from loops import torchrun
from oracles import assert_same_weights, tokens
from torch.nn import functional as F

import attnres_lens as al
from attnres_lens.cli import main
from attnres_lens.training.loop import train
from attnres_lens.training.objective import Objective

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def router_load(model, ids):
    """How many tokens the last layer's router sends to each expert."""
    router, outputs = model.model.layers[-1].mlp.gate, []
    with router.register_forward_hook(lambda _, args, output: outputs.append(output)), torch.no_grad():
        model(ids)
    logits, _, chosen = outputs[0]
    return np.bincount(chosen.flatten(), minlength=logits.shape[-1])


def windows_of(job, count, step):
    training_tokens, _ = job.corpus.split(job.train.seq_len)
    return torch.from_numpy(training_tokens.random_windows(count, job.train.seq_len + 1, job.train.seed, step))


def test_the_auxiliary_loss_is_in_the_gradient_and_not_in_the_logged_loss():
    job = job_of(MIXTRAL | {"router_aux_loss_coef": 0.5})
    model, twin, windows = job.make_model(CPU), job.make_model(CPU), tokens(length=17)
    scalars = Objective(job, model, CPU).backward(model, windows)
    inputs, targets = windows[:, :-1], windows[:, 1:].contiguous()
    output = twin(inputs, labels=inputs, shift_labels=targets, output_router_logits=True)
    output.loss.backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    torch.testing.assert_close(scalars["loss"], F.cross_entropy(output.logits.flatten(0, 1), targets.flatten()))
    torch.testing.assert_close(scalars["aux_loss"], output.aux_loss)


def test_the_bias_follows_the_load_of_the_training_batch_alone():
    job = job_of(KIMI, bias_rate=0.25, steps=1, seq_len=16, batch_size=4, spikes=True)
    load = router_load(job.make_model(CPU), windows_of(job, 4, step=0)[:, :-1])
    list(train(job, CPU))
    bias = al.load_model("run.checkpoints/checkpoint-1").model.layers[-1].mlp.gate.e_score_correction_bias
    assert bias.tolist() == (0.25 * np.sign(load.mean() - load)).tolist()
    assert float(al.open_run("run.zarr")["scalars"]["max_expert_load"][0]) == pytest.approx(load.max() / load.mean())


@pytest.mark.parametrize("kind", ["bias", "auxiliary loss"])
def test_the_load_ends_balanced_and_would_not_by_itself(kind):
    peaks = {}
    for strength in (0, 1):
        values = DEEPSEEK | {"first_k_dense_replace": 0}
        if kind == "auxiliary loss":
            values = MIXTRAL | {"router_aux_loss_coef": 0.05 * strength}
        bias_rate = 0.01 * strength if kind == "bias" else 0.01
        sizes = {"steps": 120, "every": 120, "seq_len": 32, "batch_size": 8}
        job = job_of(values | {"num_hidden_layers": 1}, "block", bias_rate, Path(f"{strength}.zarr"), **sizes)
        list(train(job, CPU))
        load = router_load(al.load_model(f"{strength}.checkpoints/checkpoint-120"), windows_of(job, 64, step=999))
        peaks[strength] = load.max() / load.mean()
    # The busiest of 8 experts can have at most 4 times the mean. An auxiliary loss only approximates even counts.
    assert peaks[1] < (1.4 if kind == "bias" else 1.6) and peaks[0] > 2, peaks


def test_experts_that_nothing_balances_get_a_warning():
    values = DEEPSEEK | {"model_type": "deepseek_v2"}
    with pytest.warns(al.LensWarning, match="nothing balances its experts"):
        job_of(values).make_model(CPU)


def test_stacked_experts_decay_like_any_matrix_and_rates_and_gains_do_not():
    job = job_of(KIMI)
    model = job.make_model(CPU)
    groups = job.make_optimizer(model).param_groups
    spared = {weight for group in groups if not group["weight_decay"] for weight in group["params"]}
    for name, weight in model.named_parameters():
        assert (weight in spared) == name.endswith(("norm.weight", "A_log", "dt_bias")), name


def test_several_threads_give_the_same_gradients_each_time():
    job = job_of(DEEPSEEK | {"num_experts_per_tok": 6})
    model, windows = job.make_model(CPU), tokens(batch=8, length=65)
    objective, gradients, n_threads = Objective(job, model, CPU), [], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for _ in range(5):
            model.zero_grad()
            objective.backward(model, windows)
            gradients.append(model.model.embed_tokens.weight.grad)
    finally:
        torch.set_num_threads(n_threads)
    assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)
    assert not torch.are_deterministic_algorithms_enabled()


def test_bfloat16_changes_the_loss_by_its_rounding_alone():
    losses = []
    for bfloat16 in (False, True):
        job = job_of(KIMI, "block", bfloat16=bfloat16)
        model = job.make_model(CPU)
        losses.append(float(Objective(job, model, CPU).backward(model, tokens(length=17))["loss"]))
    assert 0 < abs(losses[0] - losses[1]) < 0.02


def test_two_processes_with_idle_experts_train_as_one_and_resume():
    # 16 tokens a step make 32 choices, so at least half of the experts get no token.
    arguments = command(KIMI | {"num_experts": 64}, "--batch-size=2", "--seq-len=8")
    torchrun("-m", "attnres_lens", *arguments, "--out=two.zarr")
    unbroken = al.load_model("two.checkpoints/checkpoint-4")
    shutil.rmtree("two.checkpoints/checkpoint-4")
    torchrun("-m", "attnres_lens", *arguments, "--out=two.zarr", "--resume")
    assert_same_weights(al.load_model("two.checkpoints/checkpoint-4"), unbroken)

    assert main([*arguments, "--out=one.zarr"]) == 0
    for name in ("loss", "max_expert_load"):
        np.testing.assert_allclose(*(al.open_run(run)["scalars"][name] for run in ("one.zarr", "two.zarr")), rtol=1e-4)
    models = (al.load_model("one.checkpoints/checkpoint-4"), unbroken)
    alone, together = (model.model.layers[-1].mlp.gate.e_score_correction_bias for model in models)
    assert torch.equal(alone, together) and alone.abs().max() > 0.03
