"""The commands that train: `train` and `sweep`."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import OmitArgPrefixes, Positional

from attnres_lens.cli import launch
from attnres_lens.errors import InputError
from attnres_lens.models.config import ModelConfig
from attnres_lens.training.config import STANDARD_LIBRARY, ArchitectureConfig, DataConfig, RetrofitConfig, TrainConfig

if TYPE_CHECKING:
    from attnres_lens.studies.design import Design
    from attnres_lens.training.data import Corpus
    from attnres_lens.training.job import TrainingJob

ALL_RUNS = "1/1"
FAILED_RUN = 1


class _UnsetInt(int):
    """A default whose flag was not given. Its type tells it from the same number on the command line."""


class _UnsetFloat(float):
    """This is `_UnsetInt` for a float."""


def _unset_model() -> ModelConfig:
    """Return the default model with its numbers marked, so that an architecture can refuse even `--n-layers 8`."""
    marks: dict[type, type] = {int: _UnsetInt, float: _UnsetFloat}
    defaults = vars(ModelConfig()).items()
    return ModelConfig(**{name: marks[type(value)](value) for name, value in defaults if type(value) in marks})


def _given_settings(model: ModelConfig) -> dict[str, Any]:
    """Return the model's settings that the command line has set."""
    unset = vars(_unset_model())
    return {
        name: value for name, value in vars(model).items() if (type(value), value) != (type(unset[name]), unset[name])
    }


@dataclass(frozen=True, kw_only=True)
class TrainCommand:
    """Train one of our models or of transformers, or tune a pretrained one, and record it. Also runs under torchrun."""

    text: Positional[Path]
    """A text, JSON, JSON Lines, .bin or .npy file, a folder of them, or python-stdlib for Python's own source."""
    out: Path | None = None
    """The run; by default named after the scheme or the model, in the folder of runs. Checkpoints go beside it."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    resume: bool = False
    """Go on from the run's latest checkpoint."""
    data: OmitArgPrefixes[DataConfig] = field(default_factory=DataConfig)
    model: OmitArgPrefixes[ModelConfig] = field(default_factory=_unset_model)
    from_scratch: OmitArgPrefixes[ArchitectureConfig] = field(default_factory=ArchitectureConfig)
    tuning: OmitArgPrefixes[RetrofitConfig] = field(default_factory=RetrofitConfig)
    training: OmitArgPrefixes[TrainConfig] = field(default_factory=TrainConfig)

    def run(self) -> None:
        """Train the model, and print its held-out loss."""
        if self.from_scratch.architecture is not None and self.tuning.retrofit is not None:
            raise InputError("--architecture trains from scratch, and --retrofit from pretrained weights. Choose one.")
        self.from_scratch.check_scheme(self.model.residual, _given_settings(self.model))
        out = launch.output_path(self.out, f"{self._run_name()}.zarr")
        from attnres_lens.loading import choose_device
        from attnres_lens.training.loop import process_group, train
        from attnres_lens.training.state import checkpoints_of

        device = choose_device(self.device)
        job = self._job(out)
        with process_group(device) as own_device:
            *_, loss = train(job, own_device, self.resume)
        if loss is not None:  # only rank 0 has it
            print(f"{out}: held-out loss {loss:.3f}. Checkpoints are in {checkpoints_of(out)}.")

    def _job(self, out: Path) -> "TrainingJob":
        from attnres_lens.training.architecture import Architecture
        from attnres_lens.training.architecture_source import own_tokenizer
        from attnres_lens.training.job import TrainingJob, with_vocabulary
        from attnres_lens.training.tuning import Tuning

        model = ModelConfig(**_given_settings(self.model))
        if self.from_scratch.architecture is not None:
            corpus = self._corpus(None if self.data.tokenizer else own_tokenizer(self.from_scratch.architecture))
            return TrainingJob(out, corpus, Architecture.read(self.from_scratch, model, corpus), self.training)
        if self.tuning.retrofit is None:
            corpus = self._corpus()
            return TrainingJob(out, corpus, with_vocabulary(model, corpus), self.training)
        tuning = Tuning.load(self.tuning, model)
        tokenizer = getattr(tuning.model, "tokenizer", None)
        if tokenizer is None and self.data.tokenizer is None:
            raise InputError(f"{self.tuning.retrofit} has no tokenizer. Name one with --tokenizer.")
        return TrainingJob(out, self._corpus(tokenizer), tuning, self.training)

    def _corpus(self, tokenizer: Any = None) -> "Corpus":
        from attnres_lens.training.data import Corpus

        if str(self.text) == STANDARD_LIBRARY and not self.text.exists():
            return Corpus.standard_library(self.data, tokenizer)
        return Corpus.read(self.text, self.data, tokenizer)

    def _run_name(self) -> str:
        if self.tuning.retrofit is not None:
            return f"{_file_name(Path(self.tuning.retrofit).resolve().name)}-retrofit"
        if self.from_scratch.architecture is not None:
            from attnres_lens.training.architecture_source import read_values

            return f"{read_values(self.from_scratch.architecture)['model_type']}-{self.model.residual}"
        return self.model.residual


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name).lstrip(".")


@dataclass(frozen=True, kw_only=True)
class SweepCommand:
    """Train every arm of a study under every seed, and compare them. Run it again to go on after an interruption."""

    study: Positional[str]
    """A TOML file, or one of schemes, block-size, scaling, depth-width and kimi-linear; add -gpu for a GPU's size."""
    out: Path | None = None
    """The study's folder; by default named after it, in the folder of runs."""
    data: str | None = None
    """Train on this file or folder, or on python-stdlib, instead of the study's own."""
    tokenizer: str | None = None
    """Instead of the study's own; see `train`."""
    field: str | None = None
    """Instead of the study's own; see `train`."""
    token_dtype: str | None = None
    """Instead of the study's own; see `train`."""
    shard: str = ALL_RUNS
    """i/n: train only the i-th of n slices of the runs, counted from 1."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    plan: bool = False
    """Show the plan and its cost, and train nothing."""
    results: bool = False
    """Show the results so far, and train nothing."""

    def run(self) -> int:
        """Train this shard's runs, show the results, and return the exit status."""
        from attnres_lens.training.study import parse_shard, read_study

        options = {"tokenizer": self.tokenizer, "field": self.field, "token_dtype": self.token_dtype}
        overrides = {name: value for name, value in options.items() if value is not None}
        study = read_study(self.study, self.data, overrides)
        shard = parse_shard(self.shard)
        folder = launch.output_path(self.out, study.name)
        if self.results:
            _show_results(folder, study.design)
            return 0
        from attnres_lens.loading import choose_device
        from attnres_lens.training import sweep

        device = choose_device(self.device)
        jobs = sweep.jobs_of(study, folder, shard)
        sweep.show_plan(study, jobs, device)
        if self.plan:
            return 0
        failed = sweep.train_all(jobs, device)
        if self.shard == ALL_RUNS and any(job.is_finished() for job in jobs):
            _show_results(folder, study.design)
        elif not failed:
            print("When all shards have ended, --results in place of --shard shows the table.")
        if failed:
            print(f"error: these runs failed: {', '.join(job.out.stem for job in failed)}.", file=sys.stderr)
            return FAILED_RUN
        return 0


def _show_results(folder: Path, design: "Design") -> None:
    from attnres_lens import studies
    from attnres_lens.studies.results import table_under

    table = table_under(folder, design)
    print(f"\n{studies.summary(table)}\n")
    table_file, figure_file = studies.save(table, folder)
    print(f"Wrote {table_file} and {figure_file}.")


COMMANDS = {"train": TrainCommand, "sweep": SweepCommand}
