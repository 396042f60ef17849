"""Flags that several commands have, defined once so that they mean the same in each.

A flag's value reaches the command's function as the keyword argument of the same name.
"""

from __future__ import annotations

import argparse
from typing import Any


class _Pairs(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, text: Any, flag: str | None = None) -> None:
        key, equals, value = text.partition("=")
        if not equals:
            parser.error(f"{flag} {text} is not of the form {self.metavar}")
        setattr(namespace, self.dest, {**getattr(namespace, self.dest), key: value})


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def switch(help: str, **more: Any) -> dict[str, Any]:
    return {"help": help, "action": "store_true", **more}


def value(metavar: str, help: str, **more: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": help, **more}


SRC = value("SRC", "a run, a checkpoint or a file in one: a path, s3://... or hf://org/name")
MODEL = {"--model": value("NAME", "one model of several, such as actor or a policy's id")}
POLICY = {"--policy": value("ID", "one policy of several")}
CHOOSING = {
    "--tag": value("TAG", "the checkpoint with this folder name"),
    "--iteration": value("N", "the checkpoint of this iteration or step", type=int),
    "--trial": value("ID", "this trial of a Tune run"),
    "--best": value("METRIC", "the best checkpoint by this metric"),
    "--mode": value("max|min", "which end of the metric is best", choices=["max", "min"]),
}
LANGUAGE = {
    "--dtype": value("DTYPE", "cast floating tensors to float32, bfloat16, float16 or float64"),
    "--base": value("DIR", "the model that training started from: a folder or a Hub id"),
    "--merge-lora": switch("add a LoRA adapter into the weights"),
    "--lora-alpha": value("N", "LoRA's alpha, where the checkpoint doesn't record it", type=float),
    "--max-shard-size": value("SIZE", "the most in one file of a folder (5GB)", default="5GB"),
}
TENSORS = {
    "--to": value("pt|safetensors|hf", "a folder's layout: bare shards, or hf (the default)"),
    "--include": value(
        "GLOB", "keep only tensors with such a name (repeatable)", action="append", default=[]
    ),
    "--exclude": value(
        "GLOB", "leave out tensors with such a name (repeatable)", action="append", default=[]
    ),
    "--rename": value(
        "OLD=NEW", "replace the first OLD in each name (repeatable)", action=_Pairs, default={}
    ),
    "--unwrap": switch("remove module., _orig_mod. and the like from names"),
}
WITH_VALUE = {"--with-value": switch("also write the value function, Q-networks or critic")}
EXTRACTING = {
    "--onnx": switch("also write the whole policy as policy.onnx"),
    "--set": value(
        "KEY=VALUE",
        "give a setting that the checkpoint lacks (repeatable)",
        action=_Pairs,
        default={},
        dest="settings",
    ),
    "--weights-only": switch("for a custom network: write all but its code"),
    "--trust": switch("for a custom network: RUN the checkpoint's code, and export it"),
    "--python": value("PATH", "with --trust, the training environment's interpreter"),
}
REPOSITORY = {
    "--revision": value("BRANCH", "the branch to upload to"),
    "--public": switch("make a new repository public"),
}
PUSHING = {"--push": value("REPO", "then upload the output to this Hub repository"), **REPOSITORY}
WRITING = {
    "--force": switch("replace an existing output"),
    "--dry-run": switch("show what would be written, and write nothing"),
    "--no-sync": switch(
        "don't wait for the disk: a power cut may then lose the output",
        action="store_false",
        dest="sync",
    ),
}
PRINTING = {
    "--json": switch("print one JSON object, and nothing else", dest="as_json"),
    "--quiet": switch("print only warnings and errors"),
}


def add(parser: argparse.ArgumentParser, title: str, flags: dict[str, Any]) -> None:
    group = parser.add_argument_group(title)
    for names, options in flags.items():
        group.add_argument(*names.split(), **options)
