"""Write text into Markdown, CSV and terminal tables so that it stays text."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ..readers.export_format import escape_formula

Grid = Sequence[Sequence[str]]  # rows of plain text, the header first

# A bracket that starts no link and an underscore inside a word are inert, and stay readable in the source.
MARKDOWN_SYNTAX = re.compile(r"[\\`*|$~]|\](?=[(:])|(?<![^\W_])_|_(?![^\W_])")
HTML_ENTITIES = str.maketrans({"<": "&lt;", ">": "&gt;", "&": "&amp;"})
BLOCK_MARKER = re.compile(r"^(\d*)((?<=\d)[.)]|(?<!\d)[#+-])(?=[\s#+-]|$)")


def escape_markdown(text: str) -> str:
    inline = MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split())).translate(HTML_ENTITIES)
    return BLOCK_MARKER.sub(r"\1\\\2", inline)


def format_code_point(character: str) -> str:
    """A stand-in for a character that a font lacks."""
    return f"[U+{ord(character):04X}]"


def format_plain_table(grid: Grid) -> str:
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in grid)


def format_markdown_table(grid: Grid) -> str:
    header, *body = ("| " + " | ".join(map(escape_markdown, row)) + " |" for row in grid)
    return "\n".join([header, "|" + "---|" * len(grid[0]), *body])


def encode_csv(frame: pd.DataFrame) -> bytes:
    """An apostrophe precedes text that a spreadsheet would run as a formula."""

    def escape_cell(cell: Any) -> Any:
        return escape_formula(cell) if isinstance(cell, str) else cell

    escaped = frame.copy()
    for name in frame.select_dtypes(exclude="number"):
        escaped[name] = pd.Series([escape_cell(cell) for cell in frame[name]], index=frame.index, dtype=object)
    return escaped.rename(columns=escape_cell).to_csv(index=False, lineterminator="\n").encode()
