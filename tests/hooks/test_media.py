"""Images, sound and encoder-decoders, against plain hooks."""

import numpy as np
import pytest
import torch
import transformers
from oracles import assert_same_record, next_token_loss, rms, tokens
from PIL import Image
from torch import nn

import attnres_lens as al

pytestmark = pytest.mark.slow


def picture(width=320, height=240):
    x, y = np.meshgrid(np.arange(width), np.arange(height))
    disc = (x - width / 3) ** 2 + (y - height / 2) ** 2 < (height / 4) ** 2
    return Image.fromarray(np.stack([255 * disc, x % 256, y % 256], axis=-1).astype(np.uint8))


def chord(rate, seconds=1.5):
    time = np.arange(int(rate * seconds)) / rate
    return sum(0.2 * np.sin(2 * np.pi * pitch * time) for pitch in (220, 277, 330)).astype(np.float32)


def output_rms(modules, run):
    """Each module's per-token output RMS, the last time that it is called."""
    seen = {}

    def keep(module, _args, output):
        seen[module] = rms(output[0] if isinstance(output, tuple) else output)

    hooks = [module.register_forward_hook(keep) for module in modules]
    with torch.no_grad():
        run()
    for hook in hooks:
        hook.remove()
    return [seen[module] for module in modules]


def assert_sources_are(record, outputs):
    np.testing.assert_allclose(
        record["output_rms"].sel(stat="mean")[1:], [sizes.mean() for sizes in outputs], rtol=1e-5
    )
    np.testing.assert_allclose(record["mixing"].sel(reader="final"), 1, atol=2e-3)


def test_dinov2_on_an_image(pretrained):
    model = pretrained("facebook/dinov2-small")
    record = al.capture(model, picture(), per_token=True)
    inputs = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")(picture(), return_tensors="pt")
    scales = [module for name, module in model.named_modules() if "layer_scale" in name]
    outputs = output_rms(scales, lambda: model(**inputs))
    assert_sources_are(record, outputs)
    np.testing.assert_allclose(
        record["output_rms"].sel(stat="first")[1:], [sizes[0, 0] for sizes in outputs], rtol=1e-5
    )
    assert record["token_kind"].values.tolist() == ["class"] + ["patch"] * 256
    assert record.attrs["patch_grid"] == [16, 16]


def test_whisper_on_a_waveform_a_stack_at_a_time(pretrained):
    model = pretrained("openai/whisper-tiny")
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(chord(16000), sampling_rate=16000, return_tensors="pt")["input_features"]
    encoder = al.capture(model, chord(16000), stack="encoder", grads=False, tokens=32)
    modules = [part for layer in model.model.encoder.layers for part in (layer.self_attn, layer.fc2)]
    assert_sources_are(encoder, output_rms(modules, lambda: model.model.encoder(features)))

    decoder = al.capture(model, {"array": chord(16000), "sampling_rate": 16000}, per_token=True)
    ids = torch.tensor(decoder["token_id"].values)[None]
    modules = [
        part for layer in model.model.decoder.layers for part in (layer.self_attn, layer.encoder_attn, layer.fc2)
    ]
    assert_sources_are(decoder, output_rms(modules, lambda: model(features, decoder_input_ids=ids)))
    assert (encoder.attrs["stack"], decoder.attrs["stack"]) == ("encoder", "decoder")
    assert decoder["source"].values.tolist()[-3:] == ["attn.3", "cross.3", "mlp.3"]
    assert decoder["param_grad_norm"].notnull().all()
    with pytest.raises(al.InputError, match="hears 30 s"):
        al.capture(model, chord(8000, 31).repeat(2))
    with pytest.raises(al.InputError, match="32768"):
        al.capture(model, (chord(16000) * 32767).astype(np.int16))


def test_registers_and_patches_are_told_apart_and_drawn_where_they_lie(tmp_path):
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    model = transformers.Dinov2WithRegistersModel(
        transformers.Dinov2WithRegistersConfig(**sizes, num_register_tokens=2)
    )
    with pytest.raises(al.InputError, match=r"model\.processor"):
        al.capture(model, picture())
    model.processor = lambda images, **_: {
        "pixel_values": torch.tensor(np.array(images[0])).permute(2, 0, 1)[None] / 255
    }
    record = al.capture(model, picture(16, 12), per_token=True)
    assert record["token_kind"].values.tolist() == ["class", "register", "register"] + ["patch"] * 12
    al.save_run({0: record}, tmp_path / "run.zarr")
    (drawn,) = al.plot.text(
        al.open_run(tmp_path / "run.zarr"), "token_contribution", reader="final", source="embed"
    ).data
    expected = record["token_contribution"].sel(reader="final", source="embed").values
    np.testing.assert_allclose(np.array(drawn.z)[2:], expected[3:].reshape(3, 4))
    np.testing.assert_allclose(np.array(drawn.z)[0, :3], expected[:3])


def small_bart():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "d_model": 48, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "dropout": 0.0}
    counts = {f"{stack}_{part}": 2 for stack in ("encoder", "decoder") for part in ("layers", "attention_heads")}
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes, **counts, use_cache=False))


@pytest.mark.parametrize(("stack", "n_tokens"), [("encoder", 10), ("decoder", 8)])
def test_each_stack_leaves_its_own_padding_out(record, stack, n_tokens):
    ids, real = tokens(2, 6), torch.arange(6) < torch.tensor([[6], [4]])
    labels = tokens(2, 6, seed=1).masked_fill(torch.arange(6) >= torch.tensor([[2], [6]]), -100)
    inputs = {"input_ids": ids, "attention_mask": real.long(), "labels": labels}
    live, _ = record(small_bart, lambda model: model(**inputs).loss.backward(), stack=stack)
    assert live["n_tokens"] == n_tokens and live["unexplained"].max() < 1e-5
    assert_same_record(live, al.capture(small_bart(), inputs, stack=stack))


def small_bert():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 2}
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, num_hidden_layers=2))


@pytest.mark.parametrize(
    ("make", "path"), [(small_bert, "bert.encoder.layer.1.output.dense"), (small_bart, "model.decoder.layers.1.fc2")]
)
def test_the_default_loss_and_an_ablation_by_source_in_a_postnorm_model(make, path):
    model, ids = make().eval(), tokens(3, 6)
    plain = model(input_ids=ids, labels=ids).loss.item()
    with model.get_submodule(path).register_forward_hook(lambda *call: call[2] * 0):
        without = model(input_ids=ids, labels=ids).loss.item()
    assert al.capture(model, ids)["loss"] == pytest.approx(plain, rel=1e-6)
    assert al.ablate(model, ids)["loss_change"].sel(source="mlp.1") == pytest.approx(without - plain, abs=2e-6)


def test_last_position_logits_get_a_message_whose_call_works():
    class Nano(nn.Module):
        def __init__(self):
            super().__init__()
            self.wte, self.norm, self.head = nn.Embedding(256, 32), nn.LayerNorm(32), nn.Linear(32, 256)
            self.mlps = nn.ModuleList(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)) for _ in range(2))

        def forward(self, idx, targets=None):
            h = self.wte(idx)
            for mlp in self.mlps:
                h = h + mlp(h)
            logits = self.head(self.norm(h)[:, -1:] if targets is None else self.norm(h))
            return logits, None if targets is None else nn.functional.cross_entropy(logits.mT, targets)

    model, ids = Nano(), tokens(2, 6)
    with pytest.raises(al.InputError, match="last position only") as refusal:
        al.capture(model, ids)
    shown = str(refusal.value).split("own loss: ")[1].split(". Or capture")[0]
    expected = next_token_loss(lambda ids: model(ids, ids)[0], ids).item()
    assert eval(shown)["loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_masked_language_model_keeps_its_loss_when_it_is_wrapped_or_subclassed():
    import peft

    class Mine(transformers.BertForMaskedLM):
        pass

    ids = tokens(3, 6)
    with_lora = peft.get_peft_model(small_bert(), peft.LoraConfig(r=2, target_modules=["query"]))
    for model in (with_lora.eval(), Mine(small_bert().config).eval()):
        assert al.capture(model, ids)["loss"] == pytest.approx(model(input_ids=ids, labels=ids).loss.item(), rel=1e-6)


SMALL = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def test_shuffled_patches_are_given_no_place_on_a_grid():
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**SMALL, image_size=16, patch_size=4, mask_ratio=0.0))
    record = al.capture(model, torch.randn(1, 3, 16, 16), per_token=True, grads=False)
    assert record["n_tokens"] == 17 and "token_row" not in record.variables


def test_the_frames_that_pad_a_shorter_waveform_do_not_count():
    convolution = {"conv_dim": [16], "conv_stride": [20], "conv_kernel": [20], "num_conv_pos_embeddings": 8}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SMALL, **convolution))
    model.processor = transformers.Wav2Vec2FeatureExtractor()
    record = al.capture(model, [chord(16000)[:400], chord(16000)[:200]])
    assert record["n_tokens"] == 20 + 10 and record["unexplained"].max(skipna=False) < 1e-5
