import shutil
import sys
from pathlib import Path

import pytest

import ckptconv
from tests.support import zero
from tests.support.cases import ROOT, contents
from tests.support.environments import offline


@pytest.mark.slow
def test_two_nodes_write_the_local_engines_bytes_even_when_a_worker_is_killed():
    zero.write("run", zero.random_weights(*[(3000, 3000)] * 6), world=3, adam=False)
    shutil.copytree("run", "damaged")
    with open("damaged/global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt", "r+b") as file:
        file.seek(30_000_000)
        file.write(b"flip")
    offline(sys.executable, Path(__file__).with_name("two_nodes.py"), env={"PYTHONPATH": str(ROOT)})
    ckptconv.convert("run", "local", max_shard_size="40MB")
    for folder in ("by_flag", "after_a_kill", "from_a_bucket"):
        assert contents(folder) == contents("local"), folder
    assert not list(Path().glob("*never*"))
