"""Reading a file that is known to hold one state dict."""

from __future__ import annotations

from ckptconv.core.model import Model
from ckptconv.errors import format_names, make_damaged_error
from ckptconv.formats.document import Document
from ckptconv.formats.safetensors.header import SafetensorsFile, read_safetensors
from ckptconv.formats.sniff import detect_kind
from ckptconv.readers.state_dicts import read_model
from ckptconv.storage.sources import Source
from ckptconv.warning_kinds import Warn


def read_state_dict(source: Source) -> Model:
    """Read a safetensors or torch file that its folder's layout says is one state dict."""
    if detect_kind(source) == "safetensors":
        return make_safetensors_model(read_safetensors(source), source.label)
    document = Document(source)
    if not isinstance(document.root, dict):
        raise make_damaged_error(source.label, "it should hold a state dict, and does not")
    return read_model(document, document.root)


def make_safetensors_model(content: SafetensorsFile, label: str) -> Model:
    """Return the file's model, with the tied names that safetensors' own save_model left out."""
    tied = {dropped: content.tensors[kept] for dropped, kept in content.ties.items()}
    metadata = content.user_metadata
    model = Model(content.tensors | tied, label, metadata=metadata)
    possible_ties = [key for key, value in metadata.items() if value in content.tensors]
    if not possible_ties:
        return model
    return model.with_warnings(Warn.POSSIBLE_TIE(file=label, keys=format_names(possible_ties)))
