"""The whole greedy policy as one ONNX graph: a table over the same primitives."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckptconv import extras, limits
from ckptconv.core.arrays import to_numpy
from ckptconv.policy.graph import Node, Value
from ckptconv.policy.lowering.lower import Lowered
from ckptconv.policy.manifest import Ports, onnx_inputs, onnx_outputs

OPSET = 18
_IR_VERSION = 9  # what onnxruntime 1.16 reads; the onnx package would write its newest
_MOST_BYTES = (1 << 31) - (1 << 24)  # protobuf's bound
_SAME = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "tanh": "Tanh", "exp": "Exp",
    "log": "Log", "erf": "Erf", "sign": "Sign", "relu": "Relu", "elu": "Elu",
    "sigmoid": "Sigmoid", "softplus": "Softplus", "softmax": "Softmax",
}  # fmt: skip


def build(lowered: Lowered, ports: Ports, label: str, exported: bytes | None = None) -> bytes:
    """`exported` is an ONNX model of the network alone, with the same ports."""
    onnx, g = extras.require("onnx", "onnx", "--onnx"), lowered.graph
    builder = _Builder(onnx)
    for node in g.nodes("preprocess", "network"):
        builder.translate(node)
    inner = builder.inline(exported, ports) if exported else None
    for node in g.nodes("greedy", "finish"):
        builder.translate(node)
    outputs = onnx_outputs(lowered)
    for port, value in outputs.items():
        builder.node("Identity", [value.name], port)

    used = {name for node in builder.nodes for name in node.input}
    tensors = {name: t for name, t in (g.weights | g.constants).items() if name in used}
    limits.check(
        label, "bytes in an ONNX file", sum(t.nbytes for t in tensors.values()), _MOST_BYTES
    )
    builder.arrays += [
        onnx.numpy_helper.from_array(to_numpy(t), name) for name, t in tensors.items()
    ]
    inputs = onnx_inputs(g, ports)
    graph = onnx.helper.make_graph(
        builder.nodes,
        "policy",
        [builder.port(value.name, value) for value in inputs],
        [builder.port(port, value) for port, value in outputs.items()],
        builder.arrays,
    )
    model = onnx.helper.make_model(
        graph,
        producer_name="ckptconv",
        ir_version=inner.ir_version if inner else _IR_VERSION,
        opset_imports=inner.opset_import if inner else [onnx.helper.make_opsetid("", OPSET)],
        functions=inner.functions if inner else [],
    )
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


class _Builder:
    def __init__(self, onnx: Any) -> None:
        self.onnx, self.nodes, self.arrays = onnx, list[Any](), list[Any]()

    def port(self, name: str, value: Value) -> Any:
        return self.onnx.helper.make_tensor_value_info(
            name, self._type(value.dtype), ["batch", *value.shape]
        )

    def _type(self, dtype: str) -> Any:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def node(self, op: str, inputs: list[str], output: str = "", **attributes: Any) -> str:
        output = output or f"%onnx{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(op, inputs, [output], **attributes))
        return output

    def _ints(self, values: Any) -> str:
        name = f"%ints{len(self.arrays)}"
        self.arrays.append(self.onnx.numpy_helper.from_array(np.asarray(values, np.int64), name))
        return name

    def inline(self, serialized: bytes, ports: Ports) -> Any:
        model = self.onnx.compose.add_prefix(self.onnx.load_from_string(serialized), "network/")
        for value, port in zip(ports.inputs, model.graph.input, strict=True):
            self.node("Identity", [value.name], port.name)
        self.nodes += model.graph.node
        self.arrays += model.graph.initializer
        for value, port in zip(ports.outputs, model.graph.output, strict=True):
            self.node("Identity", [port.name], value.name)
        return model

    def translate(self, node: Node) -> None:
        op, inputs, attributes = self._last_of(node, [value.name for value in node.inputs])
        self.node(op, inputs, node.output.name, **attributes)

    def _last_of(self, node: Node, inputs: list[str]) -> tuple[str, list[str], dict[str, Any]]:
        """The ONNX node that gives this one's result, after adding any that it needs first."""
        x, options = inputs[0], node.options
        match node.op:
            case "linear":
                return "Gemm", inputs, {"transB": int(not options.get("transposed"))}
            case "conv":
                top, left, bottom, right = options["pads"]  # Conv's own pads cannot be negative
                padded = self.node("Pad", [x, self._ints([0, 0, top, left, 0, 0, bottom, right])])
                return "Conv", [padded, *inputs[1:]], {"strides": options["stride"]}
            case "layer_norm":
                return "LayerNormalization", inputs, {"epsilon": options["eps"]}
            case "clip":  # Clip takes only scalar bounds
                return "Min", [self.node("Max", inputs[:2]), inputs[2]], {}
            case "slice":
                bounds = (options["start"], options["stop"], -1)
                return "Slice", [x, *(self._ints([bound]) for bound in bounds)], {}
            case "reshape":
                return "Reshape", [x, self._ints([0, *options["shape"]])], {}
            case "sum":
                return "ReduceSum", [x, self._ints([options["axis"]])], {}
            case "argmax":
                return "ArgMax", inputs, {"axis": -1, "keepdims": 0}
            case "concat":
                return "Concat", inputs, {"axis": -1}
            case "transpose":
                return "Transpose", inputs, {"perm": options["axes"]}
            case "cast":
                return "Cast", inputs, {"to": self._type(options["dtype"])}
            case "one_hot":
                sizes = options["sizes"]
                columns = self._ints(np.repeat(range(len(sizes)), sizes))
                choices = self._ints(np.concatenate([np.arange(size) for size in sizes]))
                hits = self.node("Equal", [self.node("Gather", [x, columns], axis=1), choices])
                return "Cast", [hits], {"to": self._type("float32")}
        return _SAME[node.op], inputs, {}
