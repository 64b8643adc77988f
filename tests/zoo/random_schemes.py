"""Residual schemes that keep their own books: each reader notes what every source has put into it."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, VOCAB, N_STREAMS = 48, 40, 3
SCHEMES = ("sum", "scaled", "highway", "softmax", "softmax with null", "sigmoid", "averaged blocks", "streams")
SCHEMES += ("postnorm", "stream gains", "channel gate")
NORMS = ("rms module", "layer module", "rms function", "layer function", "function without gain")


@dataclass
class Booked:
    """A tensor, and what each source has put into it, as [source, batch, pos, d]."""

    value: torch.Tensor
    parts: torch.Tensor

    def __add__(self, other):
        return Booked(self.value + other.value, self.parts + other.parts)

    def __mul__(self, factor):
        return Booked(self.value * factor, self.parts * torch.as_tensor(factor).detach())


def total(terms):
    return sum(terms[1:], terms[0])


class Norm(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.centres = kind, kind.startswith("layer")
        self.gain = None if kind == "function without gain" else nn.Parameter(torch.ones(WIDTH))
        self.bias = nn.Parameter(torch.zeros(WIDTH)) if self.centres else None

    def forward(self, x):
        return (
            F.layer_norm(x, (WIDTH,), self.gain, self.bias)
            if self.centres
            else F.rms_norm(x, (WIDTH,), self.gain, 1e-5)
        )

    def of(self, x):
        """Hooks see the call only if the norm is used as a module."""
        return self(x) if self.kind.endswith("module") else self.forward(x)

    def of_booked(self, stream):
        value, parts = stream.value.detach(), stream.parts
        if self.centres:
            value, parts = value - value.mean(-1, keepdim=True), parts - parts.mean(-1, keepdim=True)
        parts = parts / (value.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        return Booked(self.of(stream.value), parts if self.gain is None else parts * self.gain.detach())


class Step(nn.Module):
    """One sublayer, with the parameters of every scheme."""

    def __init__(self, norm):
        super().__init__()
        self.norm = Norm(norm)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH))
        self.query = nn.Parameter(torch.zeros(WIDTH))
        self.stream_gain = nn.Parameter(torch.ones(WIDTH))
        self.channel_gate = nn.Linear(WIDTH, WIDTH, bias=False)
        self.across = nn.Parameter(torch.eye(N_STREAMS + 1) + 0.5)
        nn.init.zeros_(self.channel_gate.weight)

    def logit(self, booked):
        return (F.rms_norm(booked.value, (WIDTH,), eps=1e-6) @ self.query)[..., None]


class RandomScheme(nn.Module):
    """After a pass, `sources`, `readers` and `alphas` hold its true values."""

    def __init__(self, scheme, norm, depth=4, block_size=2, side_head=False, trained=True):
        super().__init__()
        self.scheme, self.block_size = scheme, block_size
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.steps = nn.ModuleList(Step(norm) for _ in range(depth))
        self.last = Step(norm)
        self.head = nn.Linear(WIDTH, VOCAB)
        self.side = nn.ModuleList(Step(norm) for _ in range(2 * side_head))
        if trained:
            with torch.no_grad():
                for parameter in self.parameters():
                    parameter += 0.12 * torch.randn_like(parameter)

    def _book(self, source):
        parts = torch.zeros(len(self.steps) + 1, *source.shape)
        parts[len(self.sources)] = source.detach()
        self.sources.append(source.detach())
        return Booked(source, parts)

    def _read(self, step, state):
        if self.scheme in ("softmax", "softmax with null", "sigmoid", "averaged blocks"):
            groups = [state[start : start + self.block_size] for start in range(1, len(state), self.block_size)]
            averaged = self.scheme == "averaged blocks"
            blocks = [state[0], *(total(group) * (1 / len(group) if averaged else 1) for group in groups)]
            logits = torch.stack([step.logit(block) for block in blocks])
            if self.scheme == "softmax with null":
                logits = torch.cat([logits, torch.zeros_like(logits[:1])])
            weights = (logits.sigmoid() if self.scheme == "sigmoid" else logits.softmax(0))[: len(blocks)]
            self.alphas.append(weights.detach()[..., 0])
            return total([block * weight for block, weight in zip(blocks, weights, strict=True)])
        if self.scheme == "streams":
            return total([stream * weight for stream, weight in zip(state, step.across[-1], strict=False)])
        if self.scheme == "channel gate":
            return state[-1] + state[0] * step.channel_gate(state[-1].value).sigmoid()
        return state[-1]

    def _write(self, step, state, source):
        if self.scheme == "streams":
            inputs = [*state, source * step.logit(state[0]).sigmoid()]
            rows = step.across[:N_STREAMS] / 2
            return [total([term * weight for term, weight in zip(inputs, row, strict=True)]) for row in rows]
        gate = step.logit(state[-1]).sigmoid()
        new = {
            "sum": lambda: state[-1] + source,
            "channel gate": lambda: state[-1] + source,
            "scaled": lambda: state[-1] * 1.3 + source * -0.4,
            "highway": lambda: state[-1] * gate + source * (1 - gate),
            "postnorm": lambda: step.norm.of_booked(state[-1] * 1.2 + source),
            "stream gains": lambda: state[-1] * step.stream_gain + source,
        }
        return [*state, new.get(self.scheme, lambda: source)()]

    def forward(self, ids):
        self.sources, self.readers, self.alphas = [], [], []
        state = [self._book(self.embed(ids))] * (N_STREAMS if self.scheme == "streams" else 1)
        for step in [*self.steps, self.last]:
            self.readers.append(self._read(step, state))
            hidden = self.readers[-1].value if self.scheme == "postnorm" else step.norm.of(self.readers[-1].value)
            if step is not self.last:
                state = self._write(step, state, self._book(step.mlp(hidden)))
        logits = self.head(hidden)
        for step in self.side:
            hidden = hidden + step.mlp(step.norm.of(hidden))
        return (logits, self.head(hidden)) if self.side else logits
