"""rsl_rl's model_N.pt. Before release 4 it has one state dict, and since then one for each role."""

from __future__ import annotations

import re
from functools import partial

from ckptconv.core.model import Opener
from ckptconv.formats.probe import Probe
from ckptconv.frameworks.torch.agents import Library, get_state_keys, read_agent

FILE_NAME = re.compile(r"model_(?P<step>[0-9]{1,18})\.pt")
JOINT_ENTRY = "model_state_dict"

_LIBRARY = Library(
    name="rsl_rl",
    load_policy=f"{__package__}.policy_specs:load_policy",
    # A discriminator is a fork's, and only ever gives rewards.
    known_entries=re.compile(
        r"(model|actor|student|teacher|(target_)?critic|rnd|return_normalizer|\w*optimizer"
        r"|((privileged|critic)_)?obs_norm)_state_dict|log_alpha|max_abs_return|rnd_\w+|infos"
        r"|\w*discriminator\w*|amp_\w*normalizer\w*"
    ),
)
_ACTOR_TENSOR = re.compile(r"(actor|student)\w*\..*")


def find_by_content(probe: Probe) -> Opener | None:
    has_own_entries = {"iter", "infos"}.issubset(get_state_keys(probe))
    entry = _find_policy_entry(probe) if has_own_entries else None
    if entry is None:
        return None
    # Release 1 doesn't update `iter` while it trains.
    named = FILE_NAME.fullmatch(probe.file.name)
    step = int(named["step"]) if named else None
    return partial(read_agent, probe, _LIBRARY, [(entry,)], step)


def _find_policy_entry(probe: Probe) -> str | None:
    for key in ("actor_state_dict", "student_state_dict"):
        if get_state_keys(probe, key):
            return key
    has_actor = any(map(_ACTOR_TENSOR.fullmatch, get_state_keys(probe, JOINT_ENTRY)))
    return JOINT_ENTRY if has_actor else None
