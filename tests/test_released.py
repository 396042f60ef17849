"""What each release promised still holds."""

import json
import re
import shutil
from pathlib import Path

import pytest

import ckptconv
from ckptconv.policy.runtime import policy
from tests.policy.test_refusals import Sine
from tests.support import release as pinned
from tests.support import surface
from tests.support.cases import ROOT, assert_plays, case, runtime_of

RELEASES = sorted((ROOT / "fixtures" / "released").iterdir())
UNRELEASED = set((ROOT / "fixtures" / "unreleased-surface.txt").read_text().splitlines())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def facts_of(release):
    return set((release / "surface.txt").read_text().splitlines())


def test_the_surface_keeps_all_that_was_released_and_grows_only_on_purpose():
    assert surface.facts() == set().union(*map(facts_of, RELEASES), UNRELEASED)


def test_every_json_key_is_documented():
    code = re.findall("`([^`]*)`", (ROOT / "docs" / "json.md").read_text())
    words = set(re.findall(r"\w+", " ".join(code)))
    facts = facts_of(RELEASES[-1]) | UNRELEASED
    keys = {fact.rpartition(".")[2] for fact in facts if fact.startswith("json ")}
    assert keys - words == {"*"}


@each_release
@pytest.mark.parametrize("backend", ["numpy", "torch", "onnx"])
def test_a_released_policy_folder_acts_with_its_own_runtime_and_with_todays(release, backend):
    folder = shutil.copytree(release / "policy", "policy")
    episodes = case(pinned.POLICY).models["default_policy"]["episodes"]
    for runtime in (runtime_of(folder), policy):
        assert_plays(runtime.load(folder, backend=backend), episodes)
    assert ckptconv.inspect(folder, check=True).check.checksums.verified


@each_release
def test_a_released_watch_destination_is_carried_on(cli, release):
    shutil.copytree(release / "watch", "out", symlinks=True)
    command = ["watch", pinned.the_watched_run(), "out", *pinned.WATCH_FLAGS.split(), "--json"]
    assert cli(*command, "--keep", 2).json["exported"] == []
    assert cli(*command).json["pruned"] == ["dc709_00001-step-6"]
    assert [
        export["state"] for export in json.loads(Path("out/watch.json").read_text())["exports"]
    ] == ["done", "pruned"]
    assert_plays(
        policy.load("out/dc709_00001-step-8"),
        case("tune-pbt-2.10").models["default_policy"]["episodes"],
    )


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)
def test_the_formats_that_came_after_the_first_release_open(release):
    for name, model in case(pinned.MULTI_AGENT).models.items():
        assert_plays(policy.load(release / "team", policy_id=name), model["episodes"])
    (custom,) = case(pinned.CUSTOM).models.values()
    assert_plays(policy.load(release / "custom"), custom["episodes"])
    assert ckptconv.inspect(release / "model.gguf", check=True).check.checksums.verified
    assert ckptconv.diff(pinned.CHAT, release / "model.gguf", atol=0.005).equal


@pytest.mark.parametrize("release", RELEASES[2:], ids=lambda path: path.name)
def test_what_came_with_the_second_major_release_opens(cli, release):
    (robot,) = (model for model in case(pinned.ROBOT).models.values() if "episodes" in model)
    assert_plays(policy.load(release / "robot"), robot["episodes"])
    cli("diff", case(pinned.FOLDER).source, release / "folder")
    command = ["convert", case(pinned.FOLDER).source, "out", "--force"]
    config = shutil.copytree(release / "folder", Path("out")) / "config.json"
    saved = config.read_bytes()
    config.write_bytes(saved + b" ")
    assert "config.json" in cli(*command, exits=2).err
    config.write_bytes(saved)
    cli(*command)


def test_this_version_is_pinned():
    assert RELEASES[-1].name == ckptconv.__version__


@pytest.mark.parametrize("backend", ["torch", "onnx"])
def test_a_folder_that_trust_made_in_1_0_0_still_acts(backend):
    folder = ROOT / "fixtures" / "made-by-1.0.0" / "trust"
    episodes = case("rllib-old-custom-episodes-2.10").models["default_policy"]["episodes"]
    assert_plays(policy.load(folder, backend=backend), episodes)


def test_a_folder_that_weights_only_made_in_1_0_0_still_takes_a_network():
    folder = ROOT / "fixtures" / "made-by-1.0.0" / "weights-only"
    episodes = case("rllib-new-custom-episodes-2.42").models["default_policy"]["episodes"]
    assert_plays(policy.load(folder, network=Sine()), episodes)
