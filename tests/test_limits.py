"""Small files that ask for a great deal. benchmarks/ times the same ones."""

from pathlib import Path

import pytest

from tests.support.bombs import BOMBS


@pytest.mark.parametrize("name", BOMBS)
def test_past_a_limit_is_refused(cli, name):
    BOMBS[name](Path("bomb"))
    assert "bomb is past a limit" in cli("convert", "bomb", "out.pt", exits=3).err
    assert not Path("out.pt").exists()
