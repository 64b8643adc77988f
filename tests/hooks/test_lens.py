"""The logit lens and attribution, against plain hooks in float64 and against TransformerLens."""

import numpy as np
import pytest
import torch
import transformers
from oracles import BY_HAND, VARIANTS, gpt2, hooks_on, llama, ours, tokens
from plain_hooks import SCHEMES, hidden_by_norms, make, stream_of
from zoo.families import tiny

import attnres_lens as al

pytestmark = pytest.mark.slow

IDS = tokens(3, 7)
TARGET, CONTRAST = [5, 6, 7], [9, 9, 11]
RAGGED = [IDS[0].tolist(), IDS[1, :3].tolist(), IDS[2, :5].tolist()]


def lens_by_hand(logits, own, ids, is_causal=True):
    """From logits as [batch, pos, reader, vocab]."""
    lens, own = logits.log_softmax(-1), own.log_softmax(-1)[:, :, None]
    scored, targets = (lens[:, :-1], ids[:, 1:]) if is_causal else (lens, ids)
    terms = {
        "kl": (own.exp() * (own - lens)).sum(-1),
        "agreement": (lens.argmax(-1) == own.argmax(-1)).double(),
        "loss": -scored.take_along_dim(targets[:, :, None, None], dim=-1)[..., 0],
    }
    return {name: values.mean((0, 1)).detach().numpy() for name, values in terms.items()}


def lead(logits):
    return (logits[range(3), TARGET] - logits[range(3), CONTRAST]).detach().double().numpy()


def total(result):
    return result["logit_share"].sum("source", skipna=False) + result["logit_bias"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_lens_equals_plain_hooks(scheme):
    model = make(scheme)
    result, stream = al.logit_lens(model, IDS), stream_of(scheme, model, IDS)
    for name, expected in lens_by_hand(stream.head(stream.readers), stream.logits, IDS, scheme != "postnorm").items():
        np.testing.assert_allclose(result[name], expected, rtol=1e-4, atol=1e-6, err_msg=name)
    assert result["kl_low"][0] < result["kl"][0] < result["kl_high"][0]
    assert not hooks_on(model)


def held_norm(norm, real, parts, centre=True):
    """Return what a norm with its scale held makes of the parts of `real`, without its bias."""
    real, parts = (values - centre * values.mean(-1, keepdim=True) for values in (real, parts))
    return norm.weight * parts / (real.square().mean(-1, keepdim=True) + norm.eps).sqrt()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_shares_equal_plain_hooks(scheme):
    model = make(scheme)
    result, stream = al.attribute(model, IDS, TARGET, CONTRAST), stream_of(scheme, model, IDS)
    final, parts, twin = stream.readers[:, -1, -1:], stream.parts[-1][:, -1], stream.model
    if scheme == "standard":
        logits = held_norm(twin.transformer.ln_f, final, parts) @ twin.lm_head.weight.T
    elif scheme == "block":
        logits = held_norm(twin.final.norm, final, parts, centre=False) @ twin.head.weight.T
    else:
        transform = twin.cls.predictions.transform
        before = transform.dense(final)
        after = torch.nn.functional.gelu(before)
        parts = parts @ transform.dense.weight.T * after / before
        logits = held_norm(transform.LayerNorm, after, parts) @ twin.cls.predictions.decoder.weight.T
    np.testing.assert_allclose(result["logit_share"], lead(logits.transpose(1, 2)), atol=1e-4)
    np.testing.assert_allclose(result["logit"], lead(stream.logits[:, -1]), atol=1e-5)
    np.testing.assert_allclose(total(result), result["logit"], atol=1e-4)


def test_a_soft_cap_is_in_the_lens_and_in_the_shares():
    model = tiny("gemma2", final_logit_softcapping=0.2, head_dim=8)().eval()
    ids = IDS % model.config.vocab_size
    with torch.no_grad():
        output = model(ids, output_hidden_states=True)
        uncapped = model.lm_head(model.model.norm(torch.stack(output.hidden_states[:-1], dim=2)))
    assert uncapped.abs().max() > 0.4
    expected = lens_by_hand(0.2 * (uncapped / 0.2).tanh(), output.logits, ids)
    np.testing.assert_allclose(al.logit_lens(model, ids)["loss"][:-1:2], expected["loss"], rtol=1e-5)
    result = al.attribute(model, ids, TARGET, CONTRAST)
    np.testing.assert_allclose(total(result), lead(output.logits[:, -1]), atol=1e-5)
    assert (result["logit_bias"] == 0).all()


class FunctionalHead(torch.nn.Module):
    """A head that is no module, and that works in place."""

    def __init__(self, squash=torch.tanh_):
        super().__init__()
        self.body, self.squash = llama().model, squash

    def forward(self, ids):
        logits = self.body(ids).last_hidden_state @ self.body.embed_tokens.weight.T
        logits *= 3
        return self.squash(logits)


OTHERS = {
    "functional": FunctionalHead,
    "t5": tiny("t5", transformers.AutoModelForSeq2SeqLM, d_ff=48, num_decoder_layers=2, decoder_start_token_id=0),
    **{name: lambda name=name: ours(**VARIANTS[name]) for name in ("heads", "mhc", "highway", "denseformer")},
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_heads_and_schemes_add_up_to_the_models_own_logits(name):
    model, ids = OTHERS[name]().eval(), IDS % 100
    inputs = {"input_ids": ids, "decoder_input_ids": ids[:, :4]} if name == "t5" else ids
    output = model(**inputs) if name == "t5" else model(ids)
    result = al.attribute(model, inputs, TARGET, CONTRAST)
    np.testing.assert_allclose(total(result), lead(getattr(output, "logits", output)[:, -1]), atol=1e-4)
    assert (result["logit_bias"] == 0).all()
    lens = al.logit_lens(model, inputs)
    assert lens["kl"][0] > 0 and lens["kl"][-1] == 0 and lens["agreement"][-1] == 1


def test_a_head_that_cannot_be_held_linear_gives_nan_and_no_wrong_shares():
    with pytest.warns(al.LensWarning, match="would not add up"):
        result = al.attribute(FunctionalHead(lambda logits: (5 * logits).sin()), IDS, TARGET)
    assert result["logit_share"].isnull().all() and result["logit"].notnull().all()


def test_solved_weights_and_hidden_readers_give_the_same():
    for model, wiring in ((ours(), BY_HAND), (make("standard"), hidden_by_norms())):
        plain, other = (al.attribute(model, IDS, TARGET, wiring=given) for given in (None, wiring))
        np.testing.assert_allclose(other["logit_share"], plain["logit_share"], atol=1e-4)
        np.testing.assert_allclose(other["logit_bias"], plain["logit_bias"], atol=1e-5)
        np.testing.assert_allclose(
            al.logit_lens(model, IDS, wiring=wiring)["kl"], al.logit_lens(model, IDS)["kl"], 2e-3
        )


def test_padding_and_batches_change_nothing():
    model = make("standard")
    alone = al.attribute(model, RAGGED, TARGET, batch_size=1)
    on_the_left = torch.tensor([[0] * (7 - len(row)) + row for row in RAGGED])
    for prompts in (RAGGED, {"input_ids": on_the_left, "attention_mask": on_the_left > 0}):
        np.testing.assert_allclose(al.attribute(model, prompts, TARGET)["logit_share"], alone["logit_share"], atol=1e-4)
    whole, in_batches = al.logit_lens(model, RAGGED), al.logit_lens(model, iter(RAGGED), batch_size=1)
    for name in whole:
        np.testing.assert_allclose(in_batches[name], whole[name], rtol=1e-4, atol=1e-5)


def test_targets_are_texts_or_ids_and_by_default_the_prediction():
    model = ours()
    result = al.attribute(model, ["One", "Other"], "a", [98, "c"])
    assert (result["target_id"].values.tolist(), result["contrast_id"].values.tolist()) == ([97, 97], [98, 99])
    assert al.attribute(model, IDS)["target_id"].values.tolist() == model(IDS)[:, -1].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (["ab", "c"], r"'ab' is 2 tokens, \['a', 'b'\]"),
        ([[1, 2], [3]], "is 2 tokens"),
        (["", "c"], "is empty"),
        (["a", "b", "c"], "got 3 for 2 prompts"),
        ([1, 256], "outside the head's 256 logits"),
        ([1.5, 2], "must be a text or a token id"),
    ],
)
def test_a_bad_target_gets_a_clear_message(target, message):
    with pytest.raises(al.InputError, match=message):
        al.attribute(ours(), ["One", "Other"], target)


def test_a_model_without_a_head_is_refused():
    for function in (al.logit_lens, al.attribute):
        with pytest.raises(al.InputError, match="needs a model with a head"):
            function(gpt2().transformer, IDS)


def test_gpt2_agrees_with_transformer_lens_and_has_its_massive_activation_in_channel_447(pretrained):
    from transformer_lens import TransformerBridge

    model, prompt = pretrained("openai-community/gpt2"), "The Eiffel Tower stands in the city of"
    lens, shares = al.logit_lens(model, prompt), al.attribute(model, [prompt], [" Paris"], [" Rome"])
    (finding,) = al.analysis.findings(al.capture(model, prompt, grads=False)).to_dataframe().to_dict("records")
    assert (finding["kind"], finding["where"]) == ("massive_activation", "mlp.2")
    assert all(phrase in finding["text"] for phrase in ("channel 447", "attn.11 cancels", "is normal")), finding["text"]

    bridge = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu", hf_model=model)
    bridge.enable_compatibility_mode(disable_warnings=True)
    ids = bridge.to_tokens(prompt, prepend_bos=False)
    with torch.no_grad():
        logits, cache = bridge.run_with_cache(ids)
        readers = cache.accumulated_resid(incl_mid=True)
        by_reader = torch.stack([bridge.unembed(bridge.ln_final(reader)) for reader in readers], dim=2)
        parts = cache.decompose_resid(pos_slice=-1)
        theirs = cache.logit_attrs(parts, " Paris", incorrect_tokens=" Rome", pos_slice=-1).flatten().numpy()
    for name, expected in lens_by_hand(by_reader, logits, ids).items():
        np.testing.assert_allclose(lens[name], expected, rtol=1e-3, atol=1e-4, err_msg=name)
    # TransformerLens has the tokens' and the positions' embeddings apart.
    np.testing.assert_allclose(shares["logit_share"][0], np.r_[theirs[:2].sum(), theirs[2:]], atol=2e-3)
    np.testing.assert_allclose(total(shares), shares["logit"], atol=1e-3)
