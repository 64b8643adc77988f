"""The settings of a training run. The command line shows these docstrings as its help."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from attnres_lens.errors import InputError, require_count

#: The name that stands for Python's standard library, wherever a corpus is named.
STANDARD_LIBRARY: Literal["python-stdlib"] = "python-stdlib"


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """These settings say how files become tokens."""

    tokenizer: str | None = None
    """A Hugging Face tokenizer, by name or folder. By default a pretrained model's own, or else bytes."""
    field: str = "text"
    """The key that holds the text in JSON and JSON Lines."""
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    """The type of the ids in a .bin file, which does not say so itself."""


@dataclass(frozen=True, kw_only=True)
class RetrofitConfig:
    """These settings tune a pretrained model as an AttnRes one, instead of training one of ours."""

    retrofit: str | None = None
    """A Hugging Face causal language model, by name or folder. It gets blocks of --block-size."""
    tune: Literal["queries", "all"] = "queries"
    """The queries and their key gains alone, or the pretrained weights too."""
    pretrained_lr: float = 2e-5
    """With --tune all, the peak learning rate of the pretrained weights. --lr is that of the queries."""

    def __post_init__(self) -> None:
        if not 0 < self.pretrained_lr < math.inf:
            raise InputError(f"pretrained_lr must be finite and above 0; got {self.pretrained_lr}.")
        if self.retrofit is None and self.tune != "queries":
            raise InputError("--tune needs --retrofit.")
        if self.tune != "all" and self.pretrained_lr != RetrofitConfig.pretrained_lr:
            raise InputError("--pretrained-lr needs --tune all.")


@dataclass(frozen=True, kw_only=True)
class ArchitectureConfig:
    """These settings train a model of transformers from scratch, instead of one of ours."""

    architecture: str | None = None
    """The configuration of a causal language model: a folder, a JSON file, a Hugging Face name, or the JSON itself."""
    bias_rate: float = 0.01
    """How far each step moves the bias by which a router balances its experts. Keep it a few times --lr; 0 is off."""

    def __post_init__(self) -> None:
        if not 0 <= self.bias_rate < math.inf:
            raise InputError(f"bias_rate must be finite and at least 0; got {self.bias_rate}.")
        if self.architecture is None and self.bias_rate != ArchitectureConfig.bias_rate:
            raise InputError("--bias-rate needs --architecture.")

    def check_scheme(self, residual: str, given: Collection[str]) -> None:
        """Refuse the settings of our own model that an architecture has no use for.

        Args:
            residual: The residual scheme.
            given: The names of the fields of `ModelConfig` that the user has set.
        """
        if self.architecture is None:
            return
        if residual not in ("standard", "block", "full"):
            raise InputError(f"An architecture's residual is standard, block or full; got {residual!r}.")
        refused = [name for name in given if name not in ("residual", "block_size")]
        if refused:
            raise InputError(
                f"An architecture takes its shape from its configuration, and AttnRes without ablations. "
                f"Leave out {', '.join(refused)}."
            )


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Training uses AdamW, with a linear warm-up over the first 5% of steps and a cosine decay to a tenth."""

    steps: int = 500
    """Optimizer steps."""
    batch_size: int = 16
    """Sequences per step, over all processes."""
    seq_len: int = 64
    """Tokens per sequence."""
    lr: float = 3e-3
    """Peak learning rate."""
    weight_decay: float = 0.1
    """Applied to matrices only."""
    clip: float = 1.0
    """Largest gradient norm."""
    bfloat16: bool = False
    """Take the training steps under autocast. Weights, records and the held-out loss stay float32."""
    seed: int = 0
    """Fixes the initial weights and the batches."""
    every: int = 25
    """Record, and take the held-out loss, every this many steps."""
    per_token: bool = False
    """Also keep each token's mixing, of a probe that is cut to about 256 tokens."""
    spikes: bool = False
    """Watch every step, so that a spike of the loss can be traced to a sublayer or a batch."""
    held_out_sequences: int = 64
    """The held-out loss is the mean over at most this many sequences."""
    checkpoint_every: int = 250
    """Save a checkpoint every this many steps, and at the end."""

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "every", "held_out_sequences", "checkpoint_every"):
            require_count(name, getattr(self, name))
        require_count("seq_len", self.seq_len, least=2)
        require_count("seed", self.seed, least=0)
        if self.seed >= 2**63:
            raise InputError(f"seed must be below 2**63; got {self.seed}.")
        if not (0 < self.lr < math.inf and self.clip > 0 and 0 <= self.weight_decay < math.inf):
            raise InputError(
                f"lr and clip must be above 0, weight_decay at least 0, and lr and weight_decay finite; "
                f"got {self.lr}, {self.clip} and {self.weight_decay}."
            )
