"""`inspect --check`: checksums, NaN and infinity, placeholders and missing tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ckptconv.core.model import Model
from ckptconv.core.policy_spec import Normalize
from ckptconv.core.tensor import Tensor
from ckptconv.engine.progress import Progress
from ckptconv.engine.statistics import Statistics, compute_statistics
from ckptconv.errors import DamagedError, UnsupportedError
from ckptconv.formats.safetensors.library import check_with_library
from ckptconv.formats.text import read_json_value
from ckptconv.frameworks.registry import INFINITE_TENSORS
from ckptconv.hf.quantization import list_packed_codes
from ckptconv.peft.adapter import describe_rank_mismatch
from ckptconv.pipeline.side_files import read_side_tensors
from ckptconv.storage.session import Checksums, ReadSession
from ckptconv.transforms.completeness import describe_config_mismatch, find_placeholders
from ckptconv.warning_kinds import WarningText


@dataclass(frozen=True)
class Divergence:
    """The first checkpoint of a training whose weights are not all finite."""

    checkpoint: str
    training_iteration: int | None
    tensors: list[str]  # those that hold NaN or infinity there
    last_finite: str | None  # the checkpoint before it, if one is on disk


@dataclass(frozen=True)
class Check:
    """The problems found in a checkpoint. It passes if there are none."""

    problems: list[str]
    checksums: Checksums
    divergence: Divergence | None = None  # set if a run's checkpoint has NaN or infinity


@dataclass(frozen=True)
class CheckResult:
    """A check, and the tensor statistics gathered during it. A damaged input has no statistics."""

    check: Check
    statistics: Mapping[Tensor, Statistics]
    warnings: list[WarningText] = field(default_factory=list)  # about what could not be checked


def check_weights(
    models: Collection[Model], session: ReadSession, progress: Progress | None, counts_only: bool
) -> CheckResult:
    """Read every weight of the models, and return the problems found."""
    mismatches = [problem for model in models for problem in _describe_mismatches(model)]
    try:
        models = [model.with_tensors(read_side_tensors(model)) for model in models]
        tensors = [tensor for model in models for tensor in model.unique_tensors]
        statistics = compute_statistics(tensors, session, progress, counts_only)
        folder_problems, warnings = _verify_policy_folders(models)
        for model in models:
            _parse_json_files(model)
        checksums = session.finish()
        for file in session.opened_local_files():
            check_with_library(file)
        filter_problems = [problem for model in models for problem in _find_filter_problems(model)]
    except DamagedError as error:
        session.check_unchanged()  # a file that is still being written isn't damaged
        return CheckResult(Check([str(error)], Checksums(verified=[], unchecked=[])), statistics={})

    problems = [problem for model in models for problem in _find_tensor_problems(model, statistics)]
    problems += mismatches + filter_problems + folder_problems
    codes = {model.tensors[name] for model in models for name in list_packed_codes(model.tensors)}
    numeric = {tensor: figures for tensor, figures in statistics.items() if tensor not in codes}
    return CheckResult(Check(problems, checksums), numeric, warnings)


def _describe_mismatches(model: Model) -> list[str]:
    """Describe where a model or an adapter doesn't match its config."""
    try:
        return describe_config_mismatch(model) + describe_rank_mismatch(model)
    except DamagedError as error:
        return [str(error)]


def _parse_json_files(model: Model) -> None:
    """Raise if a config or tokenizer file is truncated."""
    for name, file in model.assets.items():
        if name.endswith(".json"):
            read_json_value(file)


def _verify_policy_folders(models: Collection[Model]) -> tuple[list[str], list[WarningText]]:
    """Verify the models that are policy folders, and return the problems and the warnings."""
    if not any(model.policy_folder for model in models):
        return [], []
    from ckptconv.policy.folder import verification  # this imports all that lowers a policy

    findings = [verification.check(model) for model in models if model.policy_folder]
    problems = [problem for finding in findings for problem in finding.problems]
    warnings = [text for finding in findings for text in finding.warnings]
    return list(dict.fromkeys(problems)), warnings


def _find_filter_problems(model: Model) -> list[str]:
    """Return a problem for each observation filter whose statistics are not finite.

    Raise if a filter or the config is damaged. A policy that is merely unsupported has no problem.
    """
    if not model.load_policy or not model.tensors:
        return []
    try:
        preprocessors = model.load_policy({}).preprocessors.values()
    except UnsupportedError:
        return []
    steps = [step for preprocessor in preprocessors for step in preprocessor.steps]
    filters = [step for step in steps if isinstance(step, Normalize)]
    return [
        f"{model.label}: the statistics in {step.source} hold NaN or infinite values."
        for step in filters
        if not step.is_finite
    ]


def _find_tensor_problems(model: Model, statistics: Mapping[Tensor, Statistics]) -> list[str]:
    placeholders = find_placeholders(model)
    problems = [f"{model.label}: {name} is an empty placeholder." for name in placeholders]
    for name in list_non_finite(model, statistics):
        tensor = model.tensors[name]
        counts = {"NaN": statistics[tensor].nan, "infinite": statistics[tensor].inf}
        found = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        problems.append(f"{model.label}: {name} has {found} among {tensor.numel:,} values.")
    return problems


def list_non_finite(model: Model, statistics: Mapping[Tensor, Statistics]) -> list[str]:
    """List the tensors that hold NaN, or an infinity that is no bound or mask."""
    codes = set(list_packed_codes(model.tensors))
    names = []
    for name, tensor in model.tensors.items():
        figures = None if name in codes else statistics.get(tensor)
        is_bound = model.policy_folder and name.startswith("constants.")
        may_be_infinite = is_bound or name.endswith(INFINITE_TENSORS)
        if figures and (figures.nan or (figures.inf and not may_be_infinite)):
            names.append(name)
    return names
