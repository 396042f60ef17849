import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckptconv
from tests.support import models, zero
from tests.support.cases import case, described

WEIGHTS = zero.random_weights((9, 5), (5,), (3, 3))
RANK = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def resave(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


@pytest.mark.parametrize("level", ["", "global_step1", "latest", f"global_step1/{RANK.format(1)}"])
def test_any_level_of_the_run_works(level):
    zero.write("run", WEIGHTS)
    assert described(ckptconv.load_state_dict(Path("run", level))) == described(WEIGHTS)


@pytest.mark.parametrize("latest", [None, b"global_step9\n", b"\xef\xbb\xbfglobal_step9\r\n"])
def test_latest_is_obeyed_and_else_the_highest_step(latest):
    for step in (9, 10):
        zero.write("run", WEIGHTS, step=step)
    Path("run/latest").write_bytes(latest) if latest else Path("run/latest").unlink()
    assert ckptconv.inspect("run").models["model"].step == (9 if latest else 10)


def test_missing_ranks_are_named(cli):
    tag = zero.write("run", WEIGHTS, world=4)
    for rank in (2, 3):
        (tag / RANK.format(rank)).unlink()
    said = cli("convert", "run", "out.pt", exits=5).err
    assert RANK.format(2) in said and RANK.format(3) in said
    assert not Path("out.pt").exists()


def test_a_stale_extra_rank_is_named(cli):
    tag, other = zero.write("run", WEIGHTS, world=1), zero.write("old", WEIGHTS, world=2)
    shutil.copy(other / RANK.format(1), tag)
    assert RANK.format(1) in cli("convert", "run", "out.pt", exits=4).err


def test_a_rank_from_another_step_is_refused(cli):
    tag, other = zero.write("run", WEIGHTS, world=3), zero.write("old", WEIGHTS, world=3, step=7)
    shutil.copy(other / RANK.format(1), tag)
    assert (
        f"step of run/global_step1/{RANK.format(1)}" in cli("convert", "run", "out.pt", exits=4).err
    )


def test_rank_0_copied_over_rank_1_is_refused(cli):
    tag = zero.write("run", WEIGHTS)
    shutil.copy(tag / RANK.format(0), tag / RANK.format(1))
    assert "is a copy of" in cli("convert", "run", "out.pt", exits=4).err


def test_without_optimizer_files_stage_2_gives_16_bit_weights_and_stage_3_nothing(cli):
    for stage in (2, 3):
        for path in zero.write(f"run{stage}", WEIGHTS, stage).glob("*optim*"):
            path.unlink()
    assert "not the fp32 master weights" in cli("convert", "run2", "out.pt").err
    assert described(torch.load("out.pt")) == described(
        {n: t.bfloat16() for n, t in WEIGHTS.items()}
    )
    assert "only place" in cli("convert", "run3", "other.pt", exits=5).err


def test_tensor_parallelism_that_is_not_recorded_is_refused(cli):
    tag = zero.write("run", WEIGHTS, stage=2, world=1, mp_world_size=2)
    for path in list(tag.iterdir()):
        torch.save(
            torch.load(path, weights_only=False), str(path).replace("mp_rank_00", "mp_rank_01")
        )
    assert "One rank alone is not the model" in cli("convert", "run", "out.pt", exits=3).err


def test_a_custom_object_in_client_state_is_passed_over():
    class Gone:
        def __reduce__(self):
            return shutil.rmtree, ("run",)

    zero.write("run", WEIGHTS, client=Gone())
    assert described(ckptconv.load_state_dict("run")) == described(WEIGHTS)


@pytest.mark.parametrize("stage", [2, 3])
def test_frozen_parameters_that_were_left_out_come_from_the_base(cli, stage):
    model = models.tiny()
    model.save_pretrained("base")
    trained = {name: t + 1 for name, t in model.state_dict().items() if "mlp" in name}
    placeholders = (
        {"module": dict.fromkeys(model.state_dict(), torch.empty(0))} if stage == 3 else {}
    )
    zero.write("run", trained, stage, frozen_param_shapes=None, **placeholders)
    refused = cli("convert", "run", "out.pt", exits=2)
    assert ("model.embed_tokens.weight" in refused.err) == (stage == 3)
    cli(*refused.suggestion("--base", BASE="base"))
    assert described(torch.load("out.pt")) == described(model.state_dict() | trained)
    assert "lacks them too" in cli(*refused.suggestion("--include"), "--force").out
    assert described(torch.load("out.pt")) == described(trained)


def test_placeholders_are_flagged_and_refused_with_the_way_out(cli):
    zero.write("checkpoint", WEIGHTS)
    torch.save(WEIGHTS | {"layer1.weight": torch.empty(0)}, "checkpoint/weights.pt")
    assert "empty placeholders (layer1.weight)" in cli("inspect", "checkpoint/weights.pt").err
    checked = cli("inspect", "checkpoint/weights.pt", "--check", exits=1)
    assert "empty placeholders (layer1.weight)" in checked.err
    assert (
        "checkpoint/global_step1" in cli("convert", "checkpoint/weights.pt", "out.pt", exits=3).err
    )


def test_the_older_layout_keeps_its_shapes_in_the_optimizer_file():
    tag = zero.write("run", WEIGHTS, stage=2)
    resave(tag / "mp_rank_00_model_states.pt", lambda state: state.pop("param_shapes"))
    for rank in range(2):
        resave(
            tag / RANK.format(rank),
            lambda state: state.update(param_shapes={n: t.shape for n, t in WEIGHTS.items()}),
        )
    assert described(ckptconv.load_state_dict("run")) == described(WEIGHTS)


def test_fp16_training_gives_its_master_weights():
    zero.write("run", WEIGHTS, stage=2, module={name: t.half() for name, t in WEIGHTS.items()})
    assert ckptconv.convert("run", "out.pt").warnings == []
    assert described(torch.load("out.pt")) == described(WEIGHTS)


def test_more_ranks_than_open_files():
    weights = zero.random_weights((300, 7), (200,))
    zero.write("run", weights, world=100)
    subprocess.run(
        [sys.executable, "-m", "ckptconv", "convert", "run", "out.pt"], check=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)),
    )  # fmt: skip
    assert described(torch.load("out.pt")) == described(weights)


def test_a_critic_that_was_never_saved_is_said_to_be(cli):
    source = case("rlhf-trl-ppo").source
    assert "never saved the critic" in cli("inspect", source).err
    assert (
        "never saved the critic"
        in cli("convert", source, "out.pt", "--model", "critic", exits=3).err
    )
    assert (
        "never saved the critic"
        in cli("extract-policy", source, "out", "--with-value", exits=3).err
    )
