"""From a command line to an exit code."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Collection
from typing import Annotated, Literal

import typer

from ckptconv.cli import terminal
from ckptconv.cli.help import CommandWithHelp, GroupWithHelp
from ckptconv.errors import CkptconvError, UsageError
from ckptconv.version import __version__

# Each is a module here, whose function `run` has the flags as its parameters.
COMMANDS = {
    "inspect": "say what a checkpoint or run is, and what to do with it",
    "convert": "write weights as .pt, safetensors or a Hugging Face folder",
    "extract-policy": "write a policy that acts without its framework",
    "diff": "compare two checkpoints",
    "watch": "export each new checkpoint of a run while it trains",
    "push": "upload a folder to the Hugging Face Hub",
    "zero-to-fp32": "stand in for DeepSpeed's zero_to_fp32.py",
}
_PROGRAM = "ckptconv"
_COMPLETING = "_CKPTCONV_COMPLETE"  # set by the script that --completion prints
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_KILLED_BY = 128  # plus the signal's number, as a shell reports it

_Version = Annotated[bool, typer.Option("--version", help="print the version")]
_Completion = Annotated[
    Literal["bash", "zsh", "fish"] | None,
    typer.Option(
        "--completion",
        metavar="SHELL",
        help='print the script for bash, zsh or fish: `eval "$(ckptconv --completion bash)"`',
    ),
]


class _Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM. It unwinds the stack, so that staging is cleaned up."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def main() -> None:
    if _COMPLETING in os.environ:
        _complete()
    # The engine has its own threads, and BLAS's would only spin beside them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # parsing makes many objects, and hardly any cycles
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop)
    try:
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except _Stopped as stopped:
        code = _KILLED_BY + stopped.signal_number
    except BrokenPipeError:
        # Python flushes standard output once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = _KILLED_BY + signal.SIGPIPE
    gc.freeze()  # so that exiting doesn't walk every object once more
    sys.exit(code)


def run(arguments: list[str]) -> int:
    """Run one command line, and return its exit code."""
    try:
        return _invoke(arguments)
    except CkptconvError as error:
        terminal.fail(error, as_json="--json" in arguments)
        return error.exit_code


def _invoke(arguments: list[str]) -> int:
    """Not by typer's own main(), which has other exit codes for Ctrl-C and a closed pipe."""
    named = [word for word in arguments[:1] if word in COMMANDS]
    program = typer.main.get_command(_app(imported=named))
    try:
        with program.make_context(_PROGRAM, _with_ray_address(arguments)) as context:
            return int(program.invoke(context) or 0)
    except typer.Exit:  # after --help
        return 0
    except typer.TyperException as error:
        problem = error.format_message().strip()
        if not problem.endswith((".", "?", "?)")):
            problem += "."
        raise UsageError(f"{problem} Try `{' '.join([_PROGRAM, *named])} --help`.") from None


def _app(imported: Collection[str]) -> typer.Typer:
    """The program. Only the `imported` commands can run, so that one doesn't pay for the rest."""
    app = typer.Typer(
        cls=GroupWithHelp,
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(_without_a_command)
    for name, summary in COMMANDS.items():
        register = app.command(name, cls=CommandWithHelp, short_help=summary)
        if name in imported:
            register(importlib.import_module(f"ckptconv.cli.{name.replace('-', '_')}").run)
        else:
            register(_misplaced)
    return app


def _without_a_command(
    context: typer.Context, version: _Version = False, shell: _Completion = None
) -> None:
    """Free a trained model from the framework that trained it.

    Start with:
      ckptconv inspect CHECKPOINT
    """
    if version:
        terminal.say(f"{_PROGRAM} {__version__}")
    elif shell:
        from typer._completion_shared import get_completion_script

        script = get_completion_script(prog_name=_PROGRAM, complete_var=_COMPLETING, shell=shell)
        sys.stdout.write(script + "\n")
    elif context.invoked_subcommand is None:
        context.get_help()
    else:
        return
    raise typer.Exit


def _misplaced() -> None:
    raise UsageError(f"the command comes first. Try `{_PROGRAM} --help`.")


def _with_ray_address(arguments: list[str]) -> list[str]:
    """A bare --ray means --ray auto. typer has no options whose value may be left out."""
    spelt_out = list(arguments)
    for index, word in enumerate(arguments):
        if word == "--":
            break
        is_last = index == len(arguments) - 1
        if word == "--ray" and (is_last or arguments[index + 1].startswith("-")):
            spelt_out[index] = "--ray=auto"
    return spelt_out


def _complete() -> None:
    """Answer the shell's request for completions, and exit."""
    from typer._completion_classes import completion_init

    completion_init()
    _app(imported=COMMANDS)(prog_name=_PROGRAM, complete_var=_COMPLETING)


def _stop(signal_number: int, frame: object) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # cleaning up is short, and must finish
    raise _Stopped(signal_number)
