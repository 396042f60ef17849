"""Nothing that a checkpoint names is imported or called."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import zero
from tests.support.cases import case


class Trap:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("marker"),)


def with_a_trap_first(path):
    """The trap's result is popped, and the file's own pickle follows."""
    trap = f"cos\nmkdir\n(V{os.path.abspath('marker')}\ntR0".encode()
    path.write_bytes(path.read_bytes()[:2] + trap + path.read_bytes()[2:])


@pytest.mark.parametrize(
    "name", ["rllib-new-custom-module-2.42", "rllib-old-filter-2.10", "tune-pbt-2.10", "zero"]
)
def test_no_command_springs_a_trap(cli, copy_of, name):
    if name == "zero":
        zero.write("input", zero.random_weights((2, 2)), client_state=Trap())
        trapped, spring = (
            next(Path("input").rglob("*model_states.pt")),
            lambda path: torch.load(path, weights_only=False),
        )
    else:
        for trapped in copy_of(name).rglob("*.pkl"):
            with_a_trap_first(trapped)
        # Only as far as the trap, since what follows would import Ray.
        spring = lambda path: pickle.loads(path.read_bytes().partition(b"tR0")[0] + b"tR.")  # noqa: E731
    pick = ["--trial", "00001"] if name.startswith("tune") else []
    for command in (
        ["inspect", "input", "--check", "--tensors"],
        ["convert", "input", "a.pt"],
        ["convert", "input", "b"],
        ["extract-policy", "input", "c"],
        ["extract-policy", "input", "d", "--weights-only"],
        ["diff", "input", "a.pt"],
        ["watch", "input", "e", "--once", "--interval", 0.01],
        ["zero-to-fp32", "input", "f"],
        ["push", "input", "no such/repo"],
    ):
        cli(*command, *pick, exits=None)
    assert Path("a.pt").exists() and not Path("marker").exists()
    spring(trapped)
    assert Path("marker").exists()


@pytest.mark.parametrize(
    ("arguments", "also"),
    [
        (["convert", case("zero-hf-trainer").source, "out.pt"], {"numpy", "numkong", "rich"}),
        (["inspect", case("fsdp-verl").source], {"numpy", "numkong", "rich"}),
        (["extract-policy", case("rllib-new-sac-2.42").source, "out"], {"numkong"}),
    ],
)
def test_a_command_imports_no_framework_and_no_extra(arguments, also):
    script = (
        "import sys; from ckptconv.cli.main import run; assert not run(sys.argv[1:]);"
        " print(*sys.modules)"
    )
    modules = set(
        subprocess.check_output(
            [sys.executable, "-c", script, *arguments, "--quiet"], text=True
        ).split()
    )
    never = {
        "torch",
        "ray",
        "deepspeed",
        "transformers",
        "gymnasium",
        "onnx",
        "fsspec",
        "huggingface_hub",
        "ckptconv.trust",
    }
    assert not modules & (never | also)
