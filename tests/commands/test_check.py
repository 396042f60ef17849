import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptconv
from tests.support import models, trainer
from tests.support.cases import case
from tests.support.editors import edit_json


def test_statistics_are_torchs_across_chunks():
    tensor = (torch.arange(900_000.0).sin() * 3 + 100).bfloat16()
    torch.save({"a.w": tensor}, "in.pt")
    report = ckptconv.inspect("in.pt", check=True)
    found, wide = report.models["model"].tensors["a.w"].statistics, tensor.double()
    wanted = [wide.min(), wide.max(), wide.mean(), wide.std(correction=0)]
    assert [found.min, found.max, found.mean, found.std] == pytest.approx(
        [float(x) for x in wanted]
    )
    assert report.check.problems == [] and report.check.checksums.verified == ["in.pt"]


def test_nan_and_infinity_are_exit_1(cli):
    torch.save(
        {"a.w": torch.tensor([1, torch.nan, torch.inf, -torch.inf]), "a.b": torch.ones(1)}, "in.pt"
    )
    cli("inspect", "in.pt")
    result = cli("inspect", "in.pt", "--check", "--tensors", exits=1)
    assert "a.w has 1 NaN and 2 infinite" in result.err and "1 NaN, 2 inf" in result.out


@pytest.mark.parametrize("name", ["rllib-new-sac-2.42", "fsdp-verl", "torch-legacy"])
def test_sound_checkpoints_pass(cli, name):
    assert "Sound" in cli("inspect", case(name).source, "--check").out


def test_a_header_that_the_safetensors_library_refuses_is_unsound(cli):
    entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    header = json.dumps({"__metadata__": {"epoch": 3}, "a.w": entry}).encode()
    Path("in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\1")
    cli("inspect", "in.safetensors")
    assert "safetensors library" in cli("inspect", "in.safetensors", "--check", exits=1).err


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model_fsdp.bin"])
def test_names_are_checked_against_the_config(cli, layers, weights):
    model = models.tiny()
    model.save_pretrained("model")
    Path("model/model.safetensors").unlink()
    (save_file if "safe" in weights else torch.save)(model.state_dict(), f"model/{weights}")
    cli("inspect", "model", "--check")
    edit_json("model/config.json", num_hidden_layers=layers)
    assert "doesn't match its config" in cli("inspect", "model", "--check", exits=1).err


@pytest.mark.parametrize(
    "change", [{"vocab_size": 41}, {"architectures": ["LlamaForSequenceClassification"]}]
)
def test_a_folder_is_checked_as_its_own_config_would_load_it(cli, change):
    models.tiny(tie_word_embeddings=True).save_pretrained("model")
    edit_json("model/config.json", **change)
    assert "doesn't match its config" in cli("inspect", "model", "--check", exits=1).err


def test_an_adapter_is_checked_against_its_config(cli):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], rank_pattern={"v_proj": 2})
    peft.get_peft_model(models.tiny(), config).save_pretrained("adapter")
    cli("inspect", "adapter", "--check")
    edit_json("adapter/adapter_config.json", r=8)
    assert "of another rank" in cli("inspect", "adapter", "--check", exits=1).err
    weights = load_file("adapter/adapter_model.safetensors")
    del weights[max(weights)]
    save_file(weights, "adapter/adapter_model.safetensors")
    assert "don't fit together" in cli("inspect", "adapter", "--check", exits=1).err


@pytest.mark.parametrize("path", ["2_Dense/model.safetensors", "extra/projection.safetensors"])
def test_the_weights_in_a_folders_other_files_are_checked(cli, path):
    models.tiny().save_pretrained("model")
    Path("model/modules.json").write_text("[]")
    Path("model", path).parent.mkdir()
    save_file({"linear.weight": torch.ones(2, 2)}, f"model/{path}")
    cli("inspect", "model", "--strict"), cli("inspect", "model", "--check", "--strict")
    save_file({"linear.weight": torch.full((2, 2), torch.nan)}, f"model/{path}")
    assert f"{path}/linear.weight has 4 NaN" in cli("inspect", "model", "--check", exits=1).err


def test_four_bit_codes_in_a_floating_dtype_are_not_numbers(cli):
    codes = torch.full((8, 2), 0xFF, dtype=torch.uint8).view(torch.bfloat16)
    save_file({"layer.weight": codes, "layer.weight.absmax": torch.ones(1)}, "sound.safetensors")
    cli("inspect", "sound.safetensors", "--check")
    scales = torch.full((1,), torch.nan)
    save_file({"layer.weight": codes, "layer.weight.absmax": scales}, "unsound.safetensors")
    assert "absmax has 1 NaN" in cli("inspect", "unsound.safetensors", "--check", exits=1).err


@pytest.mark.parametrize("first", [1, 2, 6, 9])
def test_the_first_nan_of_a_run_is_found(cli, first):
    for step in range(1, 10):
        spoilt = {"early": step >= first, "late": step > first, "never": False}
        weights = {name: torch.full((2,), torch.nan if spoilt[name] else 1.0) for name in spoilt}
        save_file(weights, trainer.save(step) / "model.safetensors")
    Path("run/checkpoint-4/model.safetensors").write_bytes(b"cut off")
    found = cli("inspect", "run", "--check", "--json", exits=1).json["check"]["divergence"]
    assert found == {
        "checkpoint": f"checkpoint-{first}",
        "training_iteration": first,
        "tensors": ["early"],
        "last_finite": f"checkpoint-{first - 1}" if first > 1 else None,
    }
    assert f"at step {first}, in early" in cli("inspect", "run", "--check", exits=1).out
    assert f"at step {first}, in early" in cli("inspect", "run", "--check", "--quiet", exits=1).err


def test_the_figures_are_the_same_in_every_run():
    save_file({"w": torch.randn(6_000_000, generator=torch.manual_seed(0))}, "w.safetensors")
    reports = [ckptconv.inspect("w.safetensors", check=True).as_dict() for _ in range(6)]
    assert all(report == reports[0] for report in reports)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("value", ["nan", "-nan", "inf", "-inf"])
def test_a_check_without_statistics_finds_the_same_problems(dtype, value):
    limits = torch.finfo(dtype)
    finite = torch.tensor([limits.min, limits.max, -0.0], dtype=dtype)
    broken = torch.cat([finite, torch.tensor([float(value)], dtype=dtype)])
    torch.save({"finite": finite, "broken": broken}, "in.pt")
    (problem,) = ckptconv.inspect("in.pt", check=True, statistics=False).check.problems
    assert "broken has 1 " in problem
    assert [problem] == ckptconv.inspect("in.pt", check=True).check.problems
