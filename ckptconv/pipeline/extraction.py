"""What the user asks of `extract-policy`, checked before anything is read."""

from __future__ import annotations

import os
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
    code: PathLike | None = None  # FILE.py, or FILE.py:Class

    def __post_init__(self) -> None:
        if self.weights_only and (self.runs_code or self.onnx):
            raise UsageError(
                "--weights-only has no network to export, so it takes none of --code, --trust and "
                "--onnx."
            )
        if self.code and self.trust:
            raise UsageError("--code runs your file, and --trust the checkpoint's. Choose one.")
        if self.python and not self.runs_code:
            raise UsageError("--python is only for --code and --trust.")

    @property
    def runs_code(self) -> bool:
        return self.trust or bool(self.code)

    @property
    def flags_that_run_code(self) -> list[str]:
        """As words of a command line."""
        words = ["--trust"] if self.trust else []
        for flag, value in (("--code", self.code), ("--python", self.python)):
            words += [flag, os.fspath(value)] if value else []
        return words

    @property
    def is_default(self) -> bool:
        return self == Extraction()

    @property
    def optional_backends(self) -> list[backends.Backend]:
        return [backends.ONNX] if self.onnx else []
