"""Pipeline-parallel training of AttnRes, on an interleaved 1F1B schedule with the paper's caching across stages."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from jaxtyping import Int
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.nn import functional as F

from attnres_lens.errors import InputError, require_count
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.models import Transformer
from attnres_lens.training.pipeline_stages import split_into_stages


class Pipeline:
    """A pipeline runs this rank's stages of a Block or Full AttnRes model.

    Every rank makes one, from a model with the same weights.

    Args:
        model: The stages share their parameters with it. Drop it afterwards to free the other ranks' parts.
        stages_per_rank: The layers are split as evenly as they go, and a block may span stages.
        microbatches: How many parts each batch is split into. It must be a multiple of the number of ranks.
        cache: Without it, every block travels at every hand-over. The loss and the gradients are the same.
        device: Where this rank's stages run.
        group: The ranks of the pipeline. By default they are all processes.

    Example:
        pipeline = Pipeline(model)
        optimizer = torch.optim.AdamW(pipeline.parameters())
        loss = pipeline.step(ids[:, :-1], ids[:, 1:])
        optimizer.step()

    To record it, make `al.Recorder(pipeline.stages, path, mesh=pipeline.mesh, wiring=pipeline.wiring)` on every rank.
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
        n_ranks = dist.get_world_size(group) if dist.is_initialized() else 1
        _check_layout(model, n_ranks, stages_per_rank, microbatches)
        rank = dist.get_rank(group)
        self._device = torch.device(device)
        self._group = group
        self._microbatches = microbatches
        self._batch_shape: torch.Size | None = None

        stages = split_into_stages(model, n_ranks, stages_per_rank, cache)
        #: How many tensors of [batch, pos, d_model] travel into each stage after the first. As many gradients return.
        self.hand_overs = [stage.n_sent for stage in stages[:-1]]
        rank_of_parameter: dict[nn.Parameter, int] = {}
        for index, stage in enumerate(stages):
            rank_of_parameter |= dict.fromkeys(stage.parameters(), index % n_ranks)
        self._owners = {name: rank_of_parameter[parameter] for name, parameter in model.named_parameters()}

        own_indices = range(rank, len(stages), n_ranks)
        #: This rank's stages, whose modules have their paths in the model.
        self.stages = [stages[index].to(self._device) for index in own_indices]
        #: The whole model's readers and sources.
        self.wiring = model.lens_wiring()
        ranks: Any = dist.GroupMember.WORLD if group is None else group
        #: The ranks of the pipeline, as a mesh with the one dimension "pp".
        self.mesh = DeviceMesh.from_group(ranks, self._device.type, mesh_dim_names=("pp",))
        self._has_first_stage = rank == 0
        self._own = {name: parameter for name, parameter in model.named_parameters() if self._owners[name] == rank}
        scheduled = [
            PipelineStage(stage, index, len(stages), self._device, group=group)
            for index, stage in zip(own_indices, self.stages, strict=True)
        ]
        # The schedule would divide whatever is in `.grad`, earlier steps' gradients too. So each loss is divided.
        loss = partial(_share_of_loss, microbatches)
        self._schedule = ScheduleInterleaved1F1B(list(scheduled), microbatches, loss_fn=loss, scale_grads=False)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield this rank's parameters, with their names in the model."""
        return iter(self._own.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield this rank's parameters, for its optimizer."""
        return iter(self._own.values())

    def step(self, input_ids: Int[Tensor, "batch pos"], targets: Int[Tensor, "batch pos"]) -> Tensor:
        """Add the gradients of the mean cross-entropy to `.grad`, and return that loss on every rank.

        Args:
            input_ids: The whole batch, the same on every rank. The first batch fixes the shape.
            targets: The token to predict at each position. None of them can be ignored.
        """
        self._check_batch(input_ids, targets)
        losses: list[Tensor] = []
        inputs = [input_ids.to(self._device)] if self._has_first_stage else []
        self._schedule.step(*inputs, target=targets.to(self._device), losses=losses, return_outputs=False)
        return self._sum_over_ranks(losses)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scale the gradients so that their norm over all ranks is at most `max_norm`. Return the norm before that."""
        grads = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        own_norm = nn.utils.get_total_norm(grads).to(self._device)
        norm = self._sum_over_ranks([own_norm**2]).sqrt()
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
        zero = torch.zeros((), dtype=dtype, device=self._device)
        total = sum((value.detach() for value in values), zero)
        dist.all_reduce(total, group=self._group)
        return total

    def _check_batch(self, input_ids: Tensor, targets: Tensor) -> None:
        shape = input_ids.shape
        if len(shape) != 2 or targets.shape != shape or shape[0] % self._microbatches:
            raise InputError(
                f"input_ids and targets must both be [batch, pos], with a batch that splits into {self._microbatches} "
                f"equal micro-batches; got {tuple(shape)} and {tuple(targets.shape)}."
            )
        if self._batch_shape is not None and shape != self._batch_shape:
            raise InputError(f"The first batch fixed the shape at {tuple(self._batch_shape)}; got {tuple(shape)}.")
        if (targets < 0).any():
            raise InputError("Targets cannot be ignored: micro-batches are weighed equally. Pack the sequences.")
        self._batch_shape = shape


def _share_of_loss(n_parts: int, logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(at_least_float32(logits).flatten(0, 1), targets.flatten()) / n_parts


def _check_layout(model: Transformer, n_ranks: int, stages_per_rank: int, microbatches: int) -> None:
    require_count("stages_per_rank", stages_per_rank)
    require_count("microbatches", microbatches)
    if not isinstance(model, Transformer) or model.config.residual not in ("block", "full") or model.config.ablations:
        raise InputError("A pipeline takes one of our own models, with residual block or full and no ablation.")
    if model.config.tie_embeddings:
        raise InputError("The embedding and the head are on different ranks, so tie_embeddings must be off.")
    if n_ranks < 2:
        raise InputError("A pipeline needs at least two processes. Start it under torchrun, after init_process_group.")
    if model.config.n_layers < n_ranks * stages_per_rank:
        raise InputError(
            f"{model.config.n_layers} layers cannot fill {n_ranks} ranks of {stages_per_rank} stages each."
        )
    if microbatches % n_ranks:
        raise InputError(f"microbatches must be a multiple of the {n_ranks} ranks; got {microbatches}.")
