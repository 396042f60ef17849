"""An adapter alone as GGUF. test_in_llama_cpp.py runs such files."""

import numpy as np
import pytest

from tests.support import language_models as lm
from tests.support import zero
from tests.support.gguf_files import fields_of, values_of

pytestmark = pytest.mark.filterwarnings("ignore")
CONVERT = ["convert", "adapter", "adapter.gguf", "--base", "base"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"k_proj": 1}}],
)
def test_its_update_is_what_merging_adds(cli, settings):
    model, _ = lm.saved("llama", "base")
    cli("convert", "base", "base.gguf")
    live = lm.adapt(model, **settings)
    live.merge_and_unload().save_pretrained("merged")
    cli("convert", "merged", "merged.gguf", "--base", "base")
    model.config.save_pretrained("config")
    cli("convert", "adapter", "adapter.gguf", "--base", "config", "--strict")
    alpha = fields_of("adapter.gguf")["adapter.lora.alpha"]
    factors, base, merged = map(values_of, ("adapter.gguf", "base.gguf", "merged.gguf"))
    assert len(factors) == 2 * 7 * 2
    for name in {name.rpartition(".")[0] for name in factors}:
        a, b = factors[f"{name}.lora_a"], factors[f"{name}.lora_b"]
        np.testing.assert_allclose(base[name] + alpha / len(a) * b @ a, merged[name], atol=1e-6)


def test_a_stated_alpha_is_written_without_a_warning(cli):
    lm.adapt(lm.saved("llama", "base")[0])
    cli(*CONVERT, "--lora-alpha", 7, "--strict")
    assert fields_of("adapter.gguf")["adapter.lora.alpha"] == 7


def test_diff_proves_it_from_a_sharded_save(cli):
    live = lm.adapt(lm.saved("qwen3", "base")[0])
    cli(*CONVERT)
    cli("diff", *CONVERT[1:])
    assert "--base" in cli("diff", "adapter", "adapter.gguf", exits=2).err
    zero.write("zero", {name: w.data for name, w in live.named_parameters() if w.requires_grad})
    cli("diff", "zero", *CONVERT[2:], "--lora-alpha", 6)
    assert "alpha" in cli("diff", "zero", *CONVERT[2:], "--lora-alpha", 7, exits=1).out


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"use_dora": True}),
        ("llama", {"modules_to_save": ["norm"]}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("gemma2", {"target_modules": ["lm_head"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("deepseek_v3", {"target_modules": ["q_b_proj"]}),
    ],
)
def test_what_llama_cpp_would_ignore_is_merged_instead(cli, model_type, settings):
    lm.adapt(lm.saved(model_type, "base")[0], **settings)
    assert "--merge-lora" in cli(*CONVERT, exits=2).err


@pytest.mark.parametrize("sizes", [{"num_key_value_heads": 4}, {"num_hidden_layers": 1}])
def test_another_base_is_refused(cli, sizes):
    lm.adapt(lm.saved("llama", "own")[0])
    lm.saved("llama", "base", **sizes)
    assert "no such weight" in cli(*CONVERT, exits=2).err
