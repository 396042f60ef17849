"""Tiny transformers models, and whether a folder loads as one."""

import sys

import pytest
import torch
import transformers

needs_pinned_transformers = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="the catalogue's release of transformers needs Python 3.11"
)

IDS = torch.tensor([[1, 17, 30, 5, 22, 9]])


def tiny(kind="llama", auto="AutoModelForCausalLM", **more):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": 40,
        "max_position_embeddings": 32,
        "initializer_range": 0.3,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if kind != "gpt2":
        sizes.update(intermediate_size=24, num_key_value_heads=1)
    if "gemma" in kind or kind == "qwen3":
        sizes.update(head_dim=8)
    if kind.endswith("_moe"):
        sizes.update(
            num_experts=3,
            num_experts_per_tok=2,
            moe_intermediate_size=12,
            shared_expert_intermediate_size=10,
        )
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **more})
    return getattr(transformers, auto).from_config(config).eval()


def loaded(folder, auto="AutoModelForCausalLM"):
    model, info = getattr(transformers, auto).from_pretrained(
        str(folder), output_loading_info=True, dtype=torch.float32
    )
    assert not any(info.values()), info
    return model.eval()


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids).logits


def assert_probe(model, probe):
    output = logits(model, torch.tensor([probe["input_ids"]]))[0]
    last = output[-1] if output.ndim == 2 else output
    torch.testing.assert_close(last, torch.tensor(probe["logits"]), rtol=1e-4, atol=5e-5)
