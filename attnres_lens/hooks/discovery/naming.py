"""Each sublayer's parameters, and the names that follow from them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from attnres_lens.hooks.discovery.graph import Edge, walk_back
from attnres_lens.hooks.discovery.stream_trace import StreamTrace
from attnres_lens.hooks.discovery.structure import Read, Structure, Sublayer

KINDS = {
    "attn": re.compile(r"attn|attention|(^|[._])(mha|mla|gqa|sa|att)($|[._])"),
    "mlp": re.compile(r"mlp|ffn|ffwd|feed_?forward|moe|expert|glu|intermediate|sequential|(^|[._])(ff|fc)\d*($|[._])"),
}


@dataclass(frozen=True)
class Owned:
    params: tuple[str, ...]
    """Parameters, or the widest modules that hold nothing else."""
    tied: bool


def parameters_by_source(model: nn.Module, scene: StreamTrace, structure: Structure) -> list[Owned]:
    """What lies between a source and its readers in the graph, without the PreNorm.

    Each parameter then stands for the widest module that holds no other's, which brings in the experts that the
    traced tokens were not routed to.
    """
    ends = {it.edge for it in structure.sources} | {it.sighting.edge for it in structure.reads}
    claimed: set[Edge] = set()
    reached = []
    for start in [*(it.edge for it in structure.sources), scene.trace.output]:
        walk = walk_back(start, lambda edge: edge in ends or edge in claimed)
        claimed.update(walk.passed)
        reached.append(set(scene.parameters(walk.leaves)))
    users = Counter(name for names in reached for name in names)
    reading = {name for read in structure.reads for name in _norm_parameters(scene, read)}
    in_graph = {*users, *scene.parameters(walk_back(scene.trace.output, lambda _: False).leaves), *reading}

    owned = []
    for source, names in zip(structure.sources, reached, strict=False):
        names -= reading
        # Parameters that run without gradients are in no graph, but lie in the module that gave the output.
        inside = (
            scene.trace.parameters_of(source.visit.module)
            if source.side == "output" and not source.operation
            else set()
        )
        names |= inside - in_graph
        foreign = {prefix for name in in_graph - names for prefix in _prefixes(name)}
        units = {next(it for it in _prefixes(name) if it not in foreign) for name in names}
        owned.append(Owned(tuple(sorted(units)), any(users[name] > 1 for name in names)))
    return owned


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _norm_parameters(scene: StreamTrace, read: Read) -> set[str]:
    """The gains and biases of every norm that this reader's tensor enters."""
    sighting = read.sighting
    entering = scene.at.get(sighting.edge, [sighting]) if sighting.edge else [sighting]
    norms = [it.visit for it in entering if it.side == "input" and it.visit in scene.norms]
    return {name for visit in norms for name in scene.trace.parameters_of(visit.module)}


def kind_of(model: nn.Module, scene: StreamTrace, owned: Owned, fallback: str) -> str:
    """attn or mlp if the names of the sublayer's largest part say so, or else that part's own name."""
    weights = scene.trace.weights

    def size(unit: str) -> int:
        return sum(it.numel() for name, it in weights.items() if f"{name}.".startswith(f"{unit}."))

    tails = []
    for unit in sorted(owned.params, key=size, reverse=True) or [fallback]:
        tail = re.split(r"(?:^|\.)\d+(?:\.|$)", unit.removesuffix(".weight"), maxsplit=1)[-1].lower()
        class_name = "" if unit in weights else type(model.get_submodule(unit)).__name__.lower()
        # A class name often begins with the model's, such as AttnRes or Qwen3Moe, so the last keyword in it counts.
        for text in (tail, class_name):
            hits = [(found.end(), kind) for kind, words in KINDS.items() for found in words.finditer(text)]
            if hits and (text is tail or max(hits)[0] >= len(text) - len("block")):
                return max(hits)[1]
        tails.append(tail)
    words = [word for word in tails[0].split(".") if word and not word.isdigit()]
    return words[0] if words else "sublayer"


def numbered(kinds: Sequence[str], sublayers: Sequence[Sublayer]) -> list[str]:
    """`kind.layer`. A layer ends with its MLP, or when a kind comes again; sublayers that read one state share it."""
    names, layer = [], 0
    used: Counter[str] = Counter()
    state: set[Edge | None] = set()
    for kind, sublayer in zip(kinds, sublayers, strict=True):
        read = {it.sighting.edge for it in sublayer.reads} - {None}
        if (kind in used or "mlp" in used) and not read & state:
            layer, used = layer + 1, Counter()
        names.append(f"{kind}.{layer}.{used[kind]}" if kind in used else f"{kind}.{layer}")
        used[kind] += 1
        state = read
    return names


def reader_names(name: str, reads: Sequence[Read]) -> list[str]:
    """Several readers of one sublayer are told apart by the words in which their paths differ: `attn.5.q`."""
    if len(reads) == 1:
        return [name]
    words = [re.split(r"[._]", it.sighting.visit.path) for it in reads]
    shared = set.intersection(*map(set, words)) if words else set()
    suffixes = ["_".join(word for word in it if word not in shared) for it in words]
    if len(set(suffixes) - {""}) < len(reads):
        suffixes = [str(index) for index in range(len(reads))]
    return [f"{name}.{suffix}" for suffix in suffixes]
