"""What one process records of the training that the workers share among ranks."""

import torch
from oracles import MEASURED, assert_same_record

import attnres_lens as al
from workers.splittable import N_STEPS, OPTIONS, Splittable, batch_of, loss_of

COMPARED = [*MEASURED, "train_grad_norm", "input_l1", "output_l1", "output_grad_l1", "tokens_seen", "step", "overflow"]
PER_TOKEN = ["token_id", "token_sequence", "token_position", "token_alpha"]


def record_alone(path):
    model = Splittable()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with al.Recorder(model, path, **OPTIONS) as rec:
        for step in range(N_STEPS):
            ids, targets, others = batch_of(step)
            with rec.step(step):
                loss_of(model(ids, **others), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
    return al.open_run(path)


def assert_same_run(together, alone, names=COMPARED, rtol=2e-4, atol=2e-6):
    assert_same_record(together["depth"].to_dataset(), alone["depth"].to_dataset(), names, rtol, atol)
    assert_same_record(together["tokens"].to_dataset(), alone["tokens"].to_dataset(), PER_TOKEN, rtol, 10 * atol)
    assert together.attrs["state"] == "finished" and not together.attrs.get("missing_steps")
