"""The old API's stock torch models: fully connected, vision, complex input, and their LSTM."""

from __future__ import annotations

from typing import Any

from ckptconv.core.spaces import Space
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import layers, observations
from ckptconv.policy.lowering.context import Context
from ckptconv.policy.refusals import CannotRun


def dense(g: Graph, x: Value, name: str, activation: Any = None) -> Value:
    return _activate(g, layers.linear(g, x, f"{name}._model.0"), f"{name}._model.1", activation)


def _activate(g: Graph, x: Value, name: str, activation: Any) -> Value:
    if g.has(f"{name}._beta"):  # up to Ray 2.0, swish has a trained factor
        return g.mul(x, g.op("sigmoid", g.mul(x, g.weight(f"{name}._beta"))))
    return layers.activate(g, x, activation)


class Net:
    """One ModelV2. Its kind is told by its weights' names."""

    def __init__(
        self,
        context: Context,
        prefix: str = "",
        config: tuple[dict[str, Any], str] | None = None,
        activation_key: str = "fcnet_activation",
    ) -> None:
        """`config` is the values and origin of a model config other than the policy's own."""
        self.c, self.g, self.prefix = context, context.graph, prefix
        self.config, self.activation_key = config, activation_key
        self.features: Value | None = None

    def _setting(self, key: str, default: Any) -> Any:
        settings = self.c.settings
        name = self.activation_key if key == "fcnet_activation" else key
        if self.config is None or name in settings.overrides:
            return settings.get(name, default)
        return settings.record(name, self.config[0].get(key, default), self.config[1])

    def _has(self, *prefixes: str) -> bool:
        return layers.has_prefix(self.g, tuple(self.prefix + prefix for prefix in prefixes))

    def output(self) -> Value:
        if self._has("logits_layer.", "post_fc_stack.", "cnn_0.", "cnns.", "flatten_", "one_hot_"):
            x = self._complex()
        elif self._has("_convs."):
            x = self._vision(self.c.observation.only, self.prefix)
        else:
            x = self.fully_connected(self.c.observation.only)
        return self._recurrent(x) if self._has("lstm.") else x

    def value(self) -> Value | None:
        g, x, separate = self.g, self.features, "_value_branch_separate."
        if self._has(separate) and not self._has("lstm."):
            x = self.c.observation.only
            if self._has("_convs."):
                *indexes, last = layers.numbers(g, separate)
                x = self._convolutions(x, separate, indexes)
                return g.reshape(layers.conv(g, x, f"{separate}{last}._model.0", 1, False), ())
            x = self._hidden(x, separate, self._activation())
        name = "_value_branch" if self._has("_value_branch.") else "value_layer"
        return g.reshape(dense(g, x, name), ()) if x and self._has(f"{name}.") else None

    def _activation(self) -> Any:
        """post_fcnet_hiddens only lengthen the list, unless it is otherwise empty."""
        own = self.c.settings.peek("fcnet_hiddens")
        sizes = self.config[0].get("fcnet_hiddens") if self.config else own and own.value
        if sizes == []:
            return self._setting("post_fcnet_activation", "relu")
        return self._setting("fcnet_activation", "tanh")

    def _hidden(self, x: Value, prefix: str, activation: Any) -> Value:
        for index in layers.numbers(self.g, prefix):
            x = dense(self.g, x, f"{prefix}{index}", activation)
        return self.g.flat(x)

    def fully_connected(self, x: Value) -> Value:
        if not self._has("_hidden_layers.", "_logits.", "lstm."):
            raise CannotRun(f"its weights lack {self.prefix}_hidden_layers and _logits")
        activation = self._activation() if self._has("_hidden_layers.") else None
        x = self.features = self._hidden(x, f"{self.prefix}_hidden_layers.", activation)
        if self._has("_logits."):
            x = dense(self.g, x, f"{self.prefix}_logits")
        return layers.with_free_log_std(self.g, x, f"{self.prefix}_append_free_log_std.log_std")

    def _convolutions(self, x: Value, prefix: str, indexes: list[int]) -> Value:
        """A padded layer has its weights at position 1, after the padding."""
        g = self.g
        filters = layers.conv_filters(self._setting("conv_filters", None), x, len(indexes))
        x = layers.channels_first(g, x)
        for index, layer in zip(indexes, filters, strict=True):
            name = f"{prefix}{index}._model."
            is_padded = g.has(f"{name}1.weight")
            x = layers.conv(g, x, f"{name}{int(is_padded)}", layer[2], is_padded)
            x = _activate(g, x, f"{name}{is_padded + 1}", self._setting("conv_activation", "relu"))
        return x

    def _vision(self, x: Value, prefix: str) -> Value:
        g, indexes = self.g, layers.numbers(self.g, f"{prefix}_convs.")
        weights = (g.available.get(f"{prefix}_convs.{i}._model.0.weight") for i in indexes)
        flat = [
            i
            for i, weight in zip(indexes, weights, strict=True)
            if weight and len(weight.shape) == 2
        ]
        x = self._convolutions(x, f"{prefix}_convs.", [i for i in indexes if i not in flat])
        has_logits = layers.has_prefix(g, f"{prefix}_logits.")
        for index in flat:  # the last before the logits has no activation
            is_bare = has_logits and index == flat[-1]
            activation = None if is_bare else self._setting("post_fcnet_activation", "relu")
            x = dense(g, x, f"{prefix}_convs.{index}", activation)
        self.features = x
        if g.has(f"{prefix}_logits._model.1.weight"):
            x = layers.conv(g, x, f"{prefix}_logits._model.1", 1, False)
        elif has_logits:
            x = dense(g, x, f"{prefix}_logits")
        return g.flat(x)

    def _complex(self) -> Value:
        g, parts = self.g, []
        for index, (leaf, x) in enumerate(self._leaves()):
            kind = (
                "cnn"
                if len(leaf.shape) == 3 and not leaf.sizes
                else "one_hot"
                if leaf.sizes
                else "flatten"
            )
            name = f"{self.prefix}{kind}_{index}."
            if kind == "cnn" and layers.has_prefix(g, name):
                parts.append(self._vision(x, name))
            elif layers.has_prefix(g, f"{name}_hidden_layers."):
                parts.append(
                    self._hidden(
                        x, f"{name}_hidden_layers.", self._setting("fcnet_activation", "tanh")
                    )
                )
            else:
                parts.append(self._unsaved(x))
        stack = f"{self.prefix}post_fc_stack._hidden_layers."
        activation = (
            self._setting("post_fcnet_activation", "relu")
            if self._has("post_fc_stack._h")
            else None
        )
        x = self.features = self._hidden(g.concat(parts), stack, activation)
        return dense(g, x, f"{self.prefix}logits_layer") if self._has("logits_layer.") else x

    def _unsaved(self, x: Value) -> Value:
        """Ray 1.9 passes such a part on as it is. 1.10 to 2.0 have layers that aren't saved."""
        sizes, version = self.c.settings.peek("fcnet_hiddens"), self.c.settings.agent.version
        if version >= (1, 10) and not (sizes and sizes.value == []):
            raise CannotRun(
                "this Ray never saved the layers for the vector parts of a mixed observation"
            )
        return self.g.flat(x)

    def _leaves(self) -> list[tuple[Space, Value]]:
        """The flat vector was filled in the space's own order, and the model sorts the parts."""
        g, seen = self.g, self.c.observation
        if seen.space is seen.original:
            with g.in_stage("preprocess"):
                return [
                    (
                        leaf,
                        (
                            g.one_hot(seen.values[path], leaf.sizes)
                            if leaf.sizes
                            else seen.values[path]
                        ),
                    )
                    for path, leaf in seen.space.leaves()
                ]
        stored = dict(seen.original.leaves(sort_keys=False))
        pieces = g.split(seen.only, [observations.flat_size(leaf) for leaf in stored.values()])
        by_path = dict(zip(stored, pieces, strict=True))
        return [
            (leaf, by_path[path] if leaf.sizes else g.reshape(by_path[path], leaf.shape))
            for path, leaf in seen.original.leaves()
        ]

    def _recurrent(self, x: Value) -> Value:
        g, c, extras = self.g, self.c, []
        with g.in_stage("preprocess"):
            if c.settings.switch("lstm_use_prev_action", False):
                previous = observations.previous_action(g, c.observation, c.actions)
                extras.append(observations.flattened(g, c.actions, previous))
            if c.settings.switch("lstm_use_prev_reward", False):
                extras.append(g.flat(observations.previous_reward(g, c.settings)))
        self.features = layers.lstm(g, g.concat([x, *extras]), f"{self.prefix}lstm", "")
        return dense(g, self.features, f"{self.prefix}_logits_branch")
