"""The rules between a model's names on disk and in memory, as plain data."""

import hashlib
import json
from itertools import groupby

from transformers import conversion_mapping
from transformers import core_model_loading as loading


def scoped_rules(model):
    """The rules that loading this model applies: a list for each module that has any, in order."""
    transforms = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    modules = dict(model.named_modules())
    found = []
    for scope, group in groupby(transforms, key=lambda transform: transform.scope_prefix):
        found.append((_path_of(scope, model, modules), [describe(one) for one in group]))
    return found


def _path_of(scope, model, modules):
    """The module that a scope stands for. A scope is its path, less the backbone's prefix."""
    if scope is None:
        return ""
    prefix = model.base_model_prefix
    candidates = [f"{prefix}.{scope}".rstrip("."), scope, prefix + scope]
    return next(path for path in candidates if path and path in modules)


def rules_named(key):
    """The rules that are registered for a class or a model type, or the "legacy" ones."""
    return [
        describe(one) for one in conversion_mapping.get_checkpoint_conversion_mapping(key) or ()
    ]


def name_of(rules):
    """A key that is the same for the same rules, so that each list is written once."""
    return hashlib.sha256(json.dumps(rules).encode()).hexdigest()[:8]


def describe(transform):
    rule = {"load": _direction(transform), "save": _direction(transform.reverse_transform())}
    kind = type(transform)
    if kind is loading.WeightConverter:
        rule["steps"] = [_step(step, transform) for step in transform.operations]
    elif kind is loading.PrefixChange:
        rule["kind"] = "prefix"
    elif kind is loading.GroupWeightRename:
        rule["kind"] = "together"
    elif kind is loading.Inkling2IndexOffsetWeightRename:
        rule["shift"] = transform.offset
    elif kind is not loading.WeightRenaming:
        rule["kind"] = "unknown"
    return rule


def _direction(transform):
    """A pattern whose group gN matches the Nth source, and then each target's replacement."""
    return [transform.compiled_sources.pattern, *transform.target_patterns]


def _step(step, transform):
    """What loading does to the tensors, as the name of a step and its arguments."""
    match step:
        case loading.MergeModulelist():
            return ["stack", step.dim]
        case loading.Concatenate():
            return ["concatenate", step.dim, step.num_shards_attribute]
        case loading.Chunk(num_shards_attribute=None):
            return ["chunk", step.dim]
        case loading.Split():
            return ["split", step.dim]
        case loading.Transpose():
            return ["transpose", step.dim0, step.dim1, step.check_dims]
        case loading.Interleave(inverse=False):
            return ["interleave", step.dim]
        case loading.PermuteForRope(inverse=False):
            return ["permute", step.subconfig_key, _permuted(step, transform)]
        case loading.ErnieFuseAndSplitTextVisionExperts(stack_dim=0):
            return ["deal", step.concat_dim]
        case loading.Inkling2UnpadVocab(inverse=False):
            return ["unpad", "unpadded_vocab_size", "vocab_size"]
        case loading.Inkling2LoopMergeMessageQueries(inverse=False):
            return ["nest"]
        case loading.Inkling2LoopDequantizeExperts():
            return ["dense"]
    return ["unknown", type(step).__name__]


def _permuted(step, transform):
    """The numbers of the targets that are permuted: queries and keys, and not values."""
    words = step.permute_layer_names
    return [
        number
        for number, target in enumerate(transform.target_patterns)
        if words is None or any(word in target for word in words)
    ]
