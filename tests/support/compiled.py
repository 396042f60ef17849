"""A policy folder's C, compiled and called as a user's program would."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from tests.support.cases import assert_close, numbers

STRICTLY = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
_SIZES = """#include "policy.h"
const int state_size = sizeof(policy_state), action_size = POLICY_ACTION_SIZE;
const int obs_size = POLICY_OBS_SIZE;
"""


def compile_c(*arguments, compiler="gcc"):
    done = subprocess.run(
        [compiler, *STRICTLY, *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[:3000]


class InC:
    def __init__(self, folder):
        folder = Path(folder).resolve()
        sizes, library = (folder.with_name(f"{folder.name}-sizes.{end}") for end in ("c", "so"))
        sizes.write_text(_SIZES)
        compile_c(
            "-shared", "-fPIC", "-I", folder, folder / "policy.c", sizes, "-lm", "-o", library
        )
        self.library = ctypes.CDLL(str(library))
        self.state = (ctypes.c_double * (self._size("state") // 8 + 1))()

    def _size(self, name):
        return ctypes.c_int.in_dll(self.library, f"{name}_size").value

    def reset(self):
        self.library.policy_reset(self.state)

    def act(self, obs, reward=0.0, mask=None):
        """Returns None where the observation is refused."""
        given = np.float32(numbers(obs))
        assert given.size == self._size("obs")
        action = np.zeros(self._size("action"), np.float32)
        allowed = None if mask is None else bytes(map(bool, mask))
        arguments = [given.ctypes, ctypes.c_float(reward), allowed, action.ctypes]
        return None if self.library.policy_act(self.state, *arguments) else action


def assert_plays_in_c(folder, episodes):
    policy = InC(folder)
    for episode in episodes:
        policy.reset()
        for step in episode:
            action = policy.act(step["obs"], step.get("reward", 0.0), step.get("action_mask"))
            assert_close(action, step["action"])
