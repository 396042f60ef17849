"""Free a trained model from the framework that trained it. Only the names here are public."""

import importlib
from typing import TYPE_CHECKING

from ckptconv.errors import (
    CkptconvError,
    DamagedError,
    IncompleteError,
    OutputError,
    UnsupportedError,
    UsageError,
)
from ckptconv.version import __version__

if TYPE_CHECKING:
    from ckptconv.commands.convert import convert
    from ckptconv.commands.diff import DiffReport, diff
    from ckptconv.commands.extract_policy import extract_policy
    from ckptconv.commands.inspect import inspect
    from ckptconv.commands.inspect_report import InspectReport
    from ckptconv.commands.opening import load_state_dict, open
    from ckptconv.commands.output import OutputReport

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

# Imported on first use, so that one command doesn't pay for the others.
_MODULES = {
    "DiffReport": "diff",
    "InspectReport": "inspect_report",
    "OutputReport": "output",
    "load_state_dict": "opening",
    "open": "opening",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'ckptconv' has no attribute {name!r}")
        return getattr(
            importlib.import_module(f"ckptconv.commands.{_MODULES.get(name, name)}"), name
        )

    def __dir__():
        return __all__
