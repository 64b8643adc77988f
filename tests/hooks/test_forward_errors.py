"""Input that does not fit a model which states neither its context nor its vocabulary."""

import pytest
import torch
from oracles import hooks_on
from torch import nn

import attnres_lens as al

VOCABULARY, CONTEXT, WIDTH = 20, 40, 32


class Plain(nn.Module):
    def __init__(self, positions):
        super().__init__()
        self.positions = positions
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(4))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        length = ids.shape[1]
        assert self.positions != "checked" or length <= CONTEXT, "too long"
        assert self.positions != "picky" or length % 4 == 0, "a multiple of 4, please"
        assert self.positions != "unready", "call prepare first"
        if self.positions == "broken":
            raise RuntimeError("a fault of its own")
        h = self.wte(ids) + (self.wpe.weight[:length] if self.positions == "cut" else self.wpe(torch.arange(length)))
        for block in self.blocks:
            h = h + block(h)
        return self.head(self.norm(h))


@pytest.mark.parametrize("measure", [al.capture, al.ablate])
@pytest.mark.parametrize(
    ("positions", "ids", "message"),
    [
        ("table", [1, 2, 3, 25], "row 25 of wte, which has 20"),
        ("table", [1, 2] * 25, "row 49 of wpe, which has 40"),
        ("cut", [1, 2] * 25, r"fails on 50 tokens, at test_forward_errors.py:\d+ \(RuntimeError"),
        ("checked", [1, 2] * 25, "fails on 50 tokens.*too long"),
    ],
)
def test_the_error_names_what_does_not_fit(measure, positions, ids, message):
    model = Plain(positions)
    with pytest.raises(al.InputError, match=message):
        measure(model, ids)
    assert not hooks_on(model)
    assert al.capture(model, [1, 2, 3, 19] * 5).sizes["source"] == 5


def test_a_models_other_faults_are_left_as_they_are():
    with pytest.raises(RuntimeError, match="a fault of its own"):
        al.capture(Plain("broken"), [1, 2, 3])


@pytest.mark.parametrize(("positions", "message"), [("picky", "multiple of 4"), ("unready", "call prepare")])
def test_an_assertion_that_a_short_input_fails_too_is_not_blamed_on_the_context(positions, message):
    with pytest.raises(AssertionError, match=message):
        al.capture(Plain(positions), [1, 2, 3] * 3)
