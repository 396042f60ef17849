"""What `extract-policy` writes: a folder that acts for an RL policy, the actor for an RLHF run."""

from __future__ import annotations

from dataclasses import replace

from ckptconv.errors import UnsupportedError, UsageError
from ckptconv.pipeline.convert import plan_models
from ckptconv.pipeline.extraction import Extraction
from ckptconv.pipeline.opening import Input
from ckptconv.pipeline.output import Output
from ckptconv.pipeline.recipe import Recipe

_FOLDERS_OF_ROLES = {"actor": "policy_model", "critic": "value_model"}


def plan_policies(
    source: Input, wanted: str | None, extraction: Extraction, recipe: Recipe, command: list[str]
) -> Output:
    """Plan the `wanted` policy, or all of them.

    `command` is the command line that asks for this, from which a refusal makes the next one.
    """
    if wanted is None and not recipe.with_value and _has_rlhf_actor(source):
        wanted = "actor"
    loaded = source.load_with_weights(wanted, "--policy")
    models = loaded.models.values()

    if all(model.is_language_model for model in models):
        if not extraction.is_default:
            raise UsageError(
                f"{source.label} is a language model, so --onnx, --set, --weights-only and --trust "
                "don't apply."
            )
        return plan_models(source, wanted, recipe, _FOLDERS_OF_ROLES)

    if replace(recipe, with_value=False) != Recipe():
        raise UsageError(
            f"{source.label} is not a language model, so --dtype, --base, --max-shard-size and the "
            "LoRA flags don't apply."
        )
    for model in models:
        if model.kind != "policy":
            raise UnsupportedError(
                f"{model.label} is not a policy that ckptconv knows: its tensors aren't named as "
                "RLlib's are. `ckptconv convert` gives its weights."
            )

    from ckptconv.pipeline import policy_folders  # this imports NumPy

    return policy_folders.plan_all(source, loaded, extraction, recipe.with_value, command)


def _has_rlhf_actor(source: Input) -> bool:
    """An RL policy may be named "actor" too, but has no role."""
    load = source.checkpoint.model_loaders.get("actor")
    return load is not None and load().role is not None
