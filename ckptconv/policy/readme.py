"""The README.md of a policy folder."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

from ckptconv.core.model import Provenance
from ckptconv.core.tensor import Tensor
from ckptconv.formats.markdown import code, front_matter, table
from ckptconv.policy.deployable import Origin
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering.lower import Lowered
from ckptconv.policy.lowering.settings import Setting
from ckptconv.policy.manifest import Ports, onnx_inputs, onnx_outputs

_LOOP = """```python
from policy import load

{load}
obs, info = env.reset()
policy.reset()
reward, done = 0.0, False
while not done:
    obs, reward, terminated, truncated, info = env.step(policy.act({arguments}))
    done = terminated or truncated
```

`act(obs, explore=True)` samples from the policy's distribution, and `load(seed=0)` makes that
repeatable. `step(obs)` also gives `dist_inputs`. For a vector environment use `act_batch(obs)`,
and `reset(finished)` for the episodes that ended.
"""
_OWN_NETWORK = """\
The network was custom code, which was not run. Write it again as a plain module with the
tensors below: `load` fills it strictly. It takes {inputs} and returns
`dist_inputs` of the shape `[batch, {width}]`. A function on NumPy arrays works too, with the
arrays from `load_weights()`, and suits TensorFlow's names and layouts better.
"""
_FROM_THE_USERS_FILE = """\
The network was built from these files, none of whose code is in this folder. The weights loaded
strictly, but that doesn't prove that the files are the revision that trained them: another
activation or constant leaves no trace in the weights.
"""
_WEIGHTS_EXAMPLE = """```python
from policy import load_weights

arrays = load_weights()
```
"""
_BACKEND_NEEDS = {"numpy": "NumPy", "torch": "torch", "onnx": "onnxruntime"}
_UNLISTED_OPS = ("reshape", "slice")  # they only move values about


class _LayerRow(NamedTuple):
    """A node with weights, and the operations that follow it up to the next such node."""

    op: str
    weight: Value
    followed_by: list[str]


def for_weights(tensors: Mapping[str, Tensor], provenance: Provenance, why: str) -> str:
    """Return the README of a folder that holds weights alone. `why` says why they cannot act."""
    sections = [
        _heading("Policy weights", provenance, facts={}),
        f"These weights cannot act by themselves: {code(why)}.\n",
        _WEIGHTS_EXAMPLE,
        _tensor_table(tensors),
    ]
    return "\n".join(sections)


def for_policy(
    lowered: Lowered,
    ports: Ports,
    backends: list[str],
    provenance: Provenance,
    origin: Origin | None,
) -> str:
    """Return the README of a policy. With no `backends`, the user has to bring the network."""
    title = f"{lowered.algorithm or 'Custom'} policy"
    sections = [
        _heading(title, provenance, _facts(lowered)),
        _run_section(backends, takes_a_mask=lowered.graph.mask is not None),
        _network_section(lowered, ports, backends),
    ]
    if origin and origin.files:
        rows = [(code(name), code(digest)) for name, digest in origin.files.items()]
        sections.append(f"## Source\n\n{_FROM_THE_USERS_FILE}\n{table(['file', 'SHA-256'], rows)}")
    if "onnx" in backends:
        sections.append(_onnx_section(lowered, ports))
    sections.append(_settings_section(lowered.settings))
    return "\n".join(sections)


def _heading(title: str, provenance: Provenance, facts: Mapping[str, object]) -> str:
    """Return the front matter, the title, and a table of `facts` and of the provenance."""
    all_facts = {**facts, **provenance.as_dict()}
    rows = [(key, code(value)) for key, value in all_facts.items()]
    tags = ["ckptconv", "reinforcement-learning", provenance.format]
    return f"{front_matter('ckptconv', tags)}\n# {title}\n\n{table(['fact', 'value'], rows)}"


def _facts(lowered: Lowered) -> dict[str, object]:
    facts: dict[str, object] = {
        "observations": lowered.observation.original,
        "actions": lowered.actions,
    }
    if any(leaf.kind == "Box" for _, leaf in lowered.actions.leaves()):
        facts["distribution"] = lowered.outputs.distribution
    return facts


def _run_section(backends: list[str], takes_a_mask: bool) -> str:
    if backends:
        needs = ", or ".join(_BACKEND_NEEDS[backend] for backend in backends)
        load = "policy = load()"
    else:
        needs = "NumPy and your own network"
        load = "policy = load(network=MyNet())"
    alternatives = [f'backend="{backend}"' for backend in backends[1:]]
    if alternatives:
        load += f"  # or {' or '.join(alternatives)}"
    arguments = "obs, mask=env.unwrapped.action_masks()" if takes_a_mask else "obs, reward"
    loop = _LOOP.format(load=load, arguments=arguments)
    return f"## Run it\n\nIt needs {needs}, and nothing else.\n\n{loop}"


def _network_section(lowered: Lowered, ports: Ports, backends: list[str]) -> str:
    graph = lowered.graph
    paragraphs = ["## Network\n"]
    if not backends:
        container = "a batch of the shape" if len(ports.inputs) == 1 else "a dict or tuple of"
        inputs = f"{container} {_shapes(ports.inputs)}"
        width = lowered.outputs.dist_inputs.size
        paragraphs.append(_OWN_NETWORK.format(inputs=inputs, width=width))
    if graph.stages["network"]:
        paragraphs.append(_layer_table(graph))
        paragraphs.append(
            f"On torch, `policy.network` is an `nn.Module` from {_shapes(ports.inputs)} to"
            f" {_shapes(ports.outputs)}, which can be fine-tuned.\n"
        )
    else:
        paragraphs.append(_tensor_table(graph.weights))
    return "\n".join(paragraphs)


def _layer_table(graph: Graph) -> str:
    layers: list[_LayerRow] = []
    for node in graph.nodes("network"):
        weights = [value for value in node.inputs if value.name in graph.weights]
        if weights:
            layers.append(_LayerRow(node.op, weights[0], followed_by=[]))
        elif layers and node.op not in _UNLISTED_OPS:
            layers[-1].followed_by.append(node.op)
    rows = [
        (op, code(weight.name), code(list(weight.shape)), ", ".join(followed_by))
        for op, weight, followed_by in layers
    ]
    return table(["layer", "weight", "shape", "then"], rows)


def _tensor_table(tensors: Mapping[str, Tensor]) -> str:
    rows = [
        (code(name), code(list(tensor.shape)), tensor.dtype.name)
        for name, tensor in tensors.items()
    ]
    return table(["tensor", "shape", "dtype"], rows)


def _onnx_section(lowered: Lowered, ports: Ports) -> str:
    text = "`policy.onnx` is the whole greedy policy, with its filter and action scaling."
    if lowered.graph.state:
        text += " Each `state.*` starts at zero, and then takes the last `next_state.*`."
    rows = []
    for value in onnx_inputs(lowered.graph, ports):
        rows.append(("in", code(value.name), _shape(value), value.dtype))
    for name, value in onnx_outputs(lowered).items():
        rows.append(("out", code(name), _shape(value), value.dtype))
    return f"## ONNX\n\n{text}\n\n{table(['', 'name', 'shape', 'dtype'], rows)}"


def _settings_section(settings: Mapping[str, Setting]) -> str:
    rows = []
    for key, (value, origin) in settings.items():
        text = value if isinstance(value, str) else json.dumps(value)
        rows.append((key, code(text), code(origin)))
    return f"## Settings\n\n{table(['setting', 'value', 'from'], rows)}"


def _shapes(values: list[Value]) -> str:
    return ", ".join(_shape(value) for value in values)


def _shape(value: Value) -> str:
    """Write a value's shape with its batch axis, such as `[batch, 4]`."""
    sizes = ["batch", *map(str, value.shape)]
    return code(f"[{', '.join(sizes)}]")
