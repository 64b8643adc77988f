"""The stages of a pipeline, and the blocks that they keep and hand over.

Every reader needs all earlier blocks, so a plain pipeline hands all of them over at every stage. But stage s runs on
rank s mod P, which has already seen the blocks up to stage s − P. With caching it keeps those, and gets only new ones.
"""

import math
from collections import deque
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.models import Transformer
from attnres_lens.models.schemes.products import key_logits, weighted_sum
from attnres_lens.models.sublayers import Positions

#: What one stage leaves for its rank's next: a list of blocks per micro-batch. Stages take micro-batches in order.
BlockQueue = deque[list[Tensor]]


class DecoderStage(nn.Module):
    """A stage runs some layers. The first stage also has the embedding, and the last one has the head.

    Its modules have the paths that they have in the model, so the model's wiring holds for the stage too.
    """

    def __init__(self, model: Transformer, indices: range) -> None:
        super().__init__()
        self.config = model.config
        self.indices = indices
        self.is_first, self.is_last = indices.start == 0, indices.stop == model.config.n_sublayers
        if self.is_first:
            self.embed, self.hook_embed = model.embed, model.hook_embed
        self.layers = nn.ModuleDict({str(index // 2): model.layers[index // 2] for index in indices})
        reader_indices = [*indices, indices.stop] if self.is_last else indices
        readers = {str(index): model.scheme.get_submodule(f"readers.{index}") for index in reader_indices}
        self.scheme = nn.ModuleDict({"readers": nn.ModuleDict(readers)})
        if self.is_last:
            self.final, self.head = model.final, model.head
        self.from_earlier_stage: BlockQueue | None = None
        self.for_later_stage: BlockQueue | None = None
        self.n_unsent = 0
        """The next stage's rank already holds this many of the first blocks."""

    @property
    def n_finished(self) -> int:
        """Return how many blocks are finished when this stage ends, counting the embedding."""
        return 1 + self.indices.stop // self.config.sublayers_per_block

    @property
    def n_sent(self) -> int:
        """Return how many blocks this stage sends to the next, counting an unfinished one."""
        return 1 + math.ceil(self.indices.stop / self.config.sublayers_per_block) - self.n_unsent

    def forward(self, *received: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Take token ids or the blocks that were `received`, and return logits or the blocks to send on."""
        # The blocks are the embedding, each finished block, and the unfinished block's sum if there is one.
        blocks = [self.hook_embed(self.embed(*received))] if self.is_first else list(received)
        if self.from_earlier_stage is not None:
            blocks = [*self.from_earlier_stage.popleft(), *blocks]
        positions = Positions.of(self.config, blocks[0], None)
        sublayers: list[Any] = [sublayer for layer in self.layers.values() for sublayer in layer.children()]
        for index, sublayer in zip(self.indices, sublayers, strict=True):
            output = sublayer.hook_out(sublayer.fn(sublayer.norm(self._read(blocks, index)), positions))
            if index % self.config.sublayers_per_block == 0:
                blocks.append(output.to(blocks[0].dtype))
            else:
                blocks[-1] = blocks[-1] + output
        if self.is_last:
            return self.head(self.final.norm(self._read(blocks, self.indices.stop)))
        if self.for_later_stage is None:
            return tuple(blocks[self.n_unsent :])
        kept = [block.detach().requires_grad_(block.requires_grad) for block in blocks[: self.n_finished]]
        self.for_later_stage.append(kept)
        return _HandOver.apply(kept, self.n_unsent, *blocks)

    def _read(self, blocks: list[Tensor], index: int) -> Tensor:
        """Do as `depth_attention` does, with the weights passing through the reader's hook point."""
        reader: Any = self.scheme.get_submodule(f"readers.{index}")
        query = reader.query * reader.key_gain
        logits, values = zip(*(key_logits(block, query[None], self.config.norm_eps) for block in blocks), strict=True)
        mix, _ = weighted_sum(reader(torch.cat(logits)), values)
        return mix


def split_into_stages(model: Transformer, n_ranks: int, stages_per_rank: int, cache: bool) -> list[DecoderStage]:
    """Split a model's layers as evenly as they go, and return the stages of all ranks in order.

    Args:
        model: The stages share its parameters.
        n_ranks: Stage s runs on rank s mod `n_ranks`.
        stages_per_rank: How many stages each rank runs.
        cache: Let each stage leave its finished blocks for its rank's next stage, so that they need not be sent.
    """
    n_stages = n_ranks * stages_per_rank
    first_layers = [model.config.n_layers * index // n_stages for index in range(n_stages + 1)]
    stages = [DecoderStage(model, range(2 * start, 2 * stop)) for start, stop in pairwise(first_layers)]
    if cache:
        for index in range(n_ranks, n_stages):
            earlier_on_rank, sender, receiver = stages[index - n_ranks], stages[index - 1], stages[index]
            earlier_on_rank.for_later_stage = receiver.from_earlier_stage = deque()
            sender.n_unsent = earlier_on_rank.n_finished
    return stages


class _HandOver(torch.autograd.Function):
    """This sends the newest blocks on. Backward, it adds the gradients that the rank's later stage left on `kept`.

    That stage's backward pass has always run by then, since this one's gradient comes through it.
    """

    @staticmethod
    def forward(ctx: Any, kept: list[Tensor], n_unsent: int, *blocks: Tensor) -> tuple[Tensor, ...]:
        ctx.kept, ctx.n_unsent = kept, n_unsent
        return blocks[n_unsent:]

    @staticmethod
    def backward(ctx: Any, *returned: Tensor) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * ctx.n_unsent
        grads.extend(returned)
        for index, (block, grad) in enumerate(zip(ctx.kept, grads, strict=False)):
            if block.grad is not None:
                grads[index] = block.grad if grad is None else grad + block.grad
        del ctx.kept
        return None, None, *grads
