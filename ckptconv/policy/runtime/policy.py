"""A trained policy that acts without the framework that trained it.

    from policy import load

    policy = load()              # or backend="torch", backend="onnx"
    policy.reset()               # at the start of each episode
    action = policy.act(obs)     # the environment's observation in, what env.step takes out

policy.json lists the operations, in stages: preprocess, network, greedy or sample, and finish.
Each reads values by name and writes one. Every value has the batch as its first axis.
"""

from __future__ import annotations

import json
import math
import os
import zlib
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

FORMAT_VERSION = 1
HERE = os.path.dirname(os.path.abspath(__file__))
Values = dict[str, Any]


class Step(NamedTuple):
    action: Any
    dist_inputs: Any  # logits, Q-values, or means and then log standard deviations
    value: Any = None  # if the policy was extracted --with-value


def load(
    folder: Any = HERE, backend: str | None = None, network: Any = None, seed: Any = None
) -> Policy:
    """`network` is your own nn.Module or function. `seed` is for act(explore=True)."""
    with open(os.path.join(folder, "policy.json"), encoding="utf-8-sig") as file:
        spec = json.load(file)
    if spec["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{folder} is of a later format: use the policy.py that came with it")
    if "stages" not in spec:
        raise ValueError(f"{folder} holds weights alone, which load_weights() reads")
    if network is None and not spec["backends"]:
        raise ValueError("this policy's network was custom: pass yours, as load(network=MyNet())")
    if network is None and backend not in (None, *spec["backends"]):
        raise ValueError(f"this folder runs on {', '.join(spec['backends'])}, and not on {backend}")
    if backend is None and network is None:
        backend = next(filter(_is_installed, spec["backends"]), spec["backends"][0])
    return Policy(folder, spec, backend or "numpy", network, seed)


def load_weights(folder: Any = HERE) -> dict[str, Any]:
    """The arrays in model.safetensors, by name."""
    with open(os.path.join(folder, "model.safetensors"), "rb") as file:
        data = bytearray(file.read())
    has_checksum = data[8:45] == b'{"__metadata__": {"ckptconv.crc32": "'
    if has_checksum and data[45:53] != b"%08x" % zlib.crc32(memoryview(data)[53:]):
        raise ValueError(f"{file.name} is damaged: it fails its CRC-32 check")
    start = 8 + int.from_bytes(data[:8], "little")
    arrays = {}
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            code, shape = entry["dtype"], entry["shape"]
            dtype = {"BOOL": "?", "BF16": "u2"}.get(
                code
            ) or f"{code[0].lower()}{int(code[1:]) // 8}"
            array = np.frombuffer(data, dtype, math.prod(shape), start + entry["data_offsets"][0])
            if code == "BF16":
                array = (array.astype(np.uint32) << 16).view(np.float32)
            arrays[name] = array.reshape(shape)
    return arrays


class Policy:
    def __init__(self, folder: Any, spec: Values, backend: str, network: Any, seed: Any) -> None:
        self.spec, self.backend, self.network = spec, backend, network
        self.observation_space = spec["observation_space"]
        self.action_space = spec["action_space"]
        arrays = load_weights(folder)
        self.weights = {name: arrays[name] for name in spec["weights"]}
        self._values, self._state, self._size = arrays, dict[str, Any](), 0
        self._inputs = _leaves(spec["observation"])

        operations = NUMPY | _random_operations(seed)
        stages = {name: _plan(nodes, operations) for name, nodes in spec["stages"].items()}
        if network is not None:
            stages["network"] = self._own_network(network)
        elif backend == "torch":
            exported = os.path.join(folder, "policy.pt2") if spec["exported"] else None
            self.network = _torch_network(spec, arrays, exported)
            stages["network"] = _call(spec["network"], partial(_through_torch, self.network))
        common = stages["preprocess"] + stages["network"]
        self._greedy = common + stages["greedy"] + stages["finish"]
        if backend == "onnx" and network is None:  # the whole greedy policy is in the ONNX graph
            self._greedy = common = _onnx_session(os.path.join(folder, "policy.onnx"), spec)
        self._sample = common + stages["sample"] + stages["finish"]

    def reset(self, finished: Any = None) -> None:
        """Start an episode. In a batch, `finished` is a mask or the indexes of those that ended."""
        if finished is None:
            self._state, self._size = {}, 0
        for name, array in self._state.items():
            self._state[name] = array = array.copy()
            array[finished] = 0

    def act(self, obs: Any, reward: float = 0.0, explore: bool = False) -> Any:
        """`reward` is the one that came with `obs`. Only some recurrent policies use it."""
        return _assemble(self.spec["action"], self._run(obs, reward, explore, False), 0)

    def step(self, obs: Any, reward: float = 0.0, explore: bool = False) -> Step:
        return self._result(self._run(obs, reward, explore, False), 0)

    def act_batch(self, obs: Any, reward: Any = 0.0, explore: bool = False) -> Any:
        """For a vector environment: each array in `obs` has a row for each environment."""
        return self.step_batch(obs, reward, explore).action

    def step_batch(self, obs: Any, reward: Any = 0.0, explore: bool = False) -> Step:
        return self._result(self._run(obs, reward, explore, True), ...)

    def _result(self, values: Values, rows: Any) -> Step:
        dist_inputs, value = values[self.spec["dist_inputs"]], values.get(self.spec["value"])
        action = _assemble(self.spec["action"], values, rows)
        return Step(action, dist_inputs[rows], None if value is None else value[rows])

    def _run(self, obs: Any, reward: Any, explore: bool, is_batch: bool) -> Values:
        values, size = self._values.copy(), None
        for path, leaf in self._inputs:
            values[leaf["name"]] = array = self._checked(obs, path, leaf, is_batch, size)
            size = len(array)
        if self.spec["state"] or self.spec["uses_reward"]:
            values["reward"] = np.full(size or 0, reward, np.float32)
            values.update(self._state_for(size or 0))
        for function, arguments, output in self._sample if explore else self._greedy:
            values[output] = function(*arguments(values))
        for state in self.spec["state"]:
            self._state[state["name"]] = values[state["next"]]
        return values

    def _state_for(self, size: int) -> Values:
        if not self._state:
            self._size = size
            for state in self.spec["state"]:
                self._state[state["name"]] = np.zeros((size, *state["shape"]), state["dtype"])
        elif size != self._size:
            raise ValueError(f"the batch went from {self._size} to {size}: call reset() first")
        return self._state

    def _checked(self, obs: Any, path: Any, leaf: Values, is_batch: bool, size: int | None) -> Any:
        try:
            for key in path:
                obs = obs[str(key) if isinstance(obs, dict) and key not in obs else key]
            array = np.asarray(obs, leaf["dtype"])
            batch = array if is_batch else array[None]
            if list(batch.shape)[1:] != leaf["shape"] or size not in (None, len(batch)):
                raise ValueError(f"it has the shape {array.shape}")
            if "sizes" in leaf:
                choices = batch.reshape(len(batch), -1)
                if ((choices < 0) | (choices >= leaf["sizes"])).any() or (array != obs).any():
                    raise ValueError(f"it is {obs}")
        except (LookupError, TypeError, ValueError) as error:
            wanted = "a batch of observations" if is_batch else "one observation"
            place = "obs" + "".join(f"[{key!r}]" for key in path)
            cause = "it is missing" if isinstance(error, LookupError) else error
            message = f"expected {wanted} from {self.observation_space}; for {place}, {cause}"
            raise ValueError(message) from None
        return batch

    def _own_network(self, network: Any) -> list[Any]:
        """It takes a batch of preprocessed observations, and returns their dist_inputs."""
        spec, is_module = self.spec["network"], hasattr(network, "load_state_dict")
        if spec["observation"] is None:
            raise ValueError("this network has state: to bring yours, extract with --weights-only")
        if is_module:
            import torch

            network.load_state_dict({n: torch.tensor(a) for n, a in self.weights.items()})
            network.eval()

        def forward(*inputs: Any) -> Any:
            return network(
                _assemble(spec["observation"], dict(zip(spec["inputs"], inputs, strict=True)), ...)
            )

        def run(*inputs: Any) -> Any:
            result = (
                _through_torch(forward, *inputs, like=network)[0] if is_module else forward(*inputs)
            )
            if np.shape(result) != (len(inputs[0]), spec["width"]):
                wanted = f"(batch, {spec['width']}) for {self.action_space}"
                raise ValueError(f"the network gave the shape {np.shape(result)}, not {wanted}")
            return np.asarray(result, np.float32)

        return [(run, _getter(spec["inputs"]), self.spec["dist_inputs"])]


def _leaves(layout: Values, path: tuple[Any, ...] = ()) -> list[Any]:
    if "parts" not in layout:
        return [(path, layout)]
    return [leaf for key, part in layout["parts"] for leaf in _leaves(part, (*path, key))]


def _assemble(layout: Values, values: Values, rows: Any) -> Any:
    if "parts" not in layout:
        return values[layout["name"]][rows]
    parts = {key: _assemble(part, values, rows) for key, part in layout["parts"]}
    return parts if layout["kind"] == "Dict" else tuple(parts.values())


def _getter(names: list[str]) -> Callable[[Values], Any]:
    return itemgetter(*names) if len(names) > 1 else lambda values: (values[names[0]],)


def _plan(nodes: list[Values], operations: Values) -> list[Any]:
    """Look everything up once, so that a step is a loop over (function, arguments, output)."""
    return [
        (partial(operations[node["op"]], **node.get("with", {})), _getter(node["in"]), node["out"])
        for node in nodes
    ]


def _call(ports: Values, function: Any) -> list[Any]:
    """A plan that calls one function with several results."""
    unpack = [
        (itemgetter(i), _getter(["results"]), name) for i, name in enumerate(ports["outputs"])
    ]
    return [(function, _getter(ports["inputs"]), "results"), *unpack]


def _is_installed(backend: str) -> bool:
    from importlib.util import find_spec

    return find_spec({"onnx": "onnxruntime"}.get(backend, backend)) is not None


def _linear(x: Any, weight: Any, bias: Any = None, transposed: bool = False) -> Any:
    y = x.dot(weight if transposed else weight.T)
    if bias is not None:
        y += bias
    return y


def _conv(x: Any, weight: Any, bias: Any = 0, *, stride: Any, pads: Any) -> Any:
    """`pads` is top, left, bottom, right. A negative one crops."""
    top, left, bottom, right = pads
    x = x[:, :, max(-top, 0) : min(bottom, 0) or None, max(-left, 0) : min(right, 0) or None]
    x = np.pad(x, np.maximum([(0, 0), (0, 0), (top, bottom), (left, right)], 0))
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], (2, 3))
    y = np.tensordot(windows[:, :, :: stride[0], :: stride[1]], weight, ((1, 4, 5), (1, 2, 3)))
    return (y + bias).transpose(0, 3, 1, 2)


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps) * weight + bias


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _one_hot(x: Any, sizes: list[int]) -> Any:
    choices = np.concatenate([np.arange(size) for size in sizes])
    return (np.repeat(x, sizes, axis=1) == choices).astype(np.float32)


def _random_operations(seed: Any) -> Values:
    rng = cache(lambda: np.random.default_rng(seed))  # acting greedily never imports np.random
    return {
        "normal": lambda like: rng().standard_normal(like.shape, np.float32),
        "categorical": lambda logits: (logits + rng().gumbel(size=logits.shape)).argmax(-1),
    }


# These mean the same on arrays and on torch's tensors.
COMMON: Values = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "clip": lambda x, low, high: x.clip(low, high),
    "slice": lambda x, start, stop: x[..., start:stop],
    "reshape": lambda x, shape: x.reshape(x.shape[0], *shape),
    "sum": lambda x, axis: x.sum(axis, keepdims=True),
    "argmax": lambda x: x.argmax(-1),
}
NUMPY: Values = COMMON | {
    "linear": _linear,
    "conv": _conv,
    "layer_norm": _layer_norm,
    "softmax": _softmax,
    "one_hot": _one_hot,
    "concat": lambda *parts: np.concatenate(parts, -1),
    "transpose": lambda x, axes: x.transpose(axes),
    "cast": lambda x, dtype: x.astype(dtype),
    "tanh": np.tanh,
    "exp": np.exp,
    "sign": np.sign,
    "log": np.errstate(divide="ignore")(lambda x: np.log(x)),
    "erf": np.vectorize(math.erf, [np.float32]),
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
    "softplus": lambda x: np.logaddexp(x, 0),
}


def _torch_network(spec: Values, arrays: Values, exported: str | None) -> Any:
    """An nn.Module whose parameters have the checkpoint's names. It can be fine-tuned."""
    import torch
    from torch.nn import functional

    if exported:
        return torch.export.load(exported).module()

    def conv(x: Any, weight: Any, bias: Any = None, *, stride: Any, pads: Any) -> Any:
        padded = functional.pad(x, (pads[1], pads[3], pads[0], pads[2]))
        return functional.conv2d(padded, weight, bias, stride)

    same = ("tanh", "exp", "log", "erf", "relu", "sigmoid")
    operations = COMMON | {name: getattr(torch, name) for name in same}
    operations |= {
        "linear": lambda x, w, b=None, transposed=False: functional.linear(
            x, w.T if transposed else w, b
        ),
        "conv": conv,
        "layer_norm": lambda x, w, b, eps: functional.layer_norm(x, w.shape, w, b, eps),
        "softmax": lambda x: x.softmax(-1),
        "concat": lambda *parts: torch.cat(parts, -1),
        "transpose": lambda x, axes: x.permute(axes),
        "elu": functional.elu,
        "softplus": functional.softplus,
    }
    nodes, ports = spec["stages"]["network"], spec["network"]
    plan = _plan(nodes, operations)

    class Network(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *inputs: Any) -> Any:
            values = dict(self.named_parameters()) | dict(self.named_buffers())
            values.update(zip(ports["inputs"], inputs, strict=True))
            for function, arguments, output in plan:
                values[output] = function(*arguments(values))
            outputs = tuple(values[name] for name in ports["outputs"])
            return outputs if len(outputs) > 1 else outputs[0]

    network = Network()
    for name in dict.fromkeys(name for node in nodes for name in node["in"] if name in arrays):
        *path, last = name.split(".")
        owner, tensor = network, torch.tensor(arrays[name])
        for part in path:
            if part not in owner._modules:
                owner.add_module(part, torch.nn.Module())
            owner = owner._modules[part]
        if name in spec["weights"]:
            owner.register_parameter(last, torch.nn.Parameter(tensor))
        else:
            owner.register_buffer(last, tensor, persistent=False)
    return network


def _through_torch(function: Any, *arrays: Any, like: Any = None) -> list[Any]:
    import torch

    parameter = next((function if like is None else like).parameters(), torch.empty(0))
    with torch.no_grad():
        results = function(*(torch.tensor(a, device=parameter.device) for a in arrays))
    return [r.cpu().numpy() for r in (results if isinstance(results, tuple) else [results])]


def _onnx_session(path: str, spec: Values) -> list[Any]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = [port.name for port in session.get_inputs()]
    outputs = [spec["onnx_outputs"][port.name] for port in session.get_outputs()]
    ports = {"inputs": inputs, "outputs": outputs}
    return _call(ports, lambda *arrays: session.run(None, dict(zip(inputs, arrays, strict=True))))
