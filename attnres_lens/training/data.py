"""Reading text, JSON or token files as a corpus: one row of ids, of which the end is held out."""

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
from attnres_lens.text import ByteTokenizer, read_json_texts, read_lines
from attnres_lens.training.config import DataConfig
from attnres_lens.training.token_files import open_token_file
from attnres_lens.training.tokens import TokenSequence, TokenShard

HELD_OUT_SHARE = 0.05
PIECE = 2**17  # characters tokenised at once; a tokenizer needs about a hundred times their memory

# JSON is a kind of its own, since a folder of JSON Lines often has a .json file that only describes it.
TEXT, JSON, JSON_LINES, TOKEN_FILES = "text", "JSON", "JSON Lines", "token files"
KIND_OF_SUFFIX = {".json": JSON, ".jsonl": JSON_LINES, ".ndjson": JSON_LINES, ".bin": TOKEN_FILES, ".npy": TOKEN_FILES}
_UP_TO_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


@dataclass(frozen=True)
class Corpus:
    """This holds the ids to train on, which stay on disk, and what is known about them."""

    name: str
    tokens: TokenSequence
    digest: str
    """A hash of the ids, by which a resumed run knows that it has the same data."""
    largest_id: int
    tokenizer: Any
    """A Hugging Face tokenizer. It is None for bytes, and for token files that came without one."""
    is_bytes: bool
    """The ids are the UTF-8 bytes of text."""

    @classmethod
    def read(cls, path: Path, config: DataConfig | None = None, tokenizer: Any = None) -> "Corpus":
        """Read a corpus from disk.

        Args:
            path: A file, or a folder whose files are read in the order of their paths.
            config: Says how the files become tokens.
            tokenizer: The tokenizer to use if `config` names none. By default text becomes bytes.
        """
        config = config or DataConfig()
        if not path.exists():
            raise NotFoundError(f"There is no text file or folder at {path}.")
        kind, files = main_files(path) if path.is_dir() else (kind_of_file(path), [path])
        tokenizer = _choose_tokenizer(config, tokenizer)
        if kind == TOKEN_FILES:
            tokens = TokenSequence(open_token_file(file, config.token_dtype) for file in files)
        elif kind == TEXT:
            tokens = _tokenise((read_lines(file, PIECE) for file in files), tokenizer)
        else:
            texts = (text for file in files for text in read_json_texts(file, config.field))
            tokens = _tokenise(([text] for text in texts), tokenizer)
        return cls._from_tokens(path.resolve().name, tokens, tokenizer, is_text=kind != TOKEN_FILES)

    @classmethod
    def standard_library(cls, config: DataConfig | None = None, tokenizer: Any = None) -> "Corpus":
        """Read Python's standard library, which is real text that every machine has. The arguments are as in `read`."""
        folder = Path(sysconfig.get_path("stdlib"))
        files = _readable(sorted(folder.glob("*.py")))
        tokenizer = _choose_tokenizer(config or DataConfig(), tokenizer)
        tokens = _tokenise(map(read_lines, files), tokenizer)
        return cls._from_tokens("Python's standard library", tokens, tokenizer, is_text=True)

    @classmethod
    def _from_tokens(cls, name: str, tokens: TokenSequence, tokenizer: Any, is_text: bool) -> "Corpus":
        digest = hashlib.blake2b(digest_size=8)
        largest_id = 0
        for ids in tokens.scan():
            if ids.min() < 0:
                raise InputError(f"{name} holds the token id {ids.min()}. Ids start at 0: leave padding out.")
            digest.update(ids.data)
            largest_id = max(largest_id, int(ids.max()))
        return cls(name, tokens, digest.hexdigest(), largest_id, tokenizer, is_bytes=is_text and tokenizer is None)

    def split(self, seq_len: int) -> tuple[TokenSequence, TokenSequence]:
        """Return the ids to train on and the held-out ids, each long enough for a sequence of `seq_len`.

        The held-out ids are the end of the corpus, so that no training sequence overlaps them.
        """
        window = seq_len + 1  # the last token needs its target
        if len(self.tokens) < 2 * window:
            raise InputError(
                f"{self.name} has {len(self.tokens)} tokens, and sequences of {seq_len} need at least "
                f"{2 * window}: one to train on and one to hold out."
            )
        n_held_out = max(window, int(HELD_OUT_SHARE * len(self.tokens)))
        return self.tokens[:-n_held_out], self.tokens[-n_held_out:]


def _choose_tokenizer(config: DataConfig, default: Any) -> Any:
    """Return the tokenizer that `config` names, or else `default`. None stands for bytes."""
    tokenizer = default
    if config.tokenizer is not None:
        from attnres_lens.loading import load_tokenizer

        tokenizer = load_tokenizer(config.tokenizer)
    return None if isinstance(tokenizer, ByteTokenizer) else tokenizer


def kind_of_file(file: Path) -> str:
    return KIND_OF_SUFFIX.get(file.suffix.lower(), TEXT)


def main_files(folder: Path) -> tuple[str, list[Path]]:
    """Return the kind of file that fills most of a folder, and the files of that kind. Warn of the others."""
    files_of_kind: dict[str, list[Path]] = {TEXT: []}
    for file in _visible_files(folder):
        files_of_kind.setdefault(kind_of_file(file), []).append(file)
    files_of_kind[TEXT] = _readable(files_of_kind[TEXT])
    sizes = {kind: sum(file.stat().st_size for file in files) for kind, files in files_of_kind.items()}
    main_kind = max(sizes, key=lambda kind: sizes[kind])
    main_files = files_of_kind.pop(main_kind)
    others = [file.name for files in files_of_kind.values() for file in files]
    if others:
        warnings.warn(f"Left out, since {folder} is mostly {main_kind}: {listed(others)}.", LensWarning, stacklevel=3)
    return main_kind, main_files


def _visible_files(folder: Path) -> list[Path]:
    """Return the files below a folder in the order of their paths, without hidden ones and second links."""
    first_links: dict[Path, Path] = {}
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if not is_hidden and path.is_file():
            first_links.setdefault(path.resolve(), path)
    return list(first_links.values())


def _readable(files: Sequence[Path]) -> list[Path]:
    """Return the files that are text from start to end, and warn of the others."""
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


def _tokenise(documents: Iterable[Iterable[str]], tokenizer: Any) -> TokenSequence:
    """Write the documents' ids to a nameless temporary file. Each document comes as the parts of its text.

    Between two documents goes the tokenizer's end-of-text token, or else a newline.
    """
    dtype = _narrowest_dtype(tokenizer)

    def encode(text: str) -> bytes:
        if tokenizer is None:
            return text.encode()
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return np.array(ids, dtype).tobytes()

    end_of_text = getattr(tokenizer, "eos_token_id", None)
    separator = encode("\n") if end_of_text is None else np.array(end_of_text, dtype).tobytes()
    file: Any = _SelfClosingFile(tempfile.TemporaryFile())  # noqa: SIM115
    for index, document in enumerate(documents):
        if index > 0:
            file.write(separator)
        file.writelines(map(encode, _pieces(document)))
    file.flush()
    return TokenSequence([TokenShard(file, dtype, offset=0, count=file.tell() // dtype.itemsize)])


def _narrowest_dtype(tokenizer: Any) -> np.dtype:
    if tokenizer is None:
        return np.dtype(np.uint8)
    return np.dtype(np.uint16 if len(tokenizer) <= 2**16 else np.uint32)


class _SelfClosingFile:
    """This wraps a file, and closes it when the last shard that reads it is gone."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        weakref.finalize(self, file.close)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """Yield the same text in pieces of at most `PIECE` characters.

    Each cut falls before a space between two words, where there is one, since tokenizers cut there too.
    """
    waiting: list[str] = []
    n_waiting = 0
    for part in parts:
        waiting.append(part)
        n_waiting += len(part)
        if n_waiting <= PIECE:
            continue
        text = "".join(waiting)
        start = 0
        while len(text) - start > PIECE:
            whole_words = _UP_TO_LAST_WORD.match(text, start, start + PIECE)
            stop = whole_words.end() if whole_words else start + PIECE
            yield text[start:stop]
            start = stop
        waiting = [text[start:]]
        n_waiting = len(text) - start
    yield "".join(waiting)
