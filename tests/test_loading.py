"""Loading models, and series of checkpoints."""

import json
import weakref

import pytest
import torch
from oracles import assert_same_record, assert_same_weights, gpt2, ours, tokens

import attnres_lens as al
from attnres_lens import series
from attnres_lens.models import save_checkpoint


def test_a_hugging_face_folder_in_another_dtype(tmp_path):
    gpt2().save_pretrained(tmp_path)
    model = al.load_model(tmp_path, dtype="bfloat16", device="cpu")
    assert_same_weights(model, gpt2().bfloat16())
    assert model.tokenizer is None and not model.training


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


def test_a_series_is_in_numeric_order_with_one_model_in_memory_and_resumes(checkpoints, tmp_path, monkeypatch):
    loaded = []

    def load(name, **options):
        assert all(it() is None for it in loaded)
        loaded.append(weakref.ref(model := al.load_model(name, **options)))
        return model

    monkeypatch.setattr(series, "load_model", load)
    out = al.capture_checkpoints(checkpoints, "some text", out=tmp_path / "series.zarr")
    save_checkpoint(ours(seed=2), checkpoints / "checkpoint-2000")
    with pytest.warns(al.LensWarning, match="identical weights: 2, 2000"):
        al.capture_checkpoints(list(checkpoints.iterdir()), "some text", out=out)
    depth = al.open_run(out)["depth"].to_dataset()
    assert depth["step"].values.tolist() == [2, 30, 1000, 2000] and len(loaded) == 4
    assert_same_record(depth.sel(step=30), al.capture(ours(seed=30), "some text"))


def test_a_series_that_failed_halfway_goes_on(checkpoints, tmp_path):
    weights = checkpoints / "checkpoint-30" / "model.safetensors"
    weights.rename(tmp_path / "elsewhere")
    with pytest.raises(al.NotFoundError, match="checkpoint-30"):
        al.capture_checkpoints(checkpoints, tokens(), tmp_path / "series.zarr")
    assert al.open_run(tmp_path / "series.zarr")["depth"]["step"].values.tolist() == [2]
    (tmp_path / "elsewhere").rename(weights)
    al.capture_checkpoints(checkpoints, tokens(), tmp_path / "series.zarr")
    assert al.open_run(tmp_path / "series.zarr")["depth"]["step"].values.tolist() == [2, 30, 1000]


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
