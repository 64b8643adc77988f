"""What the dashboard computes ahead is what the page then asks for."""

import importlib
from functools import partial
from pathlib import Path


def test_the_next_step_is_computed_once_however_its_arguments_are_ordered(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent.parent / "app")
    results, asked = importlib.import_module("results"), []

    def figure(name, step=None, *, log=False, seeds=False):
        asked.append(step)
        return name, step, log, seeds

    ahead = results.LookAhead(next_step=20)
    ahead.add(partial(figure, "loss", 10, seeds=True, log=False), None, "losses")
    ahead.add(partial(figure, "of no step"), None, "other")
    assert list(ahead.figures()) == [("losses", ("loss", 20, False, True))]
    assert asked == [20]
    assert results.computed(partial(figure, "loss", step=20, seeds=True, log=False)) == ("loss", 20, False, True)
    assert asked == [20]
    assert results.computed(partial(figure, "loss", 20, seeds=True, log=True)) == ("loss", 20, True, True)
