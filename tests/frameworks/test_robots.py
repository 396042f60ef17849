"""The log folders and exports of rsl_rl, rl_games, skrl and Sample Factory."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ckptconv
from ckptconv.runs.event_log import EventLog
from ckptconv.storage.session import ReadSession
from tests.support.cases import assert_close, assert_plays, case, runtime_of
from tests.support.events import write_events

BEST, LSTM, GRU = (
    "rsl-rl-2-normalizer-best",
    "rsl-rl-3-lstm-normalizer",
    "rsl-rl-6-gru-state-dependent-best",
)
REWARD = "Train/mean_reward"


def episodes_of(name):
    return next(model["episodes"] for model in case(name).models.values() if "episodes" in model)


def edit_text(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def edit_checkpoint(path, change):
    saved = torch.load(path)
    change(saved)
    torch.save(saved, path)


def select(folder, **choice):
    return ckptconv.inspect(folder, **choice).selected.checkpoint


@given(
    st.dictionaries(
        st.tuples(st.sampled_from(["a", "a/time", "b/a", "é " * 40]), st.integers(0, 2**63 - 1)),
        st.floats(width=32, allow_nan=False),
    ),
    st.integers(0, 30),
)
def test_scalars_are_those_that_tensorboard_wrote(scalars, cut):
    path = write_events(".", 1, [(*key, value) for key, value in scalars.items()])
    last = struct.pack("<Q", 99) + b"\0" * cut  # a record that is still being written
    path.write_bytes(path.read_bytes() + last)
    with ReadSession() as session:
        log = EventLog(session.locate("."))
        found = {(tag, step): value for tag in log.names for step, value in log.read_curve(tag)}
    assert found == scalars


@pytest.mark.parametrize(
    "name", [BEST, GRU, "rl-games-shared-mlp-best", "skrl-1-shared-scaler-best"]
)
def test_watch_keeps_the_best(cli, name):
    (best,) = case(name).spec["best"]
    cli("watch", case(name).source, "out", "--once", "--best", best["metric"])
    (kept,) = [one for one in ckptconv.inspect("out").exports if one.is_best]
    assert (kept.step, kept.value) == (best["training_iteration"], pytest.approx(best["value"]))


def test_a_deleted_save_that_was_better_is_named(cli, copy_of):
    (best,) = case(GRU).spec["best"]
    step = best["training_iteration"]
    command = ["inspect", copy_of(GRU), "--best", best["metric"]]
    assert "was better" not in cli(*command).err
    Path(f"input/model_{step}.pt").unlink()
    assert f"was better at step {step}, whose checkpoint is not there" in cli(*command).err


@pytest.mark.parametrize(
    "name", [LSTM, GRU, "rl-games-shared-mlp-best", "skrl-1-shared-scaler-best"]
)
def test_a_deleted_last_save_is_noticed(cli, copy_of, name):
    assert "training reached" not in cli("inspect", copy_of(name)).err
    Path("input", select("input")).unlink()
    assert "training reached step" in cli("convert", "input", "out").err


def test_a_training_that_was_stopped_between_two_saves_is_routine(cli, copy_of):
    (copy_of(LSTM) / "model_11.pt").unlink()
    edit_text("input/params/agent.yaml", "max_iterations: 12", "max_iterations: 1000")
    assert "training reached" not in cli("convert", "input", "out").err


def test_an_empty_log_is_named(cli, copy_of):
    (log,) = copy_of(GRU).glob("events.*")
    log.write_bytes(b"")
    assert f"{log.name} is empty" in cli("inspect", "input", "--best", REWARD, exits=2).err


def test_a_save_that_either_of_two_trainings_may_have_made_is_no_default(cli, copy_of):
    write_events(copy_of(BEST), 1_900_000_000, [(REWARD, step, -5.0) for step in range(4)])
    assert "model_3.pt" in cli("extract-policy", "input", "out", exits=2).err


def test_rl_games_keeps_both_trainings_saves_of_an_epoch(copy_of):
    run = copy_of("rl-games-shared-mlp-best")
    (run / "nn/toy_robot.pth").unlink()
    shutil.copy(next(run.glob("nn/*_ep_10_*")), run / "nn/last_toy_robot_ep_10_rew_1.5.pth")
    write_events(run / "summaries", 1_900_000_000, [("rewards/iter", 10, 1.5)])
    assert select(run) == "nn/last_toy_robot_ep_10_rew_1.5.pth"
    assert select(run, best="rewards/iter") == "nn/last_toy_robot_ep_10_rew_5.024.pth"


def test_a_resumed_training_is_one(copy_of):
    run = copy_of(BEST)
    shutil.copy(run / "model_13.pt", run / "model_14.pt")
    write_events(run, 1_900_000_000, [(REWARD, 12, 20.0), (REWARD, 13, 0.0), (REWARD, 14, 0.0)])
    assert (select(run), select(run, best=REWARD)) == ("model_14.pt", "model_12.pt")


def test_the_readme_says_what_the_robot_must_do(cli):
    cli("extract-policy", case(BEST).source, "out")
    readme = Path("out/README.md").read_text()
    assert "every 0.02 s, which is 50 Hz" in readme
    assert "| `policy.joint_vel` | `joint_vel_rel` | `[-20.0, 20.0]` | `0.05` |" in readme
    assert readme.index("policy.joint_pos") < readme.index("policy.joint_vel")
    assert "critic." not in readme and "| `0.25` | `the joint's default` |" in readme


def test_no_tag_of_the_yaml_is_run(cli, copy_of):
    run = copy_of(LSTM)
    edit_text(run / "params/agent.yaml", "seed: 42", "seed: !!python/object/apply:os.mkdir [ran]")
    cli("extract-policy", run, "out")
    assert not Path("ran").exists()


def test_aliases_cannot_multiply_the_yaml(cli, copy_of):
    levels = ["a0: &a0 [1, 1]"] + [f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 60)]
    (copy_of(LSTM) / "params/agent.yaml").write_text("\n".join(levels))
    assert "values in YAML" in cli("extract-policy", "input", "out", exits=3).err


def test_a_checkpoint_without_its_config_asks_for_the_activation(cli):
    shutil.copy(case(BEST).source / "model_9.pt", ".")
    command = cli("extract-policy", "model_9.pt", "out", exits=2).suggestion()
    assert "activation=elu" in command
    cli(*command)
    assert_plays(runtime_of("out").load(), episodes_of(BEST))


def test_the_config_of_another_network_is_not_used(cli, copy_of):
    edit_text(copy_of(LSTM) / "params/agent.yaml", "  - 12\n", "  - 64\n")
    result = cli("extract-policy", "input", "out", exits=2)
    assert "agent.yaml is of another network" in result.err and "clip_actions" in result.err
    cli(*result.suggestion())
    assert "On the robot" not in Path("out/README.md").read_text()


def test_a_class_that_only_trains_can_be_declared_so(cli, copy_of):
    edit_text(copy_of(LSTM) / "params/agent.yaml", "class_name: PPO", "class_name: MirroredPPO")
    cli(*cli("extract-policy", "input", "out", exits=3).suggestion("algorithm=PPO"))
    assert_plays(runtime_of("out").load(), episodes_of(LSTM))


def test_legged_gyms_final_save_has_its_last_iterations_score(copy_of):
    run = copy_of("rsl-rl-1-legged-gym-lstm")
    next(run.glob("events.*")).unlink()
    write_events(run, 1, [(REWARD, step, float(step)) for step in range(12)])
    report = ckptconv.inspect(run, best=REWARD)
    assert (report.selected.checkpoint, report.selected.value) == ("model_12.pt", 11)


def test_a_renamed_last_save_is_not_passed_over(cli, copy_of):
    (copy_of(BEST) / "model_13.pt").rename("input/model_final.pt")
    assert "model_final.pt" in cli("extract-policy", "input", "out", exits=2).err


def test_the_folder_above_all_logs_leads_to_its_runs(cli, copy_of):
    copy_of(BEST, "logs/rsl_rl/walk/2026-01-01_10-00-00")
    assert select("logs", best=REWARD) == "rsl_rl/walk/2026-01-01_10-00-00/model_9.pt"
    copy_of(LSTM, "logs/rsl_rl/walk/2026-01-02_10-00-00")
    cli(*cli("extract-policy", "logs", "out", exits=3).suggestions()[0])
    assert_plays(runtime_of("out").load(), episodes_of(LSTM))


def test_sample_factorys_one_observation_may_have_any_key(cli, copy_of):
    def rename(saved):
        saved["model"] = {k.replace(".obs.", ".state."): v for k, v in saved["model"].items()}

    one = case("sample-factory-gru")
    file = copy_of("sample-factory-gru") / one.source.relative_to(one.folder / "input")
    torch.save(rename(saved := torch.load(file, weights_only=False)) or saved, file)
    cli("extract-policy", file, "out", *one.spec["flags"])
    assert_plays(runtime_of("out").load(), episodes_of("sample-factory-gru"))


def test_an_export_that_lacks_the_clipping_is_told_so(cli, copy_of):
    edit_text(copy_of(LSTM) / "params/agent.yaml", "clip_actions: 0.7", "clip_actions: null")
    cli("extract-policy", "input", "out", "--onnx-names", "rsl_rl")
    result = cli("diff", "--actions", case(LSTM).source, "out/policy.onnx", exits=1)
    assert "doesn't clip its actions to [-0.7, 0.7]" in result.err


@pytest.mark.filterwarnings("ignore")
def test_legged_gyms_export_passes_a_strict_gate(cli):
    actor = _TorchPolicyExporter().actor
    torch.jit.script(actor).save("policy_1.pt")
    weights = {f"actor.{name}": tensor for name, tensor in actor.state_dict().items()}
    saved = {"model_state_dict": {"std": torch.ones(2), **weights}, "iter": 0, "infos": None}
    torch.save(saved, "model_9.pt")
    cli("diff", "--actions", "model_9.pt", "policy_1.pt", "--set", "activation=elu", "--strict")
    cli("diff", "--actions", "model_9.pt", "policy_1.pt", "--set", "activation=tanh", exits=1)


@pytest.mark.parametrize(
    ("name", "file", "change"),
    [
        (LSTM, "model_11.pt", lambda saved: saved["model_state_dict"].update(gain=torch.ones(3))),
        (LSTM, "model_11.pt", lambda saved: saved.update(estimator={"gain": torch.ones(3)})),
        (GRU, "model_13.pt", lambda saved: saved["actor_state_dict"].update(gain=torch.ones(3))),
    ],
)
def test_a_forks_tensor_is_refused(cli, copy_of, name, file, change):
    edit_checkpoint(copy_of(name) / file, change)
    assert "--code" in cli("extract-policy", "input", "out", exits=3).err


def test_a_forks_class_is_refused(cli, copy_of):
    edit_text(copy_of(LSTM) / "params/agent.yaml", "ActorCriticRecurrent", "ActorCriticAmp")
    assert "ActorCriticAmp" in cli("extract-policy", "input", "out", exits=None).err
    assert not Path("out").exists()


@pytest.mark.parametrize("name", [BEST, LSTM, GRU])
def test_onnx_under_rsl_rls_names(cli, name):
    choice = [f"--{key}={value}" for key, value in case(name).choice.items()]
    cli("extract-policy", case(name).source, "out", "--onnx-names", "rsl_rl", *choice)
    session = onnxruntime.InferenceSession("out/policy.onnx")
    states = {BEST: [], LSTM: ["h", "c"], GRU: ["h"]}[name]
    assert [port.name for port in session.get_inputs()] == ["obs", *(f"{s}_in" for s in states)]
    assert [port.name for port in session.get_outputs()] == [
        "actions",
        *(f"{s}_out" for s in states),
    ]
    ports = session.get_inputs()[1:]
    for episode in episodes_of(name):
        state = [np.zeros((port.shape[0], 1, port.shape[2]), "f") for port in ports]
        for step in episode:
            feed = {port.name: array for port, array in zip(ports, state, strict=True)}
            action, *state = session.run(None, {"obs": np.array([step["obs"]], "f"), **feed})
            assert_close(action[0], step["action"])
    cli("inspect", "out", "--check")
    assert_plays(runtime_of("out").load(), episodes_of(name))


def test_a_shipped_onnx_file_is_gated_with_its_state(cli):
    source = case(LSTM).source
    cli("extract-policy", source, "out", "--onnx-names", "rsl_rl")
    graph = onnx.load("out/policy.onnx")
    onnx.save(
        graph, "shipped.onnx", save_as_external_data=True, location="weights", size_threshold=64
    )
    Path("recorded.json").write_text(json.dumps({"episodes": episodes_of(LSTM)}))
    cli("diff", "--actions", source, "shipped.onnx")
    cli("evaluate", "shipped.onnx", "--replay", "recorded.json")
    cli("diff", "--actions", source, "shipped.onnx", "--iteration", 8, exits=1)
    cli("extract-policy", source, "older", "--onnx-names", "rsl_rl", "--iteration", 8)
    cli("evaluate", "older/policy.onnx", "--replay", "recorded.json", exits=1)
    Path("weights").unlink()
    assert "weights" in cli("diff", "--actions", source, "shipped.onnx", exits=5).err


class _TorchPolicyExporter(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(4, 8), nn.ELU(), nn.Linear(8, 2))
        self.normalizer = nn.Identity()

    def forward(self, x):
        return self.actor(self.normalizer(x))


class PolicyExporterScaled(_TorchPolicyExporter):
    def forward(self, x):
        return self.actor(self.normalizer(x)) * 0.25


class PolicyExporterSmoothed(_TorchPolicyExporter):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(1, 2))

    def forward(self, x):
        self.last[:] = 0.5 * self.last + self.actor(x).mean(0)
        return self.last


SPACES = ["--set", "observation_space=Box(-9, 9, (4,))", "--set", "action_space=Box(-9, 9, (2,))"]


def assert_acts_as(module):
    obs = torch.randn(5, 4)
    assert_close(runtime_of("out").load().act_batch(obs.numpy()), module(obs).detach().numpy())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [_TorchPolicyExporter, lambda: _TorchPolicyExporter().actor])
def test_an_export_acts_without_trust(cli, make):
    module = make()
    torch.jit.script(module).save("policy.pt")
    cli("extract-policy", "policy.pt", "out")
    assert_acts_as(module)


@pytest.mark.filterwarnings("ignore")
def test_an_edited_exporter_is_refused_unless_trusted(cli):
    module = PolicyExporterScaled()
    torch.jit.script(module).save("policy.pt")
    assert "unknown forward" in cli("extract-policy", "policy.pt", "out", exits=3).err
    cli("extract-policy", "policy.pt", "out", "--trust", *SPACES, "--set", "output=actions")
    assert_acts_as(module)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_edited_exporter_with_a_state_is_refused_even_if_trusted(cli):
    torch.jit.script(PolicyExporterSmoothed()).save("policy.pt")
    flags = ["--trust", *SPACES, "--set", "output=actions"]
    said = cli("extract-policy", "policy.pt", "out", *flags, exits=3).err
    assert "keeps a state in its buffers" in said
