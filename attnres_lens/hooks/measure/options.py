"""The choices of how to measure, which `capture` and the recorder share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from attnres_lens.errors import InputError, require_count
from attnres_lens.hooks.measure.statistics import StatisticTable


@dataclass(frozen=True, kw_only=True)
class MeasureOptions:
    """How to measure. `capture` explains each field."""

    per_token: bool = False
    tokenizer: Any = None
    grads: bool = True
    tokens: int = 256
    seed: int = 0
    loss: Callable[[Any, Any], Tensor] | None = None
    statistics: StatisticTable = field(default_factory=StatisticTable)
    by_document: bool = False
    """Also give intervals over documents, and profiles by position. They would double what a training run stores."""

    def __post_init__(self) -> None:
        require_count("tokens", self.tokens)
        require_count("seed", self.seed, least=0)
        if self.loss is not None and not callable(self.loss):
            raise InputError(f"loss must be a function of (output, inputs); got {type(self.loss).__name__}.")
