"""The layout of one GGUF file, for a model that gguf/model.py has prepared."""

from __future__ import annotations

from collections import Counter

import gguf
from gguf import GGMLQuantizationType as TensorType
from gguf import LlamaFileType as FileType

from ckptconv.core.model import Model, Provenance
from ckptconv.core.plan import Checksum, FilePlan, count_bytes
from ckptconv.core.tensor import Tensor
from ckptconv.formats.gguf import ALIGNMENT, FILE_NAME, MAGIC, VERSION
from ckptconv.formats.gguf.blocks import PLAIN_DTYPES, BlockQuantized
from ckptconv.formats.gguf.fields import UINT32, UINT64, encode_field, encode_text
from ckptconv.formats.safetensors.header import CHECKSUM_KEY, SOURCE_KEY
from ckptconv.storage.destination import ONE_FILE

_PLAIN_TYPES = {dtype: tensor_type for tensor_type, dtype in PLAIN_DTYPES.items()}
_FILE_TYPES = {
    TensorType.F32: FileType.ALL_F32,
    TensorType.F16: FileType.MOSTLY_F16,
    TensorType.BF16: FileType.MOSTLY_BF16,
    TensorType.Q8_0: FileType.MOSTLY_Q8_0,
    TensorType.MXFP4: FileType.MOSTLY_MXFP4_MOE,
}


def plan_folder(model: Model, provenance: Provenance, max_bytes: int) -> list[FilePlan]:
    return [plan_file(model, provenance, FILE_NAME)]


def plan_file(model: Model, provenance: Provenance, name: str = ONE_FILE) -> FilePlan:
    """Lay out the file `name`. Its last field is the CRC-32 of all that follows the header."""
    assert model.gguf_fields is not None
    architecture_key = gguf.Keys.General.ARCHITECTURE
    fields = {
        architecture_key: model.gguf_fields[architecture_key],
        SOURCE_KEY: provenance.as_json(),  # early, so that a peek at the file finds it
        gguf.Keys.General.FILE_TYPE: int(_FILE_TYPES[_find_main_type(model)]),
        gguf.Keys.General.QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION,
        **model.gguf_fields,
        CHECKSUM_KEY: 0,
    }
    counts = UINT64.pack(len(model.tensors)) + UINT64.pack(len(fields))
    header: list[bytes | Tensor] = [MAGIC + UINT32.pack(VERSION) + counts]
    for key, value in fields.items():
        header += encode_field(key, value)
    checksum_offset = count_bytes(header) - UINT32.size

    parts: list[bytes | Tensor] = []
    size = 0
    for tensor_name, tensor in model.tensors.items():
        header.append(_encode_tensor_info(tensor_name, tensor, offset=size))
        stored = tensor.stored
        padding = _make_padding(stored.nbytes)
        parts += (stored, padding)
        size += stored.nbytes + len(padding)
    header.append(_make_padding(count_bytes(header)))
    start = count_bytes(header)
    checksum = Checksum(start, start + size, slots=(checksum_offset,))
    return FilePlan(name, (*header, *parts), (checksum,))


def _encode_tensor_info(name: str, tensor: Tensor, offset: int) -> bytes:
    shape = UINT32.pack(len(tensor.shape)) + b"".join(map(UINT64.pack, reversed(tensor.shape)))
    return encode_text(name) + shape + UINT32.pack(_get_tensor_type(tensor)) + UINT64.pack(offset)


def _make_padding(size: int) -> bytes:
    return bytes(-size % ALIGNMENT)


def _get_tensor_type(tensor: Tensor) -> TensorType:
    return tensor.tensor_type if isinstance(tensor, BlockQuantized) else _PLAIN_TYPES[tensor.dtype]


def _find_main_type(model: Model) -> TensorType:
    """Return the type that most of the weights have."""
    counts: Counter[TensorType] = Counter()
    for tensor in model.tensors.values():
        counts[_get_tensor_type(tensor)] += tensor.numel
    return max(counts, key=counts.__getitem__)
