"""The saves in fixtures/layouts/, each with the live model's weights."""

import shutil
from pathlib import Path

from safetensors.torch import load_file

from tests.support.cases import ROOT, described

LAYOUTS = ROOT / "fixtures" / "layouts"


def copy(name):
    return Path(shutil.copytree(LAYOUTS / name / "input", "in"))


def live_weights(name):
    return load_file(LAYOUTS / name / "expected.safetensors")


def assert_holds(path, weights):
    assert described(load_file(path)) == described(weights)
