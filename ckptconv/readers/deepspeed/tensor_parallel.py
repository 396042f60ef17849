"""Joining the slices of tensor-parallel ranks, as `universal_checkpoint_info` describes them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptconv.core.tensor import Shape, Tensor
from ckptconv.core.views import (
    Tile,
    concatenate,
    contiguous_strides,
    covers_exactly,
    extent,
    narrow,
    tiled,
    view,
)
from ckptconv.errors import UnsupportedError, damaged
from ckptconv.formats.records import dig, fields
from ckptconv.formats.shapes import as_count, as_counts, as_shape
from ckptconv.readers.deepspeed.files import ModelFile

_MOST_TILES = 100_000


def unrecorded(label: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} was saved with tensor parallelism, and doesn't record how {what} was split "
        "(Megatron and older AutoTP don't). One rank alone is not the model. Use the trainer's "
        "own merge script, or save it again with DeepSpeed 0.20 or later."
    )


class Joiner:
    def __init__(self, model: ModelFile) -> None:
        self.label, self.buffers = model.label, model.buffers
        self.info = info = fields(model.root.get("universal_checkpoint_info"))
        if "tp_replicated_parameter_patterns" not in info:
            raise unrecorded(self.label, "the model")
        self.replicated = self._by_name(info["tp_replicated_parameter_patterns"])
        self.by_columns = self._by_name(info.get("parameter_with_row_parallelism_patterns"))
        self.vocabulary = self._by_name(info.get("vocabulary_parameter_patterns"))
        self.maps = self._by_name(dig(info, "affine_map", "params"))
        fused = info.get("parameter_with_sub_params")
        self.irregular = self._by_name(info.get("autotp_unsupported_parameter_patterns"))
        for entry in fused if isinstance(fused, list) else ():
            self.irregular |= self._by_name(dig(entry, "patterns"))

    def _by_name(self, patterns: Any) -> dict[str, Any]:
        """AutoTP's patterns are escaped names. A regular expression from a file is never run."""
        found = {}
        for pattern in patterns if isinstance(patterns, list | tuple | dict) else ():
            if not isinstance(pattern, str) or not re.fullmatch(r"\^(\w|\\\W)+\$", pattern):
                raise unrecorded(self.label, "each tensor")
            found[pattern[1:-1].replace("\\", "")] = dig(patterns, pattern)
        return found

    def join(self, slices: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        if any(part.keys() != slices[0].keys() for part in slices):
            raise damaged(self.label, "the tensor-parallel ranks hold different tensors")
        joined: dict[tuple[Tensor, ...], Tensor] = {}  # so that ties stay ties
        tensors = {}
        for name in slices[0]:
            parts = tuple(part[name] for part in slices)
            if any(part.dtype != parts[0].dtype for part in parts):
                raise damaged(self.label, f"the ranks hold {name} in different dtypes")
            tensors[name] = joined.get(parts) or joined.setdefault(parts, self._one(name, parts))
        return tensors

    def _one(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        if name in self.maps:
            whole = self._from_map(name, parts)
        elif name in self.replicated or name in self.buffers:
            whole = parts[0]
        else:
            axis = 1 if name in self.by_columns else 0
            rests = {(part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
            if name in self.irregular or len(rests) > 1 or any(len(p.shape) <= axis for p in parts):
                raise unrecorded(self.label, name)
            whole = concatenate(parts, axis)
        rows = self.info.get("original_vocab_size")
        if (
            name in self.vocabulary
            and type(rows) is int
            and whole.shape
            and 0 < rows < whole.shape[0]
        ):
            return narrow(whole, 0, 0, rows)
        return whole

    def _from_map(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        shape = as_shape(dig(self.maps[name], "logical_shape"), self.label)
        tiles: dict[tuple[Shape, Shape], Tile] = {}  # replicas give the same box again
        for rank, part in enumerate(parts):
            pieces = dig(self.maps[name], "ranks", rank, "pieces")
            for piece in pieces if isinstance(pieces, list) else ():
                if dig(piece, "scale") not in (None, 1):
                    raise unrecorded(self.label, name)
                size = as_shape(dig(piece, "shape"), self.label)
                source, dest = (self._affine(dig(piece, key), size) for key in ("source", "dest"))
                if dest[0] + extent(size, dest[1]) > part.numel:
                    raise damaged(self.label, f"a slice of {name} is smaller than its map says")
                for count, tile in enumerate(_tiles(shape, part, size, source, dest), len(tiles)):
                    tiles.setdefault((tile.origin, tile.tensor.shape), tile)
                    if count > _MOST_TILES:
                        raise unrecorded(self.label, name)
        if not tiles or not covers_exactly(shape, list(tiles.values())):
            raise unrecorded(self.label, name)
        return tiled(shape, list(tiles.values()))

    def _affine(self, value: Any, size: Shape) -> tuple[int, Shape]:
        strides = as_counts(dig(value, 1), self.label)
        if len(strides) != len(size):
            raise damaged(self.label, "its map of the tensor-parallel slices is malformed")
        return as_count(dig(value, 0), self.label), strides


def _tiles(
    shape: Shape, part: Tensor, size: Shape, source: tuple[int, Shape], dest: tuple[int, Shape]
) -> Iterator[Tile]:
    """A piece of a fused projection is strided in the whole, so cut it into boxes."""
    strides, spare = contiguous_strides(shape), len(shape) - len(size)
    if 0 in size or 0 in shape:
        return
    if spare >= 0 and all(
        n == 1 or a == b for n, a, b in zip(size, source[1], strides[spare:], strict=True)
    ):
        origin = tuple(source[0] // s % n for n, s in zip(shape, strides, strict=True))
        yield Tile(origin, view(part, dest[0], (1,) * spare + size, (0,) * spare + dest[1]))
        return
    for index in range(size[0]):
        inner = [(offset + index * steps[0], steps[1:]) for offset, steps in (source, dest)]
        yield from _tiles(shape, part, size[1:], *inner)
