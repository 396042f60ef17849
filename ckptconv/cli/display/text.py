"""Styled text, tables and number formatting, for both terminals and pipes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TextIO

COLUMN_GAP = "  "


@dataclass(frozen=True)
class Styled:
    """Text and one of rich's styles, such as "bold" or "red". A pipe gets the text alone."""

    text: str
    style: str


Piece = str | Styled


@dataclass(frozen=True)
class Row:
    """One line of a table. In a tree, it belongs to the nearest row above that is less deep."""

    name: str
    cells: Sequence[str]
    remark: str = ""
    depth: int = 0


@dataclass(frozen=True)
class Table:
    """Named rows under headings. A column that is empty throughout is left out."""

    title: str  # the heading of the names
    headings: Sequence[str]
    rows: Sequence[Row]
    numeric: Sequence[str] = ()  # the headings of the columns that are aligned to the right
    is_tree: bool = False

    def align_cells(self, rows: Sequence[Row]) -> list[str]:
        """Return the headings, and then the cells of each row, as lines of aligned columns."""
        lines = [""] * (len(rows) + 1)
        for index, heading in enumerate(self.headings):
            cells = [escape_unprintable(row.cells[index]) for row in rows]
            if any(cells):
                width = max(map(len, [heading, *cells]))
                pad = str.rjust if heading in self.numeric else str.ljust
                for number, cell in enumerate([heading, *cells]):
                    lines[number] += COLUMN_GAP + pad(cell, width)
        return lines

    def plain_lines(self) -> list[str]:
        """Return lines for a pipe. A tree becomes a list of full names, for grep and --include."""
        rows = self._flatten_rows()
        names = [self.title, *(escape_unprintable(row.name) for row in rows)]
        remarks = ["", *(row.remark for row in rows)]
        width = max(map(len, names))
        parts = zip(names, self.align_cells(rows), remarks, strict=True)
        return [name.ljust(width) + cells + COLUMN_GAP + remark for name, cells, remark in parts]

    def _flatten_rows(self) -> list[Row]:
        """Return the non-empty rows, each named by its full dotted path."""
        rows = []
        path: list[str] = []
        for row in self.rows:
            path[row.depth :] = [row.name]
            if any(row.cells):
                rows.append(replace(row, name=".".join(path)))
        return rows


def escape_unprintable(text: str) -> str:
    """Escape control characters, line breaks and direction marks, as Python would."""
    if text.isprintable():
        return text
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    return character if character.isprintable() else ascii(character).strip("'")


def escape_unencodable(text: str, stream: TextIO) -> str:
    """Escape the characters that the stream's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_size(amount: int) -> str:
    """Format a number of bytes, such as 1.25 GB."""
    return _format_scaled(amount, (" B", " kB", " MB", " GB", " TB"))


def format_count(amount: int) -> str:
    """Format a number of parameters, such as 4,610 or 7.24B."""
    if amount < 1_000_000:
        return f"{amount:,}"
    return _format_scaled(amount, ("", "k", "M", "B", "T"))


def _format_scaled(amount: float, units: Sequence[str]) -> str:
    *smaller_units, largest_unit = units
    for unit in smaller_units:
        if amount < 999.5:  # any more would be rounded to four digits
            return f"{amount:.3g}{unit}"
        amount /= 1000
    return f"{amount:.3g}{largest_unit}"


def pluralize(amount: int, noun: str) -> str:
    if amount == 1:
        return f"1 {noun}"
    return f"{amount:,} {noun}s"
