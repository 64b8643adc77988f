"""`train --architecture`, and studies of architectures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from architectures import GPT2, KIMI, LLAMA, MIXTRAL, TEXT, command, job_of
from oracles import assert_same_weights, next_token_loss, tokens

import attnres_lens as al
from attnres_lens.cli import main
from attnres_lens.training.architecture_source import own_tokenizer, read_values
from attnres_lens.training.study import read_study

CPU = torch.device("cpu")
STUDY = f"""
data = "{TEXT.as_posix()}"
seeds = [0]
[settings]
steps = 2
batch_size = 2
seq_len = 8
held_out_sequences = 2
[settings.architecture]
{chr(10).join(f"{key} = {json.dumps(value)}" for key, value in MIXTRAL.items())}
[arms]
standard = {{ residual = "standard" }}
block = {{ residual = "block", block_size = 2 }}
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ATTNRES_LENS_RUNS", raising=False)


def write_config(values, encoding="utf-8"):
    Path("mine").mkdir()
    Path("mine/config.json").write_text(json.dumps(values, indent=2), encoding=encoding)
    return "mine"


@pytest.mark.slow
@pytest.mark.parametrize("values", [KIMI, GPT2], ids=lambda values: values["model_type"])
def test_under_one_seed_all_arms_start_as_the_model_that_transformers_builds(values):
    torch.manual_seed(3)
    no_special_ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    config = transformers.AutoConfig.for_model(**values, **no_special_ids, vocab_size=256)
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    ids = tokens(length=40)
    expected = plain(ids).logits
    for residual, n_blocks in {"standard": None, "block": 3, "full": 5}.items():
        job = job_of(values, residual, seed=3)
        model = job.make_model(CPU)
        torch.testing.assert_close(model(ids, **job.model.forward_options(CPU)).logits, expected, atol=2e-6, rtol=0)
        assert (model.attnres_retrofit.n_visible[-1] if n_blocks else None) == n_blocks
        assert hasattr(model, "attnres_retrofit") == bool(n_blocks)
    assert not torch.allclose(job_of(values, seed=4).make_model(CPU)(ids).logits, expected, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(("values", "residual"), [(KIMI, "block"), (GPT2, "standard")], ids=["kimi_linear", "gpt2"])
def test_checkpoints_are_the_recorded_model_and_resume_to_the_same_weights(values, residual, capsys):
    options = [f"--residual={residual}", "--lr=0.02"]
    assert main(command(write_config(values), *options)) == 0
    name = f"runs/{values['model_type']}-{residual}"
    run, last = al.open_run(f"{name}.zarr"), Path(f"{name}.checkpoints/checkpoint-4")
    unbroken, text = al.load_model(last), TEXT.read_bytes()
    held_out = torch.tensor([list(text[-(len(text) // 20) :][:17])])
    with torch.no_grad():
        expected = float(next_token_loss(unbroken, held_out))
    assert float(run["scalars"]["held_out_loss"][-1]) == pytest.approx(expected, abs=1e-5)
    assert unbroken.tokenizer.encode("é") == [195, 169]

    series = al.open_run(al.capture_checkpoints(last.parent, "Some text.", "series.zarr"))["depth"]
    assert series["step"].values.tolist() == [2, 4]
    if residual == "block":
        assert abs(series["alpha"] - 1 / series["alpha"]["n_visible"]).max() > 0.02

    shutil.rmtree(last)
    assert main(command(values | {"initializer_range": 0.03}, *options, "--resume")) == 2
    assert "another architecture_digest" in capsys.readouterr().err
    assert main(command(values, *options, "--resume", "--every=1")) == 0  # the same values, from elsewhere
    assert_same_weights(al.load_model(last), unbroken)


@pytest.mark.slow
def test_a_published_name_brings_its_tokenizer_and_checkpoints_keep_it(pretrained):
    pretrained("distilbert/distilgpt2")
    assert read_values("distilbert/distilgpt2")["n_layer"] == 6
    own_tokenizer("distilbert/distilgpt2").save_pretrained(write_config(GPT2 | {"n_layer": 1}))
    assert main(command("mine", "--residual=standard", "--steps=1", "--out=run.zarr")) == 0
    model = al.load_model("run.checkpoints/checkpoint-1")
    assert model.config.vocab_size == 50257 and model.tokenizer.encode("Hello") == [15496]


@pytest.mark.slow
def test_a_standard_checkpoint_can_be_retrofitted_and_a_checkpoint_gives_its_architecture_alone():
    assert main(command(LLAMA, "--residual=standard", "--steps=1", "--out=plain.zarr")) == 0
    short = ["--steps=1", "--seq-len=16", "--batch-size=2", "--held-out-sequences=1", "--device=cpu"]
    assert main(["train", str(TEXT), "--retrofit=plain.checkpoints/checkpoint-1", "--out=tuned.zarr", *short]) == 0
    np.save("ids.npy", np.arange(200))
    again = ["--architecture=tuned.checkpoints/checkpoint-1", "--residual=standard", "--out=again.zarr"]
    assert main(["train", "ids.npy", *again, *short]) == 0
    model = al.load_model("again.checkpoints/checkpoint-1")
    assert model.tokenizer is None and not hasattr(model, "attnres_retrofit")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_is_read_as_people_save_it(encoding):
    published = LLAMA | {"auto_map": {"AutoModel": "their.Model"}, "torch_dtype": "bfloat16", "_name_or_path": "x"}
    assert read_values(write_config(published, encoding)) == read_values("mine/config.json") == LLAMA


@pytest.mark.parametrize("key", ["num_hiden_layers", "n_layers"])
def test_a_misspelt_or_borrowed_key_is_reported(key):
    with pytest.warns(al.LensWarning, match=f"'{key}'.*Closest: 'num_hidden_layers'"):
        read_values(json.dumps({"model_type": "llama", key: 2}))


def test_bytes_in_the_vocabulary_of_a_tokenizer_are_reported():
    with pytest.warns(al.LensWarning, match="read as bytes.*32,000 tokens"):
        job_of(LLAMA | {"vocab_size": 32000})


@pytest.mark.slow
def test_a_token_that_the_configuration_takes_for_padding_learns():
    space = ord(" ")
    model = job_of(LLAMA | {"pad_token_id": space}).make_model(CPU)
    next_token_loss(model, torch.tensor([list(b"a b c")])).backward()
    embedding = model.get_input_embeddings().weight
    assert embedding.grad[space].any() and 0.01 < embedding[space].std() < 0.04


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (LLAMA, ["--n-layers=8", "--norm-eps=1e-6"], "Leave out n_layers, norm_eps"),
        (LLAMA, ["--no-key-norm"], "Leave out key_norm"),
        (LLAMA, ["--residual=mhc"], "standard, block or full"),
        (LLAMA, ["--retrofit=gpt2"], "Choose one"),
        (LLAMA, ["--bias-rate=0.1"], "Leave out --bias-rate"),
        (LLAMA | {"vocab_size": 100}, [], "vocabulary of 100. Check the architecture's vocab_size"),
        (LLAMA | {"vocab_size": "many"}, [], "no working llama"),
        (LLAMA | {"num_key_value_heads": 3}, [], "no working llama"),
        (LLAMA | {"hidden_size": 2**20}, [], "State smaller sizes"),
        (LLAMA | {"model_type": "olmo2"}, [], "only be trained with --residual standard"),
        (LLAMA | {"model_type": "bert"}, ["--residual=standard"], "sees the tokens that it should predict"),
        (GPT2, ["--seq-len=65"], "context is 64"),
        ({"model_type": "lama"}, [], "Closest: 'llama'"),
        ({"model_type": "vit"}, [], "no causal language model"),
        ({"hidden_size": 32}, [], 'needs a "model_type"'),
        ('{"model_type": "llama",}', [], "not valid JSON"),
        ("./nowhere", [], "no configuration file or folder"),
        (".", [], "no config.json"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_cannot_be_trained_is_refused_and_leaves_no_run(capsys, values, options, message):
    assert main(command(values, *options)) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_study_counts_the_experts_that_a_token_uses():
    Path("mine.toml").write_text(STUDY)
    assert main(["sweep", "mine.toml", "--device=cpu"]) == 0
    table = al.studies.table("runs/mine").squeeze("point")
    # Attention, two norms, the router and two of eight experts in each layer; the last norm; the head.
    active = 2 * (4 * 32 * 32 + 2 * 32 + 8 * 32 + 2 * 3 * 32 * 48) + 32 + 256 * 32
    assert table["parameters"].values.tolist() == [active, active + 5 * 2 * 32]
    assert table["compute"][0] == 6 * active * 2 * 2 * 8 and table["aspect"][0] == 16
    block, standard = (run["scalars"] for run in al.open_runs("runs/mine").values())
    for name in ("loss", "held_out_loss", "aux_loss"):
        assert float(block[name][0]) == pytest.approx(float(standard[name][0]), abs=1e-5)


@pytest.mark.slow
def test_a_tied_head_counts_and_no_embedding_does():
    layer = 4 * 32 * 32 + 4 * 32 + 2 * 32 * 128 + 128 + 32 + 4 * 32
    assert job_of(GPT2).model.count_parameters() == 2 * layer + 2 * 32 + 256 * 32


def test_a_study_adds_to_its_shared_architecture_and_finds_a_folder_beside_it(tmp_path, monkeypatch):
    write_config(LLAMA)
    grid = '[grid.size]\nwide = { architecture = { hidden_size = 64 } }\nother = { architecture = "mine" }\n'
    Path("mine.toml").write_text(STUDY + grid)
    monkeypatch.chdir("mine")
    wide, _, other, _ = (trial.architecture.architecture for trial in read_study(str(tmp_path / "mine.toml")).trials)
    assert read_values(wide) == MIXTRAL | {"hidden_size": 64}
    assert read_values(other) == LLAMA


def test_a_study_refuses_a_shape_beside_an_architecture():
    Path("mine.toml").write_text(STUDY.replace("steps = 2", "d_model = 64"))
    with pytest.raises(al.InputError, match="Leave out d_model"):
        read_study("mine.toml")
