"""Plays CartPole with an extracted policy:  python examples/cartpole.py POLICY_FOLDER"""

import sys

import gymnasium

sys.path.insert(0, sys.argv[1])
from policy import load

env, policy = gymnasium.make("CartPole-v1"), load()
obs, _ = env.reset(seed=0)
policy.reset()
total, done = 0.0, False
while not done:
    obs, reward, terminated, truncated, _ = env.step(policy.act(obs))
    total, done = total + reward, terminated or truncated
print(f"CartPole return: {total:.0f} of 500")
