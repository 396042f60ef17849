import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import ckptconv
from tests.support.cases import assert_close, case, runtime_of


def extracted(name, backend=None, seed=None, **options):
    ckptconv.extract_policy(case(name).source, name, force=True, **options)
    return runtime_of(name).load(backend=backend, seed=seed)


def steps_of(name):
    return next(iter(case(name).models.values()))["episodes"][0]


def test_the_trained_fixture_solves_cartpole_by_its_readme():
    extracted(name := "rllib-new-cartpole-solved-2.42")
    loop = Path(name, "README.md").read_text().split("```python")[1].split("```")[0]
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    env.reset(seed=0)
    exec(loop.replace("from policy import load", ""), {"env": env, "load": runtime_of(name).load})
    assert list(env.return_queue) == [500]


def test_it_imports_numpy_and_nothing_else():
    extracted(name := "rllib-old-lstm-2.20")
    script = "import sys, policy; policy.load().act([0] * 4); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=name, text=True).split()
    assert not {"ckptconv", "torch", "ray", "gymnasium", "safetensors", "onnxruntime"} & set(
        modules
    )


def test_it_holds_only_what_acting_needs():
    name = "rllib-new-ppo-cartpole-2.42"
    assert not any("vf" in key or "critic" in key for key in extracted(name).weights)
    assert "vf.net.mlp.0.weight" in extracted(name, with_value=True).weights


@pytest.mark.parametrize("obs", [[1, 2], np.zeros((2, 3)), {"a": 1}, "text", 5])
def test_a_wrong_observation_is_rejected_with_the_space(obs):
    with pytest.raises(ValueError, match=r"from Box\(\[-1, -1, -8\]"):
        extracted("rllib-old-filter-2.10").act(obs)


@pytest.mark.parametrize("obs", [-1, 7, 1.5])
def test_a_choice_that_does_not_exist_is_rejected(obs):
    with pytest.raises(ValueError, match=r"Discrete\(7\)"):
        extracted("rllib-new-dqn-plain-2.61").act(obs)


def test_sampling_follows_the_distribution_and_the_seed():
    name = "rllib-new-ppo-cartpole-2.42"
    step = steps_of(name)[0]
    first, again = [
        extracted(name, seed=1).act_batch([step["obs"]] * 20_000, explore=True) for _ in range(2)
    ]
    assert np.array_equal(first, again)
    assert first.mean() == pytest.approx(
        torch.tensor(step["dist_inputs"]).softmax(0)[1].item(), abs=0.015
    )


@pytest.mark.parametrize(
    ("name", "squash"), [("rllib-old-filter-2.10", torch.clone), ("rllib-old-sac-2.20", torch.tanh)]
)
def test_continuous_samples_are_distributed_as_torchs(name, squash):
    step, quantiles = steps_of(name)[0], [0.2, 0.5, 0.8]
    mean, log_std = torch.tensor(step["dist_inputs"])
    wanted = 2 * squash(
        torch.distributions.Normal(mean, log_std.exp()).icdf(torch.tensor(quantiles))
    ).clamp(-1, 1)
    actions = extracted(name, seed=0).act_batch([step["obs"]] * 40_000, explore=True)
    np.testing.assert_allclose(np.quantile(actions, quantiles), wanted, atol=0.06)


def test_one_environment_of_a_batch_can_be_reset():
    policy, steps = extracted(name := "rllib-new-ppo-lstm-2.33"), steps_of(name)
    policy.act_batch([steps[0]["obs"]] * 2)
    policy.reset(np.array([True, False]))
    got = policy.step_batch([steps[0]["obs"], steps[1]["obs"]])
    assert_close(got.dist_inputs, [steps[0]["dist_inputs"], steps[1]["dist_inputs"]])
    with pytest.raises(ValueError, match="reset"):
        policy.act(steps[0]["obs"])


def test_actions_are_inside_their_space():
    policy, box = extracted(name := "rllib-new-ppo-dict-actions-2.61", seed=0), gymnasium.spaces.Box
    aux = gymnasium.spaces.Tuple([gymnasium.spaces.MultiDiscrete([2, 3]), box(1, 2, (1,))])
    space = gymnasium.spaces.Dict(
        steer=box(np.float32([-5, 0]), np.float32([5, 1])),
        gear=gymnasium.spaces.Discrete(3),
        aux=aux,
    )
    assert all(
        space.contains(policy.act(steps_of(name)[0]["obs"], explore=bool(n))) for n in range(50)
    )


def test_the_torch_network_can_be_fine_tuned():
    policy, obs = (
        extracted(name := "rllib-new-ppo-cartpole-2.42", "torch"),
        steps_of(name)[0]["obs"],
    )
    assert (
        policy.network.state_dict().keys() <= case(name).models["default_policy"]["weights"].keys()
    )
    other, optimizer = 1 - policy.act(obs), torch.optim.SGD(policy.network.parameters(), 0.1)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            policy.network(torch.tensor([obs])), torch.tensor([other])
        ).backward()
        optimizer.step()
    assert policy.act(obs) == other


@pytest.mark.parametrize(("setting", "threads"), [("1", 1), (" 3,2", 3), ("", 0), ("9" * 12, 8)])
def test_onnx_has_the_threads_that_are_asked_for_and_they_sleep(monkeypatch, setting, threads):
    extracted(name := "rllib-old-lstm-2.20", onnx=True)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", spy := Mock(wraps=onnxruntime.InferenceSession)
    )
    runtime_of(name).load(backend="onnx").act([0] * 4)
    options = spy.call_args.args[1]
    assert options.intra_op_num_threads == threads
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_the_onnx_file_needs_nothing_else():
    extracted(name := "rllib-old-lstm-2.20", onnx=True)
    session = onnxruntime.InferenceSession(f"{name}/policy.onnx")
    dtypes = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    state = {
        p.name: np.zeros((1, *p.shape[1:]), dtypes[p.type])
        for p in session.get_inputs()
        if p.name.startswith("state.")
    }
    for step in steps_of(name):
        inputs = {"obs": np.float32([step["obs"]]), "reward": np.float32([step["reward"]]), **state}
        action, *following = session.run(["action", *(f"next_{key}" for key in state)], inputs)
        state = dict(zip(state, following, strict=True))
        assert action[0] == step["action"]


def test_each_policy_of_several_gets_a_sub_folder():
    ckptconv.extract_policy(case("rllib-old-multiagent-2.0").source, "team")
    assert runtime_of("team/scout").load().action_space == "Discrete(4)"
    assert runtime_of("team/pilot").load().action_space == "Box(0, 5, (2,), float32)"


def test_a_damaged_or_later_folder_is_refused():
    extracted(name := "rllib-old-filter-2.10")
    weights, spec = Path(name, "model.safetensors"), Path(name, "policy.json")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match="CRC-32"):
        runtime_of(name).load()
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="later format"):
        runtime_of(name).load()
