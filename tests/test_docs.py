"""The examples in the README and docs/ are true, and their links lead somewhere."""

import inspect
import re

import pytest
import tomli

import ckptconv
from ckptconv.core import facts
from ckptconv.frameworks.registry import POLICY_SETTINGS
from ckptconv.policy.lowering.settings import COMMON_KEYS
from tests.support import reference
from tests.support.cases import ROOT
from tests.support.transcripts import BLOCK, PAGES, as_of_today


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda page: page.name
)
def test_examples_run_and_show_their_real_output(page):
    """`python -m tests.support.transcripts` brings the pages up to date."""
    assert as_of_today(page) == page.read_text()


def test_every_dependency_has_its_job_in_the_table():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {key: v for key, v in project["optional-dependencies"].items() if key != "dev"}
    requirements = [*project["dependencies"], *(one for some in extras.values() for one in some)]
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements} | set(extras)
    text = (ROOT / "docs" / "installing.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text()
        headings = [
            re.sub(r"[^\w -]", "", line).lower().replace(" ", "-")
            for line in re.findall("^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings, (target, anchor)


@pytest.mark.parametrize(
    ("page", "keys"), [("policies.md", COMMON_KEYS + POLICY_SETTINGS), ("errors.md", facts.KEYS)]
)
def test_every_setting_is_documented(page, keys):
    text = (ROOT / "docs" / page).read_text()
    assert [key for key in keys if f"`{key}`" not in text] == []


def test_the_reference_is_that_of_the_docstrings():
    """`python -m tests.support.reference` writes it again."""
    assert reference.PAGE.read_text() == reference.build_page()


def test_the_reference_explains_every_argument():
    functions = reference.list_public_functions().values()
    public = filter(inspect.isfunction, (getattr(ckptconv, name) for name in ckptconv.__all__))
    assert set(public) <= set(functions)
    for function in functions:
        explained = dict(reference.parse_docstring(function))["parameters"]
        assert {one.name for one in explained} == set(inspect.signature(function).parameters)
