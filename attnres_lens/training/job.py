"""One run to be trained: what goes into it, and whether it may start."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from attnres_lens.errors import InputError, OccupiedError
from attnres_lens.models import ModelConfig, Transformer, save_checkpoint
from attnres_lens.store import is_run, open_run, require_free
from attnres_lens.training.architecture import Architecture
from attnres_lens.training.config import TrainConfig
from attnres_lens.training.data import Corpus
from attnres_lens.training.hugging_face import require_context, save_folder
from attnres_lens.training.state import checkpoints_of
from attnres_lens.training.tuning import Tuning

#: These settings change no weight and no loss, so a resumed run may differ in them.
INCIDENTAL = ("every", "checkpoint_every", "spikes", "text", "tokenizer")


@dataclass(frozen=True)
class TrainingJob:
    """A job says what to train on which data, and where its run goes."""

    out: Path
    corpus: Corpus
    model: ModelConfig | Tuning | Architecture
    train: TrainConfig
    notes: Mapping[str, Any] = field(default_factory=dict)
    """These are stored in the run's config, beside the settings."""

    def settings(self) -> dict[str, Any]:
        """Return the settings of the model, the training and the data, as the run's config stores them."""
        data = {"text": self.corpus.name, "text_digest": self.corpus.digest}
        if self.corpus.tokenizer is not None:
            data["tokenizer"] = self.corpus.tokenizer.name_or_path
        model = asdict(self.model) if isinstance(self.model, ModelConfig) else self.model.settings()
        return model | asdict(self.train) | data

    def make_model(self, device: torch.device) -> nn.Module:
        """Seed torch, and return the model to train on `device`."""
        torch.manual_seed(self.train.seed)
        if isinstance(self.model, Architecture):
            return self.model.build(self.corpus, self.train.seq_len).to(device)
        model = self.model.model if isinstance(self.model, Tuning) else Transformer(self.model)
        return model.to(device)

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Return AdamW for `model`. Each parameter group has a `peak_lr`, which the schedule scales."""
        grouped: dict[tuple[float, float], list[nn.Parameter]] = {}
        matrices = {parameter for name, parameter in model.named_parameters() if self._is_matrix(name, parameter)}
        for parameter, peak_lr in self._peak_rates(model).items():
            decay = self.train.weight_decay if parameter in matrices else 0.0
            grouped.setdefault((peak_lr, decay), []).append(parameter)
        groups = [
            {"params": parameters, "peak_lr": peak_lr, "weight_decay": decay}
            for (peak_lr, decay), parameters in grouped.items()
        ]
        return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def _is_matrix(self, name: str, parameter: nn.Parameter) -> bool:
        if not isinstance(self.model, Architecture):
            return parameter.ndim == 2  # the stored moments of earlier runs follow this grouping
        # Experts stack their matrices and their biases, and a recurrent layer's rates of decay may be a table too.
        return parameter.squeeze().ndim >= 2 and not name.endswith(("bias", "A_log"))

    def _peak_rates(self, model: nn.Module) -> dict[nn.Parameter, float]:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not isinstance(self.model, Tuning):
            return dict.fromkeys(trained, self.train.lr)
        query_rates = dict.fromkeys(self.model.handle.parameters(), self.train.lr)
        return dict.fromkeys(trained, self.model.config.pretrained_lr) | query_rates

    def save_model(self, model: Any, path: Path, extras: Mapping[str, bytes]) -> None:
        """Write `model` as the new checkpoint folder `path`, with the further files in `extras`."""
        save = save_checkpoint if isinstance(self.model, ModelConfig) else save_folder
        save(model, path, extras)

    def differences(self) -> list[str]:
        """Return the names of the settings in which the run at `out` was trained otherwise.

        If a setting is newer than the run, the run counts as having had its default.
        """
        defaults = asdict(ModelConfig()) | asdict(TrainConfig())
        stored = defaults | open_run(self.out).attrs.get("config", {})
        wanted = {"retrofit": None, "architecture": None} | self.settings()
        return [name for name, value in wanted.items() if name not in INCIDENTAL and stored.get(name) != value]

    def is_finished(self) -> bool:
        """Tell whether `out` holds a run that was trained to its end."""
        return is_run(self.out) and open_run(self.out).attrs["state"] == "finished"

    def check(self, resume: bool) -> None:
        """Refuse now what would otherwise fail with a run half made. With `resume`, `out` may hold this job's run."""
        self._check_data()
        if not is_run(self.out):
            checkpoints = checkpoints_of(self.out)
            if checkpoints.exists():
                raise OccupiedError(f"{checkpoints} exists, and is never overwritten. Choose another --out.")
            require_free(self.out)
            return
        if not resume:
            raise OccupiedError(
                f"{self.out} already holds a run; it is never overwritten. Choose another --out, or --resume."
            )
        differing = self.differences()
        if differing:
            raise InputError(f"Cannot resume {self.out}: it was trained with another {', '.join(differing)}.")

    def _check_data(self) -> None:
        self.corpus.split(self.train.seq_len)  # which refuses a corpus that is too short
        if isinstance(self.model, Tuning):
            require_context(self.model.model.config, self.train.seq_len)
        vocabulary_setting = "--vocab-size"
        if isinstance(self.model, Architecture):
            require_context(self.model.make_config(), self.train.seq_len)
            vocabulary_setting = "the architecture's vocab_size"
        if self.corpus.largest_id >= self.model.vocab_size:
            raise InputError(
                f"{self.corpus.name} holds the token id {self.corpus.largest_id}, outside the vocabulary of "
                f"{self.model.vocab_size}. Check {vocabulary_setting}, --tokenizer and --token-dtype."
            )


def with_vocabulary(model: ModelConfig, corpus: Corpus) -> ModelConfig:
    """Return `model` with the vocabulary of the corpus' tokenizer, unless it was given one of its own."""
    if corpus.tokenizer is None or model.vocab_size != ModelConfig.vocab_size:
        return model
    return replace(model, vocab_size=len(corpus.tokenizer))
