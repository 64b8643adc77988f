"""Tables and notes as HTML, in which a user's text is escaped. Streamlit's own would read it as Markdown."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

import streamlit as st

Tone = Literal["quiet", "warning", "info"]


@dataclass(frozen=True)
class Cell:
    """A cell of a table, or the lead of a note."""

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
    """Show a table. `name` is its class in style.css."""
    top = "".join(f"<th>{_html(cell)}</th>" for cell in head)
    body = "".join(f"<tr>{''.join(f'<td>{_html(cell)}</td>' for cell in row)}</tr>" for row in rows)
    st.html(f"<div class='lens-table {name}'><table><thead><tr>{top}</tr></thead><tbody>{body}</tbody></table></div>")


def heading(title: str, caption: str) -> None:
    """Show a card's title and caption. What stands between backticks is set as code."""
    text = re.sub("`([^`]+)`", r"<code>\1</code>", escape(caption))
    st.html(f"<div class='lens-head'><h3>{escape(title)}</h3><p>{text}</p></div>")


def note(text: str, tone: Tone = "quiet", lead: Cell | str = "") -> None:
    """Show a sentence, after a `lead` in bold."""
    st.html(f"<p class='lens-note {tone}'>{f'<b>{_html(lead)}</b> ' if lead else ''}{escape(text)}</p>")


def color_chips(colors: Sequence[str]) -> None:
    """Colour the chosen runs in the sidebar, so that they serve as a legend."""
    rules = (f".st-key-run [data-tag]:nth-of-type({n}) {{ --run: {color}; }}" for n, color in enumerate(colors, 1))
    st.html(f"<style>{' '.join(rules)}</style>")


def examples_banner(folder: str) -> None:
    """Say in one line that the runs are examples. It unfolds to say how to get one's own."""
    steps = (
        f"Yours take their place as soon as they are written to {escape(folder)}<br>"
        "<code>attnres-lens demo</code> trains three small models.<br>"
        "<code>attnres-lens capture openai-community/gpt2</code> measures a pretrained one."
    )
    summary = "<b>These are example runs.</b> For your own, try <code>attnres-lens demo</code>"
    st.html(f"<details class='lens-note info'><summary>{summary}</summary>{steps}</details>")
