"""Draws docs/inspect.svg from the real output of `inspect`. Run it from the repository's root."""

import contextlib
import io
import os
import shutil
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from ckptconv.cli.main import run


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


target = Path("docs/inspect.svg").absolute()
os.environ.update(TERM="xterm", NO_COLOR="", COLUMNS="80")
source = Path("fixtures/checkpoints/tune-pbt-2.10/input").absolute()
with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(Terminal()) as shown:
    os.chdir(folder)
    shutil.copytree(source, "pbt_run")
    run(["inspect", "pbt_run"])
console = Console(record=True, width=80, file=io.StringIO())
console.print(Text.from_ansi(shown.getvalue().rstrip()))
picture = console.export_svg(title="ckptconv inspect pbt_run")
start, stop = picture.index("@font-face"), picture.index(".terminal-", picture.index("@font-face"))
target.write_text(picture[:start] + picture[stop:])  # without fonts from the web
