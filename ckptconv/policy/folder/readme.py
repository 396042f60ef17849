"""The README.md of a policy folder."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ckptconv.core.tensor import Tensor
from ckptconv.formats.markdown import code, front_matter, table
from ckptconv.policy.backends.c.acting import list_flat_parts
from ckptconv.policy.backends.options import DEFAULT_C_PREFIX
from ckptconv.policy.folder.robot import render_robot_section
from ckptconv.policy.graph import Value
from ckptconv.policy.program import Json, PolicyProgram

_IMPORT_TEXT = """\
This folder is a package. From the folder above it, import it under its own name: if that is
`walker`, write `from walker import load`. Any number of policies can be imported so. From inside
the folder, or where its name is `policy`:
"""
_LOOP_EXAMPLE = """```python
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
_STATE_TEXT = """\
The policy remembers earlier steps. To serve several clients, keep a state for each: call
`step = policy.step(obs, reward, state=state)`, with `None` at an episode's start and `step.state`
after that.
"""
_SELF_CHECK_TEXT = """\
`python policy.py` replays a few example steps on each back end that is installed, which shows that
the policy acts here as it did where it was extracted.
"""
_USER_NETWORK_TEXT = """\
The network was custom code, which was not run. Write it again as a plain module with the
tensors below: `load` fills it strictly. It takes {inputs} and returns
`dist_inputs` of the shape `[batch, {width}]`. A function on NumPy arrays works too, with the
arrays from `load_weights()`, and suits TensorFlow's names and layouts better.
"""
_TORCH_TEXT = """\
With `backend="torch"`, `policy.module` is the whole policy as one `nn.Module`, from the observation
to the action. `policy.network` is the part from {inputs} to {outputs}, which can be fine-tuned.
"""
_SOURCE_FILES_TEXT = """\
The network was built from these files, none of whose code is in this folder. The weights loaded
strictly, but that doesn't prove that the files are the revision that trained them: another
activation or constant leaves no trace in the weights.
"""
_C_TEXT = """\
`policy.c` and `policy.h` are the whole greedy policy in C99. They need only libm.

```c
float obs[{NAME}_OBS_SIZE], action[{NAME}_ACTION_SIZE];
static {name}_state state;

{name}_reset(&state);  /* at the start of each episode */
{name}_act(&state, obs, reward, {mask}, action);
```
"""
_WEIGHTS_EXAMPLE = """```python
from policy import load_weights

arrays = load_weights()
```
"""
_MULTI_AGENT_TEXT = """\
This folder is a package. From the folder above it, import it under its own name: if that is `team`,
write `from team import load`. From inside the folder:

```python
from policy import load

policy = load(policy_id="ID")  # one of those below
action = policy.act(obs)
```

Each policy's own folder has a README, and works by itself. `python policy.py` checks them all.
"""
_RSL_RL_ONNX_TEXT = """\
## ONNX

`policy.onnx` is the whole greedy policy, with the names of rsl_rl's exporter: `obs` in and
`actions` out. If it is recurrent, `h_in` (and an LSTM's `c_in`) starts at zero, and then takes the
last `h_out` (and `c_out`).
"""
_FINISH_CLAUSES = {
    "mul": "stretched from [-1, 1] to the bounds of the action space",
    "clip": "clipped",
}
_BACKEND_PACKAGES = {"numpy": "NumPy", "torch": "torch", "onnx": "onnxruntime"}


def render_weights(tensors: Mapping[str, Tensor], source: Json, why: str) -> str:
    """Return the README of a weights-only folder. `why` says why the weights cannot be run."""
    sections = [
        _render_heading("Policy weights", source, facts={}),
        f"These weights cannot act by themselves: {code(why)}.\n",
        _WEIGHTS_EXAMPLE,
        _render_tensor_table(tensors),
    ]
    return "\n".join(sections)


def render_multi_agent(sub_folders: Mapping[str, str]) -> str:
    rows = [(code(name), code(folder)) for name, folder in sub_folders.items()]
    opening = front_matter("ckptconv", ["ckptconv", "reinforcement-learning"])
    return f"{opening}\n# Policies\n\n{_MULTI_AGENT_TEXT}\n{table(['id', 'folder'], rows)}"


def render_policy(program: PolicyProgram, spec: Json) -> str:
    """Return the README of a policy. `spec` is the program's, plus the folder's back ends."""
    algorithm = spec["algorithm"] or "Custom"
    title = algorithm if algorithm.replace("-", "").isalnum() else code(algorithm)
    facts = {"observations": spec["observation_space"], "actions": spec["action_space"]}
    if "Box" in spec["action_space"] and "distribution" in spec:
        facts["distribution"] = spec["distribution"]
    sections = [
        _render_heading(f"{title} policy", spec["source"], facts),
        _render_usage_section(spec),
        _render_network_section(program),
    ]
    if "robot" in spec:
        sections.append(render_robot_section(spec["robot"]))
    if files := spec.get("origin", {}).get("files"):
        rows = [(code(name), code(digest)) for name, digest in files.items()]
        sections.append(f"## Source\n\n{_SOURCE_FILES_TEXT}\n{table(['file', 'SHA-256'], rows)}")
    if "names" in spec.get("onnx", {}):
        sections.append(_RSL_RL_ONNX_TEXT)
    elif "onnx" in spec["backends"]:
        sections.append(_render_onnx_section(program, spec["onnx"].get("float32", False)))
    if "c" in spec:
        sections.append(_render_c_section(program, spec["c"].get("prefix", DEFAULT_C_PREFIX)))
    sections.append(_render_settings_section(spec["settings"]))
    return "\n".join(sections)


def _render_heading(title: str, source: Json, facts: Mapping[str, object]) -> str:
    """Return the front matter, the title, where the policy came from, and a table of facts."""
    tags = ["ckptconv", "reinforcement-learning", source["format"]]
    origin = f"It was extracted from a checkpoint in the format {code(source['format'])}"
    if "checkpoint" in source:
        origin += f", {code(source['checkpoint'])} of its run"
    if "step" in source:
        origin += f", at step {code(source['step'])}"
    if "value" in source:
        origin += f", where {code(source['metric'])} was {code(source['value'])}"
    text = f"{front_matter('ckptconv', tags)}\n# {title}\n\n{origin}.\n"
    rows = [(key, code(value)) for key, value in facts.items()]
    return f"{text}\n{table(['fact', 'value'], rows)}" if rows else text


def _render_usage_section(spec: Json) -> str:
    backends = spec["backends"]
    if backends:
        needs = "NumPy" if backends[0] == "numpy" else f"NumPy and {_BACKEND_PACKAGES[backends[0]]}"
        load = "policy = load()"
    else:
        needs = "NumPy and your own network"
        load = "policy = load(network=MyNet())"
    optional = ""
    if others := backends[1:]:
        optional = f" It can also run on {' or '.join(_BACKEND_PACKAGES[name] for name in others)}."
        load += "  # or " + " or ".join(f'backend="{name}"' for name in others)
    arguments = "obs, mask=env.unwrapped.action_masks()" if "mask" in spec else "obs, reward"
    paragraphs = [
        f"## Run it\n\nIt needs Python 3.8 or later with {needs}, and nothing else.{optional}\n",
        _IMPORT_TEXT,
        _LOOP_EXAMPLE.format(load=load, arguments=arguments),
    ]
    if spec["state"]:
        paragraphs.append(_STATE_TEXT)
    if spec["example_steps"]:
        paragraphs.append(_SELF_CHECK_TEXT)
    return "\n".join(paragraphs)


def _render_network_section(program: PolicyProgram) -> str:
    network_io = program.spec["network"]
    inputs = _format_shapes(map(program.value, network_io["inputs"]))
    outputs = _format_shapes(map(program.value, network_io["outputs"]))
    paragraphs = ["## What it does\n", _describe_preprocessing(program)]
    if program.has_lowered_network:
        layers = enumerate(program.spec["layers"], start=1)
        paragraphs.append("The network has these layers, in the order in which they run:\n")
        paragraphs.append("".join(f"{number}. {code(layer)}\n" for number, layer in layers))
    else:
        if not program.has_network:
            has_one_input = len(network_io["inputs"]) == 1
            container = "a batch of the shape" if has_one_input else "a dict or tuple of"
            width = int(network_io["width"])
            text = _USER_NETWORK_TEXT.format(inputs=f"{container} {inputs}", width=width)
            paragraphs.append(text)
        weights = {name: program.tensors[name] for name in program.spec["weights"]}
        paragraphs.append(_render_tensor_table(weights))
    paragraphs.append(_describe_postprocessing(program))
    if program.has_network:
        paragraphs.append(_TORCH_TEXT.format(inputs=inputs, outputs=outputs))
    return "\n".join(paragraphs)


def _describe_preprocessing(program: PolicyProgram) -> str:
    ops = [node.op for node in program.nodes("preprocess")]
    values_read = {value for node in program.nodes("preprocess") for value in node.inputs}
    clauses = []
    if ops[:1] == ["clip"]:
        clauses.append("it is clipped")
    if "one_hot" in ops:
        clauses.append("its choices are one-hot encoded")
    if "sub" in ops and "div" in ops:
        clauses.append("it is normalized")
    elif "div" in ops:
        clauses.append("its pixels are scaled")
    if values_read & program.states.keys():
        clauses.append("something of the earlier steps is added to it")
    if not clauses:
        return "The observation goes to the network with its values unchanged.\n"
    return f"Give it the environment's own observation. Here {', and '.join(clauses)}.\n"


def _describe_postprocessing(program: PolicyProgram) -> str:
    greedy_ops = {node.op for node in program.nodes("greedy")}
    sentences = []
    if "argmax" in greedy_ops:
        allowed = "that the mask allows " if "mask" in program.spec else ""
        sentences.append(f"A discrete action is the choice {allowed}with the highest score.")
    if "Box" in program.spec["action_space"]:
        clauses = ["squashed by tanh"] if "tanh" in greedy_ops else []
        steps = dict.fromkeys(node.op for node in program.nodes("finish"))
        clauses += [_FINISH_CLAUSES[op] for op in steps if op in _FINISH_CLAUSES]
        scaling = ", then ".join(clauses) or "not scaled"
        sentences.append(f"A continuous action is the network's own, {scaling}.")
    return " ".join([*sentences, "Pass it to `env.step` as it is.\n"])


def _render_tensor_table(tensors: Mapping[str, Tensor]) -> str:
    rows = [
        (code(name), code(list(tensor.shape)), tensor.dtype.name)
        for name, tensor in tensors.items()
    ]
    return table(["tensor", "shape", "dtype"], rows)


def _render_onnx_section(program: PolicyProgram, float32: bool) -> str:
    text = "`policy.onnx` is the whole greedy policy, with its filter and action scaling."
    if program.states:
        text += " Each `state.*` starts at zero, and then takes the last `next_state.*`."
    network_io = [("in", value.name, value) for value in program.inputs]
    outputs = program.spec["onnx_outputs"]
    network_io += [("out", name, program.value(output)) for name, output in outputs.items()]
    rows = []
    for side, name, value in network_io:
        dtype = "float32" if float32 and value.dtype == "float64" else value.dtype
        rows.append((side, code(name), _format_shapes([value]), dtype))
    return f"## ONNX\n\n{text}\n\n{table(['', 'name', 'shape', 'dtype'], rows)}"


def _render_c_section(program: PolicyProgram, prefix: str) -> str:
    mask = "mask" if "mask" in program.spec else "NULL"
    text = _C_TEXT.format(name=prefix, NAME=prefix.upper(), mask=mask)
    rows = []
    for spec_key, array in (("observation", "obs"), ("action", "action")):
        for number, flat in enumerate(list_flat_parts(program, spec_key)):
            part = array + "".join(f"[{key!r}]" for key in flat.path)
            macro = f"{prefix}_{array}_OFFSET_{number}".upper()
            rows.append((code(part), code(list(flat.value.shape)), str(flat.offset), code(macro)))
    return f"## C\n\n{text}\n{table(['part', 'shape', 'offset', 'macro'], rows)}"


def _render_settings_section(settings: Mapping[str, Mapping[str, Any]]) -> str:
    rows = []
    for key, setting in settings.items():
        value = setting["value"]
        text = value if isinstance(value, str) else json.dumps(value)
        rows.append((key if key.isidentifier() else code(key), code(text), code(setting["origin"])))
    return f"## Settings\n\n{table(['setting', 'value', 'from'], rows)}"


def _format_shapes(values: Iterable[Value]) -> str:
    """Format each value's shape with its batch axis, such as `[batch, 4]`."""
    shapes = (["batch", *map(str, value.shape)] for value in values)
    return ", ".join(code(f"[{', '.join(dims)}]") for dims in shapes)
