"""Lowering Sample Factory's default model for a vector: an encoder, an RNN and a decoder."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ckptconv.core.policy_spec import (
    CustomCode,
    Moments,
    Normalize,
    PolicySpec,
    Preprocessor,
    SavedConfig,
)
from ckptconv.errors import format_names
from ckptconv.formats.text import read_json
from ckptconv.frameworks.isaac_lab import params
from ckptconv.frameworks.torch.agents import SavedAgent
from ckptconv.policy.graph import Graph
from ckptconv.policy.lowering import layers, vectors
from ckptconv.policy.lowering.actions import GAUSSIAN, Outputs
from ckptconv.policy.lowering.context import Builder, Context, Lowering
from ckptconv.policy.lowering.fallbacks import NetworkWidths
from ckptconv.policy.lowering.settings import Settings
from ckptconv.storage.tree import File

_NORMALIZER = "obs_normalizer.running_mean_std.running_mean_std"
_HEAD = "action_parameterization.distribution_linear"
_LOG_STD = "action_parameterization.learned_stddev"
_UNUSED = r"(returns_normalizer|obs_normalizer|critic_\w+)\..*"
_OBSERVATION_KEY = re.compile(rf"((actor_)?encoder\.encoders|{_NORMALIZER})\.(?P<key>\w+)\.")
_STOCK_TENSOR = re.compile(
    rf"((actor_)?(encoder\.encoders\.\w+\.mlp_head|decoder\.mlp)\.[0-9]+|{_HEAD})\.(weight|bias)"
    rf"|(actor_)?core\.core\.(weight|bias)_(ih|hh)_l[0-9]+|{_LOG_STD}|{_NORMALIZER}\.\w+\.\w+"
    r"|(returns_normalizer|critic_\w+)\..*"
)


def load_policy(agent: SavedAgent, overrides: Mapping[str, Any]) -> PolicySpec:
    tensors = agent.tensors
    config = _read_config(agent.file)
    network = agent.describe_custom_network(_STOCK_TENSOR)
    key, *other_keys = _list_observation_keys(tensors)
    if other_keys:
        network = network or f"for a Dict of observations ({format_names([key, *other_keys])})"
    steps = vectors.read_running_mean_std(tensors, f"{_NORMALIZER}.{key}", "obs_normalizer")
    encoder, core, decoder = _list_modules(tensors)
    first_layers = [f"{encoder}.0.weight", f"{core}.weight_ih_l0", f"{decoder}.0.weight"]
    inputs = None if network else vectors.get_size(tensors, -1, *first_layers, f"{_HEAD}.weight")
    size = vectors.get_normalized_size(steps) or inputs
    rescaling = _rescale(config, size) if key == "obs" else []  # it applies to no other key
    values = {"activation": config.get("nonlinearity"), "tanh": config.get("continuous_tanh_scale")}
    return PolicySpec(
        lowering=_LOWERING,
        algorithm="APPO",
        action_space=vectors.make_box(vectors.get_size(tensors, -1, _LOG_STD)),
        preprocessors={None: Preprocessor(vectors.make_box(size), (*rescaling, *steps))},
        configs=(SavedConfig("config.json", {key: values[key] for key in values if values[key]}),),
        custom_code=CustomCode(network, build_config={"output": "means"}.copy),
        used_settings=frozenset(["activation"]),
        describe_robot=partial(params.describe_robot, agent.file),
    )


def _read_config(checkpoint: File) -> dict[str, Any]:
    """Read the config.json of the experiment, which is above checkpoint_p0 and its milestones."""
    folders = [checkpoint.parent, *checkpoint.parent.ancestors(1)]
    policies = [folder for folder in folders if folder.name.startswith("checkpoint_p")]
    experiment = policies[0].parent if policies else checkpoint.parent
    file = experiment.first("config.json", "cfg.json")
    return read_json(file) if file else {}


def _rescale(config: Mapping[str, Any], size: int | None) -> list[Normalize]:
    mean = vectors.as_number(config.get("obs_subtract_mean"), 0)
    scale = vectors.as_number(config.get("obs_scale"), 1)
    if (mean, scale) == (0, 1):
        return []
    moments = Moments(np.full(size or 1, mean), np.full(size or 1, scale))
    return [Normalize((moments,), None, "config.json", precision="float32")]


def _list_observation_keys(tensors: vectors.Tensors) -> list[str]:
    """List the keys of the environment's Dict. A plain vector has the key "obs"."""
    matches = filter(None, map(_OBSERVATION_KEY.match, tensors))
    return sorted({match["key"] for match in matches}) or ["obs"]


def _list_modules(tensors: vectors.Tensors) -> list[str]:
    prefix = "actor_" if any(name.startswith("actor_") for name in tensors) else ""
    key = _list_observation_keys(tensors)[0]
    modules = (f"encoder.encoders.{key}.mlp_head", "core.core", "decoder.mlp")
    return [prefix + module for module in modules]


def _lower(context: Context) -> Outputs:
    graph, settings = context.graph, context.settings
    encoder, core, decoder = _list_modules(graph.available)
    activation = settings.get("activation", "elu", required=True)
    x = context.observation.require_single_array()
    x = layers.sequential(graph, x, encoder, activation, activates_last=True)
    if layers.has_prefix(graph, f"{core}."):
        x = layers.recur(graph, x, core)
    x = layers.sequential(graph, x, decoder, activation, activates_last=True)
    x = layers.linear(graph, x, _HEAD)
    scale = vectors.as_number(settings.peek_value("tanh"), 0)
    if graph.has(_LOG_STD) and scale > 0:
        x = graph.mul(graph.op("tanh", graph.div(x, scale)), scale)
    return Outputs(layers.append_free_log_std(graph, x, _LOG_STD))


def _guess_widths(graph: Graph, settings: Settings) -> NetworkWidths:
    """Guess that an even number of outputs is means and deviations, which look just like logits."""
    outputs = vectors.get_size(graph.available, 0, f"{_HEAD}.weight") or 1
    return NetworkWidths(1, outputs) if outputs % 2 else NetworkWidths(1, outputs // 2, math.inf)


_LOWERING = Lowering(
    algorithms=("APPO",),
    distribution=lambda algorithm, settings: GAUSSIAN,
    lower=_lower,
    unused_weights=(_UNUSED,),
    scale=lambda context, action, box: action,
    builder=Builder("plain_modules", may_be_forked=True),
    guess_widths=_guess_widths,
)
