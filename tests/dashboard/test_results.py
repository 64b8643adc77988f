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

    for next_step, is_outdated in ((20, False), (30, True)):
        ahead = results.LookAhead(next_step, is_outdated=is_outdated)
        ahead.add(partial(figure, "loss", 10, seeds=True, log=False), None)
        ahead.add(partial(figure, "of no step"), None)
        ahead.start()
    results._worker.submit(int).result()
    assert asked == [20]
    assert results.computed(partial(figure, "loss", step=20, seeds=True, log=False)) == ("loss", 20, False, True)
    assert asked == [20]
    assert results.computed(partial(figure, "loss", 20, seeds=True, log=True)) == ("loss", 20, True, True)
