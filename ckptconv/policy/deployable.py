"""An extracted policy that is ready to be written, with a lowered, exported or missing network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckptconv.core import policy_files
from ckptconv.core.model import Provenance
from ckptconv.policy.folder import manifest
from ckptconv.policy.folder.manifest import NetworkIo
from ckptconv.policy.lowering.lower import PolicyGraph
from ckptconv.policy.program import Json, PolicyProgram


@dataclass(frozen=True)
class Exported:
    """A custom network that could not be lowered, as the files that torch exported."""

    network_io: NetworkIo
    program: bytes  # the contents of policy.pt2
    onnx: bytes | None


@dataclass(frozen=True)
class Deployable:
    """A policy that has just been extracted from a checkpoint.

    The network is in the lowered graph, or in `exported`, or is left for the user to supply.
    """

    policy_graph: PolicyGraph
    label: str  # the checkpoint to name in messages
    exported: Exported | None = None
    # For a custom network: the "flag" that built it, and the SHA-256 of the user's "files".
    origin: Json | None = None
    notes: Sequence[str] = ()  # for the report, such as how well it agrees with the live network

    @property
    def network_io(self) -> NetworkIo:
        """The graph values that are the network's inputs and outputs."""
        if self.exported:
            return self.exported.network_io
        if self.policy_graph.graph.stages["network"]:
            return manifest.find_network_io(self.policy_graph)
        observations = list(self.policy_graph.observation.values.values())
        return NetworkIo(observations, [self.policy_graph.outputs.dist_inputs])

    def as_program(self, provenance: Provenance) -> PolicyProgram:
        spec = manifest.describe(
            self.policy_graph, self.network_io, bool(self.exported), provenance.as_dict()
        )
        if self.origin:
            spec["origin"] = self.origin
        graph = self.policy_graph.graph
        tensors = graph.weights | graph.constants
        if not self.exported:
            return PolicyProgram(spec, tensors, self.label)
        files = {policy_files.TORCH_PROGRAM: self.exported.program}
        return PolicyProgram(spec, tensors, self.label, files, onnx_network=self.exported.onnx)
