"""Parsing is argparse's: importing typer takes as long as converting a gigabyte."""

from __future__ import annotations

import argparse
import gc
import importlib
import os
import signal
import sys
from typing import Any, NoReturn

from ckptconv.cli import terminal
from ckptconv.errors import CkptconvError, UsageError
from ckptconv.version import __version__

# Each is a module here, with add_arguments() and run(). Only the one that is used is imported.
COMMANDS = {
    "inspect": "say what a checkpoint or run is, and what to do with it",
    "convert": "write weights as .pt, safetensors or a Hugging Face folder",
    "extract-policy": "write a policy that acts without its framework",
    "diff": "compare two checkpoints",
    "watch": "export each new checkpoint of a run while it trains",
    "push": "upload a folder to the Hugging Face Hub",
    "zero-to-fp32": "stand in for DeepSpeed's zero_to_fp32.py",
}
_ABOUT = """Free a trained model from the framework that trained it.

Start with:
  ckptconv inspect CHECKPOINT"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        options |= {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(**options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Try `{self.prog} --help`.")


def build_parser(wanted: list[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="ckptconv", description=_ABOUT)
    parser.add_argument("--version", action="version", version=f"ckptconv {__version__}")
    parser.add_argument(
        "--completion",
        choices=["bash", "zsh", "fish"],
        metavar="SHELL",
        help='print the script for bash, zsh or fish, as in eval "$(ckptconv --completion bash)"',
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", prog="ckptconv")
    for name, summary in COMMANDS.items():
        if name not in wanted:
            commands.add_parser(name, help=summary)
            continue
        module = importlib.import_module(f"ckptconv.cli.{name.replace('-', '_')}")
        one = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(one)
        places = (action.metavar for action in one._actions if not action.option_strings)
        one.usage = f"ckptconv {name} {' '.join(map(str, places))} [options]"
        one.set_defaults(run=module.run)
    return parser


def run(arguments: list[str]) -> int:
    """The exit code of one command line."""
    try:
        parser = build_parser(arguments[:1])
        options = vars(parser.parse_args(arguments))
        if shell := options.pop("completion"):
            import argcomplete

            sys.stdout.write(argcomplete.shellcode(["ckptconv"], shell=shell))
            return 0
        if "run" not in options:
            parser.print_help()
            return 0
        return int(options.pop("run")(**options) or 0)
    except SystemExit:  # after --help or --version
        return 0
    except CkptconvError as error:
        terminal.fail(str(error), error.exit_code, as_json="--json" in arguments)
        return error.exit_code


def main() -> None:
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(build_parser(list(COMMANDS)))
    # The engine has its own threads, and BLAS's would only spin beside them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # parsing makes many objects, and hardly any cycles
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
    gc.freeze()  # so that exiting doesn't walk them all once more
    sys.exit(code)
