"""Beside rclone, on SeaweedFS's S3 behind connections that are as slow as a cloud's.

python -m benchmarks.race           the race, which `make bench` runs behind the network guard
python -m benchmarks.race NAME ...  one of the libraries' transfers, as its own process
"""

import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time

from benchmarks.measure import OURS, build, cost, guarded, medians, script, show, show_ratio

SERVER_PORT, SLOW_PORT = 8333, 8334
BYTES_PER_SECOND = 40e6  # of each connection
SECONDS_PER_REQUEST = 0.02
METHODS = (b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")
STREAMS, PART_BYTES = 16, 8 << 20
FILE = "model.safetensors"


def against_rclone():
    if shutil.which("weed") and shutil.which("rclone"):
        subprocess.run(guarded(script("race")), check=True)
    else:
        show("not run", "it needs SeaweedFS's `weed`, and `rclone`")


def throttle(source, target):
    due = 0.0
    try:
        while piece := source.recv(1 << 20):
            waits = SECONDS_PER_REQUEST if piece.startswith(METHODS) else 0
            due = max(due, time.monotonic() - 0.01) + waits + len(piece) / BYTES_PER_SECOND
            time.sleep(max(0, due - time.monotonic()))
            target.sendall(piece)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        pass  # either end may hang up


class SlowConnection(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", SERVER_PORT)) as server:
            for end in (server, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=throttle, args=(server, self.request), daemon=True)
            answers.start()
            throttle(self.request, server)
            answers.join()


class SlowServer(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 128


def rclone(source, target, port=SLOW_PORT):
    return [
        *["rclone", "copyto", source, target, "--ignore-times", "--config=/dev/null"],
        *["--s3-provider=SeaweedFS", "--s3-env-auth", f"--s3-endpoint=http://127.0.0.1:{port}"],
        *[f"--s3-upload-concurrency={STREAMS}", f"--s3-chunk-size={PART_BYTES}B"],
        f"--multi-thread-streams={STREAMS}",
    ]


def wait_for_the_bucket():
    command = [*rclone(__file__, ":s3:race/ready", SERVER_PORT), "--low-level-retries=1"]
    for _ in range(60):
        time.sleep(1)
        if subprocess.run(command, capture_output=True).returncode == 0:
            return
    sys.exit("SeaweedFS did not start")


def up_by_s3fs():
    import s3fs

    s3fs.S3FileSystem().put_file(FILE, "race/s3fs", chunksize=PART_BYTES, max_concurrency=STREAMS)


def up_by_obstore():
    import obstore

    store = obstore.store.S3Store("race", client_options={"allow_http": True})
    with open(FILE, "rb") as file:
        obstore.put(store, "obstore", file, chunk_size=PART_BYTES, max_concurrency=STREAMS)


def race():
    convert = [OURS, "convert", "--no-sync", "--force"]
    uploads = {
        "ours": [*convert, FILE, f"s3://race/{FILE}"],
        "rclone": rclone(FILE, ":s3:race/rclone"),
        "s3fs": script("race", "up_by_s3fs"),
        "obstore": script("race", "up_by_obstore"),
    }
    ours, *peers = medians(*[(command, None) for command in uploads.values()], repeats=3)
    for name, theirs in zip(list(uploads)[1:], peers, strict=True):
        show_ratio(f"1 GB up, against {name}", ours, theirs)
    ours, theirs = medians(
        ([*convert, f"s3://race/{FILE}", "back.safetensors"], "back.safetensors"),
        (rclone(":s3:race/rclone", "back"), "back"),
        repeats=3,
    )
    show_ratio("1 GB down, against rclone", ours, theirs)
    cost([OURS, "diff", FILE, "back.safetensors"])


def main():
    os.environ.pop("AWS_CA_BUNDLE", None)  # rclone refuses one for a plain http endpoint
    os.environ.update(
        AWS_ACCESS_KEY_ID="race",
        AWS_SECRET_ACCESS_KEY="race",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{SLOW_PORT}",
    )
    build("zero_run", "zero", 3)
    cost([OURS, "convert", "zero", FILE])
    os.mkdir("data")
    weed = ["weed", "server", "-s3", f"-s3.port={SERVER_PORT}", "-ip=127.0.0.1", "-dir=data"]
    weed += ["-volume.max=200", "-master.telemetry=false"]
    with subprocess.Popen(weed, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            slow = SlowServer(("127.0.0.1", SLOW_PORT), SlowConnection)
            threading.Thread(target=slow.serve_forever, daemon=True).start()
            wait_for_the_bucket()
            race()
        finally:
            server.kill()


if __name__ == "__main__":
    globals()[sys.argv[1] if sys.argv[1:] else "main"]()
