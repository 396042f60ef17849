"""Stable-Baselines3's .zip: JSON with pickles inside it, and torch files."""

from __future__ import annotations

import base64
import binascii
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ckptconv.core.agent import (
    Agent,
    Flatten,
    Moments,
    Normalize,
    ObservationStep,
    Observer,
    SavedConfig,
    Unknown,
)
from ckptconv.core.model import Checkpoint, Model, single
from ckptconv.core.spaces import Space
from ckptconv.errors import damaged, listing
from ckptconv.formats.document import Document
from ckptconv.formats.gym_spaces import read_space
from ckptconv.formats.records import class_name, dig, fields, qualified_name
from ckptconv.formats.sniff import kind_of
from ckptconv.formats.text import read_json
from ckptconv.formats.zip_archive import read_members
from ckptconv.readers.single_file import read_state_dict
from ckptconv.storage.checksums import verify
from ckptconv.storage.sources import Memory, Source
from ckptconv.storage.tree import File, Folder

_ALGORITHMS = {
    "stable_baselines3.common.policies.ActorCriticPolicy": "A2C",
    "stable_baselines3.sac.policies.SACPolicy": "SAC",
    "stable_baselines3.td3.policies.TD3Policy": "TD3",
    "stable_baselines3.dqn.policies.DQNPolicy": "DQN",
}
_UNTOLD = "it is assumed that no VecNormalize was used. If one was, put its .pkl beside the zip."
_STATISTICS = re.compile(r".*norm.*\.pkl", re.IGNORECASE)


def find(place: File | Folder) -> Callable[[], Checkpoint] | None:
    if isinstance(place, Folder) or not place.name.endswith(".zip") or kind_of(place) != "zip":
        return None
    members = read_members(place)
    return partial(_read, place, members) if {"data", "policy.pth"} <= members.keys() else None


def _read(file: File, members: dict[str, Source]) -> Checkpoint:
    verify(members["data"])
    data = read_json(members["data"])
    step = data.get("num_timesteps") if type(data.get("num_timesteps")) is int else None
    version = members.get("_stable_baselines3_version", Memory(b"")).read(0, 20).decode("latin-1")
    tensors = read_state_dict(members["policy.pth"])[0]
    model = Model(tensors, file.label, step, agent=partial(_agent, file, data))
    return single("stable-baselines3", model, f"Stable-Baselines3 {version}".strip())


def _unpickled(file: File, data: dict[str, Any], key: str) -> Document:
    try:
        return Document(
            Memory(base64.b64decode(dig(data, key, ":serialized:") or b"?"), file.label)
        )
    except (binascii.Error, TypeError, ValueError) as error:
        raise damaged(file.label, f"its {key} cannot be decoded") from error


def _agent(file: File, data: dict[str, Any]) -> Agent:
    documents = (_unpickled(file, data, key) for key in ("observation_space", "action_space"))
    observations, actions = (read_space(document.root, document) for document in documents)
    cls = qualified_name(_unpickled(file, data, "policy_class").root)
    options = fields(data.get("policy_kwargs"))
    if ":serialized:" in options:
        document = _unpickled(file, data, "policy_kwargs")
        options = document.plain(fields(document.root))
    algorithm = _ALGORITHMS.get(cls)
    extractor = str(options.get("features_extractor_class", "FlattenExtractor")).rpartition(".")[2]
    is_squashed = algorithm in ("SAC", "TD3") or options.get("squash_output") is True
    values = {
        **options,
        "use_sde": data.get("use_sde"),
        "normalize_actions": is_squashed,
        "clip_actions": True,
    }
    normalization = _normalization(file, data, "n_steps" in data and "buffer_size" not in data)
    return Agent(
        "SB3",
        "PPO" if algorithm == "A2C" and "clip_range" in data else algorithm,
        actions,
        {None: Observer(observations, (*(normalization or ()), _flattening(observations)))},
        (SavedConfig("the zip's data", values),),
        warnings=(_UNTOLD,) if normalization is None else (),
        unknown_class=None if algorithm else cls.rpartition(".")[2],
        custom_network=(
            None if extractor == "FlattenExtractor" else f"behind the extractor {extractor}"
        ),
    )


def _flattening(space: Space | None) -> ObservationStep:
    if space and any(len(leaf.shape) == 3 and leaf.dtype == "uint8" for _, leaf in space.leaves()):
        return Unknown(
            "Stable-Baselines3 rescales and transposes its images, which is not implemented"
        )
    return Flatten(sort_keys=False)


def _normalization(
    file: File, data: dict[str, Any], is_on_policy: bool
) -> list[ObservationStep] | None:
    """A VecNormalize is saved apart. None where nothing tells whether there was one.

    Only an on-policy zip shows it, by having a raw observation beside the last one.
    """
    if data.get("_last_original_obs") is None:
        return []
    found = _statistics_beside(file)
    if not found and not is_on_policy:
        return None
    if len(found) != 1:
        where = f"any of {listing(f.name for f in found)}" if found else "no file beside it"
        return [Unknown(f"it was trained with VecNormalize, whose statistics are in {where}")]
    document = Document(found[0])
    if class_name(document.root) != "VecNormalize":
        raise damaged(document.label, "it should hold a VecNormalize, and does not")
    state = fields(document.root)
    if not state.get("norm_obs"):
        return []
    if isinstance(state.get("obs_rms"), dict):
        return [Unknown("its VecNormalize is over a Dict, which is not implemented")]
    mean, variance = (document.array(dig(state, "obs_rms", key)) for key in ("mean", "var"))
    scale = (variance + (document.number(state.get("epsilon")) or 0)) ** 0.5
    clip = document.number(state.get("clip_obs"))
    raw, last = (_unpickled(file, data, key) for key in ("_last_original_obs", "_last_obs"))
    seen, step = (
        last.array(last.root),
        Normalize((Moments(mean, scale),), clip, found[0].name, False),
    )
    if is_on_policy:  # its raw observation is the first, so there is nothing to compare
        return [step]
    if seen.shape[1:] == mean.shape and raw.array(raw.root).shape == seen.shape:
        gap = abs(
            ((raw.array(raw.root) - mean) / scale).clip(-(clip or 1e9), clip or 1e9) - seen
        ).max()
        if gap < 1e-3:
            return [step]
    warning = (
        f"{found[0].name} doesn't reproduce its last observation, so it is from another step or"
        " model."
    )
    return [replace(step, warning=warning)]


def _statistics_beside(file: File) -> list[File]:
    stem = file.name.removesuffix(".zip")
    folders = filter(None, (file.parent.folders.get(stem), file.parent))  # the first is RL Zoo's
    found = [statistics for folder in folders for _, statistics in folder.matching(_STATISTICS)]
    steps = re.search(r"_[0-9]+_steps$", stem)  # as CheckpointCallback names them
    return [one for one in found if not steps or one.name.endswith(f"{steps[0]}.pkl")]
