"""Flags that several commands have, defined once so that they mean the same in each."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Option

from ckptconv.commands.push import Target
from ckptconv.errors import UsageError


def flag(name: str, help: str, metavar: str | None = None, **more: Any) -> Any:
    return Option(name, help=help, metavar=metavar, show_default=False, **more)


def place(metavar: str, help: str) -> Any:
    return Argument(metavar=metavar, help=help, show_default=False)


Src = Annotated[
    str, place("SRC", "A run, a checkpoint or a file in one: a path, s3://... or hf://org/name.")
]

Model = Annotated[
    str | None, flag("--model", "One model of several, such as actor or a policy's id.", "NAME")
]
Policy = Annotated[str | None, flag("--policy", "One policy of several.", "ID")]
Tag = Annotated[
    str | None, flag("--tag", "From a run, the checkpoint with this folder name.", "TAG")
]
Trial = Annotated[str | None, flag("--trial", "From a Tune run, this trial.", "ID")]
Iteration = Annotated[
    int | None, flag("--iteration", "From a run, the checkpoint of this iteration or step.", "N")
]
Best = Annotated[
    str | None, flag("--best", "From a run, the best checkpoint by this metric.", "METRIC")
]
Mode = Annotated[str | None, flag("--mode", "Which end of the metric is best.", "max|min")]

To = Annotated[
    str | None,
    flag("--to", "A folder's layout: hf (the default), or bare shards.", "pt|safetensors|hf"),
]
Dtype = Annotated[
    str | None,
    flag("--dtype", "Cast floating tensors: float32, bfloat16, float16 or float64.", "DTYPE"),
]
Base = Annotated[
    str | None, flag("--base", "The model that training started from: a folder or a Hub id.", "DIR")
]
MergeLora = Annotated[bool, flag("--merge-lora", "Add a LoRA adapter into the weights.")]
LoraAlpha = Annotated[
    float | None, flag("--lora-alpha", "LoRA's alpha, where the checkpoint doesn't record it.", "N")
]
Include = Annotated[
    list[str] | None, flag("--include", "Keep only tensors with such a name. Repeatable.", "GLOB")
]
Exclude = Annotated[
    list[str] | None, flag("--exclude", "Leave out tensors with such a name. Repeatable.", "GLOB")
]
Rename = Annotated[
    list[str] | None, flag("--rename", "Replace the first OLD in each name. Repeatable.", "OLD=NEW")
]
Unwrap = Annotated[bool, flag("--unwrap", "Remove module., _orig_mod. and the like from names.")]
MaxShardSize = Annotated[
    str, flag("--max-shard-size", "The most in one file of a folder (5GB).", "SIZE")
]

WithValue = Annotated[
    bool, flag("--with-value", "Also write the value function, Q-networks or critic.")
]
Onnx = Annotated[bool, flag("--onnx", "Also write the whole policy as policy.onnx.")]
Settings = Annotated[
    list[str] | None,
    flag("--set", "Give a setting that the checkpoint lacks. Repeatable.", "KEY=VALUE"),
]
WeightsOnly = Annotated[
    bool, flag("--weights-only", "For a custom network: write all but its code.")
]
Trust = Annotated[
    bool, flag("--trust", "For a custom network: RUN the checkpoint's code, and export it.")
]
Python = Annotated[
    str | None, flag("--python", "With --trust, the training environment's interpreter.", "PATH")
]

Push = Annotated[
    str | None, flag("--push", "Then upload the output to this Hub repository.", "REPO")
]
Revision = Annotated[str | None, flag("--revision", "The branch to upload to.", "BRANCH")]
Public = Annotated[bool, flag("--public", "Make a new repository public.")]

Force = Annotated[bool, flag("--force", "Replace an existing output.")]
DryRun = Annotated[bool, flag("--dry-run", "Show what would be written, and write nothing.")]
NoSync = Annotated[
    bool, flag("--no-sync", "Don't wait for the disk. A power cut may then lose the output.")
]
Json = Annotated[bool, flag("--json", "Print one JSON object, and nothing else.")]
Quiet = Annotated[bool, flag("--quiet", "Print only warnings and errors.")]


def pairs(name: str, given: list[str] | None) -> dict[str, str]:
    if wrong := [text for text in given or () if "=" not in text]:
        raise UsageError(f"{name} {wrong[0]} lacks an equals sign. Write it as {name} NAME=VALUE.")
    return dict(text.split("=", 1) for text in given or ())


def hub_target(repo: str | None, revision: str | None, public: bool, dst: str) -> Target | None:
    """Checked now, so that a missing token is found before the conversion and not after it."""
    if repo is None:
        if revision or public:
            raise UsageError("--revision and --public are only for --push.")
        return None
    target = Target(repo, revision, public)
    target.check(dst)
    return target
