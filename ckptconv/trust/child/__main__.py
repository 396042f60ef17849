"""Runs in the training environment, which may have another Python and no ckptconv.

It reads request.json from the folder that it is given, and writes answer.json and the exports.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from typing import Any

_ADVICE = "Pass the training environment's interpreter with --python."


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}".rstrip(".")


def answer(request: dict[str, Any], folder: str) -> dict[str, Any]:
    needed = [
        "torch",
        "ray.rllib",
        *(["onnx", "onnxscript", "onnxruntime"] if request["opset"] else []),
    ]
    for module in needed:
        try:
            importlib.import_module(module)
        except ImportError as error:
            return {
                "environment": (
                    f"it lacks {module} ({error}). Install it there, or use --python to name the"
                    " environment that trained this."
                )
            }
    import exporting  # type: ignore[import-not-found]
    import rebuilding  # type: ignore[import-not-found]

    sys.path.append(os.getcwd())  # where a training script's own modules usually are
    try:
        live = rebuilding.rebuild(request)
    except ModuleNotFoundError as error:
        return {
            "environment": (
                f"it needs the module {error.name}. Run this from the folder that has it, set"
                " PYTHONPATH, or use --python to name the environment that trained this."
            )
        }
    except rebuilding.Unregistered as error:
        return {
            "environment": (
                f"its model was registered as {error} by the training script. Name its class with"
                " --set custom_model=package.module:Class."
            )
        }
    except Exception as error:
        versions = (
            f"Python {sys.version_info[0]}.{sys.version_info[1]} and Ray"
            f" {sys.modules['ray'].__version__}"
        )
        return {
            "environment": (
                f"{_brief(error)}. It has {versions}, and the checkpoint needs those that wrote it."
                f" {_ADVICE}"
            )
        }
    try:
        return dict(exporting.export(live, folder, request["opset"]))
    except exporting.Unfaithful as error:
        return {"refusal": str(error)}
    except Exception as error:
        return {"refusal": _brief(error)}


if __name__ == "__main__":
    with open(os.path.join(sys.argv[1], "request.json")) as source:
        result = answer(json.load(source), sys.argv[1])
    with open(os.path.join(sys.argv[1], "answer.json"), "w") as target:
        json.dump(result, target)
