"""Checks on a set of files that ranks wrote, one each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ckptconv import limits
from ckptconv.errors import DamagedError, IncompleteError, listing
from ckptconv.formats.document import Document
from ckptconv.storage.tree import File, Folder

Result = TypeVar("Result")


def require_all(
    folder: Folder, files: Mapping[int, File], count: int, name_of: Callable[[int], str]
) -> None:
    limits.check(folder.label, "ranks", count, limits.RANKS)
    if missing := [name_of(rank) for rank in range(count) if rank not in files]:
        raise IncompleteError(
            f"{folder.label} was saved by {count} ranks, and lacks {listing(missing)}. Collect the "
            "files from every node, or wait until the save has finished."
        )
    if extra := [file.name for rank, file in files.items() if rank >= count]:
        raise DamagedError(
            f"{folder.label} was saved by {count} ranks, but also holds {listing(extra)}, probably "
            "from an earlier run. Move those files away."
        )


def read_each(files: Sequence[File], read: Callable[[File], Result]) -> list[Result]:
    """In a bucket the time goes on waiting, so several are opened at once."""
    if not files or not files[0].store.latency_bound:
        return [read(file) for file in files]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(read, files))


def open_rank(file: File) -> Document:
    """torch names a zip's inner folder after the file, which exposes a copy of another rank's."""
    document = Document(file)
    inner, own = document.archive_name, file.name.rpartition(".")[0]
    if inner != own and re.sub("[0-9]+", "", inner) == re.sub("[0-9]+", "", own):
        raise DamagedError(f"{file.label} is a copy of {inner}.pt. Get that rank's own file.")
    return document


def require_agreement(what: str, values: Mapping[str, object]) -> None:
    """`values` is by file. None means that a file doesn't say."""
    known = {label: str(value) for label, value in values.items() if value is not None}
    counts = Counter(known.values())
    if len(counts) > 1:
        usual = counts.most_common(1)[0][0]
        odd = [f"{label} ({value[:80]})" for label, value in known.items() if value != usual]
        witness = next(label for label, value in known.items() if value == usual)
        raise DamagedError(
            f"the {what} of {listing(odd, 3)} differs from that of {witness} ({usual[:80]}). "
            "The files come from different saves; copy the checkpoint again."
        )
