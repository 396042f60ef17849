"""The table of back ends that a policy folder can run on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ckptconv.core import policy_files
from ckptconv.policy.backends import onnx_file
from ckptconv.policy.backends.c import files as c_files
from ckptconv.policy.backends.options import Options
from ckptconv.policy.folder.examples import Steps
from ckptconv.policy.program import PolicyProgram

Files = Mapping[str, bytes]  # by name


@dataclass(frozen=True)
class Backend:
    """One way to run a policy. A new back end is a new row of BACKENDS."""

    name: str  # as in policy.json, its flag and `load(backend=...)`
    is_optional: bool  # written only when its flag asks for it
    can_run: Callable[[PolicyProgram], bool]
    # Returns the files that it adds to the folder, which it can check against the example steps.
    write: Callable[[PolicyProgram, Options, Steps], Files] = lambda program, options, examples: {}
    runs_in_python: Callable[[Options], bool] = lambda options: True


def _write_torch(program: PolicyProgram, options: Options, examples: Steps) -> Files:
    """Return policy.pt2 if torch.export made the network. Other networks need no file."""
    name = policy_files.TORCH_PROGRAM
    return {name: program.files[name]} if program.spec["exported"] else {}


NUMPY = Backend(
    name="numpy",
    is_optional=False,
    can_run=lambda program: program.has_lowered_network,
)
TORCH = Backend(
    name="torch",
    is_optional=False,
    can_run=lambda program: program.has_network,
    write=_write_torch,
)
ONNX = Backend(
    name="onnx",
    is_optional=True,
    can_run=lambda program: (
        program.has_lowered_network
        or bool(program.onnx_network)
        or policy_files.ONNX_GRAPH in program.files
    ),
    write=lambda program, options, examples: onnx_file.write(program, examples, **options),
    # With --onnx-names the inputs and outputs are another exporter's, and not policy.py's.
    runs_in_python=lambda options: "names" not in options,
)
C = Backend(
    name="c",
    is_optional=True,
    can_run=lambda program: program.has_lowered_network,
    write=lambda program, options, examples: c_files.write(program, **options),
    runs_in_python=lambda options: False,
)
BACKENDS = (NUMPY, TORCH, ONNX, C)
