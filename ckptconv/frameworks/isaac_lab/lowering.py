"""Lowering an exported policy from the list of its layers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ckptconv.core.arrays import to_numpy
from ckptconv.core.policy_spec import CustomCode, PolicySpec, Preprocessor
from ckptconv.core.spaces import Space
from ckptconv.formats.document import Document
from ckptconv.frameworks.isaac_lab import params
from ckptconv.frameworks.isaac_lab.script_layers import ScriptLayer, list_layers
from ckptconv.frameworks.torch import lowering as torch_lowering
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import layers, vectors
from ckptconv.policy.lowering.actions import DETERMINISTIC, Outputs
from ckptconv.policy.lowering.context import Builder, Context, Lowering
from ckptconv.policy.lowering.vectors import Tensors
from ckptconv.policy.refusals import CustomNetwork
from ckptconv.storage.tree import File

_STATES = ("hidden_state", "cell_state")
_INPUT_WEIGHTS = ("weight", "weight_ih_l0")
_HEADS = ("means", "squashed", "beta")  # each takes the two halves of the last layer


def load_policy(file: File, document: Document, tensors: Tensors) -> PolicySpec:
    try:
        found = list_layers(document)
        _require_zero_state(tensors)
    except CustomNetwork as refusal:
        policy_spec = torch_lowering.load_policy(file.path, None)
        custom_code = replace(policy_spec.custom_code, network=str(refusal))
        return replace(policy_spec, custom_code=custom_code)
    steps: vectors.Steps = ()
    if found and found[0].kind == "normalizer":
        normalizer = found.pop(0)
        epsilon = vectors.as_number(normalizer.attributes.get("eps"), 0)
        steps = vectors.read_empirical_normalizer(tensors, normalizer.name, epsilon)
    first_layers = [f"{layer.name}.{name}" for layer in found for name in _INPUT_WEIGHTS]
    outputs = vectors.get_size(tensors, 0, *(f"{layer.name}.weight" for layer in reversed(found)))
    if outputs and any(layer.kind in _HEADS for layer in found):
        outputs //= 2
    observation_space = vectors.make_box(vectors.get_size(tensors, -1, *first_layers))
    return PolicySpec(
        lowering=_make_lowering(found),
        algorithm=None,
        action_space=vectors.make_box(outputs),
        preprocessors={None: Preprocessor(observation_space, steps)},
        custom_code=CustomCode(build_config={"output": "means"}.copy),
        describe_robot=partial(params.describe_export, file),
    )


def _require_zero_state(tensors: Tensors) -> None:
    if any(to_numpy(tensors[name]).any() for name in _STATES if name in tensors):
        raise CustomNetwork("TorchScript whose memory was not empty when it was saved")


def _make_lowering(found: list[ScriptLayer]) -> Lowering:
    return Lowering(
        algorithms=("Exported",),
        algorithm_by_prefix={"": "Exported"},
        distribution=lambda algorithm, settings: DETERMINISTIC,
        lower=partial(_lower, found),
        # The text of `forward` has shown which weights count, unless an RNN is bidirectional.
        unused_weights=(r"(?!.*(_reverse|weight_hr_l[0-9]+)$).*",),
        scale=clip_action,
        builder=Builder("plain_modules", may_be_forked=True),
    )


def _lower(found: list[ScriptLayer], context: Context) -> Outputs:
    graph = context.graph
    x = context.observation.require_single_array()
    for layer, previous in zip(found, ["", *(layer.kind for layer in found)], strict=False):
        if (previous == "halves") != (layer.kind in _HEADS) or layer.kind == "normalizer":
            raise CustomNetwork(f"its {layer.name} is in a place where no exporter puts it")
        if layer.kind == "linear":
            x = layers.linear(graph, x, layer.name)
        elif layer.kind == "rnn":
            x = layers.recur(graph, x, layer.name)
        elif layer.kind in _HEADS:
            x = _add_head(graph, x, layer)
        elif layer.kind != "halves":
            x = layers.activate(graph, x, layer.kind)
    return Outputs(x, DETERMINISTIC)


def _add_head(graph: Graph, x: Value, layer: ScriptLayer) -> Value:
    first, second = vectors.split_in_two(graph, x)
    if layer.kind == "means":
        return first
    if layer.kind == "squashed":
        x = graph.op("tanh", first)
        scale = vectors.read_vector(graph, f"{layer.name}.range_scale", x.size)
        offset = vectors.read_vector(graph, f"{layer.name}.range_offset", x.size)
        return graph.add(graph.mul(x, scale), offset)
    factor = vectors.as_number(layer.attributes.get("range_scale"), 0)
    shift = vectors.as_number(layer.attributes.get("range_offset"), 0)
    return graph.add(graph.mul(compute_beta_mean(graph, first, second), factor), shift)


def compute_beta_mean(graph: Graph, first: Value, second: Value) -> Value:
    """Return the mean, on [0, 1], of the Beta distribution that these halves describe."""
    alpha, beta = (graph.add(graph.op("softplus", half), 1) for half in (first, second))
    return graph.div(alpha, graph.add(alpha, beta))


def clip_action(context: Context, action: Value, box: Space) -> Value:
    """Clip as Isaac Lab's wrapper does, which its exporters leave out, or to stated bounds."""
    if "action_space" in context.settings.overrides and box.is_bounded:
        action = context.graph.clip(action, box.low, box.high)
    limit = context.settings.limit("clip_actions")
    return context.graph.clip(action, -limit, limit) if limit else action
