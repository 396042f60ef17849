"""4-bit weights are dequantized as bitsandbytes and transformers do, and merged into."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from bitsandbytes import functional as bnb
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ckptconv
from ckptconv.hf.quantized import four_bit
from ckptconv.pipeline.opening import open_input
from ckptconv.runs.select import SelectOptions
from ckptconv.storage.session import ReadSession
from tests.support import models
from tests.support.cases import described
from tests.support.language_models import put_experts_in_mxfp4

pytestmark = pytest.mark.filterwarnings("ignore")
FLOATS = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@torch.compiler.set_stance("force_eager")  # or bitsandbytes compiles a kernel for each shape
def quantize(weight, **options):
    codes, state = bnb.quantize_4bit(weight, **options)
    tables = {f"a.weight.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
    # FP4 has two zeros. Its table gives +0 for both, and a CPU kernel's last few elements get -0.
    return {"a.weight": codes} | tables, bnb.dequantize_4bit(codes, state) + 0.0


def assert_dequantizes(tensors, name, wanted, cut):
    """Compare bit for bit, both a conversion and a read that starts and ends inside blocks."""
    save_file(tensors, "in.safetensors")
    ckptconv.convert(
        "in.safetensors", "out.safetensors", dtype=wanted.dtype, force=True, sync=False
    )
    assert described(load_file("out.safetensors")) == described({name: wanted})
    start, stop = sorted(int(share * wanted.numel()) for share in cut)
    with ReadSession() as session:
        model = open_input("in.safetensors", SelectOptions(), session).load(None)["model"]
        dense = four_bit.find_stored_weights(model.tensors, "")[name].dense
        part = wanted.to(getattr(torch, dense.dtype.name)).reshape(-1)[start:stop]
        assert dense.read(start, stop - start, None) == part.view(torch.uint8).numpy().tobytes()


@given(
    shape=st.tuples(st.integers(2, 150), st.integers(2, 300)),
    dtype=FLOATS,
    quant_type=st.sampled_from(["nf4", "fp4"]),
    blocksize=st.sampled_from([32, 64, 128, 4096]),
    compress_statistics=st.booleans(),
    quant_storage=st.just(torch.uint8) | FLOATS,
    cut=st.tuples(st.floats(0, 0.4), st.floats(0.8, 1)),
)
def test_bitsandbytes_bit_for_bit(shape, dtype, cut, quant_storage, **options):
    torch.manual_seed(shape[0])
    tensors, wanted = quantize(torch.randn(shape).to(dtype), **options)
    codes = tensors["a.weight"].view(-1)
    padded = torch.nn.functional.pad(codes, (0, -len(codes) % quant_storage.itemsize))
    tensors["a.weight"] = padded.view(quant_storage).unsqueeze(1)
    assert_dequantizes(tensors, "a.weight", wanted, cut)


@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 70), st.integers(1, 5)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    cut=st.tuples(st.floats(0, 0.4), st.floats(0.8, 1)),
)
def test_mxfp4_bit_for_bit(shape, dtype, cut):
    torch.manual_seed(shape[1])
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    scales = torch.randint(1, 253, shape, dtype=torch.uint8)
    wanted = convert_moe_packed_tensors(blocks, scales).to(dtype)
    assert_dequantizes(
        {"down_proj_blocks": blocks, "down_proj_scales": scales}, "down_proj", wanted, cut
    )


@pytest.mark.parametrize(
    "part", ["absmax", "quant_map", "nested_absmax", "quant_state.bitsandbytes__nf4"]
)
def test_a_table_that_doesnt_fit_is_damage(cli, part):
    tensors, _ = quantize(torch.randn(200, 200), quant_type="nf4", compress_statistics=True)
    tensors[f"a.weight.{part}"] = tensors[f"a.weight.{part}"][:-1]
    save_file(tensors, "in.safetensors")
    result = cli("convert", "in.safetensors", "out.pt", "--dtype", "bf16", exits=4)
    assert "codes and scales of a.weight" in result.err


def load(folder, **options):
    options |= {"dtype": torch.float32, "device_map": "cpu"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def train_lora(model, *targets):
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    return adapted.eval()


@pytest.fixture
def four_bit_base():
    models.tiny(hidden_size=64).save_pretrained("dense")
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    load("dense", quantization_config=config).save_pretrained("base")


MERGE = ["convert", "adapter", "out", "--base", "base", "--merge-lora"]


def assert_computes_as(folder, live, **options):
    torch.testing.assert_close(
        models.logits(load(folder, **options).float()), models.logits(live), rtol=0, atol=1e-4
    )


def test_qlora_asks_for_a_dtype_and_then_merges(cli, four_bit_base):
    live = train_lora(load("base").dequantize(), "q_proj", "down_proj")
    command = cli(*MERGE, exits=2).suggestion("--dtype float32")
    cli(*command)
    assert "quantization_config" not in Path("out/config.json").read_text()
    assert_computes_as("out", live)
    cli("diff", *command[1:])
    assert "--dtype float32" in cli("diff", *MERGE[1:], exits=2).err


@pytest.mark.parametrize("base", ["base", "dense"])
def test_a_qlora_state_dict_is_merged_into_its_own_codes(cli, four_bit_base, base):
    state = train_lora(load("base"), "q_proj").state_dict()
    torch.save(state, "state.pt")
    live = peft.PeftModel.from_pretrained(load("base").dequantize(), "adapter")
    Path("base/model.safetensors").unlink()
    flags = ["--base", base, "--merge-lora", "--lora-alpha", 5, "--dtype", "float32"]
    cli("convert", "state.pt", "out", *flags)
    assert_computes_as("out", live)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_bigcode"], ids=["Conv1D", "Linear"])
def test_a_layer_that_was_transposed_to_be_quantized_is_turned_back(cli, kind):
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 99}
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = transformers.AutoConfig.for_model(kind, **sizes, **no_dropout)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("dense")
    quantized = load(
        "dense", quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True)
    )
    quantized.save_pretrained("base")
    live = train_lora(quantized, "c_attn", "c_proj").train()  # or a CPU's kernel uses bfloat16
    cli(*MERGE, "--dtype", "float32")
    assert_computes_as("out", live)
    cli("convert", "base", "plain", "--dtype", "float32")
    with live.disable_adapter():
        assert_computes_as("plain", live)
    Path("base/config.json").unlink()
    assert "--base" in cli("convert", "base", "out.pt", "--dtype", "float32", exits=2).err


def test_an_adapter_of_the_head_leaves_the_codes(cli, four_bit_base):
    train_lora(load("base"), "lm_head")
    cli(*MERGE)
    before, after = (described(load_file(f"{x}/model.safetensors")) for x in ("base", "out"))
    assert [name for name in before | after if before.get(name) != after.get(name)] == [
        "lm_head.weight"
    ]
    assert "nf4" in Path("out/config.json").read_text()


def test_inspect_counts_parameters_and_not_bytes(cli, four_bit_base):
    info = ckptconv.inspect("base").models["model"]
    assert info.parameters == load("dense").num_parameters()
    assert (info.language_model.type, info.language_model.quantization) == (
        "llama",
        "bitsandbytes, nf4",
    )
    train_lora(load("base"), "q_proj")
    shown = cli("inspect", "adapter").out
    assert "LoRA rank     2" in shown and "--base base --merge-lora --dtype float32" in shown


def test_gpt_oss_keeps_its_experts_unless_a_dtype_is_given(cli):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_local_experts": 3}
    models.tiny("gpt_oss", **sizes, num_experts_per_tok=2).save_pretrained("base")
    tensors = put_experts_in_mxfp4("base")
    as_dense = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    live = train_lora(load("base", **as_dense).float(), "q_proj")
    cli(*MERGE)
    assert load_file("out/model.safetensors").keys() == tensors.keys()
    assert_computes_as("out", live, **as_dense)
    cli(*MERGE, "--dtype", "float32", "--force")
    assert_computes_as("out", live)
