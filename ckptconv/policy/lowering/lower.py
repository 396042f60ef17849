"""The steps that every policy shares: observe, run the network, choose an action, scale it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptconv import limits
from ckptconv.core.agent import Agent, Flatten, Normalize, Observer, Unknown
from ckptconv.core.model import Model
from ckptconv.core.spaces import Path, Space
from ckptconv.errors import UsageError, listing
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import actions, model_v2, observations, rl_module, stable_baselines
from ckptconv.policy.lowering.actions import Outputs
from ckptconv.policy.lowering.context import Context
from ckptconv.policy.lowering.observations import Observation
from ckptconv.policy.lowering.settings import ASSUMED, Setting, Settings
from ckptconv.policy.lowering.space_text import parse_space
from ckptconv.policy.refusals import CannotRun, CustomNetwork, NeedsSettings

_NETWORKS = {
    "RLModule": rl_module.NETWORKS,
    "ModelV2": model_v2.NETWORKS,
    "SB3": stable_baselines.NETWORKS,
}
_HEAD = re.compile(
    r"(pi|af|_pi_head)\.net\.mlp\.\d+\.weight|(.*\.)?(_logits\w*|A|action_out)\._model\.\d\.weight"
    r"|.*/fc_out/kernel"
)

# Stands in for a network that isn't ours to lower. It is told the width of dist_inputs.
ExternalNetwork = Callable[[Context, int], Outputs]


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    algorithm: str | None
    observation: Observation
    actions: Space
    outputs: Outputs
    chosen: Mapping[Path, Value]  # the action before it is scaled
    settings: Mapping[str, Setting]
    warnings: tuple[str, ...]


def lower(
    model: Model,
    agent: Agent,
    overrides: Mapping[str, Any],
    with_value: bool = False,
    external_network: ExternalNetwork | None = None,
) -> Lowered:
    size = sum(tensor.nbytes for tensor in model.distinct)
    limits.check(model.label, "bytes in a policy", size, limits.POLICY_BYTES)
    if not external_network and agent.custom_network:
        raise CustomNetwork(
            f"its network is {agent.custom_network}, which is code that we don't run"
        )
    if not external_network and agent.unknown_class and "algorithm" not in overrides:
        raise CustomNetwork(
            f"it is the class {agent.unknown_class}, which is code that we don't run"
        )

    # Which agent feeds a shared module is a pickled function, so try each that might.
    done, refusals = {}, []
    for name, observer in _candidates(agent, overrides).items():
        settings = Settings(agent, overrides)
        try:
            done[name] = (
                observer,
                _lower_for(model, observer, settings, with_value, external_network),
            )
        except CannotRun as refusal:
            if not settings.missing:
                refusals.append(refusal)
        if settings.missing:
            raise NeedsSettings(settings.missing)
    if not done:
        raise refusals[0]
    (first, lowered), *others = done.values()
    if any(not _is_same(first, other) for other, _ in others):
        why = f"the agents {listing(done)} are observed differently, and any of them may use it"
        raise NeedsSettings({"agent": str(next(iter(done)))}, why)
    return lowered


def _candidates(agent: Agent, overrides: Mapping[str, Any]) -> Mapping[Any, Observer]:
    if "agent" not in overrides or len(agent.observers) == 1:
        return agent.observers
    chosen = {key: o for key, o in agent.observers.items() if str(key) == str(overrides["agent"])}
    if not chosen:
        raise UsageError(
            f"--set agent={overrides['agent']} is not one of {listing(agent.observers, 20)}."
        )
    return chosen


def _is_same(first: Observer, second: Observer) -> bool:
    is_filtered = any(isinstance(step, Normalize) for step in (*first.steps, *second.steps))
    return not is_filtered and first.steps == second.steps and str(first.space) == str(second.space)


def _lower_for(
    model: Model,
    observer: Observer,
    settings: Settings,
    with_value: bool,
    external_network: ExternalNetwork | None,
) -> Lowered:
    agent, g = settings.agent, Graph(model.tensors)
    networks = _NETWORKS[agent.api]
    algorithm = str(
        settings.overrides.get("algorithm") or agent.algorithm or networks.algorithm_of(g)
    )
    if algorithm not in networks.algorithms:
        raise UsageError(
            f"--set algorithm={algorithm} is not one of {', '.join(networks.algorithms)}."
        )
    is_told = agent.algorithm or "algorithm" in settings.overrides
    origin = (
        "--set"
        if "algorithm" in settings.overrides
        else "its class"
        if is_told
        else "the weights' names"
    )
    if is_told or not external_network:
        settings.record("algorithm", algorithm, origin)
    space, action_space = _spaces(model, observer, settings)
    observer = _with_connectors(observer, space, settings)

    seen = observations.observe(g, observer, space, action_space, settings)
    built_for = None if "observation_space" in settings.overrides else agent.network_space
    if (
        external_network
        and built_for
        and observations.flat_size(built_for) != observations.flat_size(seen.space)
    ):
        raise CannotRun(
            f"its network was built for {built_for}, and its connectors give {seen.space}"
        )
    g.stage = "network"
    context = Context(g, settings, algorithm, seen, action_space, with_value)
    distribution = networks.distribution(algorithm, settings)
    if external_network:
        outputs = replace(
            external_network(context, actions.width_of(action_space, distribution)),
            distribution=distribution,
        )
        g.weights = dict(model.tensors)
    else:
        outputs = networks.lower(context)
        if strange := [
            n for n in model.tensors if n not in g.weights and not re.fullmatch(networks.unused, n)
        ]:
            raise CustomNetwork(f"it has weights that no stock network has ({listing(strange, 3)})")

    chosen = actions.choose(g, outputs, action_space)
    for update in seen.after_action:
        update(chosen)
    g.action = {
        path: actions.scale(g, chosen[path], leaf, settings) for path, leaf in action_space.leaves()
    }
    warnings = _warnings(observer, settings)
    if with_value and not outputs.value and algorithm != "DQN":
        warnings.append("--with-value adds nothing: no value function of it can be run.")
    name = algorithm if is_told or not external_network else None
    return Lowered(g, name, seen, action_space, outputs, chosen, settings.used, tuple(warnings))


def _spaces(model: Model, observer: Observer, settings: Settings) -> tuple[Space, Space]:
    """For a missing one, an example that fits the weights lets the other gaps be found too."""
    matrices = {
        name: t.shape[:: -1 if name.endswith("/kernel") else 1]  # TensorFlow's are [in, out]
        for name, t in model.tensors.items()
        if len(t.shape) == 2 and t.numel
    }
    if len(model.tensors) == 1 and not matrices:
        raise CannotRun("its weights are one flat vector, whose layers are not recorded")
    heads = [shape[0] for name, shape in matrices.items() if _HEAD.fullmatch(name)] or [2]
    inputs = next(iter(matrices.values()), (1, 1))[1]
    examples = {
        "observation_space": f"Box(-inf, inf, ({inputs},))",
        "action_space": f"Discrete({heads[-1]})",
    }
    spaces = []
    for (key, example), saved in zip(
        examples.items(), (observer.space, settings.agent.action_space), strict=True
    ):
        if saved and key not in settings.overrides:
            spaces.append(saved)
            continue
        text = settings.get(key, example, required=True)
        spaces.append(parse_space(key, text))
    return spaces[0], spaces[1]


def _with_connectors(observer: Observer, space: Space, settings: Settings) -> Observer:
    """--set connectors says what stands in for those that are unknown, or that weren't saved."""
    choice = settings.overrides.get("connectors", "")
    if choice not in ("", "none", "flatten"):
        raise UsageError("--set connectors takes none or flatten.")
    if choice:
        settings.get("connectors", choice)
        stand_in = [Flatten()] if choice == "flatten" else []
        steps = [
            s
            for step in observer.steps or [Unknown("")]
            for s in (stand_in if isinstance(step, Unknown) else [step])
        ]
        return replace(observer, steps=tuple(steps))
    needs_flattening = observer.space is None and (space.is_nested or space.sizes)
    if needs_flattening and not any(isinstance(step, Flatten) for step in observer.steps):
        return replace(observer, steps=(Flatten(), *observer.steps))
    return observer


def _warnings(observer: Observer, settings: Settings) -> list[str]:
    found = [*settings.agent.warnings]
    found += [
        step.warning for step in observer.steps if isinstance(step, Normalize) and step.warning
    ]
    found += [
        f"{key} is not recorded, so RLlib's default is assumed: {setting.value}. Change it with"
        " --set."
        for key, setting in settings.used.items()
        if setting.origin == ASSUMED
    ]
    unused = settings.overrides.keys() - settings.used.keys() - {"agent", "custom_model"}
    return found + [f"--set {key} has no effect on this policy." for key in sorted(unused)]
