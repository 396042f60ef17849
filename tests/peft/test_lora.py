"""Against PEFT."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptconv
from tests.support import cases, models, zero
from tests.support.cases import case
from tests.support.models import loaded, logits, tiny
from tests.support.small import small_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trained(model, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **options}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def adapted(kind="llama", base=(), **options):
    """A trained PEFT model, which is also saved as the folders `base` and `adapter`."""
    model = tiny(kind, **dict(base))
    model.save_pretrained("base")
    targets = {"gpt2": ["c_attn", "c_proj"], "mixtral": ["q_proj"]}.get(
        kind, ["q_proj", "down_proj"]
    )
    model = trained(model, **{"target_modules": targets, **options})
    model.save_pretrained("adapter")
    return model


def assert_same(folder_or_model, model):
    other = loaded(folder_or_model) if isinstance(folder_or_model, str) else folder_or_model
    torch.testing.assert_close(logits(other), logits(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", cases.names(lambda case: "merged" in case.spec))
def test_recorded_merges(name):
    one, merged = case(name), case(name).spec["merged"]
    ckptconv.convert(
        one.source,
        "out",
        model=one.name_of(next(iter(one.models))),
        base=one.base,
        merge_lora=True,
        dtype="float32",
        lora_alpha=merged.get("lora_alpha"),
    )
    models.assert_probe(loaded("out"), merged["probe"])


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "gpt2"},
        {"use_rslora": True},
        {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 20}},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"modules_to_save": ["lm_head"], "base": {"tie_word_embeddings": True}},
        {"bias": "all", "base": {"attention_bias": True}},
        {"use_dora": True},
        {"use_dora": True, "kind": "gpt2"},
        {"use_dora": True, "target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "base": {"tie_word_embeddings": True}},
        {"trainable_token_indices": [30, 5]},
        {"trainable_token_indices": [30, 5], "base": {"tie_word_embeddings": True}},
        {"target_modules": "all-linear", "kind": "qwen3_moe"},
        {"target_parameters": ["experts.down_proj"], "kind": "mixtral"},
    ],
    ids=str,
)
def test_a_merge_computes_what_the_adapted_model_does(cli, options):
    model = adapted(**options)
    cli("convert", "adapter", "out", "--base", "base", "--merge-lora")
    assert_same("out", model)
    assert not any(name.startswith("base_model") for name in load_file("out/model.safetensors"))


def test_a_merge_tells_of_other_alphas_and_of_a_base_without_a_tokenizer():
    adapted(alpha_pattern={"q_proj": 20})
    report = ckptconv.convert("adapter", "out", base="base", merge_lora=True)
    assert "with alpha 6 where alpha_pattern gives no other" in "\n".join(report.notes)
    assert "has no tokenizer" in "\n".join(report.warnings)


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_merge(cli, tied):
    model = tiny(tie_word_embeddings=tied)
    model.save_pretrained("base")
    model.resize_token_embeddings(48, mean_resizing=False)
    model = trained(model, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    model.save_pretrained("adapter", save_embedding_layers=True)
    cli("convert", "adapter", "out", "--base", "base", "--merge-lora")
    assert_same("out", model)


@pytest.mark.parametrize(("kind", "head"), [("bert", "cls"), ("roberta", "lm_head")])
def test_a_saved_head_is_parted_from_the_embedding_that_it_was_tied_to(cli, kind, head):
    model = tiny(kind, "AutoModelForMaskedLM")
    model.save_pretrained("base")
    model = trained(model, target_modules=["query"], modules_to_save=[head])
    model.save_pretrained("adapter")
    cli("convert", "adapter", "out", "--base", "base", "--merge-lora")
    assert_same(loaded("out", "AutoModelForMaskedLM"), model)


def test_added_tokens_merge_into_bart(cli):
    model = small_model("bart", models.transformers.BartForConditionalGeneration)
    model.save_pretrained("base")
    model.resize_token_embeddings(120, mean_resizing=False)
    model = trained(model, target_modules=["q_proj"])
    model.save_pretrained("adapter", save_embedding_layers=True)
    cli("convert", "adapter", "out", "--base", "base", "--merge-lora")
    assert_same(loaded("out", "AutoModelForSeq2SeqLM"), model)


def test_a_classifier_whose_pooler_was_never_saved_is_refused(cli):
    tiny("bert", "AutoModelForMaskedLM").save_pretrained("base")
    model = models.transformers.AutoModelForSequenceClassification.from_pretrained("base")
    trained(model, task_type="SEQ_CLS").save_pretrained("adapter")
    flags = ["--base", "base", "--merge-lora"]
    assert "missing: bert.pooler" in cli("convert", "adapter", "out", *flags, exits=2).err


def test_a_qlora_state_dict_merges_into_the_dense_base(cli):
    model = adapted()
    state = model.state_dict()
    for name in [name for name in state if ".base_layer." in name]:
        state[f"{name}.absmax"] = torch.rand(6)
        state[name] = torch.zeros(state[name].numel() // 2, 1, dtype=torch.uint8)
    torch.save(state, "in.pt")
    cli("convert", "in.pt", "out", "--base", "base", "--merge-lora", "--lora-alpha", 6)
    assert_same("out", model)


def test_an_adapter_on_the_text_model_merges_into_its_multimodal_base(cli):
    model = small_model("qwen3_5")
    model.config.text_config.layer_types[-1] = "full_attention"
    type(model)(model.config).save_pretrained("base")
    model = trained(loaded("base"), target_modules=["up_proj"], task_type="CAUSAL_LM")
    model.save_pretrained("adapter")
    cli("convert", "adapter", "out", "--base", "base", "--merge-lora")
    assert_same("out", model)


def test_the_sum_is_formed_in_float32_and_cast_once(cli):
    model = adapted(base={"hidden_size": 400, "intermediate_size": 700})
    loaded("base").bfloat16().save_pretrained("base")
    wanted = (
        peft.PeftModel.from_pretrained(loaded("base"), "adapter")
        .merge_and_unload()
        .bfloat16()
        .state_dict()
    )
    cli("convert", "adapter", "out.pt", "--base", "base", "--merge-lora")
    for name, tensor in torch.load("out.pt").items():
        assert tensor.dtype == torch.bfloat16
        assert (
            tensor != wanted[name]
        ).float().mean() < 1e-3  # a product's last bit depends on BLAS
    assert wanted.keys() == model.unload().state_dict().keys()


@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["lm_head"]}, {"kind": "gpt2", "rank_pattern": {"c_proj": 2}}],
    ids=str,
)
def test_a_lora_run_gives_an_adapter_that_peft_opens_or_a_merged_model(cli, options):
    model = adapted(**options)
    factors = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    zero.write("run", factors, stage=2, module=model.state_dict())
    assert "--lora-alpha" in cli("convert", "run", "out", exits=2).err
    cli("convert", "run", "out", "--lora-alpha", 6)
    assert (
        load_file("out/adapter_model.safetensors").keys()
        == load_file("adapter/adapter_model.safetensors").keys()
    )
    assert_same(peft.PeftModel.from_pretrained(loaded("base"), "out"), model)
    Path("base/model.safetensors").unlink()  # the frozen weights are in the shards
    cli("convert", "run", "merged", "--lora-alpha", 6, "--merge-lora", "--base", "base")
    assert_same("merged", model)


def test_a_lora_critic_keeps_its_head(cli):
    one = case("rlhf-openrlhf-lora")
    flags = ["--model", "critic", "--lora-alpha", 16, "--base", one.base, "--dtype", "float32"]
    cli("convert", one.source, "adapter", *flags)
    cli("convert", one.source, "merged", *flags, "--merge-lora")
    base = models.transformers.AutoModelForSequenceClassification.from_pretrained(
        one.base, num_labels=1, dtype=torch.bfloat16
    ).float()
    assert_same(
        peft.PeftModel.from_pretrained(base, "adapter").eval(),
        loaded("merged", "AutoModelForSequenceClassification"),
    )


def test_an_adapter_that_lost_its_prefix_gets_it_back(cli):
    model, path = adapted(), "adapter/adapter_model.safetensors"
    save_file(
        {name.removeprefix("base_model.model."): t.clone() for name, t in load_file(path).items()},
        path,
    )
    cli("convert", "adapter", "out")
    assert_same(peft.PeftModel.from_pretrained(loaded("base"), "out"), model)


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"use_something_new": True},
        {"init_lora_weights": "pissa"},
        {"alpha_pattern": {"(a+)+b": 1}},
    ],
    ids=str,
)
def test_a_variant_that_is_not_implemented_is_refused(cli, change):
    adapted()
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert (
        next(iter(change))
        in cli("convert", "adapter", "out", "--base", "base", "--merge-lora", exits=3).err
    )


def test_a_merge_without_the_base_asks_for_it(cli):
    adapted()
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "a/b"}))
    assert "--base a/b" in cli("convert", "adapter", "out.pt", "--merge-lora", exits=2).err


def test_in_a_merge_globs_choose_among_the_merged_tensors(cli):
    wanted = adapted().merge_and_unload().state_dict()
    flags = ["--base", "base", "--merge-lora"]
    cli("convert", "adapter", "out.pt", *flags, "--include", "*layers.0.*", "--exclude", "*mlp*")
    kept = {n: t for n, t in wanted.items() if "layers.0." in n and "mlp" not in n}
    torch.testing.assert_close(torch.load("out.pt"), kept)
    said = cli("convert", "adapter", "nan.pt", *flags, "--lora-alpha", "nan", exits=2).err
    assert "nan is not a number that alpha can be" in said


def test_a_classifier_trained_from_a_language_model(cli):
    tiny().save_pretrained("base")
    auto = models.transformers.AutoModelForSequenceClassification
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    model = peft.get_peft_model(auto.from_pretrained("base", num_labels=3), config).eval()
    model.save_pretrained("adapter")
    cli("convert", "adapter", "out", "--base", "base", "--merge-lora")
    assert_same(loaded("out", auto.__name__), model)


def test_a_new_alpha_is_doubled_for_fused_experts_as_peft_doubles_it():
    def adapted(alpha):
        settings = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules="all-linear")
        return peft.get_peft_model(models.tiny("mixtral"), settings)

    adapted(4).save_pretrained("adapter")
    ckptconv.convert("adapter", "out", lora_alpha=6)
    wanted = adapted(6).peft_config["default"].alpha_pattern
    assert wanted and peft.LoraConfig.from_pretrained("out").alpha_pattern == wanted
