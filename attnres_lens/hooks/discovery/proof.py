"""Proof by intervention: a wiring is believed only if changing its sources has the effects that it predicts.

A good fit proves little, since a copy of a source or a running sum explains the readers as well as the source does.
So the model runs once more, with every sublayer's output replaced by noise and the final reader held at its old value.
"""

import warnings
from functools import partial

import torch
from torch import Tensor

from attnres_lens.errors import LensWarning, WiringError
from attnres_lens.hooks.discovery.interventions import Intervention, RepeatableTrace
from attnres_lens.hooks.discovery.mixes import Mixes
from attnres_lens.hooks.discovery.search import HOW_TO_WIRE
from attnres_lens.hooks.discovery.structure import Structure
from attnres_lens.hooks.discovery.trace import TracedTensor
from attnres_lens.schema import listed

MARGIN = 10  # over rounding; a false wiring leaves a large part of a reader unexplained
MAX_OUTPUT_CHANGE = 0.02


def prove(first_run: RepeatableTrace, mixes: Mixes) -> None:
    """Raise an error if the sources are false, and warn if the head reads more than the final reader.

    Args:
        first_run: The trace in which the wiring was found.
        mixes: The readers and sources that were found, and their fit. The other tensors of its trace lose their values.
    """
    structure = mixes.structure
    tensors, finals = structure.tensors, [reader.traced for reader in structure.final]
    generator = torch.Generator().manual_seed(0)
    seen: dict[TracedTensor, Tensor] = {}

    def keep(traced: TracedTensor, tensor: Tensor) -> None:
        seen[traced] = tensors.kept_tokens(tensor, tensors.pos_first(traced))

    def replace_by_noise(traced: TracedTensor, tensor: Tensor) -> None:
        size = traced.tensor.float().square().mean().sqrt()
        noise = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device)
        tensor.data.copy_(noise * size)  # in place, since the hook may be only one of the tensor's users
        keep(traced, tensor)

    def hold(traced: TracedTensor, tensor: Tensor) -> None:
        tensor.data.copy_(traced.tensor)

    sources, readers = structure.sources[1:], [reader.traced for reader in structure.readers]
    interventions: list[Intervention] = [(source, partial(replace_by_noise, source)) for source in sources]
    interventions += [(reader, partial(keep, reader)) for reader in readers]
    interventions += [(final, partial(hold, final)) for final in finals]
    _free_other_tensors(structure)
    _, new_output = first_run.run(interventions)

    skipped = [traced.visit.path for traced in (*sources, *readers) if traced not in seen]
    if skipped:
        raise WiringError(
            f"The model cannot be wired: whether it calls {listed(skipped)} depends on its values. {HOW_TO_WIRE}"
        )
    source_values = [tensors.values(structure.embedding), *(seen[source] for source in sources)]
    fit = mixes.fit(source_values, [seen[reader] for reader in readers])
    is_unexplained = (fit.unexplained.median(dim=0).values > MARGIN * tensors.tolerance).tolist()
    verdicts = zip(readers, mixes.explained, is_unexplained, strict=True)
    refuted = [reader.visit.path for reader, was_explained, fails in verdicts if was_explained and fails]
    if refuted:
        raise WiringError(
            f"The model cannot be wired: the outputs of {listed(source.visit.path for source in sources)} look like "
            f"its sources, but when they are changed, the inputs of {listed(refuted)} do not follow. {HOW_TO_WIRE}"
        )
    if finals and _has_moved(first_run.output, new_output):
        warnings.warn(
            f"The model's output depends on its sublayers in other ways than through {finals[-1].visit.path}. "
            "The reader `final` is therefore only a part of what the head reads.",
            LensWarning,
            stacklevel=2,
        )


def _free_other_tensors(structure: Structure) -> None:
    """Keep only the shapes of all but readers and sources, so that two whole traces are never in memory at once."""
    needed = {*structure.sources, *(reader.traced for reader in structure.readers)}
    trace = structure.tensors.trace
    for traced in (*trace.sightings, *trace.results):
        if traced not in needed:
            traced.tensor = traced.tensor.to("meta")


def _has_moved(before: Tensor | None, after: Tensor | None) -> bool:
    """Logits that are masked with a huge negative number would hide any change, and are left out."""
    if before is None or after is None:  # the model returns nothing but a loss
        return False
    if before.shape != after.shape:
        return True
    usable = before.abs() < 1e4
    before, after = before[usable].float(), after[usable].float()
    return bool((after - before).norm() > MAX_OUTPUT_CHANGE * before.norm())
