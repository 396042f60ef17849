"""What rl_games' checkpoint and the config beside it say about a policy."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from ckptconv.core.policy_spec import Clip, CustomCode, PolicySpec, Preprocessor, SavedConfig
from ckptconv.core.spaces import Space
from ckptconv.formats.records import get_fields, get_nested
from ckptconv.frameworks.isaac_lab import params
from ckptconv.frameworks.rl_games.lowering import LOWERING, MLP, NETWORK, RNNS
from ckptconv.frameworks.torch.agents import SavedAgent
from ckptconv.policy.lowering import vectors
from ckptconv.policy.lowering.vectors import Tensors

_COMPILED = "_orig_mod."
_NORMALIZER = "running_mean_std"
_STOCK_MODELS = ("continuous_a2c", "continuous_a2c_logstd", "discrete_a2c", "multi_discrete_a2c")
_STOCK_NAMES = ("actor_critic", *_STOCK_MODELS)
_STOCK_TENSOR = re.compile(
    r"(running|value)_mean_std\.(running_mean|running_var|count)"
    r"|a2c_network\.(sigma|(actor_mlp(\.linears)?\.[0-9]+|mu|sigma|logits(\.[0-9]+)?|(a_)?layer_norm)"
    r"\.(weight|bias)|(a_)?rnn\.rnn\.(weight|bias)_(ih|hh)_l[0-9]+|(value|critic_|c_|_disc_).*)"
)


def load_policy(agent: SavedAgent, overrides: Mapping[str, Any]) -> PolicySpec:
    prefix = _COMPILED if all(name.startswith(_COMPILED) for name in agent.tensors) else ""
    tensors = {name.removeprefix(prefix): tensor for name, tensor in agent.tensors.items()}
    source, config = _read_config(agent, tensors)
    values = _list_settings(config)
    # Releases before 1.2 save the normalizer beside the model.
    statistics = agent.read_entry(_NORMALIZER, prefix) or agent.tensors
    normalizer = vectors.read_running_mean_std(statistics, prefix + _NORMALIZER, _NORMALIZER)
    steps = (Clip("clip_observations"), *normalizer)
    network = agent.describe_custom_network(_STOCK_TENSOR, prefix)
    size = vectors.get_normalized_size(steps)
    if size is None and not network:
        size = _find_input_size(tensors, {**values, **overrides})
    names = [get_nested(config, part, "name") for part in ("network", "model")]
    unknown = [str(name)[:100] for name in names if name and name not in _STOCK_NAMES]
    groups = get_nested(config, "env", "obs_groups", "obs")
    return PolicySpec(
        lowering=LOWERING,
        algorithm="PPO",
        action_space=_make_action_space(tensors, get_nested(config, "env", "clip_actions")),
        preprocessors={None: Preprocessor(vectors.make_box(size), steps)},
        configs=(SavedConfig(source, values),),
        custom_code=CustomCode(network, next(iter(unknown), None), build_config=_make_build_config),
        weight_prefix=prefix,
        about_missing=params.explain_missing_config(agent.file, source, "clip_observations"),
        used_settings=frozenset(["activation", "before_mlp"]),
        describe_robot=partial(params.describe_run, agent.file, source, groups),
    )


def _read_config(agent: SavedAgent, tensors: Tensors) -> tuple[str, dict[Any, Any]]:
    """Return the config's name and its `params`. They are empty if it is of another network."""
    source, root = params.read_settings(agent.file, "agent.yaml", "config.yaml")
    config = get_fields(root.get("params"))
    if not config and "train" in root:  # IsaacGymEnvs, whose actions are always within ±1
        env = get_fields(get_nested(root, "task", "env"))
        limits = {"clip_observations": env.get("clipObservations"), "clip_actions": 1.0}
        config = {**get_fields(get_nested(root, "train", "params")), "env": limits}
    units = get_nested(config, "network", "mlp", "units")
    widths = vectors.list_widths(tensors, MLP)
    return ("", {}) if isinstance(units, list) and widths and units != widths else (source, config)


def _list_settings(config: dict[Any, Any]) -> dict[str, Any]:
    network = get_fields(config.get("network"))
    space = get_fields(get_nested(network, "space", "continuous"))
    rnn = get_fields(network.get("rnn"))
    values = {
        "activation": get_nested(network, "mlp", "activation"),
        "mu_activation": space.get("mu_activation"),
        "sigma_activation": space.get("sigma_activation"),
        "model": get_nested(config, "model", "name"),
        "clip_observations": get_nested(config, "env", "clip_observations"),
        "clip_actions": get_nested(config, "config", "clip_actions"),
    }
    for key in ("before_mlp", "concat_input", "concat_output") if rnn else ():
        values[key] = rnn.get(key, False)
    return {key: value for key, value in values.items() if value is not None}


def _find_input_size(tensors: Tensors, values: Mapping[str, Any]) -> int | None:
    rnn = [f"{name}.weight_ih_l0" for name in RNNS]
    mlp = [f"{MLP}.0.weight", f"{MLP}.linears.0.weight"]
    first_layers = [*rnn, *mlp] if values.get("before_mlp") else [*mlp, *rnn]
    return vectors.get_size(tensors, -1, *first_layers, f"{NETWORK}.mu.weight")


def _make_action_space(tensors: Tensors, limit: Any) -> Space | None:
    """Return the actions. Without Isaac Lab's limit, no file has the bounds of continuous ones."""
    if choices := vectors.get_size(tensors, 0, f"{NETWORK}.logits.weight"):
        return Space("Discrete", sizes=(choices,))
    if heads := vectors.list_widths(tensors, f"{NETWORK}.logits"):
        return Space("MultiDiscrete", (len(heads),), sizes=tuple(heads))
    limit = vectors.as_number(limit, math.nan)
    size = vectors.get_size(tensors, 0, f"{NETWORK}.mu.weight")
    return vectors.make_box(size, -limit, limit) if limit > 0 else None


def _make_build_config() -> dict[str, Any]:
    return {"output": "means"}
