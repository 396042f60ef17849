"""The export of a custom network: a child process traces it, and we lower it into a policy."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ckptconv.core.policy_spec import Normalize, ObservationStep, PolicySpec, Preprocessor
from ckptconv.errors import UsageError, format_names
from ckptconv.policy import normalizers
from ckptconv.policy.aten.arrays import CannotLower
from ckptconv.policy.aten.program import lower_program
from ckptconv.policy.backends.options import DEFAULT_OPSET
from ckptconv.policy.deployable import Deployable, Exported
from ckptconv.policy.folder.manifest import NetworkIo
from ckptconv.policy.graph import Value
from ckptconv.policy.lowering import observations
from ckptconv.policy.lowering.actions import Distribution, Outputs, count_dist_inputs
from ckptconv.policy.lowering.context import Context
from ckptconv.policy.lowering.lower import PolicyGraph, begin_graph, finish_graph, try_each_agent
from ckptconv.policy.lowering.settings import OVERRIDDEN, Settings
from ckptconv.policy.refusals import CannotRun, NeedsSettings
from ckptconv.trust import agreement
from ckptconv.trust.child_process import ChildResponse
from ckptconv.trust.client import ExportClient
from ckptconv.warning_kinds import Warn, WarningText

_LIVE_NETWORK_ORIGIN = "the live network"  # the origin of a setting that the child chose
_TRACED_PREDICT_NOTE = (
    "its own _predict was exported too, so it gives that greedy action, and doesn't explore"
)


def run(
    export_client: ExportClient, policy_spec: PolicySpec, overrides: Mapping[str, Any], onnx: bool
) -> Deployable:
    """Export a custom policy. If it cannot be lowered, fall back to torch's own export files."""
    _require_rebuildable(export_client, policy_spec)
    try:
        return try_each_agent(policy_spec, overrides, partial(_export, export_client, None))
    except CannotLower as operation:
        warning = Warn.NETWORK_AS_CODE(operation=operation)
    fallback = {"opset": DEFAULT_OPSET if onnx else None}
    export_with_fallback = partial(_export, export_client, fallback, warnings=[warning])
    return try_each_agent(policy_spec, overrides, export_with_fallback)


def _export(
    export_client: ExportClient,
    fallback: Mapping[str, Any] | None,
    preprocessor: Preprocessor,
    settings: Settings,
    warnings: Sequence[WarningText] = (),
) -> Deployable:
    """Lower the preprocessing, have the child export the network, and lower the rest around it."""
    context = _begin_graph(export_client, preprocessor, settings)
    width = count_dist_inputs(context.actions, _get_distribution(context))
    response = export_client.ask(context, width, fallback)
    if response.values["algorithm"] and settings.policy_spec.algorithm is None:
        # The algorithm was only a guess until the child saw the live classes.
        policy_spec = replace(settings.policy_spec, algorithm=response.values["algorithm"])
        live_settings = Settings(policy_spec, settings.overrides)
        context = _begin_graph(export_client, preprocessor, live_settings)
    loaded = export_client.model.tensors.keys() - response.values["unused"]
    outside = [step for step in preprocessor.steps if not _is_applied(step, loaded)]
    if len(outside) < len(preprocessor.steps):
        context = _begin_graph(export_client, replace(preprocessor, steps=tuple(outside)), settings)
    with context.graph.in_stage("network"):
        outputs, network_io = _add_network(context, response)
    if "arguments" in settings.overrides and export_client.code:
        context.settings.get("arguments", {})
    policy_graph = finish_graph(context, outputs)
    policy_graph = replace(policy_graph, warnings=(*policy_graph.warnings, *warnings))
    return _verify(export_client, policy_graph, network_io, response, settings)


def _is_applied(step: ObservationStep, loaded: set[str]) -> bool:
    """Return whether a step is a normalizer whose mean the user's class has loaded, and applies."""
    return isinstance(step, Normalize) and not loaded.isdisjoint(step.weight_names[:1])


def _require_rebuildable(export_client: ExportClient, policy_spec: PolicySpec) -> None:
    if not policy_spec.is_torch:
        raise CannotRun("only a network on torch can be exported, and this is on TensorFlow")
    if export_client.code:
        return
    if not policy_spec.can_be_trusted:
        raise CannotRun(
            "--trust cannot rebuild it, since its class was not saved. Name its file with --code"
        )
    if not all(map(os.path.exists, policy_spec.custom_code.trusted.values())):
        raise UsageError(
            f"{export_client.model.label} is not a file on this machine. Download or unpack it, "
            "and then use --trust."
        )


def _begin_graph(
    export_client: ExportClient, preprocessor: Preprocessor, settings: Settings
) -> Context:
    """Lower the preprocessing that lies outside the network, and require every setting so far."""
    builder = settings.policy_spec.lowering.builder
    policy_class = settings.policy_spec.custom_code.policy_class
    steps = tuple(step for step in preprocessor.steps if not builder.is_in_network(step))
    outer_preprocessor = replace(preprocessor, steps=steps)
    context = begin_graph(export_client.model, outer_preprocessor, settings, is_external=True)
    _get_distribution(context)  # this may need settings too
    is_algorithm_uncertain = (
        export_client.code
        and builder.policy_class_picks_action
        and "algorithm" not in settings.overrides
    )
    if is_algorithm_uncertain and policy_class:
        why = f"its policy's class, {policy_class}, is not run, and may act as any algorithm"
        raise NeedsSettings(settings.missing | {"algorithm": "PPO"}, why)
    settings.require_all()  # never run the user's code on placeholder values
    return context


def _get_distribution(context: Context) -> Distribution:
    return context.settings.policy_spec.lowering.distribution(context.algorithm, context.settings)


def _add_network(context: Context, response: ChildResponse) -> tuple[Outputs, NetworkIo]:
    """Add the exported network to the graph. Of a fallback, only the outputs are declared."""
    graph, settings = context.graph, context.settings
    distribution = _get_distribution(context)
    for key, value in response.values["settings"].items():
        origin = OVERRIDDEN if key in settings.overrides else _LIVE_NETWORK_ORIGIN
        settings.record(key, value, origin)
    if response.values["gives_actions"]:
        distribution = Distribution("deterministic", integer_box_is_discrete=False)
    width = count_dist_inputs(context.actions, distribution)
    if response.width != width:
        raise CannotRun(
            f"its network gives {response.width} values, and {context.actions} needs {width}"
        )

    with graph.in_stage("preprocess"):
        inputs = _add_inputs(context, response)
    shapes = response.state_shapes
    states = [graph.new_state(f"network{index}", shape) for index, shape in enumerate(shapes)]
    if response.is_fallback:
        outputs = [graph.new_value(shape) for shape in [(response.width,), *shapes]]
    else:
        outputs = lower_program(graph, response.values["program"], response.arrays, inputs + states)
    graph.state.update(zip(states, outputs[1:], strict=True))
    return Outputs(outputs[0], distribution), NetworkIo(inputs + states, outputs)


def _add_inputs(context: Context, response: ChildResponse) -> list[Value]:
    """Return the network's inputs, cast to the traced dtypes if the network isn't lowered."""
    graph, space = context.graph, context.observation.space
    inputs = [context.observation.values[path] for path, _ in space.leaves()]
    if [value.shape for value in inputs] != response.observation_shapes:
        raise CannotRun(f"its network doesn't take {space}, which is what its connectors give")
    if response.is_fallback:
        pairs = zip(inputs, response.values["observation_dtypes"], strict=True)
        inputs = [graph.cast(value, dtype) for value, dtype in pairs]
    if response.values["takes_previous"]:
        action = observations.add_previous_action(graph, context.observation, context.actions)
        inputs += [*action.values(), observations.add_previous_reward(graph, context.settings)]
    return inputs if response.is_fallback else [graph.cast(value, "float32") for value in inputs]


def _verify(
    export_client: ExportClient,
    policy_graph: PolicyGraph,
    network_io: NetworkIo,
    response: ChildResponse,
    settings: Settings,
) -> Deployable:
    """Compare the policy with the live network's recorded steps, and return it ready to write."""
    note = "the export agrees with the live network"  # the child checks a fallback export itself
    exported = None
    if response.is_fallback:
        exported = Exported(network_io, response.files[".pt2"], response.files.get(".onnx"))
    else:
        difference = agreement.measure_max_difference(policy_graph, network_io, response)
        note = f"the export and the live network differ by at most {difference:.2g}"
    agreement.require_same_actions(policy_graph, response)

    spare = re.compile(settings.policy_spec.lowering.builder.spare_weights)
    if unused := [name for name in response.values["unused"] if not spare.fullmatch(name)]:
        normalizers.require_no_normalizer(unused, settings.overrides)
        warning = Warn.NOT_IN_NETWORK(names=format_names(unused, 3))
        policy_graph = replace(policy_graph, warnings=(*policy_graph.warnings, warning))
    notes = [f"{note} on observations drawn from its space"]
    if response.values["settings"].get("predict") == "traced":
        notes.append(_TRACED_PREDICT_NOTE)
    flag = "--code" if export_client.code else "--trust"
    origin = {"flag": flag, "files": response.values["files"]}
    return Deployable(policy_graph, export_client.model.label, exported, origin, notes)
