"""Megatron's layouts, against the files that transformers itself saves of the same model."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import ckptconv
from tests.support import megatron
from tests.support.cases import case, described
from tests.support.models import loaded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"]
PER_RANK, NEWEST = "megatron-legacy-tp2-pp2", "megatron-llama-tp2-pp2"


def saved_by_transformers(folder, family="llama", layers=2, groups=2, queries=2, **others):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "head_dim": 6, "vocab_size": 19}
    if family in ("mixtral", "qwen3_moe"):
        sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
    config = transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=layers,
        num_key_value_heads=groups,
        num_attention_heads=groups * queries,
        **(sizes | others),
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(folder)
    return load_file(Path(folder, "model.safetensors")), config


def assert_converts_to(weights, source, base):
    report = ckptconv.convert(source, f"{base}-out", base=base, sync=False)
    assert described(load_file(f"{base}-out/model.safetensors")) == described(weights)
    others = [text for text in report.warnings if "tokenizer" not in text]
    assert others == []


@settings(max_examples=30)
@given(st.sampled_from(FAMILIES), st.data())
def test_any_parallel_layout_gives_the_same_model(family, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    tensor, stages, chunks = one_of(1, 2, 4), one_of(1, 2, 3), one_of(1, 2)
    depths = [[one_of(1, 2) for _ in range(stages)] for _ in range(chunks)]
    experts = {}
    if family in ("mixtral", "qwen3_moe"):
        experts = {"expert": one_of(1, 2, 4), "expert_tensor": one_of(1, tensor)}
        experts["grouped"] = one_of(False, True)
    folder = Path(tempfile.mkdtemp(dir="."))
    weights, config = saved_by_transformers(
        folder / "base",
        family,
        layers=sum(map(sum, depths)),
        groups=tensor * one_of(1, 2),
        queries=one_of(1, 2, 3),
        hidden_size=48,
        tie_word_embeddings=one_of(False, True),
    )
    megatron.save_per_rank(folder / "iter_0000010", weights, config, depths, tensor, **experts)
    assert_converts_to(weights, folder / "iter_0000010", folder / "base")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("has_args", [True, False])
def test_stacks_of_layers_and_experts(family, has_args):
    weights, config = saved_by_transformers("base", family)
    args = megatron.args_of(config) if has_args else None
    megatron.save_distributed("saved", megatron.stacked(weights, config), args)
    assert_converts_to(weights, "saved", "base")


def test_without_a_config_the_weights_are_written_uncut_with_a_warning(cli):
    assert "keeps any padding" in cli("convert", case(NEWEST).source, "out.safetensors").err
    weights = load_file("out.safetensors")
    assert len(weights["lm_head.weight"]) == 80
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        weights[name] = weights[name][:67]
    assert described(weights) == case(NEWEST).models["model"]["weights"]
    assert "--base" in cli("convert", case(NEWEST).source, "folder", exits=2).err


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_diff_takes_the_config_of_its_other_side(family):
    weights, config = saved_by_transformers("theirs", family)
    padded = {
        name: torch.cat([weights[name], torch.ones(5, 8)])
        for name in ("model.embed_tokens.weight", "lm_head.weight")
    }
    stacked = megatron.stacked(weights | padded, config)
    megatron.save_distributed("saved", stacked, megatron.args_of(config))
    assert ckptconv.diff("saved", "theirs").equal
    assert ckptconv.diff("theirs", "saved").equal


def test_diff_says_when_the_other_sides_config_is_of_another_model():
    saved_by_transformers("other")
    report = ckptconv.diff(case(NEWEST).source, "other")
    assert not report.equal
    assert "`convert` would refuse it" in report.warnings[0]
    assert "hidden_size is 8 in the config" in report.warnings[0]


def test_diff_with_a_bare_file_says_that_rows_may_be_padding():
    ckptconv.convert(case(NEWEST).source, "cut.pt", base=case(NEWEST).base)
    report = ckptconv.diff(case(NEWEST).source, "cut.pt")
    assert {difference.kind for difference in report.differences} == {"shape"}
    assert "keeps any padding" in report.warnings[0]
    ckptconv.convert(case(NEWEST).source, "uncut.pt")
    assert not ckptconv.diff(case(NEWEST).source, "uncut.pt").warnings


@pytest.mark.parametrize("added", [[], ["<tool>"]])
def test_every_token_of_the_tokenizer_keeps_its_row(added):
    folder = shutil.copytree(case(NEWEST).source, "run") + "/iter_0000010/tokenizer"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(added)
    tokenizer.save_pretrained(folder)
    ckptconv.convert("run", "out", base=case(NEWEST).base, strict=True)
    assert loaded("out").get_input_embeddings().num_embeddings == len(tokenizer)


def test_a_damaged_tokenizer_stops_only_an_output_that_needs_it(cli):
    shutil.copytree(case(NEWEST).source, "run")
    Path("run/iter_0000010/tokenizer/tokenizer_config.json").write_text("{")
    cli("convert", "run", "out.pt", "--base", case(NEWEST).base)
    said = cli("convert", "run", "out", "--base", case(NEWEST).base, exits=4).err
    assert "tokenizer_config.json is cut off" in said


def test_verls_own_config_comes_before_that_of_a_base():
    weights, config = saved_by_transformers("trained")
    megatron.save_distributed("actor/dist_ckpt", megatron.stacked(weights, config))
    config.save_pretrained("actor/huggingface")
    saved_by_transformers("base", "mistral")
    assert "--base has no effect" in "".join(ckptconv.convert("actor", "out", base="base").warnings)
    assert described(load_file("out/model.safetensors")) == described(weights)
    assert loaded("out").config.model_type == "llama"


def test_heads_that_nothing_counts_are_not_guessed(cli):
    weights, config = saved_by_transformers("base")
    megatron.save_distributed("saved", megatron.stacked(weights, config))
    assert "pass --base" in cli("convert", "saved", "out.pt", exits=3).err


@pytest.mark.parametrize(
    "change",
    [
        {"rms_norm_eps": 1e-6},
        {"rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"}},
        {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 2},
        {"tie_word_embeddings": True},
        {"hidden_act": "gelu"},
        {"vocab_size": 40},
        {"vocab_size": 81},
    ],
)
def test_the_wrong_base_is_refused_even_with_the_right_shapes(cli, change):
    config = Path(shutil.copytree(case(NEWEST).base, "base"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    error = cli("convert", case(NEWEST).source, "out.pt", "--base", "base", exits=2).err
    assert "doesn't match its config" in error


@pytest.mark.parametrize(
    "name",
    [
        "decoder.layers.mlp.shared_experts.linear_fc1.weight",
        "decoder.layers.self_attention.linear_kv_up_proj.weight",
        "decoder.layers.self_attention.linear_qkv.adapter.linear_in.weight",
        "mtp.layers.0.eh_proj.weight",
    ],
)
def test_a_tensor_that_no_rule_takes_is_refused_by_name(cli, name):
    weights, config = saved_by_transformers("base")
    state = megatron.stacked(weights, config) | {name: torch.ones(2, 4, 8)}
    megatron.save_distributed("saved", state, megatron.args_of(config))
    for output in ("out", "out.pt"):
        error = cli("convert", "saved", output, "--base", "base", exits=3).err
        assert name.removeprefix("decoder.layers.") in error


def test_a_design_that_leaves_no_trace_in_the_tensors_is_refused(cli):
    weights, config = saved_by_transformers("base")
    args = megatron.args_of(config, rotary_interleaved=True)
    megatron.save_distributed("saved", megatron.stacked(weights, config), args)
    assert "rotary_interleaved" in cli("convert", "saved", "out.pt", exits=3).err


def test_norms_that_are_stored_less_one_round_as_torch_does():
    weights, config = saved_by_transformers("base")
    weights = {name: tensor.bfloat16() for name, tensor in weights.items()}
    args = megatron.args_of(config, layernorm_zero_centered_gamma=True)
    megatron.save_distributed("saved", megatron.stacked(weights, config), args)
    norms = {name: tensor + 1 for name, tensor in weights.items() if "norm" in name}
    assert_converts_to(weights | norms, "saved", "base")


def test_one_ranks_file_is_never_the_model(cli, copy_of):
    file = copy_of(PER_RANK) / "iter_0000010/mp_rank_01_001/model_optim_rng.pt"
    assert len(cli("inspect", file, "--json").json["models"]["model"]["tensors"]) == 39
    file.rename("alone.pt")
    assert "only a slice" in cli("convert", "alone.pt", "out.pt", exits=5).err
    assert "lacks mp_rank_01_001" in cli("convert", "input/iter_0000010", "out.pt", exits=5).err


def test_swapped_tensor_ranks_are_refused(cli, copy_of):
    save = copy_of(PER_RANK) / "iter_0000010"
    for old, new in (("00", "x"), ("01", "00"), ("x", "01")):
        (save / f"mp_rank_{old}_001").rename(save / f"mp_rank_{new}_001")
    assert "another tensor rank" in cli("convert", save, "out.pt", exits=4).err


def test_swapped_stages_are_refused(cli, copy_of):
    save = copy_of(PER_RANK) / "iter_0000010"
    for rank in ("mp_rank_00", "mp_rank_01"):
        for old, new in (("000", "x"), ("001", "000"), ("x", "001")):
            (save / f"{rank}_{old}").rename(save / f"{rank}_{new}")
    assert "swapped" in cli("convert", save, "out.pt", exits=4).err


def test_rows_are_cut_only_where_something_shows_that_they_are_padding(cli):
    weights, config = saved_by_transformers("base")
    state = megatron.stacked(weights, config)
    for name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        state[name] = torch.cat([state[name][: config.vocab_size], torch.zeros(5, 8)])
    megatron.save_distributed("saved", state)
    cli(*cli("convert", "saved", "out", "--base", "base", exits=2).suggestion("vocab_size=19"))
    assert described(load_file("out/model.safetensors")) == described(weights)


def test_counters_are_no_model(cli):
    counters = case(NEWEST).source / "latest_train_state.pt"
    assert "counters" in cli("convert", counters, "out.pt", exits=3).err


def test_a_run_gives_the_iteration_that_its_marker_names(cli, copy_of):
    run = copy_of("megatron-qwen2-tied-padded")
    assert cli("inspect", run, "--json").json["selected"]["training_iteration"] == 10
    assert cli("inspect", run, "--iteration", 5, "--json").json["models"]["model"]["step"] == 5
    (run / "latest_checkpointed_iteration.txt").write_text("5")
    base = case("megatron-qwen2-tied-padded").base
    report = cli("watch", run, "out", "--once", "--interval", 0.01, "--base", base, "--json").json
    assert [export["step"] for export in report["exported"]] == [5]
    assert report["waiting"] == ["iter_0000010"]


def test_nemo_rls_steps_are_a_run_with_metrics(cli):
    weights, config = saved_by_transformers("base")
    for step, reward in ((9, 0.7), (10, 0.2)):
        folder = Path(f"run/step_{step}/policy/weights/iter_0000000")
        megatron.save_distributed(folder, megatron.stacked(weights, config))
        (folder / "run_config.yaml").write_text("model:\n  num_query_groups: 2\n")
        Path(f"run/step_{step}/training_info.json").write_text(json.dumps({"val_reward": reward}))
    best = ["--best", "val_reward", "--mode", "max"]
    report = cli("convert", "run", "out.safetensors", *best, "--json").json
    assert report["selected"]["checkpoint"] == "step_9"
    assert described(load_file("out.safetensors")) == described(weights)
