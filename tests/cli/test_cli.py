import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from oracles import assert_same_record, assert_same_weights

import attnres_lens as al
from attnres_lens.cli import main
from attnres_lens.text import read_text
from attnres_lens.training.data import Corpus

pytestmark = pytest.mark.slow

TEXT = "Ünïcode, 中文 and 🙂 repeat.\nSo does this line.\n" * 60
SMALL = ["--steps=12", "--every=5", "--checkpoint-every=4", "--n-layers=2", "--seq-len=16", "--lr=0.01", "--device=cpu"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ATTNRES_LENS_RUNS", raising=False)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")


def test_train_learns_and_its_checkpoints_are_its_records(tmp_path):
    assert main(["train", "text.txt", "--residual=full", *SMALL]) == 0
    run = al.open_run("runs/full.zarr")
    assert run["depth"]["step"].values.tolist() == [0, 5, 10, 12]
    assert run["depth"]["tokens_seen"].values.tolist() == [0, 1280, 2560, 3072]
    held_out = run["scalars"]["held_out_loss"].dropna("step").values
    assert held_out[0] == pytest.approx(np.log(256), abs=0.1) and held_out[-1] < 3.5

    assert main(["capture", "runs/full.checkpoints", "--text-file=text.txt", "--tokens=8", "--out=series.zarr"]) == 0
    series = al.open_run("series.zarr")["depth"].to_dataset()
    assert series["step"].values.tolist() == [4, 8, 12]
    assert_same_record(series.sel(step=12), run["depth"].to_dataset().sel(step=12), ["query"], rtol=0, atol=0)

    unbroken = al.load_model("runs/full.checkpoints/checkpoint-12")
    for step in (8, 12):
        shutil.rmtree(tmp_path / f"runs/full.checkpoints/checkpoint-{step}")
    assert main(["train", "text.txt", "--residual=full", *SMALL]) == 2
    assert main(["train", "text.txt", "--residual=full", *SMALL, "--resume", "--seed=1"]) == 2
    assert main(["train", "text.txt", "--residual=full", *SMALL, "--resume"]) == 0
    assert_same_weights(al.load_model("runs/full.checkpoints/checkpoint-12"), unbroken)


def test_the_demo_starts_three_schemes_alike_and_reuses_them(tmp_path, capsys):
    demo = ["demo", "--no-dashboard", "--device=cpu", "--steps=2"]
    assert main(demo) == 0
    runs = al.open_runs("runs")
    assert [run.attrs["config"]["residual"] for run in runs.values()] == ["block", "full", "standard"]
    # With zero queries the three are one function, so equal losses mean equal weights and an equal batch.
    assert np.ptp([run["scalars"]["loss"][0] for run in runs.values()]) < 5e-3
    assert runs["demo-full"]["tokens"]["token_position"][-1].values.tolist() == list(range(64)) * 4

    roots = {path: path.read_bytes() for path in tmp_path.glob("runs/*.zarr/zarr.json")}
    capsys.readouterr()
    assert main(demo) == 0
    assert capsys.readouterr().out.count("(reused)") == 3
    assert all(path.read_bytes() == content for path, content in roots.items())

    assert main([*demo[:-1], "--steps=1"]) == 0
    assert len(list(tmp_path.glob("runs/.set-aside/*/*.zarr"))) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "missing.txt"], "no text file or folder"),
        (["train", "text.txt", "--seq-len=9999"], "need at least"),
        (["train", "text.txt", "--device=cuda:99"], "no device"),
        (["train", "text.txt", "--d-model=30"], "Rotary attention"),
        (["train", "text.txt", "--lr=inf"], "finite"),
        (["train", "text.txt", f"--seed={2**70}"], "seed must be below"),
        (["capture", "oracles:ours", "--text=caf\udce9"], "not valid Unicode"),
        (["capture", "oracles:ours", "--text="], "empty"),
        (["capture", "oracles:ours", "--text=a"], "two tokens"),
        (["capture", "oracles:ours", "--text=ab", "--text-file=text.txt"], "not both"),
        (["capture", "oracles:gpt2"], "no tokenizer"),
        (["capture", "./nowhere"], "no model folder"),
        (["dashboard", "--port=70000"], "port"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_run(tmp_path, capsys, arguments, message):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not list(tmp_path.rglob("*.zarr"))


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "text.txt", "--out=memory://bucket/run.zarr"],
        ["sweep", "schemes", "--out=memory://bucket/study"],
        ["demo", "memory://bucket/runs"],
        ["train", "text.txt"],
        ["sweep", "schemes"],
    ],
)
def test_a_url_is_refused_before_any_folder_is_made(tmp_path, monkeypatch, capsys, arguments):
    monkeypatch.setenv("ATTNRES_LENS_RUNS", "memory://bucket/runs")
    assert main(arguments) == 2
    assert "is a URL" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


@pytest.mark.parametrize("command", ["capture", "audit"])
@pytest.mark.parametrize("line", ["All on one line. ", "Many short lines.\n"])
def test_a_text_file_of_megabytes_is_refused_unread(tmp_path, capsys, command, line):
    (tmp_path / "long.txt").write_text(line * 300_000)
    tracemalloc.start()
    status = main([command, "oracles:ours", "--text-file=long.txt"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert status == 2 and "the limit is 128 KiB" in capsys.readouterr().err
    assert peak < 3_000_000


@pytest.mark.parametrize("file", ["optimizer.safetensors", "model.safetensors"])
def test_a_cut_checkpoint_is_named_and_the_one_before_it_serves(tmp_path, capsys, file):
    command = ["train", "text.txt", "--steps=2", "--checkpoint-every=1", "--n-layers=1", "--d-model=16", "--resume"]
    assert main(command) == 0
    last = tmp_path / "runs/block.checkpoints/checkpoint-2"
    unbroken = al.load_model(last)
    (last / file).write_bytes((last / file).read_bytes()[:-100])
    assert main(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "damaged" in line and "remove runs/block.checkpoints/checkpoint-2" in line
    shutil.rmtree(last)
    assert main(command) == 0
    assert_same_weights(al.load_model(last), unbroken)


def test_an_unknown_option_is_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "text.txt", "--d-modle=32"])
    assert "--d-modle" in capsys.readouterr().err


def test_capture_refuses_an_existing_run(capsys):
    assert main(["capture", "oracles:ours"]) == 0
    assert main(["capture", "oracles:ours"]) == 2
    assert "runs/oracles-ours.zarr already holds a run" in capsys.readouterr().err


def test_the_package_and_its_help_need_no_torch():
    code = "import sys, attnres_lens.cli; assert 'torch' not in sys.modules; attnres_lens.cli.main(['train', '--help'])"
    assert "--block-size" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_is_read_as_people_save_it(tmp_path, encoding):
    (tmp_path / "saved.txt").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "saved.txt") == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_encoding_is_never_guessed(tmp_path, encoding):
    (tmp_path / "saved.txt").write_bytes("café au lait".encode(encoding))
    with pytest.raises(al.InputError, match="Save it as UTF-8"):
        read_text(tmp_path / "saved.txt")


def test_a_folder_is_its_text_files_in_order_and_its_end_is_held_out(tmp_path):
    for name, content in {"b/2.md": b"second", "a.txt": b"first", ".git/x": b"hidden", "c.png": b"\x89PNG"}.items():
        (tmp_path / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "corpus" / name).write_bytes(content)
    with pytest.warns(al.LensWarning, match=r"c\.png"):
        corpus = Corpus.read(tmp_path / "corpus")
    assert [part.read().tobytes() for part in corpus.split(3)] == [b"first\nse", b"cond"]
