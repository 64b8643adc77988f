"""Each sublayer's parameters, and the names that follow from them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import nn

from attnres_lens.hooks.discovery.graph import Edge, walk_back
from attnres_lens.hooks.discovery.stream_trace import node_of
from attnres_lens.hooks.discovery.structure import Structure, TracedReader, TracedSublayer
from attnres_lens.schema import EMBED

KIND_WORDS = {
    "attn": re.compile(r"attn|attention|(^|[._])(mha|mla|gqa|sa|att)($|[._])"),
    "mlp": re.compile(
        r"mlp|ffn|ffwd|feed_?forward|moe|expert|glu|intermediate|sequential|reludense|(^|[._])(ff|fc)\d*($|[._])"
    ),
}
LAYER_NUMBER = re.compile(r"(?:^|\.)\d+(?:\.|$)")
CROSS_WORDS = re.compile(r"cross_?att|encoder_att|encdec")


@dataclass(frozen=True)
class OwnedParameters:
    """The parameters of one source."""

    names: tuple[str, ...]
    """Parameters, or the widest modules that hold nothing else."""
    tied: bool


def parameters_by_source(structure: Structure) -> list[OwnedParameters]:
    """Return what lies between each source and its readers in the graph, without the PreNorm.

    Each parameter then stands for the widest module that holds no other's, which brings in the experts that the
    traced tokens were not routed to.
    """
    tensors, trace = structure.tensors, structure.tensors.trace
    readers = {node_of(reader.traced) for reader in structure.readers}
    ends = {*map(node_of, structure.sources), *readers, *structure.encoder_states}
    claimed: set[Edge] = set()

    def claim(starts: Sequence[Edge | None]) -> set[str]:
        walk = walk_back(starts, lambda edge: edge in ends or edge in claimed)
        claimed.update(edge for edge in walk.passed if edge[0].next_functions)  # a parameter may have several users
        return set(tensors.parameters(walk.leaves))

    reached = [claim([node_of(source)]) for source in structure.sources]
    elsewhere = claim([trace.output, *structure.encoder_states])
    n_users = Counter(name for names in (*reached, elsewhere) for name in names)
    pre_norms = [traced.visit.module for traced in tensors.norms.values() if node_of(traced) in readers]
    of_pre_norms = {name for norm in pre_norms for name in trace.parameters_of(norm)}
    in_graph = {*n_users, *of_pre_norms, *tensors.parameters(walk_back([trace.output]).leaves)}

    owned = []
    for source, names in zip(structure.sources, reached, strict=True):
        names -= of_pre_norms
        if source.side == "output" and not source.operation:
            # Parameters that run without gradients are in no graph, but lie in the module that gave the output.
            names |= trace.parameters_of(source.visit.module) - in_graph
        foreign = {prefix for name in in_graph - names for prefix in _prefixes(name)}
        widest = {next(prefix for prefix in _prefixes(name) if prefix not in foreign) for name in names}
        owned.append(OwnedParameters(tuple(sorted(widest)), any(n_users[name] > 1 for name in names)))
    return owned


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def source_names(model: nn.Module, structure: Structure, owned: Sequence[OwnedParameters]) -> list[str]:
    """Return `embed`, and `kind.layer` for each sublayer.

    A layer ends with its MLP, or when a kind comes again. Sublayers that read the same tensor share a layer.
    """
    names, layer = [EMBED], 0
    kinds_in_layer: Counter[str] = Counter()
    read_before: set[Edge | None] = set()
    for sublayer, parameters in zip(structure.sublayers, owned[1:], strict=True):
        kind = _kind(model, structure, sublayer, parameters)
        read = {node_of(reader.traced) for reader in sublayer.readers} - {None}
        if (kind in kinds_in_layer or "mlp" in kinds_in_layer) and not read & read_before:
            layer, kinds_in_layer = layer + 1, Counter()
        repeat = f".{kinds_in_layer[kind]}" if kind in kinds_in_layer else ""
        names.append(f"{kind}.{layer}{repeat}")
        kinds_in_layer[kind] += 1
        read_before = read
    return names


def _kind(model: nn.Module, structure: Structure, sublayer: TracedSublayer, owned: OwnedParameters) -> str:
    """Return attn, cross or mlp if the names of the sublayer's parts say so, or else its largest part's own name."""
    weights = structure.tensors.trace.weights

    def size(part: str) -> int:
        return sum(weight.numel() for name, weight in weights.items() if f"{name}.".startswith(f"{part}."))

    # What all layers share belongs to the first that uses it, but says nothing of that sublayer's kind.
    parts = sorted(owned.names, key=lambda part: (bool(LAYER_NUMBER.search(part)), size(part)), reverse=True)
    parts.append(sublayer.source.visit.path)
    in_layer = [LAYER_NUMBER.split(part.removesuffix(".weight"), maxsplit=1)[-1] for part in parts]
    if sublayer.reads_encoder or CROSS_WORDS.search(in_layer[0].lower()):
        return "cross"
    for part, path in zip(parts, in_layer, strict=True):
        class_name = "" if part in weights else type(model.get_submodule(part)).__name__
        # A class name often begins with the model's, such as AttnRes or Qwen3Moe, so only its end counts.
        kind = _last_kind(path) or _last_kind(class_name, ending_from=len(class_name) - len("block"))
        if kind:
            return kind
    words = [word for word in in_layer[0].lower().split(".") if word and not word.isdigit()]
    return words[0] if words else "sublayer"


def _last_kind(text: str, ending_from: int = 0) -> str | None:
    hits = [(found.end(), kind) for kind, words in KIND_WORDS.items() for found in words.finditer(text.lower())]
    return max(hits)[1] if hits and max(hits)[0] >= ending_from else None


def reader_names(name: str, readers: Sequence[TracedReader], sources: Collection[str]) -> list[str]:
    """Name a sublayer's readers. Several are told apart by the words in which their paths differ: `attn.5.q`."""
    if len(readers) <= 1:
        return [name] * len(readers)
    paths = [re.split(r"[._]", reader.traced.visit.path) for reader in readers]
    shared = set.intersection(*map(set, paths))
    suffixes = ["_".join(word for word in words if word not in shared) for words in paths]
    if len(set(suffixes) - {""}) < len(readers):
        suffixes = [str(number) for number in range(len(readers))]
    if any(f"{name}.{suffix}" in sources for suffix in suffixes):  # `attn.5.1` may be the layer's second attention
        suffixes = [f"in{suffix}" for suffix in suffixes]
    return [f"{name}.{suffix}" for suffix in suffixes]
