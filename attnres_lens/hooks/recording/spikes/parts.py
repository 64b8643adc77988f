"""Which part of the model each parameter belongs to: a source, the head, or the rest."""

from collections.abc import Hashable

import numpy as np

from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.recording.parallel import held_parameters
from attnres_lens.hooks.recording.parallel.held_parameters import HeldParameters
from attnres_lens.hooks.recording.watched_model import WatchedModel
from attnres_lens.spike_schema import HEAD, OTHER


def part_names(wiring: Wiring) -> list[str]:
    """Return the parts in the order of depth, with the rest last."""
    return [*(source.name for source in wiring.sources), HEAD, OTHER]


def part_numbers(model: WatchedModel, keys: list) -> np.ndarray:
    """Return the part of each of this rank's parameters. One that is shared counts once, where it is used first."""
    assert model.wiring is not None
    head = len(model.wiring.sources)
    numbers: dict[Hashable, int] = {}
    for held in _held(model):
        for key in held.everything:
            groups = held.groups_of(key)
            if groups:
                numbers.setdefault(key, head if groups[0] == held_parameters.HEAD else groups[0])
    return np.array([numbers.get(key, head + 1) for key in keys], int)


def _held(model: WatchedModel) -> list[HeldParameters]:
    assert model.wiring is not None
    if not model.is_pipeline:
        return [HeldParameters(model.module, model.wiring, model.engine, model.layout)]
    return [
        HeldParameters(
            model.modules[stage.holdings.place],
            stage.wiring,
            model.engine,
            model.layout,
            stage.first_source,
            has_head=stage is model.plan[-1],
        )
        for stage in model.plan
        if stage.holdings.rank == model.layout.rank
    ]
