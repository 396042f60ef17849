import itertools
import os
import uuid
from pathlib import Path

import pytest
import s3fs
import torch

import ckptconv
from ckptconv.storage import bucket_staging, remote
from tests.support import zero
from tests.support.cases import case, contents, described
from tests.support.s3 import S3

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
    server.fault = lambda request: (
        fault if next(counter) % 17 == 9 and "uploadId" not in request else None
    )
    ckptconv.convert(f"{bucket}/run", f"{bucket}/out", **SHARDED)
    copies = [
        request for request in server.requests if request.startswith("PUT") and "/out/" in request
    ]
    assert "index.json" in copies[-1]
    server.reset()
    ckptconv.convert("run", "out", **SHARDED)
    assert objects(server, f"{bucket}/out") == contents("out")


def test_one_file_and_overwriting(cli, server, bucket):
    cli("convert", "run", f"{bucket}/model.pt")
    cli("diff", f"{bucket}/model.pt", "run")
    cli("convert", "run", f"{bucket}/model.pt", exits=2)
    cli("convert", "run", f"{bucket}/out", "--max-shard-size", "3MB")
    cli("convert", "run", f"{bucket}/out", "--force")
    assert sorted(objects(server, f"{bucket}/out")) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]
    assert not [path for path in server.fs.find(bucket) if "ckptconv" in path]
    cli("convert", f"{bucket}/out", bucket, "--force", exits=2)
    assert "does not exist" in cli("inspect", f"{bucket}/nothing", exits=2).err


@pytest.mark.parametrize("has_old_output", [False, True])
def test_a_failed_upload_is_aborted_and_leaves_what_was_there(
    server, bucket, monkeypatch, has_old_output
):
    if has_old_output:
        ckptconv.convert(case("hf-tied").source, f"{bucket}/out")
    before = objects(server, bucket)
    monkeypatch.setattr(bucket_staging, "_LEAST_PART_BYTES", 5 << 20)
    server.fault = lambda request: "403 Forbidden" if "partNumber=2" in request else None
    with pytest.raises(ckptconv.OutputError):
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
