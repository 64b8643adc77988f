"""Long names of runs, shortened so that what differs between them stays."""

import re
from collections import Counter
from functools import lru_cache
from itertools import groupby

#: A word with the separators after it. The sign in a number such as 3e-4 and the point in 0.1 separate nothing.
_WORD = re.compile(r"(?:\de-\d|[^-_/, ])+[-_/, ]*|[-_/, ]+")
_SEPARATORS = "-_/, "


@lru_cache(maxsize=64)
def short_names(names: tuple[str, ...], room: int = 28) -> dict[str, str]:
    """Return a label for each name. In those longer than `room`, "…" stands for words that their whole family has.

    A family is the names that start with the same word, as those of a sweep do. No two names get the same label.
    """
    words = {name: _WORD.findall(name) for name in names}
    labels = {name: name for name in names}
    families: dict[str, list[str]] = {}
    for name in words:
        families.setdefault("".join(words[name][:1]), []).append(name)
    for family in families.values():
        if len(family) > 1 and max(map(len, family)) > room:
            labels |= _without_shared_words({name: words[name] for name in family})
    return _distinct(labels, {name: name for name in names})


@lru_cache(maxsize=64)
def cut_names(names: tuple[str, ...], room: int) -> dict[str, str]:
    """Return `short_names`, with the middle cut from those that are still too long, unless it is what differs."""
    labels = short_names(names, room)
    start, end = room // 3, room - room // 3 - 1
    cut = {name: label if len(label) <= room else f"{label[:start]}…{label[-end:]}" for name, label in labels.items()}
    return _distinct(cut, labels)


def _without_shared_words(family: dict[str, list[str]]) -> dict[str, str]:
    phrases = {name: _phrases(words) for name, words in family.items()}
    bare = [{phrase.rstrip(_SEPARATORS) for phrase in own} for own in phrases.values()]
    shared = set.intersection(*bare)
    labels = {}
    for name, own in phrases.items():
        stretches = groupby(own, key=lambda phrase: phrase.rstrip(_SEPARATORS) in shared)
        parts = ["…" if is_shared else "".join(stretch).rstrip(_SEPARATORS) for is_shared, stretch in stretches]
        labels[name] = name if parts == ["…"] else "".join(parts)
    return labels


def _phrases(words: list[str]) -> list[str]:
    """Join each number to the word before it, which says what it is a number of."""
    phrases: list[str] = []
    for word in words:
        if phrases and word[0].isdigit() and not any(map(str.isdigit, phrases[-1])):
            phrases[-1] += word
        else:
            phrases.append(word)
    return phrases


def _distinct(labels: dict[str, str], longer: dict[str, str]) -> dict[str, str]:
    """Return the labels, with the longer ones in place of any that are alike."""
    counts = Counter(labels.values())
    mended = {name: label if counts[label] == 1 else longer[name] for name, label in labels.items()}
    return mended if len(set(mended.values())) == len(mended) else longer
