import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import models
from tests.support.cases import case, contents, described
from tests.support.environments import offline, python_of

FROZEN = "zero-stage2-frozen-tied"


def test_it_writes_into_the_checkpoint_folder_itself(cli, copy_of):
    folder = copy_of("zero-hf-trainer") / "checkpoint-2"
    before = contents(folder)
    cli("zero-to-fp32", folder, folder, "--max_shard_size", "10KB", "-d")
    assert (folder / "pytorch_model.bin.index.json").exists()
    cli("zero-to-fp32", folder, folder, "--safe_serialization")
    after = contents(folder)
    del after["model.safetensors"]
    assert after == before
    models.assert_probe(models.loaded(folder), case("zero-hf-trainer").models["model"]["probe"])


def test_the_older_form_takes_a_file_and_all_is_fp32(cli):
    cli("zero-to-fp32", case(FROZEN).source, "pytorch_model.bin")
    state, answer = torch.load("pytorch_model.bin"), case(FROZEN).models["model"]["weights"]
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    assert (
        described({n: t.to(getattr(torch, answer[n]["dtype"])) for n, t in state.items()}) == answer
    )


def test_frozen_parameters_can_be_left_out(cli):
    cli(
        "zero-to-fp32",
        case(FROZEN).source,
        "out",
        "--exclude_frozen_parameters",
        "--safe_serialization",
    )
    answer = case(FROZEN).models["model"]["weights"]
    assert load_file("out/model.safetensors").keys() == {
        n for n, t in answer.items() if t["dtype"] == "float32"
    }


def test_a_tag_can_be_named_and_other_formats_are_refused(cli):
    source = case("zero-stage1-frozen-tags").source
    cli("zero-to-fp32", source, "out", "-t", "global_step100")
    cli("diff", "out", source / "global_step100")
    said = cli("zero-to-fp32", case("hf-tied").source, "other", exits=3).err
    assert "is not a DeepSpeed checkpoint" in said


@pytest.mark.slow
@pytest.mark.parametrize("name", [FROZEN, "zero-stage3-frozen-tied"])
@pytest.mark.parametrize(
    "flags",
    [[], ["--max_shard_size", "9KB", "--safe_serialization", "--exclude_frozen_parameters"]],
    ids=str,
)
def test_against_deepspeeds_own_script(cli, name, flags):
    offline(
        python_of("ds"),
        "-m",
        "deepspeed.utils.zero_to_fp32",
        case(name).source,
        "theirs",
        *flags,
        env={"DS_ACCELERATOR": "cpu"},
    )
    cli("zero-to-fp32", case(name).source, "ours", *flags)
    assert cli("diff", "ours", "theirs", "--atol", 1e-30, "--json").json["max_abs"] == 0
    for index in Path("theirs").glob("*.json"):
        ours = json.loads(Path("ours", index.name).read_text())
        assert ours["weight_map"].keys() == json.loads(index.read_text())["weight_map"].keys()
