"""The child's request handler.

It reads request.json and weights.npz in a folder, and writes answer.json and arrays.npz there.

The request has:

    builder        the module here that builds the network, given the `algorithm` if that is known
    unpickler      the module that --trust uses instead, or null
    packages       those that have to be installed besides torch
    code           the user's file and perhaps a class in it; null under --trust
    trusted        under --trust: the paths or the pickles to load
    build_config   the spaces and settings, as formats/portable.py encodes them
    settings       those of --set that concern the child
    weights        the name of each array in weights.npz
    fallback       null to describe the program; else export it as files, with this ONNX `opset`

The response is one of these:

    {"cannot_build": ...}   what the user has to fix
    {"needs": {...}, "why": ...}   the settings that the user has to give, with examples
    {"refusal": ...}        why the network, once built, cannot be exported
    what `_export` returns
"""

from __future__ import annotations

import importlib
import json
import os
from typing import Any

from .errors import CannotBuild, CannotExport, MissingSettings, summarize_error
from .watchdog import Watchdog

_ONNX_FALLBACK_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def main(folder: str) -> None:
    def reply(response: dict[str, Any]) -> None:
        temporary_path = os.path.join(folder, "answering.json")
        with open(temporary_path, "w") as file:
            json.dump(response, file)
        os.replace(temporary_path, os.path.join(folder, "answer.json"))
        os._exit(0)  # the user's threads must not keep this process alive

    with open(os.path.join(folder, "request.json")) as file:
        request = json.load(file)
    reply(_handle_request(request, folder, Watchdog(reply, folder)))


def _handle_request(request: dict[str, Any], folder: str, watchdog: Watchdog) -> dict[str, Any]:
    try:
        _import_frameworks(request)
        from . import building  # this needs torch

        with watchdog.limit(request["seconds"]):
            live = building.build(request, os.path.join(folder, "weights.npz"))
        return _export(live, request, folder, watchdog)
    except MissingSettings as error:
        return {"needs": error.examples, "why": str(error)}
    except CannotBuild as error:
        return {"cannot_build": str(error)}
    except CannotExport as error:
        return {"refusal": str(error)}
    except Exception as error:
        return {"refusal": summarize_error(error)}


def _import_frameworks(request: dict[str, Any]) -> None:
    needed = ["torch", *request["packages"]]
    if request["fallback"] and request["fallback"]["opset"]:
        needed += _ONNX_FALLBACK_PACKAGES
    for module in needed:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise CannotBuild(
                f"it lacks {module} ({error}). Install that there, as the extra `code` does, or "
                "use --python to name an environment that has it."
            ) from error


def _export(live: Any, request: dict[str, Any], folder: str, watchdog: Watchdog) -> dict[str, Any]:
    """Record the live network's outputs, and then serialize its program or save it as files."""
    import numpy as np
    import torch

    from . import fallback, recording, serialize, tracing, user_file

    with torch.no_grad():
        with watchdog.limit(request["seconds"]):
            arrays = recording.record(live)
        leaves, previous = recording.draw_inputs(live, rows=1)
        flat = tracing.FlatNetwork(live, len(leaves)).eval()
        description = None
        if request["fallback"]:
            fallback.save(flat, arrays, folder, request["fallback"]["opset"])
        else:
            example = (*leaves, *previous, *flat.zero_state(rows=1))
            program = tracing.export_core_aten(flat, example)
            description, constants = serialize.describe(program, example, live.name_in_checkpoint)
            arrays.update(constants)
    np.savez(os.path.join(folder, "arrays.npz"), **arrays)
    return {
        "program": description,
        "batch_sizes": recording.BATCH_SIZES,
        "observation_shapes": [list(leaf.shape[1:]) for leaf in leaves],
        "observation_dtypes": [leaf.numpy().dtype.name for leaf in leaves],
        "takes_previous": live.takes_previous,
        "state": flat.state_shapes,
        "gives_actions": live.gives_actions,
        "scales_actions": live.scales_actions,
        "algorithm": live.algorithm,
        "settings": live.settings,
        "unused": live.unused,
        "files": user_file.hash_user_files(),
    }
