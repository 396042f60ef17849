"""Against save_pretrained, for each of transformers' model types."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import ckptconv
from tests.support.models import needs_pinned_transformers
from tests.support.small import small_model

pytestmark = pytest.mark.filterwarnings("ignore")

# A few types for each kind of rule.
QUICK = {
    "no rule": ["llama", "bloom"],
    "ties": ["gpt2", "t5", "bert"],
    "rename": ["gpt_neox", "vit"],
    "prefix": ["llava", "qwen2_5_vl", "gemma3"],
    "stack and concatenate": ["mixtral", "deepseek_v3"],
    "chunk": ["dinov2", "jina_embeddings_v3"],
    "split": ["molmo2_text"],
    "transpose": ["qwen3_vl_moe", "ergo"],
    "interleave": ["inkling2_text", "inkling2_loop_text"],
    "permute": ["step3p5_vision", "kimi_k25"],
}
KNOWN_DIFFERENCES = {"bark": "its tied output layers are written twice, which loads the same"}


def tensors_in(folder):
    return {
        name: tensor
        for file in Path(folder).glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def assert_same_tensors(got, wanted):
    assert sorted(got) == sorted(wanted)
    for name, tensor in wanted.items():
        assert got[name].dtype == tensor.dtype, name
        assert torch.equal(got[name], tensor), name


def settings_of(config, prefix=""):
    """Every setting by its dotted path, but for its folder and its parts' dtypes, which vary."""
    settings = {}
    for key, value in config.items():
        if isinstance(value, dict):
            settings |= settings_of(value, f"{prefix}{key}.")
        elif key != "_name_or_path" and not (prefix and key == "dtype"):
            settings[f"{prefix}{key}"] = value
    return settings


def assert_same_config(folder, reference):
    """A folder of ours may have more keys, which version 4 needs."""
    got, wanted = (
        settings_of(transformers.AutoConfig.from_pretrained(path).to_dict())
        for path in (folder, reference)
    )
    assert {path: got.get(path) for path in wanted} == wanted


def saved_and_loaded(model_type):
    """A model as training has it, having loaded it from the folder `base`."""
    model = small_model(model_type)
    model.save_pretrained("base")
    config = transformers.AutoConfig.from_pretrained("base")  # the class may be another type's
    loaded, info = type(model).from_pretrained("base", config=config, output_loading_info=True)
    if any(info.values()):
        raise ValueError(f"from_pretrained doesn't load what save_pretrained wrote: {info}")
    loaded.save_pretrained("theirs")
    return loaded


def check_each_route(model):
    torch.save(model.state_dict(), "state.pt")
    shutil.copytree("base", "config", ignore=shutil.ignore_patterns("*.safetensors"))
    wanted = tensors_in("theirs")
    for source, base in [("theirs", None), ("state.pt", "base"), ("state.pt", "config")]:
        report = ckptconv.convert(source, "out", base=base, force=True, sync=False)
        assert [warning for warning in report.warnings if "tokenizer" not in warning] == []
        assert_same_tensors(tensors_in("out"), wanted)
        assert_same_config("out", "theirs")


@pytest.mark.parametrize("model_type", [name for names in QUICK.values() for name in names])
@needs_pinned_transformers
def test_each_kind_of_rule(model_type):
    check_each_route(saved_and_loaded(model_type))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", CONFIG_MAPPING_NAMES)
def test_every_type_that_builds_small(model_type, request):
    if model_type in KNOWN_DIFFERENCES:
        request.applymarker(pytest.mark.xfail(reason=KNOWN_DIFFERENCES[model_type], strict=True))
    try:
        model = saved_and_loaded(model_type)
    except Exception as error:
        pytest.skip(f"transformers cannot do it alone: {type(error).__name__}: {error}"[:200])
    check_each_route(model)
