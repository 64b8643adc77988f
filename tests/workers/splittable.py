"""A stranger's AttnRes model with experts, in plain torch, that can be split in every way. Its blocks span stages."""

import copy
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import attnres_lens as al

VOCAB, WIDTH, HEAD, N_LAYERS, BLOCK, N_EXPERTS = 40, 32, 8, 4, 3, 4
BATCH, LENGTH = 8, 8
#: Fewer tokens are solved than there are, so the ranks must agree on the sample.
OPTIONS = {"every": 1, "tokens": 20, "per_token": True, "statistics": {"l1": lambda v: v.abs().mean(-1)}}
N_STEPS = 2


class Sum(torch.autograd.Function):
    """Adds up over a group of ranks, on the way forward, on the way back, or both."""

    @staticmethod
    def forward(ctx, tensor, group, forward, backward):
        ctx.group, ctx.backward_too = group, backward
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        if forward:
            dist.all_reduce(tensor, group=group)
        return tensor

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        if ctx.backward_too:
            dist.all_reduce(grad, group=ctx.group)
        return grad, None, None, None


def gathered(tensor, group, dim):
    parts = [tensor if rank == group.rank() else torch.zeros_like(tensor) for rank in range(group.size())]
    return Sum.apply(torch.cat(parts, dim), group, True, True)


class Attention(nn.Module):
    context_group = None

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x, places=None):
        q, k, v = (linear(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        if self.context_group is None:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            k, v = gathered(k, self.context_group, 2), gathered(v, self.context_group, 2)
            sees = places[:, None, :, None] >= gathered(places, self.context_group, 1)[:, None, None, :]
            mixed = F.scaled_dot_product_attention(q, k, v, sees)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, places=None):
        return self.down(F.gelu(self.up(x)))


class Experts(nn.Module):
    """With a `group`, its weights are plain shards and all ranks have the same tokens. With DTensors, each its own."""

    group = None

    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.empty(N_EXPERTS, WIDTH, WIDTH)) for _ in range(2))

    def forward(self, x, places=None):
        if hasattr(self.up, "device_mesh"):
            group = self.up.device_mesh.get_group()
            outputs = self.apply_experts(gathered(x, group, 0), self.up.to_local(), self.down.to_local())
            return Sum.apply(outputs, group, True, True).chunk(group.size())[group.rank()]
        if self.group is None:
            return self.apply_experts(x, self.up, self.down)
        outputs = self.apply_experts(Sum.apply(x, self.group, False, True), self.up, self.down)
        return Sum.apply(outputs, self.group, True, False)

    def apply_experts(self, x, up, down):
        return torch.einsum("bpeh,ehd->bpd", F.gelu(torch.einsum("bpd,edh->bpeh", x, up)), down)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Parameter(torch.empty(WIDTH))

    def forward(self, blocks):
        values = torch.stack(blocks)
        alpha = (F.rms_norm(values, (WIDTH,), eps=1e-6) @ self.query).softmax(0)
        return (alpha[..., None] * values).sum(0)


class Sublayer(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.mixer, self.norm, self.fn = Mixer(), nn.RMSNorm(WIDTH, eps=1e-6), fn

    def forward(self, blocks, places):
        return self.fn(self.norm(self.mixer(blocks)), places)


class Splittable(nn.Module):
    """A stage hands over all its blocks in one tensor: joined along the sequence, or as [batch, pos, block, d]."""

    def __init__(self, joins_along_sequence=False):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        kinds = [Attention, MLP, Attention, Experts] * (N_LAYERS // 2)
        self.layers = nn.ModuleDict({str(index): Sublayer(kind()) for index, kind in enumerate(kinds)})
        self.mixer, self.norm, self.head = Mixer(), nn.RMSNorm(WIDTH, eps=1e-6), nn.Linear(WIDTH, VOCAB, bias=False)
        self.joins_along_sequence, self.first = joins_along_sequence, 0
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for name, weight in self.named_parameters():
                weight.normal_(1 if name.endswith("norm.weight") else 0, 0.15, generator=generator)

    def forward(self, x, attention_mask=None, position_ids=None, places=None):
        if self.embed is not None:
            blocks = [self.embed(x)]
        elif self.joins_along_sequence:
            blocks = list(x.chunk(1 - self.first // -BLOCK, dim=1))
        else:
            blocks = list(x.unbind(2))
        for index, layer in self.layers.items():
            output = layer(blocks, places)
            blocks = [*blocks, output] if int(index) % BLOCK == 0 else [*blocks[:-1], blocks[-1] + output]
        if self.head is not None:
            return self.head(self.norm(self.mixer(blocks)))
        return torch.cat(blocks, dim=1) if self.joins_along_sequence else torch.stack(blocks, dim=2)

    def stage(self, start, stop, is_first, is_last):
        stage = copy.deepcopy(self)
        stage.first = start
        stage.layers = nn.ModuleDict({str(index): stage.layers[str(index)] for index in range(start, stop)})
        if not is_first:
            stage.embed = None
        if not is_last:
            stage.mixer = stage.norm = stage.head = None
        return stage


def batch_of(step):
    """Token ids, targets and the model's other arguments. One row is padded, and another holds two documents."""
    ids, targets = torch.randint(VOCAB, (2, BATCH, LENGTH), generator=torch.Generator().manual_seed(step))
    mask, places = torch.ones_like(ids), torch.arange(LENGTH).repeat(BATCH, 1)
    mask[1, -3:] = 0
    positions = places.clone()
    positions[6, 3:] -= 3
    return ids, targets, {"attention_mask": mask, "position_ids": positions, "places": places}


@cache
def whole_wiring():
    return al.find_wiring(Splittable(), batch_of(0)[0])


def loss_of(logits, targets):
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def weights_of(*modules):
    """This rank's own values."""
    own = [weight.to_local() if hasattr(weight, "to_local") else weight for m in modules for weight in m.parameters()]
    return torch.cat([weight.detach().flatten() for weight in own])
