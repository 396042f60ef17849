"""--force replaces what ckptconv wrote, and never what the user wrote or edited."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.cases import ROOT, case, contents

RELEASED = ROOT / "fixtures" / "released"
MODEL = ("convert", case("hf-tied").source, "out", "--force")
POLICY = ("extract-policy", case("rllib-old-filter-2.10").source, "out", "--force")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((MODEL, name) for name in ("README.md", "NOTICE.md", "config.json", "LICENSE")),
        *((POLICY, name) for name in ("README.md", "__init__.py", "policy.py", "policy.json")),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_file_that_was_written_or_edited_stops_it(cli, command, name):
    cli(*command)
    cli(*command)
    with Path("out", name).open("a") as file:
        file.write("\n \n")
    before = contents("out")
    assert name in cli(*command, exits=2).err
    assert contents("out") == before


@pytest.mark.parametrize("command", [MODEL, POLICY], ids=["model", "policy"])
def test_line_ends_that_git_changed_are_no_edit(cli, command):
    cli(*command)
    before = contents("out")
    readme = Path("out/README.md")
    readme.write_bytes(readme.read_bytes().replace(b"\n", b"\r\n"))
    cli(*command)
    assert contents("out") == before


@pytest.mark.parametrize(
    "manifest",
    sorted(RELEASED.glob("*/**/policy.json")),
    ids=lambda p: str(p.relative_to(RELEASED)),
)
def test_a_policy_folder_of_a_release_is_replaced_if_it_has_digests(cli, manifest):
    shutil.copytree(manifest.parent, "out", ignore=shutil.ignore_patterns("__pycache__"))
    before = contents("out")
    has_digests = "sha256" in json.loads(manifest.read_text())
    said = cli(*POLICY, exits=0 if has_digests else 2).err
    assert has_digests or ("that you have edited" in said and "policy.py" in said)
    assert (contents("out") != before) == has_digests


def test_a_template_that_nothing_replaces_stops_it_in_a_folder_of_save_pretraineds(cli):
    shutil.copytree(case("hf-tied").source, "out")
    cli(*MODEL, "--dry-run")
    Path("out/chat_template.jinja").write_text("{{ mine }}")
    assert "chat_template.jinja" in cli(*MODEL, exits=2).err
