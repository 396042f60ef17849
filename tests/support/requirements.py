"""python -m tests.support.requirements [--lowest] [EXTRA ...]: what pyproject.toml asks for."""

import re
import sys

import tomli

from tests.support.cases import ROOT

if __name__ == "__main__":
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = list(project["dependencies"])
    for extra in set(sys.argv[1:]) - {"--lowest"}:
        wanted += project["optional-dependencies"][extra]
    if "--lowest" in sys.argv:
        wanted = [re.sub(r">=([^,;]+)[^;]*", r"==\1", requirement) for requirement in wanted]
    print("\n".join(wanted))
