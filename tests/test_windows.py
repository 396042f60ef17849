"""Windows' own Python, under Wine, gives what this system's does."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import trainer
from tests.support.cases import ROOT, assert_plays, case, contents, runtime_of
from tests.support.environments import offline

pytestmark = pytest.mark.windows
INSTALLED = ROOT / ".venv" / "others" / "windows"
# Wine cannot pass on a failure and its message as `offline` wants them, so both are printed.
RUN_AND_REPORT = """
import json, subprocess, sys
done = subprocess.run([sys.executable, *sys.argv[1:]], capture_output=True, errors="replace")
print(json.dumps([done.returncode, done.stdout, done.stderr]))
"""


def on_z(path):
    """Wine shows this system's files as drive Z."""
    return "Z:" + str(Path(path).absolute()).replace("/", "\\")


def python(*arguments, exits=0):
    settings = {
        "WINEPREFIX": str(INSTALLED / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=",
        "PYTHONPATH": on_z(ROOT),
    }
    command = ["wine", INSTALLED / "python.exe", "-c", RUN_AND_REPORT, *arguments]
    code, out, err = json.loads(offline(*command, env=settings, input=""))
    assert code == exits and "Traceback" not in err, err
    return out + err


def windows(*arguments, exits=0):
    return python("-m", "ckptconv", *arguments, exits=exits)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("zero-stage3-frozen-tied", ["--to", "pt", "--dtype", "bfloat16"]),
        ("fsdp-dcp", ["--to", "safetensors"]),
        ("hf-sharded", []),
        ("torch-legacy", ["--to", "pt"]),
        ("rlhf-trl-ppo-deepspeed", []),
    ],
)
def test_the_same_bytes(cli, name, flags):
    windows("convert", on_z(case(name).source), r"deep\er\theirs", *flags)
    cli("convert", case(name).source, "ours", *flags)
    assert contents("deep/er/theirs") == contents("ours")
    assert os.listdir("deep/er") == ["theirs"]
    windows("diff", r".\ours", on_z("deep/er/theirs") + "\\")


def test_a_policy_is_extracted_and_acts_there():
    one = case("rllib-old-filter-2.10")
    windows("extract-policy", on_z(one.source), "policy")
    episodes = one.models["default_policy"]["episodes"]
    assert_plays(runtime_of("policy").load(), episodes)
    first = episodes[0][0]
    script = f"from policy.policy import load; print(load().act({first['obs']}).tolist())"
    assert json.loads(python("-c", script)) == pytest.approx(first["action"], abs=1e-4)


def test_force_replaces_an_output_and_never_the_input():
    trainer.write_weights("model/model.safetensors", 1)
    trainer.write_weights("other/model.safetensors", 2)
    assert "is the input" in windows("convert", "model", "MODEL", "--to", "pt", "--force", exits=2)
    windows("convert", "other", "model", "--to", "safetensors", "--force")
    assert trainer.value_in("model") == 2 and os.listdir("model") == ["model.safetensors"]
    for source in ("model", "other"):
        windows("convert", source, r"C:\model.pt", "--force")
    windows("diff", "C:/model.pt", "other")


def test_watch_keeps_a_copy_of_the_best():
    flags = ["--once", "--interval", "0.01", "--to", "safetensors", "--best", "eval_loss"]
    for step in (1, 2):
        trainer.save(step, loss=1 / step)
        windows("watch", on_z("run"), r"exports\of run", *flags, "--mode", "min")
    assert trainer.exported("exports/of run") == {"best": 2, "step-2": 2}


def test_names_that_ntfs_forbids_and_text_that_the_code_page_lacks():
    state = {"层.weight": torch.ones(2, 2), "层.bias": torch.ones(2)}
    torch.save({"aux": state, "main": state}, "two models.pt")
    windows("convert", "two models.pt", "out", "--to", "pt")
    assert sorted(os.listdir("out")) == ["_aux", "main"]
    assert 'convert "two models.pt"' in windows("inspect", "two models.pt", "--tensors")
    assert "allows no file" in windows("convert", "two models.pt", "a?b", "--to", "pt", exits=6)


def test_an_archive():
    shutil.make_archive("model", "gztar", case("hf-sharded").source)
    windows("diff", "model.tar.gz", on_z(case("hf-sharded").source))
