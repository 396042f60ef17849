"""Whole processes, timed in turn. This one stays small, since a child's peak starts at its size."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.environments import RECIPES

OURS = Path(sys.executable).with_name("ckptconv")
REPEATS = int(os.environ.get("BENCH_REPEATS", 9))


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    read: int  # bytes that came from the disk
    cpu_seconds: float
    least_seconds: float  # of any one run


def remove(*paths):
    for path in map(Path, paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def cost(command, exits=0):
    """Each run starts with nothing waiting to be written."""
    os.sync()
    with tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        errors.seek(0)
        assert process.returncode == exits, (command, errors.read()[-2000:])
    return Cost(
        seconds,
        usage.ru_maxrss * 1024 / 1e6,
        usage.ru_inblock * 512,
        usage.ru_utime + usage.ru_stime,
        seconds,
    )


def medians(*sides, repeats=REPEATS):
    """Each side is (command, its output). The first round warms the cache, and isn't counted.

    A virtual machine hands its free pages back every two seconds, and is slow to get them again.
    So each run directly follows the removal of its own last output, whose pages it can take. Those
    of the other side's may be too scattered for it. A random pause before that keeps the rounds
    from falling into step with those two seconds, which would always slow the same side.
    """
    pauses = random.Random(0)
    costs = [[] for _ in sides]
    for _ in range(repeats + 1):
        for found, (command, output) in zip(costs, sides, strict=True):
            if output:
                os.sync()
                time.sleep(pauses.random() / 2)
                remove(output)
            found.append(cost(command))
    return [_median(found[1:]) for found in costs]


def _median(costs):
    median = Cost(*map(statistics.median, zip(*costs, strict=True)))
    return median._replace(least_seconds=min(one.seconds for one in costs))


def script(module, *arguments, python=sys.executable):
    return [python, "-m", f"benchmarks.{module}", *arguments]


def guarded(command):
    return [RECIPES / "offline", *command]


def build(*arguments):
    cost(guarded(script("inputs", *arguments)))


def evict(folder):
    os.sync()
    for path in Path(folder).rglob("*.pt"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def show(work, text):
    print(f"  {work:<46}{text}", flush=True)


def show_ratio(work, ours, peer):
    ratio = ours.seconds / peer.seconds
    verdict = f"{1 / ratio:5.1f} times faster" if ratio < 0.6 else f"{ratio:5.2f} times its time"
    show(
        work,
        f"{ours.seconds:6.2f} s {ours.megabytes:4.0f} MB | {peer.seconds:6.2f} s"
        f" {peer.megabytes:5.0f} MB | {verdict}"
        f" | at best {ours.least_seconds:.2f} s, {peer.least_seconds:.2f} s",
    )
