"""A watch never misses a save, outlives what passes, and removes only its own."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from ckptconv.runs.select import SelectOptions
from ckptconv.storage import system
from tests.support import zero
from tests.support.faults import refuse
from tests.support.trainer import exported, save, value_in, write_weights
from tests.support.watching import Watching

LOWEST_LOSS = SelectOptions(best="eval_loss", mode="min")


def test_a_restarted_run_gets_folders_of_its_own_and_a_warning():
    save(100), save(200)
    Watching().poll()
    shutil.rmtree("run")
    save(100, value=1), save(200, value=2)
    assert Watching().poll().said.count("started again") == 1
    assert exported() == {"step-100": 100, "step-100-2": 1, "step-200": 200, "step-200-2": 2}


@pytest.mark.parametrize("first_step", [100, 50])
def test_the_first_save_of_a_restarted_run_is_the_newest(first_step):
    save(100), save(200), save(300)
    watching = Watching(keep=1).poll()
    shutil.rmtree("run")
    save(first_step, value=1)
    assert "started again" in watching.poll().said
    assert list(exported().values()) == [1]


def test_old_saves_that_a_restart_has_not_reached_stay_old():
    save(100), save(200), save(300)
    watching = Watching(keep=1).poll()
    save(100, value=1)
    watching.poll(4)
    assert list(exported().values()) == [1]


def test_a_lower_step_beside_the_old_ones_is_warned_of():
    save(100), save(200)
    watching = Watching().poll()
    save(150, value=1)
    assert "checkpoint-150 has appeared after step 200" in watching.poll().said
    assert exported()["step-150"] == 1


def test_every_n_steps_starts_again_with_the_run():
    save(100), save(150)
    watching = Watching(every=100).poll()
    save(100, value=1)
    watching.poll()
    assert exported() == {"step-100": 100, "step-100-2": 1}


def test_the_final_model_is_the_newest_until_training_goes_on():
    save(500), save(1000)
    write_weights("run/model.safetensors", 7)
    watching = Watching(keep=1).poll()
    assert exported() == {"final": 7}
    save(1500)
    watching.poll()
    assert exported() == {"step-1500": 1500}
    write_weights("run/model.safetensors", 8)
    watching.poll()
    assert exported() == {"final-2": 8}
    write_weights("run/model.safetensors", 9)
    assert "the final model has been saved again" in watching.poll().said
    assert exported() == {"final-3": 9}


def test_logs_and_pruned_optimizers_make_no_new_save():
    folder = save(1)
    (folder / "optimizer.pt").write_bytes(b"state")
    write_weights("run/model.safetensors", 7)
    watching = Watching()
    for line in range(3):
        Path("run/train.log").write_text("loss\n" * line)
        watching.poll(1)
    (folder / "optimizer.pt").unlink()
    (folder / "eval_results.json").write_text("{}")
    assert len(watching.poll().journal.report.exported) == 2


def test_ranks_of_two_saves_are_never_joined():
    tag = zero.write("run", zero.random_weights((4, 4), seed=1))
    watching = Watching().poll()
    again = zero.write("again", zero.random_weights((4, 4), seed=2))
    *first_files, last_file = sorted(again.iterdir())
    for file in first_files:
        os.replace(file, tag / file.name)
    assert "waits for the others" in watching.poll().said
    assert len(watching.journal.report.exported) == 1
    os.replace(last_file, tag / last_file.name)
    assert len(watching.poll().journal.report.exported) == 2


def test_a_run_that_is_not_there_yet_or_is_away_is_waited_for():
    watching = Watching().poll()
    assert "run is not there" in watching.said
    save(1)
    watching.poll()
    os.rename("run", "away")
    watching.poll()
    os.rename("away", "run")
    save(2)
    watching.poll()
    assert exported() == {"step-1": 1, "step-2": 2}


@pytest.mark.parametrize("error_number", [errno.EACCES, errno.EIO])
def test_an_unreadable_file_holds_up_no_other_and_is_tried_again(error_number):
    save(1), save(2)
    with pytest.MonkeyPatch.context() as patch:
        refuse(patch, "checkpoint-1/model", error_number)
        watching = Watching().poll()
    assert "checkpoint-1 will be tried again" in watching.said
    assert exported() == {"step-2": 2}
    assert watching.poll(1).journal.report.failed == {}
    assert exported() == {"step-1": 1, "step-2": 2}


def test_an_export_that_was_moved_away_is_not_counted_and_brings_back_no_older():
    save(1), save(2)
    watching = Watching(keep=1).poll()
    os.rename("out/step-2", "deployed")
    assert "step-2 is not there any more" in watching.poll().said
    assert exported() == {}

    watching = Watching(keep=2).poll()
    save(3), save(4)
    watching.poll()
    os.rename("out/step-4", "deployed-later")
    save(5)
    watching.poll()
    assert exported() == {"step-3": 3, "step-5": 5}


def test_pruning_follows_no_link():
    save(1)
    watching = Watching(keep=1).poll()
    os.rename("out/step-1", "archived")
    os.symlink("../archived", "out/step-1")
    save(2)
    assert "is now a link" in watching.poll().said
    assert value_in("archived") == 1


@pytest.mark.parametrize("has_links", [True, False])
def test_best_leads_to_the_best_and_is_not_counted(monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(system, "make_link", lambda path, target: False)
    for step, loss, best in [(1, 0.5, 1), (2, 0.1, 2), (3, 0.3, 2)]:
        save(step, loss=loss)
        Watching(choice=LOWEST_LOSS, keep=2).poll()
        assert value_in("out/best") == best
    assert exported() == {"best": 2, "step-2": 2, "step-3": 3}
    assert Path("out/best").is_symlink() == has_links
    shutil.rmtree("out/step-2")
    Watching(choice=LOWEST_LOSS, keep=2).poll()
    assert value_in("out/best") == 3


def test_a_best_of_the_users_own_is_left_alone():
    write_weights("out/best/model.safetensors", 99)
    save(1)
    assert "out/best is not this watch's" in Watching(choice=LOWEST_LOSS).poll().said
    assert exported() == {"best": 99, "step-1": 1}


def test_the_record_forgets_the_files_of_pruned_saves():
    watching = Watching()
    for step in (1, 2, 3):
        save(step)
        shutil.rmtree(f"run/checkpoint-{step - 1}", ignore_errors=True)
        watching.poll(3)
    marks = json.loads(Path("out/watch.json").read_text())["marks"]
    assert [len(mark["versions"]) for mark in marks.values()] == [0, 0, 1]


def test_a_model_put_in_an_exports_place_is_not_pruned():
    save(1)
    watching = Watching(keep=1).poll()
    write_weights("out/step-1/model.safetensors", 99)
    save(2)
    assert "its files have been changed" in watching.poll().said
    assert exported() == {"step-1": 99, "step-2": 2}


def test_a_save_without_a_value_is_not_passed_over_in_silence():
    (save(1, loss=0.1) / "trainer_state.json").unlink()
    save(2, loss=0.2)
    assert "no value for eval_loss" in Watching(choice=LOWEST_LOSS).poll().said


def test_exports_from_before_best_was_asked_for_can_be_the_best_and_are_kept():
    save(1, loss=0.1), save(2, loss=0.2)
    Watching().poll()
    shutil.rmtree("run/checkpoint-2")
    save(3, loss=0.9)
    assert "none of them can be the best: step-2" in Watching(choice=LOWEST_LOSS).poll().said
    assert exported() == {"best": 1, "step-1": 1, "step-2": 2, "step-3": 3}


def test_best_never_dangles_while_there_is_an_export_for_it():
    save(1, loss=0.1), save(2, loss=0.2)
    watching = Watching(choice=LOWEST_LOSS).poll()
    os.rename("out/step-1", "deployed")
    watching.poll()
    assert exported() == {"best": 2, "step-2": 2}
    save(3)
    Watching(keep=1).poll()
    assert exported() == {"best": 2, "step-2": 2, "step-3": 3}


def test_an_unreadable_checkpoint_counts_as_failed_and_keeps_its_period(monkeypatch):
    save(20), save(30), save(40)
    refuse(monkeypatch, "checkpoint-20")
    assert Watching(every=20).poll().journal.report.failed == {"checkpoint-20": 2}
    assert exported() == {"step-40": 40}


def test_a_new_watcher_notices_a_lower_step_that_came_later():
    save(100)
    Watching(keep=1).poll()
    save(10, value=200)
    assert "checkpoint-10 has appeared after step 100" in Watching(keep=1).poll().said


def test_a_late_tokenizer_completes_the_save():
    folder = save(1)
    watching = Watching().poll()
    (folder / "tokenizer.json").write_text("{}")
    assert [export.folder for export in watching.poll().journal.report.exported] == [
        "step-1",
        "step-1",
    ]


def test_lightnings_copy_is_not_exported_once_its_original_has_gone():
    state = {
        "state_dict": {"w": torch.ones(2)},
        "global_step": 10,
        "pytorch-lightning_version": "2",
    }
    Path("run").mkdir()
    for name in ("epoch=0-step=10.ckpt", "last.ckpt"):
        torch.save(state, f"run/{name}")
    watching = Watching().poll()
    Path("run/epoch=0-step=10.ckpt").unlink()
    torch.save({**state, "global_step": 20}, "run/epoch=1-step=20.ckpt")
    assert [export.step for export in watching.poll().journal.report.exported] == [10, 20]
