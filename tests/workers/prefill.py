"""Sharded prefill on two and four gloo ranks. Each case saves what it computed, for the test to compare."""

import pytest
import torch
import torch.distributed as dist
from oracles import VARIANTS, ours, tokens
from torch.distributed.device_mesh import init_device_mesh

import attnres_lens as al
from attnres_lens.models import save_checkpoint, shard_prefill
from attnres_lens.models.schemes.two_phase import TwoPhase
from workers.forking import run_cases

NEW_TOKENS = 2
#: By the number of ranks: a prompt's length, and the chunk size. Of 5 tokens, the last of four ranks would get none.
PROMPTS = {
    2: [(8, 1024), (7, 1024), (1, 1024), (2, 1024), (13, 4), (11, 5), (3, 1)],
    4: [(7, 1024), (3, 1024), (5, 1024), (13, 7)],
}
LONG = 256


def model_of(variant="block", seed=0, **config):
    return ours(seed=seed, n_heads=4, **VARIANTS[variant] | config).double()


def padded_prompts():
    return tokens(3, 9), (torch.arange(9) >= torch.tensor([[0], [6], [8]])).long()


def results_of(model, ids, chunk_size=1024, attention_mask=None, **options):
    """The logits of the prompt and of each new token, and the new tokens."""
    steps = []
    options |= {"chunk_size": chunk_size, "attention_mask": attention_mask, "on_logits": steps.append}
    continued = model.generate(ids, NEW_TOKENS, **options)
    with torch.no_grad():
        return {"prompt": model(ids, attention_mask), "steps": torch.stack(steps), "tokens": continued}


def state_bytes(model, ids, chunk_size):
    """The most bytes in the real storages behind the state of the two phases, at any sublayer of `generate`."""
    sizes, write = [], TwoPhase.write

    def measuring(scheme, *arguments):
        state = write(scheme, *arguments)
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in state}
        sizes.append(sum(storages.values()))
        return state

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TwoPhase, "write", measuring)
        model.generate(ids, 1, chunk_size=chunk_size)
    return max(sizes)


def sharded(variant="block", mesh=None, **config):
    """Each rank starts from other weights, and must end with the first rank's."""
    seed = dist.get_rank() if mesh is None else mesh.get_local_rank()
    return shard_prefill(model_of(variant, seed, **config), mesh)


def saving(case):
    return lambda path: torch.save(case(), path.with_suffix(f".rank{dist.get_rank()}.pt"))


def lengths():
    model, prompts = sharded(), PROMPTS[dist.get_world_size()]
    return {(length, chunk): results_of(model, tokens(2, length), chunk) for length, chunk in prompts}


def schemes():
    return {variant: results_of(sharded(variant), tokens(2, 7), 5) for variant in VARIANTS}


def uses():
    model = sharded(tie_embeddings=True)
    ids, mask = padded_prompts()
    found = {"padded": results_of(model, ids, 4, mask)}
    generator = torch.Generator().manual_seed(dist.get_rank())
    found["sampled"] = results_of(model, ids, temperature=1.0, generator=generator)
    with torch.inference_mode():
        found["inference mode"] = results_of(model, ids)
    found["alpha"] = model.run_with_cache(ids)[1]["final.hook_alpha"]
    with torch.autocast("cpu", torch.bfloat16):
        found["autocast"] = shard_prefill(model_of().float())(ids)
    return found


def two_meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    with pytest.raises(al.InputError, match="one dimension"):
        shard_prefill(model_of(), mesh)
    return results_of(sharded(mesh=mesh["tp"]), tokens(2, 7, seed=mesh["dp"].get_local_rank()))


def memory():
    models = {variant: sharded(variant) for variant in ("block", "full")}
    return {
        (variant, chunk): state_bytes(model, tokens(1, LONG), chunk)
        for variant, model in models.items()
        for chunk in (LONG, LONG // 4)
    }


def refusals(path):
    rank, model, ids = dist.get_rank(), sharded(), tokens()
    attempts = {
        "heads": lambda: shard_prefill(ours(n_heads=3)),
        "mlp": lambda: shard_prefill(ours(d_mlp=33)),
        "configs": lambda: shard_prefill(ours(n_layers=1 + rank)),
        "twice": lambda: shard_prefill(model),
        "prompts": lambda: model.generate(tokens(seed=rank)),
        "chunks": lambda: model.generate(ids, **({"chunk_size": 2} if rank else {})),
        "masks": lambda: model(ids, torch.ones_like(ids) if rank else None),
        "id": lambda: model(torch.tensor([[1, 2, 3, 999]])),
        "saving": lambda: save_checkpoint(model, path),
        "capture": lambda: al.capture(model, ids),
    }
    messages = {}
    for name, attempt in attempts.items():
        with pytest.raises(al.InputError) as refusal:
            attempt()
        messages[name] = str(refusal.value)
    return messages


CASES = {
    "lengths-2": (2, saving(lengths)),
    "lengths-4": (4, saving(lengths)),
    "schemes": (2, saving(schemes)),
    "uses": (2, saving(uses)),
    "two-meshes": (4, saving(two_meshes)),
    "memory": (2, saving(memory)),
    "refusals": (2, refusals),
}

if __name__ == "__main__":
    run_cases(CASES)
