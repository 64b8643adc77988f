"""DenseFormer (Pagliardini et al., arXiv:2402.02622) in the AttnRes paper's form: it weighs outputs, not states."""

import torch
from torch import Tensor, nn

from attnres_lens.models.config import ModelConfig
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.products import weighted_sum


class DenseFormer(Scheme):
    """Each reader has one learned scalar for each source, and they are not normalised.

    They start at 1, which is the standard residual. The state is the list of sources.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(index + 1) for index in range(config.n_sublayers + 1))

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        """Return the sum of the sources in `state`, under the weights of reader `index`."""
        token_axes = [1] * (state[0].ndim - 1)
        return weighted_sum(self.weights[index].view(-1, *token_axes), state)

    def write(self, state: State, output: Tensor, index: int) -> State:
        """Add `output` to the list of sources."""
        return [*state, output]
