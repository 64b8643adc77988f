"""`spikes=True` on several ranks: in each layout, and with a bad batch on one rank."""

from contextlib import nullcontext, suppress
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from oracles import next_token_loss, ours
from torch.distributed.fsdp import fully_shard

import attnres_lens as al
from workers import layouts
from workers.forking import run_cases
from workers.splittable import weights_of

FAULT = 30
LAYOUTS = (
    "interleaved",
    "tensor",
    "sequence",
    "context",
    "experts with their own tokens",
    "experts with the same tokens",
    "hsdp",
    "pipeline and fsdp2",
    "pipeline and averaging by hand",
    "fsdp1",
)


def in_layout(name, path):
    with patch.dict(layouts.OPTIONS, spikes=True, every=2):
        return layouts.is_unchanged_by_recording(*layouts.LAYOUTS[name], path)


def batch(step):
    """Four rows that count upwards. At `FAULT` the last is something else."""
    starts = torch.randint(8, (4, 1), generator=torch.Generator().manual_seed(step))
    ids = (starts + torch.arange(12)) % 8 + ord("a")
    if step == FAULT:
        ids[3] = torch.tensor(list(b"#not a text!"))
    return ids


def train(how, path, fails_at=None):
    model = ours(n_layers=1, d_model=32)
    model = fully_shard(model) if how == "fsdp" else torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
    with al.Recorder(model, path, spikes=True, tokens=16) if path else nullcontext() as rec:
        for step in range(FAULT + 5):
            with suppress(KeyError), rec.step(step) if rec else nullcontext():
                loss = next_token_loss(model, batch(step).chunk(2)[dist.get_rank()])
                loss.backward()
                if rec:
                    rec.log(step, loss=loss)
                if step == fails_at and dist.get_rank() == 1:
                    raise KeyError
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model)


def bad_batch(how, path, **options):
    return torch.equal(train(how, path, **options), train(how, None))


CASES = {name: (layouts.n_ranks_of(layouts.LAYOUTS[name][0]), partial(in_layout, name)) for name in LAYOUTS} | {
    "bad batch under ddp": (2, partial(bad_batch, "ddp", fails_at=5)),
    "bad batch under fsdp": (2, partial(bad_batch, "fsdp")),
}

if __name__ == "__main__":
    layouts.whole_wiring()
    run_cases(CASES)
