"""consolidated.NN.pth: a file for each rank, with its slice of each matrix."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ckptconv.core import stacking
from ckptconv.core.model import Checkpoint, Model, Opener, make_single_model_checkpoint
from ckptconv.core.tensor import Tensor, Unreadable
from ckptconv.formats.document import Document
from ckptconv.formats.text import read_json
from ckptconv.frameworks.fsdp.replicas import Replicated
from ckptconv.frameworks.meta.params import PARAMS
from ckptconv.frameworks.torch.reader import read_document
from ckptconv.readers import ranks
from ckptconv.readers.state_dicts import read_model
from ckptconv.storage.tree import File, Folder

_RANK_FILE = re.compile(r"consolidated\.(?P<rank>[0-9]{1,6})\.pth")
_BY_ROWS = re.compile(r"(.*\.)?(w[qkv13]|output)\.weight")
_BY_COLUMNS = re.compile(r"(.*\.)?w[o2]\.weight")
_REPLICATED = re.compile(r"(.*[._])?norm\.weight|(.*\.)?rope\.freqs")
_EMBEDDING = "tok_embeddings.weight"
_QUERIES = "layers.0.attention.wq.weight"


def find(location: File | Folder) -> Opener | None:
    """Return an opener for the whole model, given its folder or any one of its ranks."""
    if isinstance(location, File):
        return find(location.parent) if _RANK_FILE.fullmatch(location.name) else None
    files = {int(match["rank"]): file for match, file in location.matching(_RANK_FILE)}
    return partial(_read, location, files) if files else None


def _read(folder: Folder, files: dict[int, File]) -> Checkpoint:
    params = folder.files.get(PARAMS)
    parts = ranks.read_each([files[rank] for rank in sorted(files)], _read_rank)
    if list(files) == [0] and _QUERIES not in parts[0].tensors:  # another model, under that name
        return read_document(Document(files[0]))
    count = _count_ranks(parts[0], params) or max(files) + 1
    ranks.require_all(folder, files, count, "consolidated.{:02}.pth".format)
    layouts = {part.label: _describe_layout(part) for part in parts}
    ranks.require_agreement("number and size of the tensors", layouts)
    model = parts[0]
    if count > 1:
        tensors = {name: _join_slices(name, parts, folder.label) for name in model.tensors}
        model = replace(model.with_tensors(tensors), label=folder.label)
    assets = {PARAMS: params} if params else {}
    return make_single_model_checkpoint("meta", replace(model, assets=assets))


def _read_rank(file: File) -> Model:
    document = ranks.open_rank(file)
    return read_model(document, document.root)


def _count_ranks(part: Model, params: File | None) -> int | None:
    """Work out how many ranks there were from one's share of the queries, since none records it."""
    shape = part.tensors[_QUERIES].shape if _QUERIES in part.tensors else ()
    if len(shape) != 2 or not all(shape):
        return None
    rows, total = shape
    values = read_json(params) if params else {}
    heads, head_size = values.get("n_heads"), values.get("head_dim")
    if type(heads) is int and type(head_size) is int:
        total = heads * head_size
    return total // rows if total > 0 and total % rows == 0 else None


def _describe_layout(part: Model) -> str:
    shapes = sorted(
        (name, tensor.dtype.name, tensor.shape) for name, tensor in part.tensors.items()
    )
    return f"{len(shapes)} tensors of {part.parameters} values: {shapes}"


def _join_slices(name: str, parts: Sequence[Model], label: str) -> Tensor:
    slices = [part.tensors[name] for part in parts]
    first = slices[0]
    if _REPLICATED.fullmatch(name) and not isinstance(first, Unreadable):
        return Replicated(slices, label=label, name=name)
    axis = _find_axis(name, parts[0]) if len(first.shape) == 2 else None
    if axis is None or isinstance(first, Unreadable):
        why = "split among ranks in a way that ckptconv doesn't know"
        return Unreadable(first.dtype, first.shape, label=label, name=name, why=why)
    return stacking.concatenate(slices, axis)


def _find_axis(name: str, part: Model) -> int | None:
    if name == _EMBEDDING and _QUERIES in part.tensors:
        # Llama 3 splits the vocabulary, and Llama 2 the features.
        return int(part.tensors[name].shape[1:] != part.tensors[_QUERIES].shape[1:])
    if _BY_ROWS.fullmatch(name):
        return 0
    return 1 if _BY_COLUMNS.fullmatch(name) else None
