"""Pins what this version writes, in fixtures/released/VERSION. It needs `make slow`'s environments.

fixtures/recipes/offline python -m tests.support.release
"""

import os
import shutil
import tempfile
from pathlib import Path

import ckptconv
from ckptconv.cli.main import run
from tests.support import surface
from tests.support.cases import ROOT, case
from tests.support.environments import python_of

POLICY = "rllib-new-ppo-lstm-prev-2.42"
MULTI_AGENT = "rllib-old-multiagent-2.0"
CUSTOM = "rllib-code-entity-attention-2.61"  # whose policy.json is of format 2
ROBOT = "rsl-rl-3-lstm-normalizer"
FOLDER = "hf-tied"  # whose weights list its other files
CHAT = ROOT / "fixtures" / "chat" / "base"
WATCH_FLAGS = "--once --interval 0.01 --extract-policy --best episode_reward_mean --mode max"
_FIXED_TIME = 1_700_000_000


def the_watched_run():
    """A watch knows a save by its files' times, which git doesn't keep."""
    copy = Path(shutil.copytree(case("tune-pbt-2.10").source, "run"))
    for path in copy.rglob("*"):
        os.utime(path, (_FIXED_TIME, _FIXED_TIME))
    return copy


def pin(release):
    release.mkdir()
    ckptconv.extract_policy(case(POLICY).source, release / "policy", onnx=True)
    ckptconv.extract_policy(case(MULTI_AGENT).source, release / "team")
    code = case(CUSTOM).folder / case(CUSTOM).spec["code"]
    python = str(python_of("ray261"))
    ckptconv.extract_policy(case(CUSTOM).source, release / "custom", code=str(code), python=python)
    ckptconv.convert(CHAT, release / "model.gguf", dtype="q8_0")
    ckptconv.extract_policy(case(ROBOT).source, release / "robot")
    ckptconv.convert(case(FOLDER).source, release / "folder")
    watch = ["watch", str(the_watched_run()), str(release / "watch"), "--keep", "2"]
    assert run([*watch, *WATCH_FLAGS.split()]) == 0
    (release / "surface.txt").write_text("\n".join(sorted(surface.facts())) + "\n")
    (ROOT / "fixtures" / "unreleased-surface.txt").write_text("")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        pin(ROOT / "fixtures" / "released" / ckptconv.__version__)
