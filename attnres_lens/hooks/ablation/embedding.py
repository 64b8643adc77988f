"""Finding the place at which the embedding can be replaced for everything that uses it."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.forward_errors import explain_forward_errors
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.hooks.core.operations import Operations
from attnres_lens.hooks.core.taps import Taps
from attnres_lens.hooks.core.wiring import Tap, Wiring


def tap_embedding_where_made(model: nn.Module, wiring: Wiring, call: Call) -> Wiring:
    """Return the wiring with the embedding's tap moved to the torch call that makes it.

    A wiring takes the embedding at the last hook that sees it. That is too late to change it, since the model may
    have computed keys from it by then. The result holds only for passes without gradients.
    """
    embedding, *other_sources = wiring.sources
    if embedding.operation:
        return wiring
    results: list[tuple[int, Tensor, int]] = []  # each call's number, its result, and that result's version
    makers: list[int] = []

    def note_result(number: int, result: Tensor) -> None:
        results.append((number, result, result._version))

    def find_makers(_index: int, tap: Tap, tensor: Tensor) -> None:
        if tap is not embedding:
            return
        operations.count = None
        for number, result, version in results:
            # An older version has been changed in place since, and is not yet the embedding.
            if result is tensor and version == tensor._version:
                makers.append(number)

    operations = Operations(note_result)
    taps = Taps(model, wiring, find_makers, sources_first=True)
    with preserve_model_state(model), torch.no_grad(), taps.attached(), explain_forward_errors(model, call), operations:
        taps.begin()
        model(*call.args, **call.kwargs)
    if not makers:
        return wiring
    moved = replace(embedding, module="", side="input", call=0, key=(), operation=makers[0])
    return replace(wiring, writes=[moved, *other_sources])
