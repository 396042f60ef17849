"""The report of `inspect`, and what a checkpoint's metadata says about each of its models."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ckptconv.commands.inspect import language_model
from ckptconv.commands.inspect.exports import ExportInfo
from ckptconv.commands.inspect.inventory import Item
from ckptconv.commands.inspect.language_model import LanguageModelInfo
from ckptconv.commands.inspect.run_listing import RunInfo
from ckptconv.commands.inspect.weight_check import Check
from ckptconv.commands.reports import Report
from ckptconv.core.model import Model
from ckptconv.core.policy_spec import PolicySpec
from ckptconv.core.tensor import Tensor, Unreadable
from ckptconv.engine.statistics import Statistics
from ckptconv.errors import CkptconvError, format_names, split_error
from ckptconv.hf.quantized import dense
from ckptconv.pipeline.accounting import Omission, summarize_omissions
from ckptconv.pipeline.command_line import CommandLine
from ckptconv.pipeline.opening import Input, Selected
from ckptconv.pipeline.side_files import read_side_tensors
from ckptconv.runs.select import SelectOptions
from ckptconv.storage import system
from ckptconv.transforms import completeness
from ckptconv.transforms import names as tensor_names
from ckptconv.warning_kinds import Warn, WarningText, prefix_warning


@dataclass(frozen=True)
class TensorInfo:
    """One entry of a state dict. `tied_to` is an earlier name of the same tensor."""

    dtype: str
    shape: tuple[int, ...]
    tied_to: str | None
    statistics: Statistics | None


@dataclass(frozen=True)
class PolicyInfo:
    """A policy's algorithm and spaces, and whether `extract-policy` needs no extra flag for it."""

    algorithm: str | None
    observation_space: str | None
    action_space: str | None
    extractable: bool
    reason: str | None  # why it is not extractable
    backends: list[str] | None = None  # set only for an extracted policy folder


@dataclass(frozen=True)
class ModelInfo:
    """One model. A tied tensor counts once towards `parameters` and `bytes`."""

    step: int | None
    parameters: int
    bytes: int
    dtypes: list[str]
    policy: PolicyInfo | None
    tensors: dict[str, TensorInfo]
    language_model: LanguageModelInfo | None = None


@dataclass(frozen=True)
class InspectReport(Report):
    """The result of `inspect`. `models` is empty for a run with no checkpoint selected."""

    source: str
    format: str
    producer: str | None = None
    models: dict[str, ModelInfo] = field(default_factory=dict)
    run: RunInfo | None = None
    selected: Selected | None = None
    check: Check | None = None
    next: list[str] = field(default_factory=list)  # suggested commands
    warnings: list[WarningText] = field(default_factory=list)
    left_out: list[Omission] = field(default_factory=list)
    inventory: list[Item] = field(default_factory=list)
    exports: list[ExportInfo] | None = None  # set only for a destination of `watch`


@dataclass(frozen=True)
class _Assessment:
    """The predicted outcome of extracting a policy."""

    info: PolicyInfo | None = None
    warnings: list[WarningText] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)


def describe(
    source: Input,
    models: Mapping[str, Model],
    selection: SelectOptions,
    statistics: Mapping[Tensor, Statistics],
) -> InspectReport:
    """Report a checkpoint's models, the warnings that converting it would give, and next steps."""
    infos = {}
    warnings = source.warnings + source.unsaved_model_warnings
    if source.checkpoint.missing_models:
        problem, _ = split_error(source.make_lost_models_error("--model"))
        warnings.append(Warn.WOULD_BE_REFUSED(problem=problem))
    extract_commands: list[str] = []  # for the first policy only
    for name, model in models.items():
        command = ["ckptconv", "extract-policy", source.given, "policy", *selection.flags]
        has_rivals = len(source.checkpoint.policies or models) > 1
        if has_rivals or source.checkpoint.missing_models:
            command += ["--policy", name]
        assessment = _assess_policy(model, command)
        infos[name] = _make_model_info(model, assessment.info, statistics)
        warnings += assessment.warnings + _list_model_warnings(name, model, source)
        extract_commands = extract_commands or assessment.commands
        with suppress(CkptconvError):  # --check reports any damage
            read_side_tensors(model)  # so that they count as part of the model

    next_command = _suggest_next_command(source, models, selection)
    commands = [*extract_commands, system.format_command_line(next_command)]
    account = summarize_omissions(source, models)
    warnings += account.warnings
    return InspectReport(
        source=source.given,
        format=source.checkpoint.format,
        producer=source.checkpoint.producer,
        models=infos,
        selected=source.selected,
        next=commands,
        warnings=list(dict.fromkeys(warnings)),
        left_out=account.left_out,
    )


def _make_model_info(
    model: Model, policy: PolicyInfo | None, statistics: Mapping[Tensor, Statistics]
) -> ModelInfo:
    first_names: dict[Tensor, str] = {}
    tensors = {}
    for name, tensor in model.tensors.items():
        first_name = first_names.setdefault(tensor, name)
        tensors[name] = TensorInfo(
            dtype=tensor.dtype.name,
            shape=tensor.shape,
            tied_to=None if first_name == name else first_name,
            statistics=statistics.get(tensor),
        )
    return ModelInfo(
        step=model.step,
        parameters=dense.count_parameters(model),
        bytes=sum(tensor.stored.nbytes for tensor in first_names),
        dtypes=model.dtypes,
        policy=policy,
        tensors=tensors,
        language_model=language_model.describe_language_model(model),
    )


def _list_model_warnings(name: str, model: Model, source: Input) -> list[WarningText]:
    unreadable = [tensor for tensor in model.unique_tensors if isinstance(tensor, Unreadable)]
    problems = [str(tensor.error()) for tensor in unreadable]
    if placeholder_problem := completeness.describe_placeholders(model, source.list_sibling_shards):
        problems.append(placeholder_problem)
    if model.lacks_weights:
        which = f" ({format_names(model.absent, 3)})" if model.absent else ""
        problems.append(
            f"{model.label} was saved without its frozen parameters{which}; --base supplies them."
        )
    warnings = [*model.history.warnings, *completeness.warn_about_assumptions(model)]
    warnings += [Warn.WOULD_BE_REFUSED(problem=problem) for problem in problems]
    return warnings if model.tensors else [*warnings, Warn.NO_WEIGHTS(model=name)]


def _assess_policy(model: Model, command: list[str]) -> _Assessment:
    """Lower a policy as `command` would, and return whether it can be extracted."""
    if model.policy_folder:
        return _assess_policy_folder(model)
    if not model.load_policy or not model.tensors:
        return _Assessment()

    # These import NumPy, which a checkpoint with no policy doesn't need.
    from ckptconv.pipeline.policies.advice import list_suggestions
    from ckptconv.policy.lowering.lower import lower
    from ckptconv.policy.refusals import CannotRun

    policy_spec = None
    try:
        policy_spec = model.outline_policy()
        policy_graph = lower(model, model.load_policy({}), {})
    except CannotRun as refusal:
        suggestions = list_suggestions(refusal, model)
        commands = list(map(CommandLine(command).apply_suggestion, suggestions))
        return _Assessment(_make_unextractable_info(policy_spec, refusal), commands=commands)
    except CkptconvError as error:
        return _Assessment(_make_unextractable_info(policy_spec, error))

    spaces = str(policy_graph.observation.original), str(policy_graph.actions)
    info = PolicyInfo(policy_graph.algorithm, *spaces, extractable=True, reason=None)
    warnings = [prefix_warning(model.label, warning) for warning in policy_graph.warnings]
    return _Assessment(info, warnings, [system.format_command_line(command)])


def _assess_policy_folder(model: Model) -> _Assessment:
    from ckptconv.policy.folder import loading  # this imports NumPy

    try:
        spec = loading.read_spec(model)
    except CkptconvError as error:
        warning = Warn.WOULD_BE_REFUSED(problem=error)
        return _Assessment(_make_unextractable_info(None, error), warnings=[warning])
    if "stages" not in spec:
        return _Assessment(PolicyInfo(None, None, None, False, "it holds weights alone"))
    spaces = spec["observation_space"], spec["action_space"]
    info = PolicyInfo(spec["algorithm"], *spaces, True, None, loading.list_backends(spec))
    return _Assessment(info)


def _make_unextractable_info(policy_spec: PolicySpec | None, error: Exception) -> PolicyInfo:
    reason = str(error).rstrip(".")
    if policy_spec is None:
        return PolicyInfo(None, None, None, extractable=False, reason=reason)
    observations = str(policy_spec.observation_space) if policy_spec.observation_space else None
    actions = str(policy_spec.action_space) if policy_spec.action_space else None
    algorithm = policy_spec.algorithm
    return PolicyInfo(algorithm, observations, actions, extractable=False, reason=reason)


def _suggest_next_command(
    source: Input, models: Mapping[str, Model], selection: SelectOptions
) -> list[str]:
    if any(model.gguf_fields is not None for model in models.values()):
        return ["ckptconv", "diff", "CHECKPOINT", source.given]
    arguments = _suggest_convert_arguments(source, models)
    return ["ckptconv", "convert", source.given, *arguments, *selection.flags]


def _suggest_convert_arguments(source: Input, models: Mapping[str, Model]) -> list[str]:
    """Return the destination and flags of a `convert` command that suits these models."""
    if source.checkpoint.has_adapter_folder and len(models) > 1:
        return ["model", "--merge-lora"]
    model = next(iter(models.values()))
    if language_model.is_for_transformers(model):
        return ["model", *language_model.list_convert_flags(model)]

    if len(models) > 1:
        arguments = ["weights", "--to", "safetensors"]
    elif source.given.endswith(".safetensors"):
        arguments = ["model.pt"]
    else:
        arguments = ["model.safetensors"]
    if tensor_names.find_wrappers(model.tensors):
        arguments.append("--unwrap")
    return arguments
