"""Parameters' gradients, against autograd on an unwatched twin, however the loop treats `.grad`."""

import random
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from oracles import (
    assert_same_record,
    assert_same_weights,
    gpt2,
    grad_norm,
    last_record,
    llama,
    next_token_loss,
    ours,
    rms,
    tokens,
)
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import attnres_lens as al

pytestmark = pytest.mark.slow

BATCH, PROBE = tokens(4, 8), tokens(2, 6, seed=7)
live_and_probe = pytest.mark.parametrize("probe", [None, PROBE], ids=["live", "probe"])


def backward(model, ids=BATCH):
    next_token_loss(model, ids).backward()
    return model


@live_and_probe
@pytest.mark.parametrize(
    ("make", "head"), [(llama, "lm_head"), (gpt2, "lm_head"), (lambda: ours(tie_embeddings=False), "head")]
)
def test_the_heads_norm_and_the_whole_models(record, make, head, probe):
    actual, twin = record(make, backward, probe=probe)
    probed = twin if probe is None else backward(make(), probe)
    for prefix, model in (("train_", twin), ("", probed)):
        assert actual[f"{prefix}model_grad_norm"] == pytest.approx(grad_norm(model), rel=1e-5)
        assert actual[f"{prefix}head_grad_norm"] == pytest.approx(grad_norm(model.get_submodule(head)), rel=1e-5)


def step_in_backward(weights, set_to_none):
    def update(weight):
        with torch.no_grad():
            weight -= 0.1 * weight.grad
        if set_to_none:
            weight.grad = None
        else:
            weight.grad.zero_()

    for weight in weights:
        weight.register_post_accumulate_grad_hook(update)


@live_and_probe
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("stride", [1, 3], ids=["all", "some"])
def test_an_optimizer_in_the_backward_pass(record, probe, set_to_none, stride):
    def make():
        model = ours()
        step_in_backward(list(model.parameters())[::stride], set_to_none)
        return model

    actual, _ = record(make, backward, probe=probe)
    assert_same_record(actual, al.capture(ours(), BATCH if probe is None else probe))
    assert actual["train_model_grad_norm"] == pytest.approx(grad_norm(backward(ours())), rel=1e-5)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_gradients_that_are_used_up_between_micro_batches_have_no_sum(path, set_to_none):
    model = ours()
    step_in_backward(model.parameters(), set_to_none)
    with pytest.warns(al.LensWarning, match="used up"), al.Recorder(model, path) as rec, rec.step(0):
        for half in BATCH.split(2):
            backward(model, half)
    assert last_record(path)["param_grad_norm"].isnull().all() and last_record(path)["n_tokens"] == 32


class AddsIntoGrad(torch.autograd.Function):
    """A product whose backward pass adds into `weight.grad`, and hands the sum back or else returns nothing."""

    @staticmethod
    def forward(ctx, x, weight, hands_back):
        ctx.save_for_backward(x)
        ctx.weight, ctx.hands_back = weight, hands_back
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        weight, (x,) = ctx.weight, ctx.saved_tensors
        total = torch.einsum("bto,bti->oi", grad, x)
        if weight.grad is not None:
            total = weight.grad.add_(total)
        weight.grad = None if ctx.hands_back else total
        return grad @ weight, total if ctx.hands_back else None, None


def fused_llama(hands_back):
    model = llama()
    for layer in model.model.layers:
        linear = layer.mlp.down_proj
        linear.forward = lambda x, linear=linear: AddsIntoGrad.apply(x, linear.weight, hands_back)
    return model


@pytest.mark.parametrize("hands_back", [True, False])
def test_a_layer_that_adds_into_grad_is_measured_alone_and_keeps_its_grad(record, hands_back):
    model, expected = backward(fused_llama(hands_back)), al.capture(llama(), PROBE)
    before = [weight.grad.clone() for weight in model.parameters()]
    assert_same_record(al.capture(model, PROBE), expected)
    assert all(torch.equal(weight.grad, grad) for weight, grad in zip(model.parameters(), before, strict=True))
    assert_same_record(record(lambda: backward(fused_llama(hands_back)), backward, probe=PROBE)[0], expected)

    def in_halves(model):
        for half in BATCH.split(2):
            (next_token_loss(model, half) / 2).backward()

    assert_same_record(record(partial(fused_llama, hands_back), in_halves)[0], al.capture(llama(), BATCH))


def test_a_frozen_embedding_whose_output_takes_a_gradient(record):
    outputs = []

    def make():
        model = llama()
        model.model.embed_tokens.requires_grad_(False)
        model.enable_input_require_grads()
        model.model.embed_tokens.register_forward_hook(lambda *call: outputs.append(call[2]))
        return model

    actual, _ = record(make, backward)
    expected = float(rms(outputs[0].grad).mean()) * BATCH.numel()
    assert actual["output_grad_rms"].sel(source="embed", stat="mean") == pytest.approx(expected, rel=1e-5)
    assert not outputs[-1]._backward_hooks


@pytest.mark.parametrize("saved", [("mm", "_to_copy"), ("mm", "addmm", "index", "add", "mul", "linalg_vector_norm")])
def test_selective_checkpointing_does_not_see_the_hooks(record, saved):
    def policy(_context, operation, *_, **__):
        is_saved = operation.overloadpacket.__name__ in saved
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    def make():
        model = llama().train()
        contexts = partial(create_selective_checkpoint_contexts, policy)
        model.activation_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
        return model

    def body(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = next_token_loss(model, BATCH)
        loss.backward()

    assert_same_record(record(make, body)[0], record(llama, body)[0])


def test_a_training_pass_in_eval_mode_counts(record):
    actual, _ = record(lambda: gpt2(dropout=0.5).train(), lambda model: backward(model.eval()), mask=BATCH > 0)
    assert_same_record(actual, al.capture(gpt2(), BATCH))


@live_and_probe
@pytest.mark.parametrize("generator", ["numpy", "python", "its own"])
def test_our_passes_leave_every_generator_as_it_was(record, probe, generator):
    def make():
        model = gpt2()
        random.seed(0), np.random.seed(0)
        model.generator = np.random.default_rng(0)
        draw = {"numpy": np.random.random, "python": random.random, "its own": model.generator.random}[generator]
        model.transformer.h[0].mlp.act.register_forward_hook(lambda *call: call[2] * draw())
        return model

    actual, twin = record(make, backward, probe=probe)
    assert actual["train_model_grad_norm"] == pytest.approx(grad_norm(twin), rel=1e-5)


def test_what_a_model_stores_on_itself_is_as_it_was():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.calls, self.lengths, self.last = gpt2(), torch.zeros(()), deque(), None

        def forward(self, ids):
            self.calls += 1
            self.lengths.append(ids.shape[1])
            self.last = self.inner(ids)
            return self.last.logits

    model = Remembering()
    logits = model(BATCH)
    al.capture(model, PROBE)
    assert (model.calls, list(model.lengths)) == (1, [8]) and model.last["logits"] is logits


@pytest.mark.parametrize("options", [{}, {"probe": PROBE}, {"replay": True}], ids=["live", "probe", "replay"])
def test_the_users_own_hooks_keep_only_what_the_training_showed_them(record, options):
    activations = []

    def make():
        model = gpt2()
        model.transformer.h[0].mlp.register_forward_hook(lambda *call: activations.append(call[2]))
        activations.clear()
        return model

    def body(model):
        (next_token_loss(model, BATCH) + 1e-3 * sum(kept.square().mean() for kept in activations)).backward()

    record(make, body, **options)
    assert [kept.shape for kept in activations] == [(4, 8, 48)]


def test_a_probe_takes_the_loops_autocast_if_a_layer_needs_it(path):
    def needs_half(_module, _args, output):
        if output.dtype != torch.bfloat16:
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")

    model = llama()
    wiring = al.find_wiring(model, PROBE)
    model.model.layers[0].self_attn.q_proj.register_forward_hook(needs_half)
    with al.Recorder(model, path, every=1, probe=PROBE, wiring=wiring) as rec:
        for step in range(2):
            with rec.step(step), torch.autocast("cpu", torch.bfloat16):
                backward(model)
    with torch.autocast("cpu", torch.bfloat16):
        expected = al.capture(model, PROBE, wiring=wiring)
    for step in range(2):
        assert_same_record(al.open_run(path)["depth"].to_dataset().sel(step=step), expected)


def test_a_long_probe_leaves_a_cache_as_it_was():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, twin = (llama(rope_parameters=rope, max_position_embeddings=8) for _ in range(2))
    al.capture(model, {"inputs_embeds": torch.randn(1, 40, 48)}, grads=False)
    assert torch.equal(model(tokens(1, 12)).logits, twin(tokens(1, 12)).logits)
    assert_same_weights(model, twin)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", [torch.neg, lambda weight: weight * 2, lambda weight: weight.flip(0)])
def test_the_fingerprint_sees_a_changed_head(dtype, change):
    from attnres_lens.hooks.core.parameters import fingerprint

    head = nn.Linear(512, 512, bias=False, dtype=dtype)
    before = fingerprint(head)
    head.weight.data = change(head.weight.data)
    assert fingerprint(head) != before


def test_the_recorder_knows_its_weights_and_says_when_its_loss_is_unused(path):
    model = ours()
    with pytest.warns(al.LensWarning, match="no probe="):
        rec = al.Recorder(model, path, loss=lambda output, _: output.sum(), loss_name="ce")
    with rec, rec.step(0):
        backward(model)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    before, after = (al.capture(weights, PROBE)["sample_fingerprint"].item() for weights in (ours(), model))
    attrs = al.open_run(path).attrs
    assert last_record(path)["sample_fingerprint"].item() == before != after
    assert (attrs["final_weights"], attrs["loss_name"]) == ({"step": 1, "sample_fingerprint": after}, "ce")
