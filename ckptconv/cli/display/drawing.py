"""Draws on a terminal with rich. No word, number, path or command is ever split."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

import rich.progress
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from ckptconv.cli.display.text import (
    COLUMN_GAP,
    Styled,
    Table,
    escape_unencodable,
    escape_unprintable,
)

if TYPE_CHECKING:
    from ckptconv.engine.progress import Progress

_QUOTED_COMMAND = r"`[^`]*`"
_MIN_DETAILS_WIDTH = 76  # columns; on fewer, the bar's line would wrap
_BAR_WIDTH = 20
_UNLIMITED_WIDTH = 100_000  # columns; lets rich lay out a tree without cutting a name short


class _NarrowTree(Tree):
    """A tree with half of rich's usual indent per level, since tensor names nest deeply."""

    ASCII_GUIDES = ("  ", "| ", "+ ", "` ")
    TREE_GUIDES = [("  ", "│ ", "├ ", "└ ")] * 3  # plain, bold and underlined


def make_console(stream: TextIO) -> Console:
    """Return a console for `stream`. Markup is off, so [bold] in a tensor's name stays as it is."""
    is_plain = bool(os.environ.get("NO_COLOR")) or not stream.isatty()
    return Console(
        file=stream,
        color_system=None if is_plain else "auto",
        markup=False,
        emoji=False,
        highlight=False,
        soft_wrap=True,
    )


def print_line(stream: TextIO, pieces: Sequence[Styled], hanging: int | None) -> None:
    """Print one line, or wrap it if `hanging` gives the indent of the lines after the first."""
    console = make_console(stream)
    text = Text()
    for piece in pieces:
        text.append(escape_unencodable(escape_unprintable(piece.text), stream), piece.style)
    offsets = [] if hanging is None else _find_line_starts(text.plain, hanging, console)
    for number, line in enumerate(text.divide(offsets)):
        if number and hanging:
            line.pad_left(hanging)
        line.rstrip()
        console.print(line)


def _find_line_starts(text: str, hanging: int, console: Console) -> list[int]:
    """Return the offset at which each line after the first starts.

    rich would fold a word that is wider than the line, and break a command at its spaces. So it
    wraps placeholder text, in which each thing that must stay whole is one word that fits.
    """
    width = max(1, console.width - hanging)
    units = list(_compile_word_pattern().finditer(text, hanging))
    placeholder_text = ""
    for unit in units:
        word = unit[0].rstrip()
        spaces = unit[0][len(word) :]
        placeholder_text += "x" * min(width, cell_len(word) or 1) + spaces

    starts = []
    placed = 0
    for line in Text(placeholder_text).wrap(console, width):
        placed += len(line.plain.split())
        if placed < len(units):
            starts.append(units[placed].start())
    return starts


def _compile_word_pattern() -> re.Pattern[str]:
    """Return a pattern for a word and its trailing spaces. A command or typed path is one word."""
    paths_with_spaces = [word.rstrip("/") for word in sys.argv[1:] if " " in word.strip()]
    parts = "|".join([*map(re.escape, paths_with_spaces), _QUOTED_COMMAND, r"\S"])
    return re.compile(rf"(?:{parts})+ *")


def print_table(stream: TextIO, table: Table) -> None:
    """Print a table. A name or a remark that would make a row too wide gets a line of its own."""
    console = make_console(stream)
    names = [table.title, *_format_row_names(table, console)]
    remarks = ["", *(escape_unprintable(row.remark) for row in table.rows)]
    cells = table.align_cells(table.rows)
    room = console.width - len(cells[0])
    width = max((cell_len(name) for name in names if cell_len(name) <= room), default=0)

    for number, (name, remark) in enumerate(zip(names, remarks, strict=True)):
        fits = cell_len(name) <= room
        line = set_cell_size(name if fits else "", width) + cells[number]
        with_remark = line + COLUMN_GAP + remark
        parts = [with_remark] if cell_len(with_remark) <= console.width else [line, f"    {remark}"]
        if not fits:
            parts.insert(0, name)
        for part in filter(str.strip, parts):
            console.print(escape_unencodable(part.rstrip(), stream), style="" if number else "dim")


def _format_row_names(table: Table, console: Console) -> list[str]:
    """Return each row's name, preceded in a tree by the branches that lead to it."""
    if not table.is_tree:
        return [escape_unprintable(row.name) for row in table.rows]
    path: list[Tree] = [_NarrowTree("", hide_root=True)]
    for row in table.rows:
        del path[row.depth + 1 :]
        path.append(path[-1].add(Text(escape_unprintable(row.name) or "''")))
    lines = console.render_lines(path[0], console.options.update(width=_UNLIMITED_WIDTH), pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


@contextmanager
def progress_bar(verb: str, stays: bool, counts_bytes: bool) -> Iterator[Progress]:
    """Yield a callback that updates a bar, shown from the first call and erased unless `stays`."""
    console = Console(stderr=True)
    details: list[rich.progress.ProgressColumn] = [rich.progress.MofNCompleteColumn()]
    if counts_bytes:
        details = [rich.progress.DownloadColumn(), rich.progress.TransferSpeedColumn()]
    bar = rich.progress.Progress(
        verb,
        rich.progress.BarColumn(min(_BAR_WIDTH, console.width // 4)),
        rich.progress.TaskProgressColumn(),
        *(details if console.width >= _MIN_DETAILS_WIDTH else []),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=not stays,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(verb)

    def stop() -> None:
        if bar.live.is_started:
            bar.stop()

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if done < total:
            with suppress(RuntimeError):  # the bar's refresh thread could not be started
                bar.start()
        else:
            stop()

    try:
        yield update
    finally:
        stop()
