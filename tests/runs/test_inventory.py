"""Everything that holds weights is accounted for, and can be chosen."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ckptconv
from tests.support import models
from tests.support.trainer import save, value_in, write_weights


def list_roles(source, **choice):
    return {item.path: item.role for item in ckptconv.inspect(source, **choice).inventory}


def value_of(source, **choice):
    return int(ckptconv.load_state_dict(source, **choice)["w"][0])


def test_each_file_of_weights_has_one_role(cli):
    save(10), save(20)
    write_weights("run/backup/model.safetensors", 20)
    write_weights("run/pretrained/model.safetensors", 7)
    parameter = torch.nn.Parameter(torch.ones(4))
    parameter.grad = torch.ones(4)
    optimizer = torch.optim.Adam([parameter])
    optimizer.step()
    torch.save(optimizer.state_dict(), "run/checkpoint-20/optimizer.pt")

    assert list_roles("run") == {
        "checkpoint-20": "part",
        "checkpoint-20/optimizer.pt": "training_state",
        "checkpoint-10": "save",
        "backup": "copy",
        "pretrained": "other_training",
    }
    assert "pretrained" in cli("inspect", "run").out
    assert [value_of("run", tag=path) for path in ("backup", "pretrained")] == [20, 7]


def test_a_copy_is_told_by_its_values_and_not_by_its_shapes():
    save(10), save(20)
    write_weights("run/model.safetensors", 20)
    (copy,) = [item for item in ckptconv.inspect("run", iteration=10).inventory if item.copy_of]
    assert (copy.path, copy.copy_of) == (".", "checkpoint-20")
    write_weights("run/model.safetensors", 25)
    assert list_roles("run", iteration=10)["."] == "save"


@pytest.mark.parametrize("tag", ["../other", "/other", "checkpoint-10/../../other"])
def test_a_tag_leads_nowhere_outside_the_source(cli, tag):
    save(10)
    write_weights("other/model.safetensors", 7)
    assert "For --tag it has" in cli("convert", "run", "out.pt", "--tag", tag, exits=2).err


def test_a_folder_above_runs_offers_each_of_them(cli):
    save(10, run="all/first"), save(30, run="all/second")
    refused = cli("convert", "all", "out", "--to", "safetensors", exits=3)
    cli(*refused.suggestion("second"))
    assert value_in("out") == 30


def test_a_folder_that_is_no_run_is_not_called_one(cli):
    for name in ("a", "b"):
        write_weights(f"saves/{name}.safetensors", 1)
    said = cli("convert", "saves", "out.pt", "--best", "loss", "--mode", "min", exits=2).err
    assert "run's folder" not in said
    assert "is no run of a kind" in cli("watch", "saves", "out", "--once", exits=3).err


def test_a_checkpoint_in_a_run_names_that_run(cli):
    save(10)
    said = cli("convert", "run/checkpoint-10", "out.pt", "--iteration", 5, exits=2).err
    assert "Pass the run's folder, run." in said


def test_a_final_model_in_a_sub_folder_is_asked_about(cli):
    state = save(20) / "trainer_state.json"
    state.write_text(json.dumps({"global_step": 20, "max_steps": 25}))
    write_weights("run/final/model.safetensors", 25)
    cli(*cli("convert", "run", "out", "--to", "safetensors", exits=2).suggestion("final"))
    assert value_in("out") == 25
    assert ckptconv.inspect("run").next[0] == "ckptconv inspect run --tag final"


def test_a_bin_that_differs_from_the_safetensors_is_asked_about(cli):
    model = models.tiny()
    model.save_pretrained("model")
    torch.save(model.state_dict(), "model/pytorch_model.bin")
    ckptconv.convert("model", "same")

    model.model.norm.weight.data += 1
    torch.save(model.state_dict(), "model/pytorch_model.bin")
    cli(*cli("convert", "model", "out", exits=2).suggestion("pytorch_model.bin"))
    torch.testing.assert_close(models.logits(models.loaded("out")), models.logits(model))


def test_modules_that_an_rllib_checkpoint_does_not_list_are_leftovers(copy_of):
    source = copy_of("rllib-old-impala-2.10")
    shutil.copytree(source / "policies/default_policy", source / "policies/earlier")
    report = ckptconv.inspect(source)
    assert list(report.models) == ["default_policy"]
    assert {item.role for item in report.inventory if "earlier" in item.path} == {"leftover"}
    assert ckptconv.load_state_dict(source, tag="policies/earlier")


def test_the_range_of_a_long_log_has_its_extremes():
    losses = [1.0] * 1000
    losses[333], losses[777] = 0.25, 4.0
    history = [{"step": step, "eval_loss": loss} for step, loss in enumerate(losses, start=1)]
    state = {"global_step": 1000, "log_history": history}
    Path(save(1000), "trainer_state.json").write_text(json.dumps(state))
    (trial,) = ckptconv.inspect("run").run.trials
    assert {value for _, value in trial.curve} == {0.25, 1.0, 4.0}
