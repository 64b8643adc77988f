"""A pretrained Hugging Face model, retrofitted so that the training loop can tune it."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from attnres_lens.errors import InputError, OccupiedError
from attnres_lens.loading import load_model
from attnres_lens.models import ModelConfig
from attnres_lens.retrofitting.handle import Retrofit, retrofit
from attnres_lens.training.config import RetrofitConfig

QUERIES_FILE = "queries.safetensors"


@dataclass(frozen=True)
class Tuning:
    """The model stays in eval mode: without dropout, a resumed run ends with the weights of an unbroken one."""

    config: RetrofitConfig
    model: Any
    handle: Retrofit

    @classmethod
    def load(cls, config: RetrofitConfig, shape: ModelConfig) -> "Tuning":
        """Of `shape`, only the block size counts, so any other setting in it is refused."""
        assert config.retrofit is not None
        plain = ModelConfig(residual="full" if shape.residual == "full" else "block", block_size=shape.block_size)
        if given := [it.name for it in fields(plain) if getattr(shape, it.name) != getattr(plain, it.name)]:
            raise InputError(
                f"A retrofit is Block or Full AttnRes in the model's own shape. Leave out {', '.join(given)}."
            )
        model: Any = load_model(config.retrofit, dtype="float32")
        if not (hasattr(model, "save_pretrained") and model.can_generate()):
            raise InputError(f"--retrofit takes a Hugging Face causal language model; got a {type(model).__name__}.")
        model.requires_grad_(config.tune == "all")
        handle = retrofit(model, shape.sublayers_per_block)
        return cls(config, model, handle.requires_grad_())

    @property
    def vocab_size(self) -> int:
        return self.model.get_input_embeddings().num_embeddings

    def settings(self) -> dict[str, Any]:
        settings = {"retrofit": self.config.retrofit, "tune": self.config.tune}
        rate = {"pretrained_lr": self.config.pretrained_lr} if self.config.tune == "all" else {}
        return settings | rate | {"block_size": self.handle.settings["block_size"]}

    def require_context(self, seq_len: int) -> None:
        context = getattr(self.model.config, "max_position_embeddings", None)
        if isinstance(context, int) and 0 < context < seq_len:
            raise InputError(f"The model's context is {context} tokens, so --seq-len cannot be {seq_len}.")

    def save(self, path: Path, extras: Mapping[str, bytes]) -> None:
        """A Hugging Face folder that `load_model` restores, with the queries alone beside. It appears whole."""
        if path.exists():
            raise OccupiedError(f"{path} already exists, and is never overwritten.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as scratch:
            draft = Path(scratch) / "checkpoint"
            self.model.save_pretrained(draft)
            if getattr(self.model, "tokenizer", None) is not None:
                self.model.tokenizer.save_pretrained(draft)
            self.handle.save(draft / QUERIES_FILE)
            for name, content in extras.items():
                (draft / name).write_bytes(content)
            draft.replace(path)
