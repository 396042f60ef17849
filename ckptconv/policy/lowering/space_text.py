"""A space as gymnasium prints it, for --set. The text is parsed, never evaluated."""

from __future__ import annotations

import ast
import re
from typing import Any

import numpy as np

from ckptconv.core import dtypes
from ckptconv.core.spaces import Space
from ckptconv.errors import UsageError

_MOST_ELEMENTS = 1 << 26


def parse_space(key: str, text: object) -> Space:
    # NumPy prints arrays without commas, and gymnasium a Dict without braces.
    source = re.sub(r"(?<=[\d.f\]])\s+(?=[-\di\[])", ", ", str(text).strip())
    try:
        space = _value(ast.parse(_braced(source), mode="eval").body)
        if isinstance(space, Space):
            return space
    except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, OverflowError):
        pass
    raise UsageError(
        f"--set {key}={text} is not a space. Write it as print(env.{key}) does, such as "
        "'Box(-1, 1, (3,))', 'Discrete(4)' or \"Dict('a': MultiDiscrete([2, 3]), ...)\"."
    )


def _braced(source: str) -> str:
    result, closers = [], []
    for token in re.split(r"(Dict\((?=\s*['\"\d])|[()])", source):
        if token in ("Dict(", "("):
            closers.append(")" if token == "(" else "})")
        result.append("Dict({" if token == "Dict(" else closers.pop() if token == ")" else token)
    return "".join(result)


def _value(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        options = {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
        return _KINDS[node.func.id](*map(_value, node.args), **options)
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        return dict(zip(map(_value, node.keys), map(_value, node.values), strict=True))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value(node.operand)
    if isinstance(node, ast.Name):
        return float("inf") if node.id == "inf" else node.id
    if isinstance(node, ast.Constant):
        return node.value
    raise ValueError


def _sizes(values: Any) -> Any:
    sizes = np.asarray(values)
    if sizes.dtype.kind != "i" or (sizes < 1).any() or sizes.astype(float).sum() > _MOST_ELEMENTS:
        raise ValueError
    return sizes


def _box(low: Any, high: Any, shape: Any = None, dtype: str = "float32") -> Space:
    shape = np.shape(low) if shape is None else tuple(_sizes(shape).tolist() if shape else ())
    if np.prod(shape, dtype=float) > _MOST_ELEMENTS:
        raise ValueError
    low, high = (
        np.broadcast_to(np.asarray(b, dtypes.BY_NAME[dtype].name), shape) for b in (low, high)
    )
    return Space("Box", shape, dtype, low, high)


def _nested(kind: Any, children: dict[Any, Any]) -> Space:
    if {type(child) for child in children.values()} != {Space}:
        raise ValueError
    return Space(kind, children={key: children[key] for key in sorted(children)})


_KINDS: dict[str, Any] = {
    "Box": _box,
    "Discrete": lambda n: Space("Discrete", sizes=(int(_sizes(n)),)),
    "MultiDiscrete": lambda n: Space(
        "MultiDiscrete", np.shape(n), sizes=tuple(_sizes(n).ravel().tolist())
    ),
    "MultiBinary": lambda n: Space("MultiBinary", tuple(_sizes(n).ravel().tolist()), "int8"),
    "Dict": lambda spaces=(), **named: _nested("Dict", dict(spaces, **named)),
    "Tuple": lambda *parts: _nested(
        "Tuple", dict(enumerate(parts[0] if type(parts[0]) is list else parts))
    ),
}
