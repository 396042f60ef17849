"""Reducing the text of a TorchScript `forward` to one expression, to compare with known ones.

Nothing is run. Temporary names are replaced by what they stand for, so that the numbering, which
differs between releases of torch, doesn't matter.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

from ckptconv.formats.document import Document
from ckptconv.frameworks.torch.torchscript import read_sources
from ckptconv.policy.refusals import CustomNetwork

_MAX_SOURCE = 200_000  # characters in a module
_MAX_EXPRESSION = 10_000
_MAX_CALLS = 500
_RESULT = "return"  # no variable has this name

Names = dict[str, str]  # the expression that each variable stands for


@dataclass(frozen=True)
class Forward:
    """A method's result in terms of its input `x`, and the calls that it makes besides."""

    result: str
    effects: list[str]


def read_functions(document: Document) -> dict[str, ast.FunctionDef]:
    """Parse the archive's functions and methods, by qualified name."""
    functions = {}
    for module, code in read_sources(document):
        try:
            statements = ast.parse(code).body if len(code) < _MAX_SOURCE else []
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue  # so its functions are unknown ones
        for statement in statements:
            owner, parts = module, [statement]
            if isinstance(statement, ast.ClassDef):
                owner, parts = f"{module}.{statement.name}", statement.body
            for part in parts:
                if isinstance(part, ast.FunctionDef):
                    functions[f"{owner}.{part.name}"] = part
    return functions


def reduce_forward(
    functions: Mapping[str, ast.FunctionDef], class_name: str, attributes: Mapping[str, Any]
) -> Forward:
    """Reduce a class's `forward`. Raises CustomNetwork if it is more than a sequence of calls."""
    booleans = [name for name, value in attributes.items() if type(value) is bool]
    flags = {f"self.{name}": str(attributes[name]) for name in booleans}
    reducer = _Reducer(functions, class_name, flags)
    try:
        result = reducer.inline(f"{class_name}.forward", ["self", "x"])
    except RecursionError:
        raise make_unknown_error(class_name) from None
    # A call that is made twice may give two results, since the state changes between them.
    if len(set(reducer.calls)) != len(reducer.calls):
        raise make_unknown_error(class_name)
    effects = [call for call in reducer.calls if call not in result]
    nested = {call for call, other in permutations(effects, 2) if call in other}
    return Forward(result, [call for call in effects if call not in nested])


def make_unknown_error(class_name: str) -> CustomNetwork:
    name = class_name.rpartition(".")[2][:100]
    return CustomNetwork(f"TorchScript in which {name} has an unknown forward")


@dataclass
class _Reducer:
    """The state of reducing one method."""

    functions: Mapping[str, ast.FunctionDef]
    class_name: str
    flags: Names  # the module's booleans, such as `training`, which decide its branches
    calls: list[str] = field(default_factory=list)
    num_calls: int = 0

    def inline(self, name: str, arguments: list[str]) -> str:
        function = self.functions.get(name)
        if function is None or len(function.args.args) != len(arguments):
            raise make_unknown_error(self.class_name)
        names = {part.arg: given for part, given in zip(function.args.args, arguments, strict=True)}
        self._run(function.body, names)
        return names.get(_RESULT, "None")

    def _run(self, statements: list[ast.stmt], names: Names) -> None:
        for statement in statements:
            match statement:
                case _ if _RESULT in names:
                    return
                case ast.Assign(targets=[target], value=value):
                    self._bind(target, self._reduce(value, names), names)
                case ast.Return(value=ast.expr() as value):
                    names[_RESULT] = self._reduce(value, names)
                case ast.If(test=test) if (truth := self._reduce(test, names)) in ("True", "False"):
                    self._run(statement.body if truth == "True" else statement.orelse, names)
                case ast.Pass():
                    pass
                case _:
                    raise make_unknown_error(self.class_name)

    def _bind(self, target: ast.expr, text: str, names: Names) -> None:
        if isinstance(target, ast.Name):
            names[target.id] = text
        elif isinstance(target, ast.Tuple):
            for index, part in enumerate(target.elts):
                self._bind(part, f"{text}[{index}]", names)
        else:
            raise make_unknown_error(self.class_name)

    def _reduce(self, node: ast.expr, names: Names) -> str:
        match node:
            case ast.Name(id=name):
                text = names.get(name, name if name != "x" else "")
            case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
                text = ast.unparse(node)
            case ast.Attribute(value=owner, attr=name):
                text = f"{self._reduce(owner, names)}.{name}"
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                text = f"({', '.join(self._reduce(part, names) for part in parts)})"
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name))]):
                text = f"{self._reduce(owner, names)}.{name}"
            case ast.Call(func=function, args=arguments, keywords=[]):
                callee = self._reduce(function, names)
                text = self._call(callee, [self._reduce(part, names) for part in arguments])
            case _:
                text = ""
        if not 0 < len(text) < _MAX_EXPRESSION:
            raise make_unknown_error(self.class_name)
        return self.flags.get(text, text)

    def _call(self, function: str, arguments: list[str]) -> str:
        self.num_calls += 1
        if self.num_calls > _MAX_CALLS:
            raise make_unknown_error(self.class_name)
        if function in self.functions:
            return self.inline(function, arguments)
        self.calls.append(f"{function}({', '.join(arguments)})")
        return self.calls[-1]
