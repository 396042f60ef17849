"""The real client against a local server. It reads its settings at import, hence processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

import ckptconv
from tests.support import models, zero
from tests.support.cases import ROOT, case, contents
from tests.support.hub import READ_ONLY_TOKEN, TOKEN, Hub

RLHF = case("rlhf-trl-ppo-deepspeed").source


@pytest.fixture
def hub(tmp_path):
    server = Hub()

    def run(*arguments, token=TOKEN, exits=0):
        settings = {
            "HF_ENDPOINT": server.url,
            "HF_TOKEN": token,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
        }
        done = subprocess.run(
            [sys.executable, "-m", "ckptconv", *map(str, arguments)],
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        assert done.returncode == exits, done.stderr
        assert "secret" not in done.stdout + done.stderr and "Traceback" not in done.stderr
        return done

    server.run = run
    yield server
    server.shutdown()
    server.server_close()


def test_actor_and_critic_go_up_together_or_apart(hub):
    said = hub.run("convert", RLHF, "out", "--push", "me/ppo").stdout
    assert said.strip().endswith(f"{hub.url}/me/ppo/commit/{'c' * 40}")
    assert hub.files("me/ppo", "main") == contents("out")
    hub.run("push", "out", "me/ppo-{model}", "--public")
    assert hub.files("me/ppo-critic", "main") == contents("out/critic")
    assert hub.private == {"me/ppo": True, "me/ppo-actor": False, "me/ppo-critic": False}


def test_stale_weights_go_and_other_files_and_branches_stay(hub):
    old = {
        "pytorch_model.bin": b"1",
        "model-00001-of-00002.safetensors": b"2",
        "notes.md": b"3",
        "other/model.safetensors": b"4",
    }
    hub.branches["me/m", "main"] = dict(old)
    ckptconv.convert(case("hf-tied").source, "out")
    (commit,) = json.loads(hub.run("push", "out", "me/m", "--revision", "new", "--json").stdout)[
        "commits"
    ]
    assert commit["removed"] == list(old)[:2]
    assert hub.files("me/m", "new") == contents("out") | dict(list(old.items())[2:])
    assert hub.files("me/m", "main") == old


def test_gguf_goes_beside_the_model_that_is_there(hub):
    old = {"model.safetensors": b"1", "config.json": b"{}"}
    hub.branches["me/m", "main"] = dict(old)
    hub.run("convert", ROOT / "fixtures/chat/base", "out", "--to", "gguf", "--push", "me/m")
    assert hub.files("me/m", "main") == old | contents("out")


def test_a_failed_upload_keeps_the_output_and_can_be_run_again(hub):
    hub.refuse = {"/commit/": 429}
    assert (
        "rate limit"
        in hub.run(
            "extract-policy", case("rllib-old-filter-2.10").source, "out", "--push", "me/p", exits=6
        ).stderr
    )
    hub.refuse = {"/blob": 400}  # the weights are there already
    hub.run("push", "out", "me/p")
    assert hub.files("me/p", "main") == contents("out")


@pytest.mark.parametrize(
    ("token", "code", "cause"),
    [
        ("", 2, "needs a token"),
        ("hf_wrong_secret", 6, "not accepted"),
        (READ_ONLY_TOKEN, 6, "no permission"),
    ],
)
def test_trouble_with_the_token_is_said_plainly(hub, token, code, cause):
    assert (
        cause
        in hub.run(
            "convert", case("hf-tied").source, "out", "--push", "me/m", token=token, exits=code
        ).stderr
    )
    assert Path("out").exists() == bool(token)


def test_the_hub_as_a_source_and_a_base_reads_only_what_is_needed(hub):
    model = models.tiny(hidden_size=256, vocab_size=4000)
    model.save_pretrained("base")
    hub.branches["org/base", "main"] = hub.branches["org/base", "v2"] = contents("base")
    found = json.loads(hub.run("inspect", "hf://org/base@v2", "--json").stdout)
    assert found["models"]["model"]["parameters"] == model.num_parameters()
    zero.write("run", model.state_dict())
    assert (
        "match the weights of org/base"
        in hub.run("convert", "run", "out", "--base", "org/base", "--verbose").stdout
    )
    assert hub.sent < len(contents("base")["model.safetensors"]) / 50
    assert torch.equal(models.logits(models.loaded("out")), models.logits(model))
    card = ModelCard.load("out/README.md")
    assert (card.data.library_name, card.data.base_model) == ("transformers", "org/base")
    assert "| step | `1` |" in card.text and "deepspeed-zero3" in card.text
    hub.run("diff", "hf://org/base", "out")
    assert "not on the Hub" in hub.run("inspect", "hf://org/none", exits=2).stderr


def test_watch_pushes_each_export_once_and_again_after_a_failure(hub):
    zero.write("run", zero.random_weights((3, 3)))
    command = ["watch", "run", "exports", "--once", "--interval", 0.01, "--push", "me/run"]
    hub.refuse = {"/commit/": 403}
    assert "no permission" in hub.run(*command, exits=6).stderr
    hub.refuse = {}
    assert "pushed" in hub.run(*command).stdout
    assert (
        hub.files("me/run", "main")["step-1/model.safetensors"]
        == contents("exports/step-1")["model.safetensors"]
    )
    assert "pushed" not in hub.run(*command).stdout


def test_a_name_without_an_owner_and_a_url_with_models_in_it(hub):
    folder = case("hf-tied").source
    hub.branches["gpt2", "main"] = hub.branches["org/gpt2", "main"] = contents(folder)
    assert (
        "weights of gpt2" in hub.run("convert", folder, "out", "--base", "gpt2", "--verbose").stdout
    )
    assert ModelCard.load("out/README.md").data.base_model == "gpt2"
    hub.run("diff", "hf://models/org/gpt2", folder)
    said = hub.run("convert", folder, "other", "--base", "typo", exits=2).stderr
    assert "not on the Hub" in said and "no folder typo" in said


def test_the_rate_limit_is_waited_out(hub):
    hub.rate_limited = {"/commit/", "/resolve/"}
    hub.run("convert", case("hf-tied").source, "out", "--push", "me/m")
    hub.run("diff", "hf://me/m", "out")
    assert not hub.rate_limited


def test_a_push_keeps_the_repositorys_own_texts_and_leaves_no_stale_settings(hub):
    own = {"README.md": b"---\nlicense: mit\n---\nOurs.", "LICENSE": b"Ours."}
    stale = {"chat_template.jinja": b"{{ old }}", "generation_config.json": b"{}"}
    hub.branches["me/model", "main"] = own | stale
    ckptconv.convert(case("hf-tied").source, "out")
    Path("out/generation_config.json").unlink()
    sent = {name: file for name, file in contents("out").items() if name != "README.md"}
    Path("out/LICENSE").write_text("The base's.")
    Path("out/job.yaml").write_text("key: hunter2")
    (commit,) = json.loads(hub.run("push", "out", "me/model", "--json").stdout)["commits"]
    assert hub.files("me/model", "main") == own | sent
    assert set(commit["files"]) == set(sent) and set(commit["kept"]) == set(own)
    assert set(commit["removed"]) == set(stale) and commit["left_out"] == ["job.yaml"]


def test_the_record_of_a_watch_is_not_pushed(hub):
    zero.write("run", zero.random_weights((4, 3)))
    hub.run("watch", "run", "out", "--once", "--interval", 0.01)
    hub.run("push", "out", "me/steps")
    assert "step-1/model.safetensors" in hub.files("me/steps", "main")
    assert "watch.json" not in hub.files("me/steps", "main")
