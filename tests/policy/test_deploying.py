"""A policy folder where it is used: as a package, by many clients, on torch and in ONNX."""

import ast
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from ckptconv.policy.runtime import policy as runtime
from tests.policy.folders import CARTPOLE, FILTERED, MULTI_AGENT, RECURRENT, episodes_of, extract
from tests.support import sb3
from tests.support.cases import ROOT, assert_close, assert_plays, case
from tests.support.environments import offline, python_of


def printed_by(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()


def test_two_folders_are_two_packages_even_inside_a_wheel():
    with zipfile.ZipFile("both.whl", "w") as wheel:
        for file in Path(extract(FILTERED)).iterdir():
            wheel.write(file, f"pendulum/{file.name}")
    extract(CARTPOLE, "cart")
    code = """
import sys; sys.path.append("both.whl")
import cart, pendulum
print(cart.load().action_space, pendulum.load().action_space, sep="\\n")
"""
    assert printed_by(code) == ["Discrete(2)", "Box(-2, 2, (1,), float32)"]


@pytest.mark.parametrize("folder", ["walker", "deep/er", "my-policy", "json"])
def test_the_summary_shows_a_way_to_load_it_that_works(cli, folder):
    summary = cli("extract-policy", case(CARTPOLE).source, f"./{folder}").out
    lines = [line.strip() for line in summary.partition("Load it\n")[2].splitlines()]
    step = episodes_of(CARTPOLE)[0][0]
    code = "\n".join(["import json", f"obs = {step['obs']}", *lines, "print(action)"])
    isolated = code if folder != "json" else f"import sys; sys.path.pop(0)\n{code}"
    assert printed_by(isolated) == [str(step["action"])]


def test_a_team_loads_by_policy_id(cli):
    extract(MULTI_AGENT, "team")
    assert printed_by("import team; print(team.load('scout').action_space)") == ["Discrete(4)"]
    assert_plays(runtime.load("team", policy_id="pilot"), episodes_of(MULTI_AGENT, "pilot"))
    with pytest.raises(ValueError, match=r"policy_id of .*scout"):
        runtime.load("team")
    cli("extract-policy", case(MULTI_AGENT).source, "team", "--force")


def test_a_policy_named_policy_does_not_stand_in_for_its_team():
    Path(extract(MULTI_AGENT, "team"), "pilot").rename("team/policy")
    Path("team/policies.json").write_text('{"policies": {"policy": "policy", "scout": "scout"}}')
    code = "from team import load; print(load(policy_id='scout').action_space)"
    assert printed_by(code) == ["Discrete(4)"]


@pytest.mark.parametrize("backend", ["numpy", "torch", "onnx"])
def test_clients_that_take_turns_each_keep_their_own_state(backend):
    policy = runtime.load(extract(RECURRENT, onnx=True), backend)
    states = [None, policy.initial_state()]
    for steps in zip(*episodes_of(RECURRENT)[:2], strict=False):
        for client, recorded in enumerate(steps):
            step = policy.step(recorded["obs"], recorded["reward"], state=states[client])
            action, dist_inputs, _ = step
            assert_close([action, dist_inputs], [recorded["action"], recorded["dist_inputs"]])
            states[client] = step.state
    with pytest.raises(ValueError, match="a step's state"):
        policy.step(recorded["obs"], state={"h": 0})


def test_the_web_service_serves_two_clients_at_once():
    episodes = episodes_of(RECURRENT)[:2]
    Path("recorded.json").write_text(json.dumps({"episodes": episodes}))
    extract(RECURRENT)
    both = """
        mkfifo address
        "$0" "$1/serve.py" out 0 > address &
        trap "kill $!" EXIT
        read url < address
        "$0" "$1/clients.py" "$url" recorded.json
    """
    lines = offline("sh", "-ec", both, sys.executable, ROOT / "examples").splitlines()
    for line, episode in zip(lines, episodes, strict=True):
        assert_close(json.loads(line), [step["action"] for step in episode])


@pytest.mark.parametrize("backend", ["numpy", "torch", "onnx"])
def test_a_pickled_policy_carries_on_its_episode_without_its_folder(backend):
    policy = runtime.load(extract(RECURRENT, onnx=True), backend)
    Path("out").rename("gone")
    for step in episodes_of(RECURRENT)[0][:4]:
        policy = pickle.loads(pickle.dumps(policy))
        assert_close(policy.act(step["obs"], step["reward"]), step["action"])


def prefer_the_second_action(observations):
    return torch.tensor([[0.0, 1.0]]).expand(len(observations), 2)


def test_a_policy_whose_network_is_a_function_can_be_pickled():
    policy = runtime.load(extract(CARTPOLE), "torch", network=prefer_the_second_action)
    assert pickle.loads(pickle.dumps(policy)).act([0, 0, 0, 0]) == 1


def test_a_pickle_keeps_what_was_fine_tuned():
    policy = runtime.load(extract(CARTPOLE), "torch")
    for parameter in policy.network.parameters():
        parameter.data.zero_()
    assert not pickle.loads(pickle.dumps(policy)).step([1, 2, 3, 4]).dist_inputs.any()


def test_the_module_prints_its_layers_and_can_be_exported():
    module = runtime.load(extract(FILTERED), "torch").module
    assert "Linear from 3 to" in str(module) and "Tanh" in str(module)
    steps = episodes_of(FILTERED)[0]
    obs = torch.tensor([step["obs"] for step in steps])
    exported = torch.export.export(module, (obs[:2],), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert_close(exported.module()(obs).detach(), [step["action"] for step in steps])


def test_the_readme_names_layers_as_people_do():
    readme = Path(extract("rllib-old-lstm-2.20"), "README.md").read_text()
    assert "LSTM of 8" in readme and "sigmoid" not in readme.lower()
    assert "stretched from [-1, 1]" in Path(extract(FILTERED, "box"), "README.md").read_text()


def test_the_runtime_has_only_the_syntax_of_python_3_8():
    assert ast.parse(Path(runtime.__file__).read_text(), feature_version=(3, 8)).body


@pytest.mark.slow
@pytest.mark.parametrize("name", [FILTERED, RECURRENT, MULTI_AGENT, "rllib-old-vision-2.10"])
def test_it_runs_on_python_3_8_with_the_numpy_of_its_day(name):
    printed = subprocess.check_output([python_of("python38"), Path(extract(name), "policy.py")])
    assert b"numpy: ok" in printed


@pytest.mark.parametrize("name", [FILTERED, "rllib-new-ppo-layernorm-filter-2.61"])
def test_onnx_for_a_game_engine(name):
    model = onnx.load(Path(extract(name, onnx_opset=13, onnx_float32=True), "policy.onnx"))
    assert (model.opset_import[0].version, model.ir_version) == (13, 7)
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.input]}
    assert onnx.TensorProto.DOUBLE not in types | {array.data_type for array in graph.initializer}
    assert {entry.key for entry in model.metadata_props} >= {"observation_space", "source"}
    assert_plays(runtime.load("out", "onnx"), episodes_of(name))


def test_float32_is_refused_where_the_filter_needs_more(cli):
    env = VecNormalize(sb3.toy(spaces.Box(-np.inf, np.inf, (2,), np.float64)))
    model = sb3.build("PPO", env).learn(16)
    env.obs_rms.mean[:], env.obs_rms.var[:] = 1e9, 1
    model.policy.action_net.weight.data *= 100
    model.save("model.zip")
    env.save("vecnormalize.pkl")
    command = ["extract-policy", "model.zip", "out", "--set", "statistics=vecnormalize.pkl"]
    assert "example steps" in cli(*command, "--onnx-float32", exits=3).err
    cli(*command, "--onnx")


@pytest.mark.parametrize(("opset", "cause"), [(12, "must be at least 13"), (999, "999 is past")])
def test_an_opset_out_of_range_is_refused(cli, opset, cause):
    said = cli("extract-policy", case(FILTERED).source, "out", "--onnx-opset", opset, exits=2).err
    assert cause in said


def test_a_missing_reward_raises_where_it_is_used():
    policy, step = runtime.load(extract(RECURRENT)), episodes_of(RECURRENT)[0][0]
    with pytest.raises(ValueError, match="reward is NaN or None"):
        policy.act(step["obs"], None)
    assert_close(policy.act(step["obs"], step["reward"]), step["action"])


@pytest.mark.parametrize("finished", [[0, 0, 1], [0.0, 0.0, 1.0], [2], [False, False, True]])
def test_finished_episodes_as_a_mask_of_any_dtype(finished):
    policy, steps = runtime.load(extract(RECURRENT)), episodes_of(RECURRENT)[0]
    policy.act_batch([steps[0]["obs"]] * 3, steps[0]["reward"])
    policy.reset(np.array(finished))
    rows = [steps[1], steps[1], steps[0]]
    got = policy.step_batch([row["obs"] for row in rows], [row["reward"] for row in rows])
    assert_close(got.dist_inputs, [row["dist_inputs"] for row in rows])
