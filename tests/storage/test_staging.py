"""An output is whole or absent, and inputs are never changed."""

import collections
import errno
import fcntl
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import ckptconv
from ckptconv.storage import system
from ckptconv.storage.locate import make_destination
from tests.support import zero
from tests.support.cases import case, contents
from tests.support.faults import intercept

SHARDED = {"to": "safetensors", "max_shard_size": 300}


@pytest.fixture
def versions():
    """Two checkpoints, and the bytes of each one's output, in different numbers of shards."""
    for name, count in (("old", 3), ("new", 2)):
        zero.write(name, zero.random_weights(*[(8, 8)] * count, seed=count))
        ckptconv.convert(name, f"wanted/{name}", **SHARDED)
    return {name: contents(f"wanted/{name}") for name in ("old", "new")}


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


def hidden():
    return [path.name for path in Path().rglob(".*")]


@pytest.fixture(params=["exchange", "two renames", "mount point"])
def way(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(system, "exchange", lambda *paths: False)
    monkeypatch.setattr(system, "is_mount_point", lambda path: request.param == "mount point")
    return request.param


def put_back_the_old_output():
    for path in Path().glob("*out*"):
        shutil.rmtree(path)
    shutil.copytree("wanted/old", "out")


@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr
)
def test_a_failure_at_each_io_call_in_turn(versions, way, error):
    def fail():
        raise error

    outcomes = collections.Counter()
    for at in range(1, 10_000):
        put_back_the_old_output()
        with pytest.MonkeyPatch.context() as patch:
            count = intercept(patch, at, fail)
            try:
                ckptconv.convert("new", "out", force=True, **SHARDED)
                allowed = [versions["new"]]
            except (ckptconv.CkptconvError, KeyboardInterrupt):
                allowed = list(versions.values())
        assert visible("out") in allowed, at
        outcomes[visible("out") == versions["new"]] += 1
        if count[0] < at:
            break
    assert outcomes[False] > 30 and outcomes[True] > 1


def test_a_kill_at_each_io_call_in_turn(versions, way):
    """Without an exchange there is a moment with nothing to load, which the next run mends."""
    for at in range(1, 10_000):
        put_back_the_old_output()
        if not (child := os.fork()):
            intercept(pytest.MonkeyPatch(), at, lambda: os._exit(9))
            ckptconv.convert("new", "out", force=True, **SHARDED)
            os._exit(0)
        was_killed = os.waitpid(child, 0)[1]
        if way == "exchange" or Path("out/model.safetensors.index.json").exists():
            assert visible("out") in versions.values(), at
        make_destination("out").clean_up_dead_runs()
        assert visible("out") in versions.values(), at
        if not was_killed:
            break
    assert at > 30 and visible("out") == versions["new"]


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "ckptconv", *map(str, arguments)], stdout=subprocess.DEVNULL
    )


STALLED = """
import os, sys, time
from ckptconv.cli.main import main
os.pwrite = lambda *args: (print(flush=True), time.sleep(60))
main()
"""


def stalled(hangup=signal.SIG_DFL):
    """A conversion that has begun to write, and goes no further."""
    process = subprocess.Popen(
        [sys.executable, "-c", STALLED, "convert", "old", "out", "--force"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, hangup),
    )
    process.stdout.readline()
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_cleans_up(versions, number):
    with stalled() as process:
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert not hidden() and not Path("out").exists()


def test_under_nohup_a_hangup_is_ignored(versions):
    with stalled(hangup=signal.SIG_IGN) as process:
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM


def test_the_next_run_sweeps_a_dead_runs_staging_and_leaves_a_live_ones(versions):
    with stalled() as process:
        ckptconv.convert("new", "out", **SHARDED)
        assert len(hidden()) == 1
        process.kill()
    ckptconv.convert("new", "out", force=True, **SHARDED)
    assert not hidden()


def test_two_runs_to_one_destination_dont_mix(versions):
    def other_run_finishes_first(done, total):
        if done == total:
            ckptconv.convert("old", "out", **SHARDED)

    with pytest.raises(ckptconv.UsageError, match="already exists"):
        ckptconv.convert("new", "out", progress=other_run_finishes_first, **SHARDED)
    assert contents("out") == versions["old"]


@pytest.mark.slow
def test_200_kills_at_random_moments():
    for name in ("old", "new"):
        zero.write(
            name,
            zero.random_weights(*[(1000, 1000)] * 24, seed=len(name) + ord(name[0])),
            adam=False,
        )
        began = time.monotonic()
        start("convert", name, f"wanted/{name}", "--max-shard-size", "9MB").wait()
        seconds = time.monotonic() - began
    wanted, rng, outcomes = (
        {name: contents(f"wanted/{name}") for name in ("old", "new")},
        random.Random(0),
        collections.Counter(),
    )
    shutil.copytree("wanted/old", "out")
    current = "old"
    for _ in range(200):
        other = "new" if current == "old" else "old"
        with start("convert", other, "out", "--force", "--max-shard-size", "9MB") as process:
            time.sleep(rng.uniform(0.3, 1.2) * seconds)
            process.kill()
        found = contents("out")
        assert found == wanted[current] or found == wanted[other]
        outcomes["replaced" if found == wanted[other] else "staged" if hidden() else "early"] += 1
        current = other if found == wanted[other] else current
    print(outcomes)
    assert outcomes["replaced"] and outcomes["staged"]


@pytest.mark.parametrize("change", [os.remove, lambda path: os.truncate(path, 99), os.utime])
def test_an_input_that_changes_in_mid_read_is_exit_5(versions, change):
    def progress(done, total):
        if not done:
            change("new/global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt")

    with pytest.raises(ckptconv.IncompleteError, match="zero_pp_rank_1"):
        ckptconv.convert("new", "deep/er/out.pt", progress=progress)
    assert not Path("deep").exists()


def test_free_space_is_checked_first(cli, versions, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "total free")(999, 10)
    )
    assert "10 free" in cli("convert", "new", "out", exits=6).err


def test_the_umask_is_honoured(versions):
    before = os.umask(0o027)
    try:
        ckptconv.convert("new", "out")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in ("out", "out/model.safetensors")] == [
        0o750,
        0o640,
    ]


@pytest.mark.parametrize("mode", [0o700, 0o2770])
def test_a_folder_keeps_its_mode_empty_or_replaced(versions, way, mode):
    Path("out").mkdir()
    os.chmod("out", mode)
    for name in ("old", "new"):
        ckptconv.convert(name, "out", force=True, **SHARDED)
        assert stat.S_IMODE(os.stat("out").st_mode) == mode
    assert contents("out") == versions["new"]


def test_a_private_file_stays_private(versions):
    Path("out.pt").touch(0o600)
    ckptconv.convert("new", "out.pt", force=True)
    assert stat.S_IMODE(os.stat("out.pt").st_mode) == 0o600


def test_a_folder_whose_owner_cannot_be_copied_stays_itself(versions, monkeypatch):
    Path("out").mkdir()
    before = os.stat("out")
    monkeypatch.setattr(os, "geteuid", lambda: before.st_uid + 1)
    ckptconv.convert("new", "out", **SHARDED)
    assert os.path.samestat(before, os.stat("out")) and contents("out") == versions["new"]


def test_an_input_is_known_under_another_spelling(cli, versions, monkeypatch):
    """This imitates a disk that ignores case, as those of macOS and Windows do."""
    for name in ("stat", "lstat", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda path, real=real, **options: real(str(path).replace("Old", "old"))
        )
    assert "is the input" in cli("convert", "wanted/old", "wanted/Old", "--force", exits=2).err


def test_a_hard_link_in_another_folder_is_not_the_input(cli, versions):
    ckptconv.convert("new", "a/model.pt")
    before = contents("a")
    shutil.copytree("a", "b", copy_function=os.link)
    cli("convert", "a/model.pt", "b/model.pt", "--force", "--dtype", "float16")
    assert contents("a") == before != contents("b")


def test_macos_is_asked_for_a_full_sync(versions, monkeypatch):
    asked = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: asked.append(command))
    ckptconv.convert("new", "quick.pt", sync=False)
    assert asked == []
    ckptconv.convert("new", "safe.pt")
    assert set(asked) == {51}


def test_an_existing_output_needs_force_and_an_empty_folder_doesnt(cli, versions):
    Path("out").mkdir()
    cli("convert", "old", "out", "--max-shard-size", "300")
    assert "--force" in cli("convert", "new", "out", exits=2).err
    cli("convert", "new", "out", "--force")
    assert sorted(contents("out")) == ["README.md", "config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("in.pt", "in.pt", "is the input"),
        ("in.pt", "link.pt", None),
        ("wanted/old", "wanted/old", "is the input"),
        ("wanted/old", "wanted", "is the input or holds it"),
        ("in.pt", ".", "is the input or holds it"),
        ("in.pt", "notes", "(README.md), and those are never removed"),
        ("in.pt", "wanted/new", "(thesis.tex), and those are never removed"),
        ("in.pt", "new", "holds files that are your own"),
        ("in.pt", "notes/README.md", "is a file, and the output is a folder"),
    ],
)
def test_force_never_removes_an_input_or_what_is_not_a_model(cli, versions, source, target, cause):
    torch.save({"a.w": torch.ones(1)}, "real.pt")
    os.symlink("real.pt", "in.pt")
    os.symlink("in.pt", "link.pt")
    Path("notes").mkdir()
    for path in ("notes/README.md", "wanted/new/thesis.tex"):
        Path(path).write_text("mine")
    before = contents(".")
    if target == "link.pt":  # only the link is replaced
        cli("convert", source, target, "--force")
        assert Path("real.pt").read_bytes() == before["real.pt"]
    else:
        assert cause in cli("convert", source, target, "--force", exits=2).err
        assert contents(".") == before


def test_a_dry_run_lists_the_files_and_writes_nothing(cli, versions):
    planned = cli(
        "convert",
        "new",
        "out",
        "--to",
        "safetensors",
        "--max-shard-size",
        300,
        "--dry-run",
        "--json",
    ).json
    assert planned["files"] == {name: len(data) for name, data in versions["new"].items()}
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "name", ["epoch3.pt", "policy_server.py", "my_config.json", "old/best.ckpt"]
)
def test_force_spares_a_users_file_that_looks_like_a_models(cli, versions, name):
    Path("wanted/old", name).parent.mkdir(exist_ok=True)
    Path("wanted/old", name).touch()
    assert name in cli("convert", "new", "wanted/old", "--force", exits=2).err


def test_a_folder_of_a_containers_image_is_filled_in_place(monkeypatch):
    def exchange(first, second):  # as overlayfs answers
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    source = case("hf-sharded").source
    ckptconv.convert(source, "wanted")
    Path("image/out").mkdir(parents=True)
    monkeypatch.setattr(system, "exchange", exchange)
    for _ in range(2):
        ckptconv.convert(source, "image/out", force=True)
        assert contents("image/out") == contents("wanted")
    assert os.listdir("image") == ["out"]
