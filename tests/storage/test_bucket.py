import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
import s3fs
import torch

import ckptconv
from ckptconv.runs.select import SelectOptions
from ckptconv.storage import remote
from ckptconv.storage.buckets import parts, s3_client
from tests.support import trainer, zero
from tests.support.cases import case, contents, described
from tests.support.s3 import S3
from tests.support.watching import Watching

WEIGHTS = zero.random_weights((900, 1000), (1000,), (700, 1000), (30, 30))
SHARDED = {"max_shard_size": "3MB"}


@pytest.fixture(scope="module")
def server():
    s3 = S3()
    with pytest.MonkeyPatch.context() as patch:
        for key, value in s3.environment.items():
            patch.setenv(key, value)
        patch.setattr(remote, "_PAUSES", (0, 0, 0))
        yield s3
    s3.server.shutdown()


@pytest.fixture
def bucket(server):
    server.reset()
    name = uuid.uuid4().hex
    server.fs = s3fs.S3FileSystem(use_listings_cache=False)
    server.fs.mkdir(name)
    server.fs.put(str(zero.write("run", WEIGHTS).parent), f"{name}/run", recursive=True)
    server.reset()
    return f"s3://{name}"


def objects(server, url):
    return {path[len(url) - 4 :]: server.fs.cat(path) for path in server.fs.find(url)}


def test_only_the_master_weights_are_downloaded(server, bucket):
    assert len(ckptconv.convert(f"{bucket}/run", "out.pt").checksums.verified) == 2
    assert described(torch.load("out.pt")) == described(WEIGHTS)
    assert server.sent < 0.4 * sum(map(len, contents("run").values()))
    assert len(server.requests) < 80


@pytest.mark.parametrize("fault", [None, "503 Slow Down", "drop"])
def test_a_bucket_gets_the_same_bytes_as_a_disk_through_passing_faults(server, bucket, fault):
    counter = itertools.count()
    server.fault = lambda request: fault if next(counter) % 17 == 9 else None
    ckptconv.convert(f"{bucket}/run", f"{bucket}/out", **SHARDED)
    completions = [request for request in server.requests if re.match("POST .*uploadId", request)]
    assert "index.json" in completions[-1]
    server.reset()
    ckptconv.convert("run", "out", **SHARDED)
    assert objects(server, f"{bucket}/out") == contents("out")


def test_one_file_and_overwriting(cli, server, bucket):
    cli("convert", "run", f"{bucket}/model.pt")
    cli("diff", f"{bucket}/model.pt", "run")
    assert "already exists" in cli("convert", "run", f"{bucket}/model.pt", exits=2).err
    cli("convert", "run", f"{bucket}/out", "--max-shard-size", "3MB")
    cli("convert", "run", f"{bucket}/out", "--force")
    assert sorted(objects(server, f"{bucket}/out")) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]
    assert not [path for path in server.fs.find(bucket) if "ckptconv" in path]
    said = cli("convert", f"{bucket}/out", bucket, "--force", exits=2).err
    assert "is the input or holds it" in said
    assert "does not exist" in cli("inspect", f"{bucket}/nothing", exits=2).err


@pytest.mark.parametrize("has_old_output", [False, True])
def test_a_failed_upload_is_aborted_and_leaves_what_was_there(
    server, bucket, monkeypatch, has_old_output
):
    if has_old_output:
        ckptconv.convert(case("hf-tied").source, f"{bucket}/out")
    before = objects(server, bucket)
    monkeypatch.setattr(parts, "MIN_PART_BYTES", 5 << 20)
    server.fault = lambda request: "403 Forbidden" if "partNumber=2" in request else None
    with pytest.raises(ckptconv.OutputError, match=r"could not be written.*AccessDenied"):
        ckptconv.convert("run", f"{bucket}/out", force=True)
    assert objects(server, bucket) == before
    assert not server.fs.list_multipart_uploads(bucket[5:])


def test_an_object_that_is_replaced_in_mid_read_is_exit_5(server, bucket):
    url = f"{bucket}/run/global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt"

    def replace(done, total):
        if not done:
            server.fs.pipe(url, server.fs.cat(url)[::-1])

    with pytest.raises(ckptconv.IncompleteError, match="zero_pp_rank_1"):
        ckptconv.convert(f"{bucket}/run", "out.pt", progress=replace)
    assert not Path("out.pt").exists()


def test_a_listing_of_several_pages(server, bucket, monkeypatch):
    monkeypatch.setitem(os.environ, "MOTO_S3_DEFAULT_MAX_KEYS", "3")
    server.fs.put(
        str(zero.write("wide", WEIGHTS, world=5).parent), f"{bucket}/wide", recursive=True
    )
    assert ckptconv.diff(f"{bucket}/wide", "run").equal
    assert any("continuation-token" in request for request in server.requests)


def test_watch_from_a_bucket_to_a_bucket(cli, server, bucket):
    command = [
        "watch",
        f"{bucket}/run",
        f"{bucket}/exports",
        "--once",
        "--keep",
        1,
        "--interval",
        0.01,
        "--json",
    ]
    assert len(cli(*command).json["exported"]) == 1
    server.fs.put(
        str(zero.write("run", WEIGHTS, step=2)), f"{bucket}/run/global_step2", recursive=True
    )
    assert cli(*command).json["pruned"] == ["step-1"]
    assert {name.partition("/")[0] for name in objects(server, f"{bucket}/exports")} == {
        "step-2",
        "watch.json",
    }


def test_another_file_system_of_fsspec(cli):
    one, url = case("rllib-old-filter-2.10"), f"memory://{uuid.uuid4().hex}"
    cli("extract-policy", one.source, f"{url}/policy")
    cli("extract-policy", one.source, "policy")
    cli("diff", f"{url}/policy", "policy")


def refusing(pattern):
    return lambda request: "403 Forbidden" if re.match(pattern, request) else None


def uploads_in(server, bucket):
    return server.fs.list_multipart_uploads(bucket[5:])


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_parts_go_at_once_and_through_no_disk(server, bucket, monkeypatch, name):
    zero.write("large", zero.random_weights(*[(1000, 1500)] * 5), adam=False)
    ckptconv.convert("large", name)
    two_parts = threading.Barrier(2, timeout=60)
    arrivals = itertools.count()

    def hold_the_first_for_the_second(request):
        if "partNumber" in request and next(arrivals) < 2:
            two_parts.wait()

    server.fault = hold_the_first_for_the_second
    monkeypatch.setattr(tempfile, "TemporaryDirectory", None)
    ckptconv.convert("large", f"{bucket}/{name}")
    assert not two_parts.broken
    assert server.fs.cat(f"{bucket}/{name}") == Path(name).read_bytes()


def test_an_empty_file_arrives_too(server, bucket, copy_of):
    (copy_of("hf-tied") / "LICENSE").touch()
    ckptconv.convert("input", "out")
    ckptconv.convert("input", f"{bucket}/out")
    assert objects(server, f"{bucket}/out") == contents("out")


def test_a_completion_whose_answer_is_lost_counts(server, bucket):
    completions = itertools.count()
    server.fault = lambda request: (
        "mute" if re.match("POST .*uploadId", request) and next(completions) == 0 else None
    )
    ckptconv.convert("run", f"{bucket}/model.pt")
    assert ckptconv.diff("run", f"{bucket}/model.pt").equal


def started(*arguments):
    command = [sys.executable, "-m", "ckptconv", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("moment", ["PUT .*model.safetensors", "POST .*model.safetensors.uploadId"])
def test_after_a_kill_the_same_command_works_with_force(cli, server, bucket, moment):
    def kill(request):
        if re.match(moment, request):
            process.kill()
            return "503 Slow Down"

    server.fault = kill
    with started("convert", "run", f"{bucket}/out") as process:
        pass
    server.reset()
    assert uploads_in(server, bucket)
    cli("convert", "run", f"{bucket}/out", "--force")
    cli("convert", "run", "out")
    assert objects(server, f"{bucket}/out") == contents("out")
    assert not uploads_in(server, bucket)


def test_ctrl_c_ends_a_stalled_download(server, bucket):
    """The server stalls until the process has ended, so one that waited for it would hang."""
    zero.write("large", zero.random_weights(*[(2000, 2000)] * 2), adam=False)
    ckptconv.convert("large", f"{bucket}/model.safetensors")
    stalled, released = threading.Semaphore(0), threading.Event()

    def stall(request):
        if request.startswith("GET") and list(Path().glob(".out.pt.*/new")):
            stalled.release()
            released.wait()

    server.fault = stall
    with started("convert", f"{bucket}/model.safetensors", "out.pt") as process:
        try:
            assert stalled.acquire(timeout=60) and stalled.acquire(timeout=60)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 128 + signal.SIGINT
        finally:
            released.set()
    assert not list(Path().glob("*out.pt*"))


def test_what_cannot_be_deleted_is_named(cli, server, bucket):
    server.fault = refusing("DELETE")
    assert cli("convert", "run", f"{bucket}/model.pt").err == ""
    assert f"{bucket}/out/.output.ckptconv" in cli("convert", "run", f"{bucket}/out").err
    server.fault = refusing("DELETE|PUT")
    assert "multipart upload to" in cli("convert", "run", f"{bucket}/never.pt", exits=6).err


def test_one_object_needs_no_right_to_list(cli, server, bucket):
    server.fault = refusing("GET .*(list-type|uploads)")
    assert "--force" in cli("convert", "run", f"{bucket}/model.pt", exits=2).err
    cli("convert", "run", f"{bucket}/model.pt", "--force")
    cli("diff", "run", f"{bucket}/model.pt")
    assert "AccessDenied" in cli("inspect", f"{bucket}/run", exits=2).err
    assert "AccessDenied" in cli("convert", "run", f"{bucket}/out", "--force", exits=2).err


def test_a_public_bucket_needs_no_credentials(cli, server, bucket, monkeypatch, tmp_path):
    cli("convert", "run", f"{bucket}/model.pt")
    server.fs.chmod(f"{bucket}/model.pt", "public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))
    cli("diff", "run", f"{bucket}/model.pt")


@pytest.mark.parametrize("command", [["inspect"], ["convert", "run"]])
def test_a_wrong_profile_is_exit_2_before_any_request(cli, server, bucket, monkeypatch, command):
    monkeypatch.setenv("AWS_PROFILE", "typo")
    assert "(typo)" in cli(*command, f"{bucket}/model.pt", exits=2).err
    assert server.requests == []


def test_s3a_is_the_same_place(cli, bucket):
    cli("convert", "run", f"{bucket}/out")
    alias = bucket.replace("s3:", "s3a:")
    assert "is the input" in cli("convert", f"{bucket}/out", f"{alias}/out", "--force", exits=2).err


def test_settings_for_s3fs_are_honoured(cli, server, bucket, monkeypatch):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    cli("convert", f"{bucket}/run", f"{bucket}/out")
    cli("convert", "run", "out")
    assert objects(server, f"{bucket}/out") == contents("out")


def put_trainers_run(server, bucket, losses):
    for step, loss in losses.items():
        folder = trainer.save(step, loss=loss, run="saved")
        server.fs.put(str(folder), f"{bucket}/trainer/{folder.name}", recursive=True)
    return f"{bucket}/trainer"


def test_an_outage_is_not_taken_for_a_missing_log(cli, server, bucket):
    run = put_trainers_run(server, bucket, {1: 0.1, 2: 0.2})
    server.fault = lambda request: "503 Slow Down" if "-1/trainer_state" in request else None
    said = cli("convert", run, "out.pt", "--best", "eval_loss", "--mode", "min", exits=5).err
    assert "checkpoint-1/trainer_state.json cannot be reached" in said


def test_an_idle_look_is_only_a_listing_and_an_outage_loses_nothing(server, bucket):
    run = put_trainers_run(server, bucket, dict.fromkeys(range(1, 6), 1.0))
    watching = Watching(run, keep=1).poll()
    server.reset()
    watching.poll(1)
    assert len(server.requests) == 2 and all("list-type" in one for one in server.requests)

    put_trainers_run(server, bucket, {6: 1.0})
    for away in ("model.safetensors", ""):
        server.fault = lambda request, away=away: "503 Slow Down" if away in request else None
        watching.poll()
    server.reset()
    watching.poll()
    assert trainer.exported() == {"step-6": 6}


def test_in_a_bucket_the_best_is_a_copy(server, bucket):
    watching = Watching(
        "saved", f"{bucket}/out", choice=SelectOptions(best="eval_loss", mode="min")
    )
    for step in (1, 2):
        trainer.save(step, loss=1 / step, run="saved")
        watching.poll()
    server.fs.get(f"{bucket}/out", "out", recursive=True)
    assert trainer.exported() == {"best": 2, "step-2": 2}


@pytest.mark.parametrize(
    ("name", "header"),
    [("locked", "HTTP_CONTENT_MD5"), ("a--use1-az4--x-s3", "HTTP_X_AMZ_CHECKSUM_CRC32")],
)
def test_each_body_has_the_one_checksum_that_its_bucket_takes(
    server, bucket, monkeypatch, name, header
):
    monkeypatch.setenv("AWS_S3_DISABLE_EXPRESS_SESSION_AUTH", "true")  # moto has no sessions
    s3fs.S3FileSystem(skip_instance_cache=True).mkdir(name)
    moto, sent = server.moto, []

    def record(environ, start_response):
        if environ["REQUEST_METHOD"] == "PUT":
            sent.append([key for key in environ if key.endswith(("_MD5", "_CRC32"))])
        return moto(environ, start_response)

    monkeypatch.setattr(server, "moto", record)
    ckptconv.convert("run", f"s3://{name}/out", **SHARDED)
    assert len(sent) > 3 and all(keys == [header] for keys in sent)


@pytest.mark.parametrize("program", ["false", "/nonexistent", "echo not json"])
def test_a_failing_credential_process_is_not_blamed_on_the_network(
    cli, server, monkeypatch, program
):
    Path("config").write_text(f"[default]\ncredential_process = {program}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("AWS_CONFIG_FILE", os.path.abspath("config"))
    assert "AWS settings" in cli("inspect", "s3://bucket/model.pt", exits=2).err


def test_a_token_with_a_line_break_is_not_shown(cli, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "secret\r")
    said = cli("inspect", f"{bucket}/run", exits=2).err
    assert "line break" in said and "secret" not in said


def test_a_save_under_a_doubled_slash_is_not_passed_over(cli, bucket):
    key = "run//global_step9/mp_rank_00_model_states.pt"
    s3_client.get_client().put_object(Bucket=bucket.removeprefix("s3://"), Key=key, Body=b"1")
    assert "doubled slash" in cli("convert", f"{bucket}/run", "out.pt", exits=3).err
    assert "doubled slash" in cli("watch", f"{bucket}/run", "exports", "--once", exits=3).err
    cli("convert", f"{bucket}/run/global_step1", "out.pt")
