from __future__ import annotations

import os
import shlex
from collections.abc import Mapping

from ckptconv.commands import run_listing
from ckptconv.commands.extract_policy import is_language_model
from ckptconv.commands.inspect_report import (
    InspectReport,
    ModelInfo,
    PolicyInfo,
    RunInfo,
    Statistics,
    TensorInfo,
)
from ckptconv.commands.output import Progress
from ckptconv.commands.source import Source, find, opened
from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import IncompleteError, listing
from ckptconv.hf import files as hf_files
from ckptconv.hf import peft_names
from ckptconv.runs.choose import Choice, needs_a_choice
from ckptconv.storage.locate import PathLike
from ckptconv.transforms import completeness, names


def inspect(
    src: PathLike,
    *,
    model: str | None = None,
    check: bool = False,
    tag: str | None = None,
    trial: str | None = None,
    iteration: int | None = None,
    best: str | None = None,
    mode: str | None = None,
    progress: Progress | None = None,
) -> InspectReport:
    """Say what a checkpoint or run is, from its metadata. `check=True` also reads every weight."""
    given, choice = os.fspath(src), Choice(tag, trial, iteration, best, mode)
    place, run = find(src)
    listed = run_listing.describe(run, choice) if run else None
    if run and listed and not check and needs_a_choice(run, choice):
        return InspectReport(
            given, run.kind, None, {}, listed, None, None, _for_a_run(given, listed), run.warnings
        )
    try:
        source = opened(given, place, run, choice)
        models = source.load(model)
    except IncompleteError as error:
        if not run or check or choice.flags:
            raise
        return InspectReport(
            given, run.kind, None, {}, listed, None, None, [], [*run.warnings, str(error)]
        )

    statistics: Mapping[Tensor, Statistics] = {}
    result = None
    if check:
        from ckptconv.commands.weight_check import check_weights  # this imports NumPy

        result, statistics = check_weights(source, models, progress)
    warnings = [*source.warnings, *(f"{why}." for why in source.checkpoint.never_saved.values())]
    infos, commands = {}, list[str]()
    for name, one in models.items():
        policy = None
        if one.agent and one.tensors:
            from ckptconv.commands.policy_folders import assess  # so does this

            words = ["ckptconv", "extract-policy", given, "policy", *choice.flags]
            policy, more, ways = assess(one, words + ["--policy", name] * (len(models) > 1))
            warnings, commands = warnings + more, commands or ways
        infos[name] = _model_info(one, policy, statistics)
        warnings += _warnings(name, one, source)
    commands = [*commands, _convert_command(given, choice, models)]
    format, producer = source.checkpoint.format, source.checkpoint.producer
    return InspectReport(
        given,
        format,
        producer,
        infos,
        listed,
        source.selected,
        result,
        commands,
        [*dict.fromkeys(warnings)],
    )


def _model_info(
    model: Model, policy: PolicyInfo | None, statistics: Mapping[Tensor, Statistics]
) -> ModelInfo:
    owners: dict[Tensor, str] = {}
    tensors = {}
    for name, tensor in model.tensors.items():
        owner = owners.setdefault(tensor, name)
        tensors[name] = TensorInfo(
            tensor.dtype.name,
            tensor.shape,
            owner if owner != name else None,
            statistics.get(tensor),
        )
    parameters, size = sum(t.numel for t in owners), sum(t.nbytes for t in owners)
    return ModelInfo(
        model.step, parameters, size, sorted({t.dtype.name for t in owners}), policy, tensors
    )


def _warnings(name: str, model: Model, source: Source) -> list[str]:
    found = [
        *model.warnings,
        *filter(None, [completeness.describe_placeholders(model, source.shards_beside)]),
    ]
    if not model.tensors:
        found.append(f"{name} has no weights.")
    if model.absent or model.lacks_frozen:
        which = f" ({listing(model.absent, 3)})" if model.absent else ""
        found.append(
            f"{model.label} was saved without its frozen parameters{which}; --base supplies them."
        )
    return found


def _convert_command(given: str, choice: Choice, models: Mapping[str, Model]) -> str:
    model = next(iter(models.values()))
    if is_language_model(model):
        has_lora = peft_names.has_lora(model.tensors)
        needs_base = has_lora or hf_files.CONFIG not in model.assets or model.absent
        knows_alpha = model.assets.keys() & {hf_files.ADAPTER_CONFIG, hf_files.VERL_LORA}
        words = [
            "model",
            *["--base", "BASE_MODEL"] * bool(needs_base),
            *["--merge-lora"] * has_lora,
        ]
        words += ["--lora-alpha", "ALPHA"] * (has_lora and not knows_alpha)
    else:
        is_safetensors = given.endswith(".safetensors")
        words = (
            ["weights", "--to", "safetensors"]
            if len(models) > 1
            else ["model.pt" if is_safetensors else "model.safetensors"]
        )
        words += ["--unwrap"] * bool(names.wrappers_in(model.tensors))
    return shlex.join(["ckptconv", "convert", given, *words, *choice.flags])


def _for_a_run(given: str, listed: RunInfo) -> list[str]:
    saved = [(trial.trial, one) for trial in listed.trials for one in trial.checkpoints]
    if not saved:
        return []
    if listed.best_on_disk and listed.metric and listed.mode:
        flags = ["--best", listed.metric, "--mode", listed.mode]
    else:
        flags = ["--trial", saved[-1][0]] if saved[-1][0] else ["--tag", saved[-1][1].checkpoint]
    command = ["extract-policy", given, "policy"] if listed.kind == "tune" else ["inspect", given]
    return [shlex.join(["ckptconv", *command, *flags])]
