"""The old API's default networks on TensorFlow, and the LSTM or attention around them.

    fully connected   fc_1  -> fc_2  -> ... -> fc_out       fc_value_1   -> ... -> value_out
    vision            conv1 -> conv2 -> ... -> conv_out     conv_value_1 -> ... -> conv_value_out

The value function may share the policy's hidden layers instead of having its own.
"""

from __future__ import annotations

from dataclasses import dataclass

from ckptconv.frameworks.rllib.conv_filters import read_filters
from ckptconv.frameworks.rllib.old_api import attention, mixed_input
from ckptconv.frameworks.rllib.old_api.model_settings import ModelSettings
from ckptconv.frameworks.rllib.old_api.tf_layers import (
    Network,
    TfLayers,
    get_creation_order,
    list_numbered_layers,
)
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import convolutions, layers
from ckptconv.policy.lowering.context import Context
from ckptconv.policy.refusals import CannotRun


@dataclass
class TfModel:
    """The lowering of one default network. `no_final_linear` is RLlib's setting of that name."""

    context: Context
    tf: TfLayers
    network: Network
    settings: ModelSettings
    no_final_linear: bool = False
    features: Value | None = None  # the input of a value head that shares these layers
    value_head: str | None = None  # a value layer that replaces the network's own

    @property
    def graph(self) -> Graph:
        return self.context.graph

    @property
    def is_complex_input(self) -> bool:
        """Whether this is a ComplexInputNetwork: several subnetworks, none with a policy output."""
        has_output = bool(self.tf.find(r"(fc|conv)_out\w*"))
        return not has_output and len(self.tf.input_networks) > 1

    def output(self, x: Value | None = None) -> Value:
        """Add the model to the graph, and return its output for `x` or else for the observation."""
        lstm, has_attention = self.tf.find("lstm(/.*)?"), self.tf.find("mha_1/.*")
        if self.is_complex_input:
            x = self._apply_complex_input(has_head=not lstm and not has_attention)
        else:
            x = self._plain(x or self.context.observation.require_single_array())
        if lstm:
            return self._apply_lstm(x, path=lstm[0])
        return self._attention(x) if has_attention else x

    def _plain(self, x: Value) -> Value:
        if not self.network:
            raise CannotRun("its weights have none of the layers of RLlib's default networks")
        is_vision = not self.network.keys().isdisjoint(["conv1", "conv_out"])
        return self._apply_vision(x) if is_vision else self._apply_fully_connected(x)

    def _apply_complex_input(self, has_head: bool) -> Value:
        """Apply a network to each part of the observation, and one more to the joined results."""
        networks = self.tf.input_networks
        image_networks = [network for network in networks if "conv1" in network]
        others = [network for network in networks if "conv1" not in network]
        others.sort(key=lambda network: get_creation_order(network.get("value_out", "")))
        parts = mixed_input.split_observation(self.context)
        image_count = sum(len(value.shape) == 3 for _, value in parts)
        other_count = len(parts) - image_count + 1 + has_head
        if len(image_networks) != image_count or len(others) != other_count:
            raise CannotRun(
                "its networks for a mixed observation don't fit that observation's parts"
            )

        encoded = []
        for _, value in parts:
            network = (image_networks if len(value.shape) == 3 else others).pop(0)
            encoded.append(TfModel(self.context, self.tf, network, self.settings)._plain(value))
        x = self.graph.concat(encoded)
        for path in list_numbered_layers(others[0], "fc_"):
            x = self.tf.dense(x, path, self.settings.get_post_activation())
        if not has_head:
            return x
        self.features, self.value_head = x, others[1]["value_out"]
        return self.tf.dense(x, self.tf.find_one("logits"))

    def value(self) -> Value | None:
        """Add the value function, after output(), and return its result if the model has one."""
        assert self.features is not None
        if self.value_head:
            return self.graph.reshape(self.tf.dense(self.features, self.value_head), ())
        obs = self.context.observation.require_single_array()
        if "conv_value_out" in self.network:
            paths = list_numbered_layers(self.network, "conv_value_")
            features = self._apply_convolutions(obs, paths)
            value = self._conv(features, self.network["conv_value_out"])
            return self.graph.reshape(value, ())
        if "value_out" not in self.network:
            return None
        is_separate = "fc_value_1" in self.network
        features = self._apply_hidden_layers(obs, "fc_value_") if is_separate else self.features
        return self.graph.reshape(self.tf.dense(features, self.network["value_out"]), ())

    def _apply_fully_connected(self, x: Value) -> Value:
        self.features = self._apply_hidden_layers(x, "fc_")
        if "fc_out" not in self.network:
            return self.features
        activation = self.settings.get_hidden_activation() if self.no_final_linear else None
        output = self.tf.dense(self.features, self.network["fc_out"], activation)
        return self.tf.with_free_log_std(output)

    def _apply_hidden_layers(self, x: Value, prefix: str) -> Value:
        for path in list_numbered_layers(self.network, prefix):
            x = self.tf.dense(x, path, self.settings.get_hidden_activation())
        return self.graph.flatten(x)

    def _apply_vision(self, image: Value) -> Value:
        """Apply the vision network.

        With no_final_linear, conv_out is the last of conv_filters. Otherwise it is 1 by 1.
        """
        paths = list_numbered_layers(self.network, "conv")
        post_paths = list_numbered_layers(self.network, "post_fcnet_")
        conv_out = self.network.get("conv_out")
        if conv_out and self.no_final_linear:
            paths.append(conv_out)
        x = self.features = self._apply_convolutions(image, paths)
        if conv_out and not self.no_final_linear:
            x = self._conv(x, conv_out)
            if post_paths:
                x = layers.activate(self.graph, x, self.settings.get_post_activation())
        x = self.graph.flatten(convolutions.channels_last(self.graph, x))
        for path in post_paths:
            self.features = x
            is_linear = bool(conv_out) and not self.no_final_linear and path == post_paths[-1]
            x = self.tf.dense(x, path, None if is_linear else self.settings.get_post_activation())
        return x

    def _apply_convolutions(self, image: Value, paths: list[str]) -> Value:
        """Apply convolutions, padding all but the last. The result has its channels first."""
        filters = read_filters(self.settings.get("conv_filters", None), image, len(paths))
        x = convolutions.channels_first(self.graph, image)
        for path, conv_filter in zip(paths, filters, strict=True):
            x = self._conv(x, path, conv_filter.stride, is_padded=path != paths[-1])
            x = layers.activate(self.graph, x, self.settings.get("conv_activation", "relu"))
        return x

    def _conv(self, x: Value, path: str, stride: object = 1, is_padded: bool = False) -> Value:
        """Apply one convolution. The defaults are those of an output layer, which is 1 by 1."""
        kernel, bias = (self.tf.saved_name(f"{path}/{part}") for part in ("kernel", "bias"))
        return convolutions.keras_conv(
            self.graph, x, kernel, bias, stride=stride, is_padded=is_padded
        )

    def _apply_lstm(self, x: Value, path: str) -> Value:
        graph = self.graph
        previous = mixed_input.get_previous_inputs(self.context)
        recurrent_kernel = self.tf.saved_name(f"{path}/recurrent_kernel")
        size, _ = graph.weight(recurrent_kernel, None, None).shape

        def gates(hidden: Value) -> Value:
            from_hidden = layers.affine(graph, hidden, recurrent_kernel, None, transposed=True)
            return graph.add(self.tf.dense(graph.concat([x, *previous]), path), from_hidden)

        self.features = layers.lstm_cell(graph, gates, size, state_names=("h", "c"))
        self.value_head = self.tf.find_one("values")
        return self.tf.dense(self.features, self.tf.find_one("logits"))

    def _attention(self, x: Value) -> Value:
        outside = [path for path in self.tf.find_unnamed("dense") if not _is_in_unit(path)]
        if len(outside) != 3:
            raise CannotRun("its attention network lacks its first or its last layers")
        first, logits, self.value_head = outside
        x = self.tf.dense(attention.append_history(self.context, x), first)
        biases = [name for name in self.tf.names if _is_position_bias(name)]
        for number, (u, v) in enumerate(zip(biases[::2], biases[1::2], strict=False), start=1):
            x = attention.apply_unit(self.context, x, self._make_unit(number, u, v), number)
        self.features = x
        return self.tf.dense(x, logits)

    def _make_unit(self, number: int, u: str, v: str) -> attention.Unit:
        tf = self.tf
        attention_scope, mlp_scope = f"mha_{number}/.*", f"pos_wise_mlp_{number}/.*"
        projections = tf.find(rf"{attention_scope}/dense_[0-9]+")
        feed_forward = tf.find(rf"{mlp_scope}/dense_[0-9]+")
        if len(projections) != 2 or len(feed_forward) != 2:
            raise CannotRun(f"unit {number} of its attention network lacks some of its layers")

        def linear(path: str) -> attention.Layer:
            kernel, bias = f"{path}/kernel", f"{path}/bias"
            return lambda x: layers.linear_on_last_axis(
                self.graph, x, kernel, bias, transposed=True
            )

        def norm(scope: str) -> attention.Layer:
            return lambda x: tf.layer_norm(x, tf.find_one(rf"{scope}/layer_normalization\w*"))

        def gate(scope: str) -> dict[str, str]:
            path = tf.find_one(rf"{scope}gru_gate\w*")
            names = [name for name in tf.names if name.startswith(f"{path}/")]
            return dict(zip(attention.GATE_WEIGHTS, names, strict=False))

        return attention.Unit(
            first_norm=norm(attention_scope),
            queries_keys_values=linear(projections[0]),
            positions=linear(projections[1]),
            content_bias=u,
            position_bias=v,
            output=linear(tf.find_one(rf"{attention_scope}/time_distributed\w*")),
            first_gate=gate(attention_scope),
            second_norm=norm(mlp_scope),
            feed_forward=tuple(map(linear, feed_forward)),
            second_gate=gate(mlp_scope),
        )


def _is_in_unit(name: str) -> bool:
    return "mha_" in name or "pos_wise_mlp_" in name


def _is_position_bias(name: str) -> bool:
    """Return whether a variable is u or v, which each unit creates unnamed, outside its scope."""
    return name.rpartition("/")[2].startswith("Variable") and not _is_in_unit(name)
