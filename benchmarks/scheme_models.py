"""The models that `schemes.py` compares: one shape, built by three packages."""

import math

import torch
from attn_res.main import AttnResMode, AttnResTransformer, TransformerConfig
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import attnres_lens as al
from attnres_lens.models import ModelConfig, Transformer

BLOCK_SIZE, VOCABULARY, HEAD_WIDTH = 4, 256, 64


def ours(scheme: str, width: int, sublayers: int) -> Transformer:
    """Build our model with the given scheme and width."""
    shape = {"n_layers": sublayers // 2, "d_model": width, "n_heads": width // HEAD_WIDTH, "block_size": BLOCK_SIZE}
    return Transformer(ModelConfig(residual=scheme, tie_embeddings=True, **shape))


def theirs(scheme: str, width: int, sublayers: int) -> nn.Module:
    """Build the same shape with the `attn-res` package."""
    heads = dict.fromkeys(("n_heads", "n_kv_heads"), width // HEAD_WIDTH)
    mode = AttnResMode("none" if scheme == "standard" else scheme)
    shape = {"d_model": width, "n_layers": sublayers, "vocab_size": VOCABULARY, "n_blocks": sublayers // BLOCK_SIZE}
    return AttnResTransformer(TransformerConfig(attn_res_mode=mode, **shape, **heads))


def llama(scheme: str, width: int, sublayers: int) -> nn.Module:
    """Build the same shape as a Llama of transformers, and retrofit it unless the scheme is the standard one."""
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=8 * math.ceil(width / 3),
        num_hidden_layers=sublayers // 2,
        num_attention_heads=width // HEAD_WIDTH,
        tie_word_embeddings=True,
        eos_token_id=None,  # so that generation never stops early
    )
    model = LlamaForCausalLM(config)
    if scheme != "standard":
        al.retrofit(model, BLOCK_SIZE if scheme == "block" else 1)
    return model


def share_weights(models: list[nn.Module]) -> None:
    """Give all `models` the first one's large matrices, so that they fit in memory together."""
    large = {name: weight for name, weight in models[0].named_parameters(remove_duplicate=False) if weight.ndim == 2}
    for model in models[1:]:
        for name, parameter in large.items():
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, parameter)


def loss_of(model: nn.Module, ids: Tensor) -> Tensor:
    """Return the mean next-token loss of `model` on `ids`."""
    output = model(ids)
    logits = output if isinstance(output, Tensor) else output.logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def saved_bytes(model: nn.Module, ids: Tensor) -> int:
    """Count the bytes that autograd keeps for the backward pass, without the weights. A storage counts once."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        return kept.setdefault(tensor.untyped_storage().data_ptr(), tensor.detach())

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss_of(model, ids)
    total = sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)
    kept.clear()
    return total


#: What builds a model, by the name that the benchmark gives its family.
FAMILIES = {"ours": ours, "attn-res": theirs, "retrofit": llama}
