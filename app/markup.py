"""Tables and notes as HTML, in which a user's text is escaped. Streamlit's own would read it as Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

import streamlit as st


@dataclass(frozen=True)
class Cell:
    text: str
    small: str = ""
    """A second line."""
    style: str = ""
    """A class of style.css."""
    dot: str = ""
    """A run's colour."""


def _html(cell: Cell | str) -> str:
    cell = cell if isinstance(cell, Cell) else Cell(cell)
    dot = f"<i class='dot' style='background: {escape(cell.dot)}'></i>" if cell.dot else ""
    small = f"<small>{escape(cell.small)}</small>" if cell.small else ""
    return f"{dot}<span class='{escape(cell.style)}'>{escape(cell.text)}</span>{small}"


def table(name: str, head: Sequence[Cell | str], rows: Iterable[Iterable[Cell | str]]) -> None:
    top = "".join(f"<th>{_html(it)}</th>" for it in head)
    body = "".join(f"<tr>{''.join(f'<td>{_html(it)}</td>' for it in row)}</tr>" for row in rows)
    st.html(f"<div class='lens-table {name}'><table><thead><tr>{top}</tr></thead><tbody>{body}</tbody></table></div>")


def records(name: str, rows: Sequence[Mapping[str, Cell | str]]) -> None:
    table(name, list(rows[0]), (it.values() for it in rows))


def note(text: str, tone: Literal["quiet", "warning", "info"] = "quiet", lead: Cell | str = "") -> None:
    st.html(f"<p class='lens-note {tone}'>{f'<b>{_html(lead)}</b> ' if lead else ''}{escape(text)}</p>")


def color_chips(colors: Sequence[str]) -> None:
    """The chosen runs in the sidebar serve as a legend."""
    rules = (f".st-key-run [data-tag]:nth-of-type({n}) {{ --run: {it}; }}" for n, it in enumerate(colors, 1))
    st.html(f"<style>{' '.join(rules)}</style>")
