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
            f"{purpose} needs {module}, which cannot be imported ({error}). Install it with "
            f'"pip install {module.partition(".")[0]}", or install ckptconv with its '
            f'extra: pip install ".[{extra}]" in a clone.'
        ) from error
