"""Counts of reads and bytes, which stand in for timings."""

import os
import re
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import pytest
import torch

import ckptconv
from ckptconv.engine import local
from tests.support import zero

LARGE = zero.random_weights((3000, 2000), (2000,), (1500, 1000))
SIZE = sum(tensor.nbytes for tensor in LARGE.values())


@pytest.fixture
def reads(monkeypatch):
    sizes, real = [], os.preadv
    monkeypatch.setattr(
        os,
        "preadv",
        lambda file, buffers, at: sizes.append(len(buffers[0])) or real(file, buffers, at),
    )
    return sizes


@pytest.mark.parametrize("stage", [2, 3])
def test_the_master_weights_are_read_once_and_adams_state_never(reads, stage):
    zero.write("run", LARGE, stage)
    ckptconv.inspect("run")
    assert sum(reads) < 100_000
    reads.clear()
    ckptconv.convert("run", "out.safetensors")
    assert SIZE <= sum(reads) < SIZE + 100_000
    assert len(reads) < 120


@pytest.mark.parametrize("target", ["out.safetensors", "out.pt"])
def test_copied_bytes_are_checksummed_once(monkeypatch, target):
    """Only the few chunks that also hold a header need a pass for the output's own checksum."""
    zero.write("run", LARGE, 3)
    sizes = []
    monkeypatch.setattr(local, "crc32", lambda data: sizes.append(len(data)) or zlib.crc32(data))
    ckptconv.convert("run", target)
    assert sum(sizes) < SIZE / 6


def test_checksums_that_were_passed_on_are_right():
    zero.write("run", LARGE, 3)
    ckptconv.convert("run", "out.safetensors")
    content = Path("out.safetensors").read_bytes()
    _, digits, rest = re.split(rb'(?<=crc32": ")(.{8})', content, maxsplit=1)
    assert int(digits, 16) == zlib.crc32(rest)
    ckptconv.convert("out.safetensors", "out.pt")
    with zipfile.ZipFile("out.pt") as archive:
        assert archive.testzip() is None


def test_small_tensors_share_a_write(monkeypatch):
    torch.save(zero.random_weights(*[(4, 4)] * 2000), "in.pt")
    writes, real = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *arguments: writes.append(1) or real(*arguments))
    ckptconv.convert("in.pt", "out.safetensors")
    assert len(writes) == 2  # everything, and then its checksum


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_large_tensor_is_never_whole_in_memory(dtype):
    zero.write("run", LARGE)
    ckptconv.convert("run", "warm.pt", dtype=dtype)
    tracemalloc.start()
    ckptconv.convert("run", "out.pt", dtype=dtype)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < LARGE["layer0.weight"].nbytes * 0.6
