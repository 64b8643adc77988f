"""The Highway residual (Srivastava et al., arXiv:1505.00387), with one gate per token."""

import math

import torch
from torch import Tensor, nn

from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.models.config import ModelConfig
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.products import key_logits


class Highway(Scheme):
    """The stream is updated as `h ← (1 − g) h + g v`, with `g = sigmoid(gate · RMSNorm(h) + bias)`.

    At the start, the n-th source's gate is 1/n. So h is the mean of the sources, which a PreNorm cannot tell from
    their sum.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.gates = nn.ParameterList(torch.zeros(config.d_model) for _ in range(config.n_sublayers))
        self.biases = nn.ParameterList(torch.full((1,), -math.log(index + 1)) for index in range(config.n_sublayers))

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        """Return the stream, whichever reader asks."""
        return state[0], state

    def write(self, state: State, output: Tensor, index: int) -> State:
        """Move the stream towards `output` by the gate of sublayer `index`."""
        logits, stream = key_logits(state[0], self.gates[index][None], self.eps)
        gate = (logits[0] + self.biases[index]).sigmoid()[..., None]
        updated = at_least_float32(stream).lerp(output.to(gate.dtype), gate)
        return [updated.to(stream.dtype)]
