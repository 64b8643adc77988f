"""Reading a study's file, and training it."""

import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import attnres_lens as al
from attnres_lens import studies
from attnres_lens.cli import main
from attnres_lens.models import Transformer
from attnres_lens.training import sweep
from attnres_lens.training.study import SHIPPED, read_study

pytestmark = pytest.mark.slow

STUDY = """
data = "text.txt"
seeds = [0, 1]

[settings]
n_layers = 1
d_model = 16
seq_len = 8
batch_size = 4
steps = 30
every = 30
checkpoint_every = 5

[arms]
standard = { residual = "standard" }
"全 🙂" = { residual = "full" }
"""
SHIPPED_NAMES = sorted(file.stem for file in SHIPPED.glob("*.toml"))


def write_study(folder, text=STUDY, encoding="utf-8"):
    (folder / "text.txt").write_text("Some text to learn, 中文 included.\n" * 60, encoding="utf-8")
    (folder / "mine.toml").write_bytes(text.encode(encoding))
    return str(folder / "mine.toml")


def command(study, out, *options):
    return ["sweep", study, f"--out={out}", "--device=cpu", *options]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert main(command(write_study(folder), folder / "out")) == 0
    return folder / "out"


def test_a_killed_sweep_ends_with_the_same_table(tmp_path, unbroken):
    out = tmp_path / "out"
    arguments = command(write_study(tmp_path), out)
    with subprocess.Popen([sys.executable, "-m", "attnres_lens", *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (out / "standard-seed1.checkpoints" / "checkpoint-5").exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert studies.table(out)["finished"].sum() < 4
    finished = (out / "standard-seed0.zarr" / "zarr.json").read_bytes()

    assert main(arguments) == 0
    xr.testing.assert_identical(studies.table(out), studies.table(unbroken))
    assert (out / "table.csv").read_bytes() == (unbroken / "table.csv").read_bytes()
    assert (out / "standard-seed0.zarr" / "zarr.json").read_bytes() == finished


def test_the_table_holds_the_loss_of_the_saved_weights(unbroken):
    table = studies.table(unbroken).sel(arm="全 🙂", point="")
    model = al.load_model(unbroken / "全-seed1.checkpoints" / "checkpoint-30")
    text = (unbroken.parent / "text.txt").read_bytes()
    held = torch.tensor(list(text[-(len(text) // 20) :]))
    starts = np.linspace(0, len(held) - 9, len(held) // 9).astype(int)
    windows = torch.stack([held[start : start + 9] for start in starts])
    with torch.no_grad():
        loss = -model(windows[:, :-1]).log_softmax(-1).gather(-1, windows[:, 1:, None]).mean()
    assert float(table["seed_loss"].sel(seed=1)) == pytest.approx(float(loss), rel=1e-5)
    # Attention, an MLP of width 48, the head, three norms, and three queries with their gains.
    parameters = 4 * 16 * 16 + 3 * 16 * 48 + 256 * 16 + 3 * 16 + 6 * 16
    assert table["parameters"] == parameters and table["compute"] == 6 * parameters * 30 * 4 * 8


def test_arms_share_their_batches_and_seeds_do_not(unbroken):
    # With zero queries the two arms are one function, so equal losses mean equal weights and an equal batch.
    first = {name: float(run["scalars"]["loss"][0]) for name, run in al.open_runs(unbroken).items()}
    assert abs(first["standard-seed0"] - first["全-seed0"]) < 0.1 * abs(first["全-seed0"] - first["全-seed1"])


def test_shards_make_the_whole_and_a_failed_arm_stops_nothing(tmp_path, unbroken, monkeypatch, capsys):
    study, out, train = write_study(tmp_path), tmp_path / "out", sweep.train

    def failing(job, *arguments, **options):
        if job.model.residual == "standard":
            raise torch.OutOfMemoryError("no room")
        return train(job, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(sweep, "train", failing)
        assert main(command(study, out, "--shard=2/2")) == 1
    assert "standard-seed1 failed" in capsys.readouterr().err
    assert list(al.open_runs(out)) == ["全-seed1"]
    assert [main(command(study, out, f"--shard={number}/2")) for number in (1, 2)] == [0, 0]
    xr.testing.assert_identical(studies.table(out), studies.table(unbroken))


def test_the_plan_gives_the_cost_and_trains_nothing(tmp_path, capsys):
    assert main(command(write_study(tmp_path), tmp_path / "out", "--plan")) == 0
    shown = capsys.readouterr().out
    assert f"{6 * 2 * (7472 + 7568) * 960:.2e} FLOP" in shown and "Time: about" in shown
    assert not (tmp_path / "out").exists()


def test_the_table_follows_a_new_baseline_and_new_numbers_of_the_paper(tmp_path, unbroken):
    out, first = shutil.copytree(unbroken, tmp_path / "out"), 'standard = { residual = "standard" }\n'
    edited = STUDY.replace(first, "") + first + "[paper.loss]\nstandard = 1.5\n"
    assert main(command(write_study(tmp_path, edited), out)) == 0
    before, after = (pd.read_csv(folder / "table.csv").set_index("arm") for folder in (unbroken, out))
    assert after.loc["standard", "change"] == pytest.approx(-before.loc["全 🙂", "change"])
    assert after.loc["standard", "paper_loss"] == 1.5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("steps = 30", "steps = 31", "another steps"), ("seeds = [0, 1]", "seeds = [0]", "not in this study")],
)
def test_a_folder_never_mixes_two_versions_of_a_study(tmp_path, unbroken, capsys, old, new, message):
    assert main(command(write_study(tmp_path, STUDY.replace(old, new)), unbroken)) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("n_layers", "n_layer", "no key 'n_layer' in [settings]. Closest: 'n_layers'"),
        ("seeds", "seed", "Closest: 'seeds'"),
        ("[arms]", "[arm]", "Closest: 'arms'"),
        ('residual = "full"', 'residul = "full"', "in '全 🙂' of [arms]. Closest: 'residual'"),
        ('"full"', '"ful"', "got 'ful'"),
        ("steps = 30", 'tie_embeddings = "false"', "must be true or false"),
        ("steps = 30", 'lr = "3e-3"', "must be a number"),
        ("steps = 30", "lr = inf", "lr in [settings] must be a number; got inf"),
        ("steps = 30", "steps = true", "steps in [settings] must be a whole number; got True"),
        ("steps = 30", "window = 1.5", "window in [settings] must be a whole number; got 1.5"),
        ("steps = 30", 'query = "inputs"', "must be 'learned', 'input' or 'static'; got 'inputs'"),
        ('{ residual = "full" }', '"full"', "全 🙂 in [arms] must be a table; got 'full'"),
        ('residual = "full"', "residual = 3", "'mhc' or text; got 3"),
        ("steps = 30", "seed = 3", "arms share their seeds"),
        ("steps = 30", "seeds = [3]", "belongs at the top"),
        ("steps = 30", "steps = ", "not valid TOML"),
        ("seeds = [0, 1]", "seeds = [1, 1]", "different whole numbers"),
        ("d_model = 16", "d_model = 15", "'standard' is impossible. Rotary"),
        ("seq_len = 8", "seq_len = 9999", "need at least"),
        ('data = "text.txt"', "", "Pass --data"),
        ('"全 🙂"', "Standard", "would share the file"),
        ("[arms]", "[paper.loss]\nstandart = 1.7\n[arms]", "Closest: 'standard'"),
        ("[arms]", '[grid]\nresidual = ["block"]\n[arms]', "given residual twice"),
        ("[arms]", f"[grid]\nlr = {list(range(1, 99))}\nclip = {list(range(1, 99))}\n[arms]", "limit is 10,000"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_study_is_one_line_and_leaves_nothing(tmp_path, capsys, old, new, message):
    assert main(command(write_study(tmp_path, STUDY.replace(old, new)), tmp_path / "out")) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("shard", ["0/2", "3/2", "half"])
def test_a_shard_counts_from_one(tmp_path, capsys, shard):
    assert main(command(write_study(tmp_path), tmp_path / "out", f"--shard={shard}")) == 2
    assert "from 1 to n" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_study_is_read_as_people_save_it(tmp_path, encoding):
    clean = read_study(write_study(tmp_path))
    assert read_study(write_study(tmp_path, STUDY.replace("\n", "\r\n\r\n"), encoding)) == clean


def test_a_grid_is_the_product_of_its_axes_and_the_first_gives_the_arms(tmp_path):
    text = "seeds = [7]\n[grid]\nclip = [1, 2]\nlr = [0.1]\n[grid.size]\nsmall = {}\nlarge = {n_layers = 9, steps = 3}"
    trials = read_study(write_study(tmp_path, text)).trials
    assert [
        (trial.arm, trial.point, trial.train.clip, trial.model.n_layers, trial.train.steps) for trial in trials
    ] == [
        ("clip=1", "lr=0.1, small", 1, 8, 500),
        ("clip=2", "lr=0.1, small", 2, 8, 500),
        ("clip=1", "lr=0.1, large", 1, 9, 3),
        ("clip=2", "lr=0.1, large", 2, 9, 3),
    ]


@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_a_shipped_study_trains_all_its_arms_alike(name):
    study = read_study(name)
    for point in study.design.points:
        trials = [trial for trial in study.trials if trial.point == point and trial.train.seed == 0]
        assert len({trial.train for trial in trials}) == 1
        assert (
            len(
                {
                    (trial.model.n_layers, trial.model.d_model, trial.model.n_heads, trial.model.d_mlp)
                    for trial in trials
                }
            )
            == 1
        )
        assert len({tuple(asdict(trial.model).values()) for trial in trials}) == len(trials)
    if study.design.against == "aspect":
        counts = [sweep.count_parameters(trial.model) for trial in study.trials]
        assert max(counts) < 1.015 * min(counts)


def test_the_schemes_start_from_the_standard_models_weights():
    weights = {}
    for trial in (trial for trial in read_study("schemes").trials if trial.train.seed == 0):
        torch.manual_seed(0)
        weights[trial.arm] = Transformer(trial.model).state_dict()
    assert len(weights) == 14
    for arm, own in weights.items():
        for other in ("standard", "full"):
            shared = [name for name in weights[other] if name in own and own[name].shape == weights[other][name].shape]
            assert all(torch.equal(own[name], weights[other][name]) for name in shared), arm
        assert weights["standard"].keys() <= own.keys()


def test_a_sweep_copes_with_several_heads_and_with_bfloat16(tmp_path):
    arms = '"16 heads" = { depth_heads = 16 }\nhalf = { bfloat16 = true }\nwhole = {}'
    text = re.sub(r"(?s)standard = .*", arms, STUDY.replace("[0, 1]", "[0]"))
    assert main(command(write_study(tmp_path, text), tmp_path / "out")) == 0
    loss = studies.table(tmp_path / "out")["loss"].squeeze("point")
    assert (loss < 5).all()
    assert 0 < abs(loss.sel(arm="half") - loss.sel(arm="whole")) < 0.02


def test_the_manuals_study_is_valid(tmp_path):
    page = (Path(__file__).parent.parent.parent / "docs" / "studies.md").read_text(encoding="utf-8")
    (text,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert len(read_study(write_study(tmp_path, text)).trials) == 2 * 2 * 2 * 3


def test_the_data_option_takes_what_the_file_takes():
    assert read_study("schemes-gpu", "python-stdlib").data == "python-stdlib"
    assert read_study("schemes-gpu", "./python-stdlib").data == Path("python-stdlib")
    assert read_study("schemes", "corpus").data == Path("corpus")
