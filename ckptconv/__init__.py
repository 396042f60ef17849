"""Convert checkpoints for use outside their training framework. Only these names are public."""

import importlib
from typing import TYPE_CHECKING

from ckptconv.errors import (
    CkptconvError,
    DamagedError,
    IncompleteError,
    OutputError,
    StrictError,
    UnsupportedError,
    UsageError,
)
from ckptconv.version import __version__

if TYPE_CHECKING:
    from ckptconv.commands.convert import convert
    from ckptconv.commands.diff.command import DiffReport, diff
    from ckptconv.commands.evaluate.command import EvaluateReport, evaluate
    from ckptconv.commands.extract_policy import extract_policy
    from ckptconv.commands.inspect.command import inspect
    from ckptconv.commands.inspect.describe import InspectReport
    from ckptconv.commands.lazy_access import open
    from ckptconv.commands.reports import OutputReport
    from ckptconv.commands.state_dict import load_state_dict

__all__ = [
    "CkptconvError",
    "DamagedError",
    "DiffReport",
    "EvaluateReport",
    "IncompleteError",
    "InspectReport",
    "OutputError",
    "OutputReport",
    "StrictError",
    "UnsupportedError",
    "UsageError",
    "__version__",
    "convert",
    "diff",
    "evaluate",
    "extract_policy",
    "inspect",
    "load_state_dict",
    "open",
]

# The module of commands/ that defines each name. It is imported on first use, so that one command
# doesn't pay for the others.
_MODULES = {
    "DiffReport": "diff.command",
    "EvaluateReport": "evaluate.command",
    "InspectReport": "inspect.describe",
    "OutputReport": "reports",
    "convert": "convert",
    "diff": "diff.command",
    "evaluate": "evaluate.command",
    "extract_policy": "extract_policy",
    "inspect": "inspect.command",
    "load_state_dict": "state_dict",
    "open": "lazy_access",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'ckptconv' has no attribute {name!r}")
        module = importlib.import_module(f"ckptconv.commands.{_MODULES[name]}")
        return getattr(module, name)

    def __dir__():
        return __all__
