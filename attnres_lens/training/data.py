"""Training text as bytes, split into a part to train on and a part held out."""

import hashlib
import sysconfig
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from attnres_lens.errors import InputError, LensWarning, NotFoundError
from attnres_lens.schema import listed
from attnres_lens.text import read_text

HELD_OUT_SHARE = 0.05


@dataclass(frozen=True)
class Corpus:
    name: str
    content: bytes

    @classmethod
    def read(cls, path: Path) -> "Corpus":
        """A text file, or all the text files below a folder, in order of their paths. Hidden ones are left out."""
        if not path.exists():
            raise NotFoundError(f"There is no text file or folder at {path}.")
        if not path.is_dir():
            return cls(path.name, read_text(path).encode())
        files = (it for it in path.rglob("*") if not any(part.startswith(".") for part in it.relative_to(path).parts))
        return cls(path.resolve().name, _joined(it for it in files if it.is_file()))

    @classmethod
    def standard_library(cls) -> "Corpus":
        """Real text that every machine with Python has."""
        return cls("Python's standard library", _joined(Path(sysconfig.get_path("stdlib")).glob("*.py")))

    @property
    def digest(self) -> str:
        return hashlib.blake2b(self.content, digest_size=8).hexdigest()

    def split(self, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
        """The text's end is held out, so that no training sequence overlaps it."""
        if len(self.content) < 2 * (seq_len + 1):
            raise InputError(
                f"{self.name} has {len(self.content)} bytes of text, and sequences of {seq_len} need at least "
                f"{2 * (seq_len + 1)}: one to train on and one to hold out."
            )
        tokens = np.frombuffer(self.content, np.uint8)
        held = max(seq_len + 1, int(HELD_OUT_SHARE * len(tokens)))
        return tokens[:-held], tokens[-held:]


def _joined(files: Iterable[Path]) -> bytes:
    texts, skipped = [], []
    for file in sorted(files):
        try:
            texts.append(read_text(file))
        except InputError:
            skipped.append(file.name)
    if skipped:
        warnings.warn(f"Left out, since they are not UTF-8 text: {listed(skipped)}.", LensWarning, stacklevel=3)
    return "\n".join(texts).encode()


def random_windows(tokens: np.ndarray, count: int, length: int, seed: int, step: int) -> Int[Tensor, "count length"]:
    """A step's batch depends on the seed and the step alone, so it is the same for every scheme, and after a resume."""
    return _windows(tokens, np.random.default_rng([seed, step]).integers(len(tokens) - length + 1, size=count), length)


def spread_windows(tokens: np.ndarray, count: int, length: int) -> Int[Tensor, "count length"]:
    """Up to `count` evenly spaced windows that do not overlap."""
    return _windows(tokens, np.linspace(0, len(tokens) - length, min(count, len(tokens) // length)).astype(int), length)


def _windows(tokens: np.ndarray, starts: np.ndarray, length: int) -> Tensor:
    return torch.from_numpy(tokens[starts[:, None] + np.arange(length)].astype(np.int64))
