"""Building any causal language model of transformers from scratch, with a standard residual or with AttnRes."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from attnres_lens.errors import InputError, LensError, LensWarning
from attnres_lens.hooks.core.inputs import SMALL_IDS
from attnres_lens.models.config import READS_BYTES, TRAINED_LENGTH, ModelConfig
from attnres_lens.retrofitting.handle import retrofit
from attnres_lens.text import ByteTokenizer
from attnres_lens.training import experts
from attnres_lens.training.architecture_source import read_values
from attnres_lens.training.config import ArchitectureConfig
from attnres_lens.training.data import Corpus

SPECIAL_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")

#: A vocabulary of bytes may have some special tokens too. A larger one was meant for a tokenizer.
MAX_BYTE_VOCABULARY = 512

#: Arguments of `forward` that give the same result sooner on a CPU, by the type of model. The plain form of Kimi's
#: delta attention works on all pairs of tokens in a chunk, channel by channel, and its chunks have 64 by default.
CPU_OPTIONS = {"kimi_linear": {"chunk_size": 16}}


@dataclass(frozen=True)
class Architecture:
    """This is a transformers configuration, with the residual scheme that its model is to have.

    The model stays in eval mode, so it trains without dropout. A retrofit would bypass the dropout of some models,
    and their arms would then differ in more than the residual.
    """

    values: str
    """What the configuration states, as JSON with sorted keys."""
    residual: str
    block_size: int
    bias_rate: float

    @classmethod
    def read(cls, config: ArchitectureConfig, scheme: ModelConfig, corpus: Corpus) -> "Architecture":
        """Read an architecture.

        Args:
            config: Says where the configuration is, and how fast its routers' biases move.
            scheme: Gives the residual and the block size.
            corpus: Gives the vocabulary, if the configuration states none.
        """
        assert config.architecture is not None
        vocab_size = ByteTokenizer.vocab_size if corpus.tokenizer is None else len(corpus.tokenizer)
        values = {"vocab_size": vocab_size} | read_values(config.architecture)
        architecture = cls(json.dumps(values, sort_keys=True), scheme.residual, scheme.block_size, config.bias_rate)
        if corpus.is_bytes and architecture.vocab_size > MAX_BYTE_VOCABULARY:
            warnings.warn(
                f"The text is read as bytes, so at most 256 of this {architecture.model_type}'s "
                f"{architecture.vocab_size:,} tokens occur. Name its tokenizer with --tokenizer, or leave vocab_size "
                "out of its configuration.",
                LensWarning,
                stacklevel=2,
            )
        return architecture

    @property
    def model_type(self) -> str:
        """Return transformers' name for this kind of model."""
        return json.loads(self.values)["model_type"]

    @property
    def vocab_size(self) -> int:
        """Return the number of token ids that the model can embed."""
        return self.make_config().vocab_size

    def make_config(self) -> Any:
        """Return a new transformers configuration. Special ids that lie outside the vocabulary are left out."""
        from transformers import CONFIG_MAPPING

        values = json.loads(self.values)
        config_class = CONFIG_MAPPING[values.pop("model_type")]
        with self._clear_errors():
            for name in SPECIAL_IDS:
                special_id = values.get(name, getattr(config_class, name, None))
                if isinstance(special_id, int) and special_id >= values["vocab_size"]:
                    values[name] = None
            return config_class(**values)

    def settings(self) -> dict[str, Any]:
        """Return the settings that go into the run's config."""
        config = self.make_config()
        return {
            "architecture": self.model_type,
            "architecture_digest": hashlib.blake2b(self.values.encode(), digest_size=8).hexdigest(),
            "residual": self.residual,
            "block_size": self.block_size,
            "n_layers": getattr(config, "num_hidden_layers", None),
            "d_model": getattr(config, "hidden_size", None),
            "vocab_size": config.vocab_size,
            "bias_rate": self.bias_rate,
        }

    def forward_options(self, device: torch.device) -> dict[str, Any]:
        """Return the keyword arguments with which the model is called in training."""
        faster = CPU_OPTIONS.get(self.model_type, {}) if device.type == "cpu" else {}
        return {"use_cache": False, **faster}

    def build(self, corpus: Corpus, seq_len: int) -> nn.Module:
        """Return a new model on the CPU, in float32, that is to read `corpus` in sequences of `seq_len`.

        The retrofit comes after the weights are drawn and changes no output, so under one seed every residual starts as
        the same function.
        """
        model = self._standard_model()
        self._check_balancing(model)
        _train_padding_row(model.get_input_embeddings())
        _attach_tokenizer(model, corpus)
        setattr(model.config, TRAINED_LENGTH, seq_len)
        self._add_residual(model)
        return model

    def count_parameters(self) -> int:
        """Count the parameters that are multiplied with a token: neither embeddings nor the experts that it skips.

        The output head counts, even if it is tied to the embedding.
        """
        with torch.random.fork_rng(devices=[]):
            model = self._standard_model()
        self._check_balancing(model)
        self._add_residual(model)
        multiplied = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
        n_parameters = sum(weight.numel() for module in multiplied for weight in module.parameters(recurse=False))
        return n_parameters - experts.count_idle_parameters(model, self._trial_ids())

    def _standard_model(self) -> Any:
        from transformers import AutoModelForCausalLM

        with self._clear_errors():
            with torch.device("meta"):
                self._require_memory(AutoModelForCausalLM.from_config(self.make_config()))
            model = AutoModelForCausalLM.from_config(self.make_config(), dtype=torch.float32).eval()
            self._require_causal(model)
        return model

    def _add_residual(self, model: nn.Module) -> None:
        if self.residual == "standard":
            return
        try:
            retrofit(model, 1 if self.residual == "full" else self.block_size, inputs=self._trial_ids())
        except LensError as error:
            raise type(error)(f"{self.model_type} can only be trained with --residual standard. {error}") from error

    def _trial_ids(self) -> torch.Tensor:
        config = self.make_config()
        context = getattr(config, "max_position_embeddings", None)
        ids = SMALL_IDS[:context] if isinstance(context, int) and context > 0 else SMALL_IDS
        return torch.tensor([ids]) % config.vocab_size

    def _require_memory(self, empty_model: nn.Module) -> None:
        """Refuse a model whose weights alone would fill the machine, as most published configurations' would."""
        if not hasattr(os, "sysconf"):  # Windows
            return
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        n_parameters = sum(parameter.numel() for parameter in empty_model.parameters())
        if 4 * n_parameters > memory:
            raise InputError(
                f"This {self.model_type} has {n_parameters:,} parameters, which take {4 * n_parameters / 1e9:,.0f} GB, "
                f"and this machine has {memory / 1e9:,.0f} GB. State smaller sizes in its configuration."
            )

    def _require_causal(self, model: Any) -> None:
        """Refuse a model whose first prediction depends on later tokens. Its loss would be low, and mean nothing."""
        embedded: list[torch.Tensor] = []
        ids = self._trial_ids()
        with model.get_input_embeddings().register_forward_hook(lambda _, __, output: embedded.append(output)):
            logits = model(ids, use_cache=False).logits
        (gradient,) = torch.autograd.grad(logits[0, 0].square().sum(), embedded[0])
        first, *later = gradient.reshape(ids.numel(), -1).norm(dim=-1).tolist()
        if max(later, default=0) > 1e-6 * first:
            raise InputError(
                f"This {self.model_type} sees the tokens that it should predict. Its configuration must make it "
                'causal, which for an encoder takes "is_decoder": true.'
            )

    def _check_balancing(self, model: nn.Module) -> None:
        layers = experts.expert_layers(model)
        has_bias = any(layer.bias is not None for layer in layers)
        if not has_bias and self.bias_rate != ArchitectureConfig.bias_rate:
            raise InputError(f"This {self.model_type} has no experts with a router's bias. Leave out --bias-rate.")
        if layers and not has_bias and experts.aux_weight(model) is None:
            warnings.warn(
                f"transformers gives {self.model_type} neither an auxiliary loss nor a router's bias that we know, so "
                "nothing balances its experts.",
                LensWarning,
                stacklevel=3,
            )

    @contextmanager
    def _clear_errors(self) -> Iterator[None]:
        """Name the architecture in whatever transformers or torch raises for sizes that do not fit each other."""
        try:
            yield
        except LensError:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())
            raise InputError(
                f"This configuration gives no working {self.model_type}. {type(error).__name__}: {reason:.400}"
            ) from error


def _train_padding_row(embedding: nn.Module) -> None:
    """Draw the padding token's embedding like the others, and let it learn.

    transformers holds it at zero. But `train` never pads, so where that id occurs, it is a token of the text.
    """
    if isinstance(embedding, nn.Embedding) and embedding.padding_idx is not None:
        spread = float(embedding.weight.detach().std())
        nn.init.normal_(embedding.weight.detach()[embedding.padding_idx], std=spread)
        embedding.padding_idx = None


def _attach_tokenizer(model: Any, corpus: Corpus) -> None:
    """Give the model the corpus' tokenizer, and let it generate with that one's special tokens.

    The configuration's ids are another tokenizer's. Llama's would end each answer at the `#` of GPT-2's tokenizer.
    """
    from transformers import GenerationConfig

    model.tokenizer = ByteTokenizer() if corpus.is_bytes else corpus.tokenizer
    if corpus.is_bytes:
        setattr(model.config, READS_BYTES, True)
    if model.tokenizer is not None:
        special_ids = {name: getattr(model.tokenizer, name, None) for name in SPECIAL_IDS}
        model.generation_config = GenerationConfig(**special_ids)
