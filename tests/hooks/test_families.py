"""Other people's models, with no `wiring=`."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from oracles import assert_same_record, assert_same_weights, rms, tokens
from zoo.families import FAMILIES, tiny
from zoo.sweep import try_family

import attnres_lens as al

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]


@pytest.mark.parametrize("random_gains", [False, True], ids=["fresh", "random_gains"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_sources_are_the_true_sublayer_outputs(name, random_gains):
    family = FAMILIES[name]
    model, inputs = family.make(random_gains)
    record = al.capture(model, inputs, **family.options)

    assert_same_weights(model, family.make(random_gains)[0])
    assert record["unexplained"].max(skipna=False) < 1e-5
    expected = [rms(output).mean() for output in family.true_outputs(model, inputs)]
    np.testing.assert_allclose(record["output_rms"].sel(stat="mean")[1:], expected, rtol=1e-5)
    assert set(record["source_kind"].values) == {"embed", *family.kinds}
    assert not record["reader_normed"].any()
    assert (record["param_grad_norm"] > 0).all() and (record["output_grad_rms"].sel(stat="max") > 0).all()
    assert ("alpha" in record) == (name in ("inkling2", "attn-res (full)", "attn-res (block)"))
    if family.coefficient is not None:
        np.testing.assert_allclose(record["mixing"][-1], [1, *[family.coefficient] * len(expected)], rtol=1e-3)


def test_inkling2_alpha_equals_its_own_formula():
    model, inputs = FAMILIES["inkling2"].make(random_gains=True)
    expected = []

    def formula(module, args):
        blocks = torch.cat([args[0], args[1][..., None, :]], dim=-2).detach().double()
        keys = blocks * (blocks.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        for query in module.query.detach().double().view(-1, 128):
            expected.append((keys @ query / 128**0.5).softmax(-1).flatten(0, 1))

    mixers = [module for module in model.modules() if type(module).__name__ == "Inkling2BlockAttentionResidual"]
    for mixer in mixers:
        torch.nn.init.normal_(mixer.query)
    record = al.capture(model, inputs, per_token=True)
    for mixer in mixers:
        mixer.register_forward_pre_hook(formula)
    model(inputs)

    assert {"attn.5.q", "attn.5.k", "attn.5.v"} < set(record["reader"].values)
    assert record["token_alpha"][:, 0, 0].values.tolist() == [1] * 10
    for row, alpha in zip(record["token_alpha"].values.swapaxes(0, 1)[1:], expected, strict=True):
        assert alpha.std() > 0.05
        np.testing.assert_allclose(row[:, : alpha.shape[1]], alpha, atol=1e-4)


def test_the_plain_sum_of_attn_res_has_mixing_and_no_alpha():
    record = al.capture(*FAMILIES["attn-res (block)"].make())
    assert record["alpha"].sel(reader="final").isnull().all()
    np.testing.assert_allclose(record["alpha"].sel(reader="mlp.3"), [1 / 3] * 3, atol=1e-6)


def test_the_parameters_of_a_mixture_include_experts_that_the_trace_did_not_use():
    model, _ = FAMILIES["qwen2_moe"].make()
    ids = tokens(4, 30, vocab=128)
    record = al.capture(model, ids)
    model(ids, labels=ids).loss.backward()
    grads = [weight.grad.flatten() for weight in model.model.layers[1].mlp.parameters()]
    assert float(record["param_grad_norm"].sel(source="mlp.1")) == pytest.approx(
        float(torch.cat(grads).norm()), rel=1e-4
    )


@pytest.mark.parametrize("name", ["inkling2", "phi", "opt", "x-transformers (aggregated)"])
def test_a_printed_wiring_can_be_pasted_back(name):
    model, inputs = FAMILIES[name].make(random_gains=True)
    wiring = al.find_wiring(model, inputs)
    pasted = eval(str(wiring), {"al": al})
    assert pasted == wiring
    assert_same_record(al.capture(model, inputs, wiring=pasted), al.capture(model, inputs), rtol=0, atol=0)


def test_more_sources_than_dimensions_end_in_a_stated_limit():
    model = tiny("llama", hidden_size=24, num_hidden_layers=14, head_dim=6)()
    with pytest.warns(al.LensWarning, match="too many sources for a width of 24"):
        record = al.capture(model, tokens(vocab=128))
    assert record.sizes["source"] == record.sizes["reader"] == 29
    np.testing.assert_allclose(record["mixing"][:8, :8], np.where(np.tri(8), 1, np.nan), atol=1e-4)
    assert record["mixing"][8:].isnull().all()
    states = model(tokens(vocab=128), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(
        record["input_rms"].sel(stat="mean")[:-1:2], [rms(state).mean() for state in states[:-1]], rtol=1e-5
    )
    assert record["output_grad_rms"].notnull().all()


@pytest.mark.parametrize(
    ("model_type", "n_sources", "carried"),
    [
        ("xlnet", 9, True),
        ("openai-gpt", 9, True),
        ("minimax", 9, True),
        ("doge", 9, True),
        ("zaya", 9, True),
        ("gpt_neox_japanese", 9, True),
        ("rwkv", 9, False),
        ("falcon_h1", 13, False),
        ("gemma4_text", 13, False),
        ("longcat_flash", 21, False),
    ],
)
def test_a_sample_of_the_sweep_is_explained(model_type, n_sources, carried):
    outcome = try_family(model_type)
    assert (outcome.verdict, outcome.reason) == ("explained", "")
    assert (outcome.n_readers, outcome.n_sources, outcome.carried) == (n_sources, n_sources, carried)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_a_model_whose_inputs_are_its_embeddings(stack, norm_first):
    with pytest.warns(UserWarning, match="nested_tensor") if norm_first else nullcontext():
        model = torch.nn.Transformer(48, 2, 2, 2, 32, batch_first=True, norm_first=norm_first)
    inputs = {"src": 3 * torch.randn(3, 7, 48), "tgt": 5 * torch.randn(3, 5, 48)}
    record = al.capture(model, inputs, grads=False, stack=stack)
    embedding = inputs["src" if stack == "encoder" else "tgt"]
    assert float(record["output_rms"].sel(source="embed", stat="mean")) == pytest.approx(float(rms(embedding).mean()))
    assert record.sizes["source"] == (5 if stack == "encoder" else 7)
    assert record["unexplained"].max(skipna=False) < 1e-5


def test_reversible_layers_are_refused_with_advice():
    outcome = try_family("reformer")
    assert outcome.verdict == "refused" and "cannot be wired" in outcome.reason
