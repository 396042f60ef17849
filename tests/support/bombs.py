"""A file past each limit."""

import pickle
import zipfile

import torch


def _nested(path):
    path.write_bytes(b"\x80\x02" + b"}X\x01\x00\x00\x00a" * 5000 + b"N" + b"s" * 5000 + b".")


def _shared_references(path):
    value = {"w": torch.ones(1)}
    for _ in range(40):
        value = {"a": value, "b": value}
    torch.save(value, path)


def _inflated(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a/data.pkl", pickle.dumps({}))
    data = bytearray(path.read_bytes())
    claimed = data.index(b"PK\1\2") + 24
    data[claimed : claimed + 4] = (4_000_000_000).to_bytes(4, "little")
    path.write_bytes(data)


def _header(text):
    return lambda path: path.write_bytes(len(text()).to_bytes(8, "little") + text())


BOMBS = {
    "opcodes": lambda path: path.write_bytes(b"\x80\x02" + b"N0" * 6_000_000 + b"N."),
    "containers": lambda path: path.write_bytes(b"\x80\x04]" + b"}a" * 6_000_000 + b"."),
    "stack": lambda path: path.write_bytes(b"\x80\x02" + b"N" * 3_000_000 + b"."),
    "nesting": _nested,
    "shared references": _shared_references,
    "inflated size": _inflated,
    "a stride of 0": lambda path: torch.save({"a.w": torch.ones(1).expand(10**6, 10**6)}, path),
    "header size": lambda path: path.write_bytes((4 * 10**9).to_bytes(8, "little") + b'{"a"'),
    "tensor count": _header(lambda: b"{" + b'"a":{},' * 600_000 + b'"b":{}}'),
    "header nesting": _header(lambda: b'{"a":' + b"[" * 100_000),
    "msgpack nesting": lambda path: path.write_bytes(b"\x81\xa1a" * 5000 + b"\0"),
}
