"""The old API's built-in torch models: fully connected, vision, complex input, LSTM, attention.

RLlib wraps each layer in an nn.Sequential called `_model`, which shows in the weights' names:

    NAME._model.0 is the layer,   NAME._model.1 its activation
    NAME._model.0 is the padding, NAME._model.1 the layer,      NAME._model.2 its activation
"""

from __future__ import annotations

from typing import Any

from ckptconv.core.spaces import Space
from ckptconv.frameworks.rllib.conv_filters import read_filters
from ckptconv.frameworks.rllib.old_api import attention, mixed_input
from ckptconv.frameworks.rllib.old_api.model_settings import ModelSettings
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import convolutions, layers
from ckptconv.policy.lowering.context import Context
from ckptconv.policy.refusals import CannotRun

# Only ComplexInputNetwork, the model for an observation of several parts, has these.
_COMPLEX_INPUT_PREFIXES = (
    "logits_layer.",
    "post_fc_stack.",
    "cnn_0.",
    "cnns.",
    "flatten_",
    "one_hot_",
)
LAYER_NORM_EPS = 1e-5
_SEPARATE_VALUE_PREFIX = "_value_branch_separate."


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
    """The lowering of one built-in ModelV2, whose kind is inferred from the keys under `prefix`."""

    def __init__(
        self, context: Context, prefix: str = "", settings: ModelSettings | None = None
    ) -> None:
        self.context = context
        self.graph = context.graph
        self.prefix = prefix
        self.settings = settings or ModelSettings(context.settings)
        self.features: Value | None = None  # the last hidden layer's output, once it is lowered

    def output(self) -> Value:
        """Add the model to the graph, and return its output for the observation."""
        if self._has_weights(*_COMPLEX_INPUT_PREFIXES):
            x = self._apply_complex_input()
        elif self._has_weights("_convs."):
            x = self._apply_vision(self.context.observation.require_single_array(), self.prefix)
        else:
            x = self.fully_connected(self.context.observation.require_single_array())
        if self._has_weights("lstm."):
            return self._apply_lstm(x)
        return self._attention(x) if self._has_weights("gtrxl.") else x

    def value(self) -> Value | None:
        """Add the value function, after output(), and return its result if the model has one."""
        features = self.features
        if self._has_weights(_SEPARATE_VALUE_PREFIX) and not self._has_weights("lstm.", "gtrxl."):
            obs = self.context.observation.require_single_array()
            if self._has_weights("_convs."):
                return self._apply_vision_value_branch(obs)
            activation = self.settings.get_hidden_activation()
            features = self._apply_dense_stack(obs, _SEPARATE_VALUE_PREFIX, activation)
        name = "_value_branch" if self._has_weights("_value_branch.") else "value_layer"
        if features is None or not self._has_weights(f"{name}."):
            return None
        return self.graph.reshape(dense(self.graph, features, name), ())

    def _has_weights(self, *prefixes: str) -> bool:
        """Return whether any weight of this model has a name that starts with one of `prefixes`."""
        return layers.has_prefix(self.graph, tuple(self.prefix + prefix for prefix in prefixes))

    # The fully connected model.

    def fully_connected(self, x: Value) -> Value:
        """Add the model to the graph as a fully connected one, and return its output for `x`."""
        if not self._has_weights("_hidden_layers.", "_logits.", "lstm.", "gtrxl."):
            raise CannotRun(f"its weights lack {self.prefix}_hidden_layers and _logits")
        activation = None
        if self._has_weights("_hidden_layers."):
            activation = self.settings.get_hidden_activation()
        x = self._apply_dense_stack(x, f"{self.prefix}_hidden_layers.", activation)
        self.features = x
        if self._has_weights("_logits."):
            x = dense(self.graph, x, f"{self.prefix}_logits")
        log_std_name = f"{self.prefix}_append_free_log_std.log_std"
        return layers.append_free_log_std(self.graph, x, log_std_name)

    def _apply_dense_stack(self, x: Value, prefix: str, activation: Any) -> Value:
        """Apply each numbered layer under `prefix`. The result is flat, even if there are none."""
        for index in layers.list_layer_indexes(self.graph, prefix):
            x = dense(self.graph, x, f"{prefix}{index}", activation)
        return self.graph.flatten(x)

    # The vision model.

    def _apply_vision(self, image: Value, prefix: str) -> Value:
        """Apply convolutions, then any dense layers, then the logits layer if there is one."""
        graph = self.graph
        stack = f"{prefix}_convs."  # it holds the dense layers too
        conv_indexes, dense_indexes = [], []
        for index in layers.list_layer_indexes(graph, stack):
            weight = graph.available.get(f"{stack}{index}._model.0.weight")
            if weight is not None and len(weight.shape) == 2:
                dense_indexes.append(index)
            else:
                conv_indexes.append(index)

        x = self._apply_convolutions(image, stack, conv_indexes)
        has_logits = layers.has_prefix(graph, f"{prefix}_logits.")
        for index in dense_indexes:
            is_linear = has_logits and index == dense_indexes[-1]
            activation = None if is_linear else self.settings.get_post_activation()
            x = dense(graph, x, f"{stack}{index}", activation)
        self.features = x

        logits_conv = f"{prefix}_logits._model.1"
        if graph.has(f"{logits_conv}.weight"):
            x = convolutions.conv(graph, x, logits_conv, stride=1, is_padded=False)
        elif has_logits:
            x = dense(graph, x, f"{prefix}_logits")
        return graph.flatten(x)

    def _apply_convolutions(self, image: Value, prefix: str, indexes: list[int]) -> Value:
        """Apply the given convolutions under `prefix`. The result has its channels first."""
        graph = self.graph
        setting = self.settings.get("conv_filters", None)
        filters = read_filters(setting, image, len(indexes))
        x = convolutions.channels_first(graph, image)
        for index, conv_filter in zip(indexes, filters, strict=True):
            sequence = f"{prefix}{index}._model"
            is_padded = graph.has(f"{sequence}.1.weight")
            position = 1 if is_padded else 0  # padding comes before the layer
            name = f"{sequence}.{position}"
            x = convolutions.conv(graph, x, name, stride=conv_filter.stride, is_padded=is_padded)
            activation = self.settings.get("conv_activation", "relu")
            x = _activate(graph, x, f"{sequence}.{position + 1}", activation)
        return x

    def _apply_vision_value_branch(self, image: Value) -> Value:
        """Apply a value function that has its own convolutions. The last one outputs the value."""
        *hidden_indexes, last_index = layers.list_layer_indexes(self.graph, _SEPARATE_VALUE_PREFIX)
        x = self._apply_convolutions(image, _SEPARATE_VALUE_PREFIX, hidden_indexes)
        last = f"{_SEPARATE_VALUE_PREFIX}{last_index}._model.0"
        value = convolutions.conv(self.graph, x, last, stride=1, is_padded=False)
        return self.graph.reshape(value, ())

    # The model for a complex input.

    def _apply_complex_input(self) -> Value:
        """Encode each part of the observation on its own, and pass them all through one stack."""
        parts = enumerate(mixed_input.split_observation(self.context))
        encoded = [self._encode_part(index, leaf, value) for index, (leaf, value) in parts]
        activation = None
        if self._has_weights("post_fc_stack._hidden_layers."):
            activation = self.settings.get_post_activation()
        stack = f"{self.prefix}post_fc_stack._hidden_layers."
        self.features = self._apply_dense_stack(self.graph.concat(encoded), stack, activation)
        if self._has_weights("logits_layer."):
            return dense(self.graph, self.features, f"{self.prefix}logits_layer")
        return self.features

    def _encode_part(self, index: int, leaf: Space, x: Value) -> Value:
        kind = _get_part_kind(leaf)
        prefix = f"{self.prefix}{kind}_{index}."
        if kind == "cnn" and layers.has_prefix(self.graph, prefix):
            return self._apply_vision(x, prefix)
        if layers.has_prefix(self.graph, f"{prefix}_hidden_layers."):
            activation = self.settings.get("fcnet_activation", "tanh")
            return self._apply_dense_stack(x, f"{prefix}_hidden_layers.", activation)

        # The part has no weights. Ray 1.9 passes such a part on as it is, whereas 1.10 to 2.0
        # give it layers that they don't save.
        has_no_hidden_layers = self.context.settings.peek_value("fcnet_hiddens") == []
        if self.context.settings.policy_spec.version >= (1, 10) and not has_no_hidden_layers:
            raise CannotRun(
                "this Ray never saved the layers for the vector parts of a mixed observation"
            )
        return self.graph.flatten(x)

    # The LSTM and attention, which wrap any of the three.

    def _apply_lstm(self, x: Value) -> Value:
        """Feed the LSTM `x`, and the last action and reward if it takes them. Return the logits."""
        graph = self.graph
        previous = mixed_input.get_previous_inputs(self.context)
        self.features = layers.lstm(graph, graph.concat([x, *previous]), f"{self.prefix}lstm")
        return dense(graph, self.features, f"{self.prefix}_logits_branch")

    def _attention(self, x: Value) -> Value:
        """Apply GTrXL. A unit is two entries of attention_layers: attention, then feed-forward."""
        graph = self.graph
        x = attention.append_history(self.context, x)
        x = dense(graph, x, f"{self.prefix}gtrxl.linear_layer")
        stack = f"{self.prefix}gtrxl.attention_layers."
        for number, index in enumerate(layers.list_layer_indexes(graph, stack)[::2], start=1):
            weights = _make_attention_unit(graph, f"{stack}{index}", f"{stack}{index + 1}")
            x = attention.apply_unit(self.context, x, weights, number)
        self.features = x
        return dense(graph, x, f"{self.prefix}_logits_branch")


def _make_attention_unit(graph: Graph, attention_scope: str, mlp_scope: str) -> attention.Unit:
    def linear(name: str) -> attention.Layer:
        return lambda x: layers.linear_on_last_axis(graph, x, f"{name}._model.0.weight", None)

    def norm(name: str) -> attention.Layer:
        return lambda x: layers.layer_norm(graph, x, name, LAYER_NORM_EPS)

    def gate(scope: str) -> dict[str, str]:
        return {part: f"{scope}._fan_in_layer._{part}" for part in attention.GATE_WEIGHTS}

    return attention.Unit(
        first_norm=norm(f"{attention_scope}._layer._input_layernorm"),
        queries_keys_values=linear(f"{attention_scope}._layer._qkv_layer"),
        positions=linear(f"{attention_scope}._layer._pos_proj"),
        content_bias=f"{attention_scope}._layer._uvar",
        position_bias=f"{attention_scope}._layer._vvar",
        output=linear(f"{attention_scope}._layer._linear_layer"),
        first_gate=gate(attention_scope),
        second_norm=norm(f"{mlp_scope}._layer.0"),
        feed_forward=(linear(f"{mlp_scope}._layer.1"), linear(f"{mlp_scope}._layer.2")),
        second_gate=gate(mlp_scope),
    )


def _get_part_kind(leaf: Space) -> str:
    """Return the prefix of RLlib's layer names for one part of a complex input."""
    if leaf.sizes:
        return "one_hot"
    is_image = len(leaf.shape) == 3
    return "cnn" if is_image else "flatten"
