"""Reading the .zip that Stable-Baselines3 saves.

    model.zip
        data                          JSON; what JSON cannot hold is {":serialized:": a pickle}
        policy.pth                    the state dict
        _stable_baselines3_version    text

If training went through a VecNormalize, its statistics are in a separate pickle near the zip.
"""

from __future__ import annotations

import base64
import binascii
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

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
from ckptconv.core.left_out import NO_WEIGHTS, OF_NO_MODEL, TRAINING_STATE, LeftOut, Reason
from ckptconv.core.model import Checkpoint, single
from ckptconv.core.spaces import Space
from ckptconv.errors import damaged, listing
from ckptconv.formats.document import Document
from ckptconv.formats.gym_spaces import read_space
from ckptconv.formats.records import class_name, dig, fields, qualified_name
from ckptconv.formats.text import decode, read_json
from ckptconv.formats.zip_archive import read_members
from ckptconv.readers.reader import Opener, Probe, Reader
from ckptconv.readers.single_file import read_state_dict
from ckptconv.storage.checksums import verify
from ckptconv.storage.sources import Memory, Source
from ckptconv.storage.tree import File

_ALGORITHM_BY_POLICY_CLASS = {
    "stable_baselines3.common.policies.ActorCriticPolicy": "A2C",
    "stable_baselines3.sac.policies.SACPolicy": "SAC",
    "stable_baselines3.td3.policies.TD3Policy": "TD3",
    "stable_baselines3.dqn.policies.DQNPolicy": "DQN",
}
_DEFAULT_EXTRACTOR = "FlattenExtractor"
_MOST_VERSION_BYTES = 20
_FIRST_HEADER_BYTES = 512
_USED_MEMBERS = ("data", "policy.pth", "_stable_baselines3_version")
_IMAGE_AXES = 3

_STATISTICS_FILE = re.compile(r".*norm.*\.pkl", re.IGNORECASE)
_STEPS_SUFFIX = re.compile(r"_[0-9]+_steps$")  # as CheckpointCallback names its files
_NO_CLIP = 1e9
_TOLERANCE = 1e-3  # between a normalised observation as saved and as recomputed
_NO_STATISTICS_WARNING = (
    "it is assumed that no VecNormalize was used. If one was, put its .pkl beside the zip."
)


@dataclass(frozen=True)
class _ZipData:
    """The attributes of the saved algorithm, from the member "data" of the zip `file`."""

    file: File
    values: dict[str, Any]

    def unpickle(self, key: str) -> Document:
        """Open an attribute that is stored as a pickle in base64."""
        encoded = dig(self.values, key, ":serialized:") or b""
        try:
            return Document(Memory(base64.b64decode(encoded), self.file.label))
        except (binascii.Error, TypeError, ValueError) as error:
            raise damaged(self.file.label, f"its {key} cannot be decoded") from error

    def space(self, key: str) -> Space | None:
        document = self.unpickle(key)
        return read_space(document.root, document)

    @property
    def is_on_policy(self) -> bool:
        """Whether the algorithm learns from rollouts, as PPO does, not from a replay buffer."""
        return "n_steps" in self.values and "buffer_size" not in self.values


class _Normalization(NamedTuple):
    """What a VecNormalize did to observations, and what had to be assumed about it."""

    steps: tuple[ObservationStep, ...] = ()
    warnings: tuple[str, ...] = ()


def _probe(probe: Probe) -> Opener | None:
    """Recognise the zip by its members, whatever it is called."""
    if probe.container != "zip":
        return None
    first_member = probe.file.read(0, _FIRST_HEADER_BYTES)
    if b"/data.pkl" in first_member:  # a torch file, whose long directory needn't be read twice
        return None
    members = read_members(probe.file)
    if "data" not in members or "policy.pth" not in members:
        return None
    return partial(_read, probe.file, members)


READER = Reader(by_content=_probe, spare_files={re.compile(r"(.*/)?evaluations\.npz"): NO_WEIGHTS})


def _read(file: File, members: dict[str, Source]) -> Checkpoint:
    """Read the weights. How the policy acts is read later, and only if that is asked for."""
    verify(members["data"])
    data = _ZipData(file, read_json(members["data"]))
    timesteps = data.values.get("num_timesteps")
    step = timesteps if type(timesteps) is int else None
    version = ""
    if version_file := members.get("_stable_baselines3_version"):
        version = decode(version_file.read(0, _MOST_VERSION_BYTES), errors="replace")
    model = read_state_dict(members["policy.pth"])
    model = replace(model, step=step, agent=partial(_read_agent, data))
    others = [name for name in members if name not in _USED_MEMBERS]
    model = model.leaving_out([LeftOut(name, "file", _why_not(name)) for name in others])
    return single("stable-baselines3", model, producer=f"Stable-Baselines3 {version}".strip())


def _why_not(member: str) -> Reason:
    """Why a member of the zip is left out. pytorch_variables.pth has SAC's entropy coefficient."""
    if member.endswith("optimizer.pth") or member == "pytorch_variables.pth":
        return TRAINING_STATE
    return OF_NO_MODEL if member.endswith(".pth") else NO_WEIGHTS


def _read_agent(data: _ZipData) -> Agent:
    """Describe how the policy acts: its algorithm, spaces, settings and observation steps."""
    observations = data.space("observation_space")
    actions = data.space("action_space")
    policy_class = qualified_name(data.unpickle("policy_class").root)
    algorithm = _algorithm_of(policy_class, data)
    options = _policy_options(data)
    is_squashed = algorithm in ("SAC", "TD3") or options.get("squash_output") is True
    settings = {
        **options,
        "use_sde": data.values.get("use_sde"),
        "normalize_actions": is_squashed,
        "clip_actions": True,
    }
    normalization = _find_normalization(data)
    steps = (*normalization.steps, _flatten_step(observations))
    return Agent(
        api="SB3",
        algorithm=algorithm,
        action_space=actions,
        observers={None: Observer(observations, steps)},
        configs=(SavedConfig("the zip's data", settings),),
        warnings=normalization.warnings,
        unknown_class=None if algorithm else _short_name(policy_class),
        custom_network=_custom_network(options),
    )


def _algorithm_of(policy_class: str, data: _ZipData) -> str | None:
    """The algorithm that trained a policy of this class, or None if the class is not known."""
    algorithm = _ALGORITHM_BY_POLICY_CLASS.get(policy_class)
    if algorithm == "A2C" and "clip_range" in data.values:  # PPO uses the same class as A2C
        return "PPO"
    return algorithm


def _policy_options(data: _ZipData) -> dict[Any, Any]:
    """The policy_kwargs, which are plain JSON unless they hold something like a class."""
    options = fields(data.values.get("policy_kwargs"))
    if ":serialized:" in options:
        document = data.unpickle("policy_kwargs")
        options = document.plain(fields(document.root))
    return options


def _custom_network(options: dict[Any, Any]) -> str | None:
    """Words that name the policy's features extractor, or None if it is the default one."""
    extractor = _short_name(str(options.get("features_extractor_class", _DEFAULT_EXTRACTOR)))
    if extractor == _DEFAULT_EXTRACTOR:
        return None
    return f"behind the extractor {extractor}"


def _short_name(class_path: str) -> str:
    return class_path.rpartition(".")[2]


def _flatten_step(space: Space | None) -> ObservationStep:
    """The step that makes an observation one vector, or an unknown step if it holds an image."""
    if space and any(_is_image(leaf) for _, leaf in space.leaves()):
        return Unknown(
            "Stable-Baselines3 rescales and transposes its images, which is not implemented"
        )
    return Flatten(sort_keys=False)


def _is_image(space: Space) -> bool:
    return len(space.shape) == _IMAGE_AXES and space.dtype == "uint8"


def _find_normalization(data: _ZipData) -> _Normalization:
    """Work out whether training went through a VecNormalize, and read it if so.

    Only an on-policy zip shows that it did, by having a raw observation beside the last one. An
    off-policy zip has a raw observation either way.
    """
    if data.values.get("_last_original_obs") is None:
        return _Normalization()
    candidates = _statistics_files_near(data.file)
    if len(candidates) == 1:
        return _Normalization(steps=_read_vec_normalize(candidates[0], data))

    if candidates:
        where = f"any of {listing(file.name for file in candidates)}"
    elif data.is_on_policy:
        where = "no file beside it"
    else:
        return _Normalization(warnings=(_NO_STATISTICS_WARNING,))
    unknown = Unknown(f"it was trained with VecNormalize, whose statistics are in {where}")
    return _Normalization(steps=(unknown,))


def _statistics_files_near(zip_file: File) -> list[File]:
    """The files whose place and name suggest that they hold this zip's VecNormalize."""
    stem = zip_file.name.removesuffix(".zip")
    folders = [zip_file.parent]
    if zoo_folder := zip_file.parent.folders.get(stem):  # RL Zoo names a folder after the zip
        folders.insert(0, zoo_folder)
    files = [file for folder in folders for _, file in folder.matching(_STATISTICS_FILE)]
    if suffix := _STEPS_SUFFIX.search(stem):
        return [file for file in files if file.name.endswith(f"{suffix[0]}.pkl")]
    return files


def _read_vec_normalize(file: File, data: _ZipData) -> tuple[ObservationStep, ...]:
    """The one step of a pickled VecNormalize, or no step if it leaves observations alone."""
    document = Document(file)
    if class_name(document.root) != "VecNormalize":
        raise damaged(document.label, "it should hold a VecNormalize, and does not")
    state = fields(document.root)
    if not state.get("norm_obs"):
        return ()
    if isinstance(state.get("obs_rms"), dict):
        return (Unknown("its VecNormalize is over a Dict, which is not implemented"),)

    mean = document.array(dig(state, "obs_rms", "mean"))
    variance = document.array(dig(state, "obs_rms", "var"))
    epsilon = document.number(state.get("epsilon")) or 0
    moments = Moments(mean=mean, scale=(variance + epsilon) ** 0.5)
    clip = document.number(state.get("clip_obs"))
    step = Normalize(moments=(moments,), clip=clip, source=file.name, keeps_dtype=False)
    if _contradicts_last_observation(data, moments, clip):
        warning = (
            f"{file.name} doesn't reproduce its last observation, so it is from another step or"
            " model."
        )
        step = replace(step, warning=warning)
    return (step,)


def _contradicts_last_observation(data: _ZipData, moments: Moments, clip: float | None) -> bool:
    """Whether the statistics fail to turn the zip's raw observation into its normalised one."""
    raw_document = data.unpickle("_last_original_obs")
    normalized_document = data.unpickle("_last_obs")
    normalized = normalized_document.array(normalized_document.root)
    if data.is_on_policy:  # its raw observation is the first, so there is nothing to compare
        return False

    # Both have one row for each of the parallel environments.
    if normalized.shape[1:] != moments.mean.shape:
        return True
    raw = raw_document.array(raw_document.root)
    if raw.shape != normalized.shape:
        return True
    limit = clip or _NO_CLIP
    recomputed = ((raw - moments.mean) / moments.scale).clip(-limit, limit)
    is_close = abs(recomputed - normalized).max() < _TOLERANCE
    return not is_close
