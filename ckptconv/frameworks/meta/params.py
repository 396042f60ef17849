"""Checking a config against Meta's params.json. A wrong config can have the right shapes."""

from __future__ import annotations

from dataclasses import replace

from ckptconv.core.facts import Assumption
from ckptconv.core.model import Model
from ckptconv.errors import suggest_setting
from ckptconv.formats.records import get_fields
from ckptconv.formats.text import read_json
from ckptconv.hf.advice import SUGGEST_BASE
from ckptconv.hf.config import Config

PARAMS = "params.json"

_DEFAULT_THETA = 10_000


def check_params(model: Model, config: Config) -> Model:
    """Return the model without its params.json, and with an assumption if the config differs."""
    if PARAMS not in model.assets:
        return model
    params, values = read_json(model.assets[PARAMS]), config.values
    rope = get_fields(values.get("rope_scaling")) | get_fields(values.get("rope_parameters"))
    stated = {
        "n_heads": values.get("num_attention_heads"),
        "norm_eps": values.get("rms_norm_eps"),
        "rope_theta": rope.get("rope_theta") or values.get("rope_theta") or _DEFAULT_THETA,
        "use_scaled_rope": rope.get("rope_type") == "llama3",
    }
    assets = {name: file for name, file in model.assets.items() if name != PARAMS}
    model = replace(model, assets=assets)
    differences = [
        f"{key} is {str(params[key])[:40]} there, and {str(value)[:40]} by the config"
        for key, value in stated.items()
        if value is not None and params.get(key, value) != value
    ]
    if not differences:
        return model
    problem = f"{model.label} has a {PARAMS} that doesn't match: {'; '.join(differences)}."
    keep = suggest_setting("If the config's value is the one to run with:", config="keep")
    return model.with_assumptions(Assumption(problem, "config", "keep", [SUGGEST_BASE, keep]))
