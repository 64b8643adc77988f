"""Records by replay, where the training step must stay compiled."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from oracles import assert_same_record, assert_same_weights, gpt2, grad_norm, last_record, next_token_loss, tokens
from torch import nn
from torch.nn.attention import flex_attention as flex

import attnres_lens as al

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")]
BATCH = tokens(4, 8)


def with_own_loss(model):
    model(BATCH, labels=BATCH).loss.backward()


def with_both_outputs(model):
    output = model(BATCH, labels=BATCH)
    (output.loss + output.logits.square().mean()).backward()


def in_halves_under_autocast(model):
    for half in BATCH.split(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = next_token_loss(model, half)
        loss /= 2
        loss.backward()


@pytest.mark.parametrize("body", [with_own_loss, with_both_outputs, in_halves_under_autocast])
def test_a_replay_gives_the_live_record_with_the_same_dropout(record, body):
    replayed, live = (record(lambda: gpt2(dropout=0.2).train(), body, replay=replay)[0] for replay in (True, False))
    assert replayed["output_grad_rms"].notnull().all()
    assert_same_record(replayed, live)


def counting_backend(graphs, runs, name="counting"):
    def backend(graph, _inputs):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    backend.__name__ = name
    return backend


@pytest.mark.parametrize("how", ["wrapper", "in place", "each layer"])
def test_a_step_with_cuda_graphs_stays_compiled(path, how):
    def run(recorded):
        torch.compiler.reset()
        model, graphs, runs = gpt2(), [], []
        model.loss_type = "ForCausalLM"  # or else it logs a warning, which cannot be compiled
        options = {"backend": counting_backend(graphs, runs, "cudagraphs"), "fullgraph": True}
        called = torch.compile(model, **options) if how == "wrapper" else model
        for module in {"wrapper": [], "in place": [model], "each layer": model.transformer.h}[how]:
            module.compile(**options)
        with al.Recorder(model, path, every=2) if recorded else nullcontext() as rec:
            for step in range(3):
                torch.optim.SGD(model.parameters(), lr=0.1).step()
                model.zero_grad()
                with rec.step(step) if recorded else nullcontext():
                    with_both_outputs(called)
        return model, len(graphs), len(runs)

    (twin, *expected_counts), (model, *counts) = run(False), run(True)
    assert counts == expected_counts
    assert_same_weights(model, twin)
    assert al.open_run(path).attrs["replayed"] == "CUDA graphs"

    def loss(output, _inputs):
        return output.loss + output.logits.square().mean()

    assert_same_record(last_record(path), al.capture(twin, {"input_ids": BATCH, "labels": BATCH}, loss=loss))


def test_inductors_cuda_graphs_are_noticed_and_a_compiled_function_gets_advice(path):
    model = gpt2()
    torch.compile(lambda: None, mode="reduce-overhead")
    compiled_loss = torch.compile(lambda: next_token_loss(model, BATCH), backend="eager")
    with pytest.raises(al.InputError, match=r"CUDA graphs.*probe="), al.Recorder(model, path) as rec, rec.step(0):
        compiled_loss().backward()


class SlopedAttention(nn.Module):
    """Attention with a learned penalty on distance. `attend` may be hidden in a list, where no search finds it."""

    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.norm, self.qkv, self.out = nn.LayerNorm(48), nn.Linear(48, 144), nn.Linear(48, 48)
        self.slope = nn.Parameter(torch.rand(3))

    def forward(self, h):
        q, k, v = self.qkv(self.norm(h)).unflatten(-1, (3, 3, 16)).permute(2, 0, 3, 1, 4)
        attend, slope = self.attend[0] if isinstance(self.attend, list) else self.attend, self.slope
        mixed = attend(q, k, v, score_mod=lambda score, _, head, i, j: score - slope[head] * (i - j).abs())
        return h + self.out(mixed.transpose(1, 2).flatten(2))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("hidden", [False, True])
def test_flex_attention_stays_compiled_and_its_learned_slopes_get_their_gradient(path, monkeypatch, hidden):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # the CPU's eager backward pass works, if let
    runs = []
    compiled = torch.compile(flex.flex_attention, backend=counting_backend([], runs))

    def make():
        torch.manual_seed(0)
        layers = [SlopedAttention([compiled] if hidden else compiled) for _ in range(2)]
        return nn.Sequential(nn.Embedding(256, 48), *layers, nn.LayerNorm(48), nn.Linear(48, 256))

    twin, model, compiled_calls = make(), make(), []
    next_token_loss(twin, BATCH).backward()
    with al.Recorder(model, path, every=1) as rec:
        for step in range(2):
            model.zero_grad()
            with rec.step(step):
                runs.clear()
                loss = next_token_loss(model, BATCH)
                compiled_calls.append(len(runs))
                loss.backward()
            torch.testing.assert_close(model[1].slope.grad, twin[1].slope.grad)
    assert compiled_calls == [0 if hidden else 2, 2]
    assert al.open_run(path).attrs["replayed"] == "FlexAttention"
    captured = al.capture(model, BATCH)
    assert captured["model_grad_norm"] == pytest.approx(grad_norm(twin), rel=1e-6)
    own = [twin[2].slope, *twin[2].qkv.parameters(), *twin[2].out.parameters()]
    assert captured["param_grad_norm"][2] == pytest.approx(grad_norm(nn.ParameterList(own)), rel=1e-5)
    for step in range(2):
        assert_same_record(al.open_run(path)["depth"].to_dataset().sel(step=step), captured)


def test_what_the_loop_sets_on_a_compiled_model_stays(path):
    model = gpt2().eval()
    model.compile(backend="eager")
    with al.Recorder(model, path, replay=True) as rec, rec.step(0):
        model.train()
        model.temperature = 0.5
        next_token_loss(model, BATCH).backward()
    assert model.training and model.temperature == 0.5


def test_a_loss_that_the_model_does_not_return_leaves_the_outputs_gradients_unknown(record):
    def body(model):
        kept = []
        with model.transformer.h[1].register_forward_hook(lambda *call: kept.append(call[2])):
            (next_token_loss(model, BATCH) + 1e3 * kept[0][0].square().mean()).backward()

    with pytest.warns(al.LensWarning, match="replay's gradients differ"):
        replayed, _ = record(gpt2, body, replay=True)
    assert replayed["output_grad_rms"].isnull().all()
    assert_same_record(replayed, record(gpt2, body)[0], ["mixing", "output_rms", "param_grad_norm"])


def test_a_pass_with_a_cache_is_not_replayed(path):
    model, cache = gpt2(), transformers.DynamicCache()
    with pytest.raises(al.InputError, match="cache"), al.Recorder(model, path, replay=True) as rec, rec.step(0):
        next_token_loss(model, BATCH, past_key_values=cache, use_cache=True).backward()
    assert cache.get_seq_length() == 8
