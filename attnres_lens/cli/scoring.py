"""The command that scores a model on downstream tasks: `evaluate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import Positional, arg

from attnres_lens.cli import launch
from attnres_lens.errors import InputError
from attnres_lens.models.config import CONFIG_FILE

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, kw_only=True)
class EvaluateCommand:
    """Score a model on tasks of lm-evaluation-harness, with standard errors."""

    model: Positional[str]
    """A checkpoint, a folder of checkpoint-N folders (the latest), a Hugging Face name, or package.module:function."""
    tasks: tuple[str, ...]
    """The harness's tasks or groups, such as hellaswag, or YAML files of your own."""
    shots: int | None = None
    """How many solved examples go before each question; by default each task's own number."""
    limit: int | None = None
    """Score only the first documents of each task."""
    run_path: Annotated[str | None, arg(name="run")] = None
    """Store the scores with this run of the model, as a path or a URL."""
    step: int | None = None
    """The run's step; by default the latest that has the model's weights."""
    replace: bool = False
    """Replace the run's scores of the same questions at that step."""
    max_length: int | None = None
    """The most tokens read at once; by default the length that train used, or else the model's context."""
    tokenizer: str | None = None
    """A Hugging Face name or folder, or "bytes"; by default the model's own, or the one that train used."""
    batch_size: int = 8
    """How many sequences go into one pass."""
    include_path: Path | None = None
    """A folder of further YAML files, whose tasks can then be given by name."""
    dtype: Literal["auto", "float64", "float32", "float16", "bfloat16"] = "auto"
    """auto is the one that the model was saved in."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    trust_remote_code: bool = False
    """Run the Python code that is published with the model."""

    def run(self) -> None:
        """Score the model, print the scores, and store them if a run is given."""
        if self.run_path is None and (self.step is not None or self.replace):
            raise InputError("--step and --replace say how scores are stored. Give the run too, with --run.")
        import lm_eval  # noqa: F401  (if it is missing, say so before a model is loaded)

        from attnres_lens import evaluate, load_model, open_run, save_scores
        from attnres_lens.scoring.evaluating import identify
        from attnres_lens.store.scores import step_of_model

        name = _latest_checkpoint(self.model)
        run = None if self.run_path is None else open_run(self.run_path)
        model = load_model(name, dtype=self.dtype, device=self.device, trust_remote_code=self.trust_remote_code)
        step = None
        if run is not None:  # the wrong run is refused before hours are spent
            step = step_of_model(identify(model), run, self.step)
            if not self.replace:
                self._require_new_questions(run, step)
        options: dict[str, Any] = {"shots": self.shots, "limit": self.limit, "batch_size": self.batch_size}
        beside = _run_beside(name)
        training = run if beside is None else beside
        reading = self._reading(model, {} if training is None else training.attrs.get("config", {}))
        scores = evaluate(model, self.tasks, include_path=self.include_path, **options | reading)
        print(_as_text(scores), flush=True)
        if self.run_path is not None:
            save_scores(scores, self.run_path, step, replace=self.replace)
            print(f"Stored at step {step} of {launch.output_location(self.run_path)}.")

    def _require_new_questions(self, run: "xr.DataTree", step: int) -> None:
        """Raise now the error that storing would raise, if the run has scores of the same questions at that step."""
        from attnres_lens.scoring.evaluating import task_names
        from attnres_lens.scoring.rehearsal import repeated_tasks
        from attnres_lens.store.scores import already_scored, scored_at

        scored = scored_at(run, step)
        if not scored:
            return
        repeated = repeated_tasks(scored, task_names(self.tasks), self.shots, self.limit, self.include_path)
        if repeated:
            raise already_scored(run.encoding["source"], repeated, step)

    def _reading(self, model: Any, training: Mapping[str, Any]) -> dict[str, Any]:
        """Return how the model reads text: as the options say, or else as in its `training` by `train`."""
        from attnres_lens.loading import load_tokenizer

        if "text_digest" not in training or training.get("retrofit"):  # `train` did not make it from scratch
            training = {}
        tokenizer = self.tokenizer
        if tokenizer is None and not hasattr(getattr(model, "tokenizer", None), "name_or_path"):
            tokenizer = training.get("tokenizer")
        return {
            "tokenizer": load_tokenizer(tokenizer, self.trust_remote_code) if tokenizer else None,
            "max_length": training.get("seq_len") if self.max_length is None else self.max_length,
        }


def _latest_checkpoint(name: str) -> str:
    """Return the latest checkpoint in a folder of them, and say which it is. Any other name is returned as it is."""
    from attnres_lens.loading import latest_checkpoint

    folder = Path(name).expanduser()
    latest = latest_checkpoint(folder)
    if latest is None or (folder / CONFIG_FILE).is_file():
        return name
    _, checkpoint = latest
    print(f"Scoring {checkpoint}.")
    return str(checkpoint)


def _run_beside(checkpoint: str) -> "xr.DataTree | None":
    """Open the run that `train` made along with a checkpoint: `NAME.zarr` for `NAME.checkpoints/checkpoint-N`."""
    from attnres_lens.store import is_run, open_run

    folder = Path(checkpoint).expanduser().resolve().parent
    if folder.suffix != ".checkpoints":
        return None
    return next(
        (open_run(path) for path in (folder.with_suffix(".zarr"), folder.with_suffix("")) if is_run(path)), None
    )


def _as_text(scores: "xr.Dataset") -> str:
    """Lay the scores out as a table, with a line for each metric."""
    from attnres_lens.analysis.scores import compare_scores, with_error

    lines = [("task", "metric", "score ± standard error", "settings")]
    context = f"context {int(scores['max_length'][0]):,}"
    for row in compare_scores(scores).rows:
        (score,) = row.scores.values()
        lines.append((row.task, row.metric, with_error(score.value, score.stderr), f"{row.settings}, {context}"))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


COMMANDS = {"evaluate": EvaluateCommand}
