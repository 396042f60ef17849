"""Planning a policy folder: from a stock network, code, weights only, or an existing folder."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ckptconv import extras
from ckptconv.core.left_out import Reason
from ckptconv.core.model import Model, Provenance
from ckptconv.core.plan import FilePlan
from ckptconv.core.policy_spec import PolicySpec
from ckptconv.core.tensor import Tensor
from ckptconv.engine.statistics import is_finite
from ckptconv.errors import (
    CkptconvError,
    DamagedError,
    UnsupportedError,
    UsageError,
    format_names,
    make_diverged_error,
)
from ckptconv.frameworks.registry import INFINITE_TENSORS, POLICY_SETTINGS
from ckptconv.pipeline.convert import drop_metadata
from ckptconv.pipeline.opening import Input, Loaded
from ckptconv.pipeline.output import Output, assign_folder_names
from ckptconv.pipeline.policies import advice
from ckptconv.pipeline.policies.options import PolicyOptions
from ckptconv.policy import normalizers
from ckptconv.policy.backends.options import DEFAULT_C_PREFIX
from ckptconv.policy.deployable import Deployable
from ckptconv.policy.folder import loading as folder_loading
from ckptconv.policy.folder import planning as folder_planning
from ckptconv.policy.folder import verification
from ckptconv.policy.lowering.lower import lower, lower_without_network
from ckptconv.policy.lowering.settings import parse_overrides
from ckptconv.policy.program import PolicyProgram
from ckptconv.policy.refusals import CannotRun, NeedsSettings
from ckptconv.storage.tree import File
from ckptconv.transforms.completeness import require_readable
from ckptconv.warning_kinds import Warn, make_no_effect_warning, prefix_warning

_NOT_NEEDED = Reason("not needed to act", is_warning=False)
_SPACES = frozenset(["observation_space", "action_space"])
_BRING_NETWORK = "bring the network yourself, with load(network=MyNet()); README.md shows how"


@dataclass(frozen=True)
class _PlannedPolicy:
    """A policy's files, and its model with only the tensors that they hold."""

    model: Model
    plans: list[FilePlan]
    program: PolicyProgram | None = None  # None if only the weights are written


def plan_all(
    source: Input, loaded: Loaded, policy_options: PolicyOptions, with_value: bool
) -> Output:
    """Plan a folder for each loaded policy."""
    models, warnings = loaded
    output = Output(source, "policy", warnings)
    overrides = _resolve_overrides(policy_options, source)
    sub_folders = assign_folder_names(models)
    for number, (name, sub_folder) in enumerate(sub_folders.items()):
        model = drop_metadata(models[name])
        require_readable(model)
        options = policy_options
        if "c" in policy_options.optional_backends and len(sub_folders) > 1:
            prefix = policy_options.c_prefix or DEFAULT_C_PREFIX
            # Each policy gets its own C prefix, so that they can be linked into one program.
            options = replace(policy_options, c_prefix=f"{prefix}_{number}")
        planned = _plan_policy(source, name, model, options, overrides, with_value)
        output.add(name, planned.model, planned.plans, sub_folder)
        if planned.program:
            output.programs[name] = planned.program
    if len(sub_folders) > 1:
        output.plans += folder_planning.plan_multi_agent(sub_folders)
    if with_value and (policy_options.runs_code or policy_options.weights_only):
        why = "a custom network keeps every weight, and computes no value"
        output.general_warnings.append(make_no_effect_warning("--with-value", why))
    output.record_omissions()
    return output


def _plan_policy(
    source: Input,
    name: str,
    model: Model,
    options: PolicyOptions,
    overrides: Mapping[str, Any],
    with_value: bool,
) -> _PlannedPolicy:
    """Plan one policy, or raise an error that suggests how to resolve its refusal."""
    try:
        policy_spec = model.load_policy(overrides) if model.load_policy else None
        if policy_spec and policy_spec.lowering.builder.takes_any_module:
            others = [other for other in source.checkpoint.model_loaders if other != name]
            stated = options.settings.get("normalizer")
            files = _list_sibling_files(source)
            model = normalizers.add_normalizer(source.checkpoint, model, others, files, stated)
        planner = _Planner(model, source.provenance(model), options, overrides, with_value)
        return planner.plan(policy_spec) if policy_spec else planner.plan_from_folder()
    except CannotRun as refusal:
        policy_flags = ["--policy", name] if len(source.checkpoint.model_loaders) > 1 else []
        plain_source = source.given if "output" in options.settings else None
        raise advice.make_refusal_error(refusal, model, policy_flags, plain_source) from None


def _list_sibling_files(source: Input) -> list[str]:
    """List the unread files next to a single-file checkpoint, or in a checkpoint's folder."""
    with suppress(CkptconvError):  # we may lack permission to list the folder
        return [name for name, file in source.top_folder.files.items() if not file.was_opened]
    return []


def _resolve_overrides(policy_options: PolicyOptions, source: Input) -> dict[str, Any]:
    """Parse the --set values, and resolve `statistics` to the file that it names, if any."""
    overrides = parse_overrides(policy_options.settings, POLICY_SETTINGS)
    path = policy_options.settings.get("statistics")
    if path is None or str(path).lower() == "none":
        return overrides
    location = source.session.locate(str(path))
    if not isinstance(location, File):
        raise UsageError(f"--set statistics={path} is a folder. Name the .pkl file in it.")
    return overrides | {"statistics": location}


@dataclass(frozen=True)
class _Planner:
    """The planner of one policy's folder."""

    model: Model
    provenance: Provenance
    policy_options: PolicyOptions
    overrides: Mapping[str, Any]
    with_value: bool

    def plan(self, policy_spec: PolicySpec) -> _PlannedPolicy:
        if self.policy_options.weights_only:
            return self._plan_without_network(policy_spec)
        may_be_forked = policy_spec.lowering.builder.may_be_forked
        if self.policy_options.code if may_be_forked else self.policy_options.trust:
            return self._plan_from_code(policy_spec)
        try:
            policy_graph = lower(self.model, policy_spec, self.overrides, self.with_value)
        except CannotRun:
            if not self.policy_options.runs_code:
                raise
            return self._plan_from_code(policy_spec)
        planned = self._plan_folder(Deployable(policy_graph, self.model.label))
        if not self.policy_options.runs_code:
            return planned
        why = f"{self.model.label} has one of the framework's own networks"
        warning = make_no_effect_warning("--code" if self.policy_options.code else "--trust", why)
        return replace(planned, model=planned.model.with_warnings(warning))

    def plan_from_folder(self) -> _PlannedPolicy:
        """Plan from an existing policy folder, keeping its back ends and adding requested ones."""
        model, policy_options = self.model, self.policy_options
        program = folder_loading.add_exported_files(folder_loading.read_program(model), model)
        examples = folder_loading.read_examples(model)
        if examples and (problem := verification.check_examples(model, program, examples)):
            raise DamagedError(f"{problem} Copy it again.")
        with folder_loading.report_manifest_errors(model):
            backends = folder_loading.get_optional_backends(program.spec)
            backends |= policy_options.optional_backends
            plans = folder_planning.plan(program, backends, examples)
        given = {
            "--set": policy_options.settings,
            "--weights-only": policy_options.weights_only,
            "--code": policy_options.code,
            "--trust": policy_options.trust,
            "--with-value": self.with_value and not program.spec["value"],
        }
        why = f"{model.label} has been extracted already"
        warnings = [make_no_effect_warning(flag, why) for flag, value in given.items() if value]
        return _PlannedPolicy(model.with_warnings(*warnings), plans, program)

    def _plan_from_code(self, policy_spec: PolicySpec) -> _PlannedPolicy:
        from ckptconv.trust import client, export  # so that only --code and --trust load it

        policy_options = self.policy_options
        wants_onnx = "onnx" in policy_options.optional_backends
        if wants_onnx:
            extras.require("onnx", "onnx", "--onnx")
        code = client.CodeFile.parse(policy_options.code) if policy_options.code else None
        export_client = client.ExportClient(self.model, code, policy_options.python)
        return self._plan_folder(export.run(export_client, policy_spec, self.overrides, wants_onnx))

    def _plan_without_network(self, policy_spec: PolicySpec) -> _PlannedPolicy:
        """Plan only the pre- and postprocessing, or bare weights if even that cannot be run."""
        model = self.model
        try:
            policy_graph = lower_without_network(model, policy_spec, self.overrides)
        except (CannotRun, UnsupportedError) as refusal:
            if isinstance(refusal, NeedsSettings) and _SPACES.isdisjoint(refusal.examples):
                raise
            why = str(refusal)
            warning = prefix_warning(model.label, Warn.WEIGHTS_ONLY_WRITTEN(why=why.rstrip(".")))
            plans = folder_planning.plan_weights(model, self.provenance, why)
            return _PlannedPolicy(model.with_warnings(warning), plans)
        return self._plan_folder(Deployable(policy_graph, model.label, notes=[_BRING_NETWORK]))

    def _plan_folder(self, policy: Deployable) -> _PlannedPolicy:
        policy_graph = policy.policy_graph
        warnings = [prefix_warning(policy.label, warning) for warning in policy_graph.warnings]
        weights = policy_graph.graph.weights
        is_custom = policy.origin is not None or self.policy_options.weights_only
        invalid = [name for name in weights if not _is_valid_weight(name, weights[name], is_custom)]
        if invalid:
            raise make_diverged_error(policy.label, format_names(invalid, 3))
        model = self.model.with_replacements(policy_graph.graph.replaced_weights)
        unused = [name for name in model.tensors if name not in weights]
        written = model.without(unused, _NOT_NEEDED).with_tensors(weights)
        program = policy.as_program(self.provenance)
        plans = folder_planning.plan(program, self.policy_options.optional_backends)
        written = written.with_notes(*policy.notes).with_warnings(*warnings)
        return _PlannedPolicy(written, plans, program)


def _is_valid_weight(name: str, weight: Tensor, is_custom: bool) -> bool:
    """Return whether a weight is finite. Infinities are allowed where they may be a mask.

    A custom network may keep such a mask in any of its weights.
    """
    return is_finite(weight, allows_infinity=is_custom or name.endswith(INFINITE_TENSORS))
