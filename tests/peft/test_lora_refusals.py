"""What a LoRA's files leave open is asked for, and the suggested command gives PEFT's logits."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckptconv
from tests.peft.test_lora import adapted, assert_same, trained
from tests.support import language_models as lm
from tests.support.editors import edit_json
from tests.support.models import loaded, logits, tiny
from tests.transforms.test_quantized import codes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MERGE = ("--base", "base", "--merge-lora")


def as_adapter(folder="out"):
    return peft.PeftModel.from_pretrained(loaded("base"), folder).eval()


@pytest.mark.parametrize("is_rslora", [False, True])
def test_alpha_and_its_kind_are_asked_for_together(cli, is_rslora):
    live = adapted(use_rslora=is_rslora)
    torch.save(live.state_dict(), "in.pt")
    refused = cli("convert", "in.pt", "out", *MERGE, exits=2)
    plain, with_rslora = refused.suggestions(ALPHA=6)
    cli(*(with_rslora if is_rslora else plain))
    assert_same("out", live)


def test_an_alpha_of_zero(cli):
    live = adapted()
    edit_json("adapter/adapter_config.json", lora_alpha=0)
    said = cli("convert", "adapter", "out", *MERGE, "--lora-alpha", 0, exits=2).err
    assert "0.0 is not a number that alpha can be" in said
    cli(*cli("convert", "adapter", "out", *MERGE, exits=2).suggestion(ALPHA=6))
    assert_same("out", live)


def test_a_merge_names_the_recorded_base(cli):
    live = adapted()
    edit_json("adapter/adapter_config.json", base_model_name_or_path="org/name")
    refused = cli("convert", "adapter", "out", "--merge-lora", exits=2)
    cli(*refused.suggestion(**{"org/name": "base"}))
    assert_same("out", live)


def test_norms_that_were_trained_beside_a_lora_are_kept(cli):
    live = adapted()
    for name, parameter in live.named_parameters():
        if "norm" in name:
            parameter.data += torch.randn_like(parameter)
    torch.save(live.state_dict(), "in.pt")
    refused = cli("convert", "in.pt", "out", "--lora-alpha", 6, exits=2)
    cli(*refused.suggestion("--base", BASE="base"))
    assert_same(as_adapter(), live)


def test_that_only_the_adapter_was_trained_can_be_stated(cli):
    live = adapted()
    torch.save(live.state_dict(), "in.pt")
    cli(*cli("convert", "in.pt", "out", "--lora-alpha", 6, exits=2).suggestion("frozen=base"))
    assert_same(as_adapter(), live)


def test_weights_that_were_trained_under_their_lora_make_no_adapter(cli):
    live = adapted()
    for name, parameter in live.named_parameters():
        if "base_layer" in name:
            parameter.data *= 1.5
    torch.save(live.state_dict(), "in.pt")
    flags = ("--lora-alpha", 6, "--base", "base")
    cli(*cli("convert", "in.pt", "out", *flags, exits=2).suggestion("--merge-lora"))
    assert_same("out", live)


def test_an_update_that_rounding_would_lose(cli):
    base = tiny().bfloat16()
    base.save_pretrained("base")
    live = trained(base.float(), target_modules=["q_proj", "down_proj"])
    for name, parameter in live.named_parameters():
        if "lora_B" in name:
            parameter.data *= 1e-4
    live.save_pretrained("adapter")
    refused = cli("convert", "adapter", "out", *MERGE, exits=2)
    wanted = live.merge_and_unload().state_dict()
    for dtype in ("float32", "bfloat16"):
        cli(*refused.suggestion(dtype), "--force")
        rounded = {name: tensor.to(getattr(torch, dtype)) for name, tensor in wanted.items()}
        tolerance = {"rtol": 0, "atol": 1e-7} if dtype == "float32" else {}
        torch.testing.assert_close(load_file("out/model.safetensors"), rounded, **tolerance)


def test_a_dora_is_merged_for_gguf(cli):
    base, _ = lm.saved("llama", "base")
    live = trained(base, target_modules=["q_proj"], use_dora=True)
    live.save_pretrained("adapter")
    cli(*cli("convert", "adapter", "out.gguf", "--base", "base", exits=None).suggestion())
    live.merge_and_unload().save_pretrained("merged")
    assert ckptconv.diff("merged", "out.gguf", atol=2e-3, rtol=2e-3).equal


@pytest.mark.parametrize("flags", [("--exclude", "*scale"), ("--include", "a.weight")])
def test_codes_keep_their_scales(cli, flags):
    weight, scale = codes(6, 10), torch.rand(6, 1)
    save_file({"a.weight": weight, "a.weight_scale": scale}, "in.safetensors")
    command = ("convert", "in.safetensors", "out.safetensors", "--dtype", "float32")
    cli(*cli(*command, *flags, exits=2).suggestion())
    assert torch.equal(load_file("out.safetensors")["a.weight"], weight.float() * scale)


@pytest.mark.parametrize("destination", ["out", "out.gguf"])
def test_float8_codes_do_not_pass_for_weights(cli, destination):
    live, _ = lm.saved("llama", "base")
    state = dict(live.state_dict())
    name = "model.layers.0.mlp.up_proj.weight"
    state[name], state[f"{name}_scale"] = codes(*state[name].shape), torch.tensor(2.0**-9)
    torch.save(state, "in.pt")
    live.get_parameter(name).data = state[name].float() * 2.0**-9
    live.bfloat16().save_pretrained("dense")
    refused = cli("convert", "in.pt", destination, "--base", "base", exits=2)
    assert "--exclude" not in refused.err
    cli(*refused.suggestion("--dtype"))
    assert ckptconv.diff("dense", destination, atol=1e-2).equal
    if destination == "out":
        torch.testing.assert_close(logits(loaded("out")), logits(loaded("dense")))


@pytest.mark.parametrize("task", ["SEQ_CLS", "TOKEN_CLS"])
def test_a_bases_pooler_doesnt_tell_what_the_head_classifies(cli, task):
    tiny("bert", "AutoModel").save_pretrained("base")
    head = "SequenceClassification" if task == "SEQ_CLS" else "TokenClassification"
    start = getattr(transformers, f"AutoModelFor{head}").from_pretrained("base", num_labels=5)
    live = trained(start, task_type=task, target_modules=["query"])
    torch.save(peft.get_peft_model_state_dict(live), "in.pt")
    cli(*cli("convert", "in.pt", "out", *MERGE, "--lora-alpha", 6, exits=2).suggestion(head))
    merged = getattr(transformers, f"AutoModelFor{head}").from_pretrained("out")
    assert merged.config.architectures == [f"BertFor{head}"]
    torch.testing.assert_close(logits(merged), logits(live))


def test_a_tied_embedding_that_was_trained_reaches_the_head_too(cli):
    live = adapted(base={"tie_word_embeddings": True})
    embedding = live.get_input_embeddings().weight.requires_grad_()
    embedding.data += torch.randn_like(embedding)
    torch.save({n: p for n, p in live.named_parameters() if p.requires_grad}, "in.pt")
    cli("convert", "in.pt", "out", "--base", "base", "--lora-alpha", 6)
    assert_same(as_adapter(), live)


def test_one_of_several_adapters(cli):
    live = adapted()
    live.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"]))
    torch.save(live.state_dict(), "in.pt")
    refused = cli("convert", "in.pt", "out", *MERGE, "--lora-alpha", 6, exits=2)
    cli(*refused.suggestion("*.other.*"))
    assert_same("out", live)


def test_an_adapter_that_cannot_be_merged_is_converted_as_it_is(cli):
    base = tiny()
    base.save_pretrained("base")
    config = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    peft.get_peft_model(base, config).save_pretrained("adapter")
    cli(*cli("convert", "adapter", "out", *MERGE, exits=3).suggestion())
    assert ckptconv.diff("adapter", "out").equal
