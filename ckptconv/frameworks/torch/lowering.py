"""Lowering a state dict of no known framework, whose network the user supplies with --code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptconv.core.policy_spec import CustomCode, PolicySpec, Preprocessor
from ckptconv.core.spaces import Space
from ckptconv.errors import UsageError
from ckptconv.policy.graph import Value
from ckptconv.policy.lowering.actions import Distribution, Outputs, rescale_to_bounds
from ckptconv.policy.lowering.context import Builder, Context, Lowering
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.refusals import CustomNetwork

ALGORITHM = "Custom"


def load_policy(script: str | None, overrides: Mapping[str, Any] | None) -> PolicySpec:
    """Return the spec of a policy that records nothing. `script` is a TorchScript file's path."""
    return PolicySpec(
        lowering=LOWERING,
        algorithm=None,
        action_space=None,
        preprocessors={None: Preprocessor(space=None)},
        custom_code=CustomCode(trusted={"script": script} if script else {}),
    )


def _get_distribution(algorithm: str, settings: Settings) -> Distribution:
    output = settings.get("output", "logits", required=True)
    if output not in ("logits", "gaussian", "actions"):
        raise UsageError("--set output takes logits, gaussian or actions.")
    return Distribution(
        "gaussian" if output == "gaussian" else "deterministic", integer_box_is_discrete=False
    )


def _scale(context: Context, action: Value, box: Space) -> Value:
    graph, settings = context.graph, context.settings
    if settings.switch("normalize_actions", False) and box.is_bounded:
        action = rescale_to_bounds(graph, action, box)
    clips = settings.switch("clip_actions", True)
    return graph.clip(action, box.low, box.high) if clips else action


def _lower(context: Context) -> Outputs:
    raise CustomNetwork("only its weights were saved, and not its network")


LOWERING = Lowering(
    algorithms=(ALGORITHM,),
    algorithm_by_prefix={"": ALGORITHM},
    distribution=_get_distribution,
    lower=_lower,
    scale=_scale,
    builder=Builder("plain_modules", takes_any_module=True),
    flattens_by_default=False,
    unused_weights=(),
)
