"""Conversion of an RLHF critic to its transformers form: a classifier with one label."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptconv.core.left_out import Reason
from ckptconv.core.model import Model
from ckptconv.errors import UnsupportedError
from ckptconv.hf import files as hf_files
from ckptconv.hf.catalogue.model_spec import list_classes
from ckptconv.hf.catalogue.table import ModelClass
from ckptconv.hf.config import Config
from ckptconv.hf.matching.class_match import with_labels

LANGUAGE_HEAD = re.compile(r"(lm_head|embed_out)\.(weight|bias)")
_DEFAULT_HEAD = re.compile(
    r"(score|value_head|v_head|v_head\.summary|reward_head|classifier)\.weight"
)
_TOP_LEVEL_LAYER = re.compile(r"(\w+)\.weight")
_TASK_SUFFIX = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")
_UNUSED = Reason("not used by a critic", is_warning=False)


def has_value_head(model: Model) -> bool:
    """Return whether this is a TRL language model with a value head beside its LM head."""
    return hf_files.VALUE_HEAD_TENSORS[0] in model.tensors and model.role != "critic"


def split_value_head(model: Model) -> dict[str, Model]:
    """Split TRL's value-head model into an actor and a critic that share the backbone."""
    names = [*model.tensors, *model.absent]
    actor_names = [name for name in names if name not in hf_files.VALUE_HEAD_TENSORS]
    critic_names = [name for name in names if not LANGUAGE_HEAD.fullmatch(name)]
    halves = model.split({"actor": actor_names, "critic": critic_names})
    return {role: replace(half, role=role) for role, half in halves.items()}


def as_classifier(model: Model, config: Config) -> tuple[Model, Config]:
    """Rename a critic's head to that of its family's classifier. Other models are unchanged."""
    head = _find_value_head(model, config)
    if head is None:
        is_classifier = config.architecture.endswith("Classification")
        if model.role == "critic" and not is_classifier:
            raise UnsupportedError(
                f"{model.label} is a critic with no value head of one output. "
                "Write its weights as they are with --to safetensors."
            )
        return model, config

    class_name, new_head = _choose_classifier(config, has_bias=f"{head}.bias" in model.tensors)
    new_names = {f"{head}.{part}": f"{new_head}.{part}" for part in ("weight", "bias")}
    model = model.without(filter(LANGUAGE_HEAD.fullmatch, model.tensors), _UNUSED)
    model = model.renamed(lambda name: new_names.get(name, name))
    # OpenRLHF finds the head by value_head_prefix.
    config = with_labels(config, 1).updated({"value_head_prefix": new_head})
    model = replace(model, role="critic", architecture=class_name)
    return model, config.updated({"architectures": [class_name]})


def _find_value_head(model: Model, config: Config) -> str | None:
    """Return the module that outputs one value per token, or None if this is not a critic."""
    known_heads = [match[1] for match in map(_DEFAULT_HEAD.fullmatch, model.tensors) if match]
    if model.role == "critic":  # OpenRLHF lets the user name the head
        heads = known_heads + [m[1] for m in map(_TOP_LEVEL_LAYER.fullmatch, model.tensors) if m]
    elif _is_missing_lm_head(model, config):
        heads = [head for head in known_heads if head != "v_head.summary"]
    else:
        return None
    for head in heads:
        shape = model.tensors[f"{head}.weight"].shape
        if len(shape) == 2 and shape[0] == 1:
            return head
    return None


def _is_missing_lm_head(model: Model, config: Config) -> bool:
    was_language_model = config.architecture.endswith(("CausalLM", "LMHeadModel"))
    return was_language_model and not any(map(LANGUAGE_HEAD.fullmatch, model.tensors))


def _choose_classifier(config: Config, has_bias: bool) -> tuple[str, str]:
    """Return the name of the family's classifier with a single-layer head, and of that head."""
    tasks = ["Token", "Sequence"] if has_bias else ["Sequence", "Token"]
    autos = [f"AutoModelFor{task}Classification" for task in tasks]
    classes = [
        candidate for auto in autos for candidate in list_classes(config) if auto in candidate.auto
    ]
    classes.sort(key=lambda model_class: model_class.name != config.architecture)
    for model_class in classes:
        head = _find_label_head(model_class)
        if head and has_bias == (f"{head}.bias" in (model_class.names or {})):
            return model_class.name, head
    # The catalogue has none, so follow the convention of decoder families.
    family = _TASK_SUFFIX.sub("", config.architecture) or config.model_type.title()
    return f"{family}For{tasks[0]}Classification", "score"


def _find_label_head(model_class: ModelClass) -> str | None:
    """Return the top-level layer that has one output per label, or None."""
    for name, entry in (model_class.names or {}).items():
        layer = _TOP_LEVEL_LAYER.fullmatch(name)
        if layer and isinstance(entry, str) and entry.startswith("num_labels,"):
            return layer[1]
    return None
