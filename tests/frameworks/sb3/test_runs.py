"""The folders of CheckpointCallback, EvalCallback and the RL Zoo."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.vec_env import VecNormalize

import ckptconv
from tests.support import sb3
from tests.support.cases import assert_plays, case, described, runtime_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def train(algorithm="SAC", prefix="rl_model", evaluated=False):
    callbacks = [CheckpointCallback(48, "run", prefix, save_vecnormalize=True)]
    if evaluated:
        folders = {"best_model_save_path": "run", "log_path": "run"}
        env = VecNormalize(sb3.toy(), training=False)
        callbacks.append(EvalCallback(env, eval_freq=48, n_eval_episodes=2, verbose=0, **folders))
    return sb3.build(algorithm, VecNormalize(sb3.toy())).learn(144, callbacks)


def as_saved_at(step):
    env = VecNormalize.load(f"run/rl_model_vecnormalize_{step}_steps.pkl", sb3.toy())
    return stable_baselines3.SAC.load(f"run/rl_model_{step}_steps.zip", env)


@pytest.mark.parametrize(("flags", "step"), [([], 144), (["--iteration", 96], 96)])
def test_a_step_comes_with_its_own_statistics(cli, flags, step):
    train()
    assert cli("extract-policy", "run", "policy", *flags).err == ""
    sb3.assert_acts_as("policy", sb3.live_episodes(as_saved_at(step)))


def test_a_step_that_was_zipped_again_with_its_weights_first_is_still_the_last(cli):
    train()
    with zipfile.ZipFile(last := "run/rl_model_144_steps.zip") as saved:
        members = {name: saved.read(name) for name in ["policy.pth", *saved.namelist()]}
    with zipfile.ZipFile(last, "w") as again:  # uncompressed, so a torch file's header comes early
        for name, data in members.items():
            again.writestr(name, data)
    assert cli("extract-policy", "run", "policy").err == ""
    sb3.assert_acts_as("policy", sb3.live_episodes(as_saved_at(144)))


def test_a_last_zip_that_is_gone_is_noticed_by_its_statistics(cli):
    train()
    Path("run/rl_model_144_steps.zip").unlink()
    assert "training reached step 144" in cli("extract-policy", "run", "policy").err


def test_a_step_whose_statistics_are_gone_doesnt_take_anothers(cli):
    train()
    Path("run/rl_model_vecnormalize_96_steps.pkl").unlink()
    said = cli("extract-policy", "run", "policy", "--iteration", 96, exits=3).err
    assert "saved with another model" in said


def test_the_best_is_chosen_by_the_evaluations(cli):
    train(evaluated=True)
    log = np.load("run/evaluations.npz")
    rewards = log["results"].mean(axis=1)
    best = ["--best", "eval/mean_reward", "--mode", "max"]
    selected = cli("inspect", "run", "--json", *best).json["selected"]
    assert selected["training_iteration"] == log["timesteps"][rewards.argmax()]
    assert selected["value"] == pytest.approx(rewards.max())

    assert cli("extract-policy", "run", "policy", *best).err == ""
    sb3.assert_acts_as("policy", sb3.live_episodes(as_saved_at(selected["training_iteration"])))


def test_damaged_evaluations_are_named(cli):
    train(evaluated=True)
    Path("run/evaluations.npz").write_bytes(b"PK\x03\x04")
    assert "evaluations.npz cannot be read" in cli("inspect", "run").err


def test_two_prefixes_are_two_trials_and_a_file_can_still_be_named(cli):
    model = train(prefix="first")
    train("PPO", prefix="second")
    assert "--trial" in cli("convert", "run", "out.pt", exits=2).err
    cli("convert", "run", "out.pt", "--trial", "second")
    named = ckptconv.load_state_dict("run", model="first_144_steps.zip")
    assert described(named).keys() == model.policy.state_dict().keys()


def test_watch_waits_for_a_steps_statistics(cli):
    train()
    Path("run/rl_model_vecnormalize_144_steps.pkl").rename("later.dat")
    command = ["watch", "run", "out", "--once", "--interval", 0.01, "--extract-policy", "--json"]
    assert [export["step"] for export in cli(*command).json["exported"]] == [48, 96]
    Path("later.dat").rename("run/rl_model_vecnormalize_144_steps.pkl")
    assert [export["step"] for export in cli(*command).json["exported"]] == [144]


def test_the_zoos_folder_gives_its_final_model(cli):
    one = case("sb3-zoo")
    assert cli("extract-policy", one.source.parent, "policy").err == ""
    assert_plays(runtime_of("policy").load(), one.models["model"]["episodes"])


def test_the_zoos_config_gives_the_frames_and_names_the_wrappers(cli, copy_of):
    (config,) = copy_of("sb3-zoo").glob("*/*/*/config.yml")
    (config.parent / "vecnormalize.pkl").unlink()
    sb3.build("SAC", sb3.toy()).learn(16).save(config.parent.with_suffix(".zip"))
    config.write_text(
        "!!python/object/apply:collections.OrderedDict\n"
        "- - - env_wrapper\n    - - my.wrappers.Resize:\n          size: 3\n"
        "  - - frame_stack\n    - 2\n"
    )
    assert "behind Resize" in cli("extract-policy", config.parent.parent, "policy").err
    assert "(2,)" in runtime_of("policy").load().observation_space


@pytest.mark.parametrize("checkpoints", ["logs", "logs/checkpoints"])
def test_each_callback_may_have_a_folder_of_its_own(checkpoints):
    callbacks = [
        CheckpointCallback(16, checkpoints),
        EvalCallback(
            sb3.toy(),
            eval_freq=16,
            n_eval_episodes=1,
            best_model_save_path="logs/best_model",
            log_path="logs/results",
            verbose=0,
        ),
    ]
    sb3.build("PPO", sb3.toy()).learn(48, callbacks)
    ckptconv.convert("logs", "best.pt", best="eval/mean_reward", mode="max")
    assert ckptconv.diff("best.pt", "logs/best_model/best_model.zip").equal
    assert ckptconv.inspect("logs").selected.training_iteration == 48
