"""Run by torchrun on two gloo processes. Each case trains with and without the recorder, and leaves its run."""

import json
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from oracles import gpt2, next_token_loss, ours, tokens
from torch.distributed.fsdp import fully_shard

import attnres_lens as al
from attnres_lens.hooks.recording.step_watcher import StepWatcher
from attnres_lens.store import root

MODELS = {"ours": ours, "gpt2": gpt2}
PROBE = tokens(2, 6, seed=7)
CASES = {"live": {}, "probe": {"probe": PROBE}, "thread": {"background": True}, "replay": {"replay": True}}


def wrap(model, how):
    if how == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    if how == "fsdp":
        for layer in model.layers if hasattr(model, "layers") else model.transformer.h:
            fully_shard(layer)
        fully_shard(model)
    return model


def train(name, how, path, **options):
    """Three steps on eight sequences, as two micro-batches per process, of which only the last is synced."""
    model = wrap(MODELS[name](), how)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options |= {"tokens": 20, "per_token": True, "statistics": {"l1": lambda v: v.abs().mean(-1)}}
    with al.Recorder(model, path, every=1, **options) if path else nullcontext() as rec:
        for step in range(3):
            batch = tokens(8, 6, seed=step)
            parts = (batch.chunk(2)[dist.get_rank()] if how else batch).chunk(2)
            if how == "fsdp":
                model.set_requires_gradient_sync(False)
            with rec.step(step) if rec else nullcontext():
                for index, part in enumerate(parts):
                    if how == "fsdp" and index:
                        model.set_requires_gradient_sync(True)
                    with model.no_sync() if how == "ddp" and not index else nullcontext():
                        (next_token_loss(model, part) / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
    return torch.cat(
        [(weight.full_tensor() if how == "fsdp" else weight).detach().flatten() for weight in model.parameters()]
    )


def main(folder):
    dist.init_process_group("gloo")
    results = {}
    for name in MODELS:
        for how in ("ddp", "fsdp"):
            expected = train(name, how, None)
            for case, options in CASES.items():
                weights = train(name, how, folder / f"{name}-{how}-{case}.zarr", **options)
                results[f"{name}-{how}-{case}"] = torch.equal(weights, expected)
            results[f"{name}-{how}-no-grads"] = torch.equal(
                train(name, how, folder / f"{name}-{how}.zarr", probe=PROBE, grads=False), expected
            )

    try:
        train("ours", "ddp", folder / "ours-ddp-live.zarr")
    except al.OccupiedError:
        results["refused"] = True

    def failing(function, calls):
        count = iter(range(99))

        def wrapper(*args):
            if next(count) in calls:
                raise OSError(28, "No space left on device")
            return function(*args)

        return wrapper

    expected = train("ours", "ddp", None)
    with warnings.catch_warnings(record=True) as caught:
        commit, read = root.commit, StepWatcher.report
        root.commit = failing(commit, range(2, 99))
        results["writer fails"] = torch.equal(train("ours", "ddp", folder / "writer-fails.zarr"), expected)
        root.commit, StepWatcher.report = commit, failing(read, [1] if dist.get_rank() else [])
        results["rank fails"] = torch.equal(train("ours", "ddp", folder / "rank-fails.zarr"), expected)
    results["warnings"] = [str(warning.message) for warning in caught if warning.category is al.LensWarning]
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
