import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ckptconv
from ckptconv.engine import local
from tests.support import zero
from tests.support.cases import assert_plays, case, contents, runtime_of

SCORES = {10: 1.0, 20: 9.0, 30: 2.0, 40: 3.0, 50: 0.5, 60: 4.0}
SLOW_TRAINER = """
import pathlib, shutil, time
tags = sorted(pathlib.Path("prepared").glob("global_step*"))
for index, tag in enumerate(tags):
    pathlib.Path("run", tag.name).mkdir()
    for file in sorted(tag.iterdir()):
        data = file.read_bytes()
        with open(f"run/{tag.name}/{file.name}", "wb", buffering=0) as target:
            for half in (data[: len(data) // 2], data[len(data) // 2 :]):
                time.sleep(0.07)
                target.write(half)
    pathlib.Path("run/latest").write_text(tag.name)
    if index > 1:
        shutil.rmtree(f"run/{tags[index - 2].name}")
"""


def save(folder, step):
    tag = zero.write(folder, zero.random_weights((20, 20), (5,), seed=step), stage=2, step=step)
    (tag / "metric.json").write_text(
        json.dumps({"metric_key": "score", "metric_value": SCORES.get(step, 0)})
    )
    return tag


@pytest.fixture
def once(cli):
    def watch(*flags, run="run", **options):
        return cli(
            "watch", run, "out", "--once", "--interval", 0.01, "--json", *flags, **options
        ).json

    return watch


def exports():
    return sorted(
        path.name for path in Path("out").glob("[!.]*") if path.is_dir() and path.name != "best"
    )


def test_beside_a_slow_trainer_that_prunes_and_across_a_restart():
    for step in SCORES:
        save("prepared", step)
    Path("run").mkdir()
    command = [
        sys.executable,
        "-m",
        "ckptconv",
        "watch",
        "run",
        "out",
        "--keep",
        "2",
        "--best",
        "score",
        "--mode",
        "max",
        "--interval",
        "0.02",
        "--json",
    ]
    reports = []
    with subprocess.Popen([sys.executable, "-c", SLOW_TRAINER]):
        for wanted, stop in (("step-20", signal.SIGTERM), ("step-60", signal.SIGINT)):
            with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
                deadline = time.monotonic() + 60
                while (
                    not (Path("out", wanted).exists() and len(exports()) <= 2)
                    and time.monotonic() < deadline
                ):
                    time.sleep(0.05)
                watcher.send_signal(stop)
                reports.append(json.load(watcher.stdout))
            assert watcher.returncode == 0
    made = [export["step"] for report in reports for export in report["exported"]]
    assert len(made) == len(set(made))
    assert exports() == ["step-20", "step-60"] and not Path("run/global_step20").exists()
    for step in (20, 60):
        assert ckptconv.diff(f"out/step-{step}", f"prepared/global_step{step}").equal


def test_every_n_steps_and_nothing_twice(once):
    for step in (30, 60, 90, 120, 150, 210):
        save("run", step)
    before = contents("run")
    assert [export["step"] for export in once("--every", 100)["exported"]] == [120, 210]
    assert once("--every", 100)["exported"] == []
    assert contents("run") == before


def test_it_prunes_only_what_it_wrote(once):
    Path("out/step-10").mkdir(parents=True)
    Path("out/step-10/model.safetensors").write_text("mine")
    for step in (10, 20, 30):
        save("run", step)
        once("--keep", 1)
        if step == 20:
            Path("out/step-20/pytorch_model.bin").write_text("mine too")
    assert exports() == ["step-10", "step-20", "step-30"]
    assert Path("out/step-10/model.safetensors").read_text() == "mine"


def test_a_save_that_has_only_its_model_file_is_waited_for(once):
    save("run", 10)
    optimizers = {path: path.read_bytes() for path in save("run", 20).glob("*optim*")}
    Path("run/latest").write_text("global_step10")
    for path in optimizers:
        path.unlink()
    assert once()["waiting"] == ["global_step20"]
    for path, data in optimizers.items():
        path.write_bytes(data)
    assert [export["folder"] for export in once()["exported"]] == ["step-20"]


def test_a_checkpoint_deleted_in_mid_read_is_survived(once, monkeypatch):
    doomed, real = save("run", 10), local.write

    def delete_first(plan, *arguments):
        for path in doomed.iterdir() if plan.name else ():
            path.unlink()
        return real(plan, *arguments)

    save("run", 20)
    monkeypatch.setattr(local, "write", delete_first)
    assert once()["failed"] == {} and exports() == ["step-20"]


def test_a_damaged_checkpoint_is_skipped_and_fails_a_single_pass(once):
    next(save("run", 10).glob("*optim*")).write_bytes(b"PK\3\4")
    save("run", 20)
    assert once(exits=4)["failed"] == {"global_step10": 4} and exports() == ["step-20"]


def test_the_best_policy_of_a_tune_run(once):
    one = case("tune-pbt-2.10")
    once("--extract-policy", "--best", "episode_reward_mean", "--mode", "max", run=one.source)
    assert exports() == ["dc709_00001-step-8"]
    assert_plays(
        runtime_of("out/dc709_00001-step-8").load(), one.models["default_policy"]["episodes"]
    )


def test_it_never_writes_in_the_run_or_follows_its_state_file_elsewhere(cli, once):
    save("run", 10)
    assert "inside the run" in cli("watch", "run", "run/exports", "--once", exits=2).err
    once()
    state = Path("out/watch.json")
    state.write_text(state.read_text().replace('"step-10"', '"../run"'))
    assert "watch.json" in once(exits=4)["error"]


def test_without_steps_the_folders_numbers_order_the_saves(once):
    for number in (0, 1):
        shutil.copytree(case("hf-tied").source, f"run/checkpoint_{number}")
    assert [export["checkpoint"] for export in once("--keep", 1)["exported"]] == ["checkpoint_1"]


def test_what_can_never_be_exported_is_said(once):
    Path("run").mkdir()
    assert "no run of a kind" in once(exits=3)["error"]
    assert (
        "dc709_00001" in once("--trial", "nope", run=case("tune-pbt-2.10").source, exits=2)["error"]
    )


def test_a_critic_that_comes_late_joins_the_export(once, copy_of):
    (copy_of("rlhf-openrlhf-ppo", "run") / "_critic").rename("late")
    (first,) = once("--to", "pt")["exported"]
    Path("late").rename("run/_critic")
    (second,) = once("--to", "pt")["exported"]
    assert exports() == [first["folder"]] == [second["folder"]]
    ckptconv.convert("run", "whole", to="pt")
    assert contents(f"out/{second['folder']}") == contents("whole")
    assert once("--to", "pt")["exported"] == []


def test_changed_flags_are_refused_until_the_exports_are_made_again(cli, once):
    save("run", 10)
    once("--to", "safetensors")
    assert once("--to", "safetensors", "--keep", 5)["warnings"] == []
    other_flags = ("--to", "pt", "--dtype", "bfloat16")
    refused = cli("watch", "run", "out", "--once", "--interval", 0.01, *other_flags, exits=2)
    assert "--dtype was not given and is now bfloat16, --to was safetensors" in refused.err
    cli(*refused.suggestion("--force"))
    assert ckptconv.inspect("out/step-10").models["model"].dtypes == ["bfloat16"]
    assert once(*other_flags)["exported"] == []


def test_a_missing_run_is_an_error_only_for_a_single_pass(cli, once):
    assert "does not exist" in once(exits=2)["error"]
    assert "inside the run" in cli("watch", "run", "run/exports", exits=2).err
    assert not Path("run").exists() and not Path("out").exists()


def test_the_folder_above_a_run_is_said_to_be_that(once):
    save("results/ppo", 10)
    assert "inside it: results/ppo" in once(run="results", exits=3)["error"]


def test_inspect_lists_the_exports_and_the_best_counts_once(cli, once):
    for step in (10, 20, 30):
        save("run", step)
    once("--best", "score", "--mode", "max", "--keep", 2, "--to", "safetensors")
    report = cli("inspect", "out", "--json").json
    scores = {one["folder"]: (one["value"], one["is_best"]) for one in report["exports"]}
    assert scores == {"step-20": (9.0, True), "step-30": (2.0, False)}
    assert list(report["models"]) == ["step-20", "step-30"]
    assert re.search(r"step-20 +20 +score +9 +best", cli("inspect", "out").out)
    assert ckptconv.diff("out/best", "run/global_step20").equal


def test_inspect_lists_exports_that_hold_several_models(cli, once):
    once("--to", "pt", run=case("rlhf-openrlhf-ppo").source)
    assert [one["folder"] for one in cli("inspect", "out", "--json").json["exports"]] == exports()


def test_a_dry_run_changes_nothing_and_an_iteration_can_be_named(once):
    for step in (10, 20):
        save("run", step)
    assert len(once("--dry-run")["exported"]) == 2 and not Path("out").exists()
    once("--iteration", 10)
    before = contents("out")
    assert once("--keep", 1, "--dry-run")["pruned"] == ["step-10"]
    assert contents("out") == before and exports() == ["step-10"]


def test_the_last_finite_export_outlives_those_of_a_run_that_diverged(once):
    save("run", 10)
    once("--keep", 1)
    for step in (20, 30):
        weights = zero.random_weights((20, 20), (5,))
        zero.write("run", {name: t * float("nan") for name, t in weights.items()}, 2, step=step)
        once("--keep", 1)
    assert sorted(path.name for path in Path("out").glob("step-*")) == ["step-10", "step-30"]
    save("run", 40)
    once("--keep", 1)
    assert [path.name for path in Path("out").glob("step-*")] == ["step-40"]
