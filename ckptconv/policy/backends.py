"""The table of back ends that a policy folder can act on, and the folder's file names.

Commands that write no policy read this too, so it imports NumPy only inside the planners.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckptconv.core.file_set import FileSet
from ckptconv.core.plan import FilePlan

if TYPE_CHECKING:
    from ckptconv.policy.deployable import Deployable

MANIFEST = "policy.json"
RUNTIME = "policy.py"
WEIGHTS = "model.safetensors"
README = "README.md"
_TORCH_PROGRAM = "policy.pt2"
_ONNX_GRAPH = "policy.onnx"


@dataclass(frozen=True)
class Backend:
    """One way to run a policy. A new back end is a new row of BACKENDS."""

    name: str  # as policy.json lists it, and as `load(backend=...)` takes it
    is_optional: bool  # written only when its flag asks for it
    can_run: Callable[[Deployable], bool]
    files: tuple[str, ...] = ()  # what it may add to the folder
    plan: Callable[[Deployable], list[FilePlan]] = lambda policy: []


def _plan_torch(policy: Deployable) -> list[FilePlan]:
    """Our own graph needs no file, since policy.py runs it on torch. An exported network does."""
    if not policy.exported:
        return []
    return [FilePlan(_TORCH_PROGRAM, (policy.exported.program,))]


def _plan_onnx(policy: Deployable) -> list[FilePlan]:
    from ckptconv.policy import onnx_graph

    network = policy.exported.onnx if policy.exported else None
    graph = onnx_graph.build(policy.lowered, policy.ports, policy.label, network)
    return [FilePlan(_ONNX_GRAPH, (graph,))]


NUMPY = Backend(
    name="numpy",
    is_optional=False,
    can_run=lambda policy: policy.has_lowered_network,
)
TORCH = Backend(
    name="torch",
    is_optional=False,
    can_run=lambda policy: policy.has_network,
    files=(_TORCH_PROGRAM,),
    plan=_plan_torch,
)
ONNX = Backend(
    name="onnx",
    is_optional=True,
    can_run=lambda policy: policy.has_network,
    files=(_ONNX_GRAPH,),
    plan=_plan_onnx,
)
BACKENDS = (NUMPY, TORCH, ONNX)
BACKEND_FILES = tuple(name for backend in BACKENDS for name in backend.files)


def _any_of(*names: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, names)))


POLICY_FILES = FileSet(
    weights=_any_of(MANIFEST, WEIGHTS),
    entry_points=_any_of(MANIFEST),
    is_a_companion=lambda name: name in (RUNTIME, README, *BACKEND_FILES),
)
