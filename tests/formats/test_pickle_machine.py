import pickle
from collections import OrderedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptconv.errors import CkptconvError
from ckptconv.formats.pickle import machine
from ckptconv.formats.records import get_class_name, get_fields
from ckptconv.storage.sources import MemorySource

# A longer integer is kept out of hash tables, where it could be made to collide.
KEYS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False)
    | st.text()
)


def containers(items):
    return (
        st.lists(items)
        | st.lists(items).map(tuple)
        | st.dictionaries(KEYS, items)
        | st.dictionaries(KEYS, items).map(OrderedDict)
    )


DATA = st.recursive(
    KEYS | st.integers() | st.binary() | st.sets(KEYS) | st.frozensets(KEYS),
    containers,
    max_leaves=20,
)


def load(data):
    return machine.load(MemorySource(data, name="saved.pkl"))


@pytest.mark.parametrize("protocol", range(6))
@given(value=DATA)
def test_plain_data_is_what_the_standard_unpickler_gives(protocol, value):
    data = pickle.dumps(value, protocol)
    assert load(data) == pickle.loads(data)


@pytest.mark.parametrize("protocol", range(6))
def test_shared_and_circular_references_survive(protocol):
    ring = []
    ring.append((ring, ring))
    loaded = load(pickle.dumps(ring, protocol))
    assert loaded[0][0] is loaded[0][1] is loaded


def test_a_class_that_is_gone_becomes_a_record():
    loaded = load(b"\x80\x02cnowhere.at_all\nThing\n)\x81}X\x01\x00\x00\x00aK\x07sb.")
    assert (get_class_name(loaded), get_fields(loaded)) == ("Thing", {"a": 7})


@settings(max_examples=300)
@given(st.integers(0, 5), st.integers(0, 200), st.binary(max_size=3))
def test_a_garbled_pickle_loads_or_raises_our_error(protocol, position, garbage):
    data = pickle.dumps({"a": [1, 2.5, "x", b"y", {3}], "b": OrderedDict(c=(None, True))}, protocol)
    position %= len(data)
    with pytest.raises(CkptconvError, match="cut off"):
        load(data[:position])
    try:
        load(data[:position] + garbage + data[position + 1 :])
    except CkptconvError as error:
        assert error.exit_code in (3, 4) and "saved.pkl" in str(error)
