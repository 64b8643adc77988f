"""PostNorm models and encoder-decoders, against plain hooks."""

import copy
import json
import re

import numpy as np
import pytest
import torch
import transformers
from oracles import assert_same_record, gpt2, last_record, rms, tokens
from zoo.families import tiny
from zoo.random_schemes import VOCAB, RandomScheme

import attnres_lens as al
from attnres_lens.hooks.measure.carrying import carry_sources
from attnres_lens.hooks.measure.solver import solve

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]

IDS = tokens(2, 7, vocab=128).clamp(min=3)
TWO_STACKS = {"input_ids": IDS, "decoder_input_ids": IDS[:, :5].flip(1)}
MASKED_LM, SEQ2SEQ = transformers.AutoModelForMaskedLM, transformers.AutoModelForSeq2SeqLM
BART_SIZES = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 48, "encoder_ffn_dim": 48}
WHISPER_SIZES = BART_SIZES | {"num_mel_bins": 8, "max_source_positions": 9, "decoder_start_token_id": 1}
BUILD = {
    "bert": tiny("bert", MASKED_LM),
    "roberta": tiny("roberta", MASKED_LM),
    "distilbert": tiny("distilbert", MASKED_LM, hidden_dim=48),
    "bart": tiny("bart", SEQ2SEQ, **BART_SIZES),
    "t5": tiny("t5", SEQ2SEQ, d_ff=48, num_decoder_layers=2, decoder_start_token_id=0),
    "whisper": tiny("whisper", transformers.AutoModelForSpeechSeq2Seq, **WHISPER_SIZES),
}

#: For each stack, the modules whose outputs are the embedding and the sublayers' own, and any norms on the stream.
BERT = (r"embeddings|.*output\.dense", r".*output\.LayerNorm")
PARTS = {
    ("bert", None): BERT,
    ("roberta", None): BERT,
    ("distilbert", None): (r"embeddings|.*\.(attention|ffn)", r".*(sa|output)_layer_norm"),
    **{
        ("bart", stack): (rf"{stack}\.(layernorm_embedding|.*(_attn|fc2))", rf"{stack}\.layers.*layer_norm")
        for stack in ("encoder", "decoder")
    },
    **{("t5", stack): (rf"{stack}\.block.*(Attention|DenseReluDense)", None) for stack in ("encoder", "decoder")},
    **{("whisper", stack): (rf"{stack}\.layers.*(_attn|fc2)", None) for stack in ("encoder", "decoder")},
}


def make(name):
    torch.manual_seed(0)
    model = BUILD[name]().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += (0.2 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter)
    if name == "whisper":
        return model, {"input_features": torch.randn(2, 8, 18), "decoder_input_ids": IDS}
    return model, TWO_STACKS if model.config.is_encoder_decoder else {"input_ids": IDS}


def some_loss(output, _inputs):
    return output.logits.logsumexp(-1).mean()


def hooked(model, inputs, pattern):
    """Return each call of the matching modules, as the module, its input and its output."""
    calls = []

    def keep(module, args, output):
        calls.append((module, args and args[0], output[0] if isinstance(output, tuple) else output))

    body = model.base_model
    modules = [module for path, module in body.named_modules() if pattern and re.fullmatch(pattern, path)]
    handles = [module.register_forward_hook(keep) for module in modules]
    with torch.no_grad():
        model(**inputs)
    for handle in handles:
        handle.remove()
    return calls


def assert_agrees_with_plain_hooks(record, model, inputs, source_pattern, norm_pattern, rtol=1e-4):
    sources = [output.double().flatten(0, 1) for _, _, output in hooked(model, inputs, source_pattern)]
    expected_rms = [rms(source).mean() for source in sources]
    first = 0 if norm_pattern else 1
    np.testing.assert_allclose(record["output_rms"].sel(stat="mean")[first:], expected_rms, rtol=1e-5)
    assert record["unexplained"].max(skipna=False) < 1e-5
    if not norm_pattern:
        np.testing.assert_allclose(record["mixing"], np.where(np.tri(len(sources) + 1), 1, np.nan), atol=1e-3)
        return

    carried = sources[:1]
    for index, (norm, before, after) in enumerate(hooked(model, inputs, norm_pattern), start=1):
        spread = (before.double().flatten(0, 1).var(-1, unbiased=False, keepdim=True) + norm.eps).sqrt()
        gain = norm.weight.detach().double()
        carried = [gain * (part - part.mean(-1, keepdim=True)) / spread for part in [*carried, sources[index]]]
        lengths = torch.stack([part.norm(dim=-1) for part in carried], dim=1)
        own_lengths = torch.stack([source.norm(dim=-1) for source in sources[: index + 1]], dim=1)
        row = record.isel(reader=index, source=slice(index + 1))
        np.testing.assert_allclose(row["token_mixing"], lengths / own_lengths, rtol=rtol)
        np.testing.assert_allclose(row["token_contribution"], lengths / after.norm(dim=-1).reshape(-1, 1), rtol=rtol)
        assert float(row["input_rms"].sel(stat="mean")) == pytest.approx(float(rms(after).mean()), rel=1e-5)
    assert index == record.sizes["reader"] - 1


@pytest.mark.parametrize(("name", "stack"), PARTS)
def test_each_stack_agrees_with_plain_hooks(name, stack):
    model, inputs = make(name)
    record = al.capture(model, inputs, per_token=True, loss=some_loss, stack=stack)
    assert_agrees_with_plain_hooks(record, model, inputs, *PARTS[name, stack])
    kinds, n_layers = (("attn", "cross", "mlp"), 2) if stack == "decoder" else (("attn", "mlp"), 3)
    names = [f"{kind}.{layer}" for layer in range(n_layers) for kind in kinds]
    assert record["source"].values.tolist() == ["embed", *names]
    assert record["reader"].values.tolist() == [*names, "final"]
    assert record.attrs["wiring"]["stack"] == stack and "alpha" not in record
    report = al.audit(model, inputs, stack=stack)
    assert (report.scheme, report.ok) == ("postnorm" if PARTS[name, stack][1] else "standard", True)


def test_distilbert_agrees_with_plain_hooks(pretrained):
    model = pretrained("distilbert/distilbert-base-uncased")
    inputs = dict(model.tokenizer("The quick brown fox jumps over the lazy dog.", return_tensors="pt"))
    inputs.pop("token_type_ids", None)
    record = al.capture(model, inputs, per_token=True, grads=False)
    assert_agrees_with_plain_hooks(record, model, inputs, *PARTS["distilbert", None])

    rounded = al.capture(model.bfloat16(), inputs, grads=False)
    np.testing.assert_allclose(rounded["mixing"], record["mixing"], rtol=0.05)


@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_t5_small_agrees_with_plain_hooks(pretrained, stack):
    model = pretrained("google-t5/t5-small")
    ids = model.tokenizer("translate English to German: The house is small.", return_tensors="pt")["input_ids"]
    answer = model.tokenizer("<pad> Das Haus ist klein.", return_tensors="pt")["input_ids"]
    inputs = {"input_ids": ids, "decoder_input_ids": answer}
    assert_agrees_with_plain_hooks(
        al.capture(model, inputs, grads=False, stack=stack), model, inputs, *PARTS["t5", stack]
    )


def test_cross_attention_owns_its_parameters_and_none_of_the_encoders():
    model, inputs = make("bart")
    record = al.capture(model, inputs, loss=some_loss)
    assert record.attrs["wiring"]["stack"] == "decoder"
    some_loss(model(**inputs), inputs).backward()
    grads = [parameter.grad.flatten() for parameter in model.model.decoder.layers[0].encoder_attn.parameters()]
    found = float(record["param_grad_norm"].sel(source="cross.0"))
    assert found == pytest.approx(float(torch.cat(grads).norm()), rel=1e-4)


def test_a_stack_that_is_not_there_is_refused():
    with pytest.raises(al.InputError, match="only one stack ran"):
        al.capture(gpt2(), IDS, stack="encoder")
    model, inputs = make("t5")
    with pytest.raises(al.InputError, match="must be 'encoder' or 'decoder'"):
        al.audit(model, inputs, stack="both")
    with pytest.raises(al.InputError, match="names modules of the decoder"):
        al.find_wiring(model, inputs, wiring=al.find_wiring(model, inputs), stack="encoder")


def test_a_carried_wiring_can_be_pasted_stored_or_written_as_patterns():
    model, inputs = make("bert")
    wiring = al.find_wiring(model, inputs)
    assert eval(str(wiring), {"al": al}) == wiring
    assert [al.Reader(**row) for row in json.loads(json.dumps(wiring.to_dict()))["reads"]] == wiring.readers
    layers = "bert.encoder.layer.*"
    patterns = al.Wiring(
        reads=[f"{layers}.attention", f"{layers}.intermediate", "cls"],
        writes=[f"{layers}.attention.output.dense", f"{layers}.output.dense"],
    )
    by_hand = al.capture(model, inputs, wiring=patterns, loss=some_loss)
    assert_same_record(by_hand, al.capture(model, inputs, loss=some_loss))


def test_a_wrong_gain_in_carries_is_reported_for_all_that_follows():
    model, inputs = make("bert")
    code = str(al.find_wiring(model, inputs)).replace(
        "layer.1.output.LayerNorm.weight", "layer.0.output.LayerNorm.weight"
    )
    with pytest.warns(al.LensWarning, match=r"do not explain readers attn\.2, mlp\.2, final"):
        record = al.capture(model, inputs, wiring=eval(code, {"al": al}), grads=False)
    assert record["mixing"][4:].isnull().all() and record["mixing"][:4, 0].notnull().all()


@pytest.mark.parametrize("name", ["roberta", "bart"])
def test_the_recorder_uses_the_gains_of_the_recorded_step(name, tmp_path):
    model, inputs = make(name)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with al.Recorder(model, tmp_path / "run.zarr", every=1) as recorder:
        for step in range(2):
            expected = al.capture(model, inputs, loss=some_loss)
            with recorder.step(step):
                some_loss(model(**inputs), inputs).backward()
                optimizer.step()
                optimizer.zero_grad()
    np.testing.assert_allclose(last_record(tmp_path / "run.zarr")["mixing"], expected["mixing"], rtol=1e-4)


def test_dropout_in_training_is_part_of_the_source(tmp_path):
    model, inputs = make("bert")
    with al.Recorder(model.train(), tmp_path / "run.zarr") as recorder, recorder.step(0):
        some_loss(model(**inputs), inputs).backward()
    assert last_record(tmp_path / "run.zarr")["unexplained"].max(skipna=False) < 1e-5


def test_the_audit_names_a_stream_with_gains():
    assert al.audit(RandomScheme("stream gains", "rms module"), IDS % VOCAB).scheme == "channel_scaled"


def test_part_along_is_each_carried_sources_share_of_the_reader():
    first, second, gain, bias = torch.randn(4, 5, 32, dtype=torch.float64)
    parts = [2 * gain[0] * (source - source.mean(-1, keepdim=True)) for source in (first, second)]
    readers = [first, sum(parts) + bias[0]]
    carries = [(), (("a", "centre", "gain"), ("b", "centre", "gain"), ("bias",))]
    fit = solve([first, second], readers, [1, 2])
    fit = carry_sources(fit, {"a": first, "b": second}, readers, carries, {"gain": gain[0], "bias": bias[0]})
    expected = torch.stack([(part * readers[1]).sum(-1) / readers[1].square().sum(-1) for part in parts], dim=1)
    np.testing.assert_allclose(fit.part_along[:, 1], expected, atol=1e-9)


def test_carrying_never_waits_for_the_device():
    """Tensors on the meta device have no values, so any attempt to read one raises."""
    first, second, gain = torch.empty(3, 5, 32, device="meta")
    carries = [(("a",),), (("stream", "centre", "gain"), ("b", "centre", "gain"))]
    fit = solve([first, second], [first, second], [1, 2])
    fit = carry_sources(fit, {"a": first, "b": second}, [first, second], carries, {"gain": gain[0]})
    assert fit.coefficient.is_meta and fit.coefficient.shape == (5, 2, 2)


@pytest.mark.parametrize("skipped", [(0,), (1,), (1, 2), (0, 2)])
def test_sources_are_carried_past_the_layers_that_layerdrop_skips(skipped, tmp_path):
    model = tiny("bart", SEQ2SEQ, **BART_SIZES, num_hidden_layers=4, dropout=0.0, encoder_layerdrop=0.5)()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += (0.2 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter)
    shallow, kept = copy.deepcopy(model), [layer for layer in range(4) if layer not in skipped]
    shallow.model.encoder.layers = torch.nn.ModuleList(shallow.model.encoder.layers[layer] for layer in kept)
    expected = al.capture(shallow, TWO_STACKS, stack="encoder", grads=False)["mixing"]

    def skips(seed):
        torch.manual_seed(seed)
        return tuple(layer for layer in range(4) if torch.rand([]) < 0.5)

    seed = next(seed for seed in range(1000) if skips(seed) == skipped)
    with al.Recorder(model.train(), tmp_path / "run.zarr", stack="encoder") as recorder, recorder.step(0):
        torch.manual_seed(seed)
        some_loss(model(**TWO_STACKS), None).backward()
    names = [f"{kind}.{layer}" for layer in kept for kind in ("attn", "mlp")]
    found = last_record(tmp_path / "run.zarr")["mixing"]
    np.testing.assert_allclose(found.sel(reader=[*names, "final"], source=["embed", *names]), expected, rtol=1e-4)
    assert found.sel(reader=f"mlp.{skipped[0]}").isnull().all()
    assert found.sel(source=f"mlp.{skipped[0]}").isnull().all()
