"""Other Pythons for the slow tests. `make slow` builds them."""

import os
import subprocess
from pathlib import Path

from tests.support.cases import ROOT

RECIPES = ROOT / "fixtures" / "recipes"


def python_of(name):
    python = (
        Path(os.environ.get("CKPTCONV_ENVS", ROOT / ".venv" / "others")) / name / "bin" / "python"
    )
    assert python.exists(), f"{python} is missing: run `make slow`"
    return python


def offline(*command, **options):
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **options.pop("env", {})}
    done = subprocess.run(
        [RECIPES / "offline", *map(str, command)],
        capture_output=True,
        text=True,
        env=environment,
        **options,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
