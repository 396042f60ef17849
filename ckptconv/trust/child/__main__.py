"""Runs in the training environment, which may have an older Python and no ckptconv.

It is given a folder, where it reads request.json and writes answer.json and the exports.

The request has the path to rebuild from, under "module", "model" or "policy_state". It also has
"opset", which is null unless ONNX is wanted, and "custom_model", as --set gave it.

The answer is one of three things:

    {"environment": ...}   why this Python cannot rebuild the network
    {"refusal": ...}       why the network, once rebuilt, cannot be exported
    what exporting.export() returns
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from typing import Any

_ALWAYS_NEEDED = ("torch", "ray.rllib")
_NEEDED_FOR_ONNX = ("onnx", "onnxscript", "onnxruntime")
_LONGEST_QUOTE = 300  # characters of an exception's message


def main(folder: str) -> None:
    with open(os.path.join(folder, "request.json")) as request_file:
        request = json.load(request_file)
    result = answer(request, folder)
    with open(os.path.join(folder, "answer.json"), "w") as answer_file:
        json.dump(result, answer_file)


def answer(request: dict[str, Any], folder: str) -> dict[str, Any]:
    """Rebuild the network and export it into `folder`. Return what answer.json is to hold."""
    lack = _missing_package(wants_onnx=bool(request["opset"]))
    if lack:
        return {"environment": lack}
    # These two are beside this file, and import the packages that were just checked.
    import exporting  # type: ignore[import-not-found]
    import rebuilding  # type: ignore[import-not-found]

    sys.path.append(os.getcwd())  # where a training script's own modules usually are
    try:
        live = rebuilding.rebuild(request)
    except ModuleNotFoundError as error:
        why = (
            f"it needs the module {error.name}. Run this from the folder that has it, set"
            " PYTHONPATH, or use --python to name the environment that trained this."
        )
        return {"environment": why}
    except rebuilding.Unregistered as error:
        why = (
            f"its model was registered as {error} by the training script. Name its class with"
            " --set custom_model=package.module:Class."
        )
        return {"environment": why}
    except Exception as error:
        why = (
            f"{_brief(error)}. It has {_versions()}, and the checkpoint needs those that wrote it."
            " Pass the training environment's interpreter with --python."
        )
        return {"environment": why}

    try:
        return dict(exporting.export(live, folder, request["opset"]))
    except exporting.Unfaithful as error:
        return {"refusal": str(error)}
    except Exception as error:
        return {"refusal": _brief(error)}


def _missing_package(wants_onnx: bool) -> str | None:
    """Import each package that is needed, and return advice about the first that fails, if any."""
    needed = list(_ALWAYS_NEEDED)
    if wants_onnx:
        needed += _NEEDED_FOR_ONNX
    for module in needed:
        try:
            importlib.import_module(module)
        except ImportError as error:
            return (
                f"it lacks {module} ({error}). Install it there, or use --python to name the"
                " environment that trained this."
            )
    return None


def _versions() -> str:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return f"Python {python} and Ray {sys.modules['ray'].__version__}"


def _brief(error: BaseException) -> str:
    """Return an exception's class and the first line of its message, with no full stop."""
    first_line = str(error).strip().split("\n")[0]
    return f"{type(error).__name__}: {first_line[:_LONGEST_QUOTE]}".rstrip(".")


if __name__ == "__main__":
    main(sys.argv[1])
