"""Sample Factory's .pth file of one policy."""

from __future__ import annotations

import re
from functools import partial

from ckptconv.core.model import Opener
from ckptconv.formats.probe import Probe
from ckptconv.formats.records import get_nested
from ckptconv.frameworks.torch.agents import Library, get_state_keys, read_agent

_LIBRARY = Library(
    name="Sample Factory",
    load_policy=f"{__package__}.lowering:load_policy",
    known_entries=re.compile(r"model|optimizer|curr_lr|best_performance"),
)


def find_by_content(probe: Probe) -> Opener | None:
    names = get_state_keys(probe, "model")
    if not probe.document or not any(name.startswith("action_parameterization.") for name in names):
        return None
    frames = probe.document.number(get_nested(probe.document.root, "env_steps"))
    step = frames if type(frames) is int else None
    return partial(read_agent, probe, _LIBRARY, [("model",)], step)
