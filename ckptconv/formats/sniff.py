"""What a file is, by its first bytes."""

from typing import Literal

from ckptconv.errors import DamagedError
from ckptconv.storage.sources import Source

Kind = Literal["zip", "torch-legacy", "pickle", "safetensors", "msgpack", "other"]

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def kind_of(source: Source) -> Kind:
    head = source.read(0, 512)
    refuse_stand_in(source.label, head)
    if head.startswith(b"PK\3\4") or b"PK\3\4".startswith(head):
        return "zip"
    if head[8:9] == b"{" and head[5:8] == b"\0\0\0":
        return "safetensors"
    if head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5", b""):
        return "torch-legacy" if _LEGACY_MAGIC in head[:32] else "pickle"
    if head.startswith(
        (b"(dp", b"(lp", b"}q", b"]q", b"ccollections\n", b"cnumpy", b"ccopy_reg\n")
    ):
        return "pickle"  # protocols 0 and 1 have no signature
    first_key = head[1:2] if 0x81 <= head[0] <= 0x8F else head[3:4] if head[0] == 0xDE else b""
    if b"\xa0" <= first_key <= b"\xc0" or first_key == b"\xd9":
        return "msgpack"  # a map whose first key is a string or nil
    return "other"


def refuse_stand_in(label: str, head: bytes) -> None:
    """Raise for what a failed download or clone leaves in a file's place."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        problem = "is empty. It was never written or downloaded: copy it again"
    elif text.startswith(b"version https://git-lfs"):
        problem = 'is a Git LFS pointer, not the file itself. Run "git lfs pull"'
    elif text.startswith((b"<!doctype html", b"<html", b"<?xml", b"<head")):
        problem = "is an HTML or XML page, not the file itself. Download it again from its raw link"
    elif len(head) >= 16 and not head.strip(b"\0"):
        problem = "starts with zeros, as an interrupted copy does. Copy it again"
    else:
        return
    raise DamagedError(f"{label} {problem}.")
