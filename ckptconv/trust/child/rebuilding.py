"""The live RLModule or ModelV2, on the CPU, with no cluster and no environment."""

from __future__ import annotations

import importlib
import io
from typing import Any

import numpy as np
import torch
import tree
from ray import cloudpickle
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space


class Unregistered(Exception):
    pass


def rebuild(request: dict[str, Any]) -> Any:
    # A pickled tensor goes back to the device that it was on. This process is ours to patch.
    torch.storage._load_from_bytes = lambda data: torch.load(
        io.BytesIO(data), "cpu", weights_only=False
    )
    if "module" in request:
        from ray.rllib.core.rl_module.rl_module import RLModule

        return LiveModule(RLModule.from_checkpoint(request["module"]))
    if "model" in request:
        return LiveModel(torch.load(request["model"], "cpu", weights_only=False), None)
    policy = _policy(request["policy_state"], request["custom_model"])
    return LiveModel(policy.model, policy)


def _policy(path: str, custom_model: str | None) -> Any:
    from ray.rllib.policy.policy import PolicySpec

    with open(path, "rb") as file:
        state = cloudpickle.load(file)
    config = state["policy_spec"]["config"]
    config.update(num_gpus=0, num_gpus_per_worker=0, num_gpus_per_env_runner=0, _fake_gpus=False)
    for model in filter(None, (config["model"], config.get("policy_model_config"))):
        name = model.get("custom_model")
        if name and custom_model:
            module, _, cls = custom_model.partition(":")
            model["custom_model"] = getattr(importlib.import_module(module), cls)
        elif isinstance(name, str) and "." not in name:
            raise Unregistered(name)
    # Not Policy.from_state, which also restores the optimizer and the connectors.
    spec = PolicySpec.deserialize(state["policy_spec"])
    if type(spec.action_space).__name__ == "Discrete":
        spec.action_space.n = int(spec.action_space.n)  # a recent nn.LSTM refuses NumPy's integers
    policy = spec.policy_class(spec.observation_space, spec.action_space, spec.config)
    policy.set_weights(state["weights"])
    return policy


def _columns(actions: Any, rows: int) -> Any:
    return np.concatenate([np.asarray(a).reshape(rows, -1) for a in tree.flatten(actions)], 1)


class LiveModule:
    """`forward` is what gets exported. `reference` is what RLlib does, and gives actions too."""

    takes_previous = False

    def __init__(self, module: Any) -> None:
        self.network, self.space = module.eval(), module.observation_space
        self.structure = get_base_struct_from_space(self.space)
        self.initial = module.get_initial_state()
        self.state = [torch.as_tensor(value) for value in tree.flatten(self.initial)]

    def draw(self) -> Any:
        return self.space.sample()

    def forward(
        self, leaves: list[Any], previous: list[Any], state: list[Any]
    ) -> tuple[Any, list[Any]]:
        leaves = [leaf[:, None] for leaf in leaves] if state else leaves  # one step in time
        batch = {"obs": tree.unflatten_as(self.structure, leaves)}
        if state:
            batch["state_in"] = tree.unflatten_as(self.initial, state)
        output = self.network.forward_inference(batch)
        if "action_dist_inputs" not in output or "actions" in output:
            raise ValueError("it chooses its actions itself, instead of giving action_dist_inputs")
        logits = output["action_dist_inputs"]
        return (logits[:, 0], tree.flatten(output["state_out"])) if state else (logits, [])

    def reference(
        self, leaves: list[Any], previous: list[Any], state: list[Any]
    ) -> tuple[Any, list[Any], Any]:
        logits, state = self.forward(leaves, previous, state)
        distribution = self.network.get_inference_action_dist_cls()

        def greedy(row: Any) -> Any:  # by rows, since Ray 2.42 transposes a batch of MultiDiscrete
            return _columns(distribution.from_logits(row[None]).to_deterministic().sample(), 1)

        return logits, state, np.concatenate([greedy(row) for row in logits])


class LiveModel:
    def __init__(self, model: Any, policy: Any) -> None:
        self.network, self.policy = model.eval(), policy
        self.space, self.actions = model.obs_space, model.action_space
        self.structure = get_base_struct_from_space(self.space)
        self.state = [torch.as_tensor(value) for value in model.get_initial_state()]
        views = (policy or model).view_requirements
        wanted = (
            getattr(views.get(key), "used_for_compute_actions", False)
            for key in ("prev_actions", "prev_rewards")
        )
        self.takes_previous = any(wanted) and not hasattr(self.actions, "spaces")

    def draw(self) -> Any:
        from ray.rllib.models.preprocessors import get_preprocessor

        original = getattr(self.space, "original_space", None)
        if original is None or not self.space.shape:
            return self.space.sample()
        return get_preprocessor(original)(original).transform(original.sample())

    def _batch(self, leaves: list[Any], previous: list[Any]) -> dict[str, Any]:
        batch = {"obs": tree.unflatten_as(self.structure, leaves)}
        return (
            {**batch, "prev_actions": previous[0], "prev_rewards": previous[1]}
            if previous
            else batch
        )

    def forward(
        self, leaves: list[Any], previous: list[Any], state: list[Any]
    ) -> tuple[Any, list[Any]]:
        batch, lengths = (
            self._batch(leaves, previous),
            leaves[0].new_ones(leaves[0].shape[0]).long(),
        )
        function = getattr(self.policy, "action_distribution_fn", None)
        if function is None or hasattr(function, "__self__"):
            logits, state = self.network(batch, state, lengths if state else None)
            return logits, list(state)
        logits, _, state = function(
            self.policy, self.network, batch, explore=False, is_training=False
        )
        return logits, list(state)  # DQN and SAC compute theirs outside the model

    def reference(
        self, leaves: list[Any], previous: list[Any], state: list[Any]
    ) -> tuple[Any, list[Any], Any]:
        rows = len(leaves[0])
        if self.policy is None:
            from ray.rllib.models.catalog import ModelCatalog

            logits, state = self.forward(leaves, previous, state)
            distribution = ModelCatalog.get_action_dist(self.actions, {}, framework="torch")[0]
            return (
                logits,
                state,
                _columns(distribution(logits, self.network).deterministic_sample(), rows),
            )
        batch = tree.map_structure(lambda tensor: tensor.numpy(), self._batch(leaves, previous))
        actions, state, extra = self.policy.compute_actions(
            batch["obs"],
            [s.numpy() for s in state],
            batch.get("prev_actions"),
            batch.get("prev_rewards"),
            explore=False,
        )
        return (
            torch.tensor(extra["action_dist_inputs"]),
            [torch.tensor(s) for s in state],
            _columns(actions, rows),
        )
