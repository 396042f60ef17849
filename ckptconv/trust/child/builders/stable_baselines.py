"""The builder for a Stable-Baselines3 or sb3-contrib policy with a custom class or extractor."""

from __future__ import annotations

import base64
import inspect
from functools import partial
from typing import Any
from unittest.mock import patch

import cloudpickle
import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from .. import spaces
from ..build_request import BuildRequest, Opaque
from ..errors import CannotBuild, MissingSettings
from ..live import LiveNetwork, LiveStep, Tensors, format_names, get_dist_inputs, load_strictly

_EXTRACTOR_KEY = "features_extractor_class"
_PREDICT_METHODS = ("predict", "_predict")
_LIBRARIES = ("stable_baselines3.", "sb3_contrib.")
_TRAINING_ONLY_KEYS = ("optimizer_class", "optimizer_kwargs")
# The first of these built-in classes that a policy derives from determines its algorithm.
_ALGORITHM_BY_BASE = {
    "RecurrentActorCriticPolicy": "RecurrentPPO",
    "MaskableActorCriticPolicy": "MaskablePPO",
    "ActorCriticPolicy": "PPO",
    "SACPolicy": "SAC",
    "TQCPolicy": "TQC",
    "CrossQPolicy": "CrossQ",
    "TD3Policy": "TD3",
    "DQNPolicy": "DQN",
    "QRDQNPolicy": "QRDQN",
    "ARSPolicy": "ARS",
}


def build(build_request: BuildRequest) -> LiveNetwork:
    code = build_request.code
    options = build_request["policy_kwargs"] or {}
    if code is None:
        pickles = build_request.request["trusted"]
        if "policy_kwargs" in pickles:
            options = _unpickle(pickles["policy_kwargs"])
        return _build_with(build_request, options, _unpickle(pickles["policy_class"]))

    policy_class = build_request.find_class(build_request.get_class_name("policy_class"))
    chosen = code.get_named_class()
    if isinstance(chosen, type) and issubclass(chosen, BasePolicy):
        policy_class = chosen
    elif chosen:
        options[_EXTRACTOR_KEY] = chosen

    def with_extractor(extractor: type) -> LiveNetwork:
        return _build_with(build_request, {**options, _EXTRACTOR_KEY: extractor}, policy_class)

    if policy_class is None:
        return code.build_matching_class(BasePolicy, partial(_build_with, build_request, options))
    if isinstance(options.get(_EXTRACTOR_KEY), Opaque):
        return code.build_matching_class(BaseFeaturesExtractor, with_extractor)
    return _build_with(build_request, options, policy_class)


def _unpickle(text: str) -> Any:
    return cloudpickle.loads(base64.b64decode(text))


def _build_with(
    build_request: BuildRequest, saved_options: dict[str, Any], policy_class: Any
) -> LiveNetwork:
    options = {key: value for key, value in saved_options.items() if key not in _TRAINING_ONLY_KEYS}
    algorithm = _infer_algorithm(policy_class)
    arguments = [build_request["observation_space"], build_request["action_space"]]
    if algorithm != "ARS":
        arguments.append(lambda progress: 0.0)  # the learning rate
    takes_sde = algorithm == "PPO" and "use_sde" in inspect.signature(policy_class).parameters
    if build_request["use_sde"] or takes_sde:
        options.setdefault("use_sde", bool(build_request["use_sde"]))
    policy = policy_class(*arguments, **(options | build_request.arguments))
    load_strictly(policy, _add_extractor_aliases(build_request.weights, policy))
    live = _LivePolicy(policy, algorithm, build_request.settings.get("predict"))
    if _EXTRACTOR_KEY in options:
        live.settings["features extractor"] = options[_EXTRACTOR_KEY].__name__
    return live


def _infer_algorithm(policy_class: type) -> str:
    bases = {base.__name__ for base in policy_class.__mro__}
    return next(algorithm for base, algorithm in _ALGORITHM_BY_BASE.items() if base in bases)


def _add_extractor_aliases(weights: dict[str, Any], policy: Any) -> dict[str, Any]:
    """Add the pi_ and vf_ keys of a shared extractor, which had only one name before SB3 1.7."""
    shared = {
        name: weights[name[len("pi_") :]]
        for name in policy.state_dict()
        if name.startswith(("pi_", "vf_")) and name[len("pi_") :] in weights
    }
    return {**shared, **weights}


class _LivePolicy(LiveNetwork):
    """An SB3 policy. It takes observations as predict() does, so its preprocessing is exported."""

    scales_actions = True

    def __init__(self, policy: Any, algorithm: str, predict: str | None) -> None:
        super().__init__(policy, policy.observation_space, policy.action_space)
        self.algorithm = algorithm
        if algorithm == "RecurrentPPO":
            layers, _, size = policy.lstm_hidden_state_shape
            self.initial_state = [torch.zeros(layers, size), torch.zeros(layers, size)]
        self._overrides = _find_predict_overrides(policy)
        if self._overrides:
            self.settings["predict"] = _choose_predict_mode(self._overrides, algorithm, predict)
            self.gives_actions = self.settings["predict"] == "traced"

    def draw_observation(self) -> list[Any]:
        """Sample an observation, with zeros and extremes if predict() or _predict() is custom.

        Such overrides add masks and limits, which only those values reveal.
        """
        leaves = super().draw_observation()
        if not self._overrides:
            return leaves
        leaf_spaces = spaces.list_leaves(self.observation_space)
        return [_add_extremes(leaf, space) for leaf, space in zip(leaves, leaf_spaces)]

    def forward(self, leaves: Tensors, previous: Tensors, state: Tensors) -> tuple[Any, Tensors]:
        policy, obs = self.network, spaces.unflatten(self.observation_space, iter(leaves))
        if self.gives_actions:
            return self.as_dist_inputs(policy._predict(obs, deterministic=True)), []
        if self.algorithm == "RecurrentPPO":
            return self._apply_lstm(obs, state)
        if self.algorithm in ("PPO", "MaskablePPO"):
            return _unwrap_dist_inputs(policy.get_distribution(obs)), []
        if self.algorithm in ("SAC", "TQC", "CrossQ"):
            mean, log_std, others = policy.actor.get_action_dist_params(obs)
            distribution = policy.actor.action_dist.proba_distribution(mean, log_std, **others)
            return _unwrap_dist_inputs(distribution), []
        if self.algorithm == "TD3":
            return policy.actor(obs), []
        if self.algorithm == "DQN":
            return policy.q_net(obs), []
        if self.algorithm == "QRDQN":
            return policy.quantile_net(obs).mean(dim=1), []
        return policy.action_net(policy.extract_features(obs, policy.features_extractor)), []

    def _apply_lstm(self, obs: Any, state: list[Any]) -> tuple[Any, list[Any]]:
        """Run one LSTM step, bypassing the library's code, which branches on episode starts."""

        def one_step(features: Any, states: Any, episode_starts: Any, lstm: Any) -> Any:
            output, next_states = lstm(features[None], states)
            return output[0], next_states

        with patch.object(self.network, "_process_sequence", one_step, create=True):
            lstm_state = _swap_batch_and_layers(state)
            distribution, next_state = self.network.get_distribution(obs, lstm_state, None)
        return _unwrap_dist_inputs(distribution), list(_swap_batch_and_layers(next_state))

    def reference(self, leaves: Tensors, previous: Tensors, state: Tensors) -> LiveStep:
        obs = spaces.unflatten(self.observation_space, (leaf.numpy().copy() for leaf in leaves))
        memory = tuple(part.numpy() for part in _swap_batch_and_layers(state)) or None
        actions, _ = self.network.predict(obs, memory, deterministic=True)
        dist_inputs, next_state = self.forward(leaves, previous, state)
        return LiveStep(dist_inputs, next_state, actions.reshape(len(dist_inputs), -1))


def _find_predict_overrides(policy: Any) -> list[str]:
    """List the user's overrides of predict() and _predict(), which may change the action."""
    overrides = set()
    for module in policy.modules():
        for name in _PREDICT_METHODS:
            method = getattr(type(module), name, None)
            if method and not method.__module__.startswith(_LIBRARIES):
                overrides.add(method.__qualname__)
    return sorted(overrides)


def _choose_predict_mode(overrides: list[str], algorithm: str, requested: str | None) -> str:
    """Return "traced" to export the user's `_predict` too, or "stock" if --set says to skip it.

    Sampled inputs could miss a rule in it that rarely applies, so it is never assumed harmless.
    """
    if requested == "stock":
        return requested
    if requested is not None:
        raise CannotBuild("--set predict takes only stock.")
    has_extra_inputs = algorithm in ("RecurrentPPO", "MaskablePPO")  # a state, or a mask
    if has_extra_inputs or not all(name.endswith("._predict") for name in overrides):
        raise MissingSettings(
            f"{format_names(overrides)} cannot be exported, and may change the action. State that "
            "it doesn't, or else extract the stock policy and apply its rule yourself",
            {"predict": "stock"},
        )
    return "traced"


def _add_extremes(leaf: Any, space: Any) -> Any:
    """Return the leaf with some values zeroed and some scaled up, within its Box's bounds."""
    if not hasattr(space, "low"):
        return leaf
    factors = np.random.choice([0, 1, 100], space.shape)
    return np.clip(leaf * factors, space.low, space.high).astype(space.dtype)


def _swap_batch_and_layers(state: Any) -> tuple[Any, ...]:
    """Swap the batch's axis with that of the LSTM's layers, in either direction."""
    return tuple(part.transpose(0, 1).contiguous() for part in state)


def _unwrap_dist_inputs(wrapper: Any) -> Any:
    """Return the dist_inputs of an SB3 distribution, which wraps one or more of torch's."""
    inner = getattr(wrapper, "distributions", None) or wrapper.distribution
    if not isinstance(inner, list):
        return get_dist_inputs(inner)
    parts = [getattr(part, "distribution", part) for part in inner]
    return torch.cat([get_dist_inputs(part) for part in parts], dim=1)
