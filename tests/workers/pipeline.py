"""Run under torchrun: pipelines of several layouts, each leaving its loss, gradients and bytes sent in a folder."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from oracles import ours, tokens

import attnres_lens as al
from attnres_lens.pipeline import Pipeline

BATCH, LENGTH, WIDTH = 8, 5, 16

#: Layers, block size, stages per rank, micro-batches.
LAYOUTS = {
    "whole blocks": (8, 2, 2, 4),
    "split blocks": (8, 3, 2, 2),
    "one block": (4, 8, 2, 4),
    "full, uneven": (7, 1, 3, 8),
}


def model_of(layout, seed=0):
    n_layers, size, _, _ = LAYOUTS[layout]
    return ours("full" if size == 1 else "block", seed, block_size=size, n_layers=n_layers, d_model=WIDTH).double()


def batch(step):
    ids = tokens(BATCH, LENGTH + 1, seed=step)
    return ids[:, :-1], ids[:, 1:]


def refusal(pipeline, ids, targets):
    try:
        pipeline.step(ids, targets)
    except al.InputError as error:
        return str(error)


def run(layout, cache, sent):
    """One update, then two steps whose gradients add up. Bytes are the last step's: the first also sends shapes."""
    _, _, stages, microbatches = LAYOUTS[layout]
    pipeline = Pipeline(model_of(layout), stages_per_rank=stages, microbatches=microbatches, cache=cache)
    optimizer = torch.optim.SGD(pipeline.parameters(), lr=0.5)
    losses = [pipeline.step(*batch(0))]
    norm = pipeline.clip_grad_norm_(0.1)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(pipeline.step(*batch(1)))
    sent.clear()
    losses.append(pipeline.step(*batch(2)))
    found = {"losses": losses, "norm": norm, "bytes": sum(sent), "hand_overs": pipeline.hand_overs}
    whole = model_of(layout, seed=1)
    pipeline.gather(whole)
    ids, targets = batch(0)
    refusals = [refusal(pipeline, ids[:, 1:], targets[:, 1:]), refusal(pipeline, ids, -targets)]
    grads = {name: parameter.grad for name, parameter in pipeline.named_parameters()}
    return found | {"grads": grads, "weights": whole.state_dict(), "refusals": refusals}


if __name__ == "__main__":
    warnings.simplefilter("error")
    dist.init_process_group("gloo")
    sent, send = [], dist.ProcessGroup.send

    def counting(group, tensors, *arguments):
        sent.extend(tensor.nbytes for tensor in tensors)
        return send(group, tensors, *arguments)

    dist.ProcessGroup.send = counting
    results = {(layout, cache): run(layout, cache, sent) for layout in LAYOUTS for cache in (False, True)}
    torch.save(results, Path(sys.argv[1]) / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()
