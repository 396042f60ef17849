"""A torch file that was saved without its tensors' data says so."""

from pathlib import Path

import pytest
import torch

from ckptconv.formats.document import Document
from ckptconv.storage.sources import Memory

STATE = {"a.weight": torch.ones(3, 4), "a.bias": torch.ones(3), "a.empty": torch.empty(0)}


def warnings_of(name):
    return Document(Memory(Path(name).read_bytes(), name)).warnings


def test_skip_data_is_named():
    with torch.serialization.skip_data():
        torch.save(STATE, "in.pt")
    assert not torch.load("in.pt")["a.weight"].any()
    (warning,) = warnings_of("in.pt")
    assert "in.pt" in warning and "skip_data" in warning and "probably all zeros" in warning


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "state",
    [STATE, {"a": torch.zeros(9)}, {"a": torch.empty(0)}, {"step": 3}],
    ids=["weights", "zeros", "empty", "no-tensors"],
)
def test_an_ordinary_save_has_no_warning(state, is_zip):
    torch.save(state, "in.pt", _use_new_zipfile_serialization=is_zip)
    assert warnings_of("in.pt") == ()


def test_a_save_with_checksums_switched_off_has_no_warning():
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(STATE, "in.pt")
    finally:
        torch.serialization.set_crc32_options(before)
    assert warnings_of("in.pt") == ()
