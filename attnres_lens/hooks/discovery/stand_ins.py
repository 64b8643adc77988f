"""What a trace runs on in place of the model's weights and the user's input.

Zero queries, zero output projections and unit gains hide a model's structure: with them, wrong wirings explain
everything. Tiny activations hide its norms, whose eps then counts. Generic values of a moderate size show both.
"""

import torch
from torch import Tensor, nn

from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.inputs import vocabulary_size

SHORT_BATCH, SHORT_LENGTH = 2, 12
MIN_DISTINCT_TOKENS = 4


def generic(name: str, weight: Tensor, is_embedding: bool) -> Tensor:
    """Gains are jittered; queries, biases and zero matrices are drawn anew; matrices of an odd size are rescaled."""
    is_vector = weight.numel() == max(weight.shape, default=1)
    fan_in = weight.numel() if is_vector else weight[0].numel() if weight.ndim > 3 else weight.shape[-1]
    wanted = 1.0 if is_embedding else max(fan_in, 4) ** -0.5
    size = float(torch.linalg.vector_norm(weight, dtype=torch.promote_types(weight.dtype, torch.float32)))
    size /= max(weight.numel(), 1) ** 0.5
    is_usable = 0 < size < float("inf")  # a diverged model has a wiring too
    if is_usable and not is_vector:
        return weight if 0.3 < size / wanted < 3 else weight * (wanted / size)
    generator = torch.Generator().manual_seed(int.from_bytes(name.encode()) % (2**61 - 1))
    jitter, sign = torch.rand(2, *weight.shape, generator=generator).to(weight.device, weight.dtype)
    if is_usable and weight.min() > 0.01:
        return weight * (0.7 + 0.6 * jitter)
    return (0.5 + jitter) * (sign - 0.5).sign() * (max(wanted, 0.05) if is_vector else wanted)


def embedding_table(model: nn.Module) -> Tensor | None:
    """The largest one. Others may hold positions, or depth queries."""
    return max((it.weight for it in model.modules() if isinstance(it, nn.Embedding)), key=Tensor.numel, default=None)


def short_calls(model: nn.Module, call: Call) -> list[Call]:
    """In order of preference: a few varied tokens of a few sequences, whole sequences, and the call itself."""
    batch, ids = call.batch, call.ids
    real = torch.ones_like(ids, dtype=torch.bool) if call.mask is None and ids is not None else call.mask
    order = torch.arange(batch) if real is None else real.sum(dim=1).argsort(descending=True, stable=True).cpu()
    # Batch and length must differ, or [pos, batch, d] could not be told from [batch, pos, d].
    rows = order[: 1 if call.main.shape[1:2] == (SHORT_BATCH,) else SHORT_BATCH]
    few = call.map(lambda it: it[rows.to(it.device)] if it.ndim and len(it) == batch > 1 else it)
    if ids is None or real is None or real.shape != ids.shape:
        return [few, call]
    real = real[rows.to(real.device)]
    places = torch.arange(SHORT_LENGTH, device=real.device) % real.sum(dim=1, keepdim=True).clamp(min=1)
    columns = real.byte().argsort(dim=1, descending=True, stable=True).gather(1, places)

    def cut(tensor: Tensor) -> Tensor:
        if tensor.shape == real.shape:
            tensor = tensor.gather(1, columns.to(tensor.device))
        elif tensor.shape in (real.shape[1:], (1, real.shape[1])):
            tensor = tensor[..., columns[0].to(tensor.device)]
        return tensor

    short = few.map(cut)
    # Whether weights depend on the token cannot be seen on a dummy input of zeros.
    if len(short.main.unique()) < MIN_DISTINCT_TOKENS and (size := vocabulary_size(model)):
        main = short.main
        varied = (torch.arange(main.numel(), device=main.device).view_as(main) + 1) % size
        short = short.map(lambda it: varied.to(it.dtype) if it is main else it)
    return [short, few, call]
