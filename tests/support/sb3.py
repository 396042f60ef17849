"""Small live models of Stable-Baselines3, and whether a policy folder acts as one of them does."""

import gymnasium
import numpy as np
import sb3_contrib
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.support.cases import assert_close, runtime_of

VECTOR = spaces.Box(-50, 50, (4,))
FORCE = spaces.Box(np.float32([-2, 0]), np.float32([1, 10]))
EPISODE_STEPS = 6


class Toy(gymnasium.Env):
    """Random observations from any space. `last` is the latest, before any wrapper has seen it."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)
        self.random = np.random.default_rng(0)

    def observe(self):
        self.last = self.observation_space.sample()
        actions = self.action_space
        if not isinstance(actions, spaces.Box):
            is_binary = isinstance(actions, spaces.MultiBinary)
            counts = (
                [2] * actions.n
                if is_binary
                else np.ravel(getattr(actions, "nvec", None) if actions.shape else actions.n)
            )
            self.mask = np.concatenate([self.random.permutation(n) < (n + 1) // 2 for n in counts])
        return self.last

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(np.sin(np.sum(action))), False, self.steps >= EPISODE_STEPS, {}

    def action_masks(self):
        return self.mask


def toy(observations=VECTOR, actions=FORCE):
    return DummyVecEnv([lambda: Toy(observations, actions)])


def build(name, env, policy="MlpPolicy", seed=0, settings=(), **policy_kwargs):
    algorithm = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
    if issubclass(algorithm, OffPolicyAlgorithm):
        quick = {"learning_starts": 12, "batch_size": 8, "buffer_size": 100, "train_freq": 4}
    elif name == "ARS":
        quick = {"n_delta": 2, "zero_policy": False}
    else:
        quick = {"n_steps": 16} | ({} if name == "A2C" else {"batch_size": 16})
        quick |= {"n_epochs": 1} if "PPO" in name else {}
    if policy != "LinearPolicy":
        policy_kwargs.setdefault("net_arch", [6])
    return algorithm(policy, env, seed=seed, policy_kwargs=policy_kwargs, **quick | dict(settings))


def live_episodes(model, env=None, count=2):
    """What the bare environment gave at each step, and what predict() did about it."""
    env = env or model.get_env()
    if normalizer := model.get_vec_normalize_env():
        normalizer.training = False
    bare = env.unwrapped.envs[0].unwrapped
    is_masked = isinstance(model, sb3_contrib.MaskablePPO)
    episodes = []
    for _ in range(count):
        seen, state, steps = env.reset(), None, []
        while len(steps) < EPISODE_STEPS:
            masks = {"action_masks": bare.mask} if is_masked else {}
            starts = np.array([not steps])
            actions, state = model.predict(seen, state, starts, deterministic=True, **masks)
            steps.append(
                {"obs": bare.last, "mask": masks.get("action_masks"), "action": actions[0]}
            )
            seen, *_ = env.step(actions)
        episodes.append(steps)
    return episodes


def assert_acts_as(folder, episodes, backends=("numpy",)):
    for backend in backends:
        policy = runtime_of(folder).load(backend=backend)
        for episode in episodes:
            policy.reset()
            for step in episode:
                assert_close(policy.act(step["obs"], mask=step["mask"]), step["action"])
