"""Pipeline-parallel AttnRes, on an interleaved 1F1B schedule with the paper's caching across stages.

Every reader needs all earlier blocks, so a plain pipeline hands all of them over at every stage. But stage s runs on
rank s mod P, which has already seen the blocks up to stage s − P. With caching it keeps those, and gets only new ones.
"""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from jaxtyping import Int
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.nn import functional as F

from attnres_lens.errors import InputError, require_count
from attnres_lens.models import Transformer, depth_attention
from attnres_lens.models.sublayers import Positions

#: What one stage leaves for its rank's next: a list of blocks per micro-batch. Stages take micro-batches in order.
Cache = deque[list[Tensor]]


class Pipeline:
    """This rank's stages of a Block or Full AttnRes model. Every rank makes one, from a model with the same weights.

    The stages share their parameters with `model`; drop it to free the rest.

    Args:
        stages_per_rank: The layers are split as evenly as they go, and a block may span stages.
        microbatches: A multiple of the number of ranks.
        cache: Without it, every block travels at every hand-over. Loss and gradients are the same.
    """

    def __init__(
        self,
        model: Transformer,
        *,
        stages_per_rank: int = 2,
        microbatches: int = 4,
        cache: bool = True,
        device: str | torch.device = "cpu",
        group: dist.ProcessGroup | None = None,
    ) -> None:
        ranks = dist.get_world_size(group) if dist.is_initialized() else 1
        _check(model, ranks, stages_per_rank, microbatches)
        self._device, self._group, self._microbatches = torch.device(device), group, microbatches
        self._shape: torch.Size | None = None
        count, rank, size = ranks * stages_per_rank, dist.get_rank(group), model.config.sublayers_per_block
        bounds = [2 * (model.config.n_layers * it // count) for it in range(count + 1)]
        # On entering each stage: how many finished blocks its rank holds from its previous one, the embedding included.
        held = [1 + bounds[it - ranks + 1] // size if cache and it >= ranks else 0 for it in range(count)]
        #: How many tensors of [batch, pos, d_model] travel into each stage after the first. As many gradients return.
        self.hand_overs = [1 + -(-bounds[it] // size) - held[it] for it in range(1, count)]

        stages = [_Stage(model, range(*span)) for span in pairwise(bounds)]
        for stage, skipped in zip(stages, held[1:], strict=False):
            stage.n_unsent = skipped
        for earlier, later in zip(stages, stages[ranks:] if cache else (), strict=False):
            earlier.outbox = later.inbox = deque()
        owners = {it: index % ranks for index, stage in enumerate(stages) for it in stage.parameters()}
        self._owners = {name: owners[it] for name, it in model.named_parameters()}
        self._stages = [it.to(self._device) for it in stages[rank::ranks]]
        self._own = {name: it for name, it in model.named_parameters() if self._owners[name] == rank}
        self._schedule = ScheduleInterleaved1F1B(
            [
                PipelineStage(it, rank + n * ranks, count, self._device, group=group)
                for n, it in enumerate(self._stages)
            ],
            microbatches,
            loss_fn=_next_token_loss,
        )

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's, under their names in the model."""
        return iter(self._own.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        return iter(self._own.values())

    def step(self, input_ids: Int[Tensor, "batch pos"], targets: Int[Tensor, "batch pos"]) -> Tensor:
        """Put the gradients of the mean cross-entropy in `.grad`, and return it. All ranks pass the same batch."""
        self._check_batch(input_ids, targets)
        # The schedule divides whatever is in `.grad` by the number of micro-batches, so earlier gradients step aside.
        earlier = [(it, it.grad) for it in self.parameters() if it.grad is not None]
        for parameter, _ in earlier:
            parameter.grad = None
        losses: list[Tensor] = []
        inputs = [input_ids.to(self._device)] if self._stages[0].embed is not None else []
        self._schedule.step(*inputs, target=targets.to(self._device), losses=losses, return_outputs=False)
        for parameter, grad in earlier:
            parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)
        return self._sum_over_ranks(losses) / self._microbatches

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """As torch's, but by the norm over all ranks, which it returns."""
        own = nn.utils.get_total_norm([it.grad for it in self.parameters() if it.grad is not None])
        norm = self._sum_over_ranks([own.to(self._device) ** 2]).sqrt()
        nn.utils.clip_grads_with_norm_(list(self.parameters()), max_norm, norm)
        return norm

    @torch.no_grad()
    def gather(self, model: Transformer) -> None:
        """Copy all ranks' weights into each rank's `model`, to save, capture or evaluate it."""
        for name, parameter in model.named_parameters():
            value = self._own[name] if name in self._own else torch.empty_like(parameter, device=self._device)
            dist.broadcast(value, group=self._group, group_src=self._owners[name])
            parameter.copy_(value)

    def _sum_over_ranks(self, values: list[Tensor]) -> Tensor:
        dtype = torch.promote_types(next(self.parameters()).dtype, torch.float32)
        total = sum((it.detach() for it in values), torch.zeros((), dtype=dtype, device=self._device))
        dist.all_reduce(total, group=self._group)
        return total

    def _check_batch(self, input_ids: Tensor, targets: Tensor) -> None:
        shape = input_ids.shape
        if len(shape) != 2 or targets.shape != shape or shape[0] % self._microbatches:
            raise InputError(
                f"input_ids and targets must both be [batch, pos], with a batch that splits into {self._microbatches} "
                f"equal micro-batches; got {tuple(shape)} and {tuple(targets.shape)}."
            )
        if shape != (self._shape or shape):
            raise InputError(f"The first batch fixed the shape at {tuple(self._shape or ())}; got {tuple(shape)}.")
        if (targets < 0).any():
            raise InputError("Targets cannot be ignored: micro-batches are weighed equally. Pack the sequences.")
        self._shape = shape


class _Stage(nn.Module):
    """Some sublayers, with the embedding before the model's first and the head after its last."""

    def __init__(self, model: Transformer, indices: range) -> None:
        super().__init__()
        self.config, self.indices = model.config, indices
        is_last = indices.stop == model.config.n_sublayers
        sublayers = [it for layer in model.layers for it in layer.children()]
        self.embed = model.embed if indices.start == 0 else None
        self.sublayers = nn.ModuleList(sublayers[it] for it in indices)
        self.readers = nn.ModuleList(
            model.scheme.get_submodule(f"readers.{it}") for it in range(indices.start, indices.stop + is_last)
        )
        self.head = nn.Sequential(model.final.norm, model.head) if is_last else None
        self.inbox: Cache | None = None
        self.outbox: Cache | None = None
        self.n_unsent = 0

    def forward(self, *received: Tensor) -> Tensor | tuple[Tensor, ...]:
        """`blocks` is the embedding, each finished block, and the unfinished block's sum if there is one."""
        blocks = list(received) if self.embed is None else [self.embed(*received)]
        if self.inbox is not None:
            blocks = [*self.inbox.popleft(), *blocks]
        positions, size = Positions.of(self.config, blocks[0], None), self.config.sublayers_per_block
        for index, sublayer, reader in zip(self.indices, self.sublayers, self.readers, strict=False):
            output = sublayer.fn(sublayer.norm(self._read(blocks, reader)), positions)  # type: ignore[operator]
            blocks.append(output.to(blocks[0].dtype) if index % size == 0 else blocks.pop() + output)
        if self.head is not None:
            return self.head(self._read(blocks, self.readers[-1]))
        if self.outbox is None:
            return tuple(blocks[self.n_unsent :])
        kept = [it.detach().requires_grad_(it.requires_grad) for it in blocks[: 1 + self.indices.stop // size]]
        self.outbox.append(kept)
        return _HandOver.apply(kept, self.n_unsent, *blocks)

    def _read(self, blocks: list[Tensor], reader: Any) -> Tensor:
        return depth_attention(blocks, reader.query * reader.key_gain, self.config.norm_eps)


class _HandOver(torch.autograd.Function):
    """Sends the newest blocks on. Backward, it adds to their gradients what the rank's later stage left on `kept`.

    That stage's backward pass has always run by then, since this one's gradient comes through it.
    """

    @staticmethod
    def forward(ctx: Any, kept: list[Tensor], n_unsent: int, *blocks: Tensor) -> tuple[Tensor, ...]:
        ctx.kept, ctx.n_unsent = kept, n_unsent
        return blocks[n_unsent:]

    @staticmethod
    def backward(ctx: Any, *returned: Tensor) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [*[None] * ctx.n_unsent, *returned]
        for index, (block, grad) in enumerate(zip(ctx.kept, grads, strict=False)):
            if block.grad is not None:
                grads[index] = block.grad if grad is None else grad + block.grad
        del ctx.kept
        return None, None, *grads


def _next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, 1), targets.flatten())


def _check(model: Transformer, ranks: int, stages_per_rank: int, microbatches: int) -> None:
    require_count("stages_per_rank", stages_per_rank)
    require_count("microbatches", microbatches)
    if not isinstance(model, Transformer) or model.config.residual not in ("block", "full") or model.config.ablations:
        raise InputError("A pipeline takes one of our own models, with residual block or full and no ablation.")
    if model.config.tie_embeddings:
        raise InputError("The embedding and the head are on different ranks, so tie_embeddings must be off.")
    if ranks < 2:
        raise InputError("A pipeline needs at least two processes. Start it under torchrun, after init_process_group.")
    if model.config.n_layers < ranks * stages_per_rank:
        raise InputError(f"{model.config.n_layers} layers cannot fill {ranks} ranks of {stages_per_rank} stages each.")
    if microbatches % ranks:
        raise InputError(f"microbatches must be a multiple of the {ranks} ranks; got {microbatches}.")
