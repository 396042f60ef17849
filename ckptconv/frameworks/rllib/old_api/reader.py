"""The reader for checkpoints of RLlib's old API, which finds the policies and their weights.

There are three layouts. Since Ray 2.1, each policy has a folder:

    checkpoint/                        the "root"
        rllib_checkpoint.json
        algorithm_state.pkl
        policies/<policy id>/
            rllib_checkpoint.json
            policy_state.pkl           weights, spaces, config and connectors

Before that, one file holds them all:

    checkpoint-N                       a pickle, whose "worker" is the bytes of a second pickle
    checkpoint-N.tune_metadata         in Ray 2.0, just .tune_metadata

And policy.export_model writes model.pt, which is one whole pickled network.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ckptconv.core.left_out import NO_WEIGHTS
from ckptconv.core.model import Checkpoint, Model, Opener, accept_unused_base
from ckptconv.errors import CkptconvError, IncompleteError, make_damaged_error
from ckptconv.formats.document import Document
from ckptconv.formats.numpy_arrays import as_source
from ckptconv.formats.probe import Probe
from ckptconv.formats.records import Record, get_fields, get_nested
from ckptconv.frameworks.rllib.files import (
    CHECKPOINT_JSON,
    OLD_ALGORITHM_STATE,
    find_checkpoint_root,
)
from ckptconv.frameworks.rllib.leftovers import (
    find_unlisted,
    list_other_api_folders,
    read_root_record,
)
from ckptconv.frameworks.rllib.versions import (
    format_producer,
    read_json_version,
    read_tune_metadata_version,
)
from ckptconv.frameworks.rllib.weights import read_iteration, read_policy_state, read_weights
from ckptconv.readers.saved_tree import make_unique_name
from ckptconv.readers.state_dicts import make_tree
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File, Folder

SINGLE_FILE = re.compile(r"checkpoint-([0-9]{1,18})")  # the number is the iteration

_FORMAT = "rllib-old"
_POLICY_STATE = ("policy_state.pkl", "policy_state.msgpck")  # sic, as RLlib writes it
# The attributes of every ModelV2 that hold arrays but no weights, such as a space's bounds.
_NON_WEIGHT_ATTRIBUTE = re.compile(
    r"(.*\.)?(\w+_space|view_requirements|tower_stats|action_input_shape)"
)
_DEFAULT_POLICY = "default_policy"  # RLlib's id for a single policy; used if the id is unknown
_NETWORK_ATTRIBUTES = {"obs_space", "action_space", "model_config"}


def find(location: File | Folder) -> Opener | None:
    """Return a function that reads the checkpoint at `location`, or None if it isn't old-API."""
    if isinstance(location, Folder):
        return _find_in_folder(location)
    if SINGLE_FILE.fullmatch(location.name):
        return partial(_read_single_file, location)
    if location.name in _POLICY_STATE:
        return _find_in_folder(location.parent)
    return None


def find_by_content(probe: Probe) -> Opener | None:
    checkpoint = from_document(probe.document, probe.file) if probe.document else None
    return (lambda: checkpoint) if checkpoint else None


def _find_in_folder(folder: Folder) -> Opener | None:
    if folder.first(*_POLICY_STATE):  # it is one policy's folder
        root = find_checkpoint_root(folder)
        policy_id = folder.name if root else _DEFAULT_POLICY
        return partial(_read_folders, {policy_id: folder}, root=root, is_whole=False)

    policies = folder if folder.name == "policies" else folder.folders.get("policies")
    if policies and any(map(_is_policy_folder, policies.folders.values())):
        return partial(_read_folders, policies.folders, root=policies.parent, is_whole=True)

    single_files = [file for _, file in folder.matching(SINGLE_FILE)]
    if len(single_files) == 1:
        return partial(_read_single_file, single_files[0])
    if not single_files and folder.first(CHECKPOINT_JSON, ".is_checkpoint", *OLD_ALGORITHM_STATE):
        return partial(_raise_missing_weights, folder)
    return None


def _is_policy_folder(folder: Folder) -> bool:
    return folder.first(*_POLICY_STATE, CHECKPOINT_JSON) is not None


def _raise_missing_weights(folder: Folder) -> Checkpoint:
    raise IncompleteError(
        f"{folder.label} is an RLlib checkpoint without its weights (policies/, learner_group/ or a"
        " checkpoint-N file). Copy the whole checkpoint, or wait until it is saved."
    )


def _read_folders(policies: dict[str, Folder], root: Folder | None, is_whole: bool) -> Checkpoint:
    """Describe policy folders. `is_whole` means that they should be all of the checkpoint's."""
    expected = _read_policy_ids(root)
    leftovers = list_other_api_folders(root) if root else []
    if is_whole:
        leftovers += find_unlisted(policies, expected)
        policies = {name: folder for name, folder in policies.items() if folder not in leftovers}
    is_superseded = any(folder.name == "policies" for folder in leftovers)
    if is_superseded or (not is_whole and expected and policies.keys().isdisjoint(expected)):
        root, leftovers = None, []  # its files are those of the later training
    root_json = root.first(CHECKPOINT_JSON) if root else None
    algorithm_state = root.first(*OLD_ALGORITHM_STATE) if root else None
    first_policy, *_ = policies.values()
    checkpoint_json = root_json or first_policy.first(CHECKPOINT_JSON)
    version = read_json_version(checkpoint_json)
    step = read_iteration(algorithm_state)

    models = {
        policy_id: partial(_read_policy, policy_id, folder, root=root, version=version, step=step)
        for policy_id, folder in policies.items()
    }
    missing = [name for name in expected if name not in policies] if is_whole else []
    is_incomplete = bool(missing) or algorithm_state is None or root_json is None
    return Checkpoint(
        format=_FORMAT,
        model_loaders=accept_unused_base(models),
        producer=format_producer(version),
        missing_models=missing,
        leftovers=leftovers,
        may_be_unfinished=is_whole and is_incomplete,
    )


def _read_policy_ids(root: Folder | None) -> list[str]:
    """Return the ids of the policies that were saved, or [] if they are unreadable."""
    record = read_root_record(root)
    listed = record.get("policy_ids")
    state = root.first(*OLD_ALGORITHM_STATE) if root and listed is None else None
    if state:  # before Ray 2.3, only this has them
        with suppress(CkptconvError), state.peek():
            listed = get_nested(Document(state).root, "worker", "policy_ids")
    if not isinstance(listed, list | set):
        return []
    return [str(policy_id) for policy_id in listed if isinstance(policy_id, str | int)]


def _read_policy(
    policy_id: str, folder: Folder, *, root: Folder | None, version: str | None, step: int | None
) -> Model:
    """Read the weights in a policy's folder."""
    file = folder.first(*_POLICY_STATE)
    if file is None:
        raise IncompleteError(
            f"{folder.label} lacks policy_state.pkl, which holds the weights. Copy it again."
        )
    document = Document(file)
    if "weights" not in get_fields(document.root):
        raise make_damaged_error(file.label, "it should hold a policy's state, and does not")
    return replace(_read_state_file(document, file, policy_id, root, version), step=step)


def _read_state_file(
    document: Document, file: File, policy_id: str, root: Folder | None, version: str | None
) -> Model:
    """Read the weights in a policy_state.pkl. Its policy spec is read lazily."""
    from ckptconv.frameworks.rllib.old_api import policy_specs

    model = read_policy_state(document, get_fields(document.root))
    load_spec = partial(policy_specs.from_policy_state, document, file, policy_id, root, version)
    return replace(model, load_policy=lambda overrides: load_spec())


def _read_single_file(file: File) -> Checkpoint:
    """Read a file named checkpoint-N, and raise if it is not RLlib's."""
    document = Document(file)
    if checkpoint := from_document(document, file):
        return checkpoint
    weights = get_nested(document.root, "weights")
    if Document.is_tensor(weights):  # ES and ARS keep one flat vector
        model = read_policy_state(document, get_fields(document.root))
        return _make_single_policy_checkpoint(model)
    raise make_damaged_error(file.label, "it should hold an RLlib worker's state, and does not")


def from_document(document: Document, file: File) -> Checkpoint | None:
    """Recognise a checkpoint by its content, whatever the file's name, or return None."""
    saved = document.root
    if isinstance(saved, Record) and get_fields(saved).keys() >= _NETWORK_ATTRIBUTES:
        return _read_exported_network(document, file)
    if not isinstance(saved, dict):
        return None
    if "weights" in saved and "policy_spec" in saved:
        # It is a renamed policy_state.pkl, so the files around it are not its own.
        model = _read_state_file(document, file, _DEFAULT_POLICY, root=None, version=None)
        return _make_single_policy_checkpoint(model)

    # The second pickle is held as bytes, which may have been left on disk or encoded by a call.
    pickled_worker = saved.get("worker", saved.get("evaluator"))
    if Document.is_tensor(pickled_worker):
        return None
    if not isinstance(pickled_worker, bytes | Source | Record):
        return None
    return _read_worker(Document(as_source(pickled_worker, file.label)), file)


def _read_exported_network(document: Document, file: File) -> Checkpoint:
    from ckptconv.frameworks.rllib.old_api import policy_specs

    model = read_weights(document, document.root)
    load_spec = partial(policy_specs.from_exported_network, document, file)
    left_out = tuple(
        replace(entry, reason=NO_WEIGHTS) if _NON_WEIGHT_ATTRIBUTE.fullmatch(entry.name) else entry
        for entry in model.history.left_out
    )
    model = replace(model, history=replace(model.history, left_out=left_out))
    return _make_single_policy_checkpoint(replace(model, load_policy=lambda overrides: load_spec()))


def _make_single_policy_checkpoint(model: Model) -> Checkpoint:
    return Checkpoint(_FORMAT, {_DEFAULT_POLICY: lambda base: model}, producer="Ray")


def _read_worker(worker: Document, file: File) -> Checkpoint:
    """Describe the policies in a worker's state, which is the inner pickle of `file`."""
    tune_metadata = file.parent.first(f"{file.name}.tune_metadata", ".tune_metadata")
    step = read_iteration(tune_metadata) or _parse_iteration(file)
    state_by_policy = get_fields(get_nested(worker.root, "state"))
    policy_ids: dict[str, Any] = {}  # keyed by name, since an id may be 1 or ("team", 0)
    for policy_id in state_by_policy:
        policy_ids[make_unique_name(make_tree(worker).name_of(policy_id), policy_ids)] = policy_id
    if not policy_ids:
        raise make_damaged_error(file.label, "its worker holds no policy")
    read_policy = partial(_read_worker_policy, worker, file, tune_metadata=tune_metadata, step=step)
    models = {name: partial(read_policy, policy_id) for name, policy_id in policy_ids.items()}
    return Checkpoint(
        format=_FORMAT,
        model_loaders=accept_unused_base(models),
        producer=format_producer(read_tune_metadata_version(tune_metadata)),
        may_be_unfinished=tune_metadata is None,
    )


def _parse_iteration(file: File) -> int | None:
    match = SINGLE_FILE.fullmatch(file.name)
    return int(match[1]) if match else None


def _read_worker_policy(
    worker: Document, file: File, policy_id: Any, *, tune_metadata: File | None, step: int | None
) -> Model:
    """Read one policy's weights from a worker's state."""
    from ckptconv.frameworks.rllib.old_api import policy_specs

    state = get_nested(worker.root, "state", policy_id)
    if isinstance(state, dict) and "weights" in state:
        model = read_policy_state(worker, state)
    else:  # before Ray 1.4, nothing wraps the weights
        model = read_weights(worker, state)
    load_spec = partial(policy_specs.from_worker, worker, file, policy_id, tune_metadata)
    return replace(model, step=step, load_policy=lambda overrides: load_spec())
