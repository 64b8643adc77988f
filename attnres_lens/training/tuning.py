"""Retrofitting a pretrained Hugging Face model so that the training loop can tune it."""

from dataclasses import asdict, dataclass
from typing import Any

from attnres_lens.errors import InputError
from attnres_lens.loading import load_model
from attnres_lens.models import ModelConfig
from attnres_lens.retrofitting.handle import Retrofit, retrofit
from attnres_lens.training.config import RetrofitConfig


@dataclass(frozen=True)
class Tuning:
    """This holds a retrofitted model and how it is to be tuned.

    The model stays in eval mode: without dropout, a resumed run ends with the weights of an unbroken one.
    """

    config: RetrofitConfig
    model: Any
    handle: Retrofit

    @classmethod
    def load(cls, config: RetrofitConfig, shape: ModelConfig) -> "Tuning":
        """Load the pretrained model and retrofit it.

        Args:
            config: Names the model, and says which of its weights train.
            shape: Gives the block size. The model has a shape of its own, so any other setting here is refused.
        """
        assert config.retrofit is not None
        allowed = ModelConfig(residual="full" if shape.residual == "full" else "block", block_size=shape.block_size)
        refused = [name for name, value in asdict(allowed).items() if getattr(shape, name) != value]
        if refused:
            raise InputError(
                f"A retrofit is Block or Full AttnRes in the model's own shape. Leave out {', '.join(refused)}."
            )
        model: Any = load_model(config.retrofit, dtype="float32")
        if not (hasattr(model, "save_pretrained") and model.can_generate()):
            raise InputError(f"--retrofit takes a Hugging Face causal language model; got a {type(model).__name__}.")
        model.requires_grad_(config.tune == "all")
        handle = retrofit(model, shape.sublayers_per_block)
        return cls(config, model, handle.requires_grad_())

    @property
    def vocab_size(self) -> int:
        """Return the number of token ids that the model can embed."""
        return self.model.get_input_embeddings().num_embeddings

    def settings(self) -> dict[str, Any]:
        """Return the settings that go into the run's config."""
        settings: dict[str, Any] = {"retrofit": self.config.retrofit, "tune": self.config.tune}
        if self.config.tune == "all":
            settings["pretrained_lr"] = self.config.pretrained_lr
        settings["block_size"] = self.handle.settings["block_size"]
        return settings
