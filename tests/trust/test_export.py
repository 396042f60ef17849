import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cases import Case, assert_plays, case, contents, names, runtime_of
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


def extracting(source, folder, environment, *flags, **options):
    command = [sys.executable, "-m", "ckptconv", "extract-policy", source, folder, "--json"]
    command += ["--python", python_of(environment), *flags]
    done = subprocess.run([RECIPES / "offline", *command], capture_output=True, **options)
    return json.loads(done.stdout)


def trusting(source, folder, environment, *flags, **options):
    return extracting(source, folder, environment, "--trust", *flags, **options)


def assert_lowered_and_plays(one, report):
    assert report.get("warnings") == [], report
    for name, answer in one.models.items():
        folder = Path("policy", one.name_of(name) or "")
        assert not list(folder.glob("*.pt2"))
        for backend in ("numpy", "torch", "onnx"):
            assert_plays(runtime_of(folder).load(backend=backend), answer["episodes"])


@pytest.mark.slow
@pytest.mark.parametrize("name", names(lambda one: "code" in one.spec))
def test_a_network_is_built_from_its_authors_file_under_todays_ray(name):
    one = case(name)
    flags = ["--code", one.folder / one.spec["code"], "--onnx"]
    assert_lowered_and_plays(one, extracting(one.source, "policy", "ray261", *flags))


RENAMED_MODULE = """
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule

class Renamed(DefaultPPOTorchRLModule):
    pass
"""


@pytest.mark.slow
def test_the_catalog_is_sought_even_where_the_module_has_another_name():
    one = case("rllib-code-catalog-2.61")
    shutil.copytree(one.source, "saved")
    for path in Path("saved").rglob("class_and_ctor_args.pkl"):
        path.write_bytes(path.read_bytes().replace(b"DefaultPPOTorchRL", b"ItsOwnersPPOTorch"))
    Path("mine.py").write_text(RENAMED_MODULE)
    flags = ["--code", "mine.py", "--onnx"]
    assert "has no Catalog" in extracting("saved", "policy", "ray261", *flags)["error"]

    catalog = (one.folder / one.spec["code"]).read_text().replace("WindowCatalog", "Other")
    Path("mine.py").write_text(catalog + RENAMED_MODULE)
    assert_lowered_and_plays(one, extracting("saved", "policy", "ray261", *flags))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "sac", "lstm", "recalling"])
def test_what_rllib_puts_around_a_model_comes_with_it(made, name):
    one = Case(made / f"rllib-old-own-{name}")
    flags = ["--code", RECIPES / "own_models.py", "--onnx"]
    assert_lowered_and_plays(one, extracting(one.source, "policy", "ray261", *flags))


@pytest.mark.slow
def test_a_view_over_several_steps_is_refused(made):
    source, flags = made / "rllib-old-own-stacking/input", ["--code", RECIPES / "own_models.py"]
    assert "view of frames" in extracting(source, "policy", "ray261", *flags)["error"]


@pytest.mark.slow
def test_a_file_that_starts_ray_is_stopped_there():
    Path("train.py").write_text("import ray\ntry:\n    ray.init()\nexcept Exception:\n    pass\n")
    said = extracting(CUSTOM, "policy", "ray261", "--code", "train.py")["error"]
    assert "starts training when it is imported at train.py, line 3" in said


@pytest.mark.slow
@pytest.mark.parametrize("name", ["new-filter-2.61", "new-recurrent-2.61", "old-model", "old-lstm"])
def test_an_export_plays_rllibs_episodes_with_no_ray_and_none_of_the_users_code(made, name):
    one = Case(made / f"rllib-{name}")
    report = trusting(one.source, "policy", "ray261" if "new" in name else "ray210", "--onnx")
    assert "differ by at most" in " ".join(report.get("notes", ())), report
    assert_lowered_and_plays(one, {**report, "warnings": []})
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
    assert "rllib_custom.py, line" in report["error"]
