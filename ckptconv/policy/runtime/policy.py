"""A trained policy that runs without the framework that trained it.

    from policy import load

    policy = load()              # or backend="torch", backend="onnx"
    policy.reset()               # at the start of each episode
    action = policy.act(obs)     # the environment's observation in, what env.step takes out

`python policy.py` replays the folder's example steps on each back end that is installed.

policy.json lists the operations, in stages: preprocess, network, greedy or sample, and finish.
Each reads values by name and writes one. Every value has the batch as its first axis.

policy.json also has a "layout" for the observation and for the action, which says how their
arrays are nested. A layout is either {"name": ...} for one array, or
{"kind": "Dict" or "Tuple", "parts": [[key, layout], ...]}.
"""

from __future__ import annotations

import io
import json
import math
import os
import sys
import warnings
import zlib
from functools import cached_property, partial
from importlib.util import find_spec
from operator import itemgetter
from typing import Any, Callable, Dict, NamedTuple, Sequence

import numpy as np

FORMAT_VERSION = 2
HERE = os.path.dirname(os.path.abspath(__file__))

Json = Dict[str, Any]  # policy.json, or an object inside it
Values = Dict[str, Any]  # arrays, by name
Operations = Dict[str, Callable[..., Any]]  # functions, by the names that policy.json uses

_ONLY_ROW = 0  # the index that takes the result out of a batch of one
_ALL_ROWS = ...  # the index that keeps a whole batch
_KEPT: Any = object()  # the default `state`, which means the policy's internal state
_EXAMPLES = "examples.safetensors"
_TEAM = "policies.json"  # in a multi-agent folder, maps each policy id to its sub-folder


class _StepFields(NamedTuple):
    action: Any
    dist_inputs: Any
    value: Any = None


class Step(_StepFields):
    """An action, with the network's outputs that led to it.

    Attributes:
        action: What env.step takes.
        dist_inputs: Logits, Q-values, or means followed by log standard deviations.
        value: The value estimate if the policy was extracted --with-value, or else None.
        state: The recurrent state to pass to the episode's next step. It is not part of the tuple.
    """

    state: Any = None


class _Contents(NamedTuple):
    """The data read from a policy's folder, kept so that a pickled policy needs no folder."""

    arrays: Values  # the weights, and constants such as a filter's
    program: bytes = b""  # policy.onnx or policy.pt2, if the back end runs one


def load(
    folder: Any = HERE,
    backend: str | None = None,
    network: Any = None,
    seed: Any = None,
    policy_id: str | None = None,
) -> Policy:
    """Load a policy from a folder.

    Args:
        folder: The policy's folder, by default the one that this file is in. In a multi-agent
            folder this may also be a policy id, as in load("scout").
        backend: "numpy", "torch" or "onnx". The default is the first of the folder's back ends that
            is installed.
        network: Your own nn.Module, or function on NumPy arrays, from a batch of preprocessed
            observations to dist_inputs. A module gets the weights loaded strictly and is put in
            eval mode.
        seed: The random seed for act(explore=True).
        policy_id: Which policy to load from a multi-agent folder.

    Returns:
        The Policy, ready for the first step of an episode.

    Raises:
        ValueError: If the folder is damaged, has a newer format, holds only weights or lacks
            `backend`; if `network` is needed but missing, or replaces a network that has state; or
            if `policy_id` doesn't match the folder.
        OSError: If one of the folder's files cannot be read.
        ImportError: If the back end's package is not installed.
        RuntimeError: If the weights don't fit the nn.Module given as `network`.
    """
    folder = _folder_of_one_policy(folder, policy_id)
    spec = json.loads(_read(folder, "policy.json"))
    if spec["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{folder} is of a later format: use the policy.py that came with it")
    if "stages" not in spec:
        raise ValueError(f"{folder} holds weights alone, which load_weights() reads")
    if network is None:
        backend = _choose_backend(backend, spec["backends"])
    return Policy(folder, spec, backend=backend or "numpy", network=network, seed=seed)


def _folder_of_one_policy(folder: Any, policy_id: str | None) -> Any:
    """Return the folder of the requested policy, which may be in a multi-agent folder."""
    # The sub-folder of a policy named "policy" shadows the multi-agent folder's policy.py.
    parent, name = os.path.split(HERE)
    root = parent if name == "policy" and _sub_folders(parent) else HERE
    if policy_id is None and str(folder) in _sub_folders(root):  # as in load("scout")
        folder, policy_id = root, folder
    elif policy_id is not None and folder == HERE:
        folder = root
    sub_folders = _sub_folders(folder)
    if policy_id is None and not sub_folders:
        return folder
    if not sub_folders:
        raise ValueError(f"{folder} holds one policy, so leave out policy_id")
    if str(policy_id) not in sub_folders:
        raise ValueError(f"{folder} holds several policies: pass a policy_id of {[*sub_folders]}")
    return os.path.join(folder, sub_folders[str(policy_id)])


def _sub_folders(folder: Any) -> dict[str, str]:
    """Return each policy's sub-folder by its id, or {} for a single-policy folder."""
    try:
        return dict(json.loads(_read(folder, _TEAM))["policies"])
    except OSError:
        return {}


def _read(folder: Any, name: str) -> bytes:
    """Return a file's bytes, even where this package is imported from inside a wheel."""
    path = os.path.join(folder, name)
    if path.startswith(HERE) and not os.path.isdir(HERE):
        as_imported = os.path.join(os.path.dirname(__file__), os.path.relpath(path, HERE))
        return bytes(globals()["__loader__"].get_data(as_imported))
    with open(path, "rb") as file:
        return file.read()


def _read_contents(folder: Any, spec: Json, backend: str | None) -> _Contents:
    """Read the arrays and the back end's file. `backend` is None if the user gives a network."""
    arrays = load_weights(folder)
    if backend == "onnx":
        return _Contents(arrays, _read(folder, "policy.onnx"))
    if backend == "torch" and spec["exported"]:
        return _Contents(arrays, _read(folder, "policy.pt2"))
    return _Contents(arrays)


def _choose_backend(wanted: str | None, offered: list[str]) -> str:
    if not offered:
        raise ValueError("this policy's network was custom: pass yours, as load(network=MyNet())")
    if wanted is None:
        # If none is installed, importing the first will tell the user what to install.
        return next(filter(_is_installed, offered), offered[0])
    if wanted not in offered:
        raise ValueError(f"this folder runs on {', '.join(offered)}, and not on {wanted}")
    return wanted


def _is_installed(backend: str) -> bool:
    return find_spec("onnxruntime" if backend == "onnx" else backend) is not None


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
    """Read a folder's model.safetensors.

    Args:
        folder: The policy's folder, by default the one that this file is in.

    Returns:
        The NumPy arrays, by name. bfloat16 is converted to float32.

    Raises:
        ValueError: If the file fails its checksum, or has a dtype that NumPy lacks.
        OSError: If the file cannot be read.
    """
    return _load_arrays(folder, "model.safetensors")


def _load_arrays(folder: Any, file_name: str) -> Values:
    data = bytearray(_read(folder, file_name))  # not bytes, so that the arrays can be written to
    if _fails_checksum(data):
        raise ValueError(f"{os.path.join(folder, file_name)} is damaged: it fails its CRC-32 check")
    header_end = _HEADER_START + int.from_bytes(data[:_HEADER_START], "little")
    header = json.loads(data[_HEADER_START:header_end])
    header.pop("__metadata__", None)
    return {name: _read_array(data, header_end, entry) for name, entry in header.items()}


def _fails_checksum(data: bytearray) -> bool:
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
    """A policy that maps observations to actions, and keeps any recurrent state between steps.

    Create one with load().

    Attributes:
        observation_space: The environment's observation space, as text.
        action_space: The environment's action space, as text.
        backend: The name of the back end.
        network: The network given to load(), or the nn.Module of the torch back end, or else None.
        weights: The network's weights as NumPy arrays, by name.
        spec: The contents of policy.json.
    """

    def __init__(self, folder: Any, spec: Json, backend: str, network: Any, seed: Any) -> None:
        self.spec = spec
        self.backend = backend
        self.network = network
        self.observation_space = spec["observation_space"]
        self.action_space = spec["action_space"]
        self._brings_network = network is not None
        if isinstance(folder, _Contents):
            self._contents = folder
        else:
            self._contents = _read_contents(folder, spec, None if self._brings_network else backend)
        self._arrays = self._contents.arrays
        self.weights = {name: self._arrays[name] for name in spec["weights"]}
        self._observation_leaves = _leaves(spec["observation"])
        self._state: Values = {}  # empty until the first step after a reset
        self._sampler = _Sampler(seed)
        self._execute = _execute_quietly if "origin" in spec else _execute

        operations = dict(NUMPY, normal=self._sampler.normal, categorical=self._sampler.categorical)
        plans = {stage: _plan(nodes, operations) for stage, nodes in spec["stages"].items()}
        if network is not None:
            plans["network"] = self._plan_own_network(network)
        elif backend == "torch":
            self.network = _torch_network(spec, self._contents)
            plans["network"] = _plan_torch_network(self.network, spec["network"])

        if backend == "onnx" and network is None:
            # The ONNX graph is the whole greedy policy. Sampling continues from its dist_inputs.
            up_to_dist_inputs = _plan_onnx(self._contents.program, spec)
            self._greedy_plan = up_to_dist_inputs
        else:
            up_to_dist_inputs = plans["preprocess"] + plans["network"]
            self._greedy_plan = up_to_dist_inputs + plans["greedy"] + plans["finish"]
        self._sample_plan = up_to_dist_inputs + plans["sample"] + plans["finish"]

    def __getstate__(self) -> Json:
        """Return the data to rebuild the policy from, since plans and sessions don't pickle."""
        is_tunable = hasattr(self.network, "state_dict")
        return {
            "made_from": (self._contents, self.spec, self.backend),
            "own_network": self.network if self._brings_network else None,
            "tuned": _copy_of_weights(self.network) if is_tunable else None,
            "sampler": vars(self._sampler),
            "state": self._state,
        }

    def __setstate__(self, saved: Json) -> None:
        contents, spec, backend = saved["made_from"]
        Policy.__init__(self, contents, spec, backend, saved["own_network"], seed=None)
        if saved["tuned"]:
            self.network.load_state_dict(saved["tuned"])
        vars(self._sampler).update(saved["sampler"])
        self._state = dict(saved["state"])

    @cached_property
    def module(self) -> Any:
        """The whole greedy policy as one nn.Module, from the observation to the action.

        Call it as module(obs, state=None, reward=0.0, mask=None), on one observation or a batch. It
        returns the action, or (action, next state) for a recurrent policy. A network that is in
        policy.pt2 needs load(backend="torch").

        Raises:
            ImportError: If torch is not installed.
        """
        network = self.network
        if network is None:
            if self.spec["exported"]:
                raise ValueError('this network is in policy.pt2: load it with backend="torch"')
            network = _torch_network(self.spec, self._contents)
        return _torch_policy(self.spec, self._arrays, network, self._brings_network)

    def initial_state(self, batch_size: int | None = None) -> Values:
        """Return the recurrent state that an episode starts with.

        Args:
            batch_size: The number of environments for step_batch(), or None for step().

        Returns:
            Arrays of zeros, by name. The dict is empty if the policy has no state.
        """
        batch_shape = [] if batch_size is None else [batch_size]
        states = self.spec["state"]
        return {
            entry["name"]: np.zeros(batch_shape + entry["shape"], entry["dtype"])
            for entry in states
        }

    def reset(self, finished: Any = None) -> None:
        """Clear the policy's internal state, at the start of an episode.

        Args:
            finished: For a batch, a mask or the indexes of the environments whose episodes ended.
                The default resets all of them, and lets the batch size change.

        Raises:
            IndexError: If `finished` doesn't fit the batch of a recurrent policy.
        """
        if finished is None:
            self._state = {}
            return
        for name, array in self._state.items():
            if _is_numeric_mask(finished, len(array)):
                finished = np.asarray(finished, bool)
            cleared = array.copy()  # the caller may hold this array, as part of the last action
            cleared[finished] = 0
            self._state[name] = cleared

    def act(self, obs: Any, reward: float = 0.0, explore: bool = False, mask: Any = None) -> Any:
        """Return the action for one observation, and advance the policy's internal state.

        Args:
            obs: The observation, as the environment returns it.
            reward: The reward that came with `obs`. Only some recurrent policies use it.
            explore: Whether to sample the action, instead of taking the greedy one.
            mask: True for each allowed action, for a policy that was trained with a mask. Without
                it, such a policy warns and allows every action.

        Returns:
            The action, as env.step takes it.

        Raises:
            ValueError: If `obs` has the wrong structure or shape, a NaN or an invalid discrete
                value; if `mask` has the wrong size or the policy takes none; if the policy uses
                `reward` and it is NaN; or if the network outputs NaN or the wrong shape.
        """
        values = self._run(obs, reward, explore, mask, is_batch=False)
        return _assemble(self.spec["action"], values, _ONLY_ROW)

    def step(
        self,
        obs: Any,
        reward: float = 0.0,
        explore: bool = False,
        mask: Any = None,
        state: Any = _KEPT,
    ) -> Step:
        """Act like act(), but also return the network's outputs and the next state.

        Args:
            obs: As for act().
            reward: As for act().
            explore: As for act().
            mask: As for act().
            state: The previous Step's `state`, or None to start an episode. With either, the
                policy's internal state is neither read nor changed, so that many clients and
                threads can share the policy. By default the internal state is used.

        Returns:
            A Step, with `action`, `dist_inputs`, `value` and `state`.

        Raises:
            ValueError: As for act(), or if `state` has the wrong keys or shapes.
        """
        values = self._run(obs, reward, explore, mask, is_batch=False, state=state)
        return self._make_step(values, _ONLY_ROW)

    def act_batch(
        self, obs: Any, reward: Any = 0.0, explore: bool = False, mask: Any = None
    ) -> Any:
        """Return the actions for a vector environment, and advance the policy's internal state.

        Args:
            obs: The observations. Each array has a row for each environment.
            reward: One reward for each environment, or one number for all.
            explore: Whether to sample the actions, instead of taking the greedy ones.
            mask: As for act(), with a row for each environment.

        Returns:
            The actions. Each array has a row for each environment.

        Raises:
            ValueError: As for act(), or if a recurrent policy's batch size changes without a
                reset().
        """
        return self.step_batch(obs, reward, explore, mask).action

    def step_batch(
        self,
        obs: Any,
        reward: Any = 0.0,
        explore: bool = False,
        mask: Any = None,
        state: Any = _KEPT,
    ) -> Step:
        """Act like act_batch(), but also return the network's outputs and the next state.

        Args:
            obs: As for act_batch().
            reward: As for act_batch().
            explore: As for act_batch().
            mask: As for act_batch().
            state: As for step(), with a row for each environment.

        Returns:
            A Step in which each array has a row for each environment.

        Raises:
            ValueError: As for act_batch(), or if `state` has the wrong keys or shapes.
        """
        values = self._run(obs, reward, explore, mask, is_batch=True, state=state)
        return self._make_step(values, _ALL_ROWS)

    def _make_step(self, values: Values, rows: Any) -> Step:
        action = _assemble(self.spec["action"], values, rows)
        dist_inputs = values[self.spec["dist_inputs"]][rows]
        value = values.get(self.spec["value"])
        step = Step(action, dist_inputs, None if value is None else value[rows])
        step.state = {entry["name"]: values[entry["next"]][rows] for entry in self.spec["state"]}
        return step

    def _run(
        self, obs: Any, reward: Any, explore: bool, mask: Any, is_batch: bool, state: Any = _KEPT
    ) -> Values:
        """Run the policy once, and return every value by name."""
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
            if self.spec["uses_reward"] and np.isnan(values["reward"]).any():
                raise ValueError("the reward is NaN or None: pass 0.0 at an episode's first step")
            if state is _KEPT:
                values.update(self._kept_state(batch_size or 0))
            else:
                values.update(self._given_state(state, batch_size or 0, is_batch))

        self._execute(self._sample_plan if explore else self._greedy_plan, values)
        if np.isnan(values[self.spec["dist_inputs"]]).any():
            raise ValueError("gives NaN for this observation: look for an infinite value in it")
        if state is _KEPT:
            for entry in self.spec["state"]:
                self._state[entry["name"]] = values[entry["next"]]
        return values

    def _checked_mask(self, mask: Any, batch_size: int) -> Any:
        """Validate the action mask, and return it as booleans with a row for each observation."""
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

    def _kept_state(self, batch_size: int) -> Values:
        """Return the policy's internal state, which is all zeros after a reset."""
        if not self._state:
            return self.initial_state(batch_size)
        previous_size = len(next(iter(self._state.values())))
        if previous_size != batch_size:
            raise ValueError(
                f"the batch went from {previous_size} to {batch_size}: call reset() first"
            )
        return self._state

    def _given_state(self, state: Any, batch_size: int, is_batch: bool) -> Values:
        """Return a caller's state as arrays with a batch axis. It may have been through JSON."""
        initial = self.initial_state(batch_size)
        if state is None:
            return initial
        if not isinstance(state, dict) or state.keys() != initial.keys():
            raise ValueError(f"expected a step's state, which is a dict of {[*initial]}")
        checked = {}
        for name, zeros in initial.items():
            array = np.asarray(state[name], zeros.dtype)
            expected = zeros.shape if is_batch else zeros.shape[1:]
            if array.shape != expected:
                raise ValueError(f"expected {name} of the shape {expected}, not {array.shape}")
            checked[name] = array.reshape(zeros.shape)
        return checked

    def _explain(self, error: Exception, path: tuple[Any, ...], is_batch: bool) -> str:
        """Return an error message for the part of an observation at `path`."""
        expected = "a batch of observations" if is_batch else "one observation"
        part = "obs" + "".join(f"[{key!r}]" for key in path)
        cause = "it is missing" if isinstance(error, LookupError) else error
        return f"expected {expected} from {self.observation_space}; for {part}, {cause}"

    def _plan_own_network(self, network: Any) -> list[_Instruction]:
        """Plan the user's network, which takes preprocessed observations and gives dist_inputs."""
        ports = self.spec["network"]
        if ports["observation"] is None:
            raise ValueError("this network has state: to bring yours, extract with --weights-only")
        is_torch_module = hasattr(network, "load_state_dict")
        if is_torch_module:
            _fill_module(network, self.weights)

        def call_nested(*inputs: Any) -> Any:
            inputs_by_name = dict(zip(ports["inputs"], inputs))
            return network(_assemble(ports["observation"], inputs_by_name, _ALL_ROWS))

        def run(*inputs: Any) -> Any:
            if is_torch_module:
                dist_inputs = _call_with_tensors(call_nested, inputs, device_of=network)[0]
            else:
                dist_inputs = call_nested(*inputs)
            shape = np.shape(dist_inputs)
            if shape != (len(inputs[0]), ports["width"]):
                expected = f"(batch, {ports['width']}) for {self.action_space}"
                raise ValueError(f"the network gave the shape {shape}, not {expected}")
            return np.asarray(dist_inputs, np.float32)

        return [_Instruction(run, _getter(ports["inputs"]), self.spec["dist_inputs"])]


def _is_numeric_mask(finished: Any, batch_size: int) -> bool:
    """Return whether `finished` is a mask of 0s and 1s, rather than a list of indexes.

    Indexes are never floats, and don't repeat as the 0 in [0, 0, 1] does.
    """
    array = np.asarray(finished)
    if array.shape != (batch_size,) or not np.isin(array, (0, 1)).all():
        return False
    return array.dtype.kind == "f" or len(np.unique(array)) < batch_size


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
    """Validate one part of an observation against `leaf`, and return it with a batch axis."""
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
    elif np.isnan(array).any():  # None has been converted to NaN too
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
    """Run a plan without NumPy's floating-point warnings.

    A custom network may overflow in a branch that it then discards, and torch doesn't warn.
    """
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

_CACHED_NUMBERS = 1 << 17  # about as many as stay in the processor's cache
# erf(x) is within 2e-7 of tanh(x * p(x * x)), where p has these coefficients, the highest first.
_ERF_POLYNOMIAL = (
    *(3.1607924e-09, 8.647009e-08, -5.3623794e-06, 8.7156218e-05),
    *(-0.00062045094, -0.00018965643, 0.10276774, 1.1283794),
)


def _linear(x: Any, weight: Any, bias: Any = None, transposed: bool = False) -> Any:
    """Apply a weight of [out, in], or of [in, out] if it is `transposed`."""
    matrix = weight if transposed else weight.T
    result = (x if x.ndim == 2 else x.reshape(-1, x.shape[-1])).dot(matrix)  # one call of BLAS
    if bias is not None:
        result += bias
    return result if x.ndim == 2 else result.reshape(*x.shape[:-1], matrix.shape[1])


def _conv(images: Any, weight: Any, bias: Any = 0, *, stride: Any, pads: Any) -> Any:
    """Convolve images of [batch, channels, height, width] with a weight of [out, in, *kernel]."""
    padded = _pad_or_crop(images, pads) if any(pads) else images
    filters, channels, *kernel = weight.shape
    rows, columns = (np.subtract(padded.shape[2:], kernel) // stride + 1).tolist()
    matrix = weight.transpose(2, 3, 1, 0).reshape(-1, filters)
    result = np.empty((len(images), rows, columns, filters), np.result_type(images, weight))
    count = max(1, _CACHED_NUMBERS // (rows * columns * len(matrix)))
    for first in range(0, len(images), count):
        # With the channels last, each line of a window is one run of numbers.
        part = np.ascontiguousarray(padded[first : first + count].transpose(0, 2, 3, 1))
        image, line, pixel, number = part.strides
        # NumPy has had a function for such windows only since 1.20, which some robots lack.
        windows = np.lib.stride_tricks.as_strided(
            part,
            shape=(len(part), rows, columns, *kernel, channels),
            strides=(image, line * stride[0], pixel * stride[1], line, pixel, number),
        )
        sums = windows.reshape(-1, len(matrix)).dot(matrix).reshape(-1, rows, columns, filters)
        np.add(sums, bias, out=result[first : first + count])
    return result.transpose(0, 3, 1, 2)


def _pad_or_crop(images: Any, pads: Any) -> Any:
    """Add zeros at the top, left, bottom and right. A negative amount crops that side instead."""
    top, left, bottom, right = pads
    height, width = images.shape[2:]
    rows = slice(max(-top, 0), height + min(bottom, 0))
    columns = slice(max(-left, 0), width + min(right, 0))
    amounts = [(0, 0), (0, 0), (top, bottom), (left, right)]
    return np.pad(images[:, :, rows, columns], np.maximum(amounts, 0), "constant")


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred / np.sqrt(variance + eps) * weight + bias


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _erf(x: Any) -> Any:
    """NumPy has no erf, and this file needs nothing else."""
    bounded = x.astype(np.float32, copy=False).clip(-4, 4)  # beyond which it rounds to 1
    squares = bounded * bounded
    total = squares * _ERF_POLYNOMIAL[0]
    for coefficient in _ERF_POLYNOMIAL[1:-1]:
        total += coefficient
        total *= squares
    total += _ERF_POLYNOMIAL[-1]
    total *= bounded
    return np.tanh(total)


def _one_hot(x: Any, sizes: list[int]) -> Any:
    """One-hot encode column i of `x` with sizes[i] classes, and concatenate the results."""
    choices = np.concatenate([np.arange(size) for size in sizes])
    is_chosen = np.repeat(x, sizes, axis=1) == choices
    return is_chosen.astype(np.float32)


def _log(x: Any) -> Any:
    with np.errstate(divide="ignore"):  # an action mask has zeros on purpose
        return np.log(x)


class _Sampler:
    """The operations that sample, which share one generator."""

    def __init__(self, seed: Any) -> None:
        self.seed = seed

    @cached_property
    def generator(self) -> Any:  # made on first use, since importing np.random takes time
        return np.random.default_rng(self.seed)

    def normal(self, like: Any) -> Any:
        return self.generator.standard_normal(like.shape, np.float32)

    def categorical(self, logits: Any) -> Any:
        """Sample from the softmax of the logits, by the Gumbel-max trick."""
        return (logits + self.generator.gumbel(size=logits.shape)).argmax(-1)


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
    "erf": _erf,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),  # this form cannot overflow
    "softplus": lambda x: np.logaddexp(x, 0),
    # The rest are for custom networks, in which booleans and indexes are float32 too.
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


# The torch backend. act() runs only the network stage on it, and `module` runs every stage.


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

    def one_hot(x: Any, sizes: list[int]) -> Any:
        choices = [torch.arange(size, device=x.device) for size in sizes]
        columns = [x[:, index : index + 1] == choice for index, choice in enumerate(choices)]
        return torch.cat(columns, -1).float()

    return {
        **COMMON,
        "linear": linear,
        "conv": conv,
        "layer_norm": layer_norm,
        "softmax": lambda x: x.softmax(-1),
        "one_hot": one_hot,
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


def _torch_network(spec: Json, contents: _Contents) -> Any:
    """Return the network as an nn.Module with the checkpoint's names, which can be fine-tuned."""
    import torch

    if spec["exported"]:
        return torch.export.load(io.BytesIO(contents.program)).module()

    nodes, ports = spec["stages"]["network"], spec["network"]
    plan = _plan(nodes, _torch_operations())

    class Network(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *inputs: Any) -> Any:
            values = dict([*self.named_parameters(), *self.named_buffers()])
            values.update(zip(ports["inputs"], inputs))
            _execute(plan, values)
            outputs = tuple(values[name] for name in ports["outputs"])
            return outputs if len(outputs) > 1 else outputs[0]

    network = Network()
    weight_names = set(spec["weights"])
    names_read = [name for node in nodes for name in node["in"]]
    for name in dict.fromkeys(names_read):  # each once, in order
        if name in contents.arrays:
            _register(network, name, contents.arrays[name], is_trained=name in weight_names)
    return network


def _torch_policy(spec: Json, arrays: Values, network: Any, takes_nested: bool) -> Any:
    """Wrap a network in an nn.Module that runs the other stages too.

    `takes_nested` is true for the user's own network, which takes the observation nested.
    """
    import torch

    stages, ports = spec["stages"], spec["network"]
    before, after = stages["preprocess"], stages["greedy"] + stages["finish"]
    plan_before, plan_after = (_plan(nodes, _torch_operations()) for nodes in (before, after))
    names_read = {name for node in before + after for name in node["in"]}
    buffers = {name: f"constant{n}" for n, name in enumerate(arrays) if name in names_read}

    class WholePolicy(torch.nn.Module):  # type: ignore[misc]
        def forward(self, obs: Any, state: Any = None, reward: Any = 0.0, mask: Any = None) -> Any:
            """Return the action or, if the policy has a state, the action and the next state."""
            values, rows = _tensor_inputs(spec, obs, state, reward, mask)
            values.update({name: getattr(self, buffer) for name, buffer in buffers.items()})
            _execute(plan_before, values)
            if takes_nested:
                results = self.network(_assemble(ports["observation"], values, _ALL_ROWS))
            else:
                results = self.network(*(values[name] for name in ports["inputs"]))
            results = results if isinstance(results, tuple) else (results,)
            values.update(zip(ports["outputs"], results))
            _execute(plan_after, values)

            action = _assemble(spec["action"], values, rows)
            next_state = {entry["name"]: values[entry["next"]][rows] for entry in spec["state"]}
            return (action, next_state) if next_state else action

        def train(self, mode: bool = True) -> Any:
            return self if spec["exported"] else super().train(mode)  # an exported module raises

        def __repr__(self) -> str:
            layers = spec.get("layers") or str(self.network).splitlines()
            lines = [f"observation: {spec['observation_space']}", *layers]
            lines.append(f"action: {spec['action_space']}")
            return "Policy(\n" + "".join(f"  {line}\n" for line in lines) + ")"

    module = WholePolicy()
    module.network = network
    for name, buffer in buffers.items():
        module.register_buffer(buffer, torch.tensor(arrays[name]), persistent=False)
    return module


def _tensor_inputs(spec: Json, obs: Any, state: Any, reward: Any, mask: Any) -> tuple[Values, Any]:
    """Return a step's inputs as tensors with a batch axis, and the rows that the caller gets."""
    import torch

    values = {}
    for path, leaf in _leaves(spec["observation"]):
        tensor = torch.as_tensor(_part_at(obs, path), dtype=getattr(torch, leaf["dtype"]))
        is_batch = tensor.ndim > len(leaf["shape"])
        batch = tensor if is_batch else tensor[None]
        if "other_layout" in leaf and batch.ndim == 4 and list(batch.shape[1:]) != leaf["shape"]:
            batch = batch.permute(0, *(axis + 1 for axis in leaf["other_layout"]))
        if list(batch.shape[1:]) != leaf["shape"]:
            expected = spec["observation_space"]
            raise ValueError(f"expected {expected}, and not the shape {tuple(tensor.shape)}")
        values[leaf["name"]] = batch

    def to_batch(given: Any, entry: Json) -> Any:
        tensor = torch.as_tensor(given, dtype=getattr(torch, entry["dtype"]), device=batch.device)
        return tensor.expand(batch.shape[0], *entry["shape"])

    if spec["uses_reward"]:
        values["reward"] = to_batch(reward, {"shape": [], "dtype": "float32"})
    if "mask" in spec:
        values["mask"] = to_batch(True if mask is None else mask, spec["mask"])
    for entry in spec["state"]:
        values[entry["name"]] = to_batch(0 if state is None else state[entry["name"]], entry)
    return values, _ALL_ROWS if is_batch else _ONLY_ROW


def _copy_of_weights(module: Any) -> Values:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def _register(network: Any, name: str, array: Any, is_trained: bool) -> None:
    """Register an array in a module under a dotted name, creating any missing submodules."""
    import torch

    *module_names, attribute = name.split(".")
    owner = network
    for module_name in module_names:
        if module_name not in owner._modules:
            owner.add_module(module_name, torch.nn.Module())
        owner = owner._modules[module_name]
    if is_trained:
        owner.register_parameter(attribute, torch.nn.Parameter(torch.tensor(array)))
    else:
        owner.register_buffer(attribute, torch.tensor(array), persistent=False)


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


def _plan_onnx(graph: bytes, spec: Json) -> list[_Instruction]:
    """Plan one run of policy.onnx, whose outputs get the names that they have in policy.json."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its threads would otherwise keep a core busy between the steps of a control loop.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # NumPy and torch obey this variable, and onnxruntime doesn't.
    threads = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if threads.isdecimal():
        options.intra_op_num_threads = min(int(threads), os.cpu_count() or 1)
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    inputs = [port.name for port in session.get_inputs()]
    outputs = [spec["onnx_outputs"][port.name] for port in session.get_outputs()]
    # A graph that was written without float64 takes float32 in its place.
    float32_inputs = [port.name for port in session.get_inputs() if port.type == "tensor(float)"]

    def run(*arrays: Any) -> Any:
        feed = dict(zip(inputs, arrays))
        for name in float32_inputs:
            feed[name] = feed[name].astype(np.float32, copy=False)
        return session.run(None, feed)

    return _plan_call(run, inputs, outputs)


# Example steps. Each of their arrays has a step axis and then an episode axis.

_TOLERANCE = 1e-4
_LARGEST_UNMASKED = 1e6  # larger logits come from a mask, and don't count toward the scale


def _play(policy: Policy, inputs: Values) -> Values:
    """Run episodes from their start, and return the dist_inputs and each array of the actions."""
    results: dict[str, list[Any]] = {"dist_inputs": []}
    state = None
    for number in range(len(inputs["reward"])):
        obs = _assemble(policy.spec["observation"], inputs, number)
        mask = inputs["mask"][number] if "mask" in inputs else None
        step = policy.step_batch(obs, inputs["reward"][number], mask=mask, state=state)
        state = step.state
        results["dist_inputs"].append(step.dist_inputs)
        for path, _ in _leaves(policy.spec["action"]):
            name = "action" + "".join(f"[{key!a}]" for key in path)
            results.setdefault(name, []).append(_part_at(step.action, path))
    return {name: np.stack(arrays) for name, arrays in results.items()}


def _mismatch(policy: Policy, examples: Values) -> str | None:
    """Replay the examples; describe any difference beyond rounding, or return None."""
    for name, actual in _play(policy, examples).items():
        expected = examples[name].astype(np.float64)
        magnitudes = np.abs(np.nan_to_num(expected))
        # Rounding error scales with the largest values, even in the small ones.
        scale = 1 + magnitudes[magnitudes < _LARGEST_UNMASKED].max(initial=0)
        if not np.allclose(actual, expected, _TOLERANCE, _TOLERANCE * scale, equal_nan=True):
            return f"its {name} is off by {np.abs(actual - expected).max():.3g}"
    return None


def _check(folder: Any) -> list[tuple[bool, str]]:
    """Replay a folder's examples, and return (passed, message) for each back end."""
    backends = json.loads(_read(folder, "policy.json")).get("backends", [])
    if not os.path.exists(os.path.join(folder, _EXAMPLES)):
        return [(False, f"nothing was checked, since there is no {_EXAMPLES}")]
    examples = _load_arrays(folder, _EXAMPLES)
    results = []
    for backend in backends:
        if not _is_installed(backend):
            results.append((True, f"{backend}: not installed"))
            continue
        try:
            problem = _mismatch(load(folder, backend), examples)
        except Exception as error:  # report whatever a broken installation raises
            problem = f"{type(error).__name__}: {error}"
        success = f"ok, {len(examples['reward'])} steps"
        results.append((not problem, f"{backend}: {f'FAILED, {problem}' if problem else success}"))
    return results


def _main() -> int:
    # The folder of a policy named "random" must not shadow that module.
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != HERE]
    all_passed = True
    for sub_folder in _sub_folders(HERE).values() or [""]:
        try:
            results = _check(os.path.join(HERE, sub_folder))
        except (OSError, ValueError) as error:
            results = [(False, f"FAILED, {error}")]
        for has_passed, line in results:
            print(f"{sub_folder} {line}".strip())
            all_passed = all_passed and has_passed
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(_main())
