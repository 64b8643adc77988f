"""Loading models, and series of checkpoints."""

import hashlib
import json
import logging.handlers
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from oracles import assert_same_record, assert_same_weights, gpt2, ours, tokens

import attnres_lens as al
from attnres_lens import series
from attnres_lens.models import save_checkpoint
from attnres_lens.store import RunWriter


def test_a_hugging_face_folder_in_another_dtype(tmp_path):
    gpt2().save_pretrained(tmp_path)
    model = al.load_model(tmp_path, dtype="bfloat16", device="cpu")
    assert_same_weights(model, gpt2().bfloat16())
    assert model.tokenizer is None and not model.training


@pytest.mark.slow
def test_a_revision_is_passed_on(pretrained):
    pretrained("EleutherAI/pythia-70m@main")
    with pytest.raises(al.NotFoundError):
        al.load_model("EleutherAI/pythia-70m", revision="no-such-revision")


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "modules").mkdir()
    folder, marker = tmp_path / "custom", tmp_path / "ran"
    gpt2().save_pretrained(folder)
    (folder / "code.py").write_text(
        f"from transformers import GPT2Config, GPT2LMHeadModel\nopen({str(marker)!r}, 'w').close()\n"
        "class Config(GPT2Config):\n    model_type = 'custom'\n"
        "class CustomForCausalLM(GPT2LMHeadModel):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "custom",
        "architectures": ["CustomForCausalLM"],
    }
    config["auto_map"] = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.CustomForCausalLM"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(al.InputError, match="--trust-remote-code"):
        al.load_model(folder)
    assert not marker.exists()
    assert type(al.load_model(folder, trust_remote_code=True)).__name__ == "CustomForCausalLM"


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_of_more_than_tensors_is_not_run(tmp_path):
    gpt2().config.save_pretrained(tmp_path)
    torch.save({"weight": Touches(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(al.InputError, match="pickle"):
        al.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_cut_file_of_weights_is_named(tmp_path, is_zip):
    gpt2().config.save_pretrained(tmp_path)
    file = tmp_path / "pytorch_model.bin"
    torch.save(gpt2().state_dict(), file, _use_new_zipfile_serialization=is_zip)
    whole = file.read_bytes()
    for length in (0, 1, 3, 18, 100, 1000, 10_000, len(whole) // 2, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(al.InputError, match="damaged"):
            al.load_model(tmp_path)


@pytest.mark.slow
def test_a_retrofits_queries_are_not_called_unexpected_but_other_weights_are(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.WARNING, "transformers")  # a Trainer in an earlier test may have raised it
    model = gpt2()
    al.retrofit(model, block_size=2)
    model.save_pretrained(tmp_path / "plain")
    model.stray = torch.nn.Linear(1, 1, bias=False)
    model.save_pretrained(tmp_path / "stray")
    del model.stray
    log = logging.handlers.BufferingHandler(capacity=99)
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [log])
    assert_same_weights(al.load_model(tmp_path / "plain"), model)
    assert not any("UNEXPECTED" in record.getMessage() for record in log.buffer)
    with pytest.warns(al.LensWarning, match=r"no use for: stray\.weight"):
        al.load_model(tmp_path / "stray")
    type(model).from_pretrained(tmp_path / "plain")
    assert any("UNEXPECTED" in record.getMessage() for record in log.buffer)


def test_weights_that_a_checkpoint_lacks_are_reported(tmp_path):
    model = gpt2()
    model.config.n_layer = 3
    model.save_pretrained(tmp_path)
    with pytest.warns(al.LensWarning, match=r"no weights for transformer\.h\.2"):
        al.load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("./nowhere", {}, "no model folder"),
        ("zoo.nowhere:make", {}, "Cannot find the function"),
        ("oracles:tokens", {}, "must return a torch.nn.Module"),
        ("oracles:ours", {"device": "cuda:99"}, "no device"),
        ("oracles:ours", {"dtype": "float8"}, "dtype must be"),
    ],
)
def test_what_cannot_be_loaded_is_named(name, options, message):
    with pytest.raises(al.LensError, match=message):
        al.load_model(name, **options)


@pytest.fixture
def checkpoints(tmp_path):
    for step in (1000, 2, 30):
        save_checkpoint(ours(seed=step), tmp_path / "job" / f"checkpoint-{step}")
    return tmp_path / "job"


@pytest.mark.slow
def test_a_series_is_in_numeric_order_with_one_model_in_memory_and_resumes(checkpoints, tmp_path, monkeypatch):
    loaded = []

    def load(name, **options):
        assert all(reference() is None for reference in loaded)
        model = al.load_model(name, **options)
        loaded.append(weakref.ref(model))
        return model

    monkeypatch.setattr(series, "load_model", load)
    out = al.capture_checkpoints(checkpoints, "some text", out=tmp_path / "series.zarr")
    save_checkpoint(ours(seed=2), checkpoints / "checkpoint-2000")
    with pytest.warns(al.LensWarning, match="identical weights: 2, 2000"):
        al.capture_checkpoints(list(checkpoints.iterdir()), "some text", out=out)
    depth = al.open_run(out)["depth"].to_dataset()
    assert depth["step"].values.tolist() == [2, 30, 1000, 2000] and len(loaded) == 4
    assert_same_record(depth.sel(step=30), al.capture(ours(seed=30), "some text"))


@pytest.mark.slow
def test_a_series_that_failed_halfway_goes_on(checkpoints, tmp_path):
    weights = checkpoints / "checkpoint-30" / "model.safetensors"
    weights.rename(tmp_path / "elsewhere")
    with pytest.raises(al.NotFoundError, match="checkpoint-30"):
        al.capture_checkpoints(checkpoints, tokens(), tmp_path / "series.zarr")
    assert al.open_run(tmp_path / "series.zarr")["depth"]["step"].values.tolist() == [2]
    (tmp_path / "elsewhere").rename(weights)
    al.capture_checkpoints(checkpoints, tokens(), tmp_path / "series.zarr")
    assert al.open_run(tmp_path / "series.zarr")["depth"]["step"].values.tolist() == [2, 30, 1000]


@pytest.mark.slow
def test_a_series_is_never_continued_with_other_text_or_another_model(checkpoints, tmp_path):
    out = al.capture_checkpoints(checkpoints, "some text", tmp_path / "series.zarr")
    with pytest.raises(al.OccupiedError, match="another input"):
        al.capture_checkpoints(checkpoints, "other text", out)
    with pytest.raises(al.OccupiedError, match="another way"):
        al.capture_checkpoints(checkpoints, "some text", out, loss=lambda logits, _: logits.sum())
    save_checkpoint(ours(d_model=32), checkpoints / "checkpoint-5000")
    with pytest.raises(al.InputError, match="another model"):
        al.capture_checkpoints(checkpoints, "some text", out)
    assert al.open_run(out)["depth"].sizes["step"] == 3


@pytest.fixture
def two_checkpoints(tmp_path):
    return [save_checkpoint(ours(seed=step, n_layers=1), tmp_path / f"checkpoint-{step}") for step in (1, 2)]


def scaled_loss(logits, inputs, scale):
    return scale * logits.square().mean()


def plain_loss(logits, inputs):
    return logits.square().mean()


@pytest.mark.slow
def test_a_series_goes_on_only_with_the_same_loss(two_checkpoints, tmp_path):
    out = al.capture_checkpoints(two_checkpoints[0], tokens(), tmp_path / "s.zarr", loss=partial(scaled_loss, scale=2))
    for other in (partial(scaled_loss, scale=3), None):
        with pytest.raises(al.OccupiedError, match="its loss was another"):
            al.capture_checkpoints(two_checkpoints, tokens(), out, loss=other)
    al.capture_checkpoints(two_checkpoints, tokens(), out, loss=partial(scaled_loss, scale=2))
    expected = [2 * al.load_model(path)(tokens()).square().mean().item() for path in two_checkpoints]
    assert al.open_run(out)["depth"]["loss"].values == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_series_gains_a_statistic_but_never_another_under_the_same_name(two_checkpoints, tmp_path):
    def norm_of_order(order):
        return lambda vectors: vectors.norm(p=order, dim=-1)

    statistics = {"own": norm_of_order(1)}
    out = al.capture_checkpoints(two_checkpoints[0], tokens(), tmp_path / "s.zarr", statistics=statistics)
    with pytest.raises(al.OccupiedError, match="its statistic 'own' was another"):
        al.capture_checkpoints(two_checkpoints, tokens(), out, statistics={"own": norm_of_order(3)})
    al.capture_checkpoints(two_checkpoints, tokens(), out, statistics=statistics | {"cubic": norm_of_order(3)})
    stored = al.open_run(out)["depth"].to_dataset().sel(source="embed", stat="mean")
    first, second = (al.load_model(path).embed(tokens()).detach() for path in two_checkpoints)
    expected = [first.abs().sum(-1).mean(), second.abs().sum(-1).mean()]
    np.testing.assert_allclose(stored["output_own"], expected, rtol=1e-5)
    np.testing.assert_allclose(stored["output_cubic"], [np.nan, second.norm(p=3, dim=-1).mean()], rtol=1e-5)


@pytest.mark.slow
def test_a_loss_that_counts_its_calls_is_still_the_same_loss(two_checkpoints, tmp_path):
    calls = []

    def loss(logits, inputs):
        calls.append(1)
        return logits.square().mean()

    out = al.capture_checkpoints(two_checkpoints[0], tokens(), tmp_path / "s.zarr", loss=loss)
    al.capture_checkpoints(two_checkpoints, tokens(), out, loss=loss)
    assert al.open_run(out)["depth"].sizes["step"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("loss", [None, plain_loss])
def test_a_series_of_the_first_release_goes_on(two_checkpoints, tmp_path, loss):
    code = loss and (loss.__code__.co_code, loss.__code__.co_names, [])
    described = repr(("some text", "auto", [False, True, 256, 0, code, None]))
    signature = hashlib.blake2b(described.encode(), digest_size=8).hexdigest()
    stored = {"input": signature, "checkpoints": {"1": str(two_checkpoints[0].resolve())}}
    with RunWriter(tmp_path / "s.zarr", {"series": stored}) as writer:
        writer.append(1, al.capture(al.load_model(two_checkpoints[0]), "some text", loss=loss))
    with pytest.raises(al.OccupiedError, match="another way"):
        al.capture_checkpoints(two_checkpoints, "some text", writer.path, loss=partial(scaled_loss, scale=2))
    al.capture_checkpoints(two_checkpoints, "some text", writer.path, loss=loss)
    assert al.open_run(writer.path)["depth"]["step"].values.tolist() == [1, 2]
