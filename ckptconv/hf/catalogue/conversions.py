"""The steps that convert tensors from their on-disk form to their in-memory form, and back.

A step works on one list of tensors for each name in its rule. A list has several tensors if its
name has a * in place of a number, such as an expert's index.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckptconv.core import stacking
from ckptconv.core.tensor import Tensor
from ckptconv.hf.config import Config

TensorLists = list[list[Tensor]]


class ConversionError(Exception):
    """The tensors don't have the shapes that a step needs, or the step is unknown."""


@dataclass(frozen=True)
class StepContext:
    """The inputs of a step other than its tensors."""

    config: Config
    outputs: int  # the number of target names in this direction
    # When loading: the shape that the class expects of each output, with None for an unknown axis.
    shapes: Sequence[Sequence[int | None] | None] = ()
    was_needed: bool = False  # when saving: a step that only some files need was needed on loading


def _get_config_size(config: Config, field: str) -> int:
    number = config.size(field)
    if not number:
        raise ConversionError(f"the config has no {field}")
    return number


def load(steps: Sequence[Sequence[Any]], lists: TensorLists, context: StepContext) -> TensorLists:
    for name, *arguments in steps:
        lists = _get_step_functions(name)[0](lists, context, *arguments)
    return lists


def save(steps: Sequence[Sequence[Any]], lists: TensorLists, context: StepContext) -> TensorLists:
    for name, *arguments in reversed(steps):
        lists = _get_step_functions(name)[1](lists, context, *arguments)
    return lists


def _get_step_functions(name: str) -> tuple[Callable[..., TensorLists], Callable[..., TensorLists]]:
    if name not in _STEPS:
        raise ConversionError("transformers changes it in a way that ckptconv doesn't know")
    return _STEPS[name]


def _get_single_tensor(lists: TensorLists, min_axes: int) -> Tensor:
    tensors = [tensor for tensors in lists for tensor in tensors]
    if len(tensors) != 1 or len(tensors[0].shape) < min_axes or not tensors[0].numel:
        raise ConversionError(f"it should be one tensor of at least {min_axes} axes")
    return tensors[0]


def _concatenate_tensors(parts: Sequence[Tensor], axis: int) -> Tensor:
    if not stacking.can_concatenate(parts, axis):
        raise ConversionError("its parts differ in shape or dtype")
    return stacking.concatenate(parts, axis)


def _stack_tensors(parts: Sequence[Tensor]) -> Tensor:
    if len({(part.dtype, part.shape) for part in parts}) != 1:
        raise ConversionError("its parts differ in shape or dtype")
    return stacking.stack(parts)


def _unbind(tensor: Tensor) -> list[Tensor]:
    whole = _get_single_tensor([[tensor]], min_axes=1)
    return [stacking.select_row(whole, index) for index in range(whole.shape[0])]


def _split_tensor(tensor: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    total = tensor.shape[axis]
    if sum(lengths) != total or min(lengths) < 1:
        raise ConversionError(f"its length of {total} cannot be cut into {len(lengths)} parts")
    return [
        stacking.slice_axis(tensor, axis, sum(lengths[:index]), length)
        for index, length in enumerate(lengths)
    ]


def _chunk_tensor(tensor: Tensor, axis: int, count: int) -> list[Tensor]:
    """Split like torch.chunk: into equal parts, of which the last may be shorter."""
    total = _get_single_tensor([[tensor]], axis + 1).shape[axis]
    if count > total:
        raise ConversionError(f"its length of {total} cannot be cut into {count} parts")
    length = (total + count - 1) // count
    return _split_tensor(tensor, axis, [length] * (count - 1) + [total - length * (count - 1)])


def _stack(lists: TensorLists, context: StepContext, axis: int) -> TensorLists:
    assert axis == 0
    return [[_stack_tensors(tensors)] for tensors in lists]


def _unstack(lists: TensorLists, context: StepContext, axis: int) -> TensorLists:
    return [_unbind(tensor) for (tensor,) in lists]


def _concatenate(
    lists: TensorLists, context: StepContext, axis: int, field: str | None = None
) -> TensorLists:
    return [[_concatenate_tensors([tensor for tensors in lists for tensor in tensors], axis)]]


def _chunk(
    lists: TensorLists, context: StepContext, axis: int, field: str | None = None
) -> TensorLists:
    """Split into one part per target name, or into as many numbered parts as `field` says."""
    whole = _get_single_tensor(lists, axis + 1)
    if field:
        return [_chunk_tensor(whole, axis, _get_config_size(context.config.text, field))]
    return [[part] for part in _chunk_tensor(whole, axis, context.outputs)]


def _split(lists: TensorLists, context: StepContext, axis: int) -> TensorLists:
    """Split into the lengths that the class expects, which may differ, as for q, k and v."""
    # An unknown length becomes 0, which raises a ConversionError.
    lengths = [(shape[axis] or 0) if shape else 0 for shape in context.shapes]
    return [[part] for part in _split_tensor(_get_single_tensor(lists, axis + 1), axis, lengths)]


def _transpose(
    lists: TensorLists, context: StepContext, a: int, b: int, only_if_needed: bool
) -> TensorLists:
    tensor = _get_single_tensor(lists, max(a, b) + 1)
    if only_if_needed and not context.was_needed and not _needs_transpose(tensor, context, a, b):
        return lists
    return [[stacking.transpose(tensor, a, b)]]


def _needs_transpose(tensor: Tensor, context: StepContext, a: int, b: int) -> bool:
    expected = context.shapes[0] if context.shapes else None
    if not expected or len(expected) != len(tensor.shape):
        return False
    return any(expected[axis] not in (None, tensor.shape[axis]) for axis in (a, b))


def _regrid(tensor: Tensor, axis: int, grids: int, to_pairs: bool) -> Tensor:
    """In each grid, turn pairs a a' b b' into halves a b a' b', or the halves into pairs."""
    length = _get_single_tensor([[tensor]], axis + 1).shape[axis]
    if length % (2 * grids):
        raise ConversionError(f"its length of {length} is not made of {grids} sets of pairs")
    rows = 2 if to_pairs else length // grids // 2
    return stacking.transpose_grids(tensor, axis, grids, rows)


def _interleave(lists: TensorLists, context: StepContext, axis: int, to_pairs: bool) -> TensorLists:
    return [[_regrid(_get_single_tensor(lists, axis + 1), axis, grids=1, to_pairs=to_pairs)]]


def _permute(
    lists: TensorLists, context: StepContext, part: str | None, indices: list[int], to_pairs: bool
) -> TensorLists:
    """Reorder each attention head's features for rotary embeddings.

    These rotate features in pairs, and some files store each pair side by side.
    """
    config = context.config
    if part and part in config.values:
        config = config.part(part)
    heads = _get_config_size(config, config.resolve_alias("num_attention_heads"))
    permuted = list(lists)
    for index in indices:
        permuted[index] = [_regrid(lists[index][0], 0, heads, to_pairs)]
    return permuted


def _distribute_experts(lists: TensorLists, context: StepContext, axis: int) -> TensorLists:
    """Give each output an equal share of the experts, with all their projections fused."""
    share = len(lists[0]) // context.outputs
    if not share or any(len(experts) != share * context.outputs for experts in lists):
        raise ConversionError("its experts cannot be shared out equally")
    outputs = []
    for start in range(0, share * context.outputs, share):
        stacks = [_stack_tensors(experts[start : start + share]) for experts in lists]
        outputs.append([_concatenate_tensors(stacks, axis)])
    return outputs


def _collect_experts(lists: TensorLists, context: StepContext, axis: int) -> TensorLists:
    projections: TensorLists = [[] for _ in range(context.outputs)]
    for (fused,) in lists:
        parts = _chunk_tensor(fused, axis, context.outputs)
        for experts, part in zip(projections, parts, strict=True):
            experts += _unbind(part)
    return projections


def _unpad(
    lists: TensorLists, context: StepContext, true_rows: str, padded_rows: str
) -> TensorLists:
    tensor = _get_single_tensor(lists, min_axes=1)
    rows = context.config.text.size(true_rows) or tensor.shape[0]
    return [[stacking.slice_axis(tensor, 0, 0, min(rows, tensor.shape[0]))]]


def _pad(lists: TensorLists, context: StepContext, true_rows: str, padded_rows: str) -> TensorLists:
    tensor = _get_single_tensor(lists, min_axes=1)
    extra = _get_config_size(context.config.text, padded_rows) - tensor.shape[0]
    if extra <= 0:
        return lists
    if extra > tensor.shape[0]:
        raise ConversionError(f"the config's {padded_rows} is far larger than it")
    zeros = stacking.zeros_like(tensor, (extra, *tensor.shape[1:]))
    return [[_concatenate_tensors([tensor, zeros], axis=0)]]


def _nest(lists: TensorLists, context: StepContext) -> TensorLists:
    """Merge two tensors with two rows per layer, (a, d) and (b, c), into rows a b c d."""
    outer, inner = (_get_single_tensor([tensors], min_axes=2) for tensors in lists)
    if outer.shape != inner.shape or outer.shape[0] % 2:
        raise ConversionError("its parts don't have two rows for each layer")
    by_layer = (outer.shape[0] // 2, 2, *outer.shape[1:])
    first, last = _chunk_tensor(stacking.reshape(outer, by_layer), axis=1, count=2)
    return [[_concatenate_tensors([first, stacking.reshape(inner, by_layer), last], axis=1)]]


def _unnest(lists: TensorLists, context: StepContext) -> TensorLists:
    whole = _get_single_tensor(lists, min_axes=3)
    first, inner, last = _split_tensor(whole, 1, [1, 2, 1])
    flat = (2 * whole.shape[0], *whole.shape[2:])
    outer = _concatenate_tensors([first, last], axis=1)
    return [[stacking.reshape(outer, flat)], [stacking.reshape(inner, flat)]]


def _require_dense(lists: TensorLists, context: StepContext) -> TensorLists:
    """Raise if the rule also matched scales, with which transformers would dequantize it."""
    if any(lists[1:]):
        raise ConversionError("it is quantized in a model-specific format")
    return lists[:1]


def _identity(lists: TensorLists, context: StepContext) -> TensorLists:
    return lists


# Each step's name in the catalogue, with its functions for loading and for saving.
_STEPS: dict[str, tuple[Callable[..., TensorLists], Callable[..., TensorLists]]] = {
    "stack": (_stack, _unstack),
    "concatenate": (_concatenate, _chunk),
    "chunk": (_chunk, _concatenate),
    "split": (_split, _concatenate),
    "transpose": (_transpose, _transpose),
    "interleave": (partial(_interleave, to_pairs=False), partial(_interleave, to_pairs=True)),
    "permute": (partial(_permute, to_pairs=False), partial(_permute, to_pairs=True)),
    "deal": (_distribute_experts, _collect_experts),
    "unpad": (_unpad, _pad),
    "nest": (_nest, _unnest),
    "dense": (_require_dense, _identity),
}
