"""Which logged scalar is a run's loss. Every table, figure and verdict asks here."""

import re
from typing import TypeVar, cast

import xarray as xr

from attnres_lens.analysis.selection import Data, Run, attributes, by_name, is_lone, logged
from attnres_lens.errors import InputError
from attnres_lens.schema import listed

SameData = TypeVar("SameData", bound=Data)

#: With one of these words in its name, a loss is of held-out text.
HELD_OUT_WORDS = {"held", "heldout", "val", "valid", "validation", "eval", "evaluation", "test", "dev"}
#: These say on what the whole loss was taken, or how it was averaged.
PLAIN_WORDS = HELD_OUT_WORDS | {
    *("loss", "losses", "out", "train", "training", "metrics", "lm", "ce", "nll", "xent", "cross", "entropy"),
    *("total", "main", "mean", "avg", "average", "global", "reduced", "step", "epoch", "batch"),
}
#: These mark a side term of the objective, or a number about the loss.
SIDE_WORDS = {
    *("aux", "auxiliary", "z", "router", "routing", "gate", "balance", "balancing", "lb", "moe", "expert", "mtp"),
    *("kl", "reg", "regularization", "regularisation", "penalty", "l1", "l2", "decay", "commit", "commitment"),
    *("scale", "scaled", "scaler", "weight", "coef", "coeff", "std", "var", "max", "min", "best", "grad", "time"),
}


def loss_names(run: Run) -> list[str]:
    """Return the logged scalars that hold the run's loss. The first is the one to show where there is room for one.

    A run's `loss_name` settles the matter. Otherwise plain names such as `loss` and `val/loss` count, the held-out ones
    first. A name with an unknown word, such as `wiki_loss`, counts only if there is no plain one. Side terms such as
    `aux_loss` never do.
    """
    scalars = logged(run)
    named = attributes(run).get("loss_name")
    if named:
        return [named] if named in scalars else []
    candidates = [name for name in scalars if "loss" in _words(name) and _is_whole_loss(name)]
    plain = [name for name in candidates if _words(name) <= PLAIN_WORDS]
    return sorted(plain or candidates, key=_rank)


def comparable_loss_names(run: Run) -> list[str]:
    """Return the losses by which runs are ranked: the held-out ones, or the one that the user named."""
    named = attributes(run).get("loss_name")
    return [name for name in loss_names(run) if name == named or is_held_out(name)]


def is_held_out(name: str) -> bool:
    """Return whether a scalar's name says that it was taken on held-out text."""
    return bool(_words(name) & HELD_OUT_WORDS)


def is_training_loss(name: str) -> bool:
    """Return whether a scalar's name plainly says that it is the whole loss of the training batch."""
    words = _words(name)
    return "loss" in words and words <= PLAIN_WORDS and not is_held_out(name) and _is_whole_loss(name)


def _is_whole_loss(name: str) -> bool:
    words = _words(name)
    is_entropy_bonus = "entropy" in words and "cross" not in words
    return not is_entropy_bonus and not words & SIDE_WORDS


def _words(name: str) -> set[str]:
    """Split a name at its punctuation and its capitals, so that `eval/auxLoss` gives eval, aux and loss."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return set(re.findall(r"[^\W_]+", spaced.lower()))


def _rank(name: str) -> tuple[bool, bool, int, str]:
    words = _words(name)
    return not is_held_out(name), "test" in words, len(words), name


def with_loss_name(data: SameData, name: str) -> SameData:
    """Return the same runs with one logged scalar named as their loss. Nothing changes on disk.

    Args:
        data: A run, or a dict of them by name. Those that never logged the scalar stay as they are.
        name: The scalar, as it was logged.

    Example:
        al.plot.loss(al.analysis.with_loss_name(al.open_runs("runs"), "objective"))
    """
    runs = by_name(data)
    known = dict.fromkeys(scalar for run in runs.values() for scalar in logged(run))
    if not isinstance(name, str) or name not in known:
        raise InputError(f"No run logged a scalar called {name!r:.60}. They logged: {listed(known) or 'nothing'}.")
    for key, run in runs.items():
        if isinstance(run, xr.DataTree) and name in logged(run):
            renamed = run.root.copy()
            renamed.attrs = run.root.attrs | {"loss_name": name}
            renamed.encoding = dict(run.root.encoding)
            runs[key] = renamed
    return cast(SameData, runs.popitem()[1] if is_lone(data) else runs)
