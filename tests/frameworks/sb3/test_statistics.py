"""A zip gets the VecNormalize that it was trained with, or a refusal."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from tests.support import sb3

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
each_kind = pytest.mark.parametrize("algorithm", ["PPO", "SAC"])


def trained(algorithm, zip_path, statistics=None, steps=32, seed=0, observations=sb3.VECTOR):
    """Normalized, if there is a path for the statistics."""
    env = sb3.toy(observations)
    observations.seed(seed)
    model = sb3.build(algorithm, VecNormalize(env) if statistics else env, seed=seed).learn(steps)
    save(model, zip_path, statistics)
    return model


def save(model, zip_path, statistics):
    for path in filter(None, [zip_path, statistics]):
        Path(path).parent.mkdir(exist_ok=True)
    if zip_path:
        model.save(zip_path)
    if statistics:
        model.get_vec_normalize_env().save(statistics)


def assert_paired(cli, model, zip_path, *flags):
    assert cli("extract-policy", zip_path, "policy", *flags).err == ""
    sb3.assert_acts_as("policy", sb3.live_episodes(model))


def refusal(cli, zip_path):
    said = cli("extract-policy", zip_path, "policy", exits=3).err
    assert "--set statistics=" in said
    return said


@each_kind
@pytest.mark.parametrize("statistics", ["run/env.pkl", "run/stats/a.pkl", "vec_normalize.pkl"])
def test_they_are_found_beside_below_or_above_whatever_their_name(cli, algorithm, statistics):
    Path("run").mkdir()
    assert_paired(cli, trained(algorithm, "run/model.zip", statistics), "run/model.zip")


@each_kind
def test_of_two_runs_of_one_length_each_gets_its_own(cli, algorithm):
    trained(algorithm, "run_10.zip", "run_10_vecnormalize.pkl", seed=1)
    assert_paired(cli, trained(algorithm, "run_1.zip", "run_1_stats.pkl"), "run_1.zip")


def test_of_several_saves_the_count_decides(cli):
    model = trained("PPO", None, "early.pkl")
    save(model.learn(32, reset_num_timesteps=False), "model.zip", "middle.pkl")
    episodes = sb3.live_episodes(model)
    model.get_vec_normalize_env().training = True
    save(model.learn(32, reset_num_timesteps=False), None, "late.pkl")
    assert cli("extract-policy", "model.zip", "policy").err == ""
    sb3.assert_acts_as("policy", episodes)


@each_kind
@pytest.mark.parametrize("theirs", ["other_stats.pkl", "vecnormalize.pkl"])
def test_a_model_that_had_none_doesnt_take_its_neighbours(cli, algorithm, theirs):
    trained("PPO", "other.zip", theirs, steps=64)
    model = trained(algorithm, "model.zip", observations=spaces.Box(-50, 50, (4,), np.float64))
    cli("extract-policy", "model.zip", "policy")
    sb3.assert_acts_as("policy", sb3.live_episodes(model))


@pytest.mark.parametrize("theirs", ["other_stats.pkl", "vecnormalize.pkl"])
def test_a_model_that_has_lost_its_own_doesnt_take_its_neighbours(cli, theirs):
    trained("PPO", "other.zip", theirs, steps=64)
    model = trained("PPO", "model.zip", "far/lost.pkl")
    shutil.move("far/lost.pkl", "far/lost.dat")
    assert theirs in refusal(cli, "model.zip")
    assert_paired(cli, model, "model.zip", "--set", "statistics=far/lost.dat")


def test_an_off_policy_model_shows_it_by_an_observation_outside_its_space(cli):
    trained("SAC", "model.zip", "lost.pkl", observations=spaces.Box(100, 101, (3,)))
    Path("lost.pkl").unlink()
    assert "it was trained with VecNormalize" in refusal(cli, "model.zip")
    assert cli("extract-policy", "model.zip", "policy", "--set", "statistics=none").err == ""


@pytest.mark.parametrize("statistics", [None, "far/away/lost.pkl"])
def test_an_off_policy_model_that_cannot_show_it_is_asked_about(cli, statistics):
    Path("far").mkdir()
    model = trained("SAC", "model.zip", statistics)
    refused = cli("extract-policy", "model.zip", "policy", "--c", exits=3)
    if statistics:
        cli(*refused.suggestion("PATH", PATH=statistics))
    else:
        cli(*refused.suggestion("none"))
    sb3.assert_acts_as("policy", sb3.live_episodes(model))
    assert Path("policy/policy.c").exists()


def test_where_nothing_decides_the_command_that_is_offered_works(cli):
    model = trained("PPO", "model.zip", "a.pkl")
    for one, name in ((model, "a.pkl"), (trained("PPO", None, "b.pkl", seed=1), "b.pkl")):
        sb3.live_episodes(one)  # so that neither ends on the zip's last observation
        save(one, None, name)
    command = cli("extract-policy", "model.zip", "policy", exits=3).suggestion(".pkl")
    assert_paired(cli, model, "model.zip", *command[3:])


def test_statistics_from_earlier_or_later_are_refused(cli):
    model = trained("PPO", "early.zip", "vecnormalize.pkl")
    save(model.learn(32, reset_num_timesteps=False), "late.zip", None)
    Path("early.zip").rename("early.old")
    assert "not saved together" in refusal(cli, "late.zip")

    Path("late.zip").unlink()
    Path("early.old").rename("early.zip")
    save(model, None, "vecnormalize.pkl")
    assert "not saved together" in refusal(cli, "early.zip")


def test_statistics_of_one_frame_show_that_frames_were_stacked(cli):
    model = sb3.build("PPO", VecFrameStack(VecNormalize(sb3.toy()), 3)).learn(16)
    save(model, "model.zip", "vecnormalize.pkl")
    assert_paired(cli, model, "model.zip")


def test_statistics_of_another_space_are_never_used(cli):
    trained("PPO", None, "other.pkl", observations=spaces.Box(-1, 1, (4,)))
    trained("PPO", "model.zip", "lost.pkl")
    Path("lost.pkl").unlink()
    assert "it was trained with VecNormalize" in refusal(cli, "model.zip")
    flags = ["--set", "statistics=other.pkl"]
    assert "Box(-1, 1" in cli("extract-policy", "model.zip", "policy", *flags, exits=2).err


@pytest.mark.parametrize(("kept", "reason"), [(0, "empty"), (10, "damaged"), (300, "damaged")])
def test_a_file_that_was_cut_off_is_named(cli, kept, reason):
    trained("SAC", "model.zip", "vecnormalize.pkl")
    Path("vecnormalize.pkl").write_bytes(Path("vecnormalize.pkl").read_bytes()[:kept])
    said = cli("extract-policy", "model.zip", "policy", exits=4).err
    assert f"vecnormalize.pkl is {reason}" in said
    assert not Path("policy").exists()


def test_a_damaged_pickle_of_any_name_is_mentioned(cli):
    trained("PPO", "model.zip", "stats.pkl")
    Path("stats.pkl").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "stats.pkl: damaged" in cli("extract-policy", "model.zip", "policy", exits=3).err


def test_statistics_that_are_not_finite_are_refused_and_unsound(cli):
    model = trained("PPO", None, "vecnormalize.pkl")
    model.get_vec_normalize_env().obs_rms.mean[0] = np.nan
    save(model, "model.zip", "vecnormalize.pkl")
    assert "NaN" in cli("extract-policy", "model.zip", "policy", exits=4).err
    assert "hold NaN" in cli("inspect", "model.zip", "--check", exits=1).err


@each_kind
def test_training_that_goes_on_with_its_steps_reset_gets_its_own(cli, algorithm):
    model = trained(algorithm, "first.zip", "a.pkl")
    save(model.learn(32), "second.zip", "b.pkl")
    assert_paired(cli, model, "second.zip")
    Path("b.pkl").unlink()
    Path("first.zip").unlink()
    assert "a.pkl" in refusal(cli, "second.zip")


@each_kind
@pytest.mark.parametrize("normalizes", [True, False])
def test_another_trainings_of_the_same_length_are_refused(cli, algorithm, normalizes):
    far_from_zero = spaces.Box(100, 101, (3,))
    trained(algorithm, "model.zip", "vecnormalize.pkl", observations=far_from_zero)
    env = VecNormalize(sb3.toy(far_from_zero), norm_obs=normalizes)
    far_from_zero.seed(1)
    save(sb3.build(algorithm, env, seed=1).learn(32), None, "vecnormalize.pkl")
    assert "vecnormalize.pkl" in refusal(cli, "model.zip")


def test_a_callbacks_file_that_an_earlier_training_left_is_refused(cli):
    for steps, saves_statistics in ((48, True), (16, False)):
        callback = CheckpointCallback(16, "logs", save_vecnormalize=saves_statistics)
        sb3.build("PPO", VecNormalize(sb3.toy())).learn(steps, callback)
    assert "not saved together" in refusal(cli, "logs/rl_model_16_steps.zip")
    assert "rl_model_16_steps.zip cannot be extracted" in refusal(cli, "logs")


def test_frozen_statistics_that_were_used_afterwards_are_still_right(cli):
    model = trained("PPO", "model.zip", "vecnormalize.pkl")
    sb3.live_episodes(model)
    save(model, None, "vecnormalize.pkl")
    assert_paired(cli, model, "model.zip")


def test_a_stack_of_integers_truncates_what_was_normalized(cli):
    env = VecFrameStack(VecNormalize(sb3.toy(spaces.Box(-9, 9, (3,), np.int8))), 3)
    model = sb3.build("PPO", env).learn(16)
    save(model, "model.zip", "vecnormalize.pkl")
    assert_paired(cli, model, "model.zip")


@each_kind
def test_a_zip_that_was_saved_again_keeps_its_own_statistics(cli, algorithm):
    model = trained(algorithm, "model.zip", "vecnormalize.pkl")
    type(model).load("model.zip", model.get_env()).save("model.zip")
    assert_paired(cli, model, "model.zip")


def test_a_count_alone_doesnt_pair_an_off_policy_zip_that_was_saved_again(cli):
    model = trained("SAC", "model.zip")
    type(model).load("model.zip", model.get_env()).save("model.zip")
    trained("SAC", None, "vecnormalize.pkl", seed=1)
    assert "saved again" in refusal(cli, "model.zip")


@each_kind
def test_a_model_that_was_only_given_trained_parameters_is_asked_about(cli, algorithm):
    trained(algorithm, "trained.zip", "stats.pkl", steps=64)
    model = sb3.build(algorithm, VecNormalize(sb3.toy()))
    model.set_parameters("trained.zip")
    Path("far/away").mkdir(parents=True)
    model.save("far/away/model.zip")
    assert "doesn't show whether training used VecNormalize" in refusal(cli, "far/away/model.zip")


def test_a_cut_off_zip_in_a_run_is_named(cli):
    sb3.build("PPO", sb3.toy()).learn(32, CheckpointCallback(16, "logs")).save("logs/final.zip")
    Path("logs/final.zip").write_bytes(Path("logs/final.zip").read_bytes()[:5000])
    assert "final.zip is damaged" in cli("extract-policy", "logs", "out", exits=4).err
    assert "final.zip is damaged" in cli("extract-policy", "logs", "out", "--iteration", 32).err
