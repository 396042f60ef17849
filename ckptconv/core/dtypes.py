"""Element types, and their names in each file format."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class DType:
    """An element type. A format's field is None if that format has no name for the type."""

    name: str  # torch's name
    size: int  # in bytes
    safetensors: str | None
    storage: str | None  # torch's typed storage class, which newer dtypes lack
    numpy: str | None  # without the byte order
    struct: str | None = None  # its format for the module `struct`, which spares importing NumPy
    is_quantized: bool = False  # stored in blocks, and read as float32

    @property
    def is_floating(self) -> bool:
        return "float" in self.name or self.is_quantized

    def __str__(self) -> str:
        return self.name


ALL = (
    DType("float64", 8, "F64", "DoubleStorage", "f8", "<d"),
    DType("float32", 4, "F32", "FloatStorage", "f4", "<f"),
    DType("float16", 2, "F16", "HalfStorage", "f2", "<e"),
    DType("bfloat16", 2, "BF16", "BFloat16Storage", None),
    DType("float8_e4m3fn", 1, "F8_E4M3", None, None),
    DType("float8_e5m2", 1, "F8_E5M2", None, None),
    DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ", None, None),
    DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ", None, None),
    DType("float8_e8m0fnu", 1, "F8_E8M0", None, None),
    DType("complex128", 16, None, "ComplexDoubleStorage", "c16"),
    DType("complex64", 8, "C64", "ComplexFloatStorage", "c8"),
    DType("int64", 8, "I64", "LongStorage", "i8", "<q"),
    DType("int32", 4, "I32", "IntStorage", "i4", "<i"),
    DType("int16", 2, "I16", "ShortStorage", "i2", "<h"),
    DType("int8", 1, "I8", "CharStorage", "i1", "<b"),
    DType("uint64", 8, "U64", None, "u8", "<Q"),
    DType("uint32", 4, "U32", None, "u4", "<I"),
    DType("uint16", 2, "U16", None, "u2", "<H"),
    DType("uint8", 1, "U8", "ByteStorage", "u1", "<B"),
    DType("bool", 1, "BOOL", "BoolStorage", "b1", "<?"),
)
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in ALL if dtype.safetensors}
BY_STORAGE = {dtype.storage: dtype for dtype in ALL if dtype.storage}
BY_NUMPY = {dtype.numpy: dtype for dtype in ALL if dtype.numpy}

FLOAT64 = BY_NAME["float64"]
FLOAT32 = BY_NAME["float32"]
FLOAT16 = BY_NAME["float16"]
BFLOAT16 = BY_NAME["bfloat16"]
INT64 = BY_NAME["int64"]
UINT8 = BY_NAME["uint8"]
BOOL = BY_NAME["bool"]
CAST_TARGETS = (FLOAT32, BFLOAT16, FLOAT16, FLOAT64)

_MAX_NAME_LENGTH = 40


def make_unsupported(name: str, size: int = 1) -> DType:
    """Return the dtype of a tensor that can be listed but not read. `name` may come from a file."""
    return DType(name[:_MAX_NAME_LENGTH], size, safetensors=None, storage=None, numpy=None)


def make_quantized(name: str) -> DType:
    """Return one of llama.cpp's block types. Its size and NumPy type are float32's, as read."""
    return replace(FLOAT32, name=name, safetensors=None, storage=None, is_quantized=True)


Q8_0 = make_quantized("q8_0")


def round_to_bfloat16(float32_bits: Any) -> Any:
    """Keep the upper half of a float32's bits, with ties to even. Takes an int or an array."""
    just_under_half = 0x7FFF
    lowest_kept_bit = (float32_bits >> 16) & 1
    return (float32_bits + (just_under_half + lowest_kept_bit)) >> 16
