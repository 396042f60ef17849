from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ckptconv.commands.output import Output, OutputReport, Progress, Writing, publish
from ckptconv.commands.recipe import Recipe, plan_models
from ckptconv.commands.source import Source, open_source
from ckptconv.core.model import Model
from ckptconv.errors import UnsupportedError, UsageError
from ckptconv.hf import ties
from ckptconv.runs.choose import Choice
from ckptconv.storage.destination import Rules
from ckptconv.storage.locate import PathLike

_LANGUAGE_FOLDERS = {"actor": "policy_model", "critic": "value_model"}


@dataclass(frozen=True)
class Extraction:
    onnx: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    weights_only: bool = False
    trust: bool = False
    python: PathLike | None = None

    def __post_init__(self) -> None:
        if self.weights_only and (self.trust or self.onnx):
            raise UsageError(
                "--weights-only has no network to export, so it takes neither --trust nor --onnx."
            )
        if self.python and not self.trust:
            raise UsageError("--python is only for --trust.")


def extract_policy(
    src: PathLike,
    dst: PathLike,
    *,
    policy: str | None = None,
    with_value: bool = False,
    onnx: bool = False,
    settings: Mapping[str, Any] | None = None,
    weights_only: bool = False,
    trust: bool = False,
    python: PathLike | None = None,
    dtype: object = None,
    base: PathLike | None = None,
    merge_lora: bool = False,
    lora_alpha: float | None = None,
    max_shard_size: str | int = "5GB",
    tag: str | None = None,
    trial: str | None = None,
    iteration: int | None = None,
    best: str | None = None,
    mode: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
) -> OutputReport:
    """Write a folder that acts without the framework; for a language model, the actor.

    The arguments are the flags of `ckptconv extract-policy`, with `settings` for --set.
    `trust=True` runs the checkpoint's code, in a child process.
    """
    recipe = Recipe.parse(
        dst, None, dtype, max_shard_size, base=base, merge_lora=merge_lora, lora_alpha=lora_alpha,
        with_value=with_value,
    )  # fmt: skip
    if recipe.is_one_file:
        raise UsageError(
            f"{os.fspath(dst)} names a file, and a policy is a folder. For the weights alone, use"
            " `ckptconv convert`."
        )
    extraction = Extraction(onnx, settings or {}, weights_only, trust, python)
    choice = Choice(tag, trial, iteration, best, mode)
    source = open_source(src, choice)
    command = ["ckptconv", "extract-policy", source.given, os.fspath(dst), *choice.flags]
    output = plan_policies(source, policy, extraction, recipe, command)
    return publish(output, dst, Writing(Rules(force, sync), dry_run, progress=progress))


def is_language_model(model: Model) -> bool:
    return not model.agent and bool(
        model.role or model.assets or ties.looks_like_transformers(model.tensors)
    )


def plan_policies(
    source: Source, wanted: str | None, extraction: Extraction, recipe: Recipe, command: list[str]
) -> Output:
    """`command` is how the user would ask for this, so that a refusal can give the next one."""
    if wanted is None and "actor" in source.checkpoint.models and not recipe.with_value:
        is_role = source.checkpoint.models["actor"]().role
        wanted = "actor" if is_role else None
    models, warnings = source.with_weights(wanted, "--policy")
    if all(map(is_language_model, models.values())):
        if extraction != Extraction():
            raise UsageError(
                f"{source.place.label} is a language model, so --onnx, --set, --weights-only and"
                " --trust don't apply."
            )
        return plan_models(source, wanted, recipe, _LANGUAGE_FOLDERS)
    if replace(recipe, with_value=False) != Recipe():
        raise UsageError(
            f"{source.place.label} is not a language model, so --dtype, --base, --max-shard-size"
            " and the LoRA flags don't apply."
        )
    if strangers := [model for model in models.values() if not model.agent]:
        raise UnsupportedError(
            f"{strangers[0].label} is not a policy that ckptconv knows: its tensors aren't named as"
            " RLlib's are. `ckptconv convert` gives its weights, and its --rename can remove a"
            " prefix."
        )
    from ckptconv.commands import policy_folders  # this imports NumPy

    output = Output(source, "policy", warnings)
    policy_folders.add_all(output, models, extraction, recipe.with_value, command)
    return output
