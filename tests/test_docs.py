"""The examples in the README and docs/ run, page by page, and their links lead somewhere."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ckptconv.policy.lowering.settings import KEYS
from tests.support.cases import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(
    r"(?<!<!-- illustration -->\n)^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE
)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, monkeypatch):
    Path("fixtures").symlink_to(ROOT / "fixtures")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    namespace = {}
    for language, code in EXAMPLE.findall(page.read_text()):
        if language == "sh":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            importlib.invalidate_caches()
            exec(code, namespace)
    for name in list(sys.modules):  # the policy folders that the page imported
        if Path(name.partition(".")[0], "policy.py").exists():
            del sys.modules[name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text()
        headings = [
            re.sub(r"[^\w -]", "", line).lower().replace(" ", "-")
            for line in re.findall("^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings, (target, anchor)


def test_every_setting_is_documented():
    text = (ROOT / "docs" / "policies.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in text] == []
