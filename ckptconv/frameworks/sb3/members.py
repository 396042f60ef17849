"""Recognising a Stable-Baselines3 zip by its members."""

import calendar
import posixpath
import struct

from ckptconv.formats.zip_archive import read_first_name, read_members
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File

DATA = "data"
WEIGHTS = "policy.pth"
VERSION = "_stable_baselines3_version"
V2_WEIGHTS = "parameters"  # Stable-Baselines 2's, as an .npz
_FIRST_MEMBER_TIME = struct.Struct("<10xHH")  # the time and the date, as MS-DOS packs them


def read_sb3_members(file: File) -> dict[str, Source] | None:
    """Return the members of a Stable-Baselines3 zip, or None for any other zip.

    They may be inside one folder, as they are when somebody has zipped them again.
    """
    if read_first_name(file).endswith(b"/data.pkl"):
        return None  # a torch file, whose long directory needn't be read twice
    members = read_members(file)
    names = [name for name in members if posixpath.basename(name) in (WEIGHTS, V2_WEIGHTS)]
    prefixes = [name.removesuffix(posixpath.basename(name)) for name in names]
    if len(prefixes) != 1 or prefixes[0] + DATA not in members:
        return None
    return {name.removeprefix(prefixes[0]): member for name, member in members.items()}


def read_save_time(file: File) -> float | None:
    """Return the local time at which a zip's first member was written, if it records one."""
    time, date = _FIRST_MEMBER_TIME.unpack(file.read(0, _FIRST_MEMBER_TIME.size))
    year, month, day = 1980 + (date >> 9), (date >> 5) & 15, date & 31
    if year == 1980 or not 1 <= month <= 12:
        return None
    return calendar.timegm((year, month, day, time >> 11, (time >> 5) & 63, 2 * (time & 31)))
