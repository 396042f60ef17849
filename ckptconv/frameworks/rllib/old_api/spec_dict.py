"""A PolicySpec built from an old-API policy's saved spec and config, in any layout.

A saved spec is a dict with "policy_class", "observation_space" and "action_space", any of which may
be missing.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from ckptconv.core.policy_spec import (
    CustomCode,
    Flatten,
    ObservationStep,
    PolicySpec,
    Preprocessor,
    SavedConfig,
    UnknownStep,
)
from ckptconv.core.spaces import Space
from ckptconv.formats.document import Document
from ckptconv.formats.gym_spaces import get_original_space, read_space
from ckptconv.formats.portable import encode_saved_space, merge_encoded
from ckptconv.formats.records import Record, get_class_name, get_nested, get_qualified_name
from ckptconv.frameworks.rllib.old_api import lowering
from ckptconv.frameworks.rllib.old_api.model_settings import merge_configs
from ckptconv.frameworks.rllib.versions import parse_major_minor
from ckptconv.warning_kinds import Warn

_POLICY_CLASS = re.compile(r"(?P<prefix>\w+?)(?P<framework>Torch|TF[12]?)Policy(?:_eager|_traced)*")
_ALGORITHM_BY_PREFIX = {
    "PPO": "PPO",
    "APPO": "APPO",
    "AsyncPPO": "APPO",
    "Impala": "IMPALA",
    "VTrace": "IMPALA",
    "A3C": "A2C",
    "PG": "PG",
    "MARWIL": "MARWIL",
    "DQN": "DQN",
    "SimpleQ": "DQN",
    "SAC": "SAC",
    "CQL": "CQL",
    "DDPG": "DDPG",
}

# RLlib's preprocessors treat any observation of these shapes as Atari RAM or an Atari screen.
_ATARI_RAM_SHAPE = (128,)
_ATARI_SCREEN_SHAPE = (210, 160, 3)
_ATARI_ENV_NAME = re.compile("^ALE/|NoFrameskip")


def make_policy_spec(
    document: Document,
    spec: dict[Any, Any],
    configs: list[SavedConfig],
    filter_steps: list[ObservationStep],
    version: str | None,
) -> PolicySpec:
    """Build the PolicySpec of a policy whose `spec` was saved in `document`.

    Of the `configs`, the first that has a key wins. `filter_steps` are what happens to an
    observation after RLlib's preprocessor.
    """
    settings = merge_configs(configs)

    # The stored space is the preprocessor's output. If that differs from the environment's own
    # space, the latter is attached to it.
    saved_space = spec.get("observation_space")
    preprocessed = read_space(saved_space, document)
    original = read_space(get_original_space(saved_space), document)
    steps = _make_observation_steps(settings, original, preprocessed, filter_steps)

    policy_class = spec.get("policy_class")
    policy_name = policy_class if isinstance(policy_class, str) else get_class_name(policy_class)
    name_parts = _POLICY_CLASS.fullmatch(policy_name)  # of a name such as PPOTorchPolicy
    algorithm = None
    if name_parts and _is_stock(policy_class):
        algorithm = _ALGORITHM_BY_PREFIX.get(name_parts["prefix"])
    unknown_class = policy_name if policy_name and not algorithm else None

    custom_model = _get_custom_model(settings)
    return PolicySpec(
        lowering=lowering.LOWERING,
        algorithm=algorithm,
        action_space=read_space(spec.get("action_space"), document),
        preprocessors={None: Preprocessor(original or preprocessed, tuple(steps))},
        configs=tuple(configs),
        custom_code=CustomCode(
            network=f"the model {custom_model.strip('<>')}" if custom_model else None,
            policy_class=unknown_class,
            is_framework_class=_is_rllib_class(policy_class),
            class_name=_parse_class_name(custom_model),
            build_config=partial(_make_build_config, document, spec, configs),
        ),
        is_torch=name_parts is None or name_parts["framework"] == "Torch",
        version=parse_major_minor(version),
        warnings=(Warn.ATARI_WRAPPERS(),) if _is_atari_env(settings) else (),
    )


def _make_build_config(
    document: Document, spec: dict[Any, Any], configs: list[SavedConfig]
) -> dict[str, Any]:
    """Return the spaces and settings that --code rebuilds the model from.

    The configs are merged, since a policy's own may hold only its overrides of the shared one.
    """
    config: dict[str, Any] = {}
    for saved in reversed(configs):
        for key, value in saved.in_full().items():
            config[key] = merge_encoded(config.get(key), value)
    preprocessed = spec.get("observation_space")
    observations = get_original_space(preprocessed) or preprocessed
    return {
        "config": {"is": "dict", "items": list(config.items())},
        "observation_space": encode_saved_space(observations, document),
        "action_space": encode_saved_space(spec.get("action_space"), document),
    }


def _make_observation_steps(
    settings: dict[str, Any],
    original: Space | None,
    preprocessed: Space | None,
    filter_steps: list[ObservationStep],
) -> list[ObservationStep]:
    """Return the steps from an observation to the network's input, or one UnknownStep."""
    if settings.get("observation_fn"):
        return [UnknownStep("its observation_fn is code that we don't run")]
    if preprocessor := settings.get("custom_preprocessor"):
        return [UnknownStep(f"the custom preprocessor {preprocessor} is code that we don't run")]
    if preprocessed is None or preprocessed.kind != "Box":
        return filter_steps
    if original or _is_scaled_atari_ram(preprocessed, settings):
        return [_make_preprocessor_step(original or preprocessed, preprocessed), *filter_steps]
    return filter_steps


def _is_scaled_atari_ram(preprocessed: Space, settings: dict[str, Any]) -> bool:
    """Return whether a Box is the output of RLlib's Atari RAM preprocessor.

    Early versions keep no original space for it, only the preprocessor's made-up bounds of -1 to 1.
    """
    if preprocessed.shape != _ATARI_RAM_SHAPE:
        return False
    if settings.get("_disable_preprocessor_api"):
        return False
    if "preprocessor_pref" in settings and settings["preprocessor_pref"] is None:
        return False
    return bool((preprocessed.low == -1).all() and (preprocessed.high == 1).all())


def _make_preprocessor_step(original: Space, preprocessed: Space) -> ObservationStep:
    """Return the step by which RLlib's own preprocessor turned one space into the other."""
    is_vector = len(preprocessed.shape) == 1
    has_atari_screen = any(leaf.shape == _ATARI_SCREEN_SHAPE for _, leaf in original.leaves())
    if has_atari_screen or not is_vector:
        why = "RLlib's Atari preprocessor crops and resizes its images, which is not implemented"
        return UnknownStep(why)
    return Flatten(sort_keys=False, scales_atari_ram=True, sorts_plain_dicts=True)


def _is_stock(policy_class: Any) -> bool:
    """Return whether a policy's class is Ray's own. One that was saved as a name counts as such."""
    if isinstance(policy_class, str) or get_qualified_name(policy_class).startswith("ray."):
        return True
    if not isinstance(policy_class, Record):
        return False
    # A class that Ray's build_policy_class made is pickled by value, as a call that takes
    # (metaclass, name, bases, ...). Its first base is that function's own `new_base`.
    bases = get_nested(policy_class.args, 2)
    base = get_nested(bases, 0)
    is_built_by_ray = get_class_name(base) == "new_base"
    return is_built_by_ray or get_qualified_name(base).startswith("ray.rllib.policy.")


def _is_rllib_class(policy_class: Any) -> bool:
    """Return whether a class is from RLlib, or from a package that its old algorithms moved to."""
    if isinstance(policy_class, str):  # Ray saves a bare name only for those in its own registry
        return "." not in policy_class
    name = get_qualified_name(policy_class)
    is_moved = name.startswith("rllib_") or name.endswith(".MADDPGTFPolicy")  # often copied, too
    return is_moved or _is_stock(policy_class)


def _get_custom_model(settings: dict[str, Any]) -> str:
    """Return the config's name for the custom model, or "" if RLlib built the network."""
    return str(
        settings.get("custom_model")
        or get_nested(settings, "policy_model_config", "custom_model")
        or get_nested(settings, "policy_model", "custom_model")
        or ""
    )


def _parse_class_name(custom_model: str) -> str | None:
    """Return the class in "module.Name" or "<Name>", or None for a bare registered name."""
    match = re.fullmatch(r"(?:.*\.|<)(\w+)>?", custom_model)
    return match[1] if match else None


def _is_atari_env(settings: dict[str, Any]) -> bool:
    has_atari_name = bool(_ATARI_ENV_NAME.search(str(settings.get("env"))))
    return has_atari_name or settings.get("_is_atari") is True
