"""python -m tests.support.reference writes docs/reference.md from the public docstrings."""

import inspect
import re

import griffe

import ckptconv
from ckptconv.commands.lazy_access import OpenCheckpoint, OpenModel, OpenTensor
from ckptconv.policy.runtime import policy
from tests.support.cases import ROOT

PAGE = ROOT / "docs" / "reference.md"
_INTRODUCTION = """# Python reference

This page is generated from the docstrings, by `python -m tests.support.reference`.
[The Python API](python.md) has examples, and [JSON](json.md) has the attributes of the reports."""
_FUNCTIONS = ("inspect", "convert", "extract_policy", "evaluate", "diff", "load_state_dict", "open")


def parse_docstring(value):
    """Return the content of each section of a docstring, by its kind."""
    sections = griffe.Docstring(inspect.getdoc(value)).parse("google", warnings=False)
    return [(section.kind.value, section.value) for section in sections]


def _join_lines(text):
    return re.sub(r"(?<!\n)\n(?!\n) *", " ", text)


def _make_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = [[_join_lines(cell).replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _show_default(parameter):
    if parameter.default is parameter.empty:
        return "required"
    is_explained_in_words = parameter.default in (policy.HERE, policy._KEPT)
    return "" if is_explained_in_words else f"`{parameter.default!r}`"


def _describe_section(kind, content, owner):
    if kind == "text":
        return _join_lines(content)
    if kind == "parameters":
        known = inspect.signature(owner).parameters
        rows = [
            [f"`{one.name}`", _show_default(known[one.name]), one.description] for one in content
        ]
        return _make_table(["argument", "default", "meaning"], rows)
    if kind == "attributes":
        rows = [[f"`{one.name}`", one.description] for one in content]
        return _make_table(["attribute", "meaning"], rows)
    if kind == "raises":
        rows = [[f"`{one.annotation}`", one.description] for one in content]
        return _make_table(["raises", "when"], rows)
    assert kind == "returns", kind
    return "**Returns:** " + _join_lines(" ".join(one.description for one in content))


def _describe(heading, value):
    yield heading
    for kind, content in parse_docstring(value):
        yield _describe_section(kind, content, value)


def _describe_function(level, name, function):
    parameters = inspect.signature(function).parameters.values()
    names = [one.name for one in parameters if one.kind != one.KEYWORD_ONLY and one.name != "self"]
    if any(one.kind == one.KEYWORD_ONLY for one in parameters):
        names.append("...")
    return _describe(f"{level} `{name}({', '.join(names)})`", function)


def _describe_class(kind):
    yield from _describe(f"## `{kind.__name__}`", kind)
    for name, member in vars(kind).items():
        qualified = f"{kind.__name__}.{name}"
        if name == "__getitem__":
            yield from _describe(f"### `{kind.__name__}[key]`", member)
        elif name.startswith("_"):
            continue
        elif isinstance(member, property):
            yield from _describe(f"### `{qualified}`", member)
        elif inspect.isfunction(member):
            yield from _describe_function("###", qualified, member)


def list_public_functions():
    """Return the package's functions and those of a policy folder, by the names that users see."""
    own = {f"ckptconv.{name}": getattr(ckptconv, name) for name in _FUNCTIONS}
    return own | {"policy.load": policy.load, "policy.load_weights": policy.load_weights}


def build_page():
    blocks = [_INTRODUCTION]
    for name, function in list_public_functions().items():
        blocks += _describe_function("##", name, function)
    for kind in (OpenCheckpoint, OpenModel, OpenTensor, policy.Policy):
        blocks += _describe_class(kind)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page())
