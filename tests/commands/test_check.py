import json
from pathlib import Path

import pytest
import torch

import ckptconv
from tests.support.cases import case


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
