"""Against the live library."""

import os

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import ckptconv
from tests.support.cases import assert_close, described, runtime_of

ON_POLICY, OFF_POLICY = (
    {"n_steps": 16},
    {"learning_starts": 16, "batch_size": 8, "buffer_size": 100},
)


def trained(algorithm, env_id, normalized, policy="MlpPolicy", **policy_kwargs):
    env = DummyVecEnv([lambda: gymnasium.make(env_id)])
    env = VecNormalize(env, clip_obs=1.5) if normalized else env
    options = {"PPO": ON_POLICY | {"batch_size": 16}, "A2C": ON_POLICY}.get(algorithm, OFF_POLICY)
    model = getattr(sb3, algorithm)(
        policy,
        env,
        learning_rate=0.01,
        seed=0,
        policy_kwargs={"net_arch": [8, 8], **policy_kwargs},
        **options,
    )
    model.learn(32).save("model.zip")
    if normalized:
        env.save("vecnormalize.pkl")
    return model, env


@pytest.mark.parametrize(("algorithm", "env_id", "normalized", "options"), [
    ("PPO", "Pendulum-v1", True, {}),
    ("PPO", "FrozenLake-v1", False, {"activation_fn": torch.nn.ELU}),
    ("A2C", "CartPole-v1", True, {"net_arch": {"pi": [6], "vf": [5, 4]}}),
    ("SAC", "Pendulum-v1", True, {}),
    ("TD3", "Pendulum-v1", False, {"activation_fn": torch.nn.Tanh}),
    ("DQN", "CartPole-v1", True, {}),
])  # fmt: skip
def test_a_policy_acts_as_predict_does(algorithm, env_id, normalized, options):
    model, env = trained(algorithm, env_id, normalized, **options)
    assert described(ckptconv.load_state_dict("model.zip")) == described(model.policy.state_dict())
    report = ckptconv.extract_policy("model.zip", "policy", onnx=True, with_value=True)
    assert bool(report.warnings) == (
        algorithm == "TD3"
    )  # it cannot show that it was not normalized
    space = gymnasium.make(env_id).observation_space
    space.seed(0)
    observations = np.stack([space.sample() for _ in range(30)])
    seen = env.normalize_obs(observations) if normalized else observations
    actions, tensor = model.predict(seen, deterministic=True)[0], torch.as_tensor(seen)
    for backend in ("numpy", "torch", "onnx"):
        step = runtime_of("policy").load(backend=backend).step_batch(observations)
        assert_close(step.action, actions)
        with torch.no_grad():
            if algorithm in ("PPO", "A2C"):
                assert_close(step.value, model.policy.predict_values(tensor).numpy())
            elif algorithm != "DQN":
                assert_close(
                    step.value,
                    torch.cat(model.critic(tensor, model.actor._predict(tensor, True)), 1).numpy(),
                )


def test_lost_statistics_are_refused(cli):
    trained("A2C", "CartPole-v1", True)
    os.remove("vecnormalize.pkl")
    assert "VecNormalize" in cli("extract-policy", "model.zip", "policy", exits=3).err
