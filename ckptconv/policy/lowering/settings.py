"""A policy's settings, each remembered with where it was read, or that it was assumed."""

from __future__ import annotations

import ast
import difflib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptconv.core.agent import Agent
from ckptconv.errors import UsageError
from ckptconv.policy.refusals import CannotRun

# What --set accepts. docs/policies.md explains each.
KEYS = (
    "observation_space", "action_space", "algorithm", "agent", "connectors",
    "normalize_actions", "clip_actions", "fcnet_activation", "head_fcnet_activation",
    "post_fcnet_activation", "conv_activation", "conv_filters", "actor_hidden_activation",
    "critic_hidden_activation", "q_activation", "fusionnet_activation", "activation_fn",
    "v_min", "v_max", "dueling",
    "no_final_linear", "noisy_layers", "lstm_use_prev_action", "lstm_use_prev_reward",
    "clip_reward_inputs", "n_prev_actions", "n_prev_rewards", "custom_model",
)  # fmt: skip
ASSUMED = "assumed"


class Setting(NamedTuple):
    value: Any
    origin: str


def parse_overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    for key in given:
        if key not in KEYS:
            nearest = difflib.get_close_matches(key, KEYS) or KEYS
            raise UsageError(f"--set {key} is not a setting. Try {', '.join(nearest)}.")
    return {key: _literal(value) for key, value in given.items()}


def _literal(value: Any) -> Any:
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        try:
            return parse(value)
        except (ValueError, SyntaxError, RecursionError):
            continue
    return value


class Settings:
    def __init__(self, agent: Agent, overrides: Mapping[str, Any]) -> None:
        self.agent, self.overrides = agent, overrides
        self.used: dict[str, Setting] = {}
        self.missing: dict[str, str] = {}  # with an example value

    def peek(self, key: str) -> Setting | None:
        """For settings that only matter when they are unusual, and so aren't listed."""
        if key in self.overrides:
            return Setting(self.overrides[key], "--set")
        found = (Setting(c.values[key], c.source) for c in self.agent.configs if key in c.values)
        return next(found, None)

    def is_set(self, key: str) -> bool:
        return bool((found := self.peek(key)) and found.value)

    def get(self, key: str, default: Any, required: bool = False) -> Any:
        """A missing setting is noted and the default used, so that one error can list them all."""
        setting = self.peek(key)
        if setting is None and (required or key in self.agent.required):
            self.missing[key] = default if isinstance(default, str) else json.dumps(default)
        origin = ASSUMED if key in self.agent.assumed else "the framework's default"
        return self.record(key, *(setting or (default, origin)))

    def record(self, key: str, value: Any, origin: str) -> Any:
        self.used[key] = Setting(value, origin)
        return value

    def number(self, key: str, default: float, required: bool = False) -> Any:
        value = self.get(key, default, required)
        if type(value) not in (int, float):
            raise CannotRun(f"its {key} is not a number")
        return value

    def switch(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False, None):
            raise CannotRun(f"its {key} is neither true nor false")
        return bool(value)
