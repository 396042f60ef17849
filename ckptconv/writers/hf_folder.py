"""The files of a Hugging Face folder, for a model that hf/folder.py has made ready."""

from __future__ import annotations

from ckptconv.core.model import Model, Provenance
from ckptconv.core.plan import FilePlan, copied_file, text_file
from ckptconv.hf import files as hf_files
from ckptconv.hf import model_card
from ckptconv.writers import safetensors_file, shards


def plan(model: Model, provenance: Provenance, most_bytes: int) -> list[FilePlan]:
    """The config and tokenizer, a model card, and the weights in shards of up to `most_bytes`."""
    assets = [copied_file(name, asset) for name, asset in sorted(model.assets.items())]
    card = text_file("README.md", model_card.write(model, provenance))
    return [*assets, card, *_weights(model, provenance.as_json(), most_bytes)]


def _weights(model: Model, source: str, most_bytes: int) -> list[FilePlan]:
    if hf_files.ADAPTER_CONFIG in model.assets:  # PEFT reads no shards
        return [safetensors_file.plan(hf_files.ADAPTER_WEIGHTS, model.tensors, source)]

    # TRL's value head gets a file of its own, where from_pretrained doesn't look.
    head = {name: t for name, t in model.tensors.items() if name in hf_files.VALUE_HEAD_TENSORS}
    rest = {name: t for name, t in model.tensors.items() if name not in head}
    plans = shards.SAFETENSORS.plan_shards(rest, source, most_bytes)
    if head:
        plans.insert(0, safetensors_file.plan(hf_files.VALUE_HEAD, head, source))
    return plans
