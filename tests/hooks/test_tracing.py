"""A trace finds the wiring of the plain float32 model, whatever the weights and kernels are, and leaves no sign."""

import copy
import sys
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from oracles import assert_same_weights, gpt2, hooks_on, tokens
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.integrations.flash_attention import get_target_dtype
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from zoo.families import FAMILIES
from zoo.ports import VOCAB, make_port

import attnres_lens as al
from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.discovery import drawn_matrices, stand_ins
from attnres_lens.hooks.discovery.exact_products import exact_products
from attnres_lens.hooks.discovery.trace import trace

IDS = tokens(3, 20, vocab=VOCAB)
CALL = Call((IDS,), {})


def llama(width=64, n_layers=2, vocab=128, **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": n_layers, "vocab_size": vocab}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=4, use_cache=False, **config)
    )


@pytest.fixture(scope="module")
def llama_wiring():
    return al.find_wiring(llama(), IDS)


@pytest.fixture
def as_if_large(monkeypatch):
    """Treat a tiny model as a large one: its matrices are drawn, and the larger ones overlap."""

    def switch():
        monkeypatch.setattr(stand_ins, "MAX_COPIED_PARAMETERS", 0)
        monkeypatch.setattr(stand_ins, "POOL_SHARE", 1 / 40)
        monkeypatch.setattr(drawn_matrices, "SLICE_ELEMENTS", 2**11)

    return switch


class Stack(nn.Module):
    """A PreNorm model of four sublayers. `check` sees the ids first, and each branch is `inside(linear, x)`."""

    def __init__(self, check=lambda ids: None, inside=lambda linear, x: linear(x).tanh()):
        super().__init__()
        torch.manual_seed(0)
        self.check = check
        self.embed = nn.Embedding(VOCAB, 64)
        self.norms = nn.ModuleList(nn.LayerNorm(64) for _ in range(5))
        self.branches = nn.ModuleList(Branch(inside) for _ in range(4))
        self.head = nn.Linear(64, VOCAB)

    def forward(self, ids, **options):
        self.check(ids)
        stream = self.embed(ids)
        for norm, branch in zip(self.norms, self.branches, strict=False):
            stream = stream + branch(norm(stream), **options)
        return self.norms[-1](stream) @ self.head.weight.T


class Branch(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.inside, self.linear = inside, nn.Linear(64, 64)

    def forward(self, x, **options):
        return self.inside(self.linear, x, **options)


def assert_is_stack(wiring):
    assert [reader.module for reader in wiring.readers] == [f"norms.{index}" for index in range(5)]
    assert [source.module for source in wiring.sources[1:]] == [f"branches.{index}" for index in range(4)]


def outputs_of(model):
    return {seen.visit.path: seen.tensor for seen in trace(model, CALL).sightings if seen.side == "output"}


def stream_dtypes(model):
    return {sighting.tensor.dtype for sighting in trace(model, CALL).sightings}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "gemma2", "inkling2", "port"])
def test_drawn_matrices_give_the_wiring_of_the_models_own(name, as_if_large):
    def wiring():
        model, inputs = (make_port(norm="fused"), IDS) if name == "port" else FAMILIES[name].make(random_gains=True)
        return al.find_wiring(model, inputs)

    expected = wiring()
    as_if_large()
    assert wiring() == expected


def test_stand_ins_are_the_same_each_time_and_are_what_the_model_ran_on(as_if_large):
    as_if_large()
    model = llama()
    first = trace(model, CALL)
    kept = {name: weight.detach().clone() for name, weight in first.weights.items()}
    logits = first.sightings[-1].tensor
    del first
    second = trace(model, CALL)
    torch.testing.assert_close(second.weights, kept, rtol=0, atol=0)
    assert not second.weights["lm_head.weight"].is_contiguous()
    model.load_state_dict(kept)
    torch.testing.assert_close(logits, model(second.call.main).logits)


@pytest.mark.slow
def test_a_trace_holds_no_copy_of_a_large_model():
    model = llama(width=768, n_layers=4, vocab=16_000).bfloat16()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        trace(model, CALL)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    assert 0 < changes.cumsum(0).max() < model.lm_head.weight.nbytes * 1.5


def test_traces_that_are_kept_together_share_their_matrices(as_if_large):
    as_if_large()
    model = Stack()
    first, second = (trace(model, CALL).weights["head.weight"] for _ in range(2))
    assert first.data_ptr() == second.data_ptr()


def test_a_trace_that_is_dropped_frees_its_tensors_at_once(as_if_large):
    as_if_large()
    traced = trace(Stack(), CALL)
    held = [traced.sightings[0].tensor, traced.results[0].tensor, traced.weights["head.weight"]]
    references = [weakref.ref(tensor) for tensor in held]
    del held
    assert all(reference() is not None for reference in references)
    del traced
    assert [reference() for reference in references] == [None] * 3


def test_a_stream_that_is_wider_than_every_bottleneck_keeps_its_values(as_if_large):
    as_if_large()
    model = Stack()
    for branch in model.branches:
        branch.linear = nn.Sequential(nn.Linear(64, 40), nn.Tanh(), nn.Linear(40, 64))
    assert_is_stack(al.find_wiring(model, IDS))
    outputs = outputs_of(model)
    assert all(len(outputs[path][0].unique(dim=0)) > 1 for path in ("embed", "branches.0"))


def test_a_cache_in_a_buffer_keeps_its_values_and_gets_no_graph():
    def caching(linear, x):
        linear.cache[:] = x[0, 0]
        return linear(x).tanh()

    model = Stack(inside=caching)
    for branch in model.branches:
        branch.linear.register_buffer("cache", torch.zeros(64))
    trace(model, CALL)
    assert not any(cache.any() or cache.requires_grad for cache in model.buffers())


@pytest.mark.slow
def test_the_matrices_of_a_sharded_model_are_never_gathered(llama_wiring, monkeypatch):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    gathered, gather = [], DTensor.full_tensor
    monkeypatch.setattr(DTensor, "full_tensor", lambda tensor: gathered.append(tensor.ndim) or gather(tensor))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = llama()
        for unit in (*model.model.layers, model):
            fully_shard(unit)
        assert al.find_wiring(model, IDS) == llama_wiring
        assert set(gathered) == {1}
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_that_writes_to_its_weights_changes_neither_them_nor_other_stand_ins(as_if_large):
    def shrinking(linear, x):
        linear.weight.data.div_(1000)
        return linear(x).tanh()

    model = Stack(inside=shrinking)
    twin = copy.deepcopy(model)
    trace(model, CALL)
    as_if_large()
    assert_is_stack(al.find_wiring(model, IDS))
    assert_same_weights(model, twin)


@pytest.mark.parametrize(
    "inside",
    [
        lambda linear, x: F.linear(x, linear.weight.view(-1).view(64, 64)).tanh(),
        lambda linear, x: torch.autograd.grad(linear(x).sin().sum(), x, create_graph=True)[0],
    ],
    ids=["flattens its weight", "takes a gradient"],
)
def test_a_model_gets_back_what_a_trace_had_saved_on(inside, as_if_large):
    as_if_large()
    assert_is_stack(al.find_wiring(Stack(inside=inside), IDS))


@pytest.mark.parametrize("needed", [(None, 20), (3, 20)], ids=["length", "batch and length"])
def test_a_model_with_a_fixed_input_size_is_traced_on_it(needed):
    def check(ids):
        assert ids.shape[1] == needed[1]
        if needed[0] not in (None, len(ids)):
            raise ValueError(f"Expected {needed[0]} rows.")

    assert trace(Stack(check), CALL).call.main.shape == (needed[0] or 2, 20)


@pytest.mark.parametrize(
    "fault", [RuntimeError("a fault of its own"), KeyError("size"), torch.OutOfMemoryError("Tried to allocate 2 GiB")]
)
def test_a_true_fault_shows_at_once(fault):
    passes = []

    def check(ids):
        passes.append(ids)
        if len(passes) == 1:
            raise fault

    model = Stack(check).bfloat16()
    with pytest.raises(type(fault)) as raised:
        al.find_wiring(model, IDS)
    assert raised.value is fault and hooks_on(model) == []


def half_only_attention(module, query, key, value, *args, **kwargs):
    """Stands for flash-attention, behind the cast that transformers makes for it."""
    dtype = get_target_dtype(query, module) or query.dtype
    if dtype.itemsize != 2:
        raise RuntimeError("This kernel takes only fp16 and bf16.")
    return sdpa_attention_forward(module, query.to(dtype), key.to(dtype), value.to(dtype), *args, **kwargs)


@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_attention_that_takes_only_half_precision_leaves_the_stream_in_float32(how, llama_wiring):
    transformers.AttentionInterface.register("half_only", half_only_attention)
    model = llama(attn_implementation="half_only").to(torch.bfloat16 if how == "weights" else torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        assert al.find_wiring(model, IDS) == llama_wiring
        assert stream_dtypes(model) == {torch.float32}


def test_a_model_that_takes_only_half_precision_is_traced_in_it():
    def inside(linear, x):
        assert x.dtype == linear.weight.dtype == torch.bfloat16
        return linear(x).tanh()

    model = Stack(inside=inside).bfloat16()
    assert_is_stack(al.find_wiring(model, IDS))
    assert stream_dtypes(model) == {torch.bfloat16}


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["module", "fused"])
def test_the_wiring_of_a_large_bfloat16_model_does_not_depend_on_the_input(norm, as_if_large):
    expected = al.find_wiring(make_port(norm=norm), IDS)
    as_if_large()
    for seed in range(3):
        assert al.find_wiring(make_port(norm=norm).bfloat16(), tokens(2, 16, seed, VOCAB)) == expected


def offloaded(folder):
    import accelerate

    places = dict.fromkeys(["model.layers", "model.norm", "model.rotary_emb", "lm_head"], "disk")
    places["model.embed_tokens"] = "cpu"
    return accelerate.dispatch_model(llama(), places, main_device="cpu", offload_dir=folder, offload_buffers=True)


def with_torchao(_folder):
    from torchao import quantization

    model = llama()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


def dynamically_quantised(_folder):
    return torch.ao.quantization.quantize_dynamic(llama(), {nn.Linear})


class Float8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        scale = linear.weight.detach().abs().amax(dim=1, keepdim=True) / 400
        self.weight = nn.Parameter((linear.weight.detach() / scale).to(torch.float8_e4m3fn), requires_grad=False)
        self.register_buffer("scale", scale)

    def forward(self, x):
        return x @ (self.weight.to(x.dtype) * self.scale).T


def in_float8(_folder):
    model = llama().bfloat16()
    for layer in model.model.layers:
        layer.mlp.down_proj = Float8Linear(layer.mlp.down_proj)
    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize_per_tensor", "ignore::FutureWarning")
@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("make", [offloaded, with_torchao, dynamically_quantised, in_float8])
def test_offloaded_and_quantised_weights_give_the_plain_wiring(make, is_large, as_if_large, llama_wiring, tmp_path):
    model = make(tmp_path)
    with torch.no_grad():
        before = model(IDS).logits
    if is_large:
        as_if_large()
    assert al.find_wiring(model, IDS) == llama_wiring
    with torch.no_grad():
        assert torch.equal(model(IDS).logits, before)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_compiled_flex_attention_is_traced_eagerly_on_a_few_tokens():
    compiled_graphs = []
    attend = torch.compile(flex_attention, backend=lambda graph, _: compiled_graphs.append(graph) or graph)

    def inside(linear, x, block_mask):
        heads = linear(x).unflatten(-1, (4, 16)).transpose(1, 2)

        def learned_slope(score, _row, head, query, key):
            return score - linear.bias[head] * (query - key)

        return attend(heads, heads, heads, learned_slope, block_mask).transpose(1, 2).flatten(2)

    causal = create_block_mask(lambda _row, _head, query, key: query >= key, None, None, 20, 20, "cpu")
    model, inputs = Stack(inside=inside), {"input_ids": IDS, "block_mask": causal}
    assert_is_stack(al.find_wiring(model, inputs))
    assert trace(model, Call((IDS,), {"block_mask": causal})).call.main.shape == (2, 12)
    assert compiled_graphs == []


def test_a_mask_between_all_tokens_is_cut_with_them():
    causal = torch.ones(20, 20, dtype=torch.bool).tril().expand(3, 1, -1, -1)
    traced = trace(llama(), Call((), {"input_ids": IDS, "attention_mask": causal}))
    assert torch.equal(traced.call.kwargs["attention_mask"], causal[:2, :, :12, :12])


def test_earlier_hooks_can_change_what_a_trace_sees():
    model = Stack()
    model.branches[1].register_forward_hook(lambda module, args, output: torch.full_like(output, 7))
    assert (outputs_of(model)["branches.1"] == 7).all()


def test_a_tensor_that_is_changed_in_place_is_noted_before_and_after():
    model = Stack(inside=lambda linear, x: linear(x).relu_())
    outputs = outputs_of(model)
    assert outputs["branches.0.linear"].min() < 0 == outputs["branches.0"].min()


def test_the_users_dispatch_mode_sees_nothing():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen, model = [], gpt2()
    with Counting():
        trace(model, CALL)
    assert seen == []


def test_a_trace_inside_a_selective_checkpoint_changes_no_gradient():
    def gradients(traces):
        model, pending = Stack(), [CALL] * traces

        def run(ids):
            while pending:  # not again when it is recomputed
                trace(model, pending.pop())
            return model(ids)

        policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        checkpoint(run, IDS, use_reentrant=False, context_fn=policy).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients(traces=1), gradients(traces=0), rtol=0, atol=0)


@pytest.fixture
def matmul():
    yield torch.backends.cuda.matmul
    torch.set_float32_matmul_precision("highest")
    for settings in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        settings.fp32_precision = "none"


@pytest.mark.parametrize("own", ["none", "tf32"])
def test_a_precision_that_was_inherited_is_inherited_again(matmul, own):
    torch.backends.fp32_precision, matmul.fp32_precision = "tf32", own
    with exact_products():
        assert (matmul.fp32_precision, matmul.allow_tf32) == ("ieee", False)
    assert matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert matmul.fp32_precision == ("ieee" if own == "none" else "tf32")


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_older_precision_switch_can_be_read_inside_and_comes_back(matmul, precision):
    torch.set_float32_matmul_precision(precision)
    inside = []
    trace(Stack(lambda ids: inside.append((torch.get_float32_matmul_precision(), matmul.allow_tf32))), CALL)
    assert inside == [("highest", False)]
    assert (torch.get_float32_matmul_precision(), matmul.allow_tf32) == (precision, True)


def wholly_offloaded(folder):
    import accelerate

    return accelerate.disk_offload(llama(), folder, execution_device="cpu")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize_per_tensor", "ignore::FutureWarning")
@pytest.mark.parametrize("make", [wholly_offloaded, with_torchao, dynamically_quantised])
def test_a_capture_of_offloaded_and_quantised_weights_is_right_or_nan(make, tmp_path):
    has_no_backward = make is dynamically_quantised
    with pytest.warns(al.LensWarning, match="No gradient goes through") if has_no_backward else nullcontext():
        record = al.capture(make(tmp_path), IDS, per_token=True)
    plain = al.capture(llama(), IDS)
    assert abs(record["output_rms"] / plain["output_rms"] - 1).max() < 0.1
    if has_no_backward:
        assert record["output_grad_rms"].isnull().all()
    else:
        assert abs(record["output_grad_rms"] / plain["output_grad_rms"] - 1).max(skipna=False) < 0.1
