"""The README.md of a Hugging Face folder."""

from __future__ import annotations

from ckptconv.core.model import Model, Provenance
from ckptconv.formats import markdown
from ckptconv.formats.text import read_json
from ckptconv.hf import files as hf_files
from ckptconv.hf import ties

_AUTO_CLASSES = {
    "ForCausalLM": "AutoModelForCausalLM",
    "LMHeadModel": "AutoModelForCausalLM",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForTokenClassification": "AutoModelForTokenClassification",
    "ForMaskedLM": "AutoModelForMaskedLM",
}


def write(model: Model, provenance: Provenance) -> str:
    is_adapter = hf_files.ADAPTER_CONFIG in model.assets
    config = read_json(model.assets[hf_files.ADAPTER_CONFIG if is_adapter else hf_files.CONFIG])
    library = "peft" if is_adapter else "transformers" if "model_type" in config else "safetensors"
    recorded = config.get("base_model_name_or_path" if is_adapter else "_name_or_path")
    base = provenance.base_model or (recorded if hf_files.is_hub_id(recorded) else None)
    tags = ["ckptconv", provenance.format, *filter(None, [model.role])]
    facts = {
        "parameters": f"{sum(tensor.numel for tensor in model.distinct):,}",
        "dtypes": ", ".join(sorted({tensor.dtype.name for tensor in model.distinct})),
        **provenance.as_dict(),
    }
    return "\n".join([
        markdown.front_matter(library, tags, base),
        f"# {(model.role or 'model').capitalize()} converted by ckptconv\n",
        markdown.table(["fact", "value"], [(key, markdown.code(v)) for key, v in facts.items()]),
        "Load it from this folder, or give its repository's name for `path`:\n",
        f'```python\npath = "."\n\n{_snippet(library, ties.architecture(config), model)}\n```\n',
    ])  # fmt: skip


def _snippet(library: str, architecture: str, model: Model) -> str:
    if library == "peft":
        return "from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, path)"
    if library == "safetensors":
        return (
            "from glob import glob\n\nfrom safetensors.torch import load_file\n\n"
            'files = glob(f"{path}/*.safetensors")\n'
            "state_dict = {name: t for file in files for name, t in load_file(file).items()}"
        )
    auto = next((c for end, c in _AUTO_CLASSES.items() if architecture.endswith(end)), "AutoModel")
    lines = [f"from transformers import {auto}", "", f"model = {auto}.from_pretrained(path)"]
    if "tokenizer_config.json" in model.assets:
        lines[0] += ", AutoTokenizer"
        lines.append("tokenizer = AutoTokenizer.from_pretrained(path)")
    return "\n".join(lines)
