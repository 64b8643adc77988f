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


class Connection(nn.Module):
    """One sublayer's read vector a, write vector β and transition A: `scale · projection(RMSNorm(streams)) + bias`.

    Under mHC, a is the sigmoid of that, β twice the sigmoid, and A its exponential made doubly stochastic.
    """

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        count = config.n_streams
        self.constrained, self.eps = config.residual == "mhc", config.norm_eps
        identity = torch.eye(count)
        # Sublayers take turns at the streams, which would otherwise stay equal for ever.
        biases = [identity[index % count], torch.ones(count), identity.flatten()]
        if self.constrained:
            biases = [INITIAL_LOGIT * (2 * biases[0] - 1), torch.zeros(count), INITIAL_LOGIT * biases[2]]
        self.sizes = [count, count, count * count]
        self.projection = nn.Parameter(torch.zeros(sum(self.sizes), count * config.d_model))
        self.scale = nn.Parameter(torch.full((3,), INITIAL_SCALE))
        self.bias = nn.Parameter(torch.cat(biases))

    def forward(
        self, streams: list[Float[Tensor, "*tokens d"]]
    ) -> tuple[Float[Tensor, "m *tokens"], Float[Tensor, "m *tokens"], Float[Tensor, "m m *tokens"]]:
        dynamic, _ = key_logits(torch.cat(streams, dim=-1), self.projection, self.eps)
        biases = self.bias.view(-1, *[1] * (dynamic.ndim - 1)).split(self.sizes)
        read, write, transition = (
            scale * part + bias for scale, part, bias in zip(self.scale, dynamic.split(self.sizes), biases, strict=True)
        )
        transition = transition.unflatten(0, (len(streams), len(streams)))
        if not self.constrained:
            return read, write, transition
        # The first round in logarithms, so that no row or column can underflow to all zeros.
        transition = transition.log_softmax(dim=0).softmax(dim=1)
        for _ in range(SINKHORN_ROUNDS - 1):
            transition = transition / transition.sum(dim=0, keepdim=True)
            transition = transition / transition.sum(dim=1, keepdim=True)
        return read.sigmoid(), 2 * write.sigmoid(), transition


class HyperConnections(Scheme):
    """m streams X, each starting as the embedding: `h = aᵀ X`, then `X ← A X + β v`. The final reader sums them.

    The state is the streams and, between a read and its write, β and A.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.n_streams = config.n_streams
        self.connections = nn.ModuleList(Connection(config, index) for index in range(config.n_sublayers))

    def start(self, embedding: Tensor) -> State:
        return [embedding] * self.n_streams

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        if index == len(self.connections):
            return sum(state[1:], state[0]), state
        read, write, transition = self.connections[index](state)
        h, streams = weighted_sum(read, state)
        return h, [*streams, write, transition]

    def write(self, state: State, output: Tensor, index: int) -> State:
        *streams, write, transition = state
        values, mixed = [*streams, output], []
        for row in torch.cat([transition, write[:, None]], dim=1):
            stream, values = weighted_sum(row, values)
            mixed.append(stream)
        return mixed
