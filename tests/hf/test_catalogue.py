"""The catalogue is what the pinned transformers gives, and configs mean the same in version 4."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from catalogue.defaults import default_config
from ckptconv.core.dtypes import FLOAT32
from ckptconv.core.tensor import Deferred
from ckptconv.hf.catalogue import table
from ckptconv.hf.catalogue.model_spec import build_spec
from ckptconv.hf.config import Config
from ckptconv.hf.matching.name_check import compare_with_class
from ckptconv.hf.version4 import add_version_4_keys
from tests.support.cases import ROOT
from tests.support.environments import offline, python_of
from tests.support.models import needs_pinned_transformers

OLD_RELEASES = ["configs-4.51.3", "configs-4.57.6"]
UNUSUAL_BASE = 77777.0

# Prints, for each folder whose type this release has, what it takes the config to say.
READ_CONFIGS = """
import json, logging, pathlib, sys, transformers
logging.disable(logging.ERROR)
found = {}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    if folder.name in transformers.CONFIG_MAPPING:
        try:
            found[folder.name] = transformers.AutoConfig.from_pretrained(folder).to_dict()
        except Exception as error:
            found[folder.name] = repr(error)
print(json.dumps(found, default=str))
"""


def check(*flags):
    return offline(sys.executable, "-m", "catalogue", "--check", *flags, cwd=ROOT)


@needs_pinned_transformers
def test_it_was_made_from_the_pinned_release():
    assert table.transformers_version() == transformers.__version__
    assert [name for name in CONFIG_MAPPING_NAMES if table.family(name) is None] == []


def test_every_type_is_found_and_no_name_between_two_of_them():
    """The search counts on the order of the lines."""
    keys = [line.partition("\t")[0] for line in Path(table.FILE).read_text().splitlines()]
    assert keys == sorted(keys)
    for model_type in [key.removeprefix("type ") for key in keys if key.startswith("type ")]:
        assert table.family(model_type).model_type == model_type
        assert table.family(f"{model_type}~") is None


@needs_pinned_transformers
def test_some_rows_are_what_transformers_gives():
    assert "rows agree" in check("--only", "mixtral", "gpt_neox", "exaone")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_row_is_what_transformers_gives():
    assert "rows agree" in check("--version-4", *map(python_of, OLD_RELEASES))


@pytest.mark.parametrize("text", ["", "llama\t{}", "llama\ntype gpt2", "lläma", "\ud800"])
def test_a_config_cannot_name_a_row_that_is_not_its_own(text):
    assert table.family(text) is None


def with_an_unusual_rope_base(values):
    if not isinstance(values, dict):
        return values
    changed = {key: with_an_unusual_rope_base(value) for key, value in values.items()}
    return changed | {"rope_theta": UNUSUAL_BASE} if "rope_theta" in changed else changed


def write_every_config():
    """As version 5 writes it under theirs/, and as we do under ours/."""
    for model_type in CONFIG_MAPPING_NAMES:
        try:
            saved = json.loads(default_config(model_type).to_json_string())
        except Exception:
            continue  # it has no default
        theirs = with_an_unusual_rope_base(saved)
        for side, values in [
            ("theirs", theirs),
            ("ours", add_version_4_keys(Config(theirs)).values),
        ]:
            Path(side, model_type).mkdir(parents=True)
            Path(side, model_type, "config.json").write_text(json.dumps(values))


def read_by(python, side):
    return json.loads(offline(python, "-c", READ_CONFIGS, side))


def differences(first, second, prefix=""):
    """The paths of the first config's values that the second doesn't have."""
    for key, value in first.items():
        if isinstance(value, dict) and isinstance(second.get(key), dict):
            yield from differences(value, second[key], f"{prefix}{key}.")
        elif key != "_name_or_path" and json.dumps(second.get(key)) != json.dumps(value):
            yield prefix + key


@pytest.mark.slow
def test_the_keys_that_are_added_change_nothing_in_version_5():
    write_every_config()
    theirs, ours = read_by(sys.executable, "theirs"), read_by(sys.executable, "ours")
    loadable = [name for name, config in theirs.items() if isinstance(config, dict)]
    assert len(loadable) > 800
    assert {name: ours[name] for name in loadable if isinstance(ours[name], str)} == {}
    changed = {name: list(differences(theirs[name], ours[name])) for name in loadable}
    assert {name: paths for name, paths in changed.items() if paths} == {}


def rope_bases(config):
    for key, value in config.items():
        if isinstance(value, dict):
            yield from rope_bases(value)
        elif key.endswith("rope_theta") or key in ("rotary_emb_base", "rope_local_base_freq"):
            yield value


@pytest.mark.slow
@pytest.mark.parametrize("release", OLD_RELEASES)
def test_version_4_reads_what_version_5_meant(release):
    write_every_config()
    theirs, ours = read_by(python_of(release), "theirs"), read_by(python_of(release), "ours")
    loadable = [name for name, config in theirs.items() if isinstance(config, dict)]
    assert len(loadable) > 250
    assert {name: ours[name] for name in loadable if isinstance(ours[name], str)} == {}
    with_rope = [
        name for name in loadable if "rope_theta" in Path("theirs", name, "config.json").read_text()
    ]
    # Its vocoder's config has no model type, and so no row.
    with_rope = [name for name in with_rope if name != "qwen3_omni_moe"]
    wrong = {name: set(rope_bases(ours[name])) - {UNUSUAL_BASE} for name in with_rope}
    assert {name: bases for name, bases in wrong.items() if bases} == {}


# Writes the config of each type that this release has, as a saved model's folder would hold it.
WRITE_CONFIGS = """
import logging, transformers
logging.disable(logging.ERROR)
for model_type in transformers.CONFIG_MAPPING:
    try:
        transformers.AutoConfig.for_model(model_type).save_pretrained(f"old/{model_type}")
    except Exception:
        pass  # it has no default
"""


def build_without_weights(folder):
    """The base model that version 5 builds from a config, or None if it cannot."""
    try:
        with torch.device("meta"):
            return transformers.AutoModel.from_config(
                transformers.AutoConfig.from_pretrained(folder)
            )
    except Exception:
        return None


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("release", OLD_RELEASES)
def test_the_configs_of_version_4_imply_the_tensors_that_transformers_builds(release):
    offline(python_of(release), "-c", WRITE_CONFIGS)
    problems = {}
    for folder in sorted(Path("old").iterdir()):
        model = build_without_weights(folder)
        model_class = model is not None and table.model_class(type(model).__name__)
        if model_class and model_class.names is not None:
            spec = build_spec(model_class, Config(json.loads((folder / "config.json").read_text())))
            shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
            tensors = {name: Deferred(FLOAT32, shape, None) for name, shape in shapes.items()}
            problems[folder.name] = str(compare_with_class(tensors, spec))
    assert len(problems) > 250
    assert {name: text for name, text in problems.items() if text} == {}
