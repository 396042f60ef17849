"""Casting floating tensors, bit for bit as torch does. Overflow is an error."""

from __future__ import annotations

from collections.abc import Sequence

from ckptconv.core import dtypes
from ckptconv.core.arithmetic import Cast
from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UsageError, format_names
from ckptconv.hf import quantization
from ckptconv.warning_kinds import Warn

_SPELLINGS = {
    "float64": ("fp64", "f64", "double"),
    "float32": ("fp32", "f32", "float", "single"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16", "bfp16", "bfloat"),
    "q8_0": ("q8", "q80"),
}
_ALIASES = {alias: name for name, aliases in _SPELLINGS.items() for alias in aliases}


def parse_dtype(
    text: object, targets: Sequence[dtypes.DType] = dtypes.CAST_TARGETS
) -> dtypes.DType | None:
    """Parse --dtype from a name, or a dtype of torch or NumPy. None means that nothing is cast."""
    if text is None:
        return None
    if text is float:  # which torch and NumPy take as float64, unlike the word
        text = "float64"
    spelling = str(getattr(text, "__name__", text)).lower().rpartition(".")[2]
    name = _ALIASES.get(spelling, spelling)
    for dtype in targets:
        if dtype.name == name:
            return dtype
    problem = f"--dtype {text} is not one of {', '.join(map(str, targets))}."
    if name == dtypes.Q8_0.name:
        problem += " Only a .gguf file holds q8_0."
    elif dtypes.Q8_0 in targets and name.startswith(("q", "iq")):
        problem += " Write it in bfloat16, and give that file to llama-quantize."
    raise UsageError(problem)


def cast(model: Model, dtype: dtypes.DType) -> Model:
    """Cast the floating tensors, except a quantized weight's parts and those kept in float32."""
    packed = quantization.list_int_quantized(model.tensors)
    skipped = set(packed)
    casts: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
    for name, tensor in model.tensors.items():
        if not tensor.dtype.is_floating or name in skipped:
            continue
        target = _choose_dtype(tensor, dtype, is_kept=name in model.kept_in_float32)
        if target != tensor.dtype:
            casts.setdefault(tensor, Cast(tensor, target, f"{model.label}: {name}"))

    result = model.with_tensors({name: casts.get(t, t) for name, t in model.tensors.items()})
    kept = [name for name in model.tensors if name in model.kept_in_float32]
    if kept := [name for name in kept if result.tensors[name].dtype == dtypes.FLOAT32]:
        result = result.with_notes(f"left {format_names(kept, 2)} in float32, as transformers does")
    if packed:
        warning = Warn.QUANTIZED_NOT_CAST(model=model.label, names=format_names(packed, 3))
        result = result.with_warnings(warning)
    return result


def _choose_dtype(tensor: Tensor, dtype: dtypes.DType, is_kept: bool) -> dtypes.DType:
    """Return the dtype to cast a tensor to.

    A tensor that is kept in float32 but was saved in 16 bits gains nothing by being widened.
    """
    if not is_kept:
        return dtype
    return tensor.dtype if tensor.dtype in (dtypes.BFLOAT16, dtypes.FLOAT16) else dtypes.FLOAT32
