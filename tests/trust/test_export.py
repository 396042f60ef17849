import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cases import Case, assert_plays, case, contents, runtime_of
from tests.support.environments import RECIPES, offline, python_of

CUSTOM = case("rllib-new-custom-module-2.42").source


def test_an_interpreter_without_ray_is_named(cli):
    Path("bare").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    Path("bare").chmod(0o755)
    said = cli("extract-policy", CUSTOM, "policy", "--trust", "--python", "./bare", exits=2).err
    assert "warning: --trust runs the checkpoint's code" in said
    assert "./bare" in said and "--python" in said and not Path("policy").exists()


def test_an_interpreter_that_crashes_is_explained(cli):
    Path("crash").write_text("#!/bin/sh\nkill -SEGV $$\n")
    Path("crash").chmod(0o755)
    assert (
        "bytecode"
        in cli("extract-policy", CUSTOM, "policy", "--trust", "--python", "./crash", exits=2).err
    )


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom")
    for environment, api in (("ray261", "new"), ("ray210", "old")):
        offline(python_of(environment), RECIPES / "rllib_custom.py", folder, api)
    return folder


def trusting(source, folder, environment, *flags, **options):
    command = [
        sys.executable,
        "-m",
        "ckptconv",
        "extract-policy",
        source,
        folder,
        "--trust",
        "--python",
        python_of(environment),
        "--json",
    ]
    done = subprocess.run([RECIPES / "offline", *command, *flags], capture_output=True, **options)
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["new-filter-2.61", "new-recurrent-2.61", "old-model", "old-lstm"])
def test_an_export_plays_rllibs_episodes_with_no_ray_and_none_of_the_users_code(made, name):
    one = Case(made / f"rllib-{name}")
    report = trusting(one.source, "policy", "ray261" if "new" in name else "ray210", "--onnx")
    assert "differ by at most" in report.get("notes", [report])[0]
    assert runtime_of("policy").load().backend == "torch"
    for backend in ("torch", "onnx"):
        assert_plays(
            runtime_of("policy").load(backend=backend), one.models["default_policy"]["episodes"]
        )
    assert not [module for module in sys.modules if module.startswith(("ray", "rllib_"))]
    assert not [file for file, data in contents("policy").items() if b"site-packages" in data]


@pytest.mark.slow
def test_a_registered_model_needs_its_class_and_then_its_module(made):
    one, flags = (
        Case(made / "rllib-old-registered"),
        ["--set", "custom_model=rllib_custom:Elsewhere"],
    )
    assert "--set custom_model=" in trusting(one.source, "policy", "ray210")["error"]
    assert (
        "needs the module rllib_custom" in trusting(one.source, "policy", "ray210", *flags)["error"]
    )
    trusting(one.source, Path("policy").absolute(), "ray210", *flags, cwd=RECIPES)
    assert_plays(runtime_of("policy").load(), one.models["default_policy"]["episodes"])


@pytest.mark.slow
def test_a_network_that_branches_on_its_input_is_refused(made):
    report = trusting(made / "rllib-new-branching-2.61" / "input", "policy", "ray261")
    assert report["exit_code"] == 3 and "--weights-only" in report["error"]
