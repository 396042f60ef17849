"""Run by test_on_ray.py behind the network guard: converts on a cluster of two nodes."""

import os
import signal
import threading
import time

import ray
import s3fs
from ray.cluster_utils import Cluster

import ckptconv
from ckptconv.cli.main import run
from tests.support.s3 import S3


def kill_one_worker(killed):
    """Our own cluster's, while it has an output file open."""
    import psutil

    while not killed:
        for process in psutil.Process().children(recursive=True):
            try:
                if "_write" in process.cmdline()[0] and any(
                    "/new/" in f.path for f in process.open_files()
                ):
                    os.kill(process.pid, signal.SIGKILL)
                    return killed.append(process.pid)
            except (psutil.Error, IndexError):
                time.sleep(0)


os.environ.update(S3().environment)
cluster = Cluster()
try:
    for _ in range(2):
        cluster.add_node(
            num_cpus=1,
            object_store_memory=100 << 20,
            include_dashboard=False,
            node_ip_address="127.0.0.1",
        )
    assert (
        run(["convert", "run", "by_flag", "--max-shard-size", "40MB", "--ray", cluster.address])
        == 0
    )
    ray.init(cluster.address)
    assert len(ray.nodes()) == 2
    killed = []
    threading.Thread(target=kill_one_worker, args=(killed,), daemon=True).start()
    report = ckptconv.convert("run", "after_a_kill", max_shard_size="40MB", ray="auto")
    assert killed and len(report.checksums.verified) == 3
    assert run(["convert", "damaged", "never", "--max-shard-size", "40MB", "--ray"]) == 4
    bucket = s3fs.S3FileSystem()
    bucket.mkdir("models")
    ckptconv.convert("run", "s3://models/out", max_shard_size="40MB", ray="auto")
    bucket.get("models/out", "from_a_bucket", recursive=True)
finally:
    ray.shutdown()
    cluster.shutdown()
