import json
from pathlib import Path

import pytest
import torch

import ckptconv
from ckptconv.core import arithmetic
from tests.support.cases import case

TARGETS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def assert_casts_as_torch(tensor, target):
    wanted = tensor.to(target)
    tensor = tensor[wanted.isfinite() | ~tensor.double().isfinite()]
    torch.save({"a.w": tensor}, "in.pt")
    got, wanted = ckptconv.load_state_dict("in.pt", dtype=target)["a.w"], tensor.to(target)
    assert torch.equal(got.isnan(), wanted.isnan())
    assert torch.equal(got[~got.isnan()].view(torch.uint8), wanted[~got.isnan()].view(torch.uint8))


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("with_nan", [False, True])
def test_every_rounding_case_of_float32(target, with_nan):
    """Each upper half, with the lower halves at and around the ties of both targets."""
    lows = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    tensor = (
        (torch.arange(1 << 16)[:, None] << 16 | lows).flatten().to(torch.int32).view(torch.float32)
    )
    assert_casts_as_torch(tensor if with_nan else tensor[tensor.isfinite()], target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "source",
    [
        torch.float16,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        torch.float8_e4m3fnuz,
        torch.float8_e5m2fnuz,
        torch.float8_e8m0fnu,
    ],
)
def test_every_value_of_the_small_types(source, target):
    codes = torch.arange(1 << 8 * source.itemsize).to(
        torch.int16 if source.itemsize == 2 else torch.uint8
    )
    assert_casts_as_torch(codes.view(source), target)


@pytest.mark.parametrize("target", TARGETS[:3])
def test_float64_just_past_a_tie(target):
    assert_casts_as_torch(
        1 + torch.tensor([2.0**-8, 2.0**-11, 2.0**-24], dtype=torch.float64) + 2.0**-40, target
    )


@pytest.mark.parametrize(
    ("value", "dtype"), [(65520.0, "fp16"), (-3.4e38, "bf16"), (1e39, "float32")]
)
def test_overflow_is_an_error(cli, value, dtype):
    torch.save({"a.w": torch.tensor([1, value, torch.nan], dtype=torch.float64)}, "in.pt")
    assert "a.w holds" in cli("convert", "in.pt", "out.pt", "--dtype", dtype, exits=3).err
    assert not Path("out.pt").exists()


def test_integers_are_untouched_and_the_config_follows(cli):
    cli("convert", case("zero-stage3-buffers-v014").source, "out.pt", "--dtype", "bf16")
    assert {t.dtype for t in torch.load("out.pt").values()} == {
        torch.bfloat16,
        torch.int64,
        torch.bool,
    }
    cli("convert", case("zero-hf-trainer").source, "out", "--dtype", "half")
    config = json.loads(Path("out/config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == "float16"
    said = cli("convert", "out.pt", "other.pt", "--dtype", "int8", exits=2).err
    assert "int8 is not one of" in said


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_numpy_casts_alike_where_numkong_has_no_wheel(monkeypatch, dtype):
    monkeypatch.setattr(arithmetic, "_numkong", lambda: None)
    weights = torch.randn(5000, generator=torch.Generator().manual_seed(0)) * torch.logspace(
        -9, 3, 5000
    )
    torch.save({"w": weights}, "in.pt")
    assert torch.equal(ckptconv.load_state_dict("in.pt", dtype=dtype)["w"], weights.to(dtype))
