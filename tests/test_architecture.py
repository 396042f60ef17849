"""Rules of the code's structure that import-linter and mypy don't hold."""

import ast
import graphlib
import inspect
import re

import grimp
import pytest

import ckptconv
from ckptconv.cli.flags import list_keywords
from ckptconv.frameworks.registry import FRAMEWORKS
from ckptconv.pipeline.options import ConvertOptions, NameOptions
from ckptconv.pipeline.policies.options import PolicyOptions
from ckptconv.pipeline.publishing.publish import WriteOptions
from ckptconv.runs.select import SelectOptions
from ckptconv.storage.destination import ReplaceOptions
from tests.support.cases import ROOT

TREES = {path: ast.parse(path.read_text()) for path in (ROOT / "ckptconv").rglob("*.py")}


def nodes_of_type(kind):
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, kind):
                yield path, node


def test_no_module_imports_itself_in_a_circle():
    graph = grimp.build_graph("ckptconv", cache_dir=None, exclude_type_checking_imports=True)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("ckptconv.errors") < order.index("ckptconv.cli.main")


def test_no_function_takes_keywords_that_mypy_cannot_check():
    takers = [
        f"{path}: {node.kwarg.arg}"
        for path, node in nodes_of_type(ast.arguments)
        if node.kwarg and ast.unparse(node.kwarg).endswith("Any")
    ]
    assert takers == []


def test_a_models_tensors_change_only_through_its_own_methods():
    """Those record what they drop, and dataclasses.replace would not."""
    bypasses = [
        f"{path}:{call.lineno}"
        for path, call in nodes_of_type(ast.Call)
        if ast.unparse(call.func) == "replace" and path.name != "model.py"
        if any(keyword.arg == "tensors" for keyword in call.keywords)
    ]
    assert bypasses == []


@pytest.mark.parametrize("function", [ckptconv.convert, ckptconv.extract_policy])
def test_every_keyword_of_a_command_is_a_field_of_its_options(function):
    """They are handed on by name, so one that no options have would be dropped in silence."""
    kinds = (
        SelectOptions,
        PolicyOptions,
        NameOptions,
        ConvertOptions,
        ReplaceOptions,
        WriteOptions,
    )
    fields = {name for kind in kinds for name in inspect.signature(kind).parameters}
    read_by_name = {"model", "policy", "to", "max_shard_size"}
    assert set(list_keywords(function)) - fields - read_by_name == set()


def test_the_shared_steps_import_no_framework():
    """Only a plain module's policy is the pipeline's to ask for, since --code makes one."""
    graph = grimp.build_graph("ckptconv", cache_dir=None)
    own_folders = tuple(one.package for one in FRAMEWORKS if ".frameworks." in one.package)
    imported = {
        name
        for module in graph.find_descendants("ckptconv.pipeline")
        for name in graph.find_modules_directly_imported_by(module)
        if name.startswith(own_folders)
    }
    assert imported == {"ckptconv.frameworks.torch.lowering"}


def test_no_test_throws_a_refusal_away():
    """Many refusals share an exit code, so only the words show that it was the intended one."""
    unread = [
        f"{path}:{node.lineno}"
        for path in (ROOT / "tests").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        for keyword in node.value.keywords
        if keyword.arg == "exits" and ast.unparse(keyword.value) not in ("0", "1", "None")
    ]
    assert unread == []


def test_the_architecture_page_names_only_files_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    tops = [ROOT / name for name in ("ckptconv", "tests", "catalogue", "docs", "fixtures")]
    paths = [path.as_posix() for top in tops for path in (top, *top.rglob("*"))]
    named = re.findall(r"`([\w/]+(?:\.py|\.tsv|/))`", text)
    assert len(named) > 50
    missing = [n for n in named if not any(p.endswith("/" + n.rstrip("/")) for p in paths)]
    assert [name for name in missing if "NAME" not in name] == []
