"""What rsl_rl's checkpoint and Isaac Lab's agent.yaml say about a policy."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from ckptconv.core.arrays import to_numpy
from ckptconv.core.policy_spec import CustomCode, PolicySpec, Preprocessor, SavedConfig
from ckptconv.core.spaces import Space
from ckptconv.formats.portable import encode_plain
from ckptconv.formats.records import get_fields, get_nested
from ckptconv.frameworks.isaac_lab import params
from ckptconv.frameworks.rsl_rl import lowering
from ckptconv.frameworks.rsl_rl.lowering import Names
from ckptconv.frameworks.rsl_rl.reader import JOINT_ENTRY
from ckptconv.frameworks.torch.agents import SavedAgent
from ckptconv.policy.lowering import vectors

_OUTER_NORMALIZER = "obs_norm_state_dict"
_EPSILON = 0.01  # of the normalizer, which no file records
_STOCK_CLASS = re.compile(
    r"(rsl_rl[\w.]*[.:])?((ActorCritic|StudentTeacher)(Recurrent)?|(MLP|RNN)Model"
    r"|(OnPolicy|OffPolicy|Distillation)Runner|PPO|SAC|Distillation"
    r"|((Heteroscedastic|Squashed)?Gaussian|Beta)Distribution)"
)
_RNN = r"rnn\.(weight|bias)_(ih|hh)_l[0-9]+"
_NORMALIZER = r"obs_normalizer\.(_mean|_var|_std|count)"
_JOINT_TENSOR = re.compile(
    rf"(actor|student)(\.[0-9]+\.(weight|bias)|_{_NORMALIZER})|memory_[as]\.{_RNN}|(log_)?std"
    r"|(critic|teacher|memory_[ct])[._].*"
)
_ROLE_TENSOR = re.compile(
    rf"mlp\.[0-9]+\.(weight|bias)|{_NORMALIZER}|rnn\.{_RNN}|(log_)?std"
    r"|distribution\.((log_)?std_param|range_scale|range_offset)"
)


def load_policy(agent: SavedAgent, overrides: Mapping[str, Any]) -> PolicySpec:
    tensors = agent.tensors
    is_joint = agent.keys == (JOINT_ENTRY,)
    role = "student" if "student" in agent.keys[0] or "student.0.weight" in tensors else "actor"
    names = Names.of_joint_model(role) if is_joint else Names()
    source, config, section = _read_config(agent, role, names)
    values = _list_settings(config, section)
    steps = _read_normalizer(agent, names)
    network = agent.describe_custom_network(_JOINT_TENSOR if is_joint else _ROLE_TENSOR)
    inputs = vectors.get_size(tensors, -1, f"{names.rnn}.weight_ih_l0", f"{names.mlp}.0.weight")
    size = vectors.get_normalized_size(steps) or (None if network else inputs)
    groups = get_fields(config.get("obs_groups"))
    return PolicySpec(
        lowering=lowering.make_lowering(names),
        algorithm=_get_algorithm(agent, role),
        action_space=_make_action_space(agent, names, {**values, **overrides}),
        preprocessors={None: Preprocessor(vectors.make_box(size), steps)},
        configs=(SavedConfig(source, values),),
        custom_code=CustomCode(
            network=network,
            policy_class=_find_unknown_class(config, section),
            trains_only=_find_unknown_class({}, section) is None,
            build_config=partial(_make_build_config, agent, section),
        ),
        about_missing=params.explain_missing_config(agent.file, source, "clip_actions"),
        used_settings=frozenset(["activation", "distribution"]),
        describe_robot=partial(
            params.describe_run, agent.file, source, groups.get(role) or groups.get("policy")
        ),
    )


def _read_config(
    agent: SavedAgent, role: str, names: Names
) -> tuple[str, dict[Any, Any], dict[Any, Any]]:
    """Return agent.yaml's name, its content, and its section for the acting network.

    They are empty if the file describes another network, as it does beside a copied checkpoint.
    """
    source, config = params.read_settings(agent.file, "agent.yaml")
    section = get_fields(config.get("policy" if agent.keys == (JOINT_ENTRY,) else role))
    hidden = section.get("hidden_dims", section.get(f"{role}_hidden_dims"))
    widths = vectors.list_widths(agent.tensors, names.mlp)[:-1]
    is_other = isinstance(hidden, list) and widths and -1 not in hidden and hidden != widths
    if is_other and _find_unknown_class(config, section) is None:
        return "", {}, {}
    return source, config, section


def _list_settings(config: dict[Any, Any], section: dict[Any, Any]) -> dict[str, Any]:
    """Return the settings that lowering looks up. Isaac Lab writes an unset one as {} or null."""
    distribution = get_fields(section.get("distribution_cfg"))
    activation = section.get("activation")
    values = {
        "activation": "celu" if activation == "crelu" else activation,
        "clip_actions": config.get("clip_actions"),
        "distribution": _get_distribution_name(section, distribution) if section else None,
        "std_range": distribution.get("std_range"),
        "action_range": distribution.get("action_range"),
    }
    return {key: value for key, value in values.items() if value not in (None, {})}


def _get_distribution_name(section: dict[Any, Any], distribution: dict[Any, Any]) -> str:
    """Return what the second half of the last layer is, if no tensor has the deviations."""
    class_name = str(distribution.get("class_name"))
    if class_name.endswith("BetaDistribution"):
        return "beta"
    is_stochastic = section.get("stochastic") is not False
    if not distribution and not (section.get("state_dependent_std") is True and is_stochastic):
        return "none"
    kind = distribution.get("std_type") or section.get("noise_std_type")
    return "log_std" if kind == "log" else "std"


def _find_unknown_class(config: dict[Any, Any], section: dict[Any, Any]) -> str | None:
    parts = (section, section.get("distribution_cfg"), section.get("network_cfg"), config)
    named = [get_nested(part, "class_name") for part in (*parts, config.get("algorithm"))]
    unknown = [name for name in named if name and not _STOCK_CLASS.fullmatch(str(name))]
    return str(unknown[0])[:100] if unknown else None


def _get_algorithm(agent: SavedAgent, role: str) -> str:
    if role == "student":
        return "Distillation"
    return "SAC" if "target_critic_state_dict" in agent.entries else "PPO"


def _read_normalizer(agent: SavedAgent, names: Names) -> vectors.Steps:
    """Read the normalizer, which release 2 saves beside the model and later ones inside it."""
    if outside := agent.read_entry(_OUTER_NORMALIZER):
        return vectors.read_empirical_normalizer(outside, _OUTER_NORMALIZER, _EPSILON)
    return vectors.read_empirical_normalizer(agent.tensors, names.normalizer, _EPSILON)


def _make_action_space(agent: SavedAgent, names: Names, values: Mapping[str, Any]) -> Space | None:
    tensors = agent.tensors
    size = vectors.get_size(tensors, -1, *lowering.DEVIATIONS)
    widths = vectors.list_widths(tensors, names.mlp)
    if size is None and widths:
        is_whole = values.get("distribution") == "none" and lowering.SCALE not in tensors
        size = widths[-1] if is_whole else max(1, widths[-1] // 2)
    if lowering.SCALE in tensors and lowering.OFFSET in tensors:
        scale, offset = (to_numpy(tensors[name]) for name in (lowering.SCALE, lowering.OFFSET))
        fits = scale.shape == offset.shape and scale.shape in ((), (size,))
        return vectors.make_box(size, offset - scale, offset + scale) if fits else None
    if values.get("distribution") == "beta":
        return vectors.make_box(size, *vectors.as_range(values.get("action_range"), (-1, 1)))
    given = values.get("clip_actions")
    limit = vectors.as_number(given, 0) if type(given) in (int, float) else 0
    return vectors.make_box(size, -limit, limit) if limit > 0 else vectors.make_box(size)


def _make_build_config(agent: SavedAgent, section: dict[Any, Any]) -> dict[str, Any]:
    """Return what a fork's constructor takes: its settings, and the size of the critic's input."""
    first_layers = ["memory_c.rnn.weight_ih_l0", "critic.0.weight"]
    first_layers += ["memory_t.rnn.weight_ih_l0", "teacher.0.weight"]
    arguments = {key: value for key, value in section.items() if key != "class_name"}
    critic_size = vectors.get_size(agent.tensors, -1, *first_layers)
    return {"arguments": encode_plain(arguments), "critic_size": critic_size, "output": "actions"}
