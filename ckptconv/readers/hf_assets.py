"""The config, tokenizer and trainer state that lie around a language model's weights."""

from __future__ import annotations

from typing import Any

from ckptconv.core import hf_names
from ckptconv.errors import CkptconvError
from ckptconv.formats.text import read_json
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import Folder


def assets_in(*folders: Folder | None) -> dict[str, Source]:
    """Where two folders have a file, the earlier one wins."""
    assets: dict[str, Source] = {}
    for folder in filter(None, folders):
        files = dict(folder.files)
        if templates := folder.folders.get("additional_chat_templates"):
            files |= {f"{templates.name}/{name}": file for name, file in templates.files.items()}
        wanted = {
            n: f for n, f in files.items() if hf_names.ASSET.fullmatch(n) or n == hf_names.VERL_LORA
        }
        assets = wanted | assets
    return assets


def trainer_state(folder: Folder) -> dict[str, Any]:
    """Empty if it is absent or unreadable: no conversion needs it."""
    file = folder.files.get("trainer_state.json")
    try:
        return read_json(file) if file else {}
    except CkptconvError:
        return {}


def trainer_step(folder: Folder) -> int | None:
    step = trainer_state(folder).get("global_step")
    return step if type(step) is int else None
