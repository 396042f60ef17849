"""The old API's stock torch models: fully connected, vision, complex input, and their LSTM.

RLlib wraps each layer in an nn.Sequential called `_model`, which shows in the weights' names:

    NAME._model.0 is the layer,   NAME._model.1 its activation
    NAME._model.0 is the padding, NAME._model.1 the layer,      NAME._model.2 its activation
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptconv.core.spaces import Space
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import convolutions, layers, observations
from ckptconv.policy.lowering.context import Context
from ckptconv.policy.refusals import CannotRun

# Only the model for a complex input, which is an observation of several parts, has these.
_COMPLEX_INPUT_PREFIXES = (
    "logits_layer.",
    "post_fc_stack.",
    "cnn_0.",
    "cnns.",
    "flatten_",
    "one_hot_",
)
_SEPARATE_VALUE_PREFIX = "_value_branch_separate."


class SubModelConfig(NamedTuple):
    """A model config other than the policy's own, such as that of SAC's Q-networks."""

    values: Mapping[str, Any]
    origin: str


def dense(graph: Graph, x: Value, name: str, activation: Any = None) -> Value:
    """Apply one of RLlib's fully connected layers, and then its activation if it has one."""
    x = layers.linear(graph, x, f"{name}._model.0")
    return _activate(graph, x, f"{name}._model.1", activation)


def _activate(graph: Graph, x: Value, name: str, activation: Any) -> Value:
    if not graph.has(f"{name}._beta"):
        return layers.activate(graph, x, activation)
    beta = graph.weight(f"{name}._beta")  # up to Ray 2.0, swish has a trained factor
    return graph.mul(x, graph.op("sigmoid", graph.mul(x, beta)))


class StockModel:
    """Lowers one ModelV2, whose kind is told by the names of the weights under `prefix`."""

    def __init__(
        self,
        context: Context,
        *,
        prefix: str = "",
        config: SubModelConfig | None = None,
        activation_key: str = "fcnet_activation",
    ) -> None:
        self.context = context
        self.graph = context.graph
        self.settings = context.settings
        self.prefix = prefix
        self.config = config  # None for the policy's own
        self.activation_key = activation_key  # what --set calls this model's fcnet_activation
        self.features: Value | None = None  # the last hidden layer's output, once it is lowered

    def output(self) -> Value:
        """Add the model to the graph, and return its output for the observation."""
        if self._has(*_COMPLEX_INPUT_PREFIXES):
            x = self._complex_input()
        elif self._has("_convs."):
            x = self._vision(self.context.observation.single_array(), self.prefix)
        else:
            x = self.fully_connected(self.context.observation.single_array())
        if self._has("lstm."):
            return self._recurrent(x)
        return x

    def value(self) -> Value | None:
        """Add the value function, after output(), and return its result if the model has one."""
        features = self.features
        if self._has(_SEPARATE_VALUE_PREFIX) and not self._has("lstm."):
            obs = self.context.observation.single_array()
            if self._has("_convs."):
                return self._separate_vision_value(obs)
            features = self._dense_stack(obs, _SEPARATE_VALUE_PREFIX, self._hidden_activation())
        name = "_value_branch" if self._has("_value_branch.") else "value_layer"
        if features is None or not self._has(f"{name}."):
            return None
        return self.graph.reshape(dense(self.graph, features, name), ())

    def _has(self, *prefixes: str) -> bool:
        """Whether any weight of this model has a name that starts with one of `prefixes`."""
        return layers.has_prefix(self.graph, tuple(self.prefix + prefix for prefix in prefixes))

    def _setting(self, key: str, default: Any) -> Any:
        """Get a setting from --set, or else from this model's config."""
        listed_key = self.activation_key if key == "fcnet_activation" else key
        if self.config is None or listed_key in self.settings.overrides:
            return self.settings.get(listed_key, default)
        value = self.config.values.get(key, default)
        return self.settings.record(listed_key, value, self.config.origin)

    # The fully connected model.

    def fully_connected(self, x: Value) -> Value:
        """Add the model to the graph as a fully connected one, and return its output for `x`."""
        if not self._has("_hidden_layers.", "_logits.", "lstm."):
            raise CannotRun(f"its weights lack {self.prefix}_hidden_layers and _logits")
        activation = self._hidden_activation() if self._has("_hidden_layers.") else None
        x = self._dense_stack(x, f"{self.prefix}_hidden_layers.", activation)
        self.features = x
        if self._has("_logits."):
            x = dense(self.graph, x, f"{self.prefix}_logits")
        return layers.with_free_log_std(self.graph, x, f"{self.prefix}_append_free_log_std.log_std")

    def _hidden_activation(self) -> Any:
        """Get the one activation that all hidden layers of a fully connected model have.

        RLlib appends post_fcnet_hiddens to fcnet_hiddens, and uses post_fcnet_activation only if
        fcnet_hiddens is empty.
        """
        if self.config is None:
            hidden_sizes = self.settings.peek_value("fcnet_hiddens")
        else:
            hidden_sizes = self.config.values.get("fcnet_hiddens")
        if hidden_sizes == []:
            return self._setting("post_fcnet_activation", "relu")
        return self._setting("fcnet_activation", "tanh")

    def _dense_stack(self, x: Value, prefix: str, activation: Any) -> Value:
        """Apply each numbered layer under `prefix`. The result is flat, even if there are none."""
        for index in layers.indexes_after(self.graph, prefix):
            x = dense(self.graph, x, f"{prefix}{index}", activation)
        return self.graph.flatten(x)

    # The vision model.

    def _vision(self, image: Value, prefix: str) -> Value:
        """Apply convolutions, then any dense layers, then the logits layer if there is one."""
        graph = self.graph
        stack = f"{prefix}_convs."  # it holds the dense layers too
        conv_indexes, dense_indexes = [], []
        for index in layers.indexes_after(graph, stack):
            weight = graph.available.get(f"{stack}{index}._model.0.weight")
            if weight is not None and len(weight.shape) == 2:
                dense_indexes.append(index)
            else:
                conv_indexes.append(index)

        x = self._convolutions(image, stack, conv_indexes)
        has_logits = layers.has_prefix(graph, f"{prefix}_logits.")
        for index in dense_indexes:
            if has_logits and index == dense_indexes[-1]:
                activation = None  # the last before the logits has none
            else:
                activation = self._setting("post_fcnet_activation", "relu")
            x = dense(graph, x, f"{stack}{index}", activation)
        self.features = x

        logits_conv = f"{prefix}_logits._model.1"
        if graph.has(f"{logits_conv}.weight"):
            x = convolutions.conv(graph, x, logits_conv, stride=1, is_padded=False)
        elif has_logits:
            x = dense(graph, x, f"{prefix}_logits")
        return graph.flatten(x)

    def _convolutions(self, image: Value, prefix: str, indexes: list[int]) -> Value:
        """Apply the given convolutions under `prefix`. The result has its channels first."""
        graph = self.graph
        setting = self._setting("conv_filters", None)
        filters = convolutions.read_filters(setting, image, len(indexes))
        x = convolutions.channels_first(graph, image)
        for index, conv_filter in zip(indexes, filters, strict=True):
            sequence = f"{prefix}{index}._model"
            is_padded = graph.has(f"{sequence}.1.weight")
            position = 1 if is_padded else 0  # padding comes before the layer
            x = convolutions.conv(
                graph, x, f"{sequence}.{position}", stride=conv_filter.stride, is_padded=is_padded
            )
            activation = self._setting("conv_activation", "relu")
            x = _activate(graph, x, f"{sequence}.{position + 1}", activation)
        return x

    def _separate_vision_value(self, image: Value) -> Value:
        """Apply a value function with convolutions of its own. The last one gives the value."""
        *hidden_indexes, last_index = layers.indexes_after(self.graph, _SEPARATE_VALUE_PREFIX)
        x = self._convolutions(image, _SEPARATE_VALUE_PREFIX, hidden_indexes)
        last = f"{_SEPARATE_VALUE_PREFIX}{last_index}._model.0"
        value = convolutions.conv(self.graph, x, last, stride=1, is_padded=False)
        return self.graph.reshape(value, ())

    # The model for a complex input.

    def _complex_input(self) -> Value:
        """Encode each part of the observation on its own, and pass them all through one stack."""
        encoded = [
            self._encode_part(index, leaf, value)
            for index, (leaf, value) in enumerate(self._observation_parts())
        ]
        activation = None
        if self._has("post_fc_stack._hidden_layers."):
            activation = self._setting("post_fcnet_activation", "relu")
        stack = f"{self.prefix}post_fc_stack._hidden_layers."
        self.features = self._dense_stack(self.graph.concat(encoded), stack, activation)
        if self._has("logits_layer."):
            return dense(self.graph, self.features, f"{self.prefix}logits_layer")
        return self.features

    def _encode_part(self, index: int, leaf: Space, x: Value) -> Value:
        kind = _kind_of_part(leaf)
        prefix = f"{self.prefix}{kind}_{index}."
        if kind == "cnn" and layers.has_prefix(self.graph, prefix):
            return self._vision(x, prefix)
        if layers.has_prefix(self.graph, f"{prefix}_hidden_layers."):
            activation = self._setting("fcnet_activation", "tanh")
            return self._dense_stack(x, f"{prefix}_hidden_layers.", activation)

        # The part has no weights. Ray 1.9 passes such a part on as it is, whereas 1.10 to 2.0
        # give it layers that they don't save.
        has_no_hidden_layers = self.settings.peek_value("fcnet_hiddens") == []
        if self.settings.agent.version >= (1, 10) and not has_no_hidden_layers:
            raise CannotRun(
                "this Ray never saved the layers for the vector parts of a mixed observation"
            )
        return self.graph.flatten(x)

    def _observation_parts(self) -> list[tuple[Space, Value]]:
        """List each leaf of the observation with its value: keys sorted, discrete ones one-hot."""
        observation = self.context.observation
        was_flattened = observation.space is not observation.original
        if was_flattened:
            return self._parts_of_flat_vector()
        parts = []
        with self.graph.in_stage("preprocess"):
            for path, leaf in observation.space.leaves():
                value = observation.values[path]
                if leaf.sizes:
                    value = self.graph.one_hot(value, leaf.sizes)
                parts.append((leaf, value))
        return parts

    def _parts_of_flat_vector(self) -> list[tuple[Space, Value]]:
        """Cut up a vector that was filled in the space's own order, and sort the parts by key."""
        observation = self.context.observation
        leaves_as_filled = dict(observation.original.leaves(sort_keys=False))
        sizes = [observations.flat_size(leaf) for leaf in leaves_as_filled.values()]
        pieces = self.graph.split(observation.single_array(), sizes)
        piece_by_path = dict(zip(leaves_as_filled, pieces, strict=True))
        parts = []
        for path, leaf in observation.original.leaves(sort_keys=True):
            value = piece_by_path[path]
            if not leaf.sizes:  # a discrete one is one-hot already, and stays flat
                value = self.graph.reshape(value, leaf.shape)
            parts.append((leaf, value))
        return parts

    # The LSTM, which wraps any of the three.

    def _recurrent(self, x: Value) -> Value:
        """Feed the LSTM `x`, and the last action and reward if it takes them. Return the logits."""
        graph, context = self.graph, self.context
        inputs = [x]
        with graph.in_stage("preprocess"):
            if self.settings.switch("lstm_use_prev_action", False):
                action = observations.previous_action(graph, context.observation, context.actions)
                inputs.append(observations.flattened(graph, context.actions, action))
            if self.settings.switch("lstm_use_prev_reward", False):
                reward = observations.previous_reward(graph, self.settings)
                inputs.append(graph.flatten(reward))
        self.features = layers.lstm(graph, graph.concat(inputs), f"{self.prefix}lstm")
        return dense(graph, self.features, f"{self.prefix}_logits_branch")


def _kind_of_part(leaf: Space) -> str:
    """Return the word with which RLlib names the layers for one part of a complex input."""
    if leaf.sizes:
        return "one_hot"
    is_image = len(leaf.shape) == 3
    return "cnn" if is_image else "flatten"
