"""A critic as transformers knows it: a classifier with one label."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ckptconv.core.left_out import expected
from ckptconv.core.model import Model
from ckptconv.errors import UnsupportedError
from ckptconv.hf import files as hf_files
from ckptconv.hf import ties

LANGUAGE_HEAD = re.compile(r"(lm_head|embed_out)\.(weight|bias)")
_HEAD = re.compile(r"(score|value_head|v_head|v_head\.summary|reward_head|classifier)\.weight")
_CLASS_SUFFIX = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")
# Their token classifiers don't call the head `score`.
_SAYS_CLASSIFIER = (
    "gpt2",
    "gpt_neo",
    "gpt_neox",
    "gpt_bigcode",
    "bloom",
    "falcon",
    "mpt",
    "phi",
    "phi3",
)


def has_value_head(model: Model) -> bool:
    return hf_files.VALUE_HEAD_TENSORS[0] in model.tensors and model.role != "critic"


def split_value_head(model: Model) -> dict[str, Model]:
    """TRL's value-head model as an actor, and a critic that has the same backbone."""
    names = [*model.tensors, *model.absent]
    of_actor = [name for name in names if name not in hf_files.VALUE_HEAD_TENSORS]
    of_critic = [name for name in names if not LANGUAGE_HEAD.fullmatch(name)]
    halves = model.split({"actor": of_actor, "critic": of_critic})
    return {role: replace(half, role=role) for role, half in halves.items()}


def head_of(model: Model, config: dict[str, Any]) -> str | None:
    """OpenRLHF lets the user name the head, so any lone layer with one output counts."""
    named = [match[1] for name in model.tensors if (match := _HEAD.fullmatch(name))]
    lone = [
        name.removesuffix(".weight") for name in model.tensors if re.fullmatch(r"\w+\.weight", name)
    ]
    is_critic = model.role == "critic"
    has_language_head = any(map(LANGUAGE_HEAD.fullmatch, model.tensors))
    if not is_critic and (has_language_head or not ties.has_language_head(config)):
        return None
    for head in named + lone if is_critic else [n for n in named if n != "v_head.summary"]:
        shape = model.tensors[f"{head}.weight"].shape
        if len(shape) == 2 and shape[0] == 1:
            return head
    return None


def recognise(model: Model, config: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
    head = head_of(model, config)
    if head is None:
        if model.role == "critic":
            raise UnsupportedError(
                f"{model.label} is a critic with no value head of one output. "
                "Write its weights as they are with --to safetensors."
            )
        return model, _as_classifier(model, config)
    # Only transformers' token classifiers have a bias.
    kind = "Token" if f"{head}.bias" in model.tensors else "Sequence"
    name = "classifier" if kind == "Token" and config["model_type"] in _SAYS_CLASSIFIER else "score"
    renames = {f"{head}.{part}": f"{name}.{part}" for part in ("weight", "bias")}
    unused = filter(LANGUAGE_HEAD.fullmatch, model.tensors)
    model = model.without(unused, expected("not used by a critic"))
    model = model.renamed(lambda key: renames.get(key, key))
    config = {key: value for key, value in config.items() if key != "num_labels"}
    config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "value_head_prefix": name}
    return replace(model, role="critic"), config | _class(config, kind)


def _class(config: dict[str, Any], kind: str) -> dict[str, Any]:
    family = _CLASS_SUFFIX.sub("", ties.architecture(config)) or config["model_type"].title()
    return {"architectures": [f"{family}For{kind}Classification"]}


def _as_classifier(model: Model, config: dict[str, Any]) -> dict[str, Any]:
    """A classifier of several labels, trained from a base that is a language model."""
    score = model.tensors.get("score.weight")
    is_replaced = ties.has_language_head(config) and not any(
        map(LANGUAGE_HEAD.fullmatch, model.tensors)
    )
    if not is_replaced or not score or len(score.shape) != 2 or "score.bias" in model.tensors:
        return config
    labels = {f"LABEL_{index}": index for index in range(min(score.shape[0], 100_000))}
    names = {"id2label": {str(index): label for label, index in labels.items()}, "label2id": labels}
    return config | names | _class(config, "Sequence")
