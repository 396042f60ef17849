"""Matching of a state dict to the classes of its model type, under any wrapper prefix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from ckptconv.core.tensor import Tensor
from ckptconv.hf.catalogue import key_mapping
from ckptconv.hf.catalogue.key_mapping import ConvertedStateDict
from ckptconv.hf.catalogue.model_spec import ModelSpec, build_spec, list_classes, make_template
from ckptconv.hf.catalogue.table import ModelClass
from ckptconv.hf.config import ABSENT, Config
from ckptconv.hf.matching import name_check, ties
from ckptconv.hf.matching.name_check import RESIZABLE, Problems

# Among classes that have the same tensors, the one whose Auto class comes first here wins.
_DEFAULT_TASKS = (
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoModelForMaskedLM",
    "AutoModelForCausalLM",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
    "AutoModelForImageClassification",
    "AutoModel",
)
_MAX_WRAPPER_DEPTH = 4
_MIN_SHARE = 4  # a wrapped model holds at least 1 in this many of the names
_MAX_LABELS = 1_000_000


@dataclass(frozen=True)
class ClassMatch:
    """The result of matching tensors to one class. The spec's config is corrected to suit them."""

    spec: ModelSpec
    wrapper: str  # the prefix that was removed, with its dot
    converted: ConvertedStateDict  # the tensors under the wrapper, with its prefix removed
    tensors: dict[str, Tensor]  # under in-memory names, with both sides of each tie
    problems: Problems
    corrections: list[str]  # what was changed in the config, in words

    @property
    def cost(self) -> tuple[int, int]:
        """The number of serious problems, then of unfamiliar names. Lower is better."""
        return self.problems.serious, len(self.problems.unfamiliar)

    @property
    def has_extras(self) -> bool:
        """Whether it has tensors, such as BERT's pooler, that this class would ignore."""
        tensor_specs = map(self.spec.tensor_spec, self.tensors)
        return any(tensor_spec and tensor_spec.is_standalone_only for tensor_spec in tensor_specs)

    @property
    def rank(self) -> tuple[tuple[int, int], bool, bool]:
        """The sort key. At equal cost, the match that takes the tensors unchanged comes first."""
        return self.cost, self.converted.changed_prefix, self.has_extras


def list_candidate_specs(config: Config | None, preferred: str | None = None) -> list[ModelSpec]:
    """Return a spec for each class that the config could describe, most likely first.

    `preferred` names a class or an Auto class. A multimodal config from the base also describes its
    text model.
    """
    if config is None:
        return []
    configs = [config]
    if config.text is not config and not config.is_own:
        text = config.text.updated({"model_type": config.text.model_type})
        shared = {key: config.values[key] for key in config.values.keys() & {"tie_word_embeddings"}}
        configs.append(replace(text, values=shared | dict(text.values)))

    def sort_key(model_class: ModelClass) -> tuple[bool, bool, int]:
        names = {model_class.name, *model_class.auto}
        tasks = [_DEFAULT_TASKS.index(auto) for auto in model_class.auto if auto in _DEFAULT_TASKS]
        is_declared = model_class.name == config.architecture
        if config.values.get("is_decoder") and "AutoModelForCausalLM" in names:
            tasks = [-1]  # an encoder's family has both, with the same tensors
        return preferred not in names, not is_declared, min(tasks, default=len(_DEFAULT_TASKS))

    pairs = [
        (model_class, class_config)
        for class_config in configs
        for model_class in list_classes(class_config)
        if model_class.names is not None
    ]
    pairs.sort(key=lambda pair: sort_key(pair[0]))
    return [build_spec(model_class, class_config) for model_class, class_config in pairs]


def match_class(
    tensors: Mapping[str, Tensor], spec: ModelSpec, is_saved: bool, wrapper: str = ""
) -> ClassMatch:
    """Match the tensors to a class, under in-memory or on-disk names, whichever fit better.

    A few rules change a tensor and keep its name. `is_saved` says that save_pretrained wrote
    these tensors, which settles whether such a rule has been applied.
    """
    unwrapped = {n.removeprefix(wrapper): t for n, t in tensors.items() if n.startswith(wrapper)}
    matches = []
    for is_from_disk in (is_saved, not is_saved):
        if is_from_disk:
            converted = key_mapping.to_memory_names(unwrapped, spec)
        else:
            converted = key_mapping.identity_mapping(unwrapped)
        matches.append(_build_match(converted, spec, wrapper))
        if matches[-1].cost == (0, 0):
            break
    return min(matches, key=lambda match: match.cost)


def match_classes(
    tensors: Mapping[str, Tensor], specs: list[ModelSpec], is_saved: bool, wrapper: str = ""
) -> list[ClassMatch]:
    """Return the match for each class, best first."""
    matches = [match_class(tensors, spec, is_saved, wrapper) for spec in specs]
    return sorted(matches, key=lambda match: match.rank)


def find_wrapper_prefixes(names: Collection[str]) -> Iterator[str]:
    """Yield each prefix, with its dot, that enough names share for a model to be under it."""
    for depth in range(1, _MAX_WRAPPER_DEPTH + 1):
        paths = (name.split(".")[:-1] for name in names)
        counts = Counter(".".join(path[:depth]) + "." for path in paths if len(path) >= depth)
        for prefix, count in counts.items():
            if count * _MIN_SHARE >= len(names):
                yield prefix


def _build_match(converted: ConvertedStateDict, spec: ModelSpec, wrapper: str) -> ClassMatch:
    config, corrections = _correct_config(converted.tensors, spec)
    if corrections:
        spec = build_spec(spec.model_class, config)
    tensors = converted.tensors | ties.find_missing_tied(converted.tensors, ties.map_owners(spec))
    problems = name_check.compare_with_class(tensors, spec)
    problems.misshapen += converted.conversion_errors
    return ClassMatch(spec, wrapper, converted, tensors, problems, corrections)


def _correct_config(tensors: Mapping[str, Tensor], spec: ModelSpec) -> tuple[Config, list[str]]:
    """Correct the config's vocabulary size, label count and bias flags to match the tensors.

    Return it with a description of each correction.
    """
    sizes: dict[str, set[int]] = {}
    for name, tensor in tensors.items():
        tensor_spec = spec.tensor_spec(name)
        if tensor_spec and tensor_spec.fields and len(tensor_spec.fields) == len(tensor.shape):
            for path, size in zip(tensor_spec.fields, tensor.shape, strict=True):
                if RESIZABLE.fullmatch(path):
                    sizes.setdefault(path, set()).add(size)

    config = spec.config
    corrections = []
    for path, (size, *others) in sizes.items():
        stated = config.size(path)
        if others or stated in (None, size):
            continue
        if not path.endswith("num_labels"):
            config = config.with_field(path, size)
            corrections.append(f"corrected {path} from {stated} to {size}, the embedding's size")
        elif size <= _MAX_LABELS:
            config = with_labels(config, size, path.removesuffix("num_labels"))
            corrections.append(f"gave the config the head's number of labels, {size}")
    for path in _find_bias_flags(tensors, spec):
        config = config.with_field(path, True)
        corrections.append(f"set {path} in the config, since those biases were trained")
    return config, corrections


def _find_bias_flags(names: Collection[str], spec: ModelSpec) -> Iterator[str]:
    """Yield the fields, such as attention_bias, that are off and would add these biases."""
    extra_biases = {make_template(n) for n in names if n.endswith(".bias") and not spec.has(n)}
    for part in spec.parts if extra_biases else ():
        for field, (is_on_by_default, overlay) in part.model_class.switches.items():
            value = part.config.get(field)
            is_off = value is False or (value is ABSENT and not is_on_by_default)
            biases = {part.prefix + template for template in overlay}
            if "bias" in field and is_off and biases and biases <= extra_biases:
                yield part.config_prefix + field


def with_labels(config: Config, count: int, config_prefix: str = "") -> Config:
    """Return the config with `count` labels, under transformers' default label names."""
    labels = {f"LABEL_{index}": index for index in range(count)}
    by_index = {str(index): label for label, index in labels.items()}
    config = config.without("num_labels").with_field(f"{config_prefix}id2label", by_index)
    return config.with_field(f"{config_prefix}label2id", labels)
