import json
import os
import shlex
import shutil
import sys
import tempfile
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType

import pytest
from hypothesis import HealthCheck, settings

from ckptconv.cli.main import run
from tests.support.cases import case

# No test may reach a real service, or a cloud's metadata address.
os.environ.update(HF_HUB_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true", OMP_NUM_THREADS="1")
os.environ["SB3_LOGDIR"] = tempfile.gettempdir()  # or each model leaves an empty folder there
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
settings.load_profile("seeded")


class _SkippingModule(ModuleType):
    """Stands in for a missing package, and skips each test that comes to use it."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        pytest.skip(f"{self.__name__} has no wheel for this Python")


if sys.version_info >= (3, 15) and not find_spec("onnxruntime"):
    sys.modules["onnxruntime"] = module_from_spec(ModuleSpec("onnxruntime", None))
    sys.modules["onnxruntime"].__class__ = _SkippingModule


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def suggestions(self, word="", **true_values):
        """The arguments of each suggested command that has `word`, with true values put in."""
        lines = [line for line in self.err.splitlines() if line.startswith("  ckptconv ")]
        assert self.err.splitlines()[-1] in lines, f"it ends with no command: {self.err}"
        commands = [shlex.split(line)[1:] for line in lines if word in line]
        for placeholder, value in true_values.items():
            assert all(placeholder in " ".join(words) for words in commands), self.err
            commands = [[w.replace(placeholder, str(value)) for w in words] for words in commands]
        return commands

    def suggestion(self, word="", **true_values):
        commands = self.suggestions(word, **true_values)
        assert len(commands) == 1, self.err
        return commands[0]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Runs a command line, and checks its exit code and that a failure says `error:`."""

    def call(*arguments, exits=0):
        capsys.readouterr()
        result = Result(run([str(argument) for argument in arguments]), *capsys.readouterr())
        assert exits is None or result.code == exits, result.err
        may_fail_either_way = arguments[0] == "watch" or "--strict" in arguments
        assert ("error: " in result.err) == (result.code > 1) or may_fail_either_way
        return result

    return call


@pytest.fixture
def copy_of(tmp_path):
    """A case's input, to change at will."""
    return lambda name, to="input": shutil.copytree(case(name).folder / "input", tmp_path / to)
