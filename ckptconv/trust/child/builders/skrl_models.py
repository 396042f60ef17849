"""The builder for a hand-written model of skrl, whose `compute` gives the means or the logits."""

from __future__ import annotations

from typing import Any

from ..build_request import BuildRequest
from ..live import LiveNetwork
from . import plain_modules


def build(build_request: BuildRequest) -> LiveNetwork:
    return plain_modules.build(build_request, _Skrl())


class _Skrl(plain_modules.Convention):
    """Release 1 passes the observation as "states", and release 2 as "observations"."""

    acting_methods = ("compute",)

    def list_arguments(self, build_request: BuildRequest, parameters: Any) -> dict[str, Any]:
        known = {"device": "cpu", "state_space": None}
        return {key: value for key, value in known.items() if key in parameters}

    def call(self, module: Any, method: str, obs: Any) -> Any:
        if method != "compute":
            return super().call(module, method, obs)
        # In release 2, "states" are the critic's, which a model that acts must not read.
        key = "observations" if hasattr(module, "state_space") else "states"
        return module.compute({key: obs}, "policy")
