"""Batches as people really make them: square masks, packed rows, virtual tokens and dropped layers."""

import numpy as np
import pytest
import torch
import transformers
from oracles import MEASURED, assert_same_record, last_record, llama, next_token_loss, rms, tokens

import attnres_lens as al
from attnres_lens.hooks.core.masks import real_tokens

pytestmark = pytest.mark.slow

IDS = tokens(2, 10)
CAUSAL = torch.ones(10, 10, dtype=torch.bool).tril()


def additive(attends):
    return torch.zeros(attends.shape).masked_fill(~attends, torch.finfo(torch.float32).min)


@pytest.mark.parametrize("form", [torch.clone, additive], ids=["boolean", "additive"])
@pytest.mark.parametrize("padding", ["right", "left", "left, opened up", "right, on its own"])
def test_a_square_mask_leaves_the_padding_out(record, form, padding):
    real = torch.arange(10) < torch.tensor([[10], [4]])
    real = real.flip(1) if padding.startswith("left") else real
    attends = CAUSAL & real[:, None, :]
    if padding == "left, opened up":
        attends[~real] = True
    elif padding == "right, on its own":
        attends[~real] = torch.eye(10, dtype=torch.bool).expand(2, -1, -1)[~real]
    mask = form(attends[:, None])
    expected = al.capture(llama(), [row[keep].tolist() for row, keep in zip(IDS, real, strict=True)])
    assert_same_record(al.capture(llama(), {"input_ids": IDS, "attention_mask": mask}), expected)

    labels = IDS.masked_fill(~(real & real.roll(1, dims=1)), -100)
    live, _ = record(llama, lambda model: model(IDS, attention_mask=mask, labels=labels).loss.backward())
    assert_same_record(live, expected)


@pytest.mark.parametrize("told_by", ["position_ids", "attention_mask"])
def test_a_packed_row_gives_the_record_of_its_documents(told_by):
    lengths = torch.tensor([4, 1, 5])
    document = torch.arange(3).repeat_interleave(lengths)
    told = {
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "attention_mask": (CAUSAL & (document[:, None] == document))[None, None],
    }
    model, options = llama(max_position_embeddings=8), {"per_token": True, "tokens": 6}
    packed = al.capture(model, {"input_ids": IDS[:1], told_by: told[told_by]}, **options)
    apart = al.capture(model, [part.tolist() for part in IDS[0].split(lengths.tolist())], **options)
    assert_same_record(packed, apart, [*MEASURED, "loss", "token_id", "token_position", "token_sequence"])


@pytest.mark.parametrize("lengths", [[10, 10], [10, 4]])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "form",
    [lambda attends: ~attends[:, None], additive, torch.Tensor.float, torch.Tensor.long],
    ids=["true means hidden", "additive without heads", "ones and zeros", "integers"],
)
def test_other_conventions_of_a_square_mask(form, causal, lengths):
    real = torch.arange(10) < torch.tensor(lengths)[:, None]
    attends = real[:, None, :] & (CAUSAL if causal else real[:, :, None])
    if not attends.all() or form(attends).dtype != torch.bool:  # all False is also a batch of padding
        assert torch.equal(real_tokens(form(attends)), real)


def test_a_first_micro_batch_of_padding_alone_costs_nothing(record):
    def body(model):
        (model(IDS[:1], attention_mask=torch.zeros(1, 10, dtype=torch.long)).logits.sum() * 0).backward()
        next_token_loss(model, IDS).backward()

    assert_same_record(record(llama, body)[0], al.capture(llama(), IDS))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_prompt_tuning_is_recorded_with_its_virtual_tokens(record):
    import peft

    outputs, real = [], torch.arange(10) < torch.tensor([[10], [4]])

    def make():
        return peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    def body(model):
        with model.base_model.model.layers[1].mlp.register_forward_hook(lambda *call: outputs.append(call[2])):
            model(input_ids=IDS, attention_mask=real.long(), labels=IDS.masked_fill(~real, -100)).loss.backward()

    actual, _ = record(make, body)
    with_virtual = torch.cat([torch.ones(2, 3, dtype=torch.bool), real], dim=1)
    assert actual["n_tokens"] == 20 and abs(actual["mixing"] - 1).max() < 1e-4
    expected = float(rms(outputs[0])[with_virtual].mean())
    assert actual["output_rms"].sel(source="mlp.1", stat="mean") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dropped", [[{0}], [{1}], [{2}], [{0, 1, 2}], [{1}, {2}], [{0, 1}, set()]], ids=str)
def test_dropped_layers_are_nan_and_the_others_are_right(path, monkeypatch, dropped):
    sizes = {"vocab_size": 256, "hidden_size": 48, "ffn_dim": 64, "word_embed_proj_dim": 48, "num_attention_heads": 2}
    config = transformers.OPTConfig(**sizes, num_hidden_layers=3, dropout=0.0, layerdrop=0.5, use_cache=False)
    model = transformers.OPTForCausalLM(config).train()
    draws, rand = iter(float(layer not in layers) for layers in dropped for layer in range(3)), torch.rand
    monkeypatch.setattr(torch, "rand", lambda *size, **rest: next(draws) if size == ([],) else rand(*size, **rest))
    outputs = [[], [], []]

    def keep(seen, module, _args, output):
        if module.training:
            seen.append(rms(output).flatten())

    for layer, seen in zip(model.model.decoder.layers, outputs, strict=True):
        layer.fc2.register_forward_hook(lambda *call, seen=seen: keep(seen, *call))
    with al.Recorder(model, path) as rec, rec.step(0):
        for part in IDS.chunk(len(dropped)):
            next_token_loss(model, part).backward()

    actual = last_record(path)
    expected = [float(torch.cat(seen).mean()) if seen else np.nan for seen in outputs]
    np.testing.assert_allclose(actual["output_rms"].sel(stat="mean")[2::2], expected, rtol=1e-5)
    ran = np.isfinite(expected)
    np.testing.assert_allclose(actual["mixing"].sel(reader="final")[2::2], np.where(ran, 1, np.nan), rtol=1e-3)
    np.testing.assert_allclose(actual["mixing"].sel(source="embed")[1:-1:2], np.where(ran, 1, np.nan), rtol=1e-3)
    assert actual["reader_depth"].values.tolist() == list(range(7)) and (actual["status"] != 3).all()
    assert not al.analysis.findings(al.open_run(path)).sizes["finding"]


def test_a_wiring_that_names_a_module_which_never_runs_is_still_an_error(path):
    model = llama()
    wiring = al.find_wiring(model, IDS)
    model.spare = torch.nn.Identity()
    wrong = al.Wiring(wiring.reads, [*wiring.writes, al.Source("spare", "spare")], softmax=False)
    with pytest.raises(al.WiringError, match="never reached spare"), al.Recorder(model, path, wiring=wrong) as rec:  # noqa: SIM117
        with rec.step(0):
            next_token_loss(model, IDS).backward()
