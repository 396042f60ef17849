"""What skrl's checkpoint and Isaac Lab's agent.yaml say about a policy."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ckptconv.core.policy_spec import CustomCode, PolicySpec, Preprocessor, SavedConfig, UnknownStep
from ckptconv.core.spaces import Space
from ckptconv.formats.records import get_fields, get_nested
from ckptconv.frameworks.isaac_lab import params
from ckptconv.frameworks.skrl.lowering import ALGORITHMS, HEAD, LOG_STD, LOWERING, list_containers
from ckptconv.frameworks.torch.agents import SavedAgent
from ckptconv.policy.lowering import vectors
from ckptconv.policy.lowering.vectors import Tensors

_OBSERVATION_SCALER, _STATE_SCALER = "observation_preprocessor", "state_preprocessor"
_EPSILON, _CLIP = 1e-8, 5.0  # the scaler's defaults
_STOCK_TENSOR = re.compile(
    rf"{LOG_STD}|_(m?g_)?log_std|(\w+_container\.[0-9]+|policy_layer|value_layer)\.(weight|bias)"
)
_STOCK_CLASS = re.compile(
    r"(Multivariate)?GaussianMixin|(Multi)?CategoricalMixin|DeterministicMixin"
)
_OUTPUT = re.compile(r"(Shape\.)?ACTIONS|(?P<activation>[a-z_]+)\( *(Shape\.)?ACTIONS *\)")


def load_policy(agent: SavedAgent, overrides: Mapping[str, Any]) -> PolicySpec:
    tensors = agent.tensors
    source, config, policy = _read_config(agent)
    settings = get_fields(config.get("agent"))
    is_version_2 = _OBSERVATION_SCALER in agent.entries or _OBSERVATION_SCALER in settings
    network = agent.describe_custom_network(_STOCK_TENSOR) or _describe_expression(
        policy, is_version_2
    )
    first_layers = [f"{name}.0.weight" for name in list_containers(tensors, policy.get("network"))]
    size = None if network else vectors.get_size(tensors, -1, *first_layers)
    steps = _read_scaler(agent, settings, is_version_2, size)
    size = vectors.get_normalized_size(steps) or size
    class_name = str(policy.get("class", "GaussianMixin"))
    return PolicySpec(
        lowering=LOWERING,
        algorithm=_get_algorithm(agent, settings),
        action_space=_make_action_space(tensors, policy),
        preprocessors={None: Preprocessor(vectors.make_box(size), steps)},
        configs=(SavedConfig(source, _list_settings(policy)),),
        custom_code=CustomCode(
            network=network,
            policy_class=None if _STOCK_CLASS.fullmatch(class_name) else class_name[:100],
            build_config={"output": "means"}.copy,
        ),
        # Algorithms without a value function usually squash their actions.
        settings_to_ask_for=frozenset([] if "value" in agent.entries else ["output_activation"]),
        about_missing=params.explain_missing_config(agent.file, source),
        used_settings=frozenset(["activation"]),
        describe_robot=partial(params.describe_run, agent.file, source),
    )


def _read_config(agent: SavedAgent) -> tuple[str, dict[Any, Any], dict[Any, Any]]:
    """Return agent.yaml's name, its content and its policy, unless it is of another network."""
    source, config = params.read_settings(agent.file, "agent.yaml")
    models = get_fields(config.get("models"))
    policy = get_fields(get_nested(models, *agent.keys) or models.get("policy"))
    parts = policy.get("network")
    for part in parts if isinstance(parts, list) else ():
        sizes = get_nested(part, "layers")
        widths = vectors.list_widths(agent.tensors, f"{get_nested(part, 'name')}_container")
        is_plain = isinstance(sizes, list) and all(type(size) is int for size in sizes)
        if is_plain and sizes != widths[: len(sizes)]:
            return "", {}, {}
    return source, config, policy


def _describe_expression(policy: dict[Any, Any], is_version_2: bool) -> str | None:
    """Return how messages name a network whose input or output is not a plain one, or None."""
    if not policy:
        return None
    parts = policy.get("network")
    if not isinstance(parts, list) or not parts:
        return "in the form of skrl 1.2 or earlier"
    # In release 2, STATES is the critic's state.
    allowed = ["OBSERVATIONS"] if is_version_2 else ["OBSERVATIONS", "STATES"]
    for part in parts:
        given = str(get_nested(part, "input"))
        if given.removeprefix("Shape.") not in allowed:
            return f"fed by the expression {given[:100]}"
        allowed = [str(get_nested(part, "name"))]
    output = str(policy.get("output"))
    return None if _OUTPUT.fullmatch(output) else f"ended by the expression {output[:100]}"


def _list_settings(policy: dict[Any, Any]) -> dict[str, Any]:
    if not policy:
        return {}
    output = _OUTPUT.fullmatch(str(policy.get("output")))
    # A Gaussian's clip_actions applies only to its samples.
    is_deterministic = policy.get("class") == "DeterministicMixin"
    clip_key = "clip_actions" if is_deterministic else "clip_mean_actions"
    log_std_range = [policy.get("min_log_std"), policy.get("max_log_std")]
    if policy.get("clip_log_std") is False:
        log_std_range = [-np.inf, np.inf]
    return {
        "network": policy.get("network"),
        "output_activation": (output and output["activation"]) or "none",
        "clip_actions": policy.get(clip_key, False),
        "log_std_range": log_std_range,
    }


def _get_algorithm(agent: SavedAgent, settings: dict[Any, Any]) -> str:
    if settings.get("class") in ALGORITHMS:
        return str(settings["class"])
    if "critic_1" in agent.entries:
        return "TD3" if "target_policy" in agent.entries else "SAC"
    return "DDPG" if "critic" in agent.entries else "PPO"


def _read_scaler(
    agent: SavedAgent, settings: dict[Any, Any], is_version_2: bool, size: int | None
) -> vectors.Steps:
    """Read the actor's scaler. In release 2, the one under release 1's name is the critic's."""
    key = _OBSERVATION_SCALER if is_version_2 else _STATE_SCALER
    tensors = agent.read_entry(key)
    names = f"{key}.running_mean", f"{key}.running_variance"
    if tensors and names[0] not in tensors:
        return (UnknownStep(f"its {key} is not skrl's RunningStandardScaler"),)
    fits_actor = size in (None, vectors.get_size(tensors, -1, *names))
    if not (fits_actor or is_version_2 or settings):
        return ()  # so it is release 2 after all
    configured = _OBSERVATION_SCALER if _OBSERVATION_SCALER in settings else _STATE_SCALER
    options = get_fields(settings.get(f"{configured}_kwargs"))
    epsilon = vectors.as_number(options.get("epsilon"), _EPSILON)
    clip = vectors.as_number(options.get("clip_threshold"), _CLIP)
    return vectors.read_normalizer(tensors, names, lambda var: np.sqrt(var) + epsilon, clip, key)


def _make_action_space(tensors: Tensors, policy: dict[Any, Any]) -> Space | None:
    """Return the actions, unless that takes bounds or sizes that no file records."""
    if _list_settings(policy).get("clip_actions"):
        return None
    if LOG_STD in tensors:
        return vectors.make_box(vectors.get_size(tensors, -1, LOG_STD))
    containers = list_containers(tensors, policy.get("network"))
    widths = vectors.list_widths(tensors, containers[-1]) if containers else []
    size = vectors.get_size(tensors, 0, f"{HEAD}.weight") or (widths[-1] if widths else None)
    if policy.get("class") == "CategoricalMixin" and size:
        return Space("Discrete", sizes=(size,))
    return vectors.make_box(size) if policy.get("class") == "DeterministicMixin" else None
