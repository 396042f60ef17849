"""With the lowest version of each dependency, the results are those of the newest."""

import os
import pty
import subprocess
from pathlib import Path

import pytest
import s3fs

from tests.support import language_models as lm
from tests.support.cases import ROOT, assert_plays, case, contents, runtime_of
from tests.support.environments import python_of
from tests.support.hub import TOKEN, Hub
from tests.support.s3 import S3

pytestmark = pytest.mark.slow
RLHF = case("rlhf-trl-ppo-deepspeed").source


def lowest(*arguments, settings=(), stdout=subprocess.PIPE):
    done = subprocess.run(
        [python_of("lowest"), "-m", "ckptconv", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **dict(settings)},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("flags", [[], ["--dtype", "bfloat16"], ["--to", "pt"]])
def test_converting(cli, flags):
    lowest("convert", RLHF, "theirs", *flags)
    cli("convert", RLHF, "ours", *flags)
    assert contents("theirs") == contents("ours")
    lowest("inspect", "theirs", "--check")


@pytest.mark.parametrize("name", ["rllib-old-msgpack-2.10", "rllib-new-ppo-lstm-prev-2.42"])
def test_a_policy(name):
    lowest("extract-policy", case(name).source, "policy", "--onnx")
    (answer,) = case(name).models.values()
    assert_plays(runtime_of("policy").load(backend="onnx"), answer["episodes"])


def test_gguf(cli):
    lm.saved("mistral")
    for _ in range(2):  # from tokenizer.json, and then from tokenizer.model
        lowest("convert", "model", "theirs.gguf", "--dtype", "q8_0", "--force")
        cli("convert", "model", "ours.gguf", "--dtype", "q8_0", "--force")
        assert contents("theirs.gguf") == contents("ours.gguf")
        Path("model/tokenizer.json").unlink(missing_ok=True)
        Path("model/tokenizer.model").write_bytes(lm.sentencepiece_model())


def test_a_terminal():
    reader, terminal = pty.openpty()
    lowest("inspect", case("hf-tied").source, "--tensors", stdout=terminal)
    assert b"parameters" in os.read(reader, 1 << 16)


def test_the_hub(tmp_path):
    hub = Hub()
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": TOKEN,
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
    }
    lowest("convert", RLHF, "out", "--push", "me/ppo", settings=settings)
    assert hub.files("me/ppo", "main") == contents("out")
    lowest("diff", "hf://me/ppo/actor", "out/actor", settings=settings)
    hub.shutdown()


@pytest.mark.parametrize("for_s3fs", [{}, {"FSSPEC_S3_REQUESTER_PAYS": "1"}])
def test_a_bucket(monkeypatch, for_s3fs):
    server = S3()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem(skip_instance_cache=True).makedirs("lowest", exist_ok=True)
    lowest("convert", RLHF, "s3://lowest/out", "--force", settings=for_s3fs)
    lowest("diff", RLHF, "s3://lowest/out", settings=for_s3fs)
    server.server.shutdown()
