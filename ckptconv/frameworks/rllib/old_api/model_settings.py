"""The settings of one old-API network. SAC's actor and critics have separate model configs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptconv.core.policy_spec import SavedConfig
from ckptconv.policy.lowering.settings import FRAMEWORK_DEFAULT, Settings
from ckptconv.policy.refusals import NeedsSettings

SAC_FAMILY = ("SAC", "CQL")
_SAC_DEFAULTS = {"fcnet_activation": "relu"}


@dataclass(frozen=True)
class ModelSettings:
    """A network's settings, looked up in --set and then in its own config or the policy's."""

    settings: Settings
    own_values: Mapping[str, Any] | None = None  # None for the policy's own network
    origin: str = ""  # where own_values came from
    activation_key: str = "fcnet_activation"  # what --set calls this network's fcnet_activation

    @property
    def values(self) -> Mapping[str, Any]:
        """All saved values. Unlike get(), reading these doesn't record a setting as used."""
        if self.own_values is None:
            return merge_configs(self.settings.policy_spec.configs)
        return self.own_values

    def get(self, key: str, default: Any) -> Any:
        set_key = self.activation_key if key == "fcnet_activation" else key
        if self.own_values is None or set_key in self.settings.overrides:
            return self.settings.get(set_key, default)
        return self.settings.record(set_key, self.own_values.get(key, default), self.origin)

    def get_hidden_activation(self) -> Any:
        """Return the activation that all hidden layers of a fully connected network share.

        RLlib appends post_fcnet_hiddens to fcnet_hiddens, and uses post_fcnet_activation only if
        fcnet_hiddens is empty.
        """
        if self.values.get("fcnet_hiddens") == []:
            return self.get_post_activation()
        return self.get("fcnet_activation", "tanh")

    def get_post_activation(self) -> Any:
        return self.get("post_fcnet_activation", "relu")


def get_sac_actor_settings(settings: Settings) -> ModelSettings:
    return _get_sac_settings(settings, ("policy_model_config", "policy_model"), "fcnet_activation")


def get_sac_critic_settings(settings: Settings) -> ModelSettings:
    return _get_sac_settings(settings, ("q_model_config", "Q_model"), "q_activation")


def _get_sac_settings(
    settings: Settings, keys: tuple[str, str], activation_key: str
) -> ModelSettings:
    """Return a SAC network's settings. `keys` are the newer and the older name of its config."""
    saved = settings.peek(keys[0]) or settings.peek(keys[1])
    if saved is None and settings.policy_spec.settings_to_ask_for:
        return ModelSettings(settings, activation_key=activation_key)
    if saved is None:
        return ModelSettings(settings, _SAC_DEFAULTS, FRAMEWORK_DEFAULT, activation_key)
    values = _get_sac_fallbacks(settings) | (saved.value if isinstance(saved.value, dict) else {})
    origin = f"{keys[0]} in {saved.origin}" if values.get("fcnet_activation") else FRAMEWORK_DEFAULT
    return ModelSettings(settings, values, origin, activation_key)


def _get_sac_fallbacks(settings: Settings) -> dict[str, Any]:
    """Return the values that apply where a saved model config of SAC's lacks a key.

    SAC's own default activation is relu, but a user's dict replaces SAC's defaults as a whole.
    What it lacks then falls back to the general default, which is tanh.
    """
    policy_spec = settings.policy_spec
    is_ray_1 = policy_spec.version[:1] == (1,)
    # A complete config has twin_q. Without it, this one holds only what the user set.
    if is_ray_1 and settings.peek("twin_q") is None:
        return dict(_SAC_DEFAULTS)
    # From Ray 2.6 it falls back to the policy's own `model` config.
    if policy_spec.version >= (2, 6):
        return merge_configs(policy_spec.configs)
    return {}


def merge_configs(configs: Sequence[SavedConfig]) -> dict[str, Any]:
    """Merge all saved configs, so that the first that has a key wins."""
    return {key: value for config in reversed(configs) for key, value in config.values.items()}


def require_noise_disabled(settings: Settings) -> None:
    """Raise unless the user has asked for DQN's noisy layers to be run without their noise."""
    if settings.peek_value("noisy_layers") != "mean":
        why = "its noisy layers draw new weights at every step, even when RLlib evaluates"
        raise NeedsSettings({"noisy_layers": "mean"}, why)
    settings.get("noisy_layers", "mean")  # records it as used
