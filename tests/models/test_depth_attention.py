"""The tuned depth attention against the plain formula, and generation against the plain forward pass."""

import os
import shutil
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import VARIANTS, next_token_loss, ours, paper_formula, tokens
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import attnres_lens as al
from attnres_lens.models import DepthAttention, depth_attention
from attnres_lens.models.schemes.one_token import OneToken, for_decoding
from attnres_lens.models.schemes.two_phase import TwoPhase


class Stack(nn.Module):
    """A user's own model around the exported module."""

    def __init__(self, depth, block_size, width=6):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(depth + 1))
        self.fns = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
        self.depth = DepthAttention(width, depth, block_size)
        for parameter in self.depth.parameters():
            nn.init.normal_(parameter, std=width**-0.25)

    def step(self, index, *state):
        h, state = self.depth.read(state, index)
        return tuple(self.depth.write(state, self.fns[index](self.norms[index](h)), index))

    def forward(self, ids, call=lambda step, *args: step(*args)):
        state = self.depth.start(self.embed(ids))
        for index in range(len(self.fns)):
            state = call(self.step, index, *state)
        return self.norms[-1](self.depth.read(state, len(self.fns))[0])

    def plain(self, ids):
        sources, size = [self.embed(ids)], self.depth.block_size
        for index, reader in enumerate(self.depth.readers):
            blocks = torch.stack([sources[0], *(sum(sources[at : at + size]) for at in range(1, len(sources), size))])
            keys = F.rms_norm(blocks, blocks.shape[-1:], reader.key_gain, eps=1e-6)
            x = self.norms[index](((keys @ reader.query).softmax(0)[..., None] * blocks).sum(0))
            sources.append(self.fns[index](x) if index < len(self.fns) else x)
        return x


def with_gradients(model, output):
    model.zero_grad()
    output.sin().sum().backward()
    return [output, *(parameter.grad.clone() for parameter in model.parameters())]


@pytest.mark.slow
@given(depth=st.integers(1, 12), block_size=st.integers(1, 13), seed=st.integers(0, 99))
def test_values_and_gradients_equal_the_plain_formula(depth, block_size, seed):
    torch.manual_seed(seed)
    model = Stack(depth, block_size).double()
    expected = with_gradients(model, model.plain(tokens()))
    torch.testing.assert_close(with_gradients(model, model(tokens())), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("block_size", [1, 2])
def test_gradcheck_of_first_and_second_order(block_size):
    model = Stack(3, block_size, width=3).double()
    model.embed = nn.Identity()
    names, weights = zip(*model.depth.named_parameters(prefix="depth"), strict=True)

    def function(x, *weights):
        return torch.func.functional_call(model, dict(zip(names, weights, strict=True)), x)

    inputs = (torch.randn(2, 3, dtype=torch.float64, requires_grad=True), *weights)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "compiled"])
def test_checkpointing_and_compiling_change_nothing(how):
    model = Stack(5, 2).double()
    if how == "compiled":
        output = torch.compile(model, backend="aot_eager", fullgraph=True)(tokens())
    else:
        output = model(tokens(), lambda *args: checkpoint(*args, use_reentrant=how == "reentrant"))
    actual = with_gradients(model, output)
    torch.testing.assert_close(actual, with_gradients(model, model.plain(tokens())), rtol=1e-9, atol=1e-10)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("g++") or os.environ.get("CI")), reason="Inductor needs a C++ compiler")
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inductor's own, as it is imported
def test_block_and_full_under_inductor_have_the_loss_and_gradients_of_eager():
    models = nn.ModuleList(ours(residual, n_layers=1, d_model=16) for residual in ("block", "full"))

    def losses(ids):  # one graph for both, which compiles sooner than two
        return torch.stack([next_token_loss(model, ids) for model in models])

    actual = with_gradients(models, torch.compile(losses, backend="inductor", fullgraph=True)(tokens()))
    torch.testing.assert_close(actual, with_gradients(models, losses(tokens())), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_nothing_and_half_precision_does_not_overflow(dtype):
    blocks = [(300 * torch.randn(4, 64)).to(dtype).requires_grad_() for _ in range(3)]
    query = (torch.randn(64) / 4).requires_grad_()
    exact = torch.stack(blocks).double()
    expected = ((F.rms_norm(exact, [64]) @ query.double()).softmax(0)[..., None] * exact).sum(0)
    with torch.autocast("cpu", dtype):
        actual = depth_attention([block.float() for block in blocks], query)
        (grad,) = torch.autograd.grad(actual.sum(), query)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(grad, torch.autograd.grad(expected.sum(), query)[0], rtol=1e-3, atol=0.1)
    torch.testing.assert_close(depth_attention(blocks, query), expected.to(dtype))


def test_a_gradient_that_a_hook_keeps_is_not_written_to():
    model, kept = ours().double(), []
    _, sources, _, _ = paper_formula(model, tokens())
    with model.hooks(bwd_hooks=[(lambda name: name.endswith("hook_out"), lambda grad, hook: kept.insert(0, grad))]):
        next_token_loss(model, tokens()).backward()
    torch.testing.assert_close(kept, [source.grad for source in sources[1:]])


def test_adding_to_the_state_keeps_the_gradients_right():
    model = Stack(4, 1).double()

    def function(shift):
        def call(step, index, *state):
            return step(index, *state[:2], state[2] + shift.sin() * (index == 2), *state[3:])

        return model(tokens(1, 1), call)

    assert torch.autograd.gradcheck(function, torch.randn(1, 1, 6, dtype=torch.float64, requires_grad=True))


def test_a_reader_out_of_turn_is_refused():
    depth = DepthAttention(4, 2)
    with pytest.raises(al.InputError, match="at reader 0; got 1"):
        depth.read(depth.start(torch.ones(1, 4)), 1)
    with pytest.raises(al.InputError, match="does not fit sublayer 1"):
        depth.write(depth.start(torch.ones(1, 4)), torch.ones(1, 4), 1)


def test_a_users_model_around_it_is_wired_and_passes_the_audit():
    model = Stack(6, 2, width=48)
    report = al.audit(model, tokens())
    assert (report.scheme, report.block_size, report.departures, report.notes) == ("block", 2, (), ())
    record = al.capture(model, tokens(), grads=False)
    torch.testing.assert_close(torch.tensor(record["query"].values[1:]), model.depth.queries()[1:].detach())


def generated(model, ids, **options):
    logits = []
    return model.generate(ids, 5, on_logits=logits.append, **options), torch.stack(logits, dim=1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_generation_gives_the_logits_of_the_forward_pass(variant):
    model = ours(**VARIANTS[variant]).double()
    ids, logits = generated(model, tokens(2, 7), chunk_size=3)
    torch.testing.assert_close(logits, model(ids)[:, 6:-1], rtol=0, atol=1e-11)
    assert torch.equal(ids, torch.cat([tokens(2, 7), logits.argmax(-1)], dim=1))


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize(("block_size", "chunk_size"), [(1, 2), (2, 1), (4, 100), (6, 3), (9, 4)])
def test_two_phases_survive_huge_depth_logits(block_size, chunk_size, dtype, atol):
    model = ours(block_size=block_size).to(dtype)
    with torch.no_grad():
        for reader in model.scheme.readers:
            reader.query *= 2e4
    assert isinstance(model.scheme.for_inference(), TwoPhase)
    ids, logits = generated(model, tokens(2, 7), chunk_size=chunk_size)
    readers, sources, expected, _ = paper_formula(model, ids)
    depth_logits = F.rms_norm(sources[0], [48]) @ readers[-1][2]
    assert depth_logits.min() < -1e4 and depth_logits.max() > 1e4
    torch.testing.assert_close(logits.double(), expected[:, 6:-1], rtol=0, atol=atol)


def inputs_of_readers(scheme, sources):
    state, inputs = scheme.start(sources[0]), []
    for index in range(len(sources)):
        mix, state = scheme.read(state, index)
        inputs.append(mix)
        if index + 1 < len(sources):
            state = scheme.write(state, sources[index + 1], index)
    return inputs


@pytest.mark.parametrize("block_size", [1, 2, 3, 7])
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.float16, 1e-3)])
def test_decoding_follows_the_formula_under_autocast_and_leaves_earlier_results_alone(block_size, dtype, rtol):
    depth = DepthAttention(8, 5, block_size, eps=3e4).to(torch.promote_types(dtype, torch.float32))
    for parameter in depth.parameters():
        nn.init.normal_(parameter)
    scheme = for_decoding(depth.for_inference(), 5)
    assert isinstance(scheme, OneToken)
    passes = [(300 * torch.randn(6, batch, 1, 8)).to(dtype) for batch in (3, 3, 2)]  # squares overflow float16
    with torch.autocast("cpu", torch.bfloat16):
        results = [inputs_of_readers(scheme, sources) for sources in passes]
    for sources, inputs in zip(passes, results, strict=True):
        for index, (actual, query) in enumerate(zip(inputs, depth.queries().double(), strict=True)):
            groups = [sources[:1], *sources[1 : index + 1].split(block_size)] if index else [sources[:1]]
            blocks = torch.stack([group.double().sum(0) for group in groups])
            alpha = (F.rms_norm(blocks, [8], eps=3e4) @ query).softmax(0)
            expected = (alpha[..., None] * blocks).sum(0)
            torch.testing.assert_close(actual, expected.to(dtype), rtol=rtol, atol=300 * rtol)


def test_prefill_holds_one_chunk_and_the_cache_spares_old_tokens():
    model, lengths = ours(), []
    model.final.hook_in.register_forward_hook(lambda module, args, h: lengths.append(h.shape[1]))
    model.generate(tokens(1, 10), 3, chunk_size=4)
    assert lengths == [4, 4, 2, 1, 1]


def test_left_padding_changes_nothing():
    model, ids = ours().double(), tokens(2, 7)
    mask = torch.arange(7) >= torch.tensor([[0], [4]])
    _, padded = generated(model, ids, attention_mask=mask, chunk_size=3)
    torch.testing.assert_close(padded[1], generated(model, ids[1:, 4:])[1][0])
    with pytest.raises(al.InputError, match="Pad on the left"):
        model.generate(ids, attention_mask=mask.flip(1))


def test_sampling_follows_the_distribution():
    model = ours(vocab_size=4, n_layers=1)
    ids = torch.ones(4000, 1, dtype=torch.long)
    drawn = model.generate(ids, 1, temperature=0.5, generator=torch.Generator().manual_seed(0))[:, 1]
    torch.testing.assert_close(drawn.bincount() / 4000, (2 * model(ids[:1])[0, 0]).softmax(0), rtol=0, atol=0.03)


def test_a_hook_on_alpha_also_acts_in_generation():
    model = ours().double()
    with model.hooks(fwd_hooks=[("final.hook_alpha", lambda alpha, hook: alpha.flip(-1))]):
        ids, logits = generated(model, tokens())
        torch.testing.assert_close(logits, model(ids)[:, 4:-1])


class HalvedOutputs(DepthAttention):
    def write(self, state, output, index):
        return super().write(state, output / 2, index)


@pytest.mark.parametrize("change", ["subclass", "module in the place of hook_alpha", "hook on all modules"])
def test_other_changes_to_depth_attention_also_act_in_generation(change):
    model = ours().double()
    unchanged = model(tokens())

    def flip_last_alpha(module, args, output):
        return output.flip(-1) if module is model.final.hook_alpha else None

    with ExitStack() as hooks:
        if change == "subclass":
            model.scheme.__class__ = HalvedOutputs
        elif change == "hook on all modules":
            hooks.enter_context(nn.modules.module.register_module_forward_hook(flip_last_alpha))
        else:
            model.scheme.readers[-1].hook_alpha = nn.Threshold(0.25, 0)
        assert (model(tokens()) - unchanged).abs().max() > 0.01
        ids, logits = generated(model, tokens())
        torch.testing.assert_close(logits, model(ids)[:, 4:-1])
