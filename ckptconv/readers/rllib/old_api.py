"""Checkpoints of RLlib's old API: a folder for each policy, one checkpoint-N file, or model.pt."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ckptconv.core.model import Checkpoint, Model
from ckptconv.errors import CkptconvError, IncompleteError, damaged, listing
from ckptconv.formats.document import Document
from ckptconv.formats.numpy_arrays import as_source
from ckptconv.formats.records import Record, dig, fields
from ckptconv.formats.text import read_json
from ckptconv.readers.rllib import old_agents
from ckptconv.readers.rllib.weights import read_weights, recorded_iteration, recorded_version
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File, Folder

SINGLE_FILE = re.compile(r"checkpoint-([0-9]{1,18})")
_POLICY_STATE = ("policy_state.pkl", "policy_state.msgpck")
_JSON = "rllib_checkpoint.json"


def find(place: File | Folder) -> Callable[[], Checkpoint] | None:
    if isinstance(place, File):
        if SINGLE_FILE.fullmatch(place.name):
            return partial(_read_single_file, place)
        return find(place.parent) if place.name in _POLICY_STATE else None
    if place.first(*_POLICY_STATE):
        root = place.parent.parent if place.parent.name == "policies" else None
        return partial(
            _read_folders, {place.name if root else "default_policy": place}, root, False
        )
    policies = place if place.name == "policies" else place.folders.get("policies")
    if policies and any(f.first(*_POLICY_STATE, _JSON) for f in policies.folders.values()):
        return partial(_read_folders, policies.folders, policies.parent, True)
    files = [file for _, file in place.matching(SINGLE_FILE)]
    if len(files) == 1:
        return partial(_read_single_file, files[0])
    if not files and (place.first(_JSON, ".is_checkpoint", *old_agents.ALGORITHM_STATE)):
        return partial(_refuse_without_weights, place)
    return None


def _refuse_without_weights(folder: Folder) -> Checkpoint:
    raise IncompleteError(
        f"{folder.label} is an RLlib checkpoint without its weights (policies/, learner_group/ or a"
        " checkpoint-N file). Copy the whole checkpoint, or wait until it is saved."
    )


def _read_folders(policies: dict[str, Folder], root: Folder | None, is_whole: bool) -> Checkpoint:
    described_by = (root and root.first(_JSON)) or next(iter(policies.values())).first(_JSON)
    version = recorded_version(described_by)
    state = root.first(*old_agents.ALGORITHM_STATE) if root else None
    step = recorded_iteration(state)
    models = {
        name: partial(_policy_folder, name, folder, root, version, step)
        for name, folder in policies.items()
    }
    lost = (
        [name for name in _listed_policies(described_by) if name not in policies]
        if is_whole
        else []
    )
    warnings = (f"{_JSON} lists policies that are not on disk: {listing(lost)}.",) if lost else ()
    unfinished = is_whole and (bool(lost) or not state or not (root and root.first(_JSON)))
    return Checkpoint(
        "rllib-old",
        models,
        f"Ray {version}" if version else "Ray",
        warnings,
        may_be_unfinished=unfinished,
    )


def _listed_policies(file: File | None) -> list[str]:
    try:
        names = read_json(file).get("policy_ids") if file else None
    except CkptconvError:
        return []
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _policy_folder(
    name: str, folder: Folder, root: Folder | None, version: str | None, step: int | None
) -> Model:
    if not (file := folder.first(*_POLICY_STATE)):
        raise IncompleteError(
            f"{folder.label} lacks policy_state.pkl, which holds the weights. Copy it again."
        )
    document = Document(file)
    if "weights" not in fields(document.root):
        raise damaged(file.label, "it should hold a policy's state, and does not")
    agent = partial(old_agents.from_policy_state, document, file, name, root, version)
    return replace(read_weights(document, dig(document.root, "weights")), step=step, agent=agent)


def _read_single_file(file: File) -> Checkpoint:
    document = Document(file)
    if checkpoint := from_document(document, file):
        return checkpoint
    if Document.is_tensor(dig(document.root, "weights")):  # ES and ARS keep one flat vector
        model = read_weights(document, dig(document.root, "weights"))
        return Checkpoint("rllib-old", {"default_policy": lambda: model}, "Ray")
    raise damaged(file.label, "it should hold an RLlib worker's state, and does not")


def from_document(document: Document, file: File) -> Checkpoint | None:
    """Recognise a checkpoint by its content, whatever the file is called."""
    root = document.root
    if (
        isinstance(root, Record)
        and {"obs_space", "action_space", "model_config"} <= fields(root).keys()
    ):
        model = replace(
            read_weights(document, root), agent=partial(old_agents.from_module, document, file)
        )
        return Checkpoint("rllib-old", {"default_policy": lambda: model}, "Ray")
    if not isinstance(root, dict):
        return None
    if "weights" in root and "policy_spec" in root:
        agent = partial(old_agents.from_policy_state, document, file, "default_policy", None, None)
        model = replace(read_weights(document, root["weights"]), agent=agent)
        return Checkpoint("rllib-old", {"default_policy": lambda: model}, "Ray")
    packed = root.get("worker", root.get("evaluator"))
    if not isinstance(packed, bytes | Source | Record) or Document.is_tensor(packed):
        return None
    worker = Document(as_source(packed, file.label))  # a second pickle, held as bytes
    metadata = file.parent.first(f"{file.name}.tune_metadata", ".tune_metadata")
    number = SINGLE_FILE.fullmatch(file.name)
    step = recorded_iteration(metadata) or (int(number[1]) if number else None)
    states = {
        key: s for key, s in fields(dig(worker.root, "state")).items() if isinstance(key, str | int)
    }
    if not states:
        raise damaged(file.label, "its worker holds no policy")
    models = {
        str(key): partial(_worker_policy, worker, file, metadata, key, step) for key in states
    }
    version = old_agents.version_in(metadata)
    return Checkpoint(
        "rllib-old", models, f"Ray {version}" if version else "Ray", may_be_unfinished=not metadata
    )


def _worker_policy(
    worker: Document, file: File, metadata: File | None, key: Any, step: int | None
) -> Model:
    state = dig(worker.root, "state", key)
    weights = (
        state["weights"] if isinstance(state, dict) and "weights" in state else state
    )  # bare before 1.4
    agent = partial(old_agents.from_worker, worker, file, metadata, key)
    return replace(read_weights(worker, weights), step=step, agent=agent)
