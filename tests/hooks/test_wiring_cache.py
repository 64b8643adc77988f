"""A wiring is searched for once, and again after each change that can change it."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from oracles import gpt2, next_token_loss, tokens
from torch import nn
from zoo.ports import VOCAB, Port, make_port

import attnres_lens as al
from attnres_lens.hooks.discovery.wiring_cache import remembered_wiring

IDS = tokens(vocab=VOCAB)


def searches(model, key=None):
    """Return whether the wiring has to be searched for."""
    fresh = al.Wiring(reads=["norm"], writes=["fn"])
    return remembered_wiring(model, key, lambda: fresh) is fresh


@pytest.mark.parametrize("make", [make_port, gpt2])
def test_training_and_measuring_do_not_start_a_new_search(make):
    model = make()
    assert searches(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    next_token_loss(model.train(), IDS).backward()
    optimizer.step()
    model.eval().requires_grad_(False)
    model.load_state_dict(model.state_dict())
    assert not searches(model)
    assert searches(model, key="encoder") and not searches(model, key="encoder") and not searches(model)


CHANGES = {
    "a module less": lambda port: port.steps.pop(-1),
    "another class": lambda port: setattr(port.last, "norm", nn.LayerNorm(64, bias=False)),
    "a shape": lambda port: setattr(port.head, "weight", nn.Parameter(torch.zeros(3, 64))),
    "a dtype": lambda port: port.bfloat16(),
    "a tie": lambda port: setattr(port.head, "weight", port.wte.weight),
    "a hook": lambda port: port.steps[1].fn.register_forward_hook(lambda *_: None),
    "a block size": lambda port: setattr(port, "block_size", 3),
    "an attribute that was None": lambda port: setattr(port, "fault", "sum"),
    "a forward": lambda port: setattr(port, "forward", partial(Port.forward, port)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_starts_a_new_search(change):
    port = make_port()
    searches(port)
    CHANGES[change](port)
    assert searches(port) and not searches(port)


def test_a_configuration_a_patched_class_and_a_retrofit_count(monkeypatch):
    model = gpt2()
    searches(model)
    model.config.reorder_and_upcast_attn = True
    assert searches(model)
    block = type(model.transformer.h[0])
    monkeypatch.setattr(block, "forward", lambda *args, forward=block.forward, **kwargs: forward(*args, **kwargs))
    assert searches(model)
    handle = al.retrofit(model)
    assert searches(model)
    handle.remove()
    assert searches(model)


def test_a_function_that_takes_the_place_of_a_dead_one_counts():
    port = make_port()
    for _ in range(3):
        vars(port).pop("mix", None)
        port.mix = lambda *_: None
        assert searches(port)


def test_the_model_is_neither_changed_nor_kept_alive():
    port = make_port()
    port.forward = partial(Port.forward, port)
    attributes, size = set(vars(port)), len(pickle.dumps(port))
    searches(port)
    assert (set(vars(port)), len(pickle.dumps(port))) == (attributes, size)
    assert searches(copy.deepcopy(port))
    reference = weakref.ref(port)
    del port
    gc.collect()
    assert reference() is None
