"""from_pretrained fills a missing name with random weights and a log line, so check them here."""

from __future__ import annotations

import re
from typing import Any

from ckptconv.core.left_out import expected as known
from ckptconv.core.model import Base, Model
from ckptconv.errors import UsageError, listing
from ckptconv.formats.text import read_json
from ckptconv.hf import families, ties
from ckptconv.hf import files as hf_files
from ckptconv.hf.critic import LANGUAGE_HEAD
from ckptconv.hf.families import Shapes
from ckptconv.hf.prefixes import aligned

# Older releases saved these constants, and newer ones compute them.
_CONSTANT = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq|position_ids)")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|embed_in|word_embeddings|shared)\.weight")
_PREFIXES = ("model.", "transformer.", "gpt_neox.")


def check(model: Model, config: dict[str, Any], base: Base | None) -> tuple[Model, dict[str, Any]]:
    model, config = _with_true_vocabulary(model, config)
    from_base = _from_base(model, config, base) if base else None
    expected = from_base or _from_table(model, config)
    if not expected:
        kind = ties.architecture(config) or config["model_type"]
        advice = "pass --base with its weights to check them"
        return model.noted(
            f"names were not checked, since {kind} is not in the table; {advice}"
        ), config
    constants = filter(_CONSTANT.fullmatch, model.tensors)
    model = model.without(constants, known("constants that transformers computes"))
    shapes = {n: t.shape for n, t in model.tensors.items() if n not in hf_files.VALUE_HEAD_TENSORS}
    if model.role == "critic":  # its head has been checked
        expected = {
            name: shape for name, shape in expected.items() if not LANGUAGE_HEAD.fullmatch(name)
        }
        expected |= {
            n: s for n, s in shapes.items() if n.startswith(f"{config['value_head_prefix']}.")
        }
    against = f"the weights of {base.label}" if base and from_base else "its config"
    _require_same(model.label, shapes, expected, against)
    return model.noted(f"names and shapes match {against}"), config


def _with_true_vocabulary(model: Model, config: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
    sizes = {
        t.shape[0]
        for n, t in model.tensors.items()
        if _EMBEDDING.fullmatch(n) and len(t.shape) == 2
    }
    if len(sizes) != 1 or config.get("vocab_size", *sizes) in sizes:
        return model, config
    (size,) = sizes
    note = f"corrected vocab_size from {config['vocab_size']} to {size}, the embedding's size"
    return model.noted(note), config | {"vocab_size": size}


def _from_base(model: Model, config: dict[str, Any], base: Base) -> Shapes | None:
    theirs = read_json(base.assets[hf_files.CONFIG]) if hf_files.CONFIG in base.assets else {}
    is_same = ties.architecture(theirs) == ties.architecture(config)
    is_its_critic = model.role == "critic" and ties.architecture(theirs).endswith(
        ("CausalLM", "LMHeadModel")
    )
    if theirs.get("model_type") != config["model_type"] or not (is_same or is_its_critic):
        return None
    tied = ties.tied_names(config)
    shapes = {}
    for name, tensor in aligned(base.tensors(), model.tensors).items():
        name = re.sub(
            r"(?<=LayerNorm\.)(gamma|beta)$", lambda m: "bias" if m[0] == "beta" else "weight", name
        )
        is_resized = _EMBEDDING.fullmatch(name) or name.startswith(
            ("lm_head.", "embed_out.", "cls.predictions.")
        )
        if is_resized and tensor.shape[:1] == (theirs.get("vocab_size"),):
            shapes[name] = (config.get("vocab_size", tensor.shape[0]), *tensor.shape[1:])
        elif not _CONSTANT.fullmatch(name):
            shapes[name] = tensor.shape
    if not shapes or (
        not ties.architecture(config).endswith(("CausalLM", "LMHeadModel", "Classification"))
        and shapes.keys() > model.tensors.keys()
        and hf_files.CONFIG in model.assets
    ):
        return (
            None  # a published encoder often carries pretraining heads that its class doesn't load
        )
    if tied is None:  # so a tie is a tensor that the model has under two names
        known = {model.tensors[name] for name in shapes if name in model.tensors}
        return shapes | {
            n: t.shape for n, t in model.tensors.items() if t in known and n not in shapes
        }
    shapes = {name: shape for name, shape in shapes.items() if name not in tied}
    untied = (ties.tied_names(theirs) or {}).keys() - tied.keys()
    return shapes | {name: model.tensors[name].shape for name in untied if name in model.tensors}


def _from_table(model: Model, config: dict[str, Any]) -> Shapes | None:
    shapes, architecture = families.backbone(config), ties.architecture(config)
    if not shapes:
        return None
    embedding = next(iter(shapes.values()))
    if not any(name.startswith(_PREFIXES) for name in model.tensors):  # transformers adds it
        shapes = {name.partition(".")[2]: shape for name, shape in shapes.items()}
    if architecture.endswith(("CausalLM", "LMHeadModel")) or not architecture:
        head = "embed_out.weight" if config["model_type"] == "gpt_neox" else "lm_head.weight"
        return shapes if head in (ties.tied_names(config) or {}) else shapes | {head: embedding}
    if architecture.endswith("ForSequenceClassification") and model.role != "critic":
        labels = config.get("id2label")
        count = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
        return shapes | {"score.weight": (count, embedding[1])}
    is_bare = architecture.endswith("Model") and "Heads" not in architecture
    return shapes if is_bare or model.role == "critic" else None


def _require_same(label: str, shapes: Shapes, expected: Shapes, against: str) -> None:
    wrong = [n for n in shapes if n in expected and shapes[n] != expected[n]]
    problems = {
        "missing": [name for name in expected if name not in shapes],
        "unexpected": [name for name in shapes if name not in expected],
        "of another shape": [f"{n} {list(shapes[n])}, not {list(expected[n])}" for n in wrong],
    }
    if found := [f"{kind}: {listing(names, 3)}" for kind, names in problems.items() if names]:
        raise UsageError(
            f"{label} doesn't match {against}, so from_pretrained would load it wrongly "
            f"({'; '.join(found)}). Check --base, mend the names with --rename or --exclude, or "
            "write the weights as they are with --to safetensors."
        )
