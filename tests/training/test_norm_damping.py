"""The warning about an eps that handicaps a scheme, and the runs that must not need it."""

from pathlib import Path

import pytest
import torch

import attnres_lens as al
from attnres_lens.cli import main
from attnres_lens.models import ModelConfig, Transformer
from attnres_lens.training.data import Corpus
from attnres_lens.training.norm_damping import TOLERATED_DAMPING, extra_damping, warn_of_damping
from attnres_lens.training.study import SHIPPED, read_study

IDS = torch.arange(40, 104)[None]
SHORT = ["--steps=1", "--seq-len=16", "--batch-size=2", "--held-out-sequences=2", "--device=cpu"]


def seeded_model(**settings):
    torch.manual_seed(0)
    return Transformer(ModelConfig(**settings))


def test_the_damping_is_what_a_norm_puts_out_less_than_in_the_standard_model():
    def smallest_output(model):
        sizes = []
        for module in model.modules():
            if isinstance(module, torch.nn.RMSNorm):
                module.register_forward_hook(lambda _, args, out: sizes.append(out.square().mean(-1).sqrt().mean()))
        with torch.no_grad():
            model(IDS)
        return float(min(sizes))

    expected = 1 - smallest_output(seeded_model(residual="full")) / smallest_output(seeded_model(residual="standard"))
    assert expected > 0.05
    assert extra_damping(seeded_model(residual="full"), IDS) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"residual": "full"},
        {"residual": "highway"},
        {"residual": "block", "block_size": 2, "n_layers": 16, "d_model": 16},
        {"residual": "block", "norm_eps": 1e-4},
    ],
)
def test_any_scheme_that_is_damped_gets_the_warning(settings):
    with pytest.warns(al.LensWarning, match="--norm-eps 1e-12"):
        warn_of_damping(seeded_model(**settings), IDS)


@pytest.mark.parametrize(
    "settings",
    [
        {"residual": "standard", "norm_eps": 1e-3},
        {"residual": "block"},
        {"residual": "full", "norm_eps": 1e-12},
        {"residual": "full", "n_layers": 1},
        {"residual": "full", "d_model": 256, "n_layers": 4},
    ],
)
def test_a_model_that_is_not_handicapped_gets_none(settings):
    assert extra_damping(seeded_model(**settings), IDS) < TOLERATED_DAMPING


@pytest.mark.slow
@pytest.mark.filterwarnings("default::attnres_lens.LensWarning")
def test_train_warns_and_reads_the_standard_library_by_its_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "python-stdlib", "--residual=full", "--d-model=32", "--out=library.zarr", *SHORT]) == 0
    assert "warning: With norm_eps 1e-06" in capsys.readouterr().err
    assert al.open_run("library.zarr").attrs["config"]["text_digest"] == Corpus.standard_library().digest

    Path("python-stdlib").write_text("A file of that name. " * 20)
    assert main(["train", "python-stdlib", "--n-layers=1", "--out=file.zarr", *SHORT]) == 0
    assert "warning" not in capsys.readouterr().err
    assert al.open_run("file.zarr").attrs["config"]["text"] == "python-stdlib"


@pytest.mark.slow
def test_the_arms_of_the_demo_start_with_one_loss(tmp_path):
    assert main(["demo", str(tmp_path), "--steps=1", "--no-dashboard"]) == 0
    first_losses = [float(run["scalars"]["held_out_loss"][0]) for run in al.open_runs(tmp_path).values()]
    assert len(first_losses) == 3
    assert max(first_losses) - min(first_losses) < 1e-5


def test_the_example_runs_and_the_shipped_studies_have_a_fair_eps():
    for file in [Path(__file__).parents[2] / "examples/example_runs.toml", *SHIPPED.glob("*.toml")]:
        ours = [trial.model for trial in read_study(str(file)).trials if trial.architecture.architecture is None]
        assert all(model.norm_eps == 1e-12 for model in ours), file
