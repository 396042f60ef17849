"""Rebuild the live RLModule or ModelV2, on the CPU, with no cluster and no environment.

LiveModule and LiveModel give the two the same interface. Their forward() is what gets exported,
and their reference() is what RLlib itself does, to compare the export with. Both methods take
three lists of batched tensors:

    leaves     the arrays of the observation
    previous   the last action and reward, or nothing unless `takes_previous`
    state      the recurrent state, or nothing
"""

from __future__ import annotations

import importlib
import io
from typing import Any, NamedTuple

import numpy as np
import torch
import tree
from ray import cloudpickle
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space


class Unregistered(Exception):
    """A custom model has a name that only the training script registered. That is the message."""


class LiveStep(NamedTuple):
    """What RLlib itself computes for one batch."""

    dist_inputs: Any
    state: Any  # the list of tensors for the next step
    actions: Any  # an array with a row for each greedy action, its leaves side by side


def rebuild(request: dict[str, Any]) -> LiveModule | LiveModel:
    """Load the network from whichever of its three kinds of path the request has."""
    # A pickled tensor would go back to the device that it was on. This process is ours to patch.
    torch.storage._load_from_bytes = _load_on_cpu
    if "module" in request:
        from ray.rllib.core.rl_module.rl_module import RLModule

        return LiveModule(RLModule.from_checkpoint(request["module"]))
    if "model" in request:
        model = torch.load(request["model"], map_location="cpu", weights_only=False)
        return LiveModel(model, policy=None)
    policy = _rebuild_policy(request["policy_state"], request["custom_model"])
    return LiveModel(policy.model, policy)


def _load_on_cpu(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def _rebuild_policy(path: str, custom_model: str | None) -> Any:
    """Build the old API's Policy from its pickled state, and give it its weights."""
    from ray.rllib.policy.policy import PolicySpec

    with open(path, "rb") as file:
        state = cloudpickle.load(file)
    config = state["policy_spec"]["config"]
    config.update(num_gpus=0, num_gpus_per_worker=0, num_gpus_per_env_runner=0, _fake_gpus=False)
    for model_config in (config["model"], config.get("policy_model_config")):
        if model_config:
            _resolve_custom_model(model_config, custom_model)

    # Not Policy.from_state, which also restores the optimizer and the connectors.
    spec = PolicySpec.deserialize(state["policy_spec"])
    if type(spec.action_space).__name__ == "Discrete":
        spec.action_space.n = int(spec.action_space.n)  # a recent nn.LSTM refuses NumPy's integers
    policy = spec.policy_class(spec.observation_space, spec.action_space, spec.config)
    policy.set_weights(state["weights"])
    return policy


def _resolve_custom_model(model_config: dict[str, Any], replacement: str | None) -> None:
    """Put the user's "package.module:Class", if any, in place of a config's custom model."""
    saved = model_config.get("custom_model")
    if saved and replacement:
        module_name, _, class_name = replacement.partition(":")
        model_config["custom_model"] = getattr(importlib.import_module(module_name), class_name)
    elif isinstance(saved, str) and "." not in saved:  # RLlib can import a dotted name by itself
        raise Unregistered(saved)


def _side_by_side(actions: Any, rows: int) -> Any:
    """Join the leaves of a batch of nested actions into one array, with a row for each action."""
    leaves = [np.asarray(leaf).reshape(rows, -1) for leaf in tree.flatten(actions)]
    return np.concatenate(leaves, axis=1)


class LiveModule:
    """An RLModule of RLlib's new API, driven with flat lists of tensors."""

    takes_previous = False  # connectors put any history into the observation

    def __init__(self, module: Any) -> None:
        self.network = module.eval()
        self.observation_space = module.observation_space
        self._observation_structure = get_base_struct_from_space(self.observation_space)
        self._state_structure = module.get_initial_state()
        self.initial_state = [
            torch.as_tensor(value) for value in tree.flatten(self._state_structure)
        ]

    def draw_observation(self) -> Any:
        return self.observation_space.sample()

    def forward(
        self, leaves: list[Any], previous: list[Any], state: list[Any]
    ) -> tuple[Any, list[Any]]:
        """Return dist_inputs and the next state."""
        if not state:
            output = self._infer({"obs": tree.unflatten_as(self._observation_structure, leaves)})
            return output["action_dist_inputs"], []
        # A recurrent module has a time axis after the batch's. We feed it one step.
        with_time = [leaf[:, None] for leaf in leaves]
        batch = {
            "obs": tree.unflatten_as(self._observation_structure, with_time),
            "state_in": tree.unflatten_as(self._state_structure, state),
        }
        output = self._infer(batch)
        return output["action_dist_inputs"][:, 0], tree.flatten(output["state_out"])

    def _infer(self, batch: dict[str, Any]) -> Any:
        output = self.network.forward_inference(batch)
        if "action_dist_inputs" not in output or "actions" in output:
            raise ValueError("it chooses its actions itself, instead of giving action_dist_inputs")
        return output

    def reference(self, leaves: list[Any], previous: list[Any], state: list[Any]) -> LiveStep:
        """Run the module, and choose greedy actions with its own distribution."""
        dist_inputs, next_state = self.forward(leaves, previous, state)
        distribution_class = self.network.get_inference_action_dist_cls()
        actions = []
        for row in dist_inputs:  # one by one, since Ray 2.42 transposes a batch of MultiDiscrete
            distribution = distribution_class.from_logits(row[None])
            action = distribution.to_deterministic().sample()
            actions.append(_side_by_side(action, rows=1))
        return LiveStep(dist_inputs, next_state, np.concatenate(actions))


class LiveModel:
    """A ModelV2 of RLlib's old API, driven with flat lists of tensors.

    `policy` is the Policy around it, or None if the model was saved by itself.
    """

    def __init__(self, model: Any, policy: Any) -> None:
        self.network = model.eval()
        self.policy = policy
        self.observation_space = model.obs_space
        self.action_space = model.action_space
        self._observation_structure = get_base_struct_from_space(self.observation_space)
        self.initial_state = [torch.as_tensor(value) for value in model.get_initial_state()]

        views = (policy or model).view_requirements
        asks_for_previous = any(
            getattr(views.get(key), "used_for_compute_actions", False)
            for key in ("prev_actions", "prev_rewards")
        )
        has_nested_actions = hasattr(self.action_space, "spaces")
        self.takes_previous = asks_for_previous and not has_nested_actions

    def draw_observation(self) -> Any:
        """Draw what the model takes, which may be a preprocessed sample of another space."""
        from ray.rllib.models.preprocessors import get_preprocessor

        original = getattr(self.observation_space, "original_space", None)
        if original is None or not self.observation_space.shape:
            return self.observation_space.sample()
        preprocessor_class = get_preprocessor(original)
        return preprocessor_class(original).transform(original.sample())

    def _batch(self, leaves: list[Any], previous: list[Any]) -> dict[str, Any]:
        batch = {"obs": tree.unflatten_as(self._observation_structure, leaves)}
        if previous:
            batch["prev_actions"], batch["prev_rewards"] = previous
        return batch

    def forward(
        self, leaves: list[Any], previous: list[Any], state: list[Any]
    ) -> tuple[Any, list[Any]]:
        """Return dist_inputs and the next state."""
        batch = self._batch(leaves, previous)
        rows = leaves[0].shape[0]  # not len(), which would fix the export's batch size
        sequence_lengths = leaves[0].new_ones(rows).long()

        # DQN and SAC compute dist_inputs outside the model, in a plain function of the policy's.
        # Other policies have a method of this name, or nothing.
        function = getattr(self.policy, "action_distribution_fn", None)
        is_method = hasattr(function, "__self__")
        if function is None or is_method:
            dist_inputs, next_state = self.network(
                batch, state, sequence_lengths if state else None
            )
        else:
            dist_inputs, _, next_state = function(
                self.policy, self.network, batch, explore=False, is_training=False
            )
        return dist_inputs, list(next_state)

    def reference(self, leaves: list[Any], previous: list[Any], state: list[Any]) -> LiveStep:
        """Have the policy compute its greedy actions, or do without it if there is none."""
        if self.policy is None:
            return self._reference_without_policy(leaves, previous, state)
        batch = tree.map_structure(lambda tensor: tensor.numpy(), self._batch(leaves, previous))
        actions, next_state, extra = self.policy.compute_actions(
            batch["obs"],
            [tensor.numpy() for tensor in state],
            batch.get("prev_actions"),
            batch.get("prev_rewards"),
            explore=False,
        )
        return LiveStep(
            dist_inputs=torch.tensor(extra["action_dist_inputs"]),
            state=[torch.tensor(array) for array in next_state],
            actions=_side_by_side(actions, rows=len(leaves[0])),
        )

    def _reference_without_policy(
        self, leaves: list[Any], previous: list[Any], state: list[Any]
    ) -> LiveStep:
        """Run the model, and choose with RLlib's default distribution for its action space."""
        from ray.rllib.models.catalog import ModelCatalog

        dist_inputs, next_state = self.forward(leaves, previous, state)
        distribution_class, _ = ModelCatalog.get_action_dist(
            self.action_space, {}, framework="torch"
        )
        actions = distribution_class(dist_inputs, self.network).deterministic_sample()
        return LiveStep(dist_inputs, next_state, _side_by_side(actions, rows=len(leaves[0])))
