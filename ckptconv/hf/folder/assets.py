"""The files of a Hugging Face folder other than its weights."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptconv.core.facts import Facts
from ckptconv.core.model import Base, Model, PrepareOptions
from ckptconv.errors import CkptconvError, UsageError, format_names, suggest_setting
from ckptconv.formats.text import read_json
from ckptconv.hf import files as hf_files
from ckptconv.hf import quantization, tokenizer
from ckptconv.hf.config import TEXT_CONFIG_KEY, Config, read_config
from ckptconv.hf.files import GENERATION_CONFIG, make_json_file, read_optional_json
from ckptconv.hf.version4 import add_version_4_keys
from ckptconv.storage.sources import Source
from ckptconv.warning_kinds import Warn

_EOS_KEY = "eos_token_id"
DTYPE_KEYS = ("dtype", "torch_dtype")  # in transformers 5 and 4
LIBRARY_NAME = "ckptconv"


def add_assets(model: Model, config: Config, preparation: PrepareOptions) -> Model:
    """Add the config, the tokenizer, and the other files of the model's folder or of its base."""
    base = preparation.base
    tokenizer_files = tokenizer.collect_tokenizer_files(model, base)
    takes_text = not config.values.keys().isdisjoint(["vocab_size", TEXT_CONFIG_KEY])
    is_plain_copy = config.was_saved_with(model) and not base
    if takes_text and not tokenizer_files and not is_plain_copy:
        model = model.with_warnings(Warn.NO_TOKENIZER(model=model.label))
    if quantization.CONFIG_KEY in config.values and not quantization.is_quantized(model.tensors):
        config = config.without(quantization.CONFIG_KEY)
        model = model.with_notes(f"removed {quantization.CONFIG_KEY}, since the weights are dense")

    files = collect_unchanged_files(model, base) | tokenizer_files
    if base and hf_files.SENTENCE_MODULES not in files:
        files |= _collect_base_sentence_modules(base, config, preparation.facts)
    if model.role == "critic" or config.architecture.endswith("SequenceClassification"):
        model, config = _add_pad_token_id(model, config, tokenizer_files)
    if model.role != "critic":
        model, generation = _make_generation_config(model, config, preparation)
        if generation is not None:
            files[GENERATION_CONFIG] = make_json_file(generation)
    files[hf_files.CONFIG] = make_json_file(add_version_4_keys(config).values)
    return replace(model, assets=files)


def collect_unchanged_files(model: Model, base: Base | None) -> dict[str, Source]:
    """Return the files to copy unchanged: the base's licence, and the model's other files."""
    base_assets = base.assets if base else {}
    files = {name: file for name, file in base_assets.items() if hf_files.LICENCE.fullmatch(name)}
    for name, file in model.assets.items():
        is_config = name in (*hf_files.CONFIGS, GENERATION_CONFIG)
        if not is_config and not hf_files.is_tokenizer_file(name):
            files[name] = file
    return files


def _collect_base_sentence_modules(base: Base, config: Config, facts: Facts) -> dict[str, Source]:
    """Return the base's sentence-transformers modules, unless the model has gained a head."""
    names = list(filter(hf_files.SENTENCE_MODULE_PATH.fullmatch, base.assets))
    base_config = read_config(base.assets)
    if not names or not base_config or base_config.architecture != config.architecture:
        return {}
    stated = facts.get("modules")
    weights = [name for name in names if hf_files.WEIGHTS.fullmatch(posixpath.basename(name))]
    if weights and stated is None:
        raise UsageError(
            f"{base.label} has modules of sentence-transformers with weights of their own "
            f"({format_names(weights, 2)}), which the checkpoint lacks and training may have "
            "changed.",
            [
                suggest_setting("If training left them as they were:", modules="base"),
                suggest_setting("Or, for the encoder alone:", modules="none"),
            ],
        )
    return {} if stated == "none" else {name: base.assets[name] for name in names}


def _add_pad_token_id(
    model: Model, config: Config, tokenizer_files: Mapping[str, Source]
) -> tuple[Model, Config]:
    """Fill in pad_token_id, since a decoder's classifier scores the last token before padding."""
    if config.text.values.get("pad_token_id") is not None:
        return model, config
    token = tokenizer.read_special_token(tokenizer_files, "pad_token")
    pad_id = tokenizer.find_token_id(token, tokenizer_files)
    if pad_id is not None:
        model = model.with_notes(f"set pad_token_id to {pad_id}, the tokenizer's")
    elif model.role == "critic":  # RLHF trainers pad with the EOS token
        pad_id = next(iter(_as_ids(config.values.get(_EOS_KEY))), None)
    else:
        return model, config
    return model, config.updated({"pad_token_id": pad_id})


def _as_ids(value: object) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return [item for item in values if isinstance(item, int)]


def _make_generation_config(
    model: Model, config: Config, preparation: PrepareOptions
) -> tuple[Model, dict[str, Any] | None]:
    """Return the model's own generation config, or else the base's, adapted to its tokenizer."""
    base = preparation.base
    if GENERATION_CONFIG in model.assets:
        return model, read_json(model.assets[GENERATION_CONFIG])
    if not base or GENERATION_CONFIG not in base.assets:
        return model, None

    settings = read_json(base.assets[GENERATION_CONFIG])
    eos_token = tokenizer.read_special_token(model.assets, "eos_token")
    if eos_token is None or eos_token == tokenizer.read_special_token(base.assets, "eos_token"):
        return model, settings
    stop_ids = _as_ids(settings.get(_EOS_KEY, config.text.values.get(_EOS_KEY)))
    eos_id = _find_eos_token_id(eos_token, model, preparation.facts)
    if eos_id in stop_ids:
        return model, settings
    settings[_EOS_KEY] = [*stop_ids, eos_id]
    settings.pop("_from_model_config", None)  # or transformers 4 would prefer config.json
    note = f"generation also stops at {eos_token}, the tokenizer's own end token"
    return model.with_notes(note), settings


def _find_eos_token_id(token: str, model: Model, facts: Facts) -> int:
    if stated := facts.get("eos_token_id"):
        return int(stated)
    token_id = tokenizer.find_token_id(token, model.assets)
    if token_id is None:
        raise UsageError(
            f"{model.label} has an end token of its own, {token[:60]}, whose id its tokenizer's "
            "files don't list. Without that, generation would not stop.",
            [suggest_setting("State the id:", eos_token_id="N")],
        )
    return token_id


def is_diffusers_model(model: Model) -> bool:
    """Return whether this is a diffusers component, whose weights file has its own name."""
    return "_diffusers_version" in read_optional_json(model.assets, hf_files.CONFIG)


def finalize_config(model: Model) -> Model:
    """Update the config with what is known only once the tensors have been cast."""
    if hf_files.CONFIG not in model.assets:
        return model
    values = read_json(model.assets[hf_files.CONFIG])
    if values.get("library_name") == LIBRARY_NAME:
        values |= {"parameters": model.parameters, "dtypes": model.dtypes}
    elif "model_type" in values:
        values = _with_dtype(values, _find_main_dtype(model))
    return replace(model, assets={**model.assets, hf_files.CONFIG: make_json_file(values)})


def _find_main_dtype(model: Model) -> str | None:
    counts: Counter[str] = Counter()
    for name, tensor in model.tensors.items():
        is_ordinary = tensor.dtype.is_floating and not quantization.is_float8(tensor)
        if is_ordinary and name not in model.kept_in_float32:
            counts[tensor.dtype.name] += tensor.numel
    return max(counts, key=counts.__getitem__, default=None)


def _with_dtype(values: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """Set the dtype, in sub-configs too. transformers 5 loads in it, whatever the files hold."""
    if dtype is None:
        return values
    updated = values | dict.fromkeys(DTYPE_KEYS, dtype)
    for key, part in values.items():
        is_sub_config = isinstance(part, dict) and key != quantization.CONFIG_KEY
        if is_sub_config and not part.keys().isdisjoint(DTYPE_KEYS):
            updated[key] = _with_dtype(part, dtype)
    return updated


def add_descriptive_config(model: Model) -> Model:
    """Give a non-transformers model a config that records its step, size and dtypes.

    Another library's config is kept as it is.
    """
    own = read_optional_json(model.assets, hf_files.CONFIG)
    if not own or own.get("library_name") == LIBRARY_NAME:
        facts = {
            "library_name": LIBRARY_NAME,
            "step": model.step,
            "parameters": model.parameters,
            "dtypes": model.dtypes,
            **_describe_policy(model),
        }
        own |= {key: value for key, value in facts.items() if value is not None}
    files = {name: file for name, file in model.assets.items() if name not in hf_files.CONFIGS}
    return replace(model, assets=files | {hf_files.CONFIG: make_json_file(own)})


def _describe_policy(model: Model) -> dict[str, str | None]:
    """Return a policy's algorithm and spaces, as far as they can be read."""
    try:
        policy_spec = model.outline_policy()
    except CkptconvError:
        return {}
    if policy_spec is None:
        return {}
    observations, actions = policy_spec.observation_space, policy_spec.action_space
    return {
        "algorithm": policy_spec.algorithm,
        "observation_space": str(observations) if observations else None,
        "action_space": str(actions) if actions else None,
    }
