"""Which stage of a pipeline has which readers and sources, judged by the modules that each has kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from attnres_lens.errors import WiringError
from attnres_lens.hooks.core import parameters
from attnres_lens.hooks.core.wiring import Tap, Wiring


class StageWiring(Wiring):
    """A stage's own rows of a wiring. Unlike a model, it may have no readers or no sources."""

    def __post_init__(self) -> None:
        pass


@dataclass(frozen=True)
class Holdings:
    """What one stage has, as its rank tells the others."""

    rank: int
    place: int
    """In its rank's list of stages."""
    sources: frozenset[int]
    readers: frozenset[int]
    has_embedding: bool
    """Whether it has the embedding's parameters."""
    n_parameters: int
    architecture: str

    @classmethod
    def of(cls, stage: nn.Module, wiring: Wiring, rank: int, place: int) -> "Holdings":
        """Look up each row of the whole model's wiring in a stage."""
        paths = {path for path, _ in stage.named_modules(remove_duplicate=False)}

        def held(rows: Sequence[Tap]) -> frozenset[int]:
            return frozenset(index for index, row in enumerate(rows) if _has_module(stage, row.module, paths))

        named = paths | {name for name, _ in stage.named_parameters(remove_duplicate=False)}
        has_embedding = any(name in named for name in wiring.sources[0].params)
        n_parameters = sum(parameter.numel() for parameter in stage.parameters())
        return cls(
            rank,
            place,
            held(wiring.sources),
            held(wiring.readers),
            has_embedding,
            n_parameters,
            parameters.architecture(stage),
        )


@dataclass(frozen=True)
class Stage:
    """One stage's part in a record."""

    holdings: Holdings
    wiring: StageWiring
    first_source: int
    continues_block: bool
    """Whether its first source belongs to a block that an earlier stage began."""

    @property
    def has_taps(self) -> bool:
        """False for a stage with nothing but the output layer."""
        return bool(self.wiring.reads or self.wiring.writes)


def plan_stages(stages: Sequence[Holdings], wiring: Wiring) -> list[Stage]:
    """Return the stages of one pipeline in the model's order, or raise why the wiring cannot be shared among them."""
    final = len(wiring.readers) - 1
    embeds_apart = not any(1 in stage.sources and stage.has_embedding for stage in stages)

    def place_in_model(stage: Holdings) -> tuple[int, int]:
        if stage.sources - {0}:
            return 1, min(stage.sources - {0})
        if stage.readers:
            return 2, min(stage.readers)
        return (0 if stage.has_embedding and embeds_apart else 3), 0

    ordered = sorted(stages, key=place_in_model)
    if place_in_model(ordered[0])[0] == 0 and 0 not in ordered[0].sources:
        # The wiring sees the embedding as it enters the first layer, but it leaves a stage of its own before that.
        embedding = replace(wiring.sources[0], module="", side="output", call=0, key=(), operation=0)
        wiring = replace(wiring, writes=[embedding, *wiring.sources[1:]])
        ordered[0] = replace(ordered[0], sources=frozenset({0}))
    # A stage may keep the embedding or the final norm without using it.
    last_with_final = next((stage for stage in reversed(ordered) if final in stage.readers), None)
    sources = [sorted(stage.sources if stage is ordered[0] else stage.sources - {0}) for stage in ordered]
    readers = [sorted(stage.readers if stage is last_with_final else stage.readers - {final}) for stage in ordered]
    _require_each_once(wiring.sources, sources)
    _require_each_once(wiring.readers, readers)

    blocks = wiring.blocks or [""] * len(wiring.sources)
    plan, first_source = [], 0
    for holdings, own_sources, own_readers in zip(ordered, sources, readers, strict=True):
        writes = [replace(wiring.sources[index], block=blocks[index] or None) for index in own_sources]
        reads = [wiring.readers[index] for index in own_readers]
        continues_block = bool(first_source and own_sources) and blocks[first_source] == blocks[first_source - 1]
        plan.append(Stage(holdings, StageWiring(reads, writes, softmax=False), first_source, continues_block))
        first_source += len(own_sources)
    return plan


def _has_module(stage: nn.Module, path: str, paths: set[str]) -> bool:
    if path in paths:
        return True
    try:  # a wrapper for checkpointing or compiling lets names through
        stage.get_submodule(path)
    except AttributeError:
        return False
    return True


def _require_each_once(rows: Sequence[Tap], by_stage: list[list[int]]) -> None:
    in_order = [index for indices in by_stage for index in indices]
    for index, row in enumerate(rows):
        if in_order.count(index) != 1:
            raise WiringError(
                f"{row.name} is at {row.module!r}, which {in_order.count(index)} stages of the pipeline have. Each "
                "stage must keep its own modules under their paths in the whole model, and drop those of the others. "
                'If they are on several ranks, mesh= needs a dimension named "pp".'
            )
    if in_order != sorted(in_order):
        raise WiringError("Each stage of the pipeline must hold layers that follow one another.")
