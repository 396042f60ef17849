"""The torch files, one for each chunk, that lie end to end in a .distcp file."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

DATA = Path("saved/__0_0.distcp")


def flip_a_bit(position):
    data = bytearray(DATA.read_bytes())
    data[position] ^= 1
    DATA.write_bytes(data)


@pytest.mark.parametrize("damaged", [0, 1, 2])
def test_each_of_some_equal_chunks_is_checked(cli, damaged):
    """They are long enough to take several reads, whose CRCs have to be joined."""
    weight = torch.arange(1_500_000.0)
    dcp.save({name: weight.clone() for name in "abc"}, checkpoint_id="saved")
    flip_a_bit(damaged * weight.nbytes + weight.nbytes // 2)
    assert "CRC-32" in cli("convert", "saved", "out.safetensors", exits=4).err
    assert "CRC-32" in cli("inspect", "saved", "--check", exits=1).err
