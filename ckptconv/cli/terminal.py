"""Everything that reaches the terminal passes through here, and stays text.

Results are plain lines, never wrapped, so that a path can be copied. rich draws only the progress
bar: importing it would take a quarter of the time of `inspect`.
"""

from __future__ import annotations

import json
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_OUR_LINE_BREAK = re.compile(
    r"\n(?=  ckptconv (?:extract-policy|watch) |Or, if you trust the file )"
)
Piece = str | tuple[str, str]  # text, or text and its style


class Stopped(BaseException):
    """Ctrl-C or SIGTERM. It unwinds the stack, so that staging is cleaned up."""

    def __init__(self, number: int) -> None:
        self.number = number


def stop(number: int, frame: object) -> None:
    for again in (signal.SIGINT, signal.SIGTERM):
        signal.signal(again, signal.SIG_IGN)  # cleaning up is short, and must finish
    raise Stopped(number)


def printable(text: str) -> str:
    """Escapes, line breaks and direction marks from a checkpoint are spelt out."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def _write(stream: TextIO, pieces: Iterable[Piece]) -> None:
    has_colour = (
        stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    line = ""
    for piece in pieces:
        text, style = (piece, "") if isinstance(piece, str) else piece
        line += (
            f"\x1b[{_STYLES[style]}m{printable(text)}\x1b[0m"
            if style and has_colour
            else printable(text)
        )
    encoding = stream.encoding or "utf-8"
    stream.write(line.rstrip(" ").encode(encoding, "backslashreplace").decode(encoding) + "\n")


def say(*pieces: Piece) -> None:
    _write(sys.stdout, pieces)


def say_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value) + "\n")


def can_draw() -> bool:
    return (sys.stdout.encoding or "").lower().startswith("utf")


def warn(*messages: str) -> None:
    sys.stdout.flush()
    for message in messages:
        _write(sys.stderr, [("warning:", "yellow"), " ", message])


def fail(message: str, exit_code: int, as_json: bool) -> None:
    """Only a command to copy gets a line of its own."""
    if as_json:
        say_json({"error": message, "exit_code": exit_code})
    sys.stdout.flush()
    first, *others = _OUR_LINE_BREAK.split(message)
    _write(sys.stderr, [("error:", "red"), " ", first])
    for line in others:
        _write(sys.stderr, [line])


def table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[str] = ()) -> None:
    """Columns that are empty throughout are left out. `right` names those of numbers."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = {
        i: max(len(row[i]) for row in cells) for i in range(len(header)) if any(r[i] for r in rows)
    }
    for row in cells:
        line = "  ".join(
            row[i].rjust(w) if header[i] in right else row[i].ljust(w) for i, w in widths.items()
        )
        say((line.rstrip(), "dim" if row is cells[0] else ""))


def size(amount: float) -> str:
    return _scaled(amount, (" B", " kB", " MB", " GB", " TB"))


def count(amount: float) -> str:
    return f"{amount:,}" if amount < 1e6 else _scaled(amount, ("", "k", "M", "B", "T"))


def _scaled(amount: float, units: Sequence[str]) -> str:
    for unit in units:
        if amount < 999.5 or unit == units[-1]:
            break
        amount /= 1000
    return f"{amount:.3g}{unit}"


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


@contextmanager
def progress_bar(
    what: str, quiet: bool, stays: bool = False
) -> Iterator[Callable[[int, int], None] | None]:
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = (what, progress.BarColumn(20), progress.TaskProgressColumn(),
               progress.DownloadColumn(),
               progress.TransferSpeedColumn(), progress.TimeRemainingColumn())  # fmt: skip
    bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=not stays,
                            redirect_stdout=False, redirect_stderr=False)  # fmt: skip
    task = bar.add_task(what)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if done < total:
            bar.start()
        elif bar.live.is_started:
            bar.stop()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
