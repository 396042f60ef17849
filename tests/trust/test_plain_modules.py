"""Any nn.Module beside any state dict, and files that misbehave."""

import hashlib
import os
import runpy
import tempfile
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from torch import nn

import ckptconv
from ckptconv.storage import work_folders
from tests.policy.test_refusals import commands_in
from tests.support.cases import assert_close, runtime_of

CARTPOLE = {"observation_space": "Box(-5, 5, (4,))", "action_space": "Discrete(2)"}
FORCES = {"observation_space": "Box(-5, 5, (4,))", "action_space": "Box(-2, 2, (2,))"}
OBSERVATIONS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
HEADER = "import numpy as np, torch\nfrom torch import nn\n"
CLEANRL = """
import gym

class Agent(nn.Module):
    def __init__(self, envs):
        super().__init__()
        size = np.product(envs.single_observation_space.shape)
        self.critic = nn.Linear(size, 1)
        self.actor = nn.Sequential(
            nn.Linear(size, 16), nn.Tanh(), nn.Linear(16, envs.single_action_space.n)
        )

    def get_action_and_value(self, x, action=None):
        probs = torch.distributions.Categorical(logits=self.actor(x * 9))
        action = probs.sample() if action is None else action
        return action, probs.log_prob(action), probs.entropy(), self.critic(x)

if __name__ == "__main__":
    raise RuntimeError("this would train")
"""
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.seen = 0

    def forward(self, x):
        {body}
"""


def write(text, name="net.py"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(HEADER + textwrap.dedent(text))


def net_with(body, at_import=""):
    """Writes the file and the weights, and returns the live network."""
    write(NET.format(body=body))
    network = runpy.run_path("net.py")["Net"]()
    torch.save(network.state_dict(), "weights.pt")
    write(at_import + NET.format(body=body))
    return network


def flags_for(**settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def extract(cli, *flags, exits=0, code="net.py", **settings):
    given = flags_for(**{**CARTPOLE, "output": "logits", **settings})
    result = cli(
        "extract-policy", "weights.pt", "policy", "--code", code, *given, *flags, exits=exits
    )
    assert Path("policy").exists() == (exits == 0)
    return result


def assert_gives(expected, backends=("numpy",), part="dist_inputs"):
    for backend in backends:
        step = runtime_of("policy").load(backend=backend).step_batch(OBSERVATIONS)
        assert_close(getattr(step, part), expected.detach().numpy())


def test_a_cleanrl_agent_plays_its_episodes_by_following_the_advice(cli):
    write(CLEANRL, "ppo.py")
    torch.manual_seed(0)
    actor = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
    agent = nn.ModuleDict({"critic": nn.Linear(4, 1), "actor": actor})
    torch.save(agent.state_dict(), "ppo.cleanrl_model")

    (with_code,) = commands_in(cli("extract-policy", "ppo.cleanrl_model", "policy", exits=3).err)
    (with_settings,) = commands_in(cli(*with_code[:-1], "ppo.py", exits=2).err)
    assert "output=logits" in with_settings
    cli(*with_settings, "--onnx")

    env = gymnasium.make("CartPole-v1")
    for seed, backend in enumerate(["numpy", "torch", "onnx"]):
        policy, (obs, _), is_done = (
            runtime_of("policy").load(backend=backend),
            env.reset(seed=seed),
            False,
        )
        while not is_done:
            assert policy.act(obs) == actor(torch.tensor(obs) * 9).argmax()
            obs, _, is_done, _, _ = env.step(policy.act(obs))
    readme = Path("policy/README.md").read_text()
    assert hashlib.sha256(Path("ppo.py").read_bytes()).hexdigest() in readme
    assert "doesn't prove" in readme and os.getcwd() not in readme


@pytest.mark.slow
def test_a_function_builds_an_actor_that_is_one_part_of_the_state_dict(cli):
    """As Tianshou saves: the policy has the actor, an old copy of it and the critics."""
    write(
        """
        from .parts import trunk

        class Actor(nn.Module):
            def __init__(self, preprocess, width):
                super().__init__()
                self.preprocess, self.mu = preprocess, nn.Linear(width, 2)

            def forward(self, obs, state=None):
                mu = self.mu(self.preprocess(torch.as_tensor(obs, dtype=torch.float32))).tanh()
                return (mu, torch.ones_like(mu)), state

        def make(state_shape, hidden):
            return Actor(trunk(state_shape[0], hidden), hidden)
        """,
        "project/models/net.py",
    )
    write(
        "def trunk(a, b):\n    return nn.Sequential(nn.Linear(a, b), nn.ReLU())",
        "project/models/parts.py",
    )
    for package in ("project", "project/models"):
        write("import a_trainer_that_is_not_installed", f"{package}/__init__.py")

    def actor():
        return nn.ModuleDict({"preprocess": nn.Sequential(nn.Linear(4, 6)), "mu": nn.Linear(6, 2)})

    policy = nn.ModuleDict({"actor": actor(), "actor_old": actor(), "critic": nn.Linear(6, 1)})
    torch.save(policy.state_dict(), "weights.pt")
    settings = {**FORCES, "output": "actions", "normalize_actions": "true"}
    code = "project/models/net.py:make"
    assert '{"hidden": 64}' in extract(cli, code=code, exits=2, **settings).err
    settings["arguments"] = '{"hidden": 6}'
    (command,) = commands_in(extract(cli, code=code, exits=2, **settings).err)
    assert "prefix=actor." in command and "critic.weight" not in cli(*command).out
    hidden = policy["actor"]["preprocess"](torch.tensor(OBSERVATIONS)).relu()
    assert_gives(policy["actor"]["mu"](hidden).tanh() * 2, part="action")
    assert "parts.py" in Path("policy/README.md").read_text()


@pytest.mark.slow
def test_a_sampled_gaussian_that_is_squashed_gives_its_greedy_action(cli):
    network = net_with("return torch.distributions.Normal(self.layer(x), 2).rsample().tanh(), 0")
    extract(cli, **FORCES, output="actions")
    assert_gives(network.layer(torch.tensor(OBSERVATIONS)).tanh(), part="action")


@pytest.mark.parametrize(
    "make", [torch.jit.script, pytest.param(torch.jit.trace, marks=pytest.mark.slow)]
)
def test_a_torchscript_policy_is_run_only_under_trust(cli, make):
    network = nn.Sequential(nn.Linear(4, 8), nn.Hardswish(), nn.Linear(8, 2))
    example = [torch.ones(1, 4)] if make is torch.jit.trace else []
    make(network, *example).save("exported.pt")
    command = cli("extract-policy", "exported.pt", "policy", exits=3).suggestion("--trust")
    cli(*command, *flags_for(**FORCES, output="actions"))
    assert_gives(network(torch.tensor(OBSERVATIONS)))


@pytest.mark.slow
def test_an_operation_that_cannot_be_lowered_falls_back_with_a_warning(cli):
    network = net_with("return torch.lgamma(self.layer(x).abs() + 1)")
    assert "lgamma" in extract(cli).err
    assert runtime_of("policy").load().backend == "torch"
    assert_gives(network(torch.tensor(OBSERVATIONS)), ["torch"])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return self.layer(x if x.sum() > 0 else -x)", "on its data at net.py, line 11"),
        ("return self.layer(x - x.mean(0))", "on a batch of 7"),
        *(
            pytest.param(body, cause, marks=pytest.mark.slow)
            for body, cause in [
                (
                    "return self.layer(x) * int(x[0, 0].item() > 0)",
                    "on its data at net.py, line 11",
                ),
                ("return self.layer(torch.tensor(np.sin(x.numpy())))", "net.py, line 11"),
                ("self.seen += 1; return self.layer(x) * self.seen", "state of its own"),
                ("return nn.functional.dropout(self.layer(x))", "random numbers"),
                ("return self.layer(x)[:, :1]", "gives 1 values"),
                ("return self.layer(x[:, :3])", "fails with RuntimeError"),
            ]
        ),
    ],
)
def test_a_network_that_no_export_can_follow_is_refused(cli, body, cause):
    net_with(body)
    assert cause in extract(cli, exits=3).err


@pytest.mark.parametrize(
    ("at_import", "cause"),
    [
        ("import not_installed_here", "needs the module not_installed_here at net.py, line 3"),
        ("nn.Linear(1, 1)(torch.ones(1)).backward()", "starts training when it is imported"),
        *(
            pytest.param(at_import, cause, marks=pytest.mark.slow)
            for at_import, cause in [
                (
                    "import stable_baselines3 as s; s.PPO('MlpPolicy', 'CartPole-v1').learn(9)",
                    "starts",
                ),
                ("import argparse; argparse.ArgumentParser().error('no')", "exits when"),
                ("input()", "EOFError"),
                ("def broken(:", "SyntaxError"),
                ("import os; os._exit(7)", "died"),
            ]
        ),
    ],
)
def test_a_file_that_cannot_be_imported_gets_a_clear_error(cli, at_import, cause):
    net_with("return self.layer(x)", at_import)
    assert cause in extract(cli, exits=2).err


def test_a_file_that_hangs_leaves_no_process(cli):
    starts_another = """
import subprocess, time
open("pid", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
time.sleep(600)
"""
    net_with("return self.layer(x)", starts_another)
    assert "after 2 s at net.py, line 6" in extract(cli, timeout=2, exits=2).err
    assert ends_soon(int(Path("pid").read_text()))


def ends_soon(pid):
    """A process that was killed still needs a turn on a processor."""
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.1)
    return False


@pytest.mark.slow
def test_weights_of_another_revision_and_a_choice_of_classes(cli):
    net_with("return self.layer(x)")
    write(Path("net.py").read_text() + "\nclass Negated(Net):\n    pass\n")
    assert "Name the class, as in net.py:Negated" in extract(cli, exits=2).err
    assert "It has Net, Negated" in extract(cli, code="net.py:Typo", exits=2).err
    torch.save(nn.ModuleDict({"layer": nn.Linear(4, 3)}).state_dict(), "weights.pt")
    assert "in the checkpoint, and [2" in extract(cli, code="net.py:Net", exits=2).err


def test_flags_that_make_no_sense_are_refused_before_anything_runs(cli):
    net_with("return self.layer(x)")
    assert "not a .py file" in extract(cli, code="missing.py:Net", exits=2).err
    assert "Choose one" in extract(cli, "--trust", exits=2).err
    with pytest.raises(ckptconv.UsageError, match="logits, gaussian or actions"):
        settings = {**CARTPOLE, "output": "q"}
        ckptconv.extract_policy("weights.pt", "policy", code=Path("net.py"), settings=settings)


def test_a_recurrent_module_is_not_taken_for_one_that_remembers_nothing(cli):
    write(
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell = nn.GRUCell(4, 2)

            def forward(self, obs, state=None):
                hidden = self.cell(obs, state)
                return hidden, hidden
        """
    )
    torch.save(runpy.run_path("net.py")["Net"]().state_dict(), "weights.pt")
    error = extract(cli, exits=3).err
    assert "takes its memory as `state`" in error
    cli(*commands_in(error)[0])


@pytest.mark.slow
def test_a_distribution_with_no_likeliest_value_is_named(cli):
    net_with("return torch.distributions.MultivariateNormal(self.layer(x), torch.eye(2)).sample()")
    assert "samples from a MultivariateNormal" in extract(cli, exits=3).err


@pytest.mark.parametrize("norm", ["None", pytest.param("nn.LayerNorm(2)", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_encoders_padded_rows_are_as_at_inference(cli, norm):
    write(
        f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                layer = nn.TransformerEncoderLayer(2, 2, 4, batch_first=True)
                self.encoder = nn.TransformerEncoder(layer, 1, {norm})

            def forward(self, obs):
                rows = obs.reshape(-1, 3, 2)
                return self.encoder(rows, src_key_padding_mask=rows[..., 0] == 0).mean(1)
        """
    )
    network = runpy.run_path("net.py")["Net"]().eval()
    for parameter in network.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    torch.save(network.state_dict(), "weights.pt")
    assert extract(cli, observation_space="Box(-5, 5, (6,))").err == ""
    for is_real in ([1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 0, 1]):
        obs = (torch.randn(3, 2) * torch.tensor(is_real)[:, None]).reshape(1, 6)
        with torch.no_grad():
            wanted = network(obs).numpy()
        assert_close(runtime_of("policy").load().step_batch(obs.numpy()).dist_inputs, wanted)


NORMALIZING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.obs_norm = nn.Module()
        self.obs_norm.register_buffer("_mean", torch.randn(4))
        self.obs_norm.register_buffer("_std", torch.rand(4) + 1)

    def forward(self, x):
        return self.layer((x - self.obs_norm._mean) / (self.obs_norm._std + 0.01))
"""


def test_a_normalizer_beside_the_network_is_applied_by_the_users_code(cli):
    write(NORMALIZING)
    network = runpy.run_path("net.py")["Net"]()
    layers = {name: t for name, t in network.state_dict().items() if name.startswith("layer")}
    torch.save({"actor": layers, "obs_norm": network.obs_norm.state_dict()}, "weights.pt")
    refused = extract(cli, "--policy", "actor", exits=3)
    assert "obs_norm._mean" in refused.err
    cli(*refused.suggestion("normalizer=code"))
    assert_gives(network(torch.tensor(OBSERVATIONS)))


@pytest.mark.parametrize(
    "beside",
    [
        {"obs_mean": torch.zeros(4), "obs_std": torch.ones(4)},
        {"state_preprocessor": {"running_mean": torch.zeros(4), "running_variance": torch.ones(4)}},
        {"scaler": {"mean": np.zeros(4), "var": np.ones(4)}},
        {"obs_rms": SimpleNamespace(mean=np.zeros(4), var=np.ones(4))},
        {"obs_min": torch.zeros(4), "obs_max": torch.ones(4)},
        {"obs_std": [1.0] * 4, "obs_mean": [0.0] * 4},
    ],
    ids=lambda beside: next(iter(beside)),
)
def test_a_normalizer_is_seen_however_it_was_saved(cli, beside):
    torch.save({"actor": net_with("return self.layer(x)").state_dict(), **beside}, "weights.pt")
    assert next(iter(beside)) in extract(cli, exits=3).err


def test_a_normalizer_is_seen_in_a_tuple_and_in_a_file_of_its_own(cli):
    state = net_with("return self.layer(x)").state_dict()
    torch.save((state, torch.zeros(4), torch.ones(4)), "weights.pt")
    assert "normalizer=none" in extract(cli, exits=3).err
    torch.save(state, "weights.pt")
    torch.save({"mean": torch.zeros(4)}, "obs_normalizer.pt")
    assert "obs_normalizer.pt" in extract(cli, exits=3).err


@pytest.mark.slow
def test_a_normalizer_under_another_prefix_is_passed_over_only_on_request(cli):
    network = net_with("return self.layer(x)")
    state = {f"actor.{name}": tensor for name, tensor in network.state_dict().items()}
    torch.save(state | {"rms.mean": torch.zeros(4), "rms.var": torch.ones(4)}, "weights.pt")
    cli(*extract(cli, exits=3).suggestion("normalizer=none"))
    assert_gives(network(torch.tensor(OBSERVATIONS)))


def test_what_a_killed_export_left_in_tmpdir_goes_and_a_live_ones_stays(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("left-by-the-dead").mkdir()
    for name in ("lock", "weights.npz"):
        Path("left-by-the-dead", name).touch()
    with (
        work_folders.make_temporary("left-") as first,
        work_folders.make_temporary("left-") as second,
    ):
        assert {str(path) for path in tmp_path.iterdir()} == {first, second}
    assert not os.listdir()
