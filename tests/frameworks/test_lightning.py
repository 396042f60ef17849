"""Folders of Lightning's checkpoints: real saves, and entries that follow the source of 2.6."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import ckptconv
from tests.support import layouts

FOLDER = "lightning_logs/version_0/checkpoints"
LOSSES = {5: 0.904, 10: 0.402, 100: 0.404}
CALLBACK = "ModelCheckpoint{'monitor': 'val_loss', 'mode': 'min', 'every_n_train_steps': 0}"


def weights_at(step):
    return {"net.weight": torch.full((2, 3), float(step))}


def save(name, step, folder=FOLDER, kept=None):
    """`kept` has the scores of the files that the callback has kept so far, by name."""
    state = {"epoch": 0, "global_step": step, "pytorch-lightning_version": "2.6.6"}
    if kept:
        scores = {
            f"/moved/{file}": torch.tensor(loss, dtype=torch.float64) for file, loss in kept.items()
        }
        callback = {
            "monitor": "val_loss",
            "best_model_score": min(scores.values()),
            "current_score": list(scores.values())[-1],
            "dirpath": "/moved",
            "best_k_models": scores,
        }
        state["callbacks"] = {CALLBACK: callback}
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state | {"state_dict": weights_at(step)}, path)


def train(template, monitored=True, folder=FOLDER):
    kept = {}
    for epoch, (step, loss) in enumerate(LOSSES.items()):
        name = template.format(
            epoch=epoch, step=step, loss=loss, version=f"-v{epoch}" * (epoch > 0)
        )
        kept[name] = loss
        save(name, step, folder, kept if monitored else None)
    return kept


def step_of(source, **choice):
    return int(ckptconv.load_state_dict(source, **choice)["net.weight"][0, 0])


def exported(cli, *flags):
    report = cli("watch", FOLDER, "out", "--once", "--interval", "0.01", "--json", *flags).json
    return [export["folder"] for export in report["exported"]]


@pytest.mark.parametrize(
    "template",
    [
        "epoch={epoch}-step={step}.ckpt",
        "epoch={epoch}_step={step:06}.ckpt",
        "my-net-epoch={epoch:02}-val_loss={loss:.2f}.ckpt",
        "epoch={epoch}-val/loss={loss:.2f}.ckpt",
        "net-{loss:.3f}.ckpt",
        "best{version}.ckpt",
    ],
)
@pytest.mark.parametrize("source", [FOLDER, "lightning_logs/version_0", "lightning_logs"])
def test_every_way_to_choose(template, source):
    first, *_ = train(template)
    assert step_of(source) == 100
    assert step_of(source, iteration=10) == 10
    assert step_of(source, tag=Path(first).name) == 5
    assert step_of(source, best="val_loss", mode="min") == 10


def test_the_listing_is_scored_by_the_monitored_metric():
    kept = train("epoch={epoch}-step={step}.ckpt")
    save("last.ckpt", 120, kept=kept)
    report = ckptconv.inspect(FOLDER)
    run = report.run
    assert (run.kind, run.metric, run.mode) == ("lightning", "val_loss", "min")
    listed = {one.training_iteration: one.value for one in run.trials[0].checkpoints}
    assert listed == LOSSES | {120: None}  # the score inside last.ckpt is another file's
    assert all(one.complete and one.bytes for one in run.trials[0].checkpoints)
    assert run.best_on_disk.checkpoint == "epoch=1-step=10.ckpt"
    assert (report.selected.checkpoint, report.warnings) == ("last.ckpt", [])


def test_a_metric_that_is_only_in_the_names_ranks_too(cli):
    train("epoch={epoch}-acc={loss:.3f}.ckpt", monitored=False)
    assert step_of(FOLDER, best="acc", mode="max") == 5
    said = cli("convert", FOLDER, "out.pt", "--best", "ac", "--mode", "max", exits=2).err
    assert "The nearest are acc" in said


def test_a_last_ckpt_that_repeats_a_step_is_no_rival(cli):
    save("last.ckpt", 100, kept=train("epoch={epoch}-step={step}.ckpt"))
    for flags in ([], ["--iteration", "100"], ["--best", "val_loss", "--mode", "min"]):
        assert cli("inspect", FOLDER, "--json", *flags).json["warnings"] == []
    assert step_of(FOLDER, tag="last.ckpt") == 100
    assert exported(cli) == ["step-5", "step-10", "step-100"]


@pytest.mark.parametrize(
    "steps",
    [
        {"last.ckpt": 100, "last-v1.ckpt": 20},
        {"epoch=0-step=5.ckpt": 5, "epoch=0-step=5-v1.ckpt": 5},
        {"epoch=0-step=5.ckpt": 5, "pretrained.ckpt": 9000},
    ],
)
def test_two_trainings_in_one_folder_need_a_choice(cli, steps):
    for name, step in steps.items():
        save(name, step)
    assert "Choose with --tag" in cli("convert", FOLDER, "out.pt", exits=2).err


def test_versions_are_trials(cli):
    train("epoch={epoch}-step={step}.ckpt")
    save("epoch=0-step=7.ckpt", 7, "lightning_logs/version_1/checkpoints")
    assert "several trials" in cli("convert", "lightning_logs", "out.pt", exits=2).err
    assert step_of("lightning_logs", trial="version_1") == 7


def test_unrelated_checkpoints_stay_separate_models():
    save("encoder.ckpt", 5, "zoo")
    save("decoder.ckpt", 9, "zoo")
    assert sorted(ckptconv.inspect("zoo").models) == ["decoder.ckpt", "encoder.ckpt"]


def test_other_weights_among_the_checkpoints_get_a_warning(cli):
    train("epoch={epoch}-step={step}.ckpt")
    torch.save(weights_at(1), f"{FOLDER}/ema.ckpt")
    (warning,) = cli("convert", FOLDER, "out.pt", "--json").json["warnings"]
    assert "ema.ckpt" in warning and "epoch" not in warning


def test_a_damaged_newest_checkpoint_is_an_error(cli):
    train("epoch={epoch}-step={step}.ckpt")
    Path(FOLDER, "last.ckpt").write_bytes(b"PK\3\4")
    assert "last.ckpt" in cli("convert", FOLDER, "out.pt", exits=4).err
    assert step_of(FOLDER, iteration=10) == 10


def test_no_checkpoint_of_the_run_is_replaced(cli):
    first, *_ = train("epoch={epoch}-step={step}.ckpt")
    assert "never replaced" in cli("convert", FOLDER, f"{FOLDER}/{first}", "--force", exits=2).err


def test_watch_exports_a_name_again_when_it_holds_a_new_step(cli):
    for step in (5, 10):
        save("best-v1.ckpt", step)
        assert exported(cli) == [f"step-{step}"]
    assert exported(cli) == []


def test_watch_keeps_the_best(cli):
    train("epoch={epoch}-step={step}.ckpt")
    assert exported(cli, "--best", "val_loss", "--mode", "min") == ["step-10"]


@pytest.mark.parametrize(("name", "best_step"), [("lightning-run", 8), ("lightning-sharded", 4)])
@pytest.mark.parametrize("inside", ["", "version_0", "version_0/checkpoints"])
def test_a_real_run_gives_the_live_weights(cli, name, best_step, inside):
    source = layouts.LAYOUTS / name / "input" / inside
    cli("convert", source, "last.safetensors", "--strict")
    layouts.assert_holds("last.safetensors", layouts.live_weights(name))
    best = load_file(layouts.LAYOUTS / name / "best.safetensors")
    for choice in (["--best", "val_loss"], ["--iteration", best_step]):
        cli("convert", source, "best.safetensors", *choice, "--strict", "--force")
        layouts.assert_holds("best.safetensors", best)


def test_a_real_last_ckpt(cli):
    cli("convert", layouts.copy("lightning-run"), "out.safetensors", "--tag", "last.ckpt")
    layouts.assert_holds("out.safetensors", layouts.live_weights("lightning-run"))


def test_a_real_sharded_checkpoint_needs_every_ranks_file(cli):
    folder = layouts.copy("lightning-sharded") / "version_0/checkpoints/epoch=3-step=8.ckpt"
    cli("convert", folder, "out.safetensors")
    layouts.assert_holds("out.safetensors", layouts.live_weights("lightning-sharded"))
    (folder / "__1_0.distcp").unlink()
    assert "__1_0.distcp" in cli("convert", folder, "part.safetensors", exits=5).err


def test_the_deepspeed_strategys_folders_are_checkpoints(cli):
    folder = layouts.copy("lightning-deepspeed")
    shutil.move(folder / "epoch=0-step=1.ckpt", folder / "epoch=0.ckpt")
    cli("convert", folder, "out.safetensors", "--iteration", "1")
    layouts.assert_holds("out.safetensors", layouts.live_weights("lightning-deepspeed"))
    assert ckptconv.inspect(folder).models["model"].step == 2
    (folder / "epoch=0-step=2.ckpt" / "latest").unlink()
    assert "is used instead of one that is unfinished" in cli("inspect", folder).err


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_sharded_fsdps_folders_are_checkpoints():
    for epoch, step in enumerate(LOSSES):
        folder = f"{FOLDER}/epoch={epoch}.ckpt"
        dcp.save({"model": weights_at(step)}, checkpoint_id=folder, no_dist=True)
        torch.save({"global_step": step, "pytorch-lightning_version": "2.6.6"}, f"{folder}/meta.pt")
    assert step_of(FOLDER, iteration=10) == 10
