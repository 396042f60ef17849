"""The steps from a training state dict to a folder that loads with no missing or unexpected key."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckptconv.core.model import Base, Model
from ckptconv.errors import CkptconvError, UsageError
from ckptconv.formats.text import read_json
from ckptconv.hf import assets, critic, disk_names, name_check, tying
from ckptconv.hf import files as hf_files
from ckptconv.hf.adapter import as_adapter


def for_hf(model: Model, base: Base | None, lora_alpha: float | None) -> Model:
    if model.kind == "adapter":
        return as_adapter(model, base, lora_alpha)
    config = _config(model, base)
    if not config:
        if model.kind == "transformers":
            raise UsageError(
                f"{model.label} has no config.json, which from_pretrained needs. Pass --base with "
                "the folder or Hub id of the model that training started from, or write the "
                "weights alone with --to safetensors."
            )
        return replace(model, assets=assets.json_asset(hf_files.CONFIG, _facts(model)))
    model, config = critic.recognise(model, config)
    model = disk_names.restore(model, config)
    model, config = tying.drop_tied(model, config)
    model, config = name_check.check(model, config, base)
    if any(name in model.tensors for name in hf_files.VALUE_HEAD_TENSORS):
        model = model.noted(
            f"the value head is in {hf_files.VALUE_HEAD}; --with-value makes a critic of it"
        )
    return assets.with_assets(model, config, base)


def _config(model: Model, base: Base | None) -> dict[str, Any]:
    """Empty unless transformers knows the model. The config of facts that we write has no type."""
    for files in (model.assets, base.assets if base else {}):
        config = read_json(files[hf_files.CONFIG]) if hf_files.CONFIG in files else {}
        if isinstance(config.get("model_type"), str):
            return config
    return {}


def _facts(model: Model) -> dict[str, Any]:
    """Another library's config, such as diffusers', is kept as it is."""
    own = read_json(model.assets[hf_files.CONFIG]) if hf_files.CONFIG in model.assets else {}
    if own and own.get("library_name") != "ckptconv":
        return own
    facts: dict[str, Any] = {
        "library_name": "ckptconv",
        "step": model.step,
        "parameters": sum(tensor.numel for tensor in model.distinct),
        "dtypes": sorted({tensor.dtype.name for tensor in model.distinct}),
    }
    return own | {
        key: value for key, value in (facts | _agent_facts(model)).items() if value is not None
    }


def _agent_facts(model: Model) -> dict[str, str | None]:
    """A policy's algorithm and spaces, as far as they can be read."""
    if model.agent is None:
        return {}
    try:
        agent = model.agent()
    except CkptconvError:
        return {}
    return {
        "algorithm": agent.algorithm,
        "observation_space": str(agent.observation_space) if agent.observation_space else None,
        "action_space": str(agent.action_space) if agent.action_space else None,
    }
