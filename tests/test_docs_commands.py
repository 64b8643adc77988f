"""Every command in the manual runs, at a reduced size. `make` and `pip` are what `.ci/run` itself runs."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from loops import torchrun

from attnres_lens.cli import launch, main
from attnres_lens.training import study, sweep
from attnres_lens.training.config import TrainConfig

ROOT = Path(__file__).parent.parent
SMALL = {"steps": 2, "batch_size": 2, "seq_len": 16, "held_out_sequences": 2}
MODELS = (
    "import attnres_lens as al\n\n\ndef build():\n    return al.models.Transformer(al.models.ModelConfig(n_layers=4))\n"
)


def blocks(language):
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return [
        block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    ]


def commands(program):
    lines = [shlex.split(line, comments=True) for block in blocks("bash") for line in block.splitlines()]
    return [words[1:] for words in lines if words[:1] == [program]]


@pytest.fixture(autouse=True)
def a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("ATTNRES_LENS_RUNS", raising=False)
    files = {"corpus/a.txt": "Some text to train on.\n" * 99, "probe.txt": "Some text.", "my_package/models.py": MODELS}
    for name, content in (files | {"mine.toml": blocks("toml")[0]}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)


def test_no_other_program_is_named():
    named = {line.split()[0] for block in blocks("bash") for line in block.splitlines() if line.strip()}
    assert named == {"attnres-lens", "make", "torchrun"}
    assert all(re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE) for words in commands("make"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::attnres_lens.LensWarning")  # the command prints them
def test_our_commands(pretrained, monkeypatch, capsys):
    for name in ("openai-community/gpt2", "distilbert/distilgpt2"):
        pretrained(name)
    read_study = study.read_study

    def read_three_trials(*arguments):
        whole = read_study(*arguments)
        return replace(whole, trials=whole.trials[:3])

    monkeypatch.setattr(TrainConfig, "__post_init__", lambda self: vars(self).update(SMALL))
    monkeypatch.setattr(study, "read_study", read_three_trials)
    monkeypatch.setattr(sweep, "TIMING_SECONDS", 0)
    monkeypatch.setattr(launch, "wait", lambda server: None)
    # Those that make runs come before those that read them.
    for command in sorted(
        commands("attnres-lens"), key=lambda words: (words[0] != "train", words[0] in ("report", "export"))
    ):
        if "runs/gpt2.zarr" in command:  # the README has made it already
            shutil.rmtree("runs/gpt2.zarr")
        serves = command[0] in ("demo", "dashboard")
        assert main([*command, *["--no-browser"] * serves]) == 0, (command, capsys.readouterr().err)
    assert Path("report.html").stat().st_size > 10**6


@pytest.mark.slow
@pytest.mark.parametrize("command", commands("torchrun"), ids=lambda words: words[2])
def test_torchrun_commands(command):
    assert command[:2] == ["--nproc-per-node", "2"]
    torchrun(*(ROOT / word if word.endswith(".py") else word for word in command[2:]), "--steps=2")
    assert any(Path(command[command.index("--out") + 1]).iterdir())
