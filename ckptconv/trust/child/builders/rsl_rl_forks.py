"""The builder for a class of a fork of rsl_rl, which is constructed as rsl_rl's runner would."""

from __future__ import annotations

from typing import Any

import torch

from ..build_request import BuildRequest
from ..live import LiveNetwork
from . import plain_modules


def build(build_request: BuildRequest) -> LiveNetwork:
    return plain_modules.build(build_request, _RslRl())


class _RslRl(plain_modules.Convention):
    """Releases 1 and 2 pass sizes and a tensor. Later ones pass groups of observations."""

    _takes_groups = False

    def list_arguments(self, build_request: BuildRequest, parameters: Any) -> dict[str, Any]:
        (size,) = build_request["observation_space"].shape
        (actions,) = build_request["action_space"].shape
        critic_size = build_request["critic_size"] or size
        known = {
            "num_student_obs": size,
            "num_critic_obs": critic_size,
            "num_teacher_obs": critic_size,
        }
        self._takes_groups = "obs_groups" in parameters
        if self._takes_groups:
            groups = {role: ["policy"] for role in ("policy", "actor", "student")}
            groups |= {role: ["critic"] for role in ("critic", "teacher")}
            obs = {"policy": torch.zeros(1, size), "critic": torch.zeros(1, critic_size)}
            known |= {"obs": obs, "obs_groups": groups, "obs_set": "actor", "output_dim": actions}
        takes_any = any(part.kind is part.VAR_KEYWORD for part in parameters.values())
        saved = {}
        for key, value in build_request["arguments"].items():
            is_set = value not in (None, {})  # Isaac Lab writes an unset one as {} or null
            if is_set and (takes_any or key in parameters):
                saved[key] = value
        return saved | {key: value for key, value in known.items() if key in parameters}

    def call(self, module: Any, method: str, obs: Any) -> Any:
        takes_groups = self._takes_groups and method in ("forward", "act_inference")
        return super().call(module, method, {"policy": obs} if takes_groups else obs)
