"""What is written as GGUF, as the gguf package and transformers' own loader of it read it."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.torch import load_file, save_file

import ckptconv
from ckptconv.core.arrays import from_numpy
from ckptconv.formats.gguf.blocks import as_q8_0
from tests.support import language_models as lm
from tests.support import megatron, zero
from tests.support.editors import edit_json
from tests.support.gguf_files import fields_of, tensors_of, values_of
from tests.support.models import logits

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def types_in(path):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "gemma2", "gpt2"])
def test_transformers_loads_the_weights_that_went_in(model_type):
    not_read_back = {"head_dim": 128} if model_type == "qwen3" else {}  # so these are its defaults
    model, _ = lm.saved(model_type, max_position_embeddings=1024, **not_read_back)
    assert ckptconv.convert("model", "out/model.gguf").warnings == []
    back = transformers.AutoModelForCausalLM.from_pretrained("out", gguf_file="model.gguf")
    torch.testing.assert_close(back.state_dict(), model.state_dict(), rtol=0, atol=1e-6)


def test_experts_are_stacked_in_their_order():
    model, _ = lm.saved("mixtral", num_local_experts=11)
    ckptconv.convert("model", "out.gguf")
    experts, written = model.model.layers[1].mlp.experts.state_dict(), values_of("out.gguf")
    wanted = (*experts["gate_up_proj"].chunk(2, dim=1), experts["down_proj"])
    for part, weight in zip(("gate", "up", "down"), wanted, strict=True):
        assert np.array_equal(written[f"blk.1.ffn_{part}_exps.weight"], weight)


def test_neox_has_all_its_queries_first():
    model, _ = lm.saved("gpt_neox")
    ckptconv.convert("model", "out.gguf")
    fused = model.gpt_neox.layers[1].attention.query_key_value
    for kind, weight in fused.state_dict().items():
        wanted = weight.unflatten(0, (4, 3, 16)).transpose(0, 1).flatten(0, 2)
        assert np.array_equal(values_of("out.gguf")[f"blk.1.attn_qkv.{kind}"], wanted)


@given(
    arrays(np.float32, (3, 64), elements=st.integers(-254, 254).map(lambda half: half / 2))
    | arrays(np.float32, (3, 64), elements=st.floats(-(2.0**22), 2.0**22, width=32)),
    st.sampled_from([np.float32, np.float16]),
)
def test_q8_0_is_the_gguf_packages(numbers, dtype):
    numbers = numbers.clip(-6e4, 6e4).astype(dtype)
    with np.errstate(all="ignore"):
        wanted = gguf.quants.quantize(numbers.astype(np.float32), Q8_0)
    assert as_q8_0(from_numpy(numbers), "w").blocks.load() == wanted.tobytes()


def test_q8_0_of_a_tensor_that_takes_several_reads():
    numbers = np.random.default_rng(0).standard_normal((1100, 1024), np.float32)
    blocks = as_q8_0(from_numpy(numbers), "w").blocks
    assert blocks.read(0, blocks.numel, None) == gguf.quants.quantize(numbers, Q8_0).tobytes()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e7])
def test_q8_0_refuses_what_it_cannot_hold(cli, value):
    model, _ = lm.saved("llama")
    model.lm_head.weight.data[3, 5] = value
    model.save_pretrained("model")
    assert (
        "output.weight holds" in cli("convert", "model", "o.gguf", "--dtype", "q8_0", exits=3).err
    )
    assert not Path("o.gguf").exists()


def test_each_tensor_gets_the_type_that_llama_cpp_needs():
    model, _ = lm.saved("mixtral", intermediate_size=40)
    model.bfloat16().save_pretrained("model")
    names = ["token_embd", "blk.0.ffn_down_exps", "blk.1.ffn_gate_inp", "blk.0.attn_norm"]
    for dtype, wanted in ((None, "BF16 BF16 F32 F32"), ("q8_0", "Q8_0 F16 F32 F32")):
        report = ckptconv.convert("model", "out.gguf", dtype=dtype, force=True)
        assert [types_in("out.gguf")[f"{name}.weight"] for name in names] == wanted.split()
        assert report.models["model"].parameters == model.num_parameters()
    assert fields_of("out.gguf")["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0


def test_shards_give_what_their_folder_gives():
    model, _ = lm.saved("llama", "base", num_key_value_heads=2)
    ckptconv.convert("base", "wanted.gguf")
    zero.write("zero", model.state_dict(prefix="module."))
    megatron.save_per_rank("iter_0000001", model.state_dict(), model.config, [[2]], tensor=2)
    torch.save(torch.optim.swa_utils.AveragedModel(model).state_dict(), "averaged.pt")
    for source in ("zero", "iter_0000001", "averaged.pt"):
        ckptconv.convert(source, "out.gguf", base="base", force=True)
        np.testing.assert_equal(values_of("out.gguf"), values_of("wanted.gguf"))
    assert ckptconv.diff("zero", "out.gguf").equal
    assert ckptconv.diff("iter_0000001", "out.gguf").equal


@pytest.mark.parametrize("model_type", lm.DEFAULT_TOKENIZER)
def test_every_family_converts_from_shards_and_diff_proves_it(cli, model_type):
    model, _ = lm.saved(model_type, "base")
    cli("convert", "base", "out.gguf", "--dtype", "q8_0")
    state = model.state_dict()
    zero.write("zero", state)
    cli("diff", "zero", "out.gguf", "--base", "base", "--dtype", "q8_0")
    state[[name for name in state if "norm" in name or "ln_" in name][-1]] += 0.001
    zero.write("next", state)
    cli("diff", "next", "out.gguf", "--base", "base", "--dtype", "q8_0", exits=1)


@pytest.mark.parametrize("flags", [[], ["--dtype", "q8_0"]])
def test_gpt_osss_experts_keep_their_codes(cli, flags):
    live, _ = lm.saved_in_mxfp4()
    cli("convert", "model", "out.gguf", *flags)
    cli("diff", "model", "out.gguf", *flags)
    experts, values = live.model.layers[1].mlp.experts, values_of("out.gguf")
    fused = experts.gate_up_proj.detach()
    wanted = {"gate": fused[..., ::2], "up": fused[..., 1::2], "down": experts.down_proj.detach()}
    for part, weight in wanted.items():
        assert types_in("out.gguf")[f"blk.1.ffn_{part}_exps.weight"] == "MXFP4"
        np.testing.assert_array_equal(values[f"blk.1.ffn_{part}_exps.weight"], weight.mT)


@pytest.mark.parametrize(
    ("model_type", "name"), [("glm4_moe", "model.layers.3.enorm"), ("qwen3_5_text", "mtp.norm")]
)
def test_a_published_models_draft_layer_is_left_out(cli, model_type, name):
    lm.saved(model_type)
    cli("convert", "model", "wanted.gguf")
    tensors = load_file("model/model.safetensors") | {f"{name}.weight": torch.ones(64)}
    save_file(tensors, "model/model.safetensors")
    cli("convert", "model", "out.gguf", "--strict")
    assert Path("out.gguf").read_bytes() == Path("wanted.gguf").read_bytes()


def test_the_code_that_phi_3_was_published_with_is_not_custom(cli):
    lm.saved("phi3")
    path = "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM"
    edit_json("model/config.json", auto_map={"AutoModelForCausalLM": path})
    assert "auto_map" in cli("convert", "model", "out.gguf").out


def test_sampling_defaults_are_carried_and_compared(cli):
    lm.saved("llama")
    edit_json("model/generation_config.json", do_sample=True, temperature=0.5, top_k=20, top_p=1)
    cli("convert", "model", "out.gguf")
    fields = fields_of("out.gguf")
    assert [fields[f"general.sampling.{key}"] for key in ("temp", "top_k", "top_p")] == [0.5, 20, 1]
    edit_json("model/generation_config.json", temperature=0.7)
    assert "general.sampling.temp" in cli("diff", "model", "out.gguf", exits=1).out


def test_an_embedding_model_keeps_its_pooling_unless_llama_cpp_lacks_it(cli):
    lm.saved_embedder(pooling_mode_lasttoken=True)
    cli("convert", "model", "out.gguf")
    assert fields_of("out.gguf")["qwen3.pooling_type"] == gguf.PoolingType.LAST
    edit_json("model/1_Pooling/config.json", pooling_mode_max_tokens=True)
    assert "doesn't pool" in cli("convert", "model", "max.gguf", exits=3).err


def test_an_adapter_is_merged(cli):
    model, _ = lm.saved("llama", "base")
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, settings)
    model.save_pretrained("adapter")
    cli("convert", "adapter", "out/m.gguf", "--base", "base", "--merge-lora")
    back = transformers.AutoModelForCausalLM.from_pretrained("out", gguf_file="m.gguf")
    torch.testing.assert_close(logits(back), logits(model), rtol=0, atol=1e-4)


def test_of_gemma_3_only_the_language_model_is_written():
    text, _ = lm.saved("gemma3_text", "text")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained("whole")
    lm.save_tokenizer("whole", "gemma")
    (warning,) = ckptconv.convert("whole", "whole.gguf").warnings
    assert "only the language model" in warning
    ckptconv.convert("text", "text.gguf")
    assert Path("whole.gguf").read_bytes() == Path("text.gguf").read_bytes()


def test_watch_exports_it_and_a_second_conversion_replaces_it(cli):
    model, _ = lm.saved("qwen2", "base")
    zero.write("run", model.state_dict(), step=7)
    cli("watch", "run", "exports", "--once", "--to", "gguf", "--dtype", "q8_0", "--base", "base")
    (folder,) = filter(Path.is_dir, Path("exports").iterdir())
    assert types_in(folder / "model.gguf")["token_embd.weight"] == "Q8_0"
    assert ckptconv.inspect(folder).format == "gguf"
    for _ in range(2):
        cli("convert", "base", "base/model.gguf", "--force")


def test_what_is_no_generator_of_a_known_family_is_refused(cli):
    lm.saved("phi", "phi")
    error = cli("convert", "phi", "out.gguf", exits=3).err
    assert "its type is phi" in error and "convert_hf_to_gguf.py" in error

    model, _ = lm.saved("llama")
    transformers.LlamaForSequenceClassification(model.config).save_pretrained("model")
    assert "LlamaForSequenceClassification" in cli("convert", "model", "out.gguf", exits=3).err

    torch.save(model.state_dict(), "bare.pt")
    assert "--base" in cli("convert", "bare.pt", "out.gguf", exits=2).err
    assert not Path("out.gguf").exists()


def test_a_dtype_must_suit_the_output(cli):
    assert "Only a .gguf" in cli("convert", "in", "out.pt", "--dtype", "q8_0", exits=2).err
    assert "q8_0" in cli("convert", "in", "out.gguf", "--dtype", "float64", exits=2).err
    lm.saved("llama")[0].double().save_pretrained("model")
    assert "Pass --dtype" in cli("convert", "model", "out.gguf", exits=2).err


def test_without_the_extra_it_is_named(cli, monkeypatch):
    lm.saved("llama")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert ".[gguf]" in cli("convert", "model", "out.gguf", exits=2).err


def test_the_keys_of_version_4_mean_what_those_of_version_5_do():
    llama3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3 |= {"rope_type": "llama3", "original_max_position_embeddings": 64}
    old_keys = {
        "llama": {"rope_theta": 77.0, "rope_scaling": llama3},
        "qwen2": {"rope_scaling": {"type": "linear", "factor": 2.0}},
        "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 300},
        "gemma3_text": {
            "rope_local_base_freq": 50,
            "rope_scaling": llama3 | {"rope_type": "linear"},
        },
    }
    for model_type, keys in old_keys.items():
        lm.saved(model_type, model_type)
        config = Path(model_type, "config.json")
        edit_json(config, rope_parameters=..., **keys)
        ckptconv.convert(model_type, "old.gguf", force=True)
        transformers.AutoConfig.from_pretrained(model_type).save_pretrained(model_type)
        assert "rope_scaling" not in json.loads(config.read_text())
        ckptconv.convert(model_type, "new.gguf", force=True)
        assert Path("old.gguf").read_bytes() == Path("new.gguf").read_bytes()


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl"])
def test_a_flat_config_means_what_transformers_makes_of_it(model_type):
    model, _ = lm.saved(model_type)
    text = model.config.text_config.to_dict()
    flat = {
        key: text[key] for key in text.keys() - {"model_type", "architectures", "rope_parameters"}
    }
    scaling = {"type": "yarn", "factor": 4.0, "mrope_section": [2, 3, 3]}
    edit_json("model/config.json", **flat, text_config=..., rope_theta=77.0, rope_scaling=scaling)
    ckptconv.convert("model", "old.gguf")
    transformers.AutoConfig.from_pretrained("model").save_pretrained("model")
    ckptconv.convert("model", "new.gguf")
    assert fields_of("old.gguf")["qwen2vl.rope.freq_base"] == 77
    assert Path("old.gguf").read_bytes() == Path("new.gguf").read_bytes()


def test_a_gemma_4_that_lacks_keys_which_its_config_implies_is_refused(cli):
    lm.saved("gemma4_text", num_kv_shared_layers=2)
    edit_json("model/config.json", num_kv_shared_layers=None)
    assert "keys in 4 layers" in cli("convert", "model", "out.gguf", exits=3).err
