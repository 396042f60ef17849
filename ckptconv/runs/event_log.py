"""The scalars in TensorBoard's event files, which may be truncated or still growing.

Every library for these needs protobuf, and parses each of a long run's millions of events. A scalar
always has the same few fields, so searching the bytes for one tag is far quicker.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property

from ckptconv.errors import CkptconvError
from ckptconv.formats.text import read_log_bytes
from ckptconv.runs.run import Curve
from ckptconv.storage.tree import File, Folder

_FILE_NAME = re.compile(r"events\.out\.tfevents\.(?P<time>[0-9]{1,12})(\..*)?")
# The end of a record's length and that length's checksum. Then an Event's wall_time and step, and
# its Summary with one Value, as far as the length of that value's tag.
_BEFORE_TAG = (
    rb"\x00{6}.{4}\x09.{8}(\x10(?P<step>[\x80-\xff]{0,9}[\x00-\x7f]))?\x2a.{1,2}\x0a.{1,2}\x0a"
)
_START = re.compile(_BEFORE_TAG + rb"\Z", re.DOTALL)
_ANY_SCALAR = re.compile(_BEFORE_TAG + rb"(?P<size>[\x01-\x7f])(?=(?P<rest>.{1,128}))", re.DOTALL)
_MAX_START_BYTES = 40
_MAX_TAG_BYTES = 127  # a longer one has a length of two bytes
_SIMPLE_VALUE = b"\x15"
_FLOAT = struct.Struct("<f")
_SAMPLE_BYTES = 1 << 18  # at each end of a file, in which to look for the tags


class EventLog:
    """The event files in some folders, oldest first. Each is from one job."""

    def __init__(self, *folders: Folder | None) -> None:
        named = [pair for folder in filter(None, folders) for pair in folder.matching(_FILE_NAME)]
        self._files = [file for _, file in sorted(named, key=lambda pair: int(pair[0]["time"]))]
        self.read_jobs = cache(self._read_jobs)
        self.read_values = cache(self._read_values)

    @property
    def has_several_jobs(self) -> bool:
        return len(self._files) > 1

    @cached_property
    def names(self) -> set[str]:
        samples = [part for data in self._contents for part in _sample_ends(data)]
        return {tag for sample in samples for tag in _list_tags(sample)}

    def read_curve(self, metric: str) -> Curve:
        return sorted(self.read_values(metric).items())

    def find_value(self, metric: str, step: int | None) -> float | None:
        return None if step is None else self.read_values(metric).get(step)

    def read_last_step(self, metrics: Iterable[str]) -> int | None:
        """Return the last job's last step, by any of these metrics. Only its log's end is read."""
        for file in self._files[-1:]:
            with suppress(CkptconvError), file.peek():
                end = file.read(max(0, file.size - _SAMPLE_BYTES), _SAMPLE_BYTES)
                steps = [step for metric in metrics for step, _ in _find_scalars(end, metric)]
                return max(steps, default=None)
        return None

    def _read_values(self, metric: str) -> dict[int, float]:
        """Return a metric by step. Where jobs logged the same step, the last one counts."""
        return {step: value for job in self.read_jobs(metric) for step, value in job}

    def _read_jobs(self, metric: str) -> list[Curve]:
        """Return a metric's curve in each job that logged it."""
        return list(filter(None, (_find_scalars(data, metric) for data in self._contents)))

    @cached_property
    def _contents(self) -> list[bytes]:
        contents = list(map(_read_unless_unreadable, self._files))
        if any(contents):  # an empty file among others is routine: its job died before logging
            return contents
        for file in self._files:
            if file.path not in file.store.unreadable:
                file.skip_with_warning(f"{file.label} is empty, so the run has no metrics.")
        return contents


def _read_unless_unreadable(file: File) -> bytes:
    with file.warn_if_unreadable():
        return read_log_bytes(file)
    return b""


def _find_scalars(data: bytes, tag: str) -> Curve:
    name = tag.encode(errors="replace")
    if len(name) > _MAX_TAG_BYTES:
        return []
    scalar = re.escape(bytes([len(name)]) + name + _SIMPLE_VALUE) + b"(.{4})"
    curve = []
    for match in re.finditer(scalar, data, re.DOTALL):
        if start := _START.search(data, max(0, match.start() - _MAX_START_BYTES), match.start()):
            curve.append((_decode_varint(start["step"] or b""), _FLOAT.unpack(match[1])[0]))
    return curve


def _decode_varint(data: bytes) -> int:
    return sum((byte & 0x7F) << 7 * position for position, byte in enumerate(data))


def _sample_ends(data: bytes) -> list[bytes]:
    is_short = len(data) < 2 * _SAMPLE_BYTES
    return [data] if is_short else [data[:_SAMPLE_BYTES], data[-_SAMPLE_BYTES:]]


def _list_tags(data: bytes) -> Iterator[str]:
    for match in _ANY_SCALAR.finditer(data):
        size = match["size"][0]
        if match["rest"][size : size + 1] == _SIMPLE_VALUE:
            yield match["rest"][:size].decode(errors="replace")
