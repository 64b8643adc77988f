"""Trainings in which some rank fails, or in which the recorder is given a layout that it must refuse."""

import time
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import attnres_lens as al
from attnres_lens.store import RunWriter
from workers.forking import run_cases
from workers.layouts import LAYOUTS, Training, mesh_of, split_tensors
from workers.splittable import Splittable, batch_of, loss_of, whole_wiring


def sharded():
    model = Splittable()
    for unit in [*model.layers.values(), model]:
        fully_shard(unit)
    return model


def backward(model, step):
    """Step n has n + 1 rows of 8 tokens on each rank, so that a record shows which steps it was made of."""
    ids, targets, _ = batch_of(10 * step + dist.get_rank())
    loss_of(model(ids[: step + 1]), targets[: step + 1]).backward()


def train(model, rec, steps=range(3), after_backward=lambda step: None, **options):
    for step in steps:
        with suppress(FloatingPointError), rec.step(step, **options):
            backward(model, step)
            after_backward(step)
        dist.barrier()  # as a loop's own collectives between steps do
        model.zero_grad()


def raises_in_a_step(rank, step, background, path):
    def fail(now):
        if (dist.get_rank(), now) == (rank, step):
            raise FloatingPointError

    model = sharded()
    with al.Recorder(model, path, every=1, background=background, wiring=whole_wiring()) as rec:
        train(model, rec, after_backward=fail)


def all_try_again(path):
    model, failures = sharded(), [FloatingPointError]

    def fail_once(_step):
        if failures:
            raise failures.pop()

    with al.Recorder(model, path, every=1, wiring=whole_wiring()) as rec:
        train(model, rec, steps=[0, 0, 1, 2], after_backward=fail_once)


def one_tries_again(path):
    model = sharded()
    with al.Recorder(model, path, every=1, wiring=whole_wiring()) as rec:
        if dist.get_rank():
            with suppress(FloatingPointError), rec.step(0):
                raise FloatingPointError
        train(model, rec)


def fails_in_discovery(error, path, **options):
    # An iterator, since the recorder puts a hook's lists back as they were after a pass of its own.
    model, failures = sharded(), iter([error] * dist.get_rank())

    def fail_once(module, _args):
        for failure in () if module.training else failures:
            raise failure

    model.norm.register_forward_pre_hook(fail_once)
    with al.Recorder(model, path, every=1, **options) as rec:
        train(model, rec)


def one_rank_forces(path):
    model = sharded()
    with al.Recorder(model, path, every=7, wiring=whole_wiring()) as rec:
        train(model, rec, steps=range(8), force=dist.get_rank() == 1)


def one_stage_forces(path):
    training = Training(*LAYOUTS["gpipe"])
    with al.Recorder(training.modules, path, every=2, mesh=training.mesh, wiring=whole_wiring()) as rec:
        for step in range(3):
            with rec.step(step, force=dist.get_rank() == 1):
                training.passes(step)
            training.modules[0].zero_grad()


def a_stage_fails_to_measure(path):
    training = Training(*LAYOUTS["interleaved"])
    with al.Recorder(training.modules, path, every=1, mesh=training.mesh, wiring=whole_wiring()) as rec:
        for step in range(3):
            mask = torch.ones(2 if step == 1 else 8, 8)  # too few rows, which the first stage finds out midway
            with rec.step(step, mask=mask):
                training.passes(step)
            for stage in training.modules:
                stage.zero_grad()


def one_rank_stops_recording(path):
    model = sharded()
    with al.Recorder(model, path, every=1, wiring=whole_wiring()) as rec:
        train(model, rec, steps=[0])
        if dist.get_rank() == 0:
            train(model, rec, steps=[1, 2])
    for step in [1, 2] * dist.get_rank():
        backward(model, step)
        dist.barrier()


def group_is_destroyed_first(path):
    model, commit = sharded(), RunWriter.commit
    rec = al.Recorder(model, path, every=1, wiring=whole_wiring())
    with patch.object(RunWriter, "commit", lambda writer: (time.sleep(0.3), commit(writer))):
        train(model, rec)
        dist.destroy_process_group()
        rec.close()


def same_tokens_on_shards_made_by_hand(path):
    training = Training(*LAYOUTS["experts with the same tokens"])
    with al.Recorder(training.modules[0], path, wiring=whole_wiring()) as rec, rec.step(0):
        training.passes(0)


def gradients_are_not_averaged(path):
    model = Splittable()
    with al.Recorder(model, path, every=1, wiring=whole_wiring()) as rec:
        train(model, rec)


def refusal(action, *args, **options):
    try:
        action(*args, **options)
    except al.LensError as error:
        return str(error)


def refusals(path):
    split, stage = Splittable(), Training(*LAYOUTS["gpipe"]).modules[0]
    split_tensors(split, mesh_of(tp=2), sequence=False)
    flat = FullyShardedDataParallel(Splittable(), device_id=torch.device("cpu"))
    pipeline, ids = mesh_of(pp=2), batch_of(0)[0]
    return {
        "tensor without mesh": refusal(al.Recorder, split, path),
        "tensor on a mesh that says otherwise": refusal(al.Recorder, split, path, mesh=mesh_of(model=2)),
        "stage without mesh": refusal(al.Recorder, stage, path, wiring=whole_wiring()),
        "stages without mesh": refusal(al.Recorder, [stage, stage], path, wiring=whole_wiring()),
        "stage without wiring": refusal(al.Recorder, [stage], path, mesh=pipeline),
        "whole model as a stage": refusal(al.Recorder, [Splittable()], path, mesh=pipeline, wiring=whole_wiring()),
        "probe under tensor": refusal(al.Recorder, split, path, mesh=mesh_of(tp=2), probe=ids),
        "replay under tensor": refusal(al.Recorder, split, path, mesh=mesh_of(tp=2), replay=True),
        "probe under fsdp1": refusal(al.Recorder, flat, path, probe=ids),
        "other steps": refusal(al.Recorder, Splittable(), path, every=1 + dist.get_rank()),
    }


CASES = {
    "refusals": (2, refusals),
    "a rank raises in the first step": (2, partial(raises_in_a_step, 1, 0, True)),
    "the writer raises": (2, partial(raises_in_a_step, 0, 1, True)),
    "a rank raises while others wait": (2, partial(raises_in_a_step, 1, 1, False)),
    "a far rank raises": (4, partial(raises_in_a_step, 3, 1, True)),
    "one tries again": (2, one_tries_again),
    "all try again": (2, all_try_again),
    "out of memory in discovery": (2, partial(fails_in_discovery, torch.OutOfMemoryError("planted"))),
    "out of memory before a probe": (2, partial(fails_in_discovery, MemoryError("planted"), probe=batch_of(0)[0])),
    "a lasting fault in discovery": (2, partial(refusal, fails_in_discovery, KeyError("planted"))),
    "one rank forces": (2, one_rank_forces),
    "one stage forces": (2, one_stage_forces),
    "a stage fails to measure": (2, a_stage_fails_to_measure),
    "one rank stops recording": (2, one_rank_stops_recording),
    "shards made by hand": (2, same_tokens_on_shards_made_by_hand),
    "gradients are not averaged": (2, gradients_are_not_averaged),
    "the group is destroyed first": (2, group_is_destroyed_first),
}

if __name__ == "__main__":
    whole_wiring()
    run_cases(CASES)
