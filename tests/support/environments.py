"""Other Pythons and programs for the slow tests. `make slow` builds them."""

import os
import subprocess
from pathlib import Path

from tests.support.cases import ROOT

RECIPES = ROOT / "fixtures" / "recipes"
OTHERS = Path(os.environ.get("CKPTCONV_ENVS", ROOT / ".venv" / "others"))


def program_of(environment, name):
    program = OTHERS / environment / "bin" / name
    assert program.exists(), f"{program} is missing: run `make slow`"
    return program


def python_of(environment):
    return program_of(environment, "python")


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
