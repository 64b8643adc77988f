"""Checking a TOML table's keys and types with pydantic, and saying what is wrong in the file's own words."""

import difflib
from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict  # before Python 3.12, pydantic takes only this one

from attnres_lens.errors import InputError

_STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

#: What a value should have been, by the type of pydantic's error.
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a table",
}


class TableSchema:
    """This knows which keys a table may have, and the type of each. Every key may be left out."""

    def __init__(self, types: Mapping[str, Any]) -> None:
        self.keys = list(types)
        table_type = TypedDict("table_type", dict(types), total=False)  # type: ignore[misc]  # noqa: UP013
        self._adapter = TypeAdapter(with_config(_STRICT)(table_type))

    def check(self, table: Mapping[str, Any], place: str) -> None:
        """Raise an `InputError` for the table's first wrong key or value.

        Args:
            table: The table as tomllib read it.
            place: Where it stands in the file, in words such as "in [settings]".
        """
        try:
            self._adapter.validate_python(table)
        except ValidationError as error:
            raise InputError(self._explain(error, table, place)) from None

    def _explain(self, error: ValidationError, table: Mapping[str, Any], place: str) -> str:
        key = str(error.errors()[0]["loc"][0])
        if key not in self.keys:
            (closest,) = difflib.get_close_matches(key.lower(), self.keys, n=1, cutoff=0)
            return f"There is no key {key!r} {place}. Closest: {closest!r}."
        # A union gives one fault for each of its members.
        faults = [fault for fault in error.errors() if fault["loc"][0] == key]
        expected = [_EXPECTED.get(fault["type"]) or fault["ctx"]["expected"] for fault in faults]
        return f"{key} {place} must be {' or '.join(expected)}; got {table[key]!r:.80}."
