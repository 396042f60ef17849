"""Free a trained model from the framework that trained it. Only the names here are public."""

from ckptconv.commands.convert import convert
from ckptconv.commands.diff import diff
from ckptconv.commands.extract_policy import extract_policy
from ckptconv.commands.inspect import inspect
from ckptconv.commands.opening import load_state_dict, open
from ckptconv.commands.reports import DiffReport, InspectReport, OutputReport
from ckptconv.errors import (
    CkptconvError,
    DamagedError,
    IncompleteError,
    OutputError,
    UnsupportedError,
    UsageError,
)
from ckptconv.version import __version__

__all__ = [
    "CkptconvError",
    "DamagedError",
    "DiffReport",
    "IncompleteError",
    "InspectReport",
    "OutputError",
    "OutputReport",
    "UnsupportedError",
    "UsageError",
    "__version__",
    "convert",
    "diff",
    "extract_policy",
    "inspect",
    "load_state_dict",
    "open",
]
