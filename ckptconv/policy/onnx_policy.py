"""An ONNX file that any program wrote, run as a policy: one observation in, one action out.

Its other inputs are its recurrent state, which starts at zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckptconv import extras, limits
from ckptconv.core.arrays import Array
from ckptconv.core.model import Model, Provenance
from ckptconv.core.policy_spec import PolicySpec, Preprocessor
from ckptconv.core.spaces import Space
from ckptconv.errors import UnsupportedError, format_names
from ckptconv.policy.deployable import Deployable, Exported
from ckptconv.policy.folder.manifest import NetworkIo
from ckptconv.policy.lowering.actions import Distribution, Outputs
from ckptconv.policy.lowering.context import Builder, Lowering
from ckptconv.policy.lowering.lower import begin_graph, finish_graph
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.program import PolicyProgram
from ckptconv.policy.runtime import policy as runtime

_LOG_SEVERITY_FATAL = 4
_ACTION_NAMES = ("actions", "action")
_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(float16)": "float16"}
_AS_GIVEN = Distribution("deterministic", integer_box_is_discrete=False)
_LOWERING = Lowering(
    algorithms=("ONNX",),
    distribution=lambda algorithm, settings: _AS_GIVEN,
    lower=lambda context: Outputs(context.observation.require_single_array()),
    unused_weights=(),
    scale=lambda context, action, box: context.graph.cast(action, box.dtype),
    builder=Builder(""),
    flattens_by_default=False,
)


@dataclass(frozen=True)
class _Session:
    """A graph in onnxruntime, and the ports that make it a policy."""

    label: str
    session: Any
    inputs: list[Any]  # the observation, and then the states
    outputs: list[str]  # the action, and then the next states

    def run_row(self, row: Sequence[Array]) -> list[Array]:
        feed = {}
        for port, array in zip(self.inputs, row, strict=True):
            feed[port.name] = array.reshape(_get_shape(port)).astype(_DTYPES[port.type])
        try:
            return list(self.session.run(self.outputs, feed))
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise _make_error(self.label, describe_failure(error)) from None

    def __call__(self, *batches: Array) -> list[Array]:
        """Run one row at a time, since exporters fix the batch at 1."""
        rows = [self.run_row(row) for row in zip(*batches, strict=True)]
        return [np.stack(arrays).reshape(len(rows), -1) for arrays in zip(*rows, strict=True)]


class OnnxPolicy(runtime.Policy):
    """The runtime's policy, with a network that also takes and gives the state."""

    def _plan_own_network(self, network: Any) -> list[Any]:
        ports = self.spec["network"]
        return runtime._plan_call(network, ports["inputs"], ports["outputs"])


def load(graph: bytes, label: str) -> tuple[PolicyProgram, runtime.Policy]:
    """Load a graph, or raise UnsupportedError unless its inputs and outputs are a policy's."""
    onnxruntime = import_runtime(f"running {label}")
    try:
        loaded = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    except Exception as error:  # as above
        raise _make_error(label, describe_failure(error)) from None
    session = _Session(label, loaded, *_match_ports(loaded, label))
    program = _make_program(session)
    contents = runtime._Contents(program.arrays)
    return program, OnnxPolicy(contents, program.spec, "numpy", network=session, seed=0)


def import_runtime(purpose: str) -> Any:
    """Import onnxruntime and silence its log, since we report its errors ourselves."""
    onnxruntime = extras.require("onnxruntime", "onnx", purpose)
    onnxruntime.set_default_logger_severity(_LOG_SEVERITY_FATAL)
    return onnxruntime


def describe_failure(error: Exception) -> str:
    return f"onnxruntime cannot run it ({' '.join(str(error).split())[:200].rstrip('.')})"


def _match_ports(session: Any, label: str) -> tuple[list[Any], list[str]]:
    """Return the inputs with the observation first, and the names of the matching outputs."""
    inputs, names = session.get_inputs(), [port.name for port in session.get_outputs()]
    next_by_state = _pair_states([port.name for port in inputs], names)
    others = [name for name in names if name not in next_by_state.values()]
    observations = [port for port in inputs if port.name not in next_by_state]
    if len(observations) != 1 or not others or any(port.type not in _DTYPES for port in inputs):
        listed = format_names([port.name for port in inputs], 6)
        expected = "one observation of floats, and states such as h_in for h_out"
        raise _make_error(label, f"its inputs ({listed}) are not {expected}")
    for port in inputs:
        limits.check(label, "numbers in a value", math.prod(_get_shape(port)), limits.POLICY_VALUE)
    states = [port for port in inputs if port.name in next_by_state]
    action = next((name for name in _ACTION_NAMES if name in others), others[0])
    return [*observations, *states], [action, *next_by_state.values()]


def _pair_states(inputs: list[str], outputs: list[str]) -> dict[str, str]:
    """Map each input that is a state to the output that is named like its next value."""
    next_by_state: dict[str, str] = {}
    for name in inputs:
        stem = name.removesuffix("_in").removeprefix("in_")
        for guess in (f"{stem}_out", f"out_{stem}", f"next_{stem}", f"new_{stem}", f"{stem}_next"):
            if guess in outputs:
                next_by_state.setdefault(name, guess)
    return next_by_state


def _get_shape(port: Any) -> tuple[int, ...]:
    """Return an input's shape for a batch of one."""
    return tuple(size if isinstance(size, int) and size > 0 else 1 for size in port.shape)


def _take_first_step(session: _Session) -> tuple[Array, list[int]]:
    """Run the graph on zeros. Return its action, and the size of each state."""
    shapes = [_get_shape(port) for port in session.inputs]
    action, *next_states = session.run_row([np.zeros(shape) for shape in shapes])
    sizes = [math.prod(shape) for shape in shapes[1:]]
    if not isinstance(action, np.ndarray) or action.dtype.kind not in "iuf" or not action.size:
        name = session.outputs[0][:100]
        raise _make_error(session.label, f"its {name} is not an array of numbers")
    if [np.size(state) for state in next_states] != sizes:
        raise _make_error(session.label, "its states change their size from one step to the next")
    return action, sizes


def _make_program(session: _Session) -> PolicyProgram:
    action, sizes = _take_first_step(session)
    shape = _get_shape(session.inputs[0])
    if len(shape) > 1 and shape[0] == 1:  # a batch, which the spaces don't have
        shape = shape[1:]
        action = action.squeeze(0) if action.shape[:1] == (1,) else action
    preprocessor = Preprocessor(_make_box(shape, _DTYPES[session.inputs[0].type]))
    action_space = _make_box(action.shape, action.dtype.name)
    settings = Settings(PolicySpec(_LOWERING, "ONNX", action_space, {None: preprocessor}), {})
    context = begin_graph(Model({}, session.label), preprocessor, settings, is_external=True)

    graph = context.graph
    states = [graph.new_state(f"network{index}", (size,)) for index, size in enumerate(sizes)]
    outputs = [graph.new_value((size,)) for size in (action.size, *sizes)]
    graph.state.update(zip(states, outputs[1:], strict=True))
    network_io = NetworkIo([*context.observation.values.values(), *states], outputs)
    policy_graph = finish_graph(context, Outputs(outputs[0], _AS_GIVEN))
    policy = Deployable(policy_graph, session.label, Exported(network_io, b"", None))
    return replace(policy.as_program(Provenance("onnx", None)), files={})


def _make_box(shape: tuple[int, ...], dtype: str) -> Space:
    limit = np.full(shape, np.inf)
    return Space("Box", shape=shape, dtype=dtype, low=-limit, high=limit)


def _make_error(label: str, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} cannot be run as a policy: {why}. "
        "Export the policy again, or pass its checkpoint."
    )
