"""Pipelines on two real gloo processes, against one process."""

from pathlib import Path

import pytest
import torch
from loops import torchrun
from oracles import next_token_loss, ours
from torch.nn import functional as F
from workers.pipeline import BATCH, LAYOUTS, LENGTH, WIDTH, batch, model_of

import attnres_lens as al
from attnres_lens.pipeline import Pipeline


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    torchrun("-m", "workers.pipeline", folder)
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_loss_and_gradients_are_those_of_one_process(ranks, layout, cache):
    model, losses = model_of(layout), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(3):
        ids, targets = batch(step)
        losses.append(F.cross_entropy(model(ids).transpose(1, 2), targets))
        losses[-1].backward()
        if step == 0:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    first, second = (rank[layout, cache] for rank in ranks)
    exactly = {"rtol": 1e-9, "atol": 1e-13}
    assert not first["grads"].keys() & second["grads"].keys()
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(first["grads"] | second["grads"], grads, **exactly)
    for found in (first, second):
        torch.testing.assert_close([*found["losses"], found["norm"]], [*losses, norm], **exactly)
        torch.testing.assert_close(found["weights"], model.state_dict(), **exactly)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "plain", "cached"),
    [
        # Each stage makes two blocks. Cached: e b1 b2, then b3 b4, then b5 b6.
        ("whole blocks", [3, 5, 7], [3, 2, 2]),
        # Stages of 4 sublayers, blocks of 3; ' is unfinished. Cached: e b1 b2', then b2 b3', then b3 b4.
        ("split blocks", [3, 4, 5], [3, 2, 2]),
        ("one block", [2, 2, 2], [2, 1, 1]),
        # Stages of 1, 1, 1, 1, 1 and 2 layers, and every output is a block.
        ("full, uneven", [3, 5, 7, 9, 11], [3, 2, 2, 2, 2]),
    ],
)
def test_bytes_sent_are_those_counted_by_hand(ranks, layout, plain, cached):
    block = BATCH * LENGTH * WIDTH * 8
    for cache, counts in {False: plain, True: cached}.items():
        # Each hand-over has one rank send blocks, and the other as many gradients.
        assert [rank[layout, cache]["bytes"] for rank in ranks] == [sum(counts) * block] * 2
        assert ranks[0][layout, cache]["hand_overs"] == counts


@pytest.mark.slow
def test_every_rank_refuses_a_batch_that_would_be_misread(ranks):
    for rank in ranks:
        shape, ignored = rank["whole blocks", True]["refusals"]
        assert "fixed the shape" in shape and "cannot be ignored" in ignored


@pytest.mark.parametrize(
    ("config", "message"),
    [({"residual": "standard"}, "block or full"), ({"tie_embeddings": True}, "tie_embeddings"), ({}, "two processes")],
)
def test_what_cannot_be_split_is_refused(config, message):
    with pytest.raises(al.InputError, match=message):
        Pipeline(ours(**config))


@pytest.mark.slow
def test_the_example_learns_and_saves_a_whole_model(tmp_path):
    torchrun(Path(__file__).parent.parent.parent / "examples" / "pipeline.py", "--steps=8", "--out", tmp_path / "model")
    with torch.no_grad():
        loss = next_token_loss(al.load_model(tmp_path / "model"), torch.tensor([list(b"        return self.name\n")]))
    assert loss < 4  # an untrained model's is ln 256 = 5.5
