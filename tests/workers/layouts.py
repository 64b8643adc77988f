"""Each parallel layout trains without the recorder and with it, and leaves its run."""

from contextlib import nullcontext
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp

import attnres_lens as al
from attnres_lens.hooks.core.sharding import local
from attnres_lens.models import ModelConfig, Transformer
from attnres_lens.pipeline import Pipeline
from workers.forking import run_cases
from workers.splittable import (
    MLP,
    N_LAYERS,
    N_STEPS,
    OPTIONS,
    Attention,
    Experts,
    Splittable,
    Sublayer,
    batch_of,
    loss_of,
    weights_of,
    whole_wiring,
)

N_MICRO_BATCHES = 4

#: The mesh's dimensions, and how the model is split over them.
LAYOUTS = {
    "gpipe": ({"pp": 2}, {"schedule": "GPipe"}),
    "1f1b, joined along the sequence": ({"pp": 2}, {"schedule": "1F1B", "joined": True}),
    "interleaved": ({"pp": 2}, {"schedule": "Interleaved1F1B", "cuts": [0, 2, 4, 7, 8]}),
    "zero bubble": ({"pp": 2}, {"schedule": "InterleavedZeroBubble", "cuts": [0, 2, 4, 7, 8]}),
    "zero bubble in a V": ({"pp": 2}, {"schedule": "ZBVZeroBubble", "cuts": [0, 2, 4, 7, 8]}),
    "stages without layers": ({"pp": 4}, {"schedule": "1F1B", "cuts": [0, 0, 4, 8, 8]}),
    "tensor": ({"tp": 2}, {}),
    "sequence": ({"tp": 2}, {"sequence": True}),
    "context": ({"cp": 2}, {}),
    "context, head and tail": ({"cp": 2}, {"head_and_tail": True}),
    "experts with their own tokens": ({"ep": 2}, {}),
    "experts with the same tokens": ({"ep": 2}, {"same_tokens": True}),
    "fsdp2 that sums": ({"dp": 2}, {"sums": True}),
    "hsdp": ({"replicate": 2, "dp": 2}, {}),
    "fsdp2 and sequence": ({"dp": 2, "tp": 2}, {"sequence": True}),
    "fsdp2 and context": ({"dp": 2, "cp": 2}, {"head_and_tail": True}),
    "context and tensor": ({"cp": 2, "tp": 2}, {}),
    "pipeline and fsdp2": ({"pp": 2, "dp": 2}, {"schedule": "Interleaved1F1B", "cuts": [0, 2, 4, 7, 8]}),
    "pipeline and averaging by hand": ({"dp": 2, "pp": 2}, {"schedule": "1F1B", "by_hand": True}),
    "pipeline and sequence": ({"pp": 2, "tp": 2}, {"schedule": "1F1B", "sequence": True, "joined": True}),
    "pipeline and context": ({"pp": 2, "cp": 2}, {"schedule": "GPipe"}),
    "pipeline and experts": ({"pp": 2, "ep": 2}, {"schedule": "GPipe"}),
    "fsdp1": ({"dp": 2}, {"fsdp1": {}}),
    "fsdp1 with original parameters": ({"dp": 2}, {"fsdp1": {"use_orig_params": True}}),
    "fsdp1 without sharding": ({"dp": 2}, {"fsdp1": {"sharding_strategy": ShardingStrategy.NO_SHARD}}),
}


@cache
def mesh_of(**dims):
    return init_device_mesh("cpu", tuple(dims.values()), mesh_dim_names=tuple(dims))


def split_tensors(model, mesh, sequence):
    """With `sequence`, the stream is split along its positions between the sublayers."""
    stream = Shard(1) if sequence else Replicate()
    plan = {}
    if model.embed is not None:
        plan["embed"] = tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=stream)
    if model.head is not None:
        plan["head"] = tp.ColwiseParallel(input_layouts=stream, output_layouts=Replicate())
    for path, module in model.named_modules():
        if isinstance(module, Attention | MLP):
            *inner, outer = (f"{path}.{name}" for name, _ in module.named_children())
            plan |= {name: tp.ColwiseParallel(input_layouts=stream) for name in inner}
            plan[outer] = tp.RowwiseParallel(output_layouts=stream)
        elif sequence and isinstance(module, nn.RMSNorm):
            plan[path] = tp.SequenceParallel(use_local_output=True)
    tp.parallelize_module(model, mesh, plan)


def split_experts(model, mesh, same_tokens):
    for experts in (module for module in model.modules() if isinstance(module, Experts)):
        for name, weight in list(experts.named_parameters()):
            shard = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            setattr(experts, name, nn.Parameter(shard.to_local() if same_tokens else shard))
        experts.group = mesh.get_group() if same_tokens else None


class Training:
    """One rank's part in a layout."""

    def __init__(self, dims, how):
        self.mesh, self.dims, self.how = mesh_of(**dims), dims, how
        whole = Splittable(how.get("joined", False))
        self.modules, self.schedule = [whole], None
        if "pp" in dims:
            n_ranks, rank = dims["pp"], self.mesh["pp"].get_local_rank()
            cuts = how.get("cuts", [0, N_LAYERS, 2 * N_LAYERS])
            last = len(cuts) - 2
            self.numbers = [rank, last - rank] if "ZBV" in how["schedule"] else range(rank, last + 1, n_ranks)
            self.modules = [whole.stage(cuts[n], cuts[n + 1], n == 0, n == last) for n in self.numbers]
        self.modules = [self.split(module) for module in self.modules]
        if "pp" in dims:
            group, device = self.mesh["pp"].get_group(), torch.device("cpu")
            pairs = zip(self.modules, self.numbers, strict=True)
            stages = [pipelining.PipelineStage(stage, n, last + 1, device, group=group) for stage, n in pairs]
            kind = getattr(pipelining, f"Schedule{how['schedule']}")
            self.schedule = kind(stages if len(stages) > 1 else stages[0], N_MICRO_BATCHES, loss_fn=loss_of)
        self.weights = [weight for module in self.modules for weight in module.parameters()]

    def split(self, model):
        mesh, dims, how = self.mesh, self.dims, self.how
        if "fsdp1" in how:
            policy = ModuleWrapPolicy({Sublayer})
            return FullyShardedDataParallel(
                model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **how["fsdp1"]
            )
        if "tp" in dims:
            split_tensors(model, mesh["tp"], how.get("sequence"))
        if "ep" in dims:
            split_experts(model, mesh["ep"], how.get("same_tokens"))
        for attention in (module for module in model.modules() if "cp" in dims and isinstance(module, Attention)):
            attention.context_group = mesh["cp"].get_group()
        sharded_over = tuple(name for name in ("replicate", "dp", "cp") if name in dims)
        if sharded_over and not how.get("by_hand"):
            for unit in [*model.layers.values(), model]:
                fully_shard(unit, mesh=mesh[sharded_over])
                if how.get("sums"):
                    unit.set_gradient_divide_factor(1.0)
                    unit.set_force_sum_reduction_for_comms(True)
        return model

    def own_part(self, tensor):
        for name in self.dims:
            size, index = self.dims[name], self.mesh[name].get_local_rank()
            if name == "cp" and self.how.get("head_and_tail"):
                chunks = tensor.chunk(2 * size, dim=1)
                tensor = torch.cat([chunks[index], chunks[-1 - index]], dim=1)
            elif name == "cp":
                tensor = tensor.chunk(size, dim=1)[index]
            elif name not in ("pp", "tp") and not self.how.get("same_tokens"):
                tensor = tensor.chunk(size)[index]
        return tensor.contiguous()

    def passes(self, step):
        ids, targets, others = batch_of(step)
        ids, targets = self.own_part(ids), self.own_part(targets)
        others = {name: self.own_part(tensor) for name, tensor in others.items()}
        if self.schedule is not None:
            self.schedule.step(*([ids] if 0 in self.numbers else []), target=targets, return_outputs=False, **others)
        else:
            divisor = 2 * (self.dims["dp"] if self.how.get("sums") else 1)
            for rows in torch.arange(len(ids)).chunk(2):
                logits = self.modules[0](ids[rows], **{name: tensor[rows] for name, tensor in others.items()})
                (loss_of(logits, targets[rows]) / divisor).backward()
        self.reduce_by_hand()

    def reduce_by_hand(self):
        """What no wrapper reduces, the loop does after its backward passes."""
        named = [pair for module in self.modules for pair in module.named_parameters()]
        for name, weight in named:
            is_expert = weight.ndim == 3
            if self.how.get("sequence") and (is_expert or name.endswith("query")):
                dist.all_reduce(local(weight.grad), group=self.mesh["tp"].get_group())
            if self.how.get("by_hand"):
                dist.all_reduce(weight.grad.div_(self.dims["dp"]), group=self.mesh["dp"].get_group())
            if "ep" in self.dims and not self.how.get("same_tokens"):
                weight.grad.div_(self.dims["ep"])
                if not is_expert:
                    dist.all_reduce(weight.grad, group=self.mesh["ep"].get_group())

    def recorder(self, path):
        # Discovery takes most of a case's time, so combinations of what it has met alone go without.
        wiring = whole_wiring() if self.schedule is not None or len(self.dims) > 1 else None
        mesh = None if "fsdp1" in self.how else self.mesh
        is_inner = self.how.get("fsdp1", {}).get("use_orig_params")  # as a trainer hands it to its callbacks
        return al.Recorder(
            self.modules[0].module if is_inner else self.modules, path, mesh=mesh, wiring=wiring, **OPTIONS
        )

    def run(self, path=None):
        optimizer = torch.optim.SGD(self.weights, lr=0.1, foreach=False)
        with self.recorder(path) if path else nullcontext() as rec:
            for step in range(N_STEPS):
                with rec.step(step) if rec else nullcontext():
                    self.passes(step)
                optimizer.step()
                optimizer.zero_grad()
        return weights_of(*self.modules)


def is_unchanged_by_recording(dims, how, path):
    return torch.equal(Training(dims, how).run(path), Training(dims, how).run())


def our_model():
    torch.manual_seed(0)
    model = Transformer(ModelConfig(residual="block", block_size=3, n_layers=4, d_model=32))
    for weight in model.parameters():
        nn.init.normal_(weight, mean=float(weight.ndim == 1 and bool(weight.all())), std=0.15)
    return model


def our_steps():
    """Two batches whose gradients add up to one step's."""
    return [batch_of(step)[:2] for step in range(2)]


def our_pipeline(path):
    watched, unwatched = Pipeline(our_model()), Pipeline(our_model())
    with al.Recorder(watched.stages, path, tokens=20, mesh=watched.mesh, wiring=watched.wiring) as rec, rec.step(0):
        for batch in our_steps():
            watched.step(*batch)
    for batch in our_steps():
        unwatched.step(*batch)
    pairs = zip(watched.parameters(), unwatched.parameters(), strict=True)
    return all(torch.equal(one.grad, other.grad) for one, other in pairs)


def many_tokens():
    torch.manual_seed(0)
    model = Transformer(ModelConfig(residual="full", n_layers=1, d_model=16, n_heads=1, vocab_size=64))
    for reader in model.scheme.readers:
        nn.init.normal_(reader.query)
    return model, torch.randint(64, (9000, 8))


def records_many_tokens(path):
    model, ids = many_tokens()
    with al.Recorder(model, path, grads=False) as rec, rec.step(0):
        model(ids.chunk(2)[dist.get_rank()])
    return True


def n_ranks_of(dims):
    return int(torch.tensor(list(dims.values())).prod())


CASES = {
    name: (n_ranks_of(dims), partial(is_unchanged_by_recording, dims, how)) for name, (dims, how) in LAYOUTS.items()
}
CASES |= {"our pipeline": (2, our_pipeline), "many tokens": (2, records_many_tokens)}

if __name__ == "__main__":
    whole_wiring()
    run_cases(CASES)
