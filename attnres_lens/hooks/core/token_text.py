"""One token as text, also where it holds only a part of a character."""

import re
from typing import Any

REPLACEMENT = "\ufffd"

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(0x100)) - set(_PRINTABLE_BYTES))
#: A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE_BYTES}
_BYTE_OF_LETTER |= {chr(0x100 + number): byte for number, byte in enumerate(_OTHER_BYTES)}
#: SentencePiece spells a lone byte in this way.
_LONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
#: The methods by which transformers, tokenizers and SentencePiece give a token's entry in the vocabulary.
_LOOK_UPS = ("convert_ids_to_tokens", "id_to_token", "id_to_piece")


def token_text(tokenizer: Any, token: int) -> str:
    r"""Return a token's text. Bytes that are only a part of a character are written as escapes, such as `\xe2`.

    Tokenizers decode such bytes to U+FFFD, after which neighbouring tokens could not be put together again.
    """
    text = str(tokenizer.decode([token]))
    if REPLACEMENT not in text:
        return text
    content = _bytes_of(tokenizer, token)
    return text if content is None else content.decode(errors="backslashreplace")


def _bytes_of(tokenizer: Any, token: int) -> bytes | None:
    """Return the bytes that a token stands for, or None if the tokenizer does not tell."""
    if hasattr(tokenizer, "decode_single_token_bytes"):  # tiktoken
        return tokenizer.decode_single_token_bytes(token)
    look_up = next((getattr(tokenizer, name) for name in _LOOK_UPS if hasattr(tokenizer, name)), None)
    entry = None if look_up is None else look_up(token)
    if not isinstance(entry, str):
        return entry if isinstance(entry, bytes) else None
    lone_byte = _LONE_BYTE.fullmatch(entry)
    if lone_byte:
        return bytes.fromhex(lone_byte[1])
    if all(letter in _BYTE_OF_LETTER for letter in entry):
        return bytes(_BYTE_OF_LETTER[letter] for letter in entry)
    return None
