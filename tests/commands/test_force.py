"""--force replaces one model, never a collection and never a part of the input."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.support import zero
from tests.support.cases import case, contents

STATE = {"a.weight": torch.ones(2, 3)}


@pytest.fixture(autouse=True)
def inputs():
    torch.save(STATE, "one.pt")
    torch.save({"actor": STATE, "critic": STATE}, "two.pt")


def assert_refused(cli, *arguments):
    before = contents(".")
    assert "--force" not in cli(*arguments, exits=2).err
    said = cli(*arguments, "--force", exits=2).err
    assert contents(".") == before
    return said


@pytest.mark.parametrize("source", ["one.pt", "two.pt"])
@pytest.mark.parametrize("also_at_the_top", [False, True])
def test_a_folder_of_other_models_is_kept(cli, source, also_at_the_top):
    if also_at_the_top:
        cli("convert", "one.pt", "models")
    for name in ("llama-a", "llama-b"):
        shutil.copytree(case("hf-tied").source, f"models/{name}")
    assert "llama-a/" in assert_refused(cli, "convert", source, "models")


def test_sub_folders_are_replaced_only_by_the_same_sub_folders(cli):
    cli("convert", "two.pt", "out")
    assert "actor/" in assert_refused(cli, "convert", "two.pt", "out", "--model", "critic")
    cli("convert", "two.pt", "out", "--force", "--to", "pt")
    assert sorted(contents("out")) == ["actor/pytorch_model.bin", "critic/pytorch_model.bin"]


def test_a_sub_folder_of_the_right_name_must_hold_only_a_model(cli):
    cli("convert", "two.pt", "out")
    Path("out/actor/notes.txt").write_text("mine")
    assert "actor/notes.txt" in assert_refused(cli, "convert", "two.pt", "out")


def test_one_model_is_replaced_whatever_its_format(cli):
    cli("extract-policy", case("rllib-new-sac-2.42").source, "out", "--onnx")
    cli("convert", case("hf-tied").source, "out", "--force")
    cli("convert", "two.pt", "out", "--force", "--to", "safetensors")
    assert sorted(contents("out")) == ["actor/model.safetensors", "critic/model.safetensors"]


def test_a_second_weights_file_goes_only_if_it_is_a_copy(cli):
    cli("convert", "one.pt", "out")
    torch.save({"other.weight": torch.ones(5)}, "out/pytorch_model.bin")
    assert "pytorch_model.bin" in assert_refused(cli, "convert", "one.pt", "out")
    torch.save(STATE, "out/pytorch_model.bin")
    cli("convert", "one.pt", "out", "--force")


def test_a_policy_and_a_language_model_in_one_folder_are_two_models(cli):
    cli("extract-policy", case("rllib-new-sac-2.42").source, "out")
    shutil.copy(case("hf-tied").source / "config.json", "out")
    said = assert_refused(cli, "convert", "one.pt", "out", "--to", "safetensors")
    assert "(config.json), and those are never removed" in said


def test_a_file_of_the_input_that_was_not_read_is_kept(cli):
    shutil.copytree(case("hf-tied").source, "model")
    shutil.copy("one.pt", "model/optimizer.pt")
    assert "part of the input" in assert_refused(cli, "convert", "model", "model/optimizer.pt")


def test_a_model_of_the_input_is_kept_even_if_ckptconv_wrote_it(cli):
    for name in ("a.pt", "b.pt"):
        cli("convert", "one.pt", f"folder/{name}")
    said = assert_refused(cli, "convert", "folder", "folder/b.pt", "--model", "a.pt")
    assert "is a part of the input" in said


def test_another_checkpoint_of_the_run_is_kept(cli):
    for step in (1, 2):
        cli("convert", case("hf-tied").source, f"run/checkpoint-{step}")
    assert "is a part of the input" in assert_refused(cli, "convert", "run", "run/checkpoint-1")


def test_a_model_inside_the_base_is_kept(cli):
    shutil.copytree(case("hf-tied").source, "base")
    shutil.copytree(case("hf-tied").source, "base/original")
    said = assert_refused(cli, "convert", case("hf-tied").source, "base/original", "--base", "base")
    assert "is a part of the input" in said


@pytest.mark.parametrize("name", ["export", "export.pt", "export.safetensors"])
def test_an_earlier_output_inside_the_input_is_replaced(cli, name):
    zero.write("run", zero.random_weights((4, 4)))
    cli("convert", "run", f"run/{name}")
    cli("convert", "run", f"run/{name}", "--force", "--dtype", "float16")
    assert cli("inspect", f"run/{name}", "--json").json["models"]["model"]["dtypes"] == ["float16"]


def test_the_stand_in_for_the_script_spares_other_tags(cli, copy_of):
    run = copy_of("zero-stage1-frozen-tags")
    latest = (run / "latest").read_text().strip()
    other = next(file for file in run.glob("*/*optim*.pt") if file.parent.name != latest)
    before = other.read_bytes()
    assert "is a part of the input" in cli("zero-to-fp32", run, other, exits=2).err
    assert other.read_bytes() == before
