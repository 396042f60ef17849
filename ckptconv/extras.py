"""Optional dependencies, imported when first used."""

import importlib
from typing import Any

from ckptconv.errors import UsageError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import one of our own optional dependencies. `module` never comes from a checkpoint."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs the extra {extra}, which is not installed ({error}). "
            f'In a clone of ckptconv, run: pip install ".[{extra}]"'
        ) from error
