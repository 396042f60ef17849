"""RLlib's two kinds of network, each called as its sampler calls it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree

from .. import recording, spaces
from ..errors import CannotExport
from ..live import LiveNetwork, LiveStep, Tensors, concat_leaves

_PREVIOUS_KEYS = ("prev_actions", "prev_rewards")


class LiveModule(LiveNetwork):
    """An RLModule of the new API. Connectors put any history into its observation."""

    def __init__(self, module: Any) -> None:
        super().__init__(module, module.observation_space, module.action_space)
        self._state_structure = module.get_initial_state()
        values = tree.flatten(self._state_structure)
        self.initial_state = [torch.as_tensor(value).detach() for value in values]

    def forward(self, leaves: Tensors, previous: Tensors, state: Tensors) -> tuple[Any, Tensors]:
        if not state:
            obs = spaces.unflatten(self.observation_space, iter(leaves))
            dist_inputs, _ = self._infer({"obs": obs})
            return dist_inputs, []
        # A recurrent module has a time axis after the batch's. We feed it one step.
        with_time = (leaf[:, None] for leaf in leaves)
        batch = {
            "obs": spaces.unflatten(self.observation_space, with_time),
            "state_in": tree.unflatten_as(self._state_structure, state),
        }
        dist_inputs, output = self._infer(batch)
        return dist_inputs.reshape(dist_inputs.shape[0], -1), tree.flatten(output["state_out"])

    def _infer(self, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if hasattr(self.network, "compute_q_values") and hasattr(self.network, "epsilon_schedule"):
            # DQN's forward pass returns only the action.
            output = self.network.compute_q_values(batch)
            return output["qf_preds"], output
        output = self.network.forward_inference(batch)
        self.gives_actions = "actions" in output  # RLlib then uses them unchanged
        if self.gives_actions:
            return self.as_dist_inputs(output["actions"]), output
        return output["action_dist_inputs"], output

    def reference(self, leaves: Tensors, previous: Tensors, state: Tensors) -> LiveStep:
        """Run the module, and choose greedy actions with its own distribution."""
        dist_inputs, next_state = self.forward(leaves, previous, state)
        if self.gives_actions:
            return LiveStep(dist_inputs, next_state, actions=None)
        distribution_class = self.network.get_inference_action_dist_cls()
        actions = []
        for row in dist_inputs:  # one by one, since Ray 2.42 transposes a batch of MultiDiscrete
            action = distribution_class.from_logits(row[None]).to_deterministic().sample()
            actions.append(concat_leaves(tree.flatten(action), rows=1))
        return LiveStep(dist_inputs, next_state, np.concatenate(actions))


class _Batch(dict):  # type: ignore[type-arg]
    """A substitute for SampleBatch, which would make the export's batch size static."""

    is_training = False

    def __init__(self, values: dict[str, Any], keys_read: set[str]) -> None:
        super().__init__(values)
        self.keys_read = keys_read

    def __getitem__(self, key: str) -> Any:
        self.keys_read.add(key)
        return False if key == "is_training" else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.keys_read.add(key)
        return super().get(key, default)

    def copy(self) -> _Batch:
        return _Batch(self, self.keys_read)


class LiveModel(LiveNetwork):
    """A ModelV2 of the old API. `policy` is the Policy around it, if there is one.

    `head` computes dist_inputs for a batch, where the algorithm does more than call the model.
    """

    def __init__(
        self, model: Any, policy: Any = None, head: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__(model, model.obs_space, model.action_space)
        self._policy = policy
        self._head = head
        self._keys_read: set[str] = set()
        initial_state = model.get_initial_state()
        self.initial_state = [torch.as_tensor(value).detach() for value in initial_state]
        self._require_default_views()
        self.takes_previous = self._uses_previous_step()

    def _require_default_views(self) -> None:
        """Raise if the model's view requirements need more history than the last step."""
        for key, view in self.network.view_requirements.items():
            is_state = re.fullmatch("state_in_[0-9]+", key) and self.initial_state
            default_shift = -1 if is_state or key in _PREVIOUS_KEYS else 0
            is_default = np.ravel(view.shift).tolist() == [default_shift]
            if view.used_for_compute_actions and not is_default:
                raise CannotExport(f"its view of {key}, over several steps, is not implemented")

    def _uses_previous_step(self) -> bool:
        """Return whether the model reads the previous action or reward.

        It may do so without declaring it, so this records the keys that one call reads.
        """
        if spaces.is_nested(self.action_space):
            return False
        leaves, _ = recording.draw_inputs(self, rows=2)
        state = self.make_initial_state(rows=2)
        with torch.no_grad():
            self.forward(leaves, recording.draw_previous(self, rows=2), state)
        return not self._keys_read.isdisjoint(_PREVIOUS_KEYS)

    def draw_observation(self) -> list[Any]:
        """Sample the model's input, which may be a preprocessed sample of another space."""
        from ray.rllib.models.preprocessors import get_preprocessor

        original = getattr(self.observation_space, "original_space", None)
        if original is None or not self.observation_space.shape:
            return super().draw_observation()
        return [get_preprocessor(original)(original).transform(original.sample())]

    def _batch(self, leaves: list[Any], previous: list[Any]) -> dict[str, Any]:
        batch = {"obs": spaces.unflatten(self.observation_space, iter(leaves))}
        if previous:
            batch["prev_actions"], batch["prev_rewards"] = previous
        return batch

    def forward(self, leaves: Tensors, previous: Tensors, state: Tensors) -> tuple[Any, Tensors]:
        batch = _Batch(self._batch(leaves, previous), self._keys_read)
        if self._head:
            return self._head(batch), []
        seq_lens = _make_seq_lens(leaves[0]) if state else None
        dist_inputs, next_state = self.network(batch, state, seq_lens)
        return dist_inputs, list(next_state)

    def reference(self, leaves: Tensors, previous: Tensors, state: Tensors) -> LiveStep:
        """Compute greedy actions with the policy, or just run the model if there is no policy."""
        if self._policy is None:
            return super().reference(leaves, previous, state)
        batch = tree.map_structure(lambda tensor: tensor.numpy(), self._batch(leaves, previous))
        actions, next_state, extra = self._policy.compute_actions(
            batch["obs"],
            [tensor.numpy() for tensor in state],
            batch.get("prev_actions"),
            batch.get("prev_rewards"),
            explore=False,
        )
        return LiveStep(
            dist_inputs=torch.tensor(extra["action_dist_inputs"]),
            state=[torch.tensor(array) for array in next_state],
            actions=concat_leaves(tree.flatten(actions), rows=len(leaves[0])),
        )


def _make_seq_lens(batch: Any) -> Any:
    """Return a seq_lens of ones. For a static batch it is a literal, which the export can read."""
    rows = batch.shape[0]
    return torch.tensor([1] * rows) if type(rows) is int else batch.new_ones(rows).long()
