"""Telling training state from a network, by what it holds. A name alone never decides."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from ckptconv.core.tensor import Tensor
from ckptconv.formats.records import fields
from ckptconv.readers.saved_tree import SavedTree

# One of these keys is in the state of every torch optimizer, scheduler or gradient scaler.
_TELLING_KEYS = frozenset(["param_groups", "last_epoch", "_growth_tracker"])
_OPTIMIZERS_OWN_KEYS = ("state", "param_groups")

# What optimizers keep for each parameter. optax has mu and nu, but so do Gaussian policies.
_MOMENT = re.compile(
    r"(.*\.)?(exp_avg\w*|max_exp_avg_sq|exp_inf|momentum_buffer|square_avg|grad_avg|acc_delta)(\..*)?"
)
_OPTAX_MOMENT = re.compile(r"(.*\.)?(mu|nu|trace)(\..*)?")
_LAYER = re.compile(r".*(weight|bias|kernel)(_[a-z0-9_]+)?|(.*\.)?(gamma|beta|embedding|w|b)")

# The state of torch's generator on a CPU and on a GPU, and of NumPy's.
_GENERATOR_STATES = frozenset(
    [("uint8", (5056,)), ("uint8", (816,)), ("uint8", (16,)), ("uint32", (624,))]
)
_SUGGESTIVE_NAME = re.compile(
    r"""
      (.*[_.])? (optim(s|i[sz]ers?)? | opt_state | \w*schedulers? | rng | random_states?
                 | \w*scaler\w* | amp | metrics | \w*history | loss(es)?) ([_.].*)?
    | (.*[_.])? (opt | sched | args | config | cfg | hparams | hyper_parameters | replay_buffer)
    | opt_.{1,3} | callbacks | loops | dataloader\w* | train_state
    """,
    re.IGNORECASE | re.VERBOSE,
)
_TRAINERS_FILE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|params|tuner|trainable"
    r"|error|config|searcher-state|search_gen_state|vec_?normalize)([-_][-_0-9]+)?\.\w+"
)


def sounds_like_training_state(name: str) -> bool:
    """A hint, which settles only what the contents leave open."""
    return bool(_SUGGESTIVE_NAME.fullmatch(name))


def is_a_trainers_file_name(name: str) -> bool:
    """A hint for a file that is too damaged to tell by its contents."""
    return bool(_TRAINERS_FILE.fullmatch(name))


def has_layers(names: Iterable[str]) -> bool:
    """Whether any of these arrays is named as a network's parameters are."""
    return any(map(_LAYER.fullmatch, names))


def is_a_trainers_object(tree: SavedTree, node: Any) -> bool:
    """Whether a node is an optimizer, a scheduler or a scaler, as a state dict or pickled whole."""
    state = fields(node)
    per_parameter = fields(state.get("state"))
    is_numbered = bool(per_parameter) and all(type(key) is int for key in per_parameter)
    if not is_numbered and _TELLING_KEYS.isdisjoint(state):
        return False
    if not isinstance(node, dict):
        return not tree.is_module(node)
    # A script may keep its own `last_epoch` beside the model.
    others = [entry for entry in tree.entries(node) if entry[0] not in _OPTIMIZERS_OWN_KEYS]
    arrays = tree.flatten_entries(others).arrays
    if "param_groups" in state:
        return not has_layers(arrays)
    return all(tree.tensor(value, name).numel <= 1 for name, value in arrays.items())


def is_training_state(name: str, paths: Iterable[str], tensor_at: Callable[[str], Tensor]) -> bool:
    """Whether every array of an entry or a file is a moment, a generator's state or a counter.

    Where its `name` suggests training state, any single number counts too, such as a best loss.
    """
    is_suggested = sounds_like_training_state(name)
    for path in paths:
        if _MOMENT.fullmatch(path) or (is_suggested and _OPTAX_MOMENT.fullmatch(path)):
            continue
        if _LAYER.fullmatch(path) or not _is_bookkeeping(tensor_at(path), is_suggested):
            return False
    return True


def _is_bookkeeping(tensor: Tensor, is_suggested: bool) -> bool:
    if (tensor.dtype.name, tensor.shape) in _GENERATOR_STATES:
        return True
    is_counter = tensor.shape == () and not tensor.dtype.is_floating
    is_single_number = tensor.numel <= 1
    return is_counter or (is_suggested and is_single_number)
