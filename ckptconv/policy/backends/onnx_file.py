"""The writer of policy.onnx, which checks a non-default graph against the example steps."""

from __future__ import annotations

from ckptconv import extras
from ckptconv.core.policy_files import ONNX_GRAPH
from ckptconv.errors import UnsupportedError, UsageError
from ckptconv.policy import onnx_policy
from ckptconv.policy.backends import onnx_graph
from ckptconv.policy.backends.options import DEFAULT_OPSET
from ckptconv.policy.folder import examples as example_steps
from ckptconv.policy.folder.examples import Steps
from ckptconv.policy.program import PolicyProgram


def write(
    program: PolicyProgram,
    examples: Steps,
    opset: int = DEFAULT_OPSET,
    float32: bool = False,
    names: str | None = None,
) -> dict[str, bytes]:
    is_default = opset == DEFAULT_OPSET and not float32 and not names
    if not is_default and not program.has_lowered_network:
        raise UnsupportedError(
            f"{program.label} has a network that torch exported, which --onnx-opset, "
            "--onnx-float32 and --onnx-names cannot change. Leave them out."
        )
    if ONNX_GRAPH in program.files:
        return {ONNX_GRAPH: program.files[ONNX_GRAPH]}

    onnx = extras.require("onnx", "onnx", "--onnx")
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise UsageError(
            f"--onnx-opset {opset} is past {newest}, the newest that the installed onnx supports."
        )
    graph = onnx_graph.build(onnx, program, opset, float32, names)
    if not is_default and (problem := check_graph(graph, program, examples, names)):
        flag = "--onnx-float32" if float32 else "--onnx-opset"
        raise UnsupportedError(
            f"{program.label} doesn't reproduce its example steps with {flag}: {problem}. "
            "Leave the flag out."
        )
    return {ONNX_GRAPH: graph}


def check_graph(
    graph: bytes, program: PolicyProgram, examples: Steps, names: str | None
) -> str | None:
    """Replay the examples in onnxruntime; return an error message or None.

    Without `examples`, the graph only has to load.
    """
    onnx_policy.import_runtime(f"checking {ONNX_GRAPH}")
    try:
        if names:  # it gives only the action
            _, policy = onnx_policy.load(graph, ONNX_GRAPH)
            examples = {**examples, "dist_inputs": examples["action"]} if examples else {}
        else:
            policy = program.load("onnx", graph)
        return example_steps.find_mismatch(policy, examples) if examples else None
    except Exception as error:  # onnxruntime's errors have no base class of their own
        return onnx_policy.describe_failure(error)
