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
from attnres_lens.training.config import TrainConfig
from attnres_lens.training.data import Corpus
from attnres_lens.training.state import checkpoints_of
from attnres_lens.training.tuning import Tuning

INCIDENTAL = ("every", "checkpoint_every", "text", "tokenizer")  # settings that change no weight and no loss


@dataclass(frozen=True)
class Job:
    out: Path
    corpus: Corpus
    model: ModelConfig | Tuning
    train: TrainConfig
    notes: Mapping[str, Any] = field(default_factory=dict)
    """Stored in the run's config beside the settings."""

    def settings(self) -> dict[str, Any]:
        data = {"text": self.corpus.name, "text_digest": self.corpus.digest}
        if self.corpus.tokenizer is not None:
            data["tokenizer"] = self.corpus.tokenizer.name_or_path
        model = self.model.settings() if isinstance(self.model, Tuning) else asdict(self.model)
        return model | asdict(self.train) | data

    def make_model(self, device: torch.device) -> nn.Module:
        torch.manual_seed(self.train.seed)
        return (self.model.model if isinstance(self.model, Tuning) else Transformer(self.model)).to(device)

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Each group's `peak_lr` is what the schedule scales."""
        rates = dict.fromkeys((it for it in model.parameters() if it.requires_grad), self.train.lr)
        if isinstance(self.model, Tuning):
            rates = dict.fromkeys(rates, self.model.config.pretrained_lr)
            rates |= dict.fromkeys(self.model.handle.parameters(), self.train.lr)
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter, rate in rates.items():
            groups.setdefault((rate, self.train.weight_decay if parameter.ndim == 2 else 0.0), []).append(parameter)
        listed = [{"params": it, "peak_lr": rate, "weight_decay": decay} for (rate, decay), it in groups.items()]
        return torch.optim.AdamW(listed, betas=(0.9, 0.95), fused=True)

    def save_model(self, model: Any, path: Path, extras: Mapping[str, bytes]) -> None:
        if isinstance(self.model, Tuning):
            self.model.save(path, extras)
        else:
            save_checkpoint(model, path, extras)

    def differences(self) -> list[str]:
        """The settings in which the run at `out` was trained otherwise. One newer than the run had its default."""
        stored = asdict(ModelConfig()) | asdict(TrainConfig()) | open_run(self.out).attrs.get("config", {})
        wanted = {"retrofit": None} | self.settings()
        return [name for name, value in wanted.items() if name not in INCIDENTAL and stored.get(name) != value]

    def is_finished(self) -> bool:
        return is_run(self.out) and open_run(self.out).attrs["state"] == "finished"

    def check(self, resume: bool) -> None:
        """Refuse now what would otherwise fail with a run half made."""
        self.corpus.split(self.train.seq_len)
        if isinstance(self.model, Tuning):
            self.model.require_context(self.train.seq_len)
        if self.corpus.largest_id >= self.model.vocab_size:
            raise InputError(
                f"{self.corpus.name} holds the token id {self.corpus.largest_id}, outside the vocabulary of "
                f"{self.model.vocab_size}. Check --vocab-size, --tokenizer and --token-dtype."
            )
        if resume and is_run(self.out):
            if differing := self.differences():
                raise InputError(f"Cannot resume {self.out}: it was trained with another {', '.join(differing)}.")
        elif is_run(self.out):
            raise OccupiedError(
                f"{self.out} already holds a run; it is never overwritten. Choose another --out, or --resume."
            )
        elif checkpoints_of(self.out).exists():
            raise OccupiedError(f"{checkpoints_of(self.out)} exists, and is never overwritten. Choose another --out.")
        else:
            require_free(self.out)


def with_vocabulary(model: ModelConfig, corpus: Corpus) -> ModelConfig:
    """A model whose vocabulary was left at the default takes the tokenizer's."""
    if corpus.tokenizer is None or model.vocab_size != ModelConfig.vocab_size:
        return model
    return replace(model, vocab_size=len(corpus.tokenizer))
