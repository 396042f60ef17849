"""ZeRO's partition arithmetic: from shapes and the ranks' vectors to whole parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ckptconv.core.tensor import Joined, Segment, Shape, Striped, Tensor


class LayoutError(Exception):
    """The vectors are not as long as the shapes imply."""


def from_flat_group(
    shapes: Mapping[str, Shape], pieces: Sequence[Tensor], gaps: Sequence[int] = ()
) -> dict[str, Tensor]:
    """Stages 1 and 2. A group is one vector, cut without regard to its parameters:

    | a a a a a . b b b c c c c . . . |    . is a gap for alignment, or the tail's padding
    |  rank 0   |  rank 1   | rank 2  |
    """
    vector, offset, tensors = Joined(pieces), 0, {}
    for index, (name, shape) in enumerate(shapes.items()):
        tensors[name] = Segment(vector, offset, shape)
        offset += math.prod(shape) + (gaps[index] if index < len(gaps) else 0)
    needed = offset - (gaps[len(shapes) - 1] if 0 < len(shapes) <= len(gaps) else 0)
    padding = (16 if any(gaps) else 2) * len(pieces)
    if not needed <= vector.numel < offset + padding:
        raise LayoutError(
            f"the ranks hold {vector.numel:,} values where the shapes need {needed:,}"
        )
    return dict(tensors)


def from_stripes(shapes: Mapping[str, Shape], vectors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Stage 3. Each parameter is padded and cut on its own, and a rank has a piece of each:

    rank 0 | a a | b | c c |
    rank 1 | a a | b | c c |
    rank 2 | a . | b | . . |
    """
    offset, tensors = 0, {}
    for name, shape in shapes.items():
        width = -(-math.prod(shape) // len(vectors))
        tensors[name] = Striped(shape, vectors, offset, width)
        offset += width
    for rank, vector in enumerate(vectors):
        if vector.numel != offset:
            raise LayoutError(
                f"rank {rank} holds {vector.numel:,} values where the shapes need {offset:,}"
            )
    return dict(tensors)
