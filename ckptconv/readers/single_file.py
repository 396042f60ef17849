"""One file: torch.save in any of its forms, TorchScript, a pickle of arrays, or safetensors."""

from __future__ import annotations

from functools import partial

from ckptconv.core.model import Checkpoint, Model, single
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UnsupportedError, damaged, listing
from ckptconv.formats.document import Document
from ckptconv.formats.records import dig
from ckptconv.formats.safetensors_file import read_safetensors
from ckptconv.formats.sniff import kind_of
from ckptconv.readers import torchscript
from ckptconv.readers.rllib import old_api
from ckptconv.readers.rllib.bare import bare_agent
from ckptconv.readers.state_dicts import Finder, Found, module_members
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File

_STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter")


def read(file: File) -> Checkpoint:
    kind = kind_of(file)
    if kind == "safetensors":
        tensors = safetensors_with_ties(file)[0]
        return single("safetensors", Model(tensors, file.label, agent=bare_agent(tensors)))
    if kind == "other":
        raise UnsupportedError(
            f"{file.label} is not a checkpoint: it is not a torch file, a pickle, safetensors or "
            "RLlib's msgpack. If it is compressed, unpack it first."
        )
    document = Document(file)
    if rllib := old_api.from_document(document, file):
        return rllib
    found, loose = find_models(document)
    models = {name: partial(_model, document, entry) for name, entry in found.items()}
    note = f"{file.label}: these tensors belong to no model and are left out: {listing(loose)}."
    return Checkpoint(_format_of(document), models, warnings=(note,) if loose else ())


def _format_of(document: Document) -> str:
    if torchscript.is_torchscript(document):
        return "torchscript"
    return "torch" if document.kind == "zip" else document.kind


def find_models(document: Document) -> tuple[dict[str, Found], list[str]]:
    is_script = torchscript.is_torchscript(document)
    members = torchscript.script_members(document) if is_script else module_members
    finder = Finder(document.label, document.is_tensor, members)
    found = finder.models(document.root)
    if not any(entry.arrays for entry in found.values()):
        raise UnsupportedError(
            f"{document.label} holds no model's weights. It may be an optimizer's state or a "
            "config: pass the folder that it is in."
        )
    return {"model": found.popitem()[1]} if len(found) == 1 else found, finder.loose


def _model(document: Document, found: Found) -> Model:
    tensors = {name: document.tensor(value, name) for name, value in found.arrays.items()}
    steps = (document.number(dig(document.root, key)) for key in _STEP_KEYS)
    step = next((step for step in steps if type(step) is int), None)
    model = Model(tensors, document.label, step, agent=bare_agent(tensors))
    if found.skipped:
        return model.warned(
            f"{document.label}: these entries are not tensors and are left out:"
            f" {listing(found.skipped)}."
        )
    return model


def safetensors_with_ties(source: Source) -> tuple[dict[str, Tensor], dict[str, object]]:
    """safetensors' own save_model drops a tied name, and records it as {dropped: kept}."""
    content = read_safetensors(source)
    tensors = content.tensors
    dropped = {
        name: tensors[kept]
        for name, kept in content.metadata.items()
        if isinstance(kept, str) and kept in tensors and name not in tensors and name != "format"
    }
    return tensors | dropped, content.metadata


def read_state_dict(source: Source) -> tuple[dict[str, Tensor], dict[str, object]]:
    """A file that its folder's layout says is one state dict; and its metadata."""
    if kind_of(source) == "safetensors":
        return safetensors_with_ties(source)
    document = Document(source)
    if not isinstance(document.root, dict):
        raise damaged(source.label, "it should hold a state dict, and does not")
    arrays = Finder(source.label, document.is_tensor).flatten(document.root).arrays
    return {name: document.tensor(value, name) for name, value in arrays.items()}, {}
