"""Where to change the embedding."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from attnres_lens.hooks.core.calls import Call
from attnres_lens.hooks.core.forward_errors import explain_forward_errors
from attnres_lens.hooks.core.model_state import preserve_model_state
from attnres_lens.hooks.core.operations import Operations
from attnres_lens.hooks.core.taps import Taps
from attnres_lens.hooks.core.wiring import Source, Tap, Wiring


def tapped_where_made(model: nn.Module, wiring: Wiring, call: Call) -> Wiring:
    """The wiring with the embedding taken from the torch call that makes it, for passes without gradients.

    A wiring has it at the last hook that sees it. By then a model may have computed its keys already.
    """
    embed, *others = wiring.sources
    if embed.operation:
        return wiring
    results: list[tuple[Tensor, int]] = []
    numbers: list[int] = []

    def see(_index: int, tap: Tap, tensor: Tensor) -> None:
        if tap is embed:
            operations.count = None
            numbers.extend(n for n, it in enumerate(results, 1) if it[0] is tensor and it[1] == tensor._version)

    operations = Operations(lambda _, result: results.append((result, result._version)))
    taps = Taps(model, wiring, see, sources_first=True)
    with preserve_model_state(model), torch.no_grad(), taps.attached(), explain_forward_errors(model, call), operations:
        taps.begin()
        model(*call.args, **call.kwargs)
    if not numbers:
        return wiring
    moved = Source(embed.name, "", side="input", operation=numbers[0], pos_first=embed.pos_first, block=embed.block)
    return replace(wiring, writes=[moved, *others])
