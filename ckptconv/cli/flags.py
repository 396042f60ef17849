"""Declares each flag once, and gives a command the flags of the function that it calls.

A flag's key is the keyword argument that it becomes, and gives it its name. To add one, add a row
to FLAGS or to the command's own table, and that keyword to the command's function.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer

from ckptconv.cli.display import terminal
from ckptconv.errors import UsageError
from ckptconv.pipeline.command_line import name_flag
from ckptconv.pipeline.options import DEFAULT_SHARD_SIZE
from ckptconv.warning_kinds import WarningText, make_no_effect_warning

# The headings under which --help lists them.
CHOOSING = "Choosing"
CHANGING = "Changing"
EXTRACTING = "Extracting"
WRITING = "Writing"
PRINTING = "Printing"

FlagValues = dict[str, Any]  # the value of each of a command's flags, by its key
Command = Callable[..., int | None]


@dataclass(frozen=True)
class Flag:
    """One option of the command line."""

    metavar: str | None  # None for a switch
    heading: str
    help: str
    type: Any = str  # `list` for a repeatable flag, and `dict` for a repeatable KEY=VALUE
    default: Any = None
    min: int | None = None
    is_hidden: bool = False
    names: str = ""  # with spaces between; only if it is not named after its key

    def make_parameter(self, key: str) -> inspect.Parameter:
        """Return the parameter from which typer makes this option."""
        option = typer.Option(
            *(self.names or name_flag(key)).split(),
            metavar=self.metavar or " ",  # or typer would show <bool>
            help=self.help,
            rich_help_panel=self.heading,
            min=self.min,
            show_default=False,
            hidden=self.is_hidden,
        )
        kind = list[str] if self.type in (list, dict) else self.type
        annotation: Any = Annotated[kind | None if self.metavar else bool, option]
        default = self.default if self.metavar else False
        keyword_only = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(key, keyword_only, default=default, annotation=annotation)

    def parse(self, key: str, value: Any) -> Any:
        """Turn typer's value into that of the keyword argument."""
        name = name_flag(key)
        if name.startswith("--no-"):
            return not value
        if self.type is not dict:
            return tuple(value or ()) if self.type is list else value
        for text in value or ():
            if "=" not in text:
                raise UsageError(f"{name} {text} has no `=` in it. It takes {self.metavar}.")
        return dict(text.split("=", 1) for text in value or ())


def switch(heading: str, help: str, names: str = "") -> Flag:
    return Flag(None, heading, help, names=names)


FLAGS = {
    "model": Flag("NAME", CHOOSING, "one model of several, such as actor or a policy's id"),
    "policy": Flag("ID", CHOOSING, "one policy of several"),
    "tag": Flag("TAG", CHOOSING, "the checkpoint with this name, or this path in SRC"),
    "iteration": Flag("N", CHOOSING, "the checkpoint of this iteration or step", int),
    "trial": Flag("ID", CHOOSING, "this trial of a run that has several"),
    "best": Flag("METRIC", CHOOSING, "the best checkpoint by this metric"),
    "mode": Flag("max|min", CHOOSING, "which end of the metric is best", Literal["max", "min"]),
    "average": Flag("N", CHOOSING, "the mean of the N newest checkpoints, or the N best", int),
    "to": Flag(
        "LAYOUT", CHANGING, "what a folder holds: pt, safetensors, gguf or hf (the default)"
    ),
    "include": Flag("GLOB", CHANGING, "keep only tensors with such a name (repeatable)", list),
    "exclude": Flag("GLOB", CHANGING, "leave out tensors with such a name (repeatable)", list),
    "rename": Flag("OLD=NEW", CHANGING, "replace the first OLD in each name (repeatable)", dict),
    "unwrap": switch(CHANGING, "remove module., _orig_mod. and the like from names"),
    "dtype": Flag(
        "DTYPE", CHANGING, "cast to float32, bfloat16, float16, float64 or, in GGUF, q8_0"
    ),
    "base": Flag("DIR", CHANGING, "the model that training started from: a folder or a Hub id"),
    "merge_lora": switch(CHANGING, "add a LoRA adapter into the weights"),
    "lora_alpha": Flag(
        "N", CHANGING, "LoRA's alpha, where the checkpoint doesn't record it", float
    ),
    "with_value": switch(CHANGING, "also write the value function, Q-networks or critic"),
    "settings": Flag(
        "KEY=VALUE", CHANGING, "state a fact that the checkpoint lacks (repeatable)", dict
    ),
    "copy": Flag(
        "GLOB", CHANGING, "also take such files, which no loader reads (repeatable)", list
    ),
    "onnx": switch(EXTRACTING, "also write the whole policy as policy.onnx"),
    "onnx_opset": Flag("N", EXTRACTING, "policy.onnx in this opset: 13 or more (18)", int),
    "onnx_float32": switch(EXTRACTING, "policy.onnx without float64, for game engines"),
    "onnx_names": Flag("rsl_rl", EXTRACTING, "policy.onnx with the inputs and outputs of rsl_rl's"),
    "c": switch(EXTRACTING, "also write the whole policy as policy.c and policy.h"),
    "c_prefix": Flag("NAME", EXTRACTING, "the prefix of the names in C (policy)"),
    "weights_only": switch(EXTRACTING, "for a custom network: write all but its code"),
    "code": Flag("FILE[:CLASS]", EXTRACTING, "for a custom network: RUN the file that defines it"),
    "trust": switch(EXTRACTING, "for a custom network: RUN the checkpoint's code, and export it"),
    "python": Flag("PATH", EXTRACTING, "the interpreter for --code or --trust"),
    "max_shard_size": Flag(
        "SIZE", WRITING, "the most in one file of a folder (5GB)", str, DEFAULT_SHARD_SIZE
    ),
    "force": switch(WRITING, "replace an existing output"),
    "dry_run": switch(WRITING, "show what would be written, and write nothing"),
    "sync": switch(WRITING, "don't wait for the disk: a power cut may then lose the output"),
    "ray": Flag("[ADDRESS]", WRITING, "write each file as a task on a Ray cluster"),
    "push": Flag("REPO", WRITING, "then upload the output to this Hub repository"),
    "revision": Flag("BRANCH", WRITING, "the branch to upload to"),
    "public": switch(WRITING, "make a new repository public"),
    "strict": switch(PRINTING, "exit 1 at any warning, and then write nothing"),
    "json": switch(PRINTING, "print one JSON object, and nothing else"),
    "quiet": switch(PRINTING, "print only warnings and errors"),
    "verbose": switch(PRINTING, "also print each choice, each check and all that was left out"),
}
UPLOAD_KEYS = ("push", "revision", "public")
TRUST_PT2 = switch(CHOOSING, "RUN the policy.pt2 of a folder that has one")
_COMMON_KEYS = ("json", "quiet", "verbose")
_PYTHON_ONLY_KEYS = ("progress", "statistics")


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help)


SrcArgument = Annotated[
    str, argument("SRC", "a run, a checkpoint or a file in one: a path, s3://... or hf://org/name")
]


def list_keywords(function: Callable[..., object]) -> list[str]:
    """List the keyword arguments of a command's function that are flags."""
    parameters = inspect.signature(function).parameters.values()
    keywords = [param.name for param in parameters if param.kind is param.KEYWORD_ONLY]
    return [name for name in keywords if name not in _PYTHON_ONLY_KEYS]


def pick_keywords(function: Callable[..., object], flags: FlagValues) -> FlagValues:
    """Return the values to pass to a command's function."""
    return {key: flags[key] for key in list_keywords(function)}


def takes_flags(*keys: str, **own: Flag) -> Callable[[Command], Command]:
    """Add these rows of FLAGS, and the flags in `own`, to a command. It gets them as `flags`."""
    table = FLAGS | own
    wanted = {*keys, *own, *_COMMON_KEYS}
    chosen = {key: table[key] for key in sorted(wanted, key=[*own, *FLAGS].index)}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**given: object) -> int | None:
            flags = {key: flag.parse(key, given.pop(key)) for key, flag in chosen.items()}
            with terminal.show_log(flags["verbose"]):
                return command(**given, flags=flags)

        arguments = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in arguments if parameter.name != "flags"]
        parameters += [flag.make_parameter(key) for key, flag in chosen.items()]
        vars(call)["__signature__"] = inspect.Signature(parameters)
        return call

    return decorate


def merge_model_into_policy(flags: FlagValues) -> list[WarningText]:
    """Treat --model as an alias of --policy, and return a warning if they differ."""
    policy, model = flags["policy"], flags["model"]
    flags["policy"] = flags["model"] = policy or model
    if policy and model and policy != model:
        return [make_no_effect_warning("--model", "--policy is given too")]
    return []
