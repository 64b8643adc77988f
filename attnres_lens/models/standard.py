"""The standard residual: every reader gets the sum of all sources so far."""

from torch import Tensor, nn

from attnres_lens.hooks.wiring import Reader
from attnres_lens.models.config import ModelConfig


class Sum(nn.Module):
    """Its state is one tensor, the running sum."""

    def __init__(self, _config: ModelConfig) -> None:
        super().__init__()
        self.block_size = None

    def forward(self, state: list[Tensor]) -> Tensor:
        return state[0]

    def add(self, state: list[Tensor], output: Tensor, _index: int) -> list[Tensor]:
        return [state[0] + output]

    def describe(self, name: str, module: str, _path: str) -> Reader:
        return Reader(name, module, weights=1.0)
