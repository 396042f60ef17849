"""Listing the layers of an exported policy, if each of its modules has a known `forward`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ckptconv.formats.document import Document
from ckptconv.formats.records import get_fields, get_qualified_name
from ckptconv.frameworks.isaac_lab.script_text import (
    make_unknown_error,
    read_functions,
    reduce_forward,
)

_MAX_MODULES = 200
_MAX_DEPTH = 8
_MEANS = "torch.slice(torch.select(x, -2, 0), -1)"
_MEANS_OF = re.compile(r"torch\.slice\(torch\.select\((?P<input>.*), -2, 0\), -1\)")
_ALPHA = f"torch.add(torch.softplus({_MEANS}), 1.0)"
_BETA = "torch.add(torch.softplus(torch.slice(torch.select(x, -2, 1), -1)), 1.0)"
_KIND_BY_RESULT = {
    "x": "identity",
    "torch.linear(x, self.weight, self.bias)": "linear",
    "torch.div(torch.sub(x, self._mean), torch.add(self._std, self.eps))": "normalizer",
    _MEANS: "means",
    f"torch.add(self.range_offset, torch.mul(self.range_scale, torch.tanh({_MEANS})))": "squashed",
    f"torch.add(torch.mul(torch.div({_ALPHA}, torch.add({_ALPHA}, {_BETA})), self.range_scale), "
    "self.range_offset)": "beta",
    "torch.softplus(x, 1.0, 20.0)": "softplus",
}
_ACTIVATION = re.compile(
    r"torch\.(?:(c?elu)_?\(x(?:, 1\.0)?\)|(leaky_relu)_?\(x(?:, 0\.01)?\)"
    r"|(relu|selu|tanh|sigmoid|gelu|silu|mish|softplus)_?\(x\))"
)
_HALVES = re.compile(r"torch\.unflatten\(x, -1, \(2, [0-9]+\)\)")
_CHILD_CALL = re.compile(r"self\.(?P<name>\w+)\.forward\((?P<input>.*)\)")
_RNN_CALL = re.compile(
    r"torch\.squeeze\((?P<call>self\.(?P<name>\w+)\.forward__0\("
    r"torch\.unsqueeze\((?P<input>.*), 0\), "
    r"(?P<state>self\.hidden_state|\(self\.hidden_state, self\.cell_state\))\))\[0\], 0\)"
)
_RNN_CLASS = re.compile(
    r"__torch__\.torch\.nn\.modules\.rnn\.(___torch_mangle_[0-9]+\.)?(LSTM|GRU)"
)


@dataclass(frozen=True)
class ScriptLayer:
    """One module that computes something."""

    kind: str  # a value of _KIND_BY_RESULT, an activation's name, "halves" or "rnn"
    name: str  # the prefix of its tensors
    attributes: Mapping[str, Any]


def list_layers(document: Document) -> list[ScriptLayer]:
    """List the layers in the order in which they run, or raise CustomNetwork."""
    found = list(islice(_walk(read_functions(document), document.root, ()), _MAX_MODULES))
    if len(found) == _MAX_MODULES:
        raise make_unknown_error(get_qualified_name(document.root))
    return [layer for layer in found if layer.kind != "identity"]


def _walk(
    functions: Mapping[str, ast.FunctionDef], module: Any, path: tuple[str, ...]
) -> Iterator[ScriptLayer]:
    class_name, attributes = get_qualified_name(module), get_fields(module)
    forward = reduce_forward(functions, class_name, attributes)
    if (kind := _get_kind(forward.result)) and not forward.effects:
        yield ScriptLayer(kind, ".".join(path), attributes)
        return
    takes_means = _MEANS_OF.fullmatch(forward.result)  # as rsl_rl 4 does, with no module for it
    result = takes_means["input"] if takes_means else forward.result
    children = _list_children(result, forward.effects)
    if not children or len(path) > _MAX_DEPTH:
        raise make_unknown_error(class_name)
    for name, is_rnn in children:
        child = attributes.get(name)
        if not is_rnn:
            yield from _walk(functions, child, (*path, name))
        elif not path and _RNN_CLASS.fullmatch(get_qualified_name(child)):
            yield ScriptLayer("rnn", name, {})
        else:
            raise make_unknown_error(class_name)
    if takes_means:
        yield ScriptLayer("means", ".".join(path), {})


def _get_kind(result: str) -> str | None:
    if activation := _ACTIVATION.fullmatch(result):
        return next(filter(None, activation.groups()))
    return "halves" if _HALVES.fullmatch(result) else _KIND_BY_RESULT.get(result)


def _list_children(result: str, effects: list[str]) -> list[tuple[str, bool]]:
    """List the modules that a forward applies in turn, and whether each is recurrent.

    There are none if it does anything else than that and keeping the recurrent state.
    """
    children: list[tuple[str, bool]] = []
    expected_effects = []
    text = result
    while call := _RNN_CALL.fullmatch(text) or _CHILD_CALL.fullmatch(text):
        is_rnn = call.re is _RNN_CALL
        children.insert(0, (call["name"], is_rnn))
        if is_rnn:
            expected_effects += _list_state_updates(call["call"], "cell_state" in call["state"])
        text = call["input"]
    is_known = text == "x" and sorted(expected_effects) == sorted(effects)
    return children if is_known and sum(is_rnn for _, is_rnn in children) < 2 else []


def _list_state_updates(call: str, has_cell: bool) -> list[str]:
    parts = {"hidden_state": "[1]"}
    if has_cell:
        parts = {"hidden_state": "[1][0]", "cell_state": "[1][1]"}
    return [f"torch.copy_(torch.slice(self.{name}), {call}{part})" for name, part in parts.items()]
