"""python -m tests.support.transcripts [PAGE ...] writes today's output into the docs' examples.

A `console` block has commands, each after "$ ", and their output. A line of "..." stands for any
lines, and times and total sizes may differ. A page's blocks run in order, in one folder.
The table of warnings is written from their declarations.
"""

import contextlib
import importlib
import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from ckptconv.cli.main import run
from ckptconv.warning_kinds import Warn
from tests.support.cases import ROOT
from tests.support.hub import TOKEN, Hub

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?<!<!-- illustration -->\n)^```(console|python)\n(.*?)^```", re.DOTALL | re.MULTILINE
)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.MULTILINE)
_WARNINGS_HEADER = "| warning | why the output is right |\n| --- | --- |\n"
_WARNINGS = re.compile(re.escape(_WARNINGS_HEADER) + r"(\|.*\n)*")
_TIME = re.compile(r"\([0-9.]+ k?B in [0-9.]+ s\)|\d\d:\d\d:\d\d")


@contextlib.contextmanager
def a_local_hub():
    """Commands that upload reach the tests' own server, which the page shows as the Hub."""
    server = Hub()
    settings = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": os.path.abspath("hub")}
    settings |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
    with server, mock.patch.dict(os.environ, settings):
        yield server.url
        server.shutdown()


def _in_a_shell(command):
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.stdout.decode()


def output_of(command):
    """What a pipe would get of both streams."""
    command = command.replace("\\\n", "")
    if "push " in command:
        with a_local_hub() as url:
            output = _in_a_shell(command).replace(url, "https://huggingface.co")
        return re.sub("(?<=/commit/)[0-9a-f]+", "...", output)
    if not command.startswith("ckptconv ") or "|" in command:
        return _in_a_shell(command)
    printed = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        run(shlex.split(command)[1:])
    return printed.buffer.getvalue().decode()


def agrees(shown, output):
    parts = re.split(r"(?m)^\.\.\.\n", _TIME.sub("TIME", shown))
    has_an_unshown_error = "error:" in output and "error:" not in shown
    pattern = "(?s:.*)".join(map(re.escape, parts))
    return bool(re.fullmatch(pattern, _TIME.sub("TIME", output))) and not has_an_unshown_error


def _transcript(text):
    _, *parts = _COMMAND.split(text)
    lines = []
    for command, shown in zip(parts[::2], parts[1::2], strict=True):
        output = output_of(command)
        lines += [f"$ {command}\n", shown if agrees(shown, output) else output]
    return "".join(lines)


def _table_of_warnings():
    rows = [f"| {_as_cell(kind.template)} | {kind.reason} |\n" for kind in Warn]
    return _WARNINGS_HEADER + "".join(rows)


def _as_cell(template):
    """A warning's text, with each varying part in capitals."""
    text = re.sub(r"\{(\w+)[^}]*\}", lambda field: field[1].upper(), template)
    return f"``{text}``" if "`" in text else f"`{text}`"


def as_of_today(page):
    """The page's text, with each output that is no longer true replaced. Its Python is run too."""
    namespace = {}

    def ran(block):
        language, text = block.groups()
        if language == "console":
            return f"```console\n{_transcript(text)}```"
        importlib.invalidate_caches()
        exec(text, namespace)
        return block[0]

    for name in ("fixtures", "examples"):
        Path(name).symlink_to(ROOT / name)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with (
        mock.patch.dict(os.environ, PATH=path, PYTHONUNBUFFERED="1"),
        mock.patch("sys.path", [os.getcwd(), *sys.path]),
    ):
        text = BLOCK.sub(ran, page.read_text())
    text = _WARNINGS.sub(lambda _: _table_of_warnings(), text)
    for name in list(sys.modules):  # the policy folders that the page imported
        if Path(name.partition(".")[0], "policy.py").exists():
            del sys.modules[name]
    return text


if __name__ == "__main__":
    for page in [Path(name).absolute() for name in sys.argv[1:]] or PAGES:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            page.write_text(as_of_today(page))
