"""float8 is dequantized as torch would do it by hand, and no other code or scale is cast."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import loaded, needs_pinned_transformers, tiny
from tests.support.small import small_model


def codes(*shape):
    torch.manual_seed(0)
    return (40 * torch.randn(shape)).to(torch.float8_e4m3fn)


def by_blocks(weight, scales, block):
    spread = scales.repeat_interleave(block, -2).repeat_interleave(block, -1)
    return weight.float() * spread[..., : weight.shape[-2], : weight.shape[-1]]


def converted(cli, tensors, *flags, **options):
    save_file(tensors, "in.safetensors")
    return cli("convert", "in.safetensors", "out.safetensors", *flags, **options)


@pytest.mark.parametrize("scale_shape", [(), (1,), (6, 1)], ids=str)
def test_a_scale_for_the_tensor_or_for_each_row(cli, scale_shape):
    weight, scale = codes(6, 10), torch.rand(scale_shape)
    tensors = {"a.weight": weight, "a.weight_scale": scale, "a.input_scale": torch.ones(())}
    assert "a.input_scale" in converted(cli, tensors, "--dtype", "bf16", "--verbose").out
    wanted = {"a.weight": (weight.float() * scale).bfloat16()}
    torch.testing.assert_close(load_file("out.safetensors"), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("experts", [(), (3,)], ids=str)
def test_a_scale_for_each_block(cli, experts):
    weight, scales = codes(*experts, 512, 768), torch.rand(*experts, 4, 6)
    converted(cli, {"a.weight": weight, "a.weight_scale_inv": scales}, "--dtype", "fp32")
    assert torch.equal(load_file("out.safetensors")["a.weight"], by_blocks(weight, scales, 128))


@pytest.mark.parametrize(
    "scheme",
    [
        {"weight_block_size": [16, 16]},
        {"config_groups": {"group_0": {"weights": {"block_structure": [16, 16]}}}},
        {"config_groups": {"group_0": {"weights": {"block_structure": "16x16"}}}},
    ],
)
def test_blocks_that_dont_divide_the_weight_need_the_configs_size(cli, scheme):
    model = tiny()
    model.save_pretrained("in")
    name, weight, scales = "model.layers.0.mlp.up_proj.weight", codes(24, 16), torch.rand(2, 1)
    tensors = model.state_dict() | {name: weight, f"{name}_scale_inv": scales}
    save_file(tensors, "in/model.safetensors")
    assert "weight_block_size" in cli("convert", "in", "out", "--dtype", "fp32", exits=3).err

    config = json.loads(Path("in/config.json").read_text())
    config["quantization_config"] = scheme
    Path("in/config.json").write_text(json.dumps(config))
    cli("convert", "in", "out", "--dtype", "fp32")
    assert torch.equal(loaded("out").state_dict()[name], by_blocks(weight, scales, 16))


def test_without_a_cast_the_codes_and_scales_stay(cli):
    tensors = {"a.weight": codes(4, 4), "a.weight_scale": torch.rand(())}
    converted(cli, tensors)
    assert {n: t.dtype for n, t in load_file("out.safetensors").items()} == {
        name: tensor.dtype for name, tensor in tensors.items()
    }


def test_a_scale_of_an_unknown_kind_is_refused(cli):
    tensors = {"a.weight": codes(4, 4), "a.scale_weight": torch.rand(())}
    assert "a.scale_weight" in converted(cli, tensors, "--dtype", "bf16", exits=3).err


@pytest.mark.parametrize(
    ("weight", "scale"), [("weight", "weight.absmax"), ("qweight", "scales"), ("weight", "SCB")]
)
def test_the_scales_of_integer_codes_are_not_rounded(cli, weight, scale):
    tensors = {
        f"a.{weight}": torch.ones(4, 4, dtype=torch.uint8),
        f"a.{scale}": torch.rand(4),
        "norm.weight": torch.rand(4),
    }
    assert "is quantized" in converted(cli, tensors, "--dtype", "bf16").err
    written = load_file("out.safetensors")
    assert torch.equal(written[f"a.{scale}"], tensors[f"a.{scale}"])
    assert written["norm.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("deepseek_v3", torch.bfloat16), ("t5", torch.float16), ("t5", torch.bfloat16)],
)
@needs_pinned_transformers
def test_a_cast_gives_each_tensor_the_dtype_that_transformers_would(cli, model_type, dtype):
    model = small_model(model_type)
    model.save_pretrained("in")
    type(model).from_pretrained("in", dtype=dtype).save_pretrained("theirs")
    cli("convert", "in", "out", "--dtype", dtype)
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in ("out", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
