"""The custom Python code that a folder's configs refer to. It is copied, and never run."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ckptconv import limits
from ckptconv.core.model import Model
from ckptconv.errors import format_names
from ckptconv.formats.records import get_fields
from ckptconv.formats.text import read_json_value
from ckptconv.hf import files as hf_files
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File, Folder
from ckptconv.warning_kinds import Warn

_CONFIG_FILE = re.compile(r"(\w+_)?config\.json")
# This excludes org/name--module.Class, which is in another repository.
_CLASS_PATH = re.compile(r"(?P<module>\w+(\.\w+)*)\.\w+")
# transformers finds imports by a pattern too, so a file need not parse in this Python.
_RELATIVE_IMPORT = re.compile(
    r"(?m)^[ \t]*from[ \t]+(?P<dots>\.+)(?P<module>[\w.]*)[ \t]+import[ \t]+"
    r"(?P<names>\([^()]*\)|[^\n]*)"
)
_WORD = re.compile(r"\w+")
_QUOTED_FILE = re.compile(r"""["'](\w[\w.-]{0,100}\.\w{1,10})["']""")
_DATA_FILE = re.compile(r"(?!.*(args|state|index)\b).*\.(json|txt|model|vocab|bpe|codes|npy|npz)")
_MAX_CODE_BYTES = 8 << 20


def add_custom_code(model: Model, folders: Sequence[Folder]) -> Model:
    """Add the code that the model's configs refer to, from the first of `folders` that has it."""
    modules = list_code_modules(model.assets)
    files: dict[str, Source] = {}
    missing = []
    for module in modules:
        candidates = (collect_module_files(module, folder) for folder in folders)
        found = next(filter(None, candidates), None)
        if found:
            files |= found
        else:
            missing.append(f"{module}.py")
    model = replace(model, assets=files | dict(model.assets))
    if missing:
        warning = Warn.NO_CUSTOM_CODE(model=model.label, names=format_names(missing, 3))
        return model.with_warnings(warning)
    return model


def list_parent_folders(assets: Mapping[str, Source]) -> list[Folder]:
    """Return the folders that contain these files."""
    parents = [file.parent for file in assets.values() if isinstance(file, File)]
    return list({parent.path: parent for parent in parents}.values())


def list_code_modules(assets: Mapping[str, Source]) -> list[str]:
    """Return the module paths, without .py, in each auto_map and in modules.json."""
    references: list[object] = []
    for name, file in assets.items():
        if _CONFIG_FILE.fullmatch(name):
            references += _find_class_references(read_json_value(file))
        elif name == hf_files.SENTENCE_MODULES:
            references += _find_sentence_modules(read_json_value(file))
    paths = [reference for reference in references if isinstance(reference, str)]
    matches = map(_CLASS_PATH.fullmatch, paths)
    return sorted({match["module"].replace(".", "/") for match in matches if match})


def _find_class_references(config: object) -> Iterator[object]:
    """Yield the class references in a config's auto_map, and in its sub-configs'.

    A tokenizer has a pair of classes, and in its older configs the auto_map is just that pair.
    """
    for part in (config, *get_fields(config).values()):
        auto_map = get_fields(part).get("auto_map")
        for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
            yield from entry if isinstance(entry, list) else [entry]


def _find_sentence_modules(listed: object) -> Iterator[object]:
    """Yield the class references in a modules.json, except to sentence-transformers' own."""
    for entry in listed if isinstance(listed, list) else ():
        reference = get_fields(entry).get("type")
        if not str(reference).startswith("sentence_transformers."):
            yield reference


def collect_module_files(module: str, folder: Folder) -> dict[str, File]:
    """Return a module's file, the files it imports, and the data files that any of them names."""
    files: dict[str, File] = {}
    pending = [f"{module}.py"]
    while pending:
        path = pending.pop()
        file = None if path in files else folder.find_file(path)
        if file is None:
            continue
        files[path] = file
        if path.endswith(".py"):
            limits.check(file.label, "bytes of code", file.size, _MAX_CODE_BYTES)
            pending += _find_referenced_paths(path, file.read(0).decode(errors="replace"))
    return files


def _find_referenced_paths(path: str, code: str) -> Iterator[str]:
    here = posixpath.dirname(path)
    for match in _RELATIVE_IMPORT.finditer(code):
        ups = [".."] * (len(match["dots"]) - 1)
        module = posixpath.normpath(posixpath.join(here, *ups, *match["module"].split(".")))
        submodules = [f"{module}/{name}" for name in _WORD.findall(match["names"])]
        for candidate in (module, f"{module}/__init__", *submodules):
            yield posixpath.normpath(f"{candidate}.py")
    for name in _QUOTED_FILE.findall(code):
        if _DATA_FILE.fullmatch(name) and not hf_files.is_model_file(name):
            yield posixpath.join(here, name)
