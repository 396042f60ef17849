"""Alignment of a checkpoint with a GGUF file that may have been made from it, for comparison."""

from __future__ import annotations

import re
from typing import Any

from gguf import Keys

from ckptconv.core import stacking
from ckptconv.core.left_out import Reason
from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UnsupportedError, UsageError, make_damaged_error
from ckptconv.formats.gguf.header import read_back
from ckptconv.gguf import adapter
from ckptconv.gguf import names as gguf_names
from ckptconv.gguf.architectures import ARCHITECTURES, Architecture
from ckptconv.gguf.rearranging import Heads
from ckptconv.hf.advice import SUGGEST_BASE
from ckptconv.hf.kinds import get_kind
from ckptconv.hf.matching import name_check
from ckptconv.warning_kinds import Warn

_CONSTANTS = Reason("constants that follow from the config", is_warning=False)
_FILE_METADATA = re.compile(r"general\.(?!architecture|sampling\.)|(ckptconv|quantize|split)\.")


def align_with_gguf(checkpoint: Model, file: Model) -> tuple[Model, Model]:
    """Return the checkpoint in the file's names and row order, and the file with ties restored."""
    if (file.gguf_fields or {}).get(Keys.General.TYPE) == adapter.TYPE:
        problem = f"{file.label} is an adapter, and comparing it needs the config of its base."
        raise UsageError(problem, [SUGGEST_BASE])
    architecture, heads = _read_layout(file)
    if get_kind(checkpoint) == "adapter":
        checkpoint = checkpoint.with_warnings(Warn.COMPARED_UNMERGED(model=checkpoint.label))
    constants = filter(name_check.CONSTANT_BUFFER.fullmatch, checkpoint.tensors)
    checkpoint = gguf_names.drop_vision(checkpoint.without(constants, _CONSTANTS))
    new_by_old_name = gguf_names.translate_tensors(
        checkpoint.tensors, architecture, heads, checkpoint.label
    )
    checkpoint = gguf_names.add_tied_output(checkpoint.with_replacements(new_by_old_name))
    file = file.without(gguf_names.ROPE_TENSORS & file.tensors.keys(), _CONSTANTS)
    file = gguf_names.add_tied_output(file)
    if checkpoint.needs_config:  # then take the vocabulary's size from the GGUF file
        checkpoint = checkpoint.with_tensors(_trim_vocab_padding(checkpoint, file))
    return checkpoint, file


def list_settings(model: Model) -> dict[str, Any]:
    """Return the fields that decide what a model computes, as they are when read from a file."""
    fields = model.gguf_fields or {}
    keys = [key for key in fields if not _FILE_METADATA.match(key)]
    return {key: read_back(fields[key]) for key in keys}


def _read_layout(file: Model) -> tuple[Architecture, Heads]:
    fields = file.gguf_fields or {}
    architecture = str(fields.get(Keys.General.ARCHITECTURE))
    if architecture not in ARCHITECTURES:
        raise UnsupportedError(
            f"{file.label} is of the architecture {architecture[:60]}, whose tensors cannot be "
            "paired with a checkpoint's. Compare it with another GGUF file."
        )

    def get_count(key: str, default: int) -> int:
        count = fields.get(key.format(arch=architecture))
        return count if type(count) is int and count > 0 else default

    queries = get_count(Keys.Attention.HEAD_COUNT, 0)
    if not queries:
        raise make_damaged_error(file.label, "its header lacks the number of attention heads")
    keys = get_count(Keys.Attention.HEAD_COUNT_KV, queries)
    others = (Keys.SSM.GROUP_COUNT, Keys.SSM.TIME_STEP_RANK, Keys.Attention.VALUE_LENGTH_MLA)
    return ARCHITECTURES[architecture], Heads(queries, keys, *(get_count(key, 1) for key in others))


def _trim_vocab_padding(checkpoint: Model, file: Model) -> dict[str, Tensor]:
    trimmed = {}
    vocabulary_sized = {gguf_names.EMBEDDING, gguf_names.OUTPUT}
    for name in vocabulary_sized & checkpoint.tensors.keys() & file.tensors.keys():
        padded, rows = checkpoint.tensors[name], file.tensors[name].shape[:1]
        if rows and padded.shape and rows[0] < padded.shape[0]:
            trimmed[name] = stacking.slice_axis(padded, 0, 0, rows[0])
    return trimmed
