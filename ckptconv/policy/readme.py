"""The README.md of a policy folder."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ckptconv.core.model import Provenance
from ckptconv.core.tensor import Tensor
from ckptconv.formats.markdown import code, front_matter, table
from ckptconv.policy.graph import Value
from ckptconv.policy.lowering.lower import Lowered
from ckptconv.policy.manifest import Ports, onnx_inputs, onnx_outputs

_LOOP = """```python
from policy import load

{load}
obs, info = env.reset()
policy.reset()
reward, done = 0.0, False
while not done:
    obs, reward, terminated, truncated, info = env.step(policy.act(obs, reward))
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
_NEEDS = {"numpy": "NumPy", "torch": "torch", "onnx": "onnxruntime"}


def for_weights(tensors: Mapping[str, Tensor], provenance: Provenance, why: str) -> str:
    return "\n".join([
        _top("Policy weights", provenance, {}),
        f"These weights cannot act by themselves: {code(why)}.\n",
        "```python\nfrom policy import load_weights\n\narrays = load_weights()\n```\n",
        _tensors(tensors),
    ])  # fmt: skip


def for_policy(lowered: Lowered, ports: Ports, backends: list[str], provenance: Provenance) -> str:
    g = lowered.graph
    facts = {"observations": lowered.observation.original, "actions": lowered.actions}
    if any(leaf.kind == "Box" for _, leaf in lowered.actions.leaves()):
        facts["distribution"] = lowered.outputs.distribution  # type: ignore[assignment]
    choices = " or ".join(f'backend="{backend}"' for backend in backends[1:])
    load = (
        f"policy = load(){choices and f'  # or {choices}'}"
        if backends
        else "policy = load(network=MyNet())"
    )
    needs = ", or ".join(_NEEDS[backend] for backend in backends) or "NumPy and your own network"
    sections = [
        _top(f"{lowered.algorithm or 'Custom'} policy", provenance, facts),
        f"## Run it\n\nIt needs {needs}, and nothing else.\n\n{_LOOP.format(load=load)}",
        "## Network\n",
    ]
    if not backends:
        inputs = "a batch of the shape " if len(ports.inputs) == 1 else "a dict or tuple of "
        inputs += ", ".join(_shape(value) for value in ports.inputs)
        sections.append(_OWN_NETWORK.format(inputs=inputs, width=lowered.outputs.dist_inputs.size))
    if g.stages["network"]:
        sections.append(_layers(lowered, ports))
    else:
        sections.append(_tensors(g.weights))
    if "onnx" in backends:
        sections.append(_onnx(lowered, ports))
    rows = [
        (key, code(_text(value)), code(origin)) for key, (value, origin) in lowered.settings.items()
    ]
    sections.append(f"## Settings\n\n{table(['setting', 'value', 'from'], rows)}")
    return "\n".join(sections)


def _top(title: str, provenance: Provenance, facts: Mapping[str, Any]) -> str:
    rows = [(key, code(value)) for key, value in {**facts, **provenance.as_dict()}.items()]
    tags = ["ckptconv", "reinforcement-learning", provenance.format]
    return f"{front_matter('ckptconv', tags)}\n# {title}\n\n{table(['fact', 'value'], rows)}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _shape(value: Value) -> str:
    return code(f"[{', '.join(['batch', *map(str, value.shape)])}]")


def _tensors(tensors: Mapping[str, Tensor]) -> str:
    rows = [(code(name), code(list(t.shape)), t.dtype.name) for name, t in tensors.items()]
    return table(["tensor", "shape", "dtype"], rows)


def _layers(lowered: Lowered, ports: Ports) -> str:
    """A row for each node with weights, followed by the operations up to the next."""
    g, rows = lowered.graph, list[list[str]]()
    for node in g.nodes("network"):
        if weights := [value for value in node.inputs if value.name in g.weights]:
            rows.append([node.op, code(weights[0].name), code(list(weights[0].shape)), ""])
        elif rows and node.op not in ("reshape", "slice"):
            rows[-1][3] = f"{rows[-1][3]}, {node.op}".removeprefix(", ")
    signature = " to ".join(", ".join(map(_shape, side)) for side in (ports.inputs, ports.outputs))
    return (
        f"{table(['layer', 'weight', 'shape', 'then'], rows)}\n"
        f"On torch, `policy.network` is an `nn.Module` from {signature}, which can be fine-tuned.\n"
    )


def _onnx(lowered: Lowered, ports: Ports) -> str:
    g = lowered.graph
    inputs = onnx_inputs(g, ports)
    rows = [("in", code(value.name), _shape(value), value.dtype) for value in inputs]
    rows += [("out", code(name), _shape(v), v.dtype) for name, v in onnx_outputs(lowered).items()]
    state = (
        " Each `state.*` starts at zero, and then takes the last `next_state.*`." if g.state else ""
    )
    return (
        "## ONNX\n\n`policy.onnx` is the whole greedy policy, with its filter and action"
        f" scaling.{state}\n\n" + table(["", "name", "shape", "dtype"], rows)
    )
