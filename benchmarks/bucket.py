"""Requests, bytes and processor time against moto's S3. Its own speed is no cloud's."""

import os
from collections import Counter
from pathlib import Path

from benchmarks.measure import OURS, build, cost, show


def convert_in_a_bucket():
    import s3fs

    from tests.support.s3 import S3

    server, found = S3(), []
    os.environ.update(server.environment)
    bucket = s3fs.S3FileSystem()
    bucket.mkdir("runs")
    for count in (10, 60):  # two sizes, so that start-up can be subtracted
        build("blank_zero_run", f"zero{count}", 3, 8, count, 4_000_000)
        bucket.put(f"zero{count}", f"runs/zero{count}", recursive=True)
        size = sum(path.stat().st_size for path in Path(f"zero{count}").rglob("*.pt"))
        server.reset()
        command = [OURS, "convert", f"s3://runs/zero{count}", f"s3://runs/{count}.safetensors"]
        found.append((size, cost([*command, "--dtype", "bfloat16"]).cpu_seconds))
        requests = dict(Counter(request.split()[0] for request in server.requests))
        show(
            f"{size / 1e6:.0f} MB of masters on 8 ranks to bf16",
            f"fetched {server.sent / size:.1%}, {requests}",
        )
    (small, first), (large, second) = found
    show("processor time for each further GB", f"{(second - first) / (large - small) * 1e9:.1f} s")
