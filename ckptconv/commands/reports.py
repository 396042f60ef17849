"""The base class of all reports, and the report of the commands that write an output."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import TYPE_CHECKING, Any

from ckptconv.hf.quantized import dense
from ckptconv.runs.run import FINAL_MODEL_PATH
from ckptconv.storage.locate import PathLike, redact_path
from ckptconv.warning_kinds import WarningText

if TYPE_CHECKING:
    from ckptconv.pipeline.accounting import Omission
    from ckptconv.pipeline.opening import Selected
    from ckptconv.pipeline.output import Output
    from ckptconv.storage.session import Checksums


class Report:
    """The result of a command. Its attributes are the keys that --json prints."""

    def as_dict(self) -> dict[str, Any]:
        """Return the object that --json prints."""
        return dict(_as_json_value(self))


def _as_json_value(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # JSON has no NaN
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _as_json_value(item) for key, item in value.items()}
    return [_as_json_value(item) for item in value]


@dataclass(frozen=True)
class WrittenModel:
    """One model of an output. A tied tensor counts once towards `parameters`."""

    path: str
    tensors: int
    parameters: int
    dtypes: list[str]


@dataclass(frozen=True)
class OutputReport(Report):
    """What `convert` or `extract_policy` wrote, or in a dry run would write."""

    source: str
    destination: str
    format: str  # the format of the source
    layout: str  # pt, safetensors, gguf, hf or policy
    dry_run: bool
    selected: Selected | None
    models: dict[str, WrittenModel]
    files: dict[str, int]  # file name -> size in bytes
    checksums: Checksums
    notes: list[str]
    warnings: list[WarningText]
    left_out: list[Omission] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)  # the checks that the models passed
    averaged: list[str] = field(default_factory=list)  # the checkpoints that `average` took


def name_checkpoint(path: str) -> str:
    return "the final model" if path == FINAL_MODEL_PATH else path


def make_output_report(
    output: Output, dst: PathLike, checksums: Checksums, dry_run: bool
) -> OutputReport:
    destination = redact_path(dst)
    models = {}
    for name, model in output.models.items():
        folder = output.folders[name]
        models[name] = WrittenModel(
            path=posixpath.join(destination, folder) if folder else destination,
            tensors=len(model.tensors),
            parameters=dense.count_parameters(model),
            dtypes=model.dtypes,
        )
    only_file = posixpath.basename(destination)  # a single-file output is planned as ""
    return OutputReport(
        source=output.source.given,
        destination=destination,
        format=output.source.checkpoint.format,
        layout=output.layout,
        dry_run=dry_run,
        selected=output.source.selected,
        models=models,
        files={name or only_file: size for name, size in output.sizes.items()},
        checksums=checksums,
        notes=output.notes,
        warnings=output.warnings,
        left_out=output.left_out,
        checks=output.checks,
        averaged=output.source.averaged,
    )
