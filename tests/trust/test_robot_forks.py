"""--code for a fork of a robot library. Each class here computes what its fixture's did."""

from pathlib import Path

import pytest

from tests.frameworks.test_robots import edit_checkpoint, edit_text, episodes_of
from tests.support.cases import assert_plays, case, runtime_of
from tests.support.compiled import assert_plays_in_c

HEADER = """
import torch
from torch import nn

def make_mlp(sizes, activates_last=False):
    layers = [part for a, b in zip(sizes, sizes[1:]) for part in (nn.Linear(a, b), nn.ELU())]
    return nn.Sequential(*(layers if activates_last else layers[:-1]))

class Normalizer(nn.Module):
    def __init__(self, size):
        super().__init__()
        for name in ("_mean", "_var", "_std"):
            self.register_buffer(name, torch.ones(1, size))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        return (x - self._mean) / (self._std + 0.01)

class Memory(nn.Module):
    def __init__(self, size, hidden, layers):
        super().__init__()
        self.rnn, self.hidden_states = nn.LSTM(size, hidden, layers), None

    def forward(self, x):
        out, self.hidden_states = self.rnn(x.unsqueeze(0), self.hidden_states)
        return out.squeeze(0)
"""
RSL_RL_2 = """
class Fork(nn.Module):
    def __init__(self, num_actor_obs, num_critic_obs, num_actions, actor_hidden_dims, **others):
        super().__init__()
        self.actor = make_mlp([num_actor_obs, *actor_hidden_dims, num_actions])

    def act_inference(self, obs):
        return self.actor(obs)
"""
RSL_RL_3 = """
class Fork(nn.Module):
    def __init__(
        self, obs, obs_groups, num_actions, actor_hidden_dims, rnn_hidden_dim, rnn_num_layers
    ):
        super().__init__()
        self.groups = obs_groups["policy"]
        size = sum(obs[group].shape[-1] for group in self.groups)
        self.memory_a = Memory(size, rnn_hidden_dim, rnn_num_layers)
        self.actor = make_mlp([rnn_hidden_dim, *actor_hidden_dims, num_actions])
        self.actor_obs_normalizer = Normalizer(size)

    def act_inference(self, obs):
        joined = torch.cat([obs[group] for group in self.groups], dim=-1)
        return self.actor(self.memory_a(self.actor_obs_normalizer(joined)))
"""
SKRL = """
class Fork(nn.Module):
    def __init__(self, observation_space, action_space, device):
        super().__init__()
        self.body = make_mlp([observation_space.shape[0], 12, 8], activates_last=True)
        self.policy_layer, self.value_layer = nn.Linear(8, action_space.shape[0]), nn.Linear(8, 1)
        self.log_std_parameter = nn.Parameter(torch.zeros(action_space.shape[0]))

    def compute(self, inputs, role):
        return self.policy_layer(self.body(inputs["states"])), self.log_std_parameter, {}
"""
RL_GAMES = """
class Fork(nn.Module):
    def __init__(self, obs_dim, num_actions):
        super().__init__()
        self.actor_mlp = make_mlp([obs_dim, 12, 8], activates_last=True)
        self.mu, self.value = nn.Linear(8, num_actions), nn.Linear(8, 1)
        self.sigma = nn.Parameter(torch.zeros(num_actions))

    def forward(self, obs):
        return self.mu(self.actor_mlp(obs))
"""


def assert_fork_plays(cli, name, code):
    choice = [f"--{key}={value}" for key, value in case(name).choice.items()]
    said = cli("extract-policy", "input", "out", *choice, exits=3).err
    assert "which is code that we don't run" in said
    assert not Path("out").exists()
    Path("fork.py").write_text(HEADER + code)
    flags = [*choice, "--code", "fork.py:Fork"]
    cli("extract-policy", "input", "out", *flags, "--c")
    assert_plays(runtime_of("out").load(), episodes_of(name), keys=["action"])
    assert_plays_in_c("out", episodes_of(name))
    return flags


def test_a_recurrent_fork_that_normalizes_by_itself(cli, copy_of):
    name = "rsl-rl-3-lstm-normalizer"
    edit_text(copy_of(name) / "params/agent.yaml", "ActorCriticRecurrent", "Fork")
    assert_fork_plays(cli, name, RSL_RL_3)


@pytest.mark.slow
def test_a_recurrent_fork_that_has_a_normalizer_and_skips_it(cli, copy_of):
    name = "rsl-rl-3-lstm-normalizer"
    edit_text(copy_of(name) / "params/agent.yaml", "ActorCriticRecurrent", "Fork")
    assert_fork_plays(cli, name, RSL_RL_3.replace("self.actor_obs_normalizer(joined)", "joined"))


@pytest.mark.slow
def test_a_fork_whose_runner_normalizes(cli, copy_of):
    name = "rsl-rl-2-normalizer-best"
    edit_text(copy_of(name) / "params/agent.yaml", "class_name: ActorCritic", "class_name: Fork")
    flags = assert_fork_plays(cli, name, RSL_RL_2)
    cli("diff", "input", "out", *flags)
    cli("diff", "input", "out", "--code", "fork.py:Fork", exits=1)


@pytest.mark.slow
def test_a_hand_written_model_of_skrl(cli, copy_of):
    def rename(saved):
        saved["policy"] = {
            k.replace("net_container", "body"): v for k, v in saved["policy"].items()
        }

    name = "skrl-1-shared-scaler-best"
    for file in copy_of(name).glob("checkpoints/*.pt"):
        edit_checkpoint(file, rename)
    assert_fork_plays(cli, name, SKRL)


@pytest.mark.slow
def test_a_network_of_ones_own_in_rl_games(cli, copy_of):
    name = "rl-games-shared-mlp-best"
    edit_text(copy_of(name) / "params/agent.yaml", "name: actor_critic", "name: mine")
    assert_fork_plays(cli, name, RL_GAMES)
