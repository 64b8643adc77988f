"""The marks on a loss, and the findings that belong to each."""

import numpy as np
import pytest
from oracles import ours, tokens
from planted import run_of

import attnres_lens as al
from attnres_lens.analysis.incidents import incidents, loss_marks
from attnres_lens.plot.spikes import marked_loss

CALM = 2 + 0.01 * np.sin(np.arange(300) * 1.7)


@pytest.fixture(scope="module")
def record():
    return al.capture(ours(n_layers=1), tokens())


def logging(record, losses, **attrs):
    norms = dict(enumerate(np.where(losses > 3, 50.0, CALM[: len(losses)])))
    return run_of({0: record, 1: record}, {"loss": dict(enumerate(losses)), "grad_norm": norms}, **attrs)


def test_each_spike_has_a_mark_at_its_peak_and_takes_in_its_gradient(record):
    losses = CALM.copy()
    losses[100], losses[200:202] = 4, (5, 9)
    run = logging(record, losses)
    marks = loss_marks(run)
    assert [(mark.step, mark.point) for mark in marks] == [(200, (201, 9)), (100, (100, 4))]
    found = incidents(al.analysis.findings(run), marks)
    assert [(incident.step, incident.kind, len(incident.sentences)) for incident in found] == [
        (100, "loss_spike", 2),
        (200, "loss_spike", 2),
    ]


def test_a_loss_that_ends_in_nan_is_marked_at_its_last_value(record):
    run = logging(record, CALM[:50], first_nan={"loss": 50})
    (mark,) = loss_marks(run)
    assert (mark.step, mark.point) == (50, (49, CALM[49]))
    assert [(found.step, found.kind) for found in incidents(al.analysis.findings(run), [mark])] == [(50, "non_finite")]
    of_an_earlier_step = al.analysis.findings(logging(record, CALM[:50], first_nan={"loss": 48}))
    assert [found.step for found in incidents(of_an_earlier_step, [mark])] == [48, 50]


def test_the_spike_of_one_seed_is_marked_inside_the_axis(record):
    losses = CALM.copy()
    losses[150] = 20
    runs = {"calm": logging(record, CALM), "wild": logging(record, losses)}
    marks = {name: loss_marks(run) for name, run in runs.items()}
    figure = marked_loss(runs, marks, seeds={"model": list(runs)})
    (ring,) = figure.select_traces({"name": "wild"})
    assert (ring.x, ring.y) == ((150,), (20,)) and figure.layout.yaxis.range[1] > 20
