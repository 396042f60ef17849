"""The whole greedy policy as one ONNX graph, made by translating each of our primitives."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptconv import limits
from ckptconv.policy.backends import onnx_names
from ckptconv.policy.graph import Node, Value
from ckptconv.policy.program import PolicyProgram
from ckptconv.version import __version__

_MIN_LAYER_NORM_OPSET = 17
_MIN_AXES_INPUT_OPSET = {"ReduceSum": 13, "ReduceMax": 18}
_MAX_BYTES = (1 << 31) - (1 << 24)  # protobuf's limit of 2 GiB, less some room for the nodes

# The primitives that are one ONNX operator with the same inputs and no attributes.
_PLAIN_OPERATORS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "tanh": "Tanh",
    "exp": "Exp",
    "log": "Log",
    "erf": "Erf",
    "sign": "Sign",
    "relu": "Relu",
    "elu": "Elu",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "softmax": "Softmax",
    "matmul": "MatMul",
    "sqrt": "Sqrt",
    "sin": "Sin",
    "cos": "Cos",
    "atan": "Atan",
    "floor": "Floor",
}


def build(onnx: Any, program: PolicyProgram, opset: int, float32: bool, names: str | None) -> bytes:
    """Return the bytes of policy.onnx. With `float32`, every float64 becomes float32."""
    builder = _Builder(onnx, opset, float32)
    ports = onnx_names.find_ports(program) if names else None
    inputs = builder.declare_rsl_rl_inputs(ports) if ports else builder.declare_inputs(program)
    for node in program.nodes("preprocess", "network"):
        builder.translate(node)
    if program.onnx_network:
        builder.inline(program.onnx_network, program.spec["network"])
    for node in program.nodes("greedy", "finish"):
        builder.translate(node)

    outputs = (
        builder.declare_rsl_rl_outputs(ports, program)
        if ports
        else builder.declare_outputs(program)
    )
    builder.add_used_arrays(program.arrays, program.label)

    model = builder.make_model(inputs, outputs)
    onnx.helper.set_model_props(model, _make_metadata(program))
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def _make_metadata(program: PolicyProgram) -> dict[str, str]:
    spec = program.spec
    facts = {key: spec[key] for key in ("algorithm", "observation_space", "action_space")}
    facts["source"] = json.dumps(spec["source"])
    return {key: text.encode(errors="replace").decode() for key, text in facts.items() if text}


class _Builder:
    """A collector of the nodes and initializers of an ONNX model."""

    def __init__(self, onnx: Any, opset: int, float32: bool) -> None:
        self.onnx = onnx  # the package, which is optional
        self.opset = opset
        self.float32 = float32
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        # An inlined network replaces these three with its own.
        self.opset_imports = [onnx.helper.make_opsetid("", opset)]
        # By default onnx writes its newest IR version, which older runtimes reject.
        self.ir_version = onnx.helper.find_min_ir_version_for(self.opset_imports)
        self.functions: list[Any] = []

    def add_node(
        self,
        operator: str,
        inputs: list[str],
        output: str | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> str:
        """Add an ONNX node, and return the name of its output, which is generated if not given."""
        output = output or f"%onnx{len(self.nodes)}"
        node = self.onnx.helper.make_node(operator, inputs, [output], **(attributes or {}))
        self.nodes.append(node)
        return output

    def translate(self, node: Node) -> None:
        """Add the ONNX nodes that compute one of our nodes."""
        inputs = [value.name for value in node.inputs]
        if node.op in _PLAIN_OPERATORS:
            self.add_node(_PLAIN_OPERATORS[node.op], inputs, node.output.name)
        elif node.op in ("linear", "conv", "layer_norm"):
            self._translate_layer(node, inputs)
        elif node.op in ("less", "equal", "where", "take", "lookup", "gather"):
            self._translate_selection(node, inputs)
        else:
            self._translate_array_op(node, inputs)

    def _translate_layer(self, node: Node, inputs: list[str]) -> None:
        """Translate a primitive whose inputs are a value, a weight and perhaps a bias."""
        output, options = node.output.name, node.options
        match node.op:
            case "linear" if len(node.output.shape) > 1:  # Gemm takes only matrices
                x, weight, *bias = inputs
                if not options.get("transposed"):
                    weight = self.add_node("Transpose", [weight])
                self.add_node("Sum", [self.add_node("MatMul", [x, weight]), *bias], output)
            case "linear":  # Gemm wants a weight of [in, out], which is our "transposed"
                transposes_weight = 0 if options.get("transposed") else 1
                self.add_node("Gemm", inputs, output, {"transB": transposes_weight})
            case "conv":  # Conv's own pads cannot be negative, but Pad's can
                image, *weights = inputs
                top, left, bottom, right = options["pads"]
                before, after = [0, 0, top, left], [0, 0, bottom, right]
                padded = self.add_node("Pad", [image, self._add_ints(before + after)])
                self.add_node("Conv", [padded, *weights], output, {"strides": options["stride"]})
            case "layer_norm" if self.opset >= _MIN_LAYER_NORM_OPSET:
                self.add_node("LayerNormalization", inputs, output, {"epsilon": options["eps"]})
            case "layer_norm":
                self._add_decomposed_layer_norm(inputs, options["eps"], output)

    def _add_decomposed_layer_norm(self, inputs: list[str], eps: float, output: str) -> None:
        x, weight, bias = inputs
        last_axis = {"axes": [-1]}
        centred = self.add_node("Sub", [x, self.add_node("ReduceMean", [x], None, last_axis)])
        squares = self.add_node("Mul", [centred, centred])
        variance = self.add_node("ReduceMean", [squares], None, last_axis)
        epsilon = self.add_node("Constant", [], None, {"value_float": float(eps)})
        deviation = self.add_node("Sqrt", [self.add_node("Add", [variance, epsilon])])
        scaled = self.add_node("Mul", [self.add_node("Div", [centred, deviation]), weight])
        self.add_node("Add", [scaled, bias], output)

    def _translate_selection(self, node: Node, inputs: list[str]) -> None:
        """Translate a primitive on booleans or indexes, which we mostly store as float32."""
        output = node.output.name
        first, second, *rest = inputs
        match node.op:
            case "less" | "equal":
                self._cast(self.add_node(node.op.capitalize(), inputs), "float32", output)
            case "where":
                self.add_node("Where", [self._cast(first, "bool"), second, *rest], output)
            case "take":
                self.add_node("Gather", inputs, output, {"axis": -1})
            case "lookup":
                self.add_node("Gather", [second, self._cast(first, "int64")], output)
            case "gather":
                indexes = self._cast(second, "int64")
                self.add_node("GatherElements", [first, indexes], output, {"axis": -1})

    def _cast(self, name: str, dtype: str, output: str | None = None) -> str:
        return self.add_node("Cast", [name], output, {"to": self._to_onnx_type(dtype)})

    def _translate_array_op(self, node: Node, inputs: list[str]) -> None:
        """Translate a primitive that has no weights, but is more than a plain operator."""
        output, options = node.output.name, node.options
        match node.op:
            case "clip":  # Clip takes only scalar bounds
                x, low, high = inputs
                at_least_low = self.add_node("Max", [x, low])
                self.add_node("Min", [at_least_low, high], output)
            case "slice":
                start = self._add_ints([options["start"]])
                stop = self._add_ints([options["stop"]])
                last_axis = self._add_ints([-1])
                self.add_node("Slice", [*inputs, start, stop, last_axis], output)
            case "reshape":
                shape = self._add_ints([0, *options["shape"]])  # 0 keeps the batch's size
                self.add_node("Reshape", [*inputs, shape], output)
            case "sum" | "max":
                operator, axes = f"Reduce{node.op.capitalize()}", [options["axis"]]
                if self.opset >= _MIN_AXES_INPUT_OPSET[operator]:
                    self.add_node(operator, [*inputs, self._add_ints(axes)], output)
                else:
                    self.add_node(operator, inputs, output, {"axes": axes})
            case "argmax":
                self.add_node("ArgMax", inputs, output, {"axis": -1, "keepdims": 0})
            case "concat":
                self.add_node("Concat", inputs, output, {"axis": -1})
            case "transpose":
                self.add_node("Transpose", inputs, output, {"perm": options["axes"]})
            case "cast":
                self._cast(inputs[0], options["dtype"], output)
            case "one_hot":
                self._add_one_hot(inputs[0], options["sizes"], output)
            case _:
                raise KeyError(node.op)

    def _add_one_hot(self, entries: str, sizes: list[int], output: str) -> None:
        """Repeat each entry once for each of its choices, and compare it with that choice.

        For sizes of [2, 3], the columns are [0, 0, 1, 1, 1] and the choices [0, 1, 0, 1, 2].
        """
        columns = self._add_ints(np.repeat(range(len(sizes)), sizes))
        choices = self._add_ints(np.concatenate([np.arange(size) for size in sizes]))
        repeated = self.add_node("Gather", [entries, columns], attributes={"axis": 1})
        is_chosen = self.add_node("Equal", [repeated, choices])
        self._cast(is_chosen, "float32", output)

    def inline(self, serialized: bytes, network_io: Mapping[str, Any]) -> None:
        """Copy in an ONNX model of the network, and connect it to `network_io`."""
        network = self.onnx.load_from_string(serialized)
        network = self.onnx.compose.add_prefix(network, "network/")
        for ours, theirs in zip(network_io["inputs"], network.graph.input, strict=True):
            self.add_node("Identity", [ours], theirs.name)
        self.nodes += network.graph.node
        self.initializers += network.graph.initializer
        for ours, theirs in zip(network_io["outputs"], network.graph.output, strict=True):
            self.add_node("Identity", [theirs.name], ours)
        self.ir_version = network.ir_version
        self.opset_imports = network.opset_import
        self.functions = network.functions

    def add_used_arrays(self, arrays: Mapping[str, Any], label: str) -> None:
        """Add the `arrays` that some node reads as initializers, or raise if they are too large."""
        names_read = {name for node in self.nodes for name in node.input}
        used = {name: array for name, array in arrays.items() if name in names_read}
        size = sum(array.nbytes for array in used.values())
        limits.check(label, "bytes in an ONNX file", size, _MAX_BYTES)
        for name, array in used.items():
            with np.errstate(over="ignore"):
                narrowed = array.astype(self._narrow_dtype(array.dtype.name), copy=False)
            self._add_array(name, narrowed)

    def declare_inputs(self, program: PolicyProgram) -> list[Any]:
        return [self._make_value_info(value.name, value) for value in program.inputs]

    def declare_outputs(self, program: PolicyProgram) -> list[Any]:
        outputs = program.spec["onnx_outputs"]
        for io, name in outputs.items():
            self.add_node("Identity", [name], io)
        return [self._make_value_info(io, program.value(name)) for io, name in outputs.items()]

    def declare_rsl_rl_inputs(self, ports: onnx_names.Ports) -> list[Any]:
        inputs = [self._make_value_info("obs", ports.observation)]
        for kind, states in ports.layers.items():
            inputs.append(self._make_value_info(f"{kind}_in", states[0], len(states)))
            for layer, state in enumerate(states):
                self.add_node("Gather", [f"{kind}_in", self._add_ints(layer)], state.name)
        return inputs

    def declare_rsl_rl_outputs(self, ports: onnx_names.Ports, program: PolicyProgram) -> list[Any]:
        self.add_node("Identity", [ports.action.name], "actions")
        outputs = [self._make_value_info("actions", ports.action)]
        for kind, states in ports.layers.items():
            first_axis = self._add_ints([0])
            rows = [
                self.add_node("Unsqueeze", [program.states[state], first_axis]) for state in states
            ]
            self.add_node("Concat", rows, f"{kind}_out", {"axis": 0})
            outputs.append(self._make_value_info(f"{kind}_out", states[0], len(states)))
        return outputs

    def make_model(self, inputs: list[Any], outputs: list[Any]) -> Any:
        """Return the ONNX model of all that was added."""
        graph = self.onnx.helper.make_graph(
            nodes=self.nodes,
            name="policy",
            inputs=inputs,
            outputs=outputs,
            initializer=self.initializers,
        )
        return self.onnx.helper.make_model(
            graph,
            producer_name="ckptconv",
            producer_version=__version__,
            doc_string="A greedy policy, from the environment's observation to its action.",
            ir_version=self.ir_version,
            opset_imports=self.opset_imports,
            functions=self.functions,
        )

    def _add_ints(self, values: Any) -> str:
        """Store an array of integers, and return its name."""
        name = f"%ints{len(self.initializers)}"
        self._add_array(name, np.asarray(values, np.int64))
        return name

    def _add_array(self, name: str, array: Any) -> None:
        self.initializers.append(self.onnx.numpy_helper.from_array(array, name))

    def _make_value_info(self, name: str, value: Value, *outer: int) -> Any:
        """Declare an input or output of the model, with a dynamic batch axis."""
        shape = [*outer, "batch", *value.shape]
        return self.onnx.helper.make_tensor_value_info(name, self._to_onnx_type(value.dtype), shape)

    def _to_onnx_type(self, dtype: str) -> Any:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self._narrow_dtype(dtype)))

    def _narrow_dtype(self, dtype: str) -> str:
        return "float32" if self.float32 and dtype == "float64" else dtype
