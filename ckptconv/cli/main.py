from __future__ import annotations

import os
import re
import signal
import sys
from typing import Annotated

import typer

from ckptconv.cli import convert, diff, extract_policy, inspect, push, terminal, watch, zero_to_fp32
from ckptconv.errors import CkptconvError
from ckptconv.version import __version__

app = typer.Typer(
    name="ckptconv",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (inspect, convert, extract_policy, diff, watch, push, zero_to_fp32):
    app.command(module.__name__.rpartition(".")[2].replace("_", "-"))(module.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        terminal.say(f"ckptconv {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Free a trained model from the framework that trained it.

    \b
    Start with:
      ckptconv inspect CHECKPOINT
    """


def _with_ray_address(arguments: list[str]) -> list[str]:
    """typer has no flag whose value is optional. An address has a colon, or is a word of Ray's."""
    following = [*arguments[1:], ""]
    return [
        "--ray=auto"
        if word == "--ray" and not re.fullmatch(r"auto|local|\S+:[0-9]+", after)
        else word
        for word, after in zip(arguments, following, strict=False)
    ]


def run(arguments: list[str]) -> int:
    """The exit code of one command line."""
    try:
        return int(
            app(
                _with_ray_address(arguments) or ["--help"],
                prog_name="ckptconv",
                standalone_mode=False,
            )
            or 0
        )
    except CkptconvError as error:
        terminal.fail(str(error), error.exit_code, as_json="--json" in arguments)
        return error.exit_code
    except typer.TyperException as error:
        words = [
            word for word in arguments[:1] if any(c.name == word for c in app.registered_commands)
        ]
        advice = f"Try `{' '.join(['ckptconv', *words])} --help`."
        terminal.fail(
            f"{error.format_message().rstrip('.')}. {advice}", 2, as_json="--json" in arguments
        )
        return 2


def main() -> None:
    # The engine has its own threads, and BLAS's would only spin beside them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, terminal.stop)
    signal.signal(signal.SIGINT, terminal.stop)
    try:
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except terminal.Stopped as stopped:
        code = 128 + stopped.number
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 128 + signal.SIGPIPE
    sys.exit(code)
