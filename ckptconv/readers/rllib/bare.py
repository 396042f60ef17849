"""RLlib weights that were saved with nothing around them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal

from ckptconv.core.agent import Agent, Observer

ACTION_SCALING = frozenset({"normalize_actions", "clip_actions"})
NETWORK_SETTINGS = frozenset(
    {"fcnet_activation", "head_fcnet_activation", "post_fcnet_activation", "conv_activation",
     "conv_filters", "actor_hidden_activation", "v_min", "v_max"}
)  # fmt: skip
NO_CONNECTORS = (
    "no connectors or filter were saved with these weights. If training used any (such as "
    "MeanStdFilter), this policy will act wrongly: pass the whole checkpoint instead."
)


def bare_agent(names: Iterable[str]) -> Callable[[], Agent] | None:
    """For a state dict whose names are those of RLlib's own networks."""
    for name in names:
        if name.startswith(("pi.net.mlp.", "af.net.mlp.", "_pi_head.net.mlp.")):
            return lambda: unknown_agent("RLModule")
        if name.startswith(
            ("_hidden_layers.0._model.", "_convs.0._model.", "action_model._logits.")
        ):
            return lambda: unknown_agent("ModelV2")
    return None


def unknown_agent(api: Literal["RLModule", "ModelV2"]) -> Agent:
    return Agent(
        api,
        None,
        None,
        {None: Observer(None)},
        assumed=ACTION_SCALING,
        required=NETWORK_SETTINGS,
        warnings=(NO_CONNECTORS,),
    )
