"""Keeping keys and passwords out of everything that is shown or stored."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

#: `user:password@` or `token@` after a scheme. A password may hold slashes, but `host:8080/` begins no password.
LOGIN = re.compile(r"(?<=://)(?:[^/:@\s]*:(?!\d+/)(?:(?!://)\S)*|[^/\s]*)@")
#: Signed URLs carry their token in the query.
QUERY = re.compile(r"\?[\w.-]+=\S*")
SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD")

#: Shorter values would hide ordinary words of a message.
SHORTEST_SECRET = 4


def without_login(text: str) -> str:
    """Return a URL, or a text that has URLs in it, without their users, passwords and queries."""
    return QUERY.sub("", LOGIN.sub("", text))


def without_secrets(message: str, url: str, storage_options: Mapping[str, Any]) -> str:
    """Return a driver's message without anything that the driver may have logged in with."""
    secrets = set(_texts_in(storage_options))
    secrets |= {value for name, value in os.environ.items() if SECRET_VARIABLE.search(name)}
    for part in LOGIN.findall(url) + QUERY.findall(url):
        for piece in re.split("[:@/?&=]", part):
            secrets |= {piece, unquote(piece)}
    message = without_login(message)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            message = re.sub(re.escape(secret), "***", message, flags=re.IGNORECASE)
    return message


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
