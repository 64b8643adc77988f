"""Models with nothing left at its initial value, and expected values that owe nothing to the code under test."""

import copy

import numpy as np
import torch
import transformers
from torch.nn import functional as F

import attnres_lens as al
from attnres_lens.models import ModelConfig, Transformer

#: Our own model, wired as a stranger's would be, so that its mixing is solved and not reported.
BY_HAND = al.Wiring(reads=["layers.*.*.norm", "final.norm"], writes=["layers.*.*.fn"])

#: What depends only on the weights and the tokens.
MEASURED = ("mixing", "alpha", "contribution", "input_rms", "output_rms", "block_rms", "output_grad_rms")
MEASURED += ("param_grad_norm", "query", "query_grad_norm", "n_tokens", "n_solved")
MEASURED += ("head_grad_norm", "model_grad_norm")


def ours(residual="block", seed=0, **config):
    torch.manual_seed(seed)
    model = Transformer(ModelConfig(**{"residual": residual, "block_size": 2, "n_layers": 3, "d_model": 48} | config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("query") or ".gates." in name:
                parameter.normal_(std=0.15)
            elif parameter.ndim == 1:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=0.1)
    return model


#: Every scheme and ablation, as arguments of `ours`.
VARIANTS = {
    name: {"residual": name} for name in ("standard", "full", "block", "denseformer", "highway", "hc", "mhc")
} | {
    "sigmoid": {"residual": "full", "depth_gate": "sigmoid"},
    "raw keys": {"key_norm": False},
    "heads": {"depth_heads": 4},
    "input query": {"residual": "full", "query": "input"},
    "static": {"query": "static"},
    "window": {"residual": "full", "window": 2},
    "combined": {"residual": "full", "depth_gate": "sigmoid", "depth_heads": 2, "query": "input", "window": 3},
}


def gpt2(dropout=0.0, **config):
    torch.manual_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 256, "n_embd": 48, "n_layer": 2, "n_head": 2, "n_positions": 64}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | drops | ids | config))


def llama(**config):
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes | {"num_attention_heads": 2, "use_cache": False} | config)
    )


def tokens(batch=2, length=5, seed=0, vocab=256):
    return torch.randint(1, vocab, (batch, length), generator=torch.Generator().manual_seed(seed))


def next_token_loss(model, ids, **kwargs):
    output = model(ids, **kwargs)
    logits = getattr(output, "logits", output)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def rms(x):
    return x.detach().double().square().mean(-1).sqrt()


def paper_formula(model, ids):
    """Each reader's (alpha, h, effective query) and each source, in float64, from the paper's words.

    It borrows only the sublayers' own functions from the model. Queries and sources keep their gradients.
    """
    from attnres_lens.models.sublayers import Positions

    model = copy.deepcopy(model).double()
    size = 1 if model.config.residual == "full" else model.config.block_size
    sublayers = [sublayer for layer in model.layers for sublayer in (layer.attn, layer.mlp)]
    sources, readers = [model.embed.weight[ids]], []
    positions = Positions.of(model.config, sources[0], None)
    for place, mix in zip([*sublayers, model.final], model.scheme.readers, strict=True):
        blocks = [sources[0], *(sum(sources[start : start + size]) for start in range(1, len(sources), size))]
        query = mix.query * mix.key_gain
        keys = [block / (block.square().mean(-1, keepdim=True) + model.config.norm_eps).sqrt() for block in blocks]
        alpha = torch.stack([key @ query for key in keys], -1).softmax(-1)
        h = sum(alpha[..., [index]] * block for index, block in enumerate(blocks))
        readers.append((alpha, h, query))
        if place is not model.final:
            sources.append(place.fn(place.norm(h), positions))
    for tensor in (*sources, *(query for _, _, query in readers)):
        tensor.retain_grad()
    logits = model.head(model.final.norm(h))
    F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
    return readers, sources, logits, model


def sublayer_grad_norms(model):
    """From `.grad`, for our model or GPT-2."""
    if hasattr(model, "transformer"):
        body = model.transformer
        groups = [[body.wte, body.wpe], *([sublayer] for layer in body.h for sublayer in (layer.attn, layer.mlp))]
    else:
        groups = [[model.embed], *([sublayer.fn] for layer in model.layers for sublayer in (layer.attn, layer.mlp))]
    grads = [[weight.grad.double().flatten() for module in group for weight in module.parameters()] for group in groups]
    return np.array([float(torch.cat(group).norm()) for group in grads])


def grad_norm(module):
    """From `.grad`, in float64."""
    grads = [weight.grad.double().flatten() for weight in module.parameters() if weight.grad is not None]
    return float(torch.cat(grads).norm())


def assert_same_record(actual, expected, names=MEASURED, rtol=1e-4, atol=1e-6):
    for name in names:
        assert (name in actual) == (name in expected), name
        if name in expected:
            np.testing.assert_allclose(actual[name], expected[name], rtol=rtol, atol=atol, err_msg=name)


def assert_same_weights(first, second):
    for (name, a), b in zip(first.state_dict().items(), second.state_dict().values(), strict=True):
        assert torch.equal(a, b), name


def hooks_on(model):
    on_modules = [
        [*module._forward_hooks, *module._forward_pre_hooks, *module._backward_hooks] for module in model.modules()
    ]
    on_weights = [
        [*(weight._backward_hooks or ()), *(weight._post_accumulate_grad_hooks or ())] for weight in model.parameters()
    ]
    return [hook for hooks in (*on_modules, *on_weights) for hook in hooks]


def last_record(path):
    return al.open_run(path)["depth"].to_dataset().isel(step=-1).load()
