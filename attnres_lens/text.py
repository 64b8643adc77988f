"""Reading text files as people save them, and a tokenizer that turns text into bytes."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attnres_lens.errors import InputError, NotFoundError

_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_OF_BYTE_ZERO = 0xDC00
_ONE_OBJECT_A_LINE = "JSON Lines has one whole object a line."

#: How the binary formats begin that people mistake for text or for bare token ids.
_SIGNATURES = {
    rb"\x93NUMPY": "an array written by np.save",
    rb"PK\x03\x04": "a zip archive, as torch.save and np.savez write",
    rb"\x80\x02\x8a\x0a|\x80[\x04\x05]\x95": "a pickle, as torch.save and pickle.dump write",
    rb'.{4}\x00{4}\{"': "a safetensors file",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY": "a compressed file",
    rb"PAR1\x15": "a Parquet table",
    rb"ARROW1\x00|\xff\xff\xff\xff..\x00\x00\x10\x00": "an Arrow table",
    rb"\x89HDF": "an HDF5 file",
}


def binary_format(path: Path) -> str | None:
    """Name the binary format that a file begins with, in words for a message. Return None if it is no known one."""
    start = _first_bytes(path, 16)
    for signature, description in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return description
    return None


def read_text(path: Path) -> str:
    """Return a file's text, without its byte-order mark and with plain newlines.

    The file must be UTF-8, or UTF-16 or UTF-32 with a byte-order mark. No other encoding is guessed.
    """
    return "".join(read_lines(path))


def read_lines(path: Path, longest: int = -1) -> Iterator[str]:
    """Yield the text that `read_text` returns, a line at a time.

    Args:
        path: The text file.
        longest: A line of more characters than this comes in several parts. By default lines are never split.
    """
    if not path.is_file():
        raise NotFoundError(f"There is no text file at {path}.")
    format_name = binary_format(path)
    if format_name is not None:
        raise InputError(f"{path} is not text: it is {format_name}. Unpack it, or save its content as UTF-8 text.")
    encoding = json.detect_encoding(_first_bytes(path, 4))
    if encoding.endswith(("-le", "-be")):  # a guess from NUL bytes, which a file of token ids has as well
        raise _nul_bytes_error(path)

    # Bad UTF-8 is let through as lone surrogates, so that the message can name its line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    line_number = 1
    with path.open(encoding=encoding, errors=errors) as file:
        try:
            for line in iter(lambda: file.readline(longest), ""):
                _require_text(line, line_number, path)
                if line.endswith("\n"):
                    line_number += 1
                yield line
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is damaged {encoding.upper()} ({error.reason}). Save it as UTF-8.") from error


def _first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def _nul_bytes_error(path: Path) -> InputError:
    return InputError(f"{path} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")


def _require_text(line: str, line_number: int, path: Path) -> None:
    if "\0" in line:
        raise _nul_bytes_error(path)
    surrogate = None if line.isascii() else _SURROGATE.search(line)
    if surrogate:
        byte = ord(surrogate[0]) - _SURROGATE_OF_BYTE_ZERO
        raise InputError(f"{path} is not UTF-8 text (line {line_number}: byte {byte:#x}). Save it as UTF-8.")


def read_json_texts(path: Path, field: str) -> Iterator[str]:
    """Yield the text of each object in a JSON file, with plain newlines. Empty texts are passed over.

    Args:
        path: JSON Lines, or a file of one object that is indented over several lines.
        field: The key under which each object holds its text.
    """
    for place, row in _json_objects(path):
        if field not in row:
            raise InputError(f"{place} has no {field!r}, only {list(row)!r:.200}. Name the text's key with --field.")
        text = row[field]
        if not isinstance(text, str):
            raise InputError(f"{place} has {json.dumps(text):.40} under {field!r}, which must be text.")
        if _SURROGATE.search(text):
            raise InputError(f"{place} holds half of a surrogate pair, which is no character. Mend or remove it.")
        if text:
            yield text.replace("\r\n", "\n").replace("\r", "\n")


def _json_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object, after the words by which a message says where it is."""
    lines = read_lines(path)
    for line_number, raw_line in enumerate(lines, start=1):
        # Files that were joined with `cat` have a byte-order mark at each seam.
        line = raw_line.lstrip("\ufeff").strip()
        if line == "{":
            place = f"The object from line {line_number} of {path}"
            yield place, _parse_object(line + "".join(lines), place)
        elif line:
            place = f"Line {line_number} of {path}"
            yield place, _parse_object(line, place)


def _parse_object(source: str, place: str) -> dict[str, Any]:
    if source.startswith("["):
        raise InputError(f"{place} is a list, not a JSON object. {_ONE_OBJECT_A_LINE} Convert it with: jq -c '.[]'")
    try:
        row = json.loads(source)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{place} is not JSON ({reason}). {_ONE_OBJECT_A_LINE}") from error
    if not isinstance(row, dict):
        raise InputError(f"{place} is not a JSON object. {_ONE_OBJECT_A_LINE}")
    return row


def require_characters(text: str) -> str:
    """Return `text`, or raise an `InputError` if it is not valid Unicode.

    A command-line argument in another encoding than the terminal's reaches Python as lone surrogates.
    """
    surrogate = _SURROGATE.search(text)
    if surrogate:
        raise InputError(f"The text is not valid Unicode, at character {surrogate.start()}. Give it as UTF-8.")
    return text


class ByteTokenizer:
    """This tokenizer makes one token of each UTF-8 byte."""

    vocab_size = 256

    def encode(self, text: str) -> list[int]:
        """Return the UTF-8 bytes of `text`."""
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the bytes `ids`. A part of a character is written as an escape."""
        return bytes(ids).decode(errors="backslashreplace")
