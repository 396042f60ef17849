"""A trained policy that acts without the framework that trained it.

    from policy import load

    policy = load()              # or backend="torch", backend="onnx"
    policy.reset()               # at the start of each episode
    action = policy.act(obs)     # the environment's observation in, what env.step takes out

policy.json lists the operations, in stages: preprocess, network, greedy or sample, and finish.
Each reads values by name and writes one. Every value has the batch as its first axis.

policy.json also has a "layout" for the observation and for the action, which says how their
arrays are nested. A layout is either {"name": ...} for one array, or
{"kind": "Dict" or "Tuple", "parts": [[key, layout], ...]}.
"""

from __future__ import annotations

import json
import math
import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

FORMAT_VERSION = 2
HERE = os.path.dirname(os.path.abspath(__file__))

Json = dict[str, Any]  # policy.json, or an object inside it
Values = dict[str, Any]  # arrays, by name
Operations = dict[str, Callable[..., Any]]  # functions, by the names that policy.json uses

_ONLY_ROW = 0  # the index that takes the result out of a batch of one
_ALL_ROWS = ...  # the index that keeps a whole batch


class Step(NamedTuple):
    """An action, with the network's outputs that led to it."""

    action: Any
    dist_inputs: Any  # logits, Q-values, or means and then log standard deviations
    value: Any = None  # if the policy was extracted --with-value


def load(
    folder: Any = HERE, backend: str | None = None, network: Any = None, seed: Any = None
) -> Policy:
    """Load the policy in a folder, by default the one that this file is in.

    `backend` is "numpy", "torch" or "onnx", by default the first of the folder's that is installed.
    `network` is your own nn.Module or function. `seed` is for act(explore=True).
    """
    with open(os.path.join(folder, "policy.json"), encoding="utf-8-sig") as file:
        spec = json.load(file)
    if spec["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{folder} is of a later format: use the policy.py that came with it")
    if "stages" not in spec:
        raise ValueError(f"{folder} holds weights alone, which load_weights() reads")
    if network is None:
        backend = _choose_backend(backend, spec["backends"])
    return Policy(folder, spec, backend=backend or "numpy", network=network, seed=seed)


def _choose_backend(wanted: str | None, offered: list[str]) -> str:
    if not offered:
        raise ValueError("this policy's network was custom: pass yours, as load(network=MyNet())")
    if wanted is None:
        return _first_installed(offered)
    if wanted not in offered:
        raise ValueError(f"this folder runs on {', '.join(offered)}, and not on {wanted}")
    return wanted


def _first_installed(backends: list[str]) -> str:
    from importlib.util import find_spec

    for backend in backends:
        package = "onnxruntime" if backend == "onnx" else backend
        if find_spec(package) is not None:
            return backend
    return backends[0]  # importing it will tell the user what to install


# Reading model.safetensors, which is laid out like this:
#
#     | the header's length | the header, in JSON | the arrays' bytes |
#     0                     8
#
# ckptconv begins the header with a checksum: the CRC-32, in hex, of all the bytes after it.

_HEADER_START = 8
_CHECKSUM_PREFIX = b'{"__metadata__": {"ckptconv.crc32": "'
_CHECKSUM_DIGITS = 8
_CHECKSUM_START = _HEADER_START + len(_CHECKSUM_PREFIX)
_CHECKSUM_END = _CHECKSUM_START + _CHECKSUM_DIGITS

_DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "BF16": "uint16",  # NumPy has no bfloat16, so its bits are read and then widened
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}


def load_weights(folder: Any = HERE) -> dict[str, Any]:
    """Return the arrays in a folder's model.safetensors, by name."""
    path = os.path.join(folder, "model.safetensors")
    with open(path, "rb") as file:
        data = bytearray(file.read())  # not bytes, so that the arrays can be written to
    if _fails_its_checksum(data):
        raise ValueError(f"{path} is damaged: it fails its CRC-32 check")
    header_end = _HEADER_START + int.from_bytes(data[:_HEADER_START], "little")
    header = json.loads(data[_HEADER_START:header_end])
    header.pop("__metadata__", None)
    return {name: _read_array(data, header_end, entry) for name, entry in header.items()}


def _fails_its_checksum(data: bytearray) -> bool:
    has_checksum = data[_HEADER_START:_CHECKSUM_START] == _CHECKSUM_PREFIX
    if not has_checksum:
        return False
    recorded = data[_CHECKSUM_START:_CHECKSUM_END]
    actual = zlib.crc32(memoryview(data)[_CHECKSUM_END:])
    return recorded != b"%08x" % actual


def _read_array(data: bytearray, header_end: int, entry: Json) -> Any:
    """Return the array that one entry of the header describes."""
    dtype, shape = entry["dtype"], entry["shape"]
    if dtype not in _DTYPES:
        raise ValueError(f"model.safetensors holds {dtype}, which NumPy has no dtype for")
    start = header_end + entry["data_offsets"][0]
    array = np.frombuffer(data, _DTYPES[dtype], count=math.prod(shape), offset=start)
    if dtype == "BF16":  # a bfloat16 is the upper 16 bits of a float32
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.reshape(shape)


# The policy.


class Policy:
    """Turns observations into actions, and keeps any state from step to step. load() makes one."""

    def __init__(self, folder: Any, spec: Json, backend: str, network: Any, seed: Any) -> None:
        self.spec = spec
        self.backend = backend
        self.network = network
        self.observation_space = spec["observation_space"]
        self.action_space = spec["action_space"]
        self._arrays = load_weights(folder)  # the weights, and constants such as a filter's
        self.weights = {name: self._arrays[name] for name in spec["weights"]}
        self._observation_leaves = _leaves(spec["observation"])
        self._state: Values = {}  # empty until the first step after a reset
        self._batch_size = 0  # of the state
        self._execute = _execute_quietly if "origin" in spec else _execute

        operations = NUMPY | _random_operations(seed)
        plans = {stage: _plan(nodes, operations) for stage, nodes in spec["stages"].items()}
        if network is not None:
            plans["network"] = self._plan_own_network(network)
        elif backend == "torch":
            self.network = _torch_network(folder, spec, self._arrays)
            plans["network"] = _plan_torch_network(self.network, spec["network"])

        if backend == "onnx" and network is None:
            # The ONNX graph is the whole greedy policy. Sampling carries on from its dist_inputs.
            up_to_dist_inputs = _plan_onnx(folder, spec)
            self._greedy_plan = up_to_dist_inputs
        else:
            up_to_dist_inputs = plans["preprocess"] + plans["network"]
            self._greedy_plan = up_to_dist_inputs + plans["greedy"] + plans["finish"]
        self._sample_plan = up_to_dist_inputs + plans["sample"] + plans["finish"]

    def reset(self, finished: Any = None) -> None:
        """Start an episode. In a batch, `finished` is a mask or the indexes of those that ended."""
        if finished is None:
            self._state = {}
            self._batch_size = 0
            return
        for name, array in self._state.items():
            cleared = array.copy()  # the caller may hold this array, as part of the last action
            cleared[finished] = 0
            self._state[name] = cleared

    def act(self, obs: Any, reward: float = 0.0, explore: bool = False, mask: Any = None) -> Any:
        """Return the action for one observation: the greedy one, or a sample if `explore`.

        `reward` is the one that came with `obs`. Only some recurrent policies use it.
        `mask` says which actions are allowed, for a policy that was trained with one.
        """
        values = self._run(obs, reward, explore, mask, is_batch=False)
        return _assemble(self.spec["action"], values, _ONLY_ROW)

    def step(self, obs: Any, reward: float = 0.0, explore: bool = False, mask: Any = None) -> Step:
        """Do as act() does, but return the network's outputs with the action."""
        values = self._run(obs, reward, explore, mask, is_batch=False)
        return self._make_step(values, _ONLY_ROW)

    def act_batch(
        self, obs: Any, reward: Any = 0.0, explore: bool = False, mask: Any = None
    ) -> Any:
        """Act for a vector environment: each array in `obs` has a row for each environment."""
        return self.step_batch(obs, reward, explore, mask).action

    def step_batch(
        self, obs: Any, reward: Any = 0.0, explore: bool = False, mask: Any = None
    ) -> Step:
        """Do as act_batch() does, but return the network's outputs with the actions."""
        values = self._run(obs, reward, explore, mask, is_batch=True)
        return self._make_step(values, _ALL_ROWS)

    def _make_step(self, values: Values, rows: Any) -> Step:
        action = _assemble(self.spec["action"], values, rows)
        dist_inputs = values[self.spec["dist_inputs"]][rows]
        value = values.get(self.spec["value"])
        if value is None:
            return Step(action, dist_inputs)
        return Step(action, dist_inputs, value[rows])

    def _run(self, obs: Any, reward: Any, explore: bool, mask: Any, is_batch: bool) -> Values:
        """Run the policy once, keep its next state, and return every value by name."""
        values = self._arrays.copy()
        batch_size = None  # the first array of the observation sets it
        for path, leaf in self._observation_leaves:
            try:
                batch = _checked_batch(_part_at(obs, path), leaf, is_batch, batch_size)
            except (LookupError, TypeError, ValueError) as error:
                raise ValueError(self._explain(error, path, is_batch)) from None
            values[leaf["name"]] = batch
            batch_size = len(batch)
        if mask is not None or "mask" in self.spec:
            values["mask"] = self._checked_mask(mask, batch_size or 0)
        if self.spec["state"] or self.spec["uses_reward"]:
            values["reward"] = np.full(batch_size or 0, reward, np.float32)
            values.update(self._state_for(batch_size or 0))

        self._execute(self._sample_plan if explore else self._greedy_plan, values)
        for state in self.spec["state"]:
            self._state[state["name"]] = values[state["next"]]
        return values

    def _checked_mask(self, mask: Any, batch_size: int) -> Any:
        """Return a row for each observation, which is true for each action that is allowed."""
        if "mask" not in self.spec:
            raise ValueError("this policy takes no mask: it was not trained with one")
        (width,) = self.spec["mask"]["shape"]
        if mask is None:
            advice = "pass mask=env.action_masks(), or it may choose an action that is not allowed"
            warnings.warn(f"this policy was trained with a mask: {advice}", stacklevel=4)
            return np.ones((batch_size, width), bool)
        allowed = np.asarray(mask, bool)
        if allowed.size != batch_size * width:
            raise ValueError(f"expected a mask of {width} values, not the shape {allowed.shape}")
        return allowed.reshape(batch_size, width)

    def _state_for(self, batch_size: int) -> Values:
        """Return the current state, which is all zeros after a reset."""
        if not self._state:
            self._batch_size = batch_size
            for state in self.spec["state"]:
                self._state[state["name"]] = np.zeros((batch_size, *state["shape"]), state["dtype"])
        elif batch_size != self._batch_size:
            raise ValueError(
                f"the batch went from {self._batch_size} to {batch_size}: call reset() first"
            )
        return self._state

    def _explain(self, error: Exception, path: tuple[Any, ...], is_batch: bool) -> str:
        """Say what is wrong with the part of an observation at `path`."""
        wanted = "a batch of observations" if is_batch else "one observation"
        place = "obs" + "".join(f"[{key!r}]" for key in path)
        cause = "it is missing" if isinstance(error, LookupError) else error
        return f"expected {wanted} from {self.observation_space}; for {place}, {cause}"

    def _plan_own_network(self, network: Any) -> list[_Instruction]:
        """Plan the user's network, which takes preprocessed observations and gives dist_inputs."""
        ports = self.spec["network"]
        if ports["observation"] is None:
            raise ValueError("this network has state: to bring yours, extract with --weights-only")
        is_torch_module = hasattr(network, "load_state_dict")
        if is_torch_module:
            _fill_module(network, self.weights)

        def call_nested(*inputs: Any) -> Any:
            inputs_by_name = dict(zip(ports["inputs"], inputs, strict=True))
            return network(_assemble(ports["observation"], inputs_by_name, _ALL_ROWS))

        def run(*inputs: Any) -> Any:
            if is_torch_module:
                dist_inputs = _call_with_tensors(call_nested, inputs, device_of=network)[0]
            else:
                dist_inputs = call_nested(*inputs)
            shape = np.shape(dist_inputs)
            if shape != (len(inputs[0]), ports["width"]):
                wanted = f"(batch, {ports['width']}) for {self.action_space}"
                raise ValueError(f"the network gave the shape {shape}, not {wanted}")
            return np.asarray(dist_inputs, np.float32)

        return [_Instruction(run, _getter(ports["inputs"]), self.spec["dist_inputs"])]


# Taking an observation apart, and putting an action together.


def _leaves(layout: Json, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Json]]:
    """List the entry of each array in a layout, with the keys that lead to it."""
    if "parts" not in layout:
        return [(path, layout)]
    leaves = []
    for key, part in layout["parts"]:
        leaves += _leaves(part, (*path, key))
    return leaves


def _part_at(obs: Any, path: tuple[Any, ...]) -> Any:
    """Follow keys into an observation. A dict may have them as strings, as JSON would."""
    for key in path:
        if isinstance(obs, dict) and key not in obs:
            key = str(key)
        obs = obs[key]
    return obs


def _checked_batch(part: Any, leaf: Json, is_batch: bool, batch_size: int | None) -> Any:
    """Return one part of an observation as an array with a batch axis, if it fits its `leaf`."""
    array = np.asarray(part, leaf["dtype"])
    batch = array if is_batch else array[np.newaxis]
    if "other_layout" in leaf and batch.ndim == 4 and list(batch.shape[1:]) != leaf["shape"]:
        batch = batch.transpose(0, *(axis + 1 for axis in leaf["other_layout"]))  # an image
    if list(batch.shape[1:]) != leaf["shape"] or batch_size not in (None, len(batch)):
        raise ValueError(f"it has the shape {array.shape}")
    if "sizes" in leaf:  # it is discrete
        choices = batch.reshape(len(batch), -1)
        is_too_low = choices < 0
        is_too_high = choices >= leaf["sizes"]
        was_rounded = array != part
        if (is_too_low | is_too_high).any() or was_rounded.any():
            raise ValueError(f"it is {part}")
    elif np.isnan(array).any():  # which is also what None has become
        raise ValueError("it holds NaN or None")
    return batch


def _assemble(layout: Json, values: Values, rows: Any) -> Any:
    """Nest the given rows of some values in dicts and tuples, as a layout says."""
    if "parts" not in layout:
        return values[layout["name"]][rows]
    parts = {key: _assemble(part, values, rows) for key, part in layout["parts"]}
    return parts if layout["kind"] == "Dict" else tuple(parts.values())


# Plans. A plan is a list of instructions, with everything looked up once so that steps are quick.


class _Instruction(NamedTuple):
    """One call: a function, how to pick its arguments from the values, and its result's name."""

    function: Callable[..., Any]
    get_arguments: Callable[[Values], Sequence[Any]]
    output: str


def _execute(plan: list[_Instruction], values: Values) -> None:
    """Run a plan, which adds its results to `values`."""
    for instruction in plan:
        arguments = instruction.get_arguments(values)
        values[instruction.output] = instruction.function(*arguments)


def _execute_quietly(plan: list[_Instruction], values: Values) -> None:
    """A custom network may overflow in a branch that it then discards, and torch says nothing."""
    with np.errstate(all="ignore"):
        _execute(plan, values)


def _plan(nodes: list[Json], operations: Operations) -> list[_Instruction]:
    """Plan the operations of one stage of policy.json."""
    plan = []
    for node in nodes:
        function = partial(operations[node["op"]], **node.get("with", {}))
        plan.append(_Instruction(function, _getter(node["in"]), node["out"]))
    return plan


def _plan_call(function: Any, inputs: list[str], outputs: list[str]) -> list[_Instruction]:
    """Plan one call of a function that returns a list, and then give each result its name."""
    plan = [_Instruction(function, _getter(inputs), "results")]
    for position, name in enumerate(outputs):
        plan.append(_Instruction(itemgetter(position), _getter(["results"]), name))
    return plan


def _getter(names: list[str]) -> Callable[[Values], Sequence[Any]]:
    """Return a function that picks the named values, as a tuple."""
    if len(names) > 1:
        return itemgetter(*names)
    name = names[0]
    return lambda values: (values[name],)  # itemgetter would leave out the tuple


# The operations, on NumPy.


def _linear(x: Any, weight: Any, bias: Any = None, transposed: bool = False) -> Any:
    """Apply a weight of [out, in], or of [in, out] if it is `transposed`."""
    matrix = weight if transposed else weight.T
    result = x.dot(matrix) if x.ndim == 2 else x @ matrix  # each is the faster in its case
    if bias is not None:
        result += bias
    return result


def _conv(images: Any, weight: Any, bias: Any = 0, *, stride: Any, pads: Any) -> Any:
    """Convolve images of [batch, channels, height, width] with a weight of [out, in, *kernel]."""
    padded = _pad_or_crop(images, pads)
    kernel_shape = weight.shape[2:]
    # The windows are [batch, channels, rows, columns, kernel height, kernel width].
    windows = np.lib.stride_tricks.sliding_window_view(padded, kernel_shape, axis=(2, 3))
    row_stride, column_stride = stride
    windows = windows[:, :, ::row_stride, ::column_stride]
    # Summing over the channels and the kernel leaves [batch, rows, columns, out].
    channels_last = np.tensordot(windows, weight, axes=((1, 4, 5), (1, 2, 3))) + bias
    return channels_last.transpose(0, 3, 1, 2)


def _pad_or_crop(images: Any, pads: Any) -> Any:
    """Add zeros at the top, left, bottom and right. A negative amount crops that side instead."""
    top, left, bottom, right = pads
    height, width = images.shape[2:]
    rows = slice(max(-top, 0), height + min(bottom, 0))
    columns = slice(max(-left, 0), width + min(right, 0))
    amounts = [(0, 0), (0, 0), (top, bottom), (left, right)]
    return np.pad(images[:, :, rows, columns], np.maximum(amounts, 0))


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred / np.sqrt(variance + eps) * weight + bias


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _one_hot(x: Any, sizes: list[int]) -> Any:
    """Encode column i of `x` as one of sizes[i] choices, and put the encodings side by side."""
    choices = np.concatenate([np.arange(size) for size in sizes])
    is_chosen = np.repeat(x, sizes, axis=1) == choices
    return is_chosen.astype(np.float32)


def _log(x: Any) -> Any:
    with np.errstate(divide="ignore"):  # an action mask has zeros on purpose
        return np.log(x)


def _random_operations(seed: Any) -> Operations:
    """Return the operations that sample, which share one generator."""

    @cache
    def generator() -> Any:  # made on first use, so that acting greedily never imports np.random
        return np.random.default_rng(seed)

    def normal(like: Any) -> Any:
        return generator().standard_normal(like.shape, np.float32)

    def categorical(logits: Any) -> Any:
        """Sample from the softmax of the logits, by the Gumbel-max trick."""
        return (logits + generator().gumbel(size=logits.shape)).argmax(-1)

    return {"normal": normal, "categorical": categorical}


# These mean the same on NumPy's arrays and on torch's tensors.
COMMON: Operations = {
    "add": lambda x, other: x + other,
    "sub": lambda x, other: x - other,
    "mul": lambda x, other: x * other,
    "div": lambda x, other: x / other,
    "clip": lambda x, low, high: x.clip(low, high),
    "slice": lambda x, start, stop: x[..., start:stop],
    "reshape": lambda x, shape: x.reshape(x.shape[0], *shape),
    "sum": lambda x, axis: x.sum(axis, keepdims=True),
    "argmax": lambda x: x.argmax(-1),
    "matmul": lambda x, other: x @ other,
    "take": lambda x, indexes: x[..., indexes],
}
NUMPY: Operations = {
    **COMMON,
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
    "log": _log,
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),  # this form cannot overflow
    "softplus": lambda x: np.logaddexp(x, 0),
    # The rest serve custom networks, in which truth values and indexes are float32 too.
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "floor": np.floor,
    "max": lambda x, axis: x.max(axis, keepdims=True),
    "less": lambda x, other: (x < other).astype(np.float32),
    "equal": lambda x, other: (x == other).astype(np.float32),
    "where": np.where,
    "lookup": lambda indexes, table: table[indexes.astype(np.int64)],
    "gather": lambda x, indexes: np.take_along_axis(x, indexes.astype(np.int64), -1),
}


# The torch backend, which runs the network stage. The other stages stay on NumPy.


def _torch_operations() -> Operations:
    import torch
    from torch.nn import functional

    def linear(x: Any, weight: Any, bias: Any = None, transposed: bool = False) -> Any:
        return functional.linear(x, weight.T if transposed else weight, bias)

    def conv(images: Any, weight: Any, bias: Any = None, *, stride: Any, pads: Any) -> Any:
        top, left, bottom, right = pads
        padded = functional.pad(images, (left, right, top, bottom))
        return functional.conv2d(padded, weight, bias, stride)

    def layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    return {
        **COMMON,
        "linear": linear,
        "conv": conv,
        "layer_norm": layer_norm,
        "softmax": lambda x: x.softmax(-1),
        "concat": lambda *parts: torch.cat(parts, -1),
        "transpose": lambda x, axes: x.permute(axes),
        "tanh": torch.tanh,
        "exp": torch.exp,
        "log": torch.log,
        "erf": torch.erf,
        "relu": torch.relu,
        "elu": functional.elu,
        "sigmoid": torch.sigmoid,
        "softplus": functional.softplus,
        "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
        "sign": torch.sign,
        "sqrt": torch.sqrt,
        "sin": torch.sin,
        "cos": torch.cos,
        "atan": torch.atan,
        "floor": torch.floor,
        "max": lambda x, axis: x.amax(axis, keepdim=True),
        "less": lambda x, other: (x < other).float(),
        "equal": lambda x, other: (x == other).float(),
        "where": lambda condition, x, other: torch.where(condition != 0, x, other),
        "lookup": lambda indexes, table: table[indexes.long()],
        "gather": lambda x, indexes: x.gather(-1, indexes.long()),
    }


def _torch_network(folder: Any, spec: Json, arrays: Values) -> Any:
    """Return the network as an nn.Module with the checkpoint's names, which can be fine-tuned."""
    import torch

    if spec["exported"]:
        return torch.export.load(os.path.join(folder, "policy.pt2")).module()

    nodes, ports = spec["stages"]["network"], spec["network"]
    plan = _plan(nodes, _torch_operations())

    class Network(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *inputs: Any) -> Any:
            values = dict(self.named_parameters()) | dict(self.named_buffers())
            values.update(zip(ports["inputs"], inputs, strict=True))
            _execute(plan, values)
            outputs = tuple(values[name] for name in ports["outputs"])
            return outputs if len(outputs) > 1 else outputs[0]

    network = Network()
    weight_names = set(spec["weights"])
    names_read = [name for node in nodes for name in node["in"]]
    for name in dict.fromkeys(names_read):  # each once, in order
        if name in arrays:
            _register(network, name, arrays[name], is_trained=name in weight_names)
    return network


def _register(network: Any, name: str, array: Any, is_trained: bool) -> None:
    """Put an array into a module under a dotted name, adding empty modules on the way to it."""
    import torch

    *module_names, own_name = name.split(".")
    owner = network
    for module_name in module_names:
        if module_name not in owner._modules:
            owner.add_module(module_name, torch.nn.Module())
        owner = owner._modules[module_name]
    if is_trained:
        owner.register_parameter(own_name, torch.nn.Parameter(torch.tensor(array)))
    else:
        owner.register_buffer(own_name, torch.tensor(array), persistent=False)


def _fill_module(module: Any, weights: Values) -> None:
    """Load the weights strictly into the user's nn.Module, and put it in eval mode."""
    import torch

    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    module.eval()


def _plan_torch_network(module: Any, ports: Json) -> list[_Instruction]:
    def run(*arrays: Any) -> list[Any]:
        return _call_with_tensors(module, arrays, device_of=module)

    return _plan_call(run, ports["inputs"], ports["outputs"])


def _call_with_tensors(function: Any, arrays: Sequence[Any], device_of: Any) -> list[Any]:
    """Pass arrays to a function as tensors on a module's device, and list its results as arrays."""
    import torch

    any_parameter = next(device_of.parameters(), torch.empty(0))
    with torch.no_grad():
        tensors = [torch.tensor(array, device=any_parameter.device) for array in arrays]
        results = function(*tensors)
    if not isinstance(results, tuple):
        results = (results,)
    return [result.cpu().numpy() for result in results]


# The ONNX backend.


def _plan_onnx(folder: Any, spec: Json) -> list[_Instruction]:
    """Plan one run of policy.onnx, whose outputs get the names that they have in policy.json."""
    import onnxruntime

    path = os.path.join(folder, "policy.onnx")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = [port.name for port in session.get_inputs()]
    outputs = [spec["onnx_outputs"][port.name] for port in session.get_outputs()]

    def run(*arrays: Any) -> Any:
        return session.run(None, dict(zip(inputs, arrays, strict=True)))

    return _plan_call(run, inputs, outputs)
