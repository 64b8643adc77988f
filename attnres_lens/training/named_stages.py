"""A pipeline's stage as a recorder needs it: with the paths and the hook points of the whole model."""

from typing import Any

import torch
from torch import Tensor, nn

from attnres_lens.models import Transformer
from attnres_lens.models.schemes.products import key_logits, weighted_sum
from attnres_lens.models.sublayers import Positions
from attnres_lens.training.pipeline_stages import DecoderStage


class NamedStage(nn.Module):
    """This holds a stage's modules under their paths in the model, so that the model's wiring holds for it too.

    Args:
        model: The whole model.
        stage: One of its stages. From now on its tensors pass through the model's hook points.
    """

    def __init__(self, model: Transformer, stage: DecoderStage) -> None:
        super().__init__()
        self.config = model.config
        first = stage.indices.start
        if stage.embed is not None:
            self.embed, self.hook_embed = model.embed, model.hook_embed
            stage.embed = nn.Sequential(model.embed, model.hook_embed)  # type: ignore[assignment]
        self.layers = nn.ModuleDict({str(index // 2): model.layers[index // 2] for index in stage.indices})
        readers = nn.ModuleDict({str(index): reader for index, reader in enumerate(stage.readers, first)})
        self.scheme = nn.ModuleDict({"readers": readers})
        if stage.head is not None:
            self.final, self.head = model.final, model.head
        stage.sublayers = nn.ModuleList(map(_HookedSublayer, stage.sublayers))
        stage._read = self._read  # type: ignore[method-assign]
        self._run = stage.forward

    def forward(self, *received: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Run the stage."""
        return self._run(*received)

    def _read(self, blocks: list[Tensor], reader: Any) -> Tensor:
        query = reader.query * reader.key_gain
        logits, values = zip(*(key_logits(block, query[None], self.config.norm_eps) for block in blocks), strict=True)
        mix, _ = weighted_sum(reader(torch.cat(logits)), values)
        return mix


class _HookedSublayer(nn.Module):
    def __init__(self, sublayer: Any) -> None:
        super().__init__()
        self.norm, self._sublayer = sublayer.norm, sublayer

    def fn(self, normed: Tensor, positions: Positions) -> Tensor:
        return self._sublayer.hook_out(self._sublayer.fn(normed, positions))
