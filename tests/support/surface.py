"""The public surface as a set of plain facts.

At a release, tests/support/release.py pins it.
Between releases: python -m tests.support.surface --new > fixtures/unreleased-surface.txt
"""

import contextlib
import inspect
import io
import json
import os
import re
import sys
import tempfile
from unittest import mock

import ckptconv
from ckptconv.cli.main import COMMANDS, run
from ckptconv.pipeline.publishing.hub import Commit
from ckptconv.policy.runtime import policy
from tests.support.cases import ROOT, case

BY_NAME = ("models", "tensors", "files", "failed")  # their keys are data


def signature(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else position
        is_nameless = parameter.default in (parameter.empty, policy.HERE, policy._KEPT)
        default = "" if is_nameless else f"={parameter.default!r}"
        yield f"python {name}({place}: {parameter.name}{default})"


def python_facts():
    for name in ckptconv.__all__:
        value = getattr(ckptconv, name)
        yield f"python {name}"
        if inspect.isfunction(value):
            yield from signature(name, value)
        elif hasattr(value, "exit_code"):
            yield f"exit {value.exit_code} {name}"
    checkpoint = ckptconv.open(case("hf-tied").source)
    model = checkpoint.models["model"]
    for value in (checkpoint, model, next(iter(model.values()))):
        yield from (
            f"python {type(value).__name__}.{name}" for name in dir(value) if name[0] != "_"
        )
    members = {name: value for name, value in vars(policy.Policy).items() if name[0] != "_"}
    methods = list(filter(callable, members.values()))
    yield from (f"python policy.Policy.{name}" for name in members if members[name] not in methods)
    for function in (policy.load, policy.load_weights, policy.Step, *methods):
        yield from signature(f"policy.{function.__qualname__}", function)


def flag_facts():
    for name in ("", *COMMANDS):
        with (
            contextlib.redirect_stdout(io.StringIO()) as printed,
            mock.patch.dict(os.environ, COLUMNS="300"),  # so that no flag's help is wrapped
        ):
            run([*name.split(), "--help"])
        for line in re.findall(r"^│ +((?:-[\w-]+ +)+)", printed.getvalue(), re.MULTILINE):
            yield from (f"flag {name} {flag}" for flag in re.findall(r"(?<!\S)-[\w-]+", line))


def keys(value, path):
    if isinstance(value, list):
        yield from (fact for item in value for fact in keys(item, path))
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'*' if path.endswith(BY_NAME) else key}"
            yield from (inner, *keys(item, inner))


def json_facts():
    tune, best = case("tune-pbt-2.10").source, ["--best", "episode_reward_mean", "--mode", "max"]
    commands = [
        ["inspect", tune, "--check", *best],
        ["convert", tune, "a.pt", *best],
        ["extract-policy", tune, "b", *best],
        ["evaluate", "b", "--env", "Pendulum-v1", "--episodes", 1, "--replay", "recorded.json"],
        ["zero-to-fp32", case("zero-stage2-groups").source, "c"],
        ["diff", "a.pt", "c"],
        ["watch", tune, "d", "--once", "--interval", "0.01", *best],
        ["push", "c", "org/name"],
        ["convert", "nothing", "e"],
    ]
    with open("recorded.json", "w") as file:
        json.dump([[{"obs": [1, 0, 0], "action": [9]}]], file)
    for command in commands:
        with (
            mock.patch.multiple(
                "ckptconv.pipeline.publishing.hub",
                load_hub_library=mock.DEFAULT,
                upload=lambda *_, **__: Commit("org/name", "url", [], [], []),
            ),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            failed = run([*map(str, command), "--json"]) > 1
        yield from keys(
            json.loads(printed.getvalue()), f"json {'failure' if failed else command[0]} "
        )


def facts():
    return {*python_facts(), *flag_facts(), *json_facts()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        found = facts()
    if "--new" in sys.argv:
        for released in ROOT.glob("fixtures/released/*/surface.txt"):
            found -= set(released.read_text().splitlines())
    print(*sorted(found), sep="\n")
