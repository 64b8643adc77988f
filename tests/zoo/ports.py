"""A small AttnRes port in the style of those in the wild, which can be made wrong in each known way."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, VOCAB, N_SUBLAYERS = 64, 50, 8


def rms_norm(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width, bias=False)

    def forward(self, *, x, fold, unfold):
        """Called with keywords only, and returns a tuple."""
        mixed = F.scaled_dot_product_attention(*self.qkv(unfold(x)).chunk(3, -1), is_causal=True)
        return self.proj(fold(mixed)), None


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(2 * width, width)

    def forward(self, x):
        return self.proj(F.gelu(self.up(x)))


class Norm(nn.RMSNorm):
    """Holds the gain. In a fused or functional port it is never called, so that hooks on it never fire."""


class Step(nn.Module):
    def __init__(self, width, index):
        super().__init__()
        self.res_proj = nn.Linear(width, 1, bias=False)
        nn.init.zeros_(self.res_proj.weight)
        self.res_gain = nn.Parameter(torch.ones(width))
        self.logits = nn.Parameter(torch.zeros(N_SUBLAYERS + 2))
        self.norm = Norm(width, eps=1e-6)
        self.shift = nn.Parameter(torch.zeros(width))
        if index is not None:
            self.fn = (FeedForward if index % 2 else Attention)(width)


class Port(nn.Module):
    """`alphas` and `outputs` keep the last pass's true values, as [batch, pos, …]."""

    def __init__(self, block_size=2, fault=None, layout="batch", norm="module", embed="table", eps=1e-6, width=WIDTH):
        super().__init__()
        self.block_size, self.fault, self.layout, self.norm_kind = block_size, fault, layout, norm
        self.embed, self.eps = embed, eps
        self.wpe = nn.Embedding(32, width)
        self.wte = nn.Embedding(VOCAB, width)
        self.steps = nn.ModuleList(Step(width, index) for index in range(N_SUBLAYERS))
        self.last = Step(width, None)
        self.head = nn.Linear(width, VOCAB, bias=False)

    def randomise(self):
        with torch.no_grad():
            for step in (*self.steps, self.last):
                step.res_proj.weight.normal_(std=0.12)
                step.res_gain.uniform_(0.5, 1.5)
                step.norm.weight.uniform_(0.5, 1.5)
                step.shift.normal_(std=0.2)
        return self

    def mix(self, step, blocks, unfold):
        if self.fault == "standard" or (self.fault == "attention_only" and step in self.steps[1::2]):
            return sum(blocks)
        values = torch.stack(blocks, dim=-2)
        logits = (rms_norm(values, self.eps) * step.res_gain) @ step.res_proj.weight[0]
        if self.fault == "static":
            logits = step.logits[: len(blocks)].expand_as(logits)
        alpha = logits.sigmoid() if self.fault == "sigmoid" else logits.softmax(-1)
        self.alphas.append(unfold(alpha).detach())
        if self.fault == "normalised":
            values = rms_norm(values)
        if self.fault == "normalised_with_gain":
            values = rms_norm(values) * step.res_gain
        return (alpha[..., None] * values).sum(-2)

    def normalise(self, step, h):
        if self.norm_kind == "fused":
            return rms_norm(h, self.eps) * step.norm.weight
        if self.norm_kind == "fused_layer":
            return F.layer_norm(h, h.shape[-1:], step.norm.weight, step.shift)
        return rms_norm(h, self.eps) if self.norm_kind == "functional" else step.norm(h)

    def forward(self, idx):
        fold, unfold = {
            "batch": (lambda x: x, lambda x: x),
            "pos": (lambda x: x.transpose(0, 1), lambda x: x.transpose(0, 1)),
            "flat": (lambda x: x.flatten(0, 1), lambda x: x.unflatten(0, idx.shape)),
        }[self.layout]
        embed = self.wte(fold(idx))
        if self.embed == "positions":
            embed = embed + self.wpe(torch.arange(idx.shape[1]))
        embed = {"scaled": embed * 8, "normed": rms_norm(embed)}.get(self.embed, embed)
        self.alphas, self.outputs = [], [unfold(embed)]
        blocks = [] if self.fault == "folded" else [embed, embed] if self.fault == "twice" else [embed]
        partial = embed if self.fault in ("folded", "twice_in_block", "cumulative") else None
        for index, step in enumerate(self.steps):
            h = self.mix(step, [*blocks, *([] if partial is None else [partial])], unfold)
            x = self.normalise(step, h)
            output = step.fn(x) if index % 2 else step.fn(x=x, fold=fold, unfold=unfold)[0]
            self.outputs.append(unfold(output))
            if self.fault == "highway":
                gate = (rms_norm(h) @ self.head.weight[index]).sigmoid()[..., None]
                blocks, partial = [(1 - gate) * h + gate * output], None
                continue
            if self.fault == "halved":
                output = output / 2
            if not (self.fault == "unread" and index == 3):
                partial = output if partial is None else partial + output
            if (index + 1) % self.block_size == 0 and index + 1 < len(self.steps) and partial is not None:
                blocks.append(partial)
                partial = partial if self.fault == "cumulative" else None
        blocks += [] if partial is None else [partial]
        ends = {"sum": lambda: sum(blocks), "last_block": lambda: blocks[-1], "last_sublayer": lambda: h + output}
        h = ends.get(self.fault, lambda: self.mix(self.last, blocks, unfold))()
        return unfold(self.head(self.normalise(self.last, h)))


def make_port(*args, random=True, **options):
    torch.manual_seed(0)
    port = Port(*args, **options)
    return port.randomise() if random else port


def faulty():
    return make_port(fault="sum", random=False)


def sound():
    return make_port(random=False)
