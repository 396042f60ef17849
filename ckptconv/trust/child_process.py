"""Runs child/ in the training environment's Python, and reads the files that it leaves."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ckptconv.core.tensor import Shape
from ckptconv.errors import UnsupportedError, UsageError

_CHILD = Path(__file__).with_name("child")
_LONGEST_QUOTE = 200  # characters of what the child printed


class ObservationInput(NamedTuple):
    """One array of the observation, as the exported network takes it."""

    shape: Shape
    dtype: str


@dataclass(frozen=True)
class ChildAnswer:
    """The exported network, and what the child saw when it ran the live one.

    The network's inputs are the observation, the previous action and reward if it takes them, and
    its states. Its outputs are dist_inputs and the next states. Shapes leave out the batch axis.
    """

    program: bytes  # torch.export's file
    onnx: bytes | None
    observation: list[ObservationInput]
    takes_previous: bool
    state_shapes: list[Shape]
    width: int  # of dist_inputs, which are the parameters of the action's distribution
    # The live network's results, with a row for each observation that the child drew.
    dist_inputs: list[list[float]]
    actions: list[list[float]]  # greedy, and not scaled
    difference: float  # the largest between the export's dist_inputs and those


def export_in_child(request: Mapping[str, Any], python: str, label: str) -> ChildAnswer:
    """Have `python` rebuild and export a network. `label` names the model in errors."""
    with tempfile.TemporaryDirectory(prefix="ckptconv-") as name:
        folder = Path(name)
        (folder / "request.json").write_text(json.dumps(request))
        process = _run_child(python, folder)
        if not (folder / "answer.json").exists():
            raise UsageError(
                f"{python} died rebuilding {label} ({_cause_of_death(process)}). Another Python"
                " version's bytecode does that: pass the training environment's with --python."
            )
        answer = json.loads((folder / "answer.json").read_text())
        if "environment" in answer:
            raise UsageError(f"{label} cannot be rebuilt by {python}: {answer['environment']}")
        if "refusal" in answer:
            raise UnsupportedError(
                f"{label} cannot be exported faithfully: {answer['refusal']}. Use --weights-only, "
                "and bring the network yourself."
            )
        return _read_export(answer, folder, has_onnx=bool(request["opset"]))


def _run_child(python: str, folder: Path) -> subprocess.CompletedProcess[str]:
    """Run the child to its end, with no GPU, and keep only what it writes to stderr."""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
    try:
        return subprocess.run(
            [python, str(_CHILD), str(folder)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise UsageError(f"--python {python} cannot be run: {error.strerror}.") from error


def _cause_of_death(process: subprocess.CompletedProcess[str]) -> str:
    """Return the last line that the child printed, or else its exit status."""
    last_line = process.stderr.strip().split("\n")[-1]
    return last_line[:_LONGEST_QUOTE] or f"status {process.returncode}"


def _read_export(answer: Mapping[str, Any], folder: Path, has_onnx: bool) -> ChildAnswer:
    onnx = (folder / "network.onnx").read_bytes() if has_onnx else None
    observation = [ObservationInput(tuple(shape), dtype) for shape, dtype in answer["observation"]]
    return ChildAnswer(
        program=(folder / "network.pt2").read_bytes(),
        onnx=onnx,
        observation=observation,
        takes_previous=answer["takes_previous"],
        state_shapes=[tuple(shape) for shape in answer["state"]],
        width=answer["width"],
        dist_inputs=answer["dist_inputs"],
        actions=answer["actions"],
        difference=answer["difference"],
    )
