"""Sequence-sharded prefill: tensor parallelism inside the sublayers, and sequence parallelism between them.

Depth attention never mixes tokens, so between sublayers each rank needs the blocks of its own tokens only. A
sublayer's input is gathered from all ranks, and the ranks' partial outputs are summed and dealt out again in one
reduce-scatter. No block ever travels.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.inputs import check_ids
from attnres_lens.models.config import RETROFIT
from attnres_lens.models.schemes.interface import Scheme
from attnres_lens.models.sublayers import KVCache, Positions
from attnres_lens.models.transformer import Transformer

SEQUENCE_DIM = 1


def shard_prefill(model: Transformer, mesh: DeviceMesh | None = None) -> Transformer:
    """Split a model over several ranks for inference, so that each holds the blocks of its part of a prompt only.

    The model is changed in place, and returned. Every rank calls this, and then `model.generate` or `model(ids)` with
    the same arguments, and gets the whole result. The weights are the first rank's. The sharded model cannot be
    trained, saved or captured.

    Args:
        model: One of our models, with any scheme. The number of ranks must divide its heads and its MLP's width.
        mesh: The ranks, as a mesh of one dimension, such as `mesh["tp"]`. The model moves to the mesh's device. By
            default they are all processes, on the kind of device that the model is on.

    Example:
        torch.distributed.init_process_group()
        model = shard_prefill(al.load_model("runs/block.checkpoints/checkpoint-2000"))
        continued = model.generate(ids, max_new_tokens=32, chunk_size=16_384)
    """
    _require_shardable(model)
    if mesh is None:
        if not dist.is_initialized():
            raise InputError(
                "shard_prefill needs several processes. Start them with torchrun, and call "
                "torch.distributed.init_process_group() first."
            )
        mesh = init_device_mesh(model.embed.weight.device.type, (dist.get_world_size(),))
    if mesh.ndim != 1:
        raise InputError(f'The mesh must have one dimension; got {mesh.ndim}. Pass a part of it, such as mesh["tp"].')
    _require_same_on_all_ranks(mesh, asdict(model.config) | {"dtype": model.embed.weight.dtype})
    _require_divisible(model, mesh.size())
    _split_weights(model.requires_grad_(False), mesh)
    model.__class__ = ShardedTransformer  # as FSDP2 does, so that hooks and references to the model stay valid
    model.mesh = mesh
    return model


def _require_shardable(model: nn.Module) -> None:
    if isinstance(model, ShardedTransformer):
        raise InputError("This model is sharded already.")
    if type(model) is not Transformer:
        raise InputError(f"shard_prefill takes an attnres_lens.models.Transformer; got {type(model).__name__}.")
    if hasattr(model, RETROFIT):
        raise InputError("A retrofitted model cannot be sharded. Remove the retrofit, or use residual block or full.")


def _require_divisible(model: Any, n_ranks: int) -> None:
    sizes = {"n_heads": model.config.n_heads, "d_mlp": model.layers[0].mlp.fn.out.in_features}
    if any(size % n_ranks for size in sizes.values()):
        raise InputError(
            f"Each rank takes an equal share of the heads and of the MLP, so the number of ranks must divide "
            f"n_heads={sizes['n_heads']} and d_mlp={sizes['d_mlp']}; got {n_ranks} ranks. "
            f"This model can be split over at most {math.gcd(*sizes.values())}."
        )


def _require_same_on_all_ranks(mesh: DeviceMesh, values: Mapping[str, Any]) -> None:
    """Raise on every rank if these values differ between ranks, which would hang them or mix up their results."""
    own = {name: _comparable(value) for name, value in values.items()}
    of_ranks: list[Any] = [None] * mesh.size()
    dist.all_gather_object(of_ranks, own, group=mesh.get_group())
    names = dict.fromkeys(name for theirs in of_ranks for name in theirs)
    differing = [name for name in names if any(theirs.get(name) != own.get(name) for theirs in of_ranks)]
    if differing:
        raise InputError(f"All ranks of a sharded model must be given the same {', '.join(differing)}.")


def _comparable(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return tuple(value.shape), hashlib.blake2b(value.detach().cpu().double().numpy().tobytes()).digest()


def _split_weights(model: Any, mesh: DeviceMesh) -> None:
    """Give each rank its share of the sublayers' matrices, and the first rank's copy of all other weights."""
    n_ranks = mesh.size()
    for layer in model.layers:
        _group_rows_by_rank(layer.attn.fn.qkv, 3, n_ranks)
        _group_rows_by_rank(layer.mlp.fn.gate_up, 2, n_ranks)
        layer.attn.fn.n_heads //= n_ranks
    # The outputs stay partial sums, since only `features` knows how the tokens of a chunk are dealt out.
    plan: dict[str, ParallelStyle] = {
        "layers.*.attn.fn.qkv": ColwiseParallel(),
        "layers.*.mlp.fn.gate_up": ColwiseParallel(),
        "layers.*.*.fn.out": RowwiseParallel(output_layouts=Partial(), use_local_output=False),
    }
    parallelize_module(model, mesh, plan)
    model.to(mesh.device_type)
    for weight in (*model.parameters(), *model.buffers()):
        if not isinstance(weight, DTensor):
            dist.broadcast(weight.data, group=mesh.get_group(), group_src=0)


def _group_rows_by_rank(fused: nn.Linear, n_parts: int, n_ranks: int) -> None:
    """Reorder a matrix that stacks several parts, so that each rank's run of rows has its share of every part."""
    by_part_and_rank = fused.weight.unflatten(0, (n_parts, n_ranks, -1))
    fused.weight = nn.Parameter(by_part_and_rank.transpose(0, 1).flatten(0, 2), requires_grad=False)


@dataclass(frozen=True)
class TokenSplit:
    """This deals the `n_tokens` positions of one chunk out to the ranks, as `torch.chunk` does."""

    mesh: DeviceMesh
    n_tokens: int

    @property
    def placement(self) -> Placement:
        """Return how the positions are held. If a rank would get none, as in decoding, every rank holds them all."""
        n_ranks = self.mesh.size()
        before_last_rank = (n_ranks - 1) * math.ceil(self.n_tokens / n_ranks)
        return Shard(SEQUENCE_DIM) if before_last_rank < self.n_tokens else Replicate()

    def own_ids(self, ids: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch own_pos"]:
        """Return this rank's part of the `ids`, which every rank has."""
        return self.own_part(DTensor.from_local(ids, self.mesh, [Replicate()]))

    def own_part(self, values: DTensor) -> Tensor:
        """Return the `values` at this rank's positions. Partial sums are added up on the way."""
        return values.redistribute(placements=[self.placement]).to_local()

    def gather(self, own: Float[Tensor, "batch own_pos d"]) -> Float[Tensor, "batch pos d"]:
        """Return the values at all positions, given those at this rank's `own`."""
        batch, _, width = own.shape
        shape, stride = torch.Size([batch, self.n_tokens, width]), (self.n_tokens * width, width, 1)
        spread = DTensor.from_local(own.contiguous(), self.mesh, [self.placement], shape=shape, stride=stride)
        return spread.full_tensor()


class ShardedTransformer(Transformer):
    """This is what `shard_prefill` turns a `Transformer` into. Its hook points see the rank's own tokens."""

    mesh: DeviceMesh

    @torch.no_grad()
    def forward(
        self, input_ids: Int[Tensor, "batch pos"], attention_mask: Int[Tensor, "batch pos"] | None = None
    ) -> Float[Tensor, "batch pos vocab"]:
        """Return the logits of all positions on every rank, without gradients. AttnRes runs in two phases."""
        _require_same_on_all_ranks(self.mesh, {"input_ids": input_ids, "attention_mask": attention_mask})
        check_ids(self, input_ids, None)  # or only the rank that holds a bad id would fail, and the others would wait
        return self.head(self.features(input_ids, attention_mask, self.scheme.for_inference()))

    def generate(self, input_ids: Tensor, max_new_tokens: int = 32, **options: Any) -> Tensor:
        """Continue the prompts as `Transformer.generate` does. Tokens are drawn with the first rank's generator."""
        shared = {name: value for name, value in options.items() if name not in ("generator", "on_logits")}
        _require_same_on_all_ranks(self.mesh, {"input_ids": input_ids, "max_new_tokens": max_new_tokens, **shared})
        return super().generate(input_ids, max_new_tokens, **options)

    def features(
        self, input_ids: Tensor, attention_mask: Tensor | None, scheme: Scheme, cache: KVCache | None = None
    ) -> Float[Tensor, "batch pos d"]:
        """Return what the head reads, as `Transformer.features` does. The scheme sees this rank's tokens only."""
        split = TokenSplit(self.mesh, input_ids.shape[1])
        embedding = self.hook_embed(self.embed(split.own_ids(input_ids)))
        state = scheme.start(embedding)
        # Attention needs the positions of all tokens. Of their embeddings, only the number and the dtype matter.
        positions = Positions.of(self.config, embedding.new_empty(*input_ids.shape, 0), attention_mask, cache)
        layers: Any = self.layers
        for layer in layers:
            for sublayer in (layer.attn, layer.mlp):
                normed, state = sublayer.read(state, scheme)
                output = split.own_part(sublayer.fn(split.gather(normed), positions))
                state = scheme.write(state, sublayer.hook_out(output), sublayer.index)
        features, _ = self.final.read(state, scheme)
        return split.gather(features)

    def _next_tokens(self, logits: Tensor, temperature: float, generator: torch.Generator | None) -> Tensor:
        """Take the first rank's choice, since the ranks' random numbers may differ."""
        tokens = super()._next_tokens(logits, temperature, generator).contiguous()
        dist.broadcast(tokens, group=self.mesh.get_group(), group_src=0)
        return tokens

    def state_dict(self, *_args: Any, **_options: Any) -> NoReturn:
        """Refuse, since the rows of the fused matrices are in another order, which would load as another model."""
        raise InputError("A sharded model is for inference only. Save it before you call shard_prefill.")

    def lens_wiring(self) -> NoReturn:
        """Refuse, since each rank's hook points see only a part of the tokens."""
        raise InputError("A sharded model is for inference only. Measure it before you call shard_prefill.")
