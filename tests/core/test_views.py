"""Any run of a lazy view holds what NumPy's view holds."""

from itertools import pairwise, product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ckptconv.core import views
from ckptconv.core.arrays import from_numpy

SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=3).map(tuple)


def assert_a_run_matches(data, tensor, array):
    start = data.draw(st.integers(0, array.size - 1))
    count = data.draw(st.integers(1, array.size - start))
    assert tensor.read(start, count, None) == array.ravel()[start : start + count].tobytes()


@given(SHAPES, st.data())
def test_strided(shape, data):
    strides = tuple(data.draw(st.sampled_from([0, 1, 2, 7, 9000])) for _ in shape)
    base = np.arange(3 + views.extent(shape, strides), dtype=np.int32)
    wanted = np.lib.stride_tricks.as_strided(base[3:], shape, [4 * stride for stride in strides])
    assert_a_run_matches(data, views.view(from_numpy(base), 3, shape, strides), wanted)


@given(SHAPES, st.data())
def test_tiled(shape, data):
    whole = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    cuts = [
        pairwise([0, *sorted(data.draw(st.lists(st.integers(0, n), max_size=2))), n]) for n in shape
    ]
    tiles = [
        views.Tile(
            tuple(low for low, _ in box), from_numpy(whole[tuple(slice(*ends) for ends in box)])
        )
        for box in product(*cuts)
    ]
    assert views.covers_exactly(shape, tiles)
    assert_a_run_matches(data, views.tiled(shape, tiles), whole)
    filled = [tile for tile in tiles if tile.tensor.numel]
    assert not views.covers_exactly(shape, filled[1:])
    assert not views.covers_exactly(shape, [*filled, filled[0]])
