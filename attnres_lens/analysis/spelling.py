"""How tokens are printed: on one line, and with characters that span several tokens put together again."""

import re
from collections.abc import Sequence

import numpy as np
import xarray as xr

#: The label of a token that holds nothing but the rest of a character.
REST = "⋯"

_SIGNS = {ord("\n"): "↵", ord("\t"): "⇥"} | {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}
#: A record writes a byte that is only a part of a character in this way.
_ESCAPE = re.compile(rb"\\x([89a-f][0-9a-f])")


def on_one_line(text: str) -> str:
    """Return a text with its control characters as signs."""
    return str(text).translate(_SIGNS)


def spelled(text: str, token_id: int) -> str:
    """Return a token's text with control characters as signs. Without a tokenizer, a token goes by its id."""
    return on_one_line(text) or (f"#{token_id}" if token_id >= 0 else "?")


def labels_of(tokens: xr.Dataset) -> list[str]:
    """Return a label for each kept token, which must be in reading order.

    A character belongs to the token in which it begins. If one of its tokens was not kept, the others keep their
    escapes.
    """
    if "token_row" in tokens:
        places = zip(*(tokens[name].values for name in ("token_kind", "token_row", "token_column")), strict=True)
        return [f"patch {row}, {column}" if row >= 0 else str(kind) for kind, row, column in places]
    is_apart = (np.diff(tokens["token_position"].values) != 1) | (np.diff(tokens["token_sequence"].values) != 0)
    stretches = np.split(tokens["token_text"].values, np.flatnonzero(is_apart) + 1)
    texts = [text for stretch in stretches for text in _with_whole_characters(stretch.tolist())]
    return [spelled(text, token_id) for text, token_id in zip(texts, tokens["token_id"].values, strict=True)]


def _with_whole_characters(neighbours: Sequence[str]) -> list[str]:
    contents = [_ESCAPE.sub(lambda found: bytes.fromhex(found[1].decode()), text.encode()) for text in neighbours]
    owner_of_byte = [token for token, content in enumerate(contents) for _ in content]
    texts, offset = [""] * len(contents), 0
    for character in b"".join(contents).decode(errors="surrogateescape"):
        own_bytes = character.encode(errors="surrogateescape")
        texts[owner_of_byte[offset]] += own_bytes.decode(errors="backslashreplace")
        offset += len(own_bytes)
    return [REST if content and not text else text for text, content in zip(texts, contents, strict=True)]
