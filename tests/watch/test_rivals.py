"""`watch` goes by the same facts as the chooser."""

from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from safetensors.torch import load_file
from stable_baselines3.common.vec_env import VecNormalize

from tests.support import sb3, trainers
from tests.support.trainer import exported, save, write_weights
from tests.support.trainers import Training
from tests.support.watching import Watching

pytestmark = pytest.mark.filterwarnings("ignore")
ONCE = ("--once", "--interval", "0.01")


def list_exports():
    return sorted(path.name for path in Path("out").glob("step-*"))


def test_a_final_model_that_repeats_a_checkpoint_is_exported_once():
    save(10), save(20)
    watching = Watching().poll()
    write_weights("run/model.safetensors", 20)
    watching.poll()
    assert exported() == {"step-10": 10, "step-20": 20}


def test_keep_counts_the_best_model_and_its_checkpoint_once(cli):
    trainers.train_with_sb3(Path("run"), Training(1, 3, 3, 1, None, False, evaluates=True))
    cli("watch", "run", "out", *ONCE, "--keep", 3, "--best", "eval/mean_reward")
    assert list_exports() == ["step-2", "step-4", "step-6"]


def test_keep_prefers_the_last_training_of_a_reused_folder(cli):
    trainers.train_with_sb3(Path("run"), Training(1, 4, 4, 1, None, False, False))
    last = trainers.train_with_sb3(Path("run"), Training(2, 2, 2, 1, None, False, False))
    cli("watch", "run", "out", *ONCE, "--to", "safetensors", "--keep", 2)
    assert list_exports() == ["step-2", "step-4"]
    torch.testing.assert_close(load_file("out/step-4/model.safetensors"), last)


def test_trainings_in_an_unknown_order_are_asked_about(cli):
    trainers.train_with_trainer(Path("run"), Training(1, 4, 4, 2, None, False, False))
    last = trainers.train_with_trainer(Path("run"), Training(2, 2, 2, 2, None, False, False))
    asked = cli("watch", "run", "out", *ONCE, "--to", "safetensors", "--keep", 1, exits=2)
    cli(*asked.suggestion("checkpoint-2"))
    assert list_exports() == ["step-2"]
    torch.testing.assert_close(load_file("out/step-2/model.safetensors"), last)


def test_a_last_ckpt_that_is_saved_again_is_no_copy(cli):
    model = trainers.LightningRegression()
    trainer = trainers.fit(model, 1, 2, [pl.callbacks.ModelCheckpoint("run", save_last=True)])
    watch = ("watch", "run", "out", *ONCE, "--to", "safetensors")
    cli(*watch)
    model.net.weight.data.zero_()
    trainer.save_checkpoint("run/last.ckpt")
    cli(*watch)
    first, second = (load_file(f"out/{name}/model.safetensors") for name in list_exports())
    assert first["net.weight"].any() and not second["net.weight"].any()


def test_statistics_that_follow_the_first_zip_are_used(cli):
    model = sb3.build("SAC", VecNormalize(sb3.toy())).learn(20)
    model.save("run/rl_model_20_steps.zip")
    watch = ("watch", "run", "out", *ONCE, "--extract-policy")
    assert "no statistics are near it" in cli(*watch, exits=3).err
    assert not list_exports()
    model.get_vec_normalize_env().save("run/rl_model_vecnormalize_20_steps.pkl")
    cli(*watch)
    sb3.assert_acts_as("out/step-20", sb3.live_episodes(model))
