"""What the user asks of `extract-policy`, checked before anything is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptconv.errors import UsageError
from ckptconv.policy import backends
from ckptconv.storage.locate import PathLike


@dataclass(frozen=True)
class Extraction:
    """The flags that apply to an RL policy and to nothing else."""

    onnx: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # --set
    weights_only: bool = False
    trust: bool = False
    python: PathLike | None = None

    def __post_init__(self) -> None:
        if self.weights_only and (self.trust or self.onnx):
            raise UsageError(
                "--weights-only has no network to export, so it takes neither --trust nor --onnx."
            )
        if self.python and not self.trust:
            raise UsageError("--python is only for --trust.")

    @property
    def is_default(self) -> bool:
        return self == Extraction()

    @property
    def optional_backends(self) -> list[backends.Backend]:
        return [backends.ONNX] if self.onnx else []
