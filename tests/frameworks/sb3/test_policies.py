"""Values, masks, images, and the forms in which a zip arrives."""

import shutil
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

import ckptconv
from tests.support import sb3
from tests.support.cases import assert_close, runtime_of
from tests.support.compiled import InC

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:stable_baselines3")
BATCH = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def extracted(model, **options):
    model.save("model.zip")
    ckptconv.extract_policy("model.zip", "policy", settings={"statistics": "none"}, **options)
    return runtime_of("policy")


@pytest.mark.parametrize("algorithm", ["PPO", "SAC", "TQC", "CrossQ", "TD3"])
@torch.no_grad()
def test_values(algorithm):
    with torch.enable_grad():
        model = sb3.build(algorithm, sb3.toy()).learn(16)
    step = extracted(model, with_value=True).load().step_batch(BATCH)
    model.policy.set_training_mode(False)
    obs = torch.tensor(BATCH)
    if algorithm == "PPO":
        wanted = model.policy.predict_values(obs)
    else:
        values = model.critic(obs, model.actor._predict(obs, True))
        wanted = values.mean(dim=2) if algorithm == "TQC" else torch.cat(values, 1)
    assert_close(step.value, wanted.numpy())


@pytest.mark.parametrize("options", [{}, {"full_std": False, "use_expln": True}], ids=str)
def test_gsdes_spread_depends_on_the_state(options):
    model = sb3.build("PPO", sb3.toy(), settings={"use_sde": True}, **options)
    model.policy.log_std.data.normal_()
    normal = model.policy.get_distribution(torch.tensor(BATCH)).distribution
    wanted = torch.cat([normal.mean, normal.scale.log()], 1).detach().numpy()
    assert_close(extracted(model).load().step_batch(BATCH).dist_inputs, wanted)


def test_weights_only_rescales_as_the_algorithm_does():
    model = sb3.build("TQC", sb3.toy())

    def network(obs):
        mean, log_std, _ = model.actor.get_action_dist_params(torch.tensor(obs))
        return torch.cat([mean, log_std], 1).detach().numpy()

    policy = extracted(model, weights_only=True).load(network=network)
    assert_close(policy.act_batch(BATCH), model.predict(BATCH, deterministic=True)[0])


@pytest.mark.parametrize("backend", ["numpy", "onnx"])
def test_a_mask_binds_sampling_too_and_its_absence_is_warned_of(backend):
    model = sb3.build("MaskablePPO", sb3.toy(actions=spaces.Discrete(4)))
    policy = extracted(model, onnx=True).load(backend=backend, seed=0)
    assert {policy.act(BATCH[0], explore=True, mask=[0, 1, 0, 1]) for _ in range(50)} == {1, 3}
    assert policy.act_batch(BATCH[:4], mask=np.eye(4)).tolist() == [0, 1, 2, 3]
    with pytest.warns(UserWarning, match="trained with a mask"):
        assert policy.act(BATCH[0]) == model.predict(BATCH[0], deterministic=True)[0]
    with pytest.raises(ValueError, match="a mask of 4 values"):
        policy.act(BATCH[0], mask=[1, 1])


def test_a_policy_that_had_no_mask_refuses_one():
    policy = extracted(sb3.build("PPO", sb3.toy(actions=spaces.Discrete(2)))).load()
    with pytest.raises(ValueError, match="takes no mask"):
        policy.act(BATCH[0], mask=[1, 0])


@pytest.mark.parametrize("form", ["renamed", "unpacked", "its weights", "zipped again"])
def test_a_zip_in_another_form(form):
    model = sb3.build("PPO", sb3.toy()).learn(16)
    model.save("saved.zip")
    shutil.unpack_archive("saved.zip", "model")
    shutil.copy("saved.zip", "model.pkl")
    shutil.make_archive("again", "zip", base_dir="model")
    source = {"renamed": "model.pkl", "unpacked": "model", "its weights": "model/policy.pth"}
    assert ckptconv.extract_policy(source.get(form, "again.zip"), "policy").warnings == []
    sb3.assert_acts_as("policy", sb3.live_episodes(model))


def test_layers_that_early_releases_shared_come_first():
    """The same network, under the names that net_arch=[6, dict(pi=[5])] had up to release 1.7."""
    model = sb3.build("PPO", sb3.toy(), net_arch={"pi": [6, 5], "vf": [6]}).learn(16)
    model.save("new.zip")
    state = {
        name.replace("policy_net.0", "shared_net.0").replace("policy_net.2", "policy_net.0"): tensor
        for name, tensor in model.policy.state_dict().items()
    }
    with zipfile.ZipFile("new.zip") as new, zipfile.ZipFile("old.zip", "w") as old:
        old.writestr("data", new.read("data"))
        with old.open("policy.pth", "w") as member:
            torch.save(state, member)
    ckptconv.extract_policy("old.zip", "policy")
    sb3.assert_acts_as("policy", sb3.live_episodes(model))


def test_a_weight_that_is_not_finite_is_refused_and_still_converted(cli):
    model = sb3.build("PPO", sb3.toy())
    model.policy.action_net.weight.data[0, 0] = torch.nan
    model.save("model.zip")
    assert "in action_net.weight" in cli("extract-policy", "model.zip", "policy", exits=4).err
    cli("convert", "model.zip", "weights.pt")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_infinite_observation_gives_no_action_where_predict_gives_none(monkeypatch):
    # torch.compile, which another test may have used, turns these checks off for good.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    env = sb3.toy(actions=gymnasium.spaces.Discrete(3))
    model = sb3.build("PPO", env, activation_fn=torch.nn.ReLU)
    runtime = extracted(model, onnx=True, c=True)
    obs = np.float32([0, np.inf, 0, np.inf])
    with pytest.raises(ValueError, match="found invalid values"):
        model.predict(obs, deterministic=True)
    for backend in ("numpy", "torch", "onnx"):
        with pytest.raises(ValueError, match="gives NaN"):
            runtime.load(backend=backend).act(obs)
    assert InC("policy").act(obs) is None


def test_an_infinite_observation_that_the_statistics_clip_is_an_ordinary_one():
    model = sb3.build("PPO", VecNormalize(sb3.toy())).learn(16)
    model.save("model.zip")
    model.get_vec_normalize_env().save("vecnormalize.pkl")
    ckptconv.extract_policy("model.zip", "policy", c=True)
    obs = np.float32([0, np.inf, 0, -np.inf])
    wanted, _ = model.predict(model.get_vec_normalize_env().normalize_obs(obs), deterministic=True)
    assert_close(runtime_of("policy").load().act(obs), wanted)
    assert_close(InC("policy").act(obs), wanted)


@pytest.mark.parametrize("hole", [np.nan, None])
def test_an_observation_with_a_hole_raises(hole):
    with pytest.raises(ValueError, match="NaN or None"):
        extracted(sb3.build("PPO", sb3.toy())).load().act([0, hole, 0, 0])
