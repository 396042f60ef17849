"""The config of an old-API policy: where it is saved, and how it is read."""

from __future__ import annotations

from functools import partial
from typing import Any

from ckptconv.core.policy_spec import SavedConfig
from ckptconv.errors import CkptconvError
from ckptconv.formats.document import Document
from ckptconv.formats.portable import encode_value
from ckptconv.formats.records import get_fields, get_nested
from ckptconv.storage.tree import File

_IRRELEVANT_SECTIONS = ("env_config", "evaluation_config")
# SAC's settings for its separate networks, under their newer and their older names.
_NETWORK_SECTIONS = ("policy_model_config", "q_model_config", "policy_model", "Q_model")
_ARCHITECTURE_KEYS = (
    *("model", "vf_share_layers"),
    *("hiddens", "dueling", "num_atoms", "noisy", "v_min", "v_max", "exploration_config"),  # DQN's
    *("policy_model_config", "q_model_config", "twin_q"),  # SAC's
)

# A file that may hold the algorithm's config, and the keys that lead to it in that file.
_ConfigLocation = tuple[File, tuple[str, ...]]


def read_config(document: Document, saved: Any, source: str) -> SavedConfig:
    """Turn a config saved in `document` into plain values. `source` names its file in messages.

    The keys of its "model" section are moved to the top level, to match the keys of --set.
    """
    fields = get_fields(saved)
    relevant = {key: value for key, value in fields.items() if key not in _IRRELEVANT_SECTIONS}
    values = document.plain(relevant, depth=2)
    for name in _NETWORK_SECTIONS:
        if section := get_nested(saved, name):
            values[name] = document.plain(get_fields(section))  # again, to the full depth
    model_values = document.plain(get_fields(get_nested(saved, "model")))
    encode_architecture = partial(_encode_architecture_config, document, saved)
    return SavedConfig(source, values | model_values, encode_architecture)


def _encode_architecture_config(document: Document, saved: Any) -> dict[str, Any]:
    """Encode the settings that define the network's architecture, without truncating them."""
    selected = {key: value for key, value in get_fields(saved).items() if key in _ARCHITECTURE_KEYS}
    for old, new in (("policy_model", "policy_model_config"), ("Q_model", "q_model_config")):
        if get_fields(get_nested(saved, old)):
            selected.setdefault(new, get_nested(saved, old))
    return {key: encode_value(value, document) for key, value in selected.items()}


def find_shared_config(
    worker: Document, file: File, tune_metadata: File | None
) -> SavedConfig | None:
    """Return the config that all policies in a checkpoint-N file share, if it is found.

    Ray 2.0 keeps it in the worker's state, and earlier versions only in other files. A damaged file
    is an error only if no other file has the config.
    """
    if saved := get_nested(worker.root, "policy_config"):
        return read_config(worker, saved, file.name)

    errors = []
    for config_file, keys in _list_config_locations(file, tune_metadata):
        try:
            document = Document(config_file, json_too=True)
        except CkptconvError as error:
            errors.append(error)
            continue
        saved = get_nested(document.root, *keys)
        if get_fields(saved):
            return read_config(document, saved, config_file.name)
    if errors:
        raise errors[0]
    return None


def find_policy_entry(
    file: File, tune_metadata: File | None, policy_id: Any
) -> tuple[Any, Document, str] | None:
    """Find a policy's entry in multiagent.policies, which has the spaces that early saves omit.

    Return the entry, the document that it is in, and that file's name.
    """
    for config_file, keys in _list_config_locations(file, tune_metadata):
        if config_file.name.endswith(".json"):
            continue  # JSON has the spaces only as strings
        try:
            document = Document(config_file)
        except CkptconvError:
            continue
        if saved := get_nested(document.root, *keys, "multiagent", "policies", policy_id):
            return saved, document, config_file.name
    return None


def _list_config_locations(file: File, tune_metadata: File | None) -> list[_ConfigLocation]:
    """List the files near a checkpoint-N file that may hold its config, the most complete first."""
    locations: list[_ConfigLocation] = []
    if tune_metadata:
        locations.append((tune_metadata, ("last_result", "config")))
    trial_folder = file.parent.parent
    for folder in (trial_folder, file.parent):
        for name in ("params.pkl", "params.json"):
            if name in folder.files:
                locations.append((folder.files[name], ()))
    return locations
