"""The Hugging Face layout of a model that hf/folder.py has made ready."""

from __future__ import annotations

from ckptconv.core.model import Model, Provenance
from ckptconv.core.plan import FilePlan, copied_file, text_file
from ckptconv.hf import files as hf_files
from ckptconv.hf import model_card
from ckptconv.writers import safetensors_file, shards


def plan(model: Model, most: int, provenance: Provenance) -> list[FilePlan]:
    source = provenance.as_json()
    plans = [copied_file(name, asset) for name, asset in sorted(model.assets.items())]
    plans.append(text_file("README.md", model_card.write(model, provenance)))
    if hf_files.ADAPTER_CONFIG in model.assets:  # PEFT reads no shards
        return [*plans, safetensors_file.plan("adapter_model.safetensors", model.tensors, source)]
    head = {name: t for name, t in model.tensors.items() if name in hf_files.VALUE_HEAD_TENSORS}
    if head:
        plans.append(safetensors_file.plan(hf_files.VALUE_HEAD, head, source))
    rest = {name: tensor for name, tensor in model.tensors.items() if name not in head}
    return [*plans, *shards.plan(rest, "safetensors", most, source)]
