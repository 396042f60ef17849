"""What CI can prove of a policy: evaluate, diff --actions, --check, policy.py and --strict."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import VecNormalize

import ckptconv
from ckptconv.policy.runtime import policy as runtime
from tests.policy.folders import (
    CARTPOLE,
    FILTERED,
    LONE,
    MULTI_AGENT,
    RECURRENT,
    episodes_of,
    extract,
    with_activation,
)
from tests.support import sb3
from tests.support.cases import ROOT, assert_plays, case, contents
from tests.support.compiled import assert_plays_in_c

OF_1_0_0 = ROOT / "fixtures" / "released" / "1.0.0" / "policy"
EXPORTED = ROOT / "fixtures" / "made-by-1.0.0" / "trust"
OWN_ENVIRONMENT = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

print("importing")
gymnasium.register("Short-v0", CartPoleEnv, max_episode_steps=7)
"""


def record(episodes):
    Path("recorded.json").write_text(json.dumps({"episodes": episodes}))
    return "recorded.json"


def edit_manifest(old, new, folder="out"):
    manifest = Path(folder, "policy.json")
    assert old in manifest.read_text()
    manifest.write_text(manifest.read_text().replace(old, new))


def test_evaluate_gates_on_the_mean_return(cli):
    command = ["evaluate", case(CARTPOLE).source, "--env", "CartPole-v1", "--episodes", 2]
    assert "500 on average" in cli(*command, "--min-return", 500).out
    report = cli(*command, "--min-return", 501, "--json", exits=1).json
    assert not report["passed"] and report["played"]["returns"] == [500, 500]


def test_each_episode_is_that_of_its_seed(cli):
    played = ckptconv.evaluate(extract(FILTERED), env="Pendulum-v1", episodes=3, seed=5).played
    env, policy, total = gymnasium.make("Pendulum-v1"), runtime.load("out"), 0
    obs, _ = env.reset(seed=7)
    for _ in range(200):
        obs, reward, *_ = env.step(policy.act(obs))
        total += reward
    assert played.returns[2] == pytest.approx(total)
    assert cli("evaluate", "out", "--env", "Pendulum-v1", "--episodes", 3).out.count("█") == 3


def test_an_environment_of_ones_own_is_found_and_cannot_spoil_the_json(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_short_envs.py").write_text(OWN_ENVIRONMENT)
    report = cli("evaluate", extract(CARTPOLE), "--env", "my_short_envs:Short-v0", "--json").json
    assert report["played"]["lengths"] == [7] * 10


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "pass --env"),
        (["--env", "Nothing-v0"], "NameNotFound"),
        (["--env", "Pendulum-v1"], "takes Box"),
        (["--env", "Blackjack-v1"], "doesn't fit this environment"),
        (["--env", "CartPole-v1", "--episodes", "0"], "at least 1"),
        (["--replay", "out/policy.json"], "holds no episodes"),
        (["--replay", "out/policy.json", "--min-return", "1"], "needs --env"),
    ],
)
def test_evaluate_says_what_is_wrong(cli, flags, cause):
    assert cause in cli("evaluate", extract(CARTPOLE), *flags, exits=2).err


def test_a_replay_finds_the_first_step_that_differs(cli):
    episodes = json.loads(json.dumps(episodes_of(RECURRENT)))
    command = ["evaluate", extract(RECURRENT), "--replay", record(episodes)]
    assert "Acts as recorded" in cli(*command).out
    episodes[1][2]["action"] = (np.asarray(episodes[1][2]["action"]) + 1).tolist()
    record(episodes)
    replay = cli(*command, "--json", exits=1).json["replay"]
    assert (replay["wrong_steps"], replay["first_wrong"]["step"]) == (1, 2)
    del episodes[0][1]["reward"]
    record(episodes)
    assert "has no reward" in cli(*command, exits=2).err


def test_policies_with_the_same_tensors_that_act_differently(cli):
    both = with_activation("tanh"), with_activation("relu")
    first, *_ = cli("diff", *both, "--json", exits=1).json["differences"]
    assert (first["kind"], first["a"], first["b"]) == ("setting", '"tanh"', '"relu"')
    cli("diff", *both, "--tensors-only", "--strict")
    (difference,) = cli("diff", "--actions", *both, "--json", exits=1).json["differences"]
    assert difference["name"] == "action" and difference["elements"]


@pytest.mark.parametrize("name", [RECURRENT, MULTI_AGENT])
def test_a_folder_acts_as_its_checkpoint(cli, name):
    assert "Equal" in cli("diff", "--actions", case(name).source, extract(name), "--strict").out
    cli("diff", case(name).source, "out", "--strict")
    cli("diff", "out", case(name).source, "--strict")


def test_a_released_folder_acts_as_todays_and_gains_back_ends(cli):
    cli("diff", "--actions", OF_1_0_0, case(RECURRENT).source)
    cli("diff", case(RECURRENT).source, OF_1_0_0)
    cli("extract-policy", OF_1_0_0, "new", "--c", "--strict")
    assert_plays_in_c("new", episodes_of(RECURRENT))
    assert_plays(runtime.load("new", "onnx"), episodes_of(RECURRENT))
    for folder in (OF_1_0_0, "new"):
        cli("inspect", folder, "--check", "--strict")


def test_other_spaces_are_a_difference(cli):
    printed = cli("diff", "--actions", extract(CARTPOLE), case(FILTERED).source, exits=1).out
    assert "observation_space" in printed


def test_a_folder_made_again_is_the_one_that_its_checkpoint_gives(cli):
    cli("extract-policy", extract(RECURRENT, c=True), "again", "--onnx")
    ours, direct = contents("again"), contents(extract(RECURRENT, "direct", c=True, onnx=True))
    manifests = [json.loads(files.pop("policy.json")) for files in (ours, direct)]
    assert manifests[0] == manifests[1] and ours == direct


def test_check_notices_any_file_that_is_cut_off_or_lost(cli):
    extract(FILTERED, "sound", onnx=True, c=True)
    assert "numpy, torch, onnx, c" in cli("inspect", "sound", "--check", "--strict").out
    for name in set(os.listdir("sound")) - {"README.md"}:
        for harm in (lambda path: os.truncate(path, 100), os.remove):
            shutil.copytree("sound", "out", dirs_exist_ok=True)
            harm(Path("out", name))
            result = cli("inspect", "out", "--check", exits=None)
            assert result.code and name in result.err, (name, harm)


def test_check_runs_no_code_of_the_folder_and_allows_gits_line_ends(cli):
    runtime_file = Path(extract(FILTERED), "policy.py")
    runtime_file.write_bytes(runtime_file.read_bytes().replace(b"\n", b"\r\n"))
    cli("inspect", "out", "--check")
    runtime_file.write_text("open('ran', 'w')")
    assert "policy.py is not the file" in cli("inspect", "out", "--check", exits=1).err
    cli("diff", "--actions", "out", "out")
    assert not Path("ran").exists()


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="onnxruntime has no wheel for this Python")
def test_the_example_steps_show_an_edit_to_every_checker(cli):
    script = [sys.executable, Path(extract(FILTERED, onnx=True), "policy.py")]
    printed = subprocess.check_output(script, text=True)
    assert printed.splitlines() == [f"{name}: ok, 4 steps" for name in ("numpy", "torch", "onnx")]
    edit_manifest('"tanh"', '"relu"')
    edit_manifest('"torch", ', "")
    done = subprocess.run(script, capture_output=True, text=True)
    assert done.returncode == 1 and "numpy: FAILED" in done.stdout
    assert "no longer reproduces its example steps" in cli("inspect", "out", "--check", exits=1).err
    said = cli("extract-policy", "out", "again", exits=4).err
    assert "no longer reproduces its example steps" in said


def test_policy_pt2_is_loaded_only_under_trust(cli, monkeypatch):
    episodes = episodes_of("rllib-old-custom-episodes-2.10")
    with monkeypatch.context() as without_torch:
        without_torch.setitem(sys.modules, "torch", None)
        assert "was not run" in cli("inspect", EXPORTED, "--check").err
        assert "--trust" in cli("evaluate", EXPORTED, "--replay", record(episodes), exits=2).err
        assert "pass --trust" in cli("diff", "--actions", EXPORTED, EXPORTED, exits=2).err
        said = cli("extract-policy", EXPORTED, "in_c", "--c", exits=3).err
        assert "cannot be written for --c" in said
        cli("extract-policy", EXPORTED, "again")
    cli("evaluate", "again", "--replay", "recorded.json", "--trust")


def test_a_checkpoint_beside_a_policy_pt2_does_not_get_it_loaded(cli, monkeypatch):
    shutil.copytree(EXPORTED, "both/exported")
    shutil.copytree(case(FILTERED).source, "both/checkpoint")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pass --trust" in cli("diff", "--actions", "both", "both", exits=2).err


def places_in(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from places_in(item, (*path, key))


def test_no_edit_to_the_manifest_gives_a_traceback(cli):
    manifest = Path(extract(RECURRENT, onnx=True, c=True), "policy.json")
    sound = manifest.read_text()
    odd_values = st.sampled_from([None, -1, 10**12, "x", [], {}, [[]], 1.5])

    @settings(max_examples=40)
    @given(st.sampled_from(list(places_in(json.loads(sound)))), odd_values)
    def try_with(place, value):
        owner = spec = json.loads(sound)
        for key in place[:-1]:
            owner = owner[key]
        owner[place[-1]] = value
        manifest.write_text(json.dumps(spec))
        cli("inspect", "out", "--check", exits=None)
        cli("extract-policy", "out", "again", "--dry-run", exits=None)
        cli("diff", "out", "out", "--actions", exits=None)

    try_with()


def test_strict_publishes_nothing_at_a_warning(cli):
    spaces = [
        "--set",
        "observation_space=Box(-inf, inf, (4,))",
        "--set",
        "action_space=Discrete(2)",
    ]
    command = [
        "extract-policy",
        case(LONE).source,
        "out",
        *spaces,
        "--set",
        "fcnet_activation=tanh",
        "--set",
        "connectors=none",
    ]
    assert (
        "--set dueling has no effect"
        in cli(*command, "--set", "dueling=true", "--strict", exits=1).err
    )
    with pytest.raises(ckptconv.StrictError, match="has no effect"):
        ckptconv.convert(case(FILTERED).source, "out.pt", lora_alpha=2, strict=True)
    assert os.listdir() == []
    cli("convert", case(FILTERED).source, "out.pt", "--strict")


def test_a_strict_watch_skips_the_export(cli):
    command = ["watch", case("tune-pbt-2.10").source, "out", "--once", "--interval", 0.01, "--json"]
    command += ["--best", "episode_reward_mean", "--mode", "max", "--keep", 1, "--strict"]
    report = cli(*command, "--set", "dueling=true", exits=1).json
    assert not report["exported"] and set(report["failed"].values()) == {1}
    assert cli(*command, "--extract-policy").json["exported"]


def test_filters_that_clip_differently_act_differently(cli):
    env = VecNormalize(sb3.toy(gymnasium.spaces.Box(-np.inf, np.inf, (3,))))
    sb3.build("PPO", env).learn(16).save("model.zip")
    for limit in (5, 10):
        env.clip_obs = limit
        env.save("stats.pkl")
        cli("extract-policy", "model.zip", limit, "--set", "statistics=stats.pkl")
    cli("diff", "--actions", 5, 10, exits=1)


@pytest.mark.parametrize(
    ("attribute", "space"),
    [
        ("action_space", gymnasium.spaces.Discrete(2, start=-1)),
        ("observation_space", gymnasium.spaces.Text(4)),
    ],
)
def test_a_space_that_no_policy_has_is_refused(monkeypatch, attribute, space):
    env = gymnasium.make("CartPole-v1")
    setattr(env, attribute, space)
    monkeypatch.setattr(gymnasium, "make", lambda _: env)
    with pytest.raises(ckptconv.UsageError) as raised:
        ckptconv.evaluate(case(CARTPOLE).source, env="CartPole-v1", episodes=1)
    assert f"has the space {space}" in str(raised.value)


def test_an_environment_with_fewer_states_is_a_warning(cli):
    sb3.build("PPO", gymnasium.make("FrozenLake8x8-v1")).save("model.zip")
    assert "gives Discrete(16)" in cli("evaluate", "model.zip", "--env", "FrozenLake-v1").err


def test_a_model_that_neither_policy_is_gets_a_warning():
    source = case("rllib-old-filter-2.10").source
    (warning,) = ckptconv.diff(source, source, actions=True, model="typo").warnings
    assert "--model has no effect" in warning


def test_a_replaced_back_end_fails_every_gate(cli):
    source = case(CARTPOLE).source
    cli("extract-policy", source, "out", "--onnx")
    cli("extract-policy", case(FILTERED).source, "other", "--onnx")
    shutil.copytree("out", "whole")
    shutil.copy("other/policy.onnx", "out")
    for pair in [(source, "out"), ("whole", "out"), ("out", "whole")]:
        assert "policy.onnx" in cli("diff", *pair, exits=1).out
    cli("diff", "out", "out")
    assert "policy.onnx" in cli("diff", "--actions", source, "out", exits=4).err
    assert "policy.onnx" in cli("evaluate", "out", "--env", "CartPole-v1", exits=4).err


def test_the_runtime_above_several_policies_is_compared(cli):
    source = case(MULTI_AGENT).source
    cli("extract-policy", source, "out")
    Path("out/policy.py").write_text("load = None")
    found = cli("diff", source, "out", "--json", exits=1).json["differences"]
    assert [one["name"] for one in found] == ["policy.py"]
