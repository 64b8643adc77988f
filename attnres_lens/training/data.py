"""A corpus: text, JSON Lines or token files as one row of ids, of which the end is held out."""

import hashlib
import re
import sysconfig
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from attnres_lens.errors import InputError, LensWarning, NotFoundError
from attnres_lens.schema import listed
from attnres_lens.text import ByteTokenizer, read_json_lines, read_lines
from attnres_lens.training.config import DataConfig
from attnres_lens.training.tokens import Shard, Tokens, bin_shard, npy_shard

HELD_OUT_SHARE = 0.05
PIECE = 2**17  # characters tokenised at once; a tokenizer needs about a hundred times their memory
TEXT, JSON_LINES, TOKEN_FILES = "text", "JSON Lines", "token files"
KINDS = {".jsonl": JSON_LINES, ".ndjson": JSON_LINES, ".bin": TOKEN_FILES, ".npy": TOKEN_FILES}
_UP_TO_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


@dataclass(frozen=True)
class Corpus:
    name: str
    tokens: Tokens
    digest: str
    largest_id: int
    tokenizer: Any
    """A Hugging Face tokenizer; None for bytes, and for token files that came without one."""

    @classmethod
    def read(cls, path: Path, config: DataConfig | None = None, tokenizer: Any = None) -> "Corpus":
        """A file, or the files below a folder in order of their paths. `tokenizer` serves if `config` names none."""
        config = config or DataConfig()
        if not path.exists():
            raise NotFoundError(f"There is no text file or folder at {path}.")
        if path.is_dir():
            kind, files = _contents(path)
        else:
            kind, files = (KINDS | {".json": JSON_LINES}).get(path.suffix.lower(), TEXT), [path]
        tokenizer = _tokenizer(config, tokenizer)
        if kind == TOKEN_FILES:
            tokens = Tokens(
                npy_shard(it) if it.suffix.lower() == ".npy" else bin_shard(it, config.token_dtype) for it in files
            )
        elif kind == JSON_LINES:
            tokens = _tokenise(([text] for it in files for text in read_json_lines(it, config.field)), tokenizer)
        else:
            tokens = _tokenise((read_lines(it, PIECE) for it in files), tokenizer)
        return cls._of(path.resolve().name, tokens, tokenizer)

    @classmethod
    def standard_library(cls, config: DataConfig | None = None) -> "Corpus":
        """Real text that every machine with Python has."""
        files = _readable(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
        tokenizer = _tokenizer(config or DataConfig(), None)
        return cls._of("Python's standard library", _tokenise(map(read_lines, files), tokenizer), tokenizer)

    @classmethod
    def _of(cls, name: str, tokens: Tokens, tokenizer: Any) -> "Corpus":
        digest, largest = hashlib.blake2b(digest_size=8), 0
        for ids in tokens.scan():
            if ids.min() < 0:
                raise InputError(f"{name} holds the token id {ids.min()}. Ids start at 0: leave padding out.")
            digest.update(ids.data)
            largest = max(largest, int(ids.max()))
        return cls(name, tokens, digest.hexdigest(), largest, tokenizer)

    def split(self, seq_len: int) -> tuple[Tokens, Tokens]:
        """The end is held out, so that no training sequence overlaps it."""
        if len(self.tokens) < 2 * (seq_len + 1):
            raise InputError(
                f"{self.name} has {len(self.tokens)} tokens, and sequences of {seq_len} need at least "
                f"{2 * (seq_len + 1)}: one to train on and one to hold out."
            )
        held = max(seq_len + 1, int(HELD_OUT_SHARE * len(self.tokens)))
        return self.tokens[:-held], self.tokens[-held:]


def _tokenizer(config: DataConfig, fallback: Any) -> Any:
    if config.tokenizer is None:
        return fallback
    from attnres_lens.loading import load_tokenizer

    tokenizer = load_tokenizer(config.tokenizer)
    return None if isinstance(tokenizer, ByteTokenizer) else tokenizer


def _contents(folder: Path) -> tuple[str, list[Path]]:
    """The kind of file that fills most of a folder, and those files. Hidden ones and second links are left out."""
    visible = (it for it in folder.rglob("*") if not any(part.startswith(".") for part in it.relative_to(folder).parts))
    distinct: dict[Path, Path] = {}
    for file in sorted(it for it in visible if it.is_file()):
        distinct.setdefault(file.resolve(), file)
    by_kind: dict[str, list[Path]] = {TEXT: []}
    for file in distinct.values():
        by_kind.setdefault(KINDS.get(file.suffix.lower(), TEXT), []).append(file)
    by_kind[TEXT] = _readable(by_kind[TEXT])
    kind = max(by_kind, key=lambda it: sum(file.stat().st_size for file in by_kind[it]))
    if others := [file.name for it, files in by_kind.items() if it != kind for file in files]:
        warnings.warn(f"Left out, since {folder} is mostly {kind}: {listed(others)}.", LensWarning, stacklevel=3)
    return kind, by_kind[kind]


def _readable(files: Sequence[Path]) -> list[Path]:
    kept, skipped = [], []
    for file in files:
        try:
            for _ in read_lines(file, PIECE):
                pass
            kept.append(file)
        except InputError:
            skipped.append(file.name)
    if skipped:
        warnings.warn(f"Left out, since they are not UTF-8 text: {listed(skipped)}.", LensWarning, stacklevel=4)
    return kept


def _tokenise(documents: Iterable[Iterable[str]], tokenizer: Any) -> Tokens:
    """Into a nameless temporary file, with the tokenizer's end-of-text token, or else a newline, between documents."""
    dtype = np.dtype(np.uint8 if tokenizer is None else np.uint16 if len(tokenizer) <= 2**16 else np.uint32)

    def encode(text: str) -> bytes:
        if tokenizer is None:
            return text.encode()
        return np.array(tokenizer.encode(text, add_special_tokens=False, verbose=False), dtype).tobytes()

    end_of_text = getattr(tokenizer, "eos_token_id", None)
    separator = encode("\n") if end_of_text is None else np.array(end_of_text, dtype).tobytes()
    file = _Scratch(tempfile.TemporaryFile())  # noqa: SIM115
    for index, document in enumerate(documents):
        file.write(separator if index else b"")
        file.writelines(map(encode, _pieces(document)))
    file.flush()
    return Tokens([Shard(file, dtype, 0, file.tell() // dtype.itemsize)])  # type: ignore[arg-type]


class _Scratch:
    """A file that is closed along with the last shard that reads it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        weakref.finalize(self, file.close)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """The same text, cut before a space between two words where there is one, since tokenizers cut there too."""
    waiting: list[str] = []
    size = 0
    for part in parts:
        waiting.append(part)
        size += len(part)
        if size > PIECE:
            text, start = "".join(waiting), 0
            while len(text) - start > PIECE:
                found = _UP_TO_LAST_WORD.match(text, start, start + PIECE)
                stop = found.end() if found else start + PIECE
                yield text[start:stop]
                start = stop
            waiting, size = [text[start:]], len(text) - start
    yield "".join(waiting)
