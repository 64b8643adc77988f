"""Loops drawn at random: the weights are those of the unwatched loop, and each record is that of the plain one."""

import copy
import tempfile
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_same_record, assert_same_weights, gpt2, grad_norm, hooks_on, tokens

import attnres_lens as al

ROWS, LENGTH = 4, 6
PROBE = tokens(2, 5, seed=9)
STEPS = st.fixed_dictionaries(
    {
        "split": st.sampled_from([[4], [1, 3], [2, 1, 1]]),
        "lengths": st.lists(st.integers(2, LENGTH), min_size=ROWS, max_size=ROWS),
        "mask": st.sampled_from(["rows", "square", "step"]),
        "fails": st.sampled_from([None, "in forward", "in the loss", "in backward", "after backward"]),
        "then": st.sampled_from(["retry inside", "retry outside", "skip"]),
        "evaluates": st.booleans(),
    }
)


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def batch_of(step, plan):
    return tokens(ROWS, LENGTH, seed=step), torch.arange(LENGTH) < torch.tensor(plan["lengths"])[:, None]


def accumulate(model, ids, real, plan):
    masks = {"rows": real, "square": torch.ones(LENGTH, LENGTH).tril().bool() & real[:, None, None], "step": None}
    for rows in torch.arange(ROWS).split(plan["split"]):
        mask = masks[plan["mask"]]
        labels = ids.masked_fill(~real, -100)[rows]
        loss = model(ids[rows], attention_mask=None if mask is None else mask[rows], labels=labels).loss
        (loss * real[rows, 1:].sum() / real[:, 1:].sum()).backward()


def fail(model, ids, where):
    with model.transformer.ln_f.register_forward_hook(out_of_memory) if where == "in forward" else nullcontext():
        loss = model(ids, labels=ids).loss
    if where != "in the loss":
        with model.transformer.wpe.weight.register_hook(out_of_memory) if where == "in backward" else nullcontext():
            loss.backward()
    out_of_memory()


def run(plans, reentrant, path=None, **options):
    """Return the trained model, and a copy of it with its gradient at each step that was completed."""
    model, completed = gpt2(n_layer=1).train(), {}
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with al.Recorder(model, path, every=1, **options) if path else nullcontext() as rec:
        for step, plan in enumerate(plans):
            ids, real = batch_of(step, plan)
            framing = {"mask": real} if plan["mask"] == "step" else {}
            if plan["fails"] and plan["then"] != "retry inside":
                with suppress(torch.OutOfMemoryError), rec.step(step, **framing) if rec else nullcontext():
                    fail(model, ids, plan["fails"])
                optimizer.zero_grad()
                if plan["then"] == "skip":
                    continue
            with rec.step(step, **framing) if rec else nullcontext():
                if plan["fails"] and plan["then"] == "retry inside":
                    with suppress(torch.OutOfMemoryError):
                        fail(model, ids, plan["fails"])
                    optimizer.zero_grad()
                if plan["evaluates"]:
                    model.eval()(PROBE)
                    model.train()
                accumulate(model, ids, real, plan)
            completed[step] = copy.deepcopy(model.state_dict()), grad_norm(model)
            optimizer.step()
            optimizer.zero_grad()
    return model, completed


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.lists(STEPS, min_size=2, max_size=3),
    st.sampled_from([None, False, True]),
    st.sampled_from([{}, {"replay": True}, {"probe": PROBE}]),
)
def test_any_loop_trains_as_it_would_and_is_recorded_as_the_plain_one(plans, reentrant, options):
    twin, completed = run(plans, reentrant)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Step \d is not recorded", al.LensWarning)
        model, _ = run(plans, reentrant, Path(folder, "run.zarr"), **options)
        stored = al.open_run(Path(folder, "run.zarr")).load()
    assert_same_weights(model, twin)
    assert len(hooks_on(model)) == len(hooks_on(twin))

    # After a retry inside the step, nobody can say which rows of the step's own mask belong to which pass.
    unknowable = {
        step
        for step, plan in enumerate(plans)
        if plan["fails"] and (plan["then"], plan["mask"]) == ("retry inside", "step") and "probe" not in options
    }
    recorded = sorted(completed.keys() - unknowable)
    assert stored.attrs.get("missing_steps", []) == [step for step in range(len(plans)) if step not in recorded]
    plain = gpt2(n_layer=1)
    for step in recorded:
        weights, norm = completed[step]
        plain.load_state_dict(weights)
        ids, real = batch_of(step, plans[step])
        actual = stored["depth"].to_dataset().sel(step=step)
        assert_same_record(actual, al.capture(plain, options.get("probe", {"input_ids": ids, "attention_mask": real})))
        assert actual["train_model_grad_norm"] == pytest.approx(norm, rel=1e-5)
