"""DenseFormer (Pagliardini et al., arXiv:2402.02622) in the AttnRes paper's form: it weighs outputs, not states."""

import torch
from torch import Tensor, nn

from attnres_lens.models.config import ModelConfig
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.products import weighted_sum


class DenseFormer(Scheme):
    """One learned scalar per reader and source, unnormalised. They start at 1, as the standard residual."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(index + 1) for index in range(config.n_sublayers + 1))

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        return weighted_sum(self.weights[index].view(-1, *[1] * (state[0].ndim - 1)), state)

    def write(self, state: State, output: Tensor, index: int) -> State:
        return [*state, output]
