"""A standard, a Block and a PostNorm model, with their readers, sources and parts from plain hooks in float64."""

import copy
from dataclasses import dataclass

import torch
import transformers
from oracles import gpt2, ours, paper_formula, tokens

import attnres_lens as al

SCHEMES = ("standard", "block", "postnorm")


@dataclass
class Stream:
    readers: torch.Tensor  # [batch, pos, reader, d]
    sources: torch.Tensor  # [batch, pos, source, d]
    parts: list  # for each reader, what each source that it sees has become, as [batch, pos, source, d]
    logits: torch.Tensor
    head: object  # from the final reader's input to the logits
    model: torch.nn.Module
    alphas: list | None = None


def make(scheme):
    if scheme == "block":
        return ours()
    torch.manual_seed(0)
    if scheme == "standard":
        model = gpt2()
    else:
        sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=256, **sizes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += (0.2 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter)
    return model.eval()


def hidden_by_norms():
    """GPT-2's wiring as if only the norms' outputs could be seen."""
    wiring = al.find_wiring(make("standard"), tokens())
    readers = [
        al.Reader(
            row.name, row.module, side="output", normed=True, gain=f"{row.module}.weight", bias=f"{row.module}.bias"
        )
        for row in wiring.readers
    ]
    return al.Wiring(readers, wiring.sources, softmax=False)


@torch.no_grad()
def stream_of(scheme, model, ids):
    return {"standard": _standard, "block": _block, "postnorm": _postnorm}[scheme](copy.deepcopy(model).double(), ids)


def _watch(modules, seen, side):
    def keep(_module, args, output):
        seen.append(args[0] if side == "input" else output[0] if isinstance(output, tuple) else output)

    return [module.register_forward_hook(keep) for module in modules]


def _run(model, ids, hooks):
    logits = model(ids).logits
    for hook in hooks:
        hook.remove()
    return logits


def _standard(model, ids):
    body, readers, sources = model.transformer, [], []
    hooks = _watch([*(norm for layer in body.h for norm in (layer.ln_1, layer.ln_2)), body.ln_f], readers, "input")
    hooks += _watch([body.drop, *(part for layer in body.h for part in (layer.attn, layer.mlp))], sources, "output")
    logits = _run(model, ids, hooks)
    readers, sources = torch.stack(readers, dim=2), torch.stack(sources, dim=2)
    parts = [sources[:, :, : count + 1] for count in range(readers.shape[2])]
    return Stream(readers, sources, parts, logits, lambda h: model.lm_head(body.ln_f(h)), model)


def _block(model, ids):
    with torch.enable_grad():
        rows, sources, logits, model = paper_formula(model, ids)
    sources, parts = torch.stack(sources, dim=2).detach(), []
    alphas = [alpha.detach() for alpha, _, _ in rows]
    for index, alpha in enumerate(alphas):
        blocks = [(source + 1) // 2 for source in range(index + 1)]
        parts.append(alpha[..., blocks, None] * sources[:, :, : index + 1])
    readers = torch.stack([h for _, h, _ in rows], dim=2).detach()
    return Stream(readers, sources, parts, logits.detach(), lambda h: model.head(model.final.norm(h)), model, alphas)


def _postnorm(model, ids):
    outputs = [part for layer in model.bert.encoder.layer for part in (layer.attention.output, layer.output)]
    norms = [output.LayerNorm for output in outputs]
    readers, sources, sums = [], [], []
    hooks = _watch([model.bert.embeddings, *norms], readers, "output") + _watch(norms, sums, "input")
    hooks += _watch([model.bert.embeddings, *(output.dense for output in outputs)], sources, "output")
    logits = _run(model, ids, hooks)
    parts = [sources[0][:, :, None]]
    for norm, total, source in zip(norms, sums, sources[1:], strict=True):
        before = torch.cat([parts[-1], source[:, :, None]], dim=2)
        spread = (total.var(-1, correction=0, keepdim=True) + norm.eps).sqrt()[:, :, None]
        parts.append(norm.weight * (before - before.mean(-1, keepdim=True)) / spread)
    return Stream(torch.stack(readers, dim=2), torch.stack(sources, dim=2), parts, logits, model.cls, model)
