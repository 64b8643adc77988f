"""The documents in a file or a folder, in the formats that `train` reads."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

from attnres_lens.errors import NotFoundError
from attnres_lens.text import read_json_texts, read_lines, read_text
from attnres_lens.training.data import TEXT, TOKEN_FILES, kind_of_file, main_files
from attnres_lens.training.token_files import open_token_file


def documents_at(path: Path, field: str, token_dtype: str | None, length: int) -> Iterator[str | np.ndarray]:
    """Yield the documents one by one, without the empty ones.

    Args:
        path: A file, or a folder whose files are read in the order of their paths.
        field: The key that holds the text in JSON and JSON Lines.
        token_dtype: The type of the ids in a .bin file.
        length: A row of ids, which does not say where its documents end, is split into parts of this length.
    """
    if not path.exists():
        raise NotFoundError(f"There is no file or folder at {path}.")
    kind, files = main_files(path) if path.is_dir() else (kind_of_file(path), [path])
    for file in files:
        if kind == TOKEN_FILES:
            yield from _rows_of_ids(file, token_dtype, length)
        elif kind != TEXT:
            yield from read_json_texts(file, field)
        elif path.is_dir():
            yield from filter(len, [read_text(file)])
        else:
            yield from _paragraphs(file)


def _paragraphs(file: Path) -> Iterator[str]:
    for is_blank, lines in groupby(read_lines(file), key=str.isspace):
        if not is_blank:
            yield "".join(lines).removesuffix("\n")


def _rows_of_ids(file: Path, token_dtype: str | None, length: int) -> Iterator[np.ndarray]:
    ids = open_token_file(file, token_dtype)
    if file.suffix.lower() == ".npy":
        shape = np.lib.format.open_memmap(file, mode="r").shape
        length = max(1, shape[-1]) if len(shape) > 1 else length
    for start in range(0, ids.count, length):
        yield ids.cut(start, start + length).read()
