"""Text as people save it, and bytes as tokens."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from attnres_lens.errors import InputError, NotFoundError

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_text(path: Path) -> str:
    """A file's text, without its byte-order mark and with plain newlines. No encoding is guessed."""
    return "".join(read_lines(path))


def read_lines(path: Path, longest: int = -1) -> Iterator[str]:
    """The text of `read_text`, a line at a time. Lines of more than `longest` characters come in parts."""
    if not path.is_file():
        raise NotFoundError(f"There is no text file at {path}.")
    with path.open("rb") as file:
        start = file.read(4)
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")
    number = 1
    # Bad UTF-8 becomes lone surrogates, so that the message can name its line.
    with path.open(encoding=encoding, errors="surrogateescape" if encoding == "utf-8-sig" else "strict") as text:
        try:
            while line := text.readline(longest):
                if "\0" in line:
                    raise InputError(
                        f"{path} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark. Save it as UTF-8."
                    )
                if not line.isascii() and (bad := _SURROGATE.search(line)):
                    byte = ord(bad[0]) - 0xDC00
                    raise InputError(f"{path} is not UTF-8 text (line {number}: byte {byte:#x}). Save it as UTF-8.")
                number += line.endswith("\n")
                yield line
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is damaged {encoding.upper()} ({error.reason}). Save it as UTF-8.") from error


def read_json_lines(path: Path, field: str) -> Iterator[str]:
    """The text under `field` in each line's object, with plain newlines. Blank lines and texts are passed over."""
    for number, line in enumerate(read_lines(path), start=1):
        # Files that were joined with `cat` have a byte-order mark at each seam.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        place = f"Line {number} of {path}"
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{place} is not JSON ({error.msg}). JSON Lines has one whole object a line.") from error
        if not isinstance(row, dict):
            raise InputError(f"{place} is not a JSON object. JSON Lines has one whole object a line.")
        if field not in row:
            raise InputError(f"{place} has no {field!r}, only {list(row)!r:.200}. Name the text's key with --field.")
        if not isinstance(text := row[field], str):
            raise InputError(f"{place} has {json.dumps(text):.40} under {field!r}, which must be text.")
        if _SURROGATE.search(text):
            raise InputError(f"{place} holds half of a surrogate pair, which is no character. Mend or remove it.")
        if text:
            yield text.replace("\r\n", "\n").replace("\r", "\n")


def require_characters(text: str) -> str:
    """An argument in another encoding than the terminal's reaches Python as lone surrogates."""
    if bad := _SURROGATE.search(text):
        raise InputError(f"The text is not valid Unicode, at character {bad.start()}. Give it as UTF-8.")
    return text


class ByteTokenizer:
    """One token per UTF-8 byte."""

    vocab_size = 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="backslashreplace")
