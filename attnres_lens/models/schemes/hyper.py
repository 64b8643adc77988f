"""Hyper-connections (Zhu et al., arXiv:2409.19606), plain and manifold-constrained (Xie et al., arXiv:2512.24880)."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from attnres_lens.models.config import ModelConfig
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.products import key_logits, weighted_sum

SINKHORN_ROUNDS = 20
INITIAL_SCALE = 0.01
INITIAL_LOGIT = 3.0  # how strongly mHC at first prefers one stream, and leaves the streams apart


class HyperConnection(nn.Module):
    """This module gives one sublayer its read vector a, its write vector β and its transition A.

    Each is `scale · projection(RMSNorm(streams)) + bias`. Under mHC, a is the sigmoid of that, β is twice the sigmoid,
    and A is its exponential made doubly stochastic.
    """

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        n_streams = config.n_streams
        self.constrained = config.residual == "mhc"
        self.eps = config.norm_eps
        identity = torch.eye(n_streams)
        # Sublayers take turns at the streams, which would otherwise stay equal for ever.
        read_bias = identity[index % n_streams]
        write_bias = torch.ones(n_streams)
        transition_bias = identity.flatten()
        if self.constrained:
            read_bias = INITIAL_LOGIT * (2 * read_bias - 1)
            write_bias = torch.zeros(n_streams)
            transition_bias = INITIAL_LOGIT * transition_bias
        self.sizes = [n_streams, n_streams, n_streams * n_streams]
        self.projection = nn.Parameter(torch.zeros(sum(self.sizes), n_streams * config.d_model))
        self.scale = nn.Parameter(torch.full((3,), INITIAL_SCALE))
        self.bias = nn.Parameter(torch.cat([read_bias, write_bias, transition_bias]))

    def forward(
        self, streams: list[Float[Tensor, "*tokens d"]]
    ) -> tuple[Float[Tensor, " m *tokens"], Float[Tensor, " m *tokens"], Float[Tensor, "m m *tokens"]]:
        """Return a, β and A for each token of the m `streams`."""
        projected, _ = key_logits(torch.cat(streams, dim=-1), self.projection, self.eps)
        token_axes = [1] * (projected.ndim - 1)
        biases = self.bias.view(-1, *token_axes).split(self.sizes)
        parts = projected.split(self.sizes)
        read, write, transition = (
            scale * part + bias for scale, part, bias in zip(self.scale, parts, biases, strict=True)
        )
        transition = transition.unflatten(0, (len(streams), len(streams)))
        if not self.constrained:
            return read, write, transition
        transition = _doubly_stochastic(transition)
        return read.sigmoid(), 2 * write.sigmoid(), transition


def _doubly_stochastic(logits: Float[Tensor, "m m *tokens"]) -> Float[Tensor, "m m *tokens"]:
    """Normalise the columns and the rows of `exp(logits)` in turn, which is Sinkhorn's method."""
    # The first round is in logarithms, so that no row or column can underflow to all zeros.
    matrix = logits.log_softmax(dim=0).softmax(dim=1)
    for _ in range(SINKHORN_ROUNDS - 1):
        matrix = matrix / matrix.sum(dim=0, keepdim=True)
        matrix = matrix / matrix.sum(dim=1, keepdim=True)
    return matrix


class HyperConnections(Scheme):
    """This scheme keeps m streams X. A sublayer reads `h = aᵀ X`, and its output v makes `X ← A X + β v`.

    The state is the streams and, between a read and its write, β and A.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.n_streams = config.n_streams
        self.connections = nn.ModuleList(HyperConnection(config, index) for index in range(config.n_sublayers))

    def start(self, embedding: Tensor) -> State:
        """Start every stream as the `embedding`."""
        return [embedding] * self.n_streams

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        """Return the mix of the streams for sublayer `index`. The final reader gets their plain sum."""
        if index == len(self.connections):
            return sum(state[1:], state[0]), state
        read, write, transition = self.connections[index](state)
        mix, streams = weighted_sum(read, state)
        return mix, [*streams, write, transition]

    def write(self, state: State, output: Tensor, index: int) -> State:
        """Mix the streams with each other, and add a share of `output` to each."""
        *streams, write, transition = state
        values = [*streams, output]
        new_streams = []
        for weights in torch.cat([transition, write[:, None]], dim=1):
            stream, values = weighted_sum(weights, values)
            new_streams.append(stream)
        return new_streams
