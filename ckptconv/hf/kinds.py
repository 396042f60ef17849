"""Telling what kind a model is. It is done once on reading, and again if the user renames."""

from __future__ import annotations

from dataclasses import replace

from ckptconv.core.model import Model, ModelKind
from ckptconv.hf import files as hf_files
from ckptconv.hf import peft_names, ties


def with_its_kind(model: Model) -> Model:
    return replace(model, kind=_kind_of(model))


def _kind_of(model: Model) -> ModelKind:
    if model.agent:
        return "policy"
    is_adapter_folder = (
        hf_files.ADAPTER_CONFIG in model.assets and hf_files.CONFIG not in model.assets
    )
    if is_adapter_folder or peft_names.is_peft(model.tensors):
        return "adapter"
    if model.role or hf_files.has_model_type(model.assets):
        return "transformers"
    return "transformers" if ties.looks_like_transformers(model.tensors) else "plain"
