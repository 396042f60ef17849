"""Reading the .zip that Stable-Baselines3 saves, or a folder that it was unpacked into.

model.zip
    data                          JSON; what JSON cannot hold is {":serialized:": a pickle}
    policy.pth                    the state dict
    _stable_baselines3_version    text
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NoReturn

from ckptconv.core.left_out import (
    NO_WEIGHTS,
    STRAY_TENSORS,
    TRAINING_STATE,
    LeftOut,
    Reason,
    make_left_out,
)
from ckptconv.core.model import Checkpoint, Model, Opener, make_single_model_checkpoint
from ckptconv.errors import UnsupportedError
from ckptconv.formats.probe import Probe
from ckptconv.frameworks.sb3.members import DATA, V2_WEIGHTS, VERSION, WEIGHTS, read_sb3_members
from ckptconv.readers.state_dict_file import read_state_dict
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File, Folder

FORMAT = "stable-baselines3"
# pytorch_variables.pth, which was once tensors.pth, has SAC's entropy coefficient.
_TRAINING_MEMBER = re.compile(r".*optimizer\.pth|pytorch_variables\.pth|tensors\.pth")


def find(location: File | Folder) -> Opener | None:
    """Return an opener for an unpacked zip, given its folder, `data` or `policy.pth`."""
    if isinstance(location, File):
        return find(location.parent) if location.name in (DATA, WEIGHTS) else None
    if DATA not in location.files or WEIGHTS not in location.files:
        return None
    used = {name: file for name, file in location.files.items() if name in (DATA, WEIGHTS, VERSION)}
    return partial(_read, location, used)


def find_by_content(probe: Probe) -> Opener | None:
    """Recognise the zip by its members, whatever it is called."""
    members = read_sb3_members(probe.file) if probe.container == "zip" else None
    if members and V2_WEIGHTS in members:
        return partial(_read_version_2, probe.file, members)
    return partial(_read, probe.file, members) if members else None


def _read(location: File | Folder, members: Mapping[str, Source]) -> Checkpoint:
    """Read the weights. The policy spec is read later, and only if it is needed."""
    from ckptconv.frameworks.sb3.policy_specs import read_policy_spec
    from ckptconv.frameworks.sb3.saved_model import SavedModel

    saved = SavedModel.read(location, members)
    model = read_state_dict(members[WEIGHTS])
    load_policy = partial(read_policy_spec, saved, list(model.tensors))
    model = replace(model, step=saved.timesteps, load_policy=load_policy)
    others = [name for name in members if name not in (DATA, WEIGHTS, VERSION)]
    model = model.with_left_out([LeftOut(name, "file", _classify_member(name)) for name in others])
    producer = f"Stable-Baselines3 {saved.version}".strip()
    return make_single_model_checkpoint(FORMAT, model, producer)


def _read_version_2(file: File, members: Mapping[str, Source]) -> Checkpoint:
    """Read the TensorFlow variables that Stable-Baselines 2 saved. Its policies cannot act here."""
    from ckptconv.formats.npz import read_npz  # this imports NumPy

    def refuse_policy(overrides: object) -> NoReturn:
        raise UnsupportedError(
            f"{file.label} is from Stable-Baselines 2, whose TensorFlow policies ckptconv cannot "
            "rebuild. `ckptconv convert` gives its weights."
        )

    model = Model(read_npz(members[V2_WEIGHTS]), file.label, load_policy=refuse_policy)
    others = [name for name in members if name != V2_WEIGHTS]
    model = model.with_left_out(make_left_out(others, "file", NO_WEIGHTS))
    return make_single_model_checkpoint("stable-baselines", model, producer="Stable-Baselines 2")


def _classify_member(member: str) -> Reason:
    if _TRAINING_MEMBER.fullmatch(member):
        return TRAINING_STATE
    return STRAY_TENSORS if member.endswith(".pth") else NO_WEIGHTS
