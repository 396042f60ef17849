"""Lowering the models that skrl's instantiators build from a config."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from ckptconv.core.spaces import Space
from ckptconv.formats.records import get_nested
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import layers, vectors
from ckptconv.policy.lowering.actions import DETERMINISTIC, GAUSSIAN, Distribution, Outputs
from ckptconv.policy.lowering.context import Builder, Context, Lowering
from ckptconv.policy.lowering.fallbacks import NetworkWidths
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.lowering.vectors import Tensors
from ckptconv.policy.refusals import CannotRun, CustomNetwork

ALGORITHMS = ("PPO", "A2C", "AMP", "CEM", "DDPG", "IPPO", "MAPPO", "RPO", "SAC", "TD3", "TRPO")
LOG_STD = "log_std_parameter"
HEAD = "policy_layer"  # where the value function shares the rest. Otherwise it ends a container

_SPARE_WEIGHTS = rf"{LOG_STD}|_(m?g_)?log_std|value_layer\..*"  # skrl 1 may save it twice
_LOG_STD_RANGE = (-20, 2)
# skrl takes any other name for no activation.
_ACTIVATION = re.compile("elu|leaky_relu|relu|selu|sigmoid|softmax|softplus|softsign|tanh")


def list_containers(tensors: Tensors, configured: Any) -> list[str]:
    """List the Sequentials of a model, in the order in which they run if that is configured."""
    if isinstance(configured, list):
        return [f"{get_nested(part, 'name')}_container" for part in configured]
    modules = dict.fromkeys(name.partition(".")[0] for name in tensors)
    return [name for name in modules if name.endswith("_container")]


def _get_distribution(algorithm: str, settings: Settings) -> Distribution:
    return DETERMINISTIC if algorithm in ("DDPG", "TD3") else GAUSSIAN


def _lower(context: Context) -> Outputs:
    graph, settings = context.graph, context.settings
    x = context.observation.require_single_array()
    parts = settings.peek_value("network")
    containers = list_containers(graph.available, parts)
    is_shared = graph.has(f"{HEAD}.weight")
    if parts and "activation" not in settings.overrides:
        x = _add_configured(graph, x, parts, ends_with_output=not is_shared)
        settings.record("activations", [part.get("activations") for part in parts], "agent.yaml")
    elif len(containers) == 1:
        activation = settings.get("activation", "elu", required=True)
        x = layers.sequential(graph, x, containers[0], activation, activates_last=is_shared)
    else:
        raise CustomNetwork("it has several parts, and only an agent.yaml says how they join")
    if is_shared:
        x = layers.linear(graph, x, HEAD)
    x = layers.activate(graph, x, settings.get("output_activation", "none"))
    if not graph.has(LOG_STD):
        return Outputs(x, DETERMINISTIC)
    limits = vectors.as_range(settings.peek_value("log_std_range"), _LOG_STD_RANGE)
    log_stds = np.clip(vectors.read_vector(graph, LOG_STD, x.size), *limits)
    return Outputs(layers.append_log_std(graph, x, log_stds))


def _add_configured(graph: Graph, x: Value, parts: list[Any], ends_with_output: bool) -> Value:
    """Add each container's layers. An activation takes a position in it only if skrl knows it."""
    for part in parts:
        container, position = f"{part.get('name')}_container", 0
        for activation in _list_activations(part):
            x = layers.linear(graph, x, f"{container}.{position}")
            is_known = _ACTIVATION.fullmatch(activation)
            x = layers.activate(graph, x, activation) if is_known else x
            position += 2 if is_known else 1
    return layers.linear(graph, x, f"{container}.{position}") if ends_with_output else x


def _list_activations(part: Any) -> list[str]:
    """List the activation that follows each of a container's layers."""
    sizes, names = part.get("layers"), part.get("activations") or [""]
    if not isinstance(sizes, list) or not all(map(_is_linear, sizes)):
        raise CustomNetwork(f"its {str(part.get('name'))[:100]} has layers that are not linear")
    names = names if isinstance(names, list) else [names]
    if len(names) not in (1, len(sizes)):
        raise CannotRun("its config has other numbers of layers and of activations")
    return [str(name).lower() for name in (names * len(sizes))[: len(sizes)]]


def _is_linear(layer: Any) -> bool:
    return type(layer) in (int, float) or (isinstance(layer, dict) and list(layer) == ["linear"])


def _clip(context: Context, action: Value, box: Space) -> Value:
    is_clipped = context.settings.switch("clip_actions", False)
    return context.graph.clip(action, box.low, box.high) if is_clipped else action


def _guess_widths(graph: Graph, settings: Settings) -> NetworkWidths:
    acting = [tensor for name, tensor in graph.available.items() if "value" not in name]
    shapes = [tensor.shape for tensor in acting if len(tensor.shape) == 2]
    limit = 1 if settings.is_set("clip_actions") else math.inf
    return NetworkWidths(shapes[0][1], shapes[-1][0], limit) if shapes else NetworkWidths(1, 1)


LOWERING = Lowering(
    algorithms=ALGORITHMS,
    distribution=_get_distribution,
    lower=_lower,
    unused_weights=(_SPARE_WEIGHTS,),
    scale=_clip,
    builder=Builder("skrl_models", may_be_forked=True, spare_weights=_SPARE_WEIGHTS),
    guess_widths=_guess_widths,
)
