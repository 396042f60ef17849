"""Opening and checking a set of files that the ranks of a training job wrote, one each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from ckptconv import limits
from ckptconv.core.facts import Assumption
from ckptconv.errors import DamagedError, IncompleteError, Suggestion, format_names, suggest_setting
from ckptconv.formats.document import Document
from ckptconv.storage.threads import map_in_threads
from ckptconv.storage.tree import File, Folder

Result = TypeVar("Result")

_MAX_CONCURRENT_READS = 16
_MAX_SHOWN_VALUE_LENGTH = 80
# Any of the files may be the only copy of some weights, so the advice leaves them where they are.
_ONE_SAVE_ADVICE = "Copy the files of one save into a new folder, and convert that."


def require_all(
    folder: Folder, files: Mapping[int, File], count: int, name_of: Callable[[int], str]
) -> None:
    """Raise unless `files` has exactly the ranks 0 to `count` - 1.

    `name_of` gives the name that a rank's file should have, for the message.
    """
    limits.check(folder.label, "ranks", count, limits.RANKS)
    missing = [name_of(rank) for rank in range(count) if rank not in files]
    if missing:
        raise IncompleteError(
            f"{folder.label} was saved by {count} ranks, and lacks {format_names(missing)}. "
            "Collect the files from every node, or wait until the save has finished."
        )
    extra = [file.name for rank, file in files.items() if rank >= count]
    if extra:
        raise DamagedError(
            f"{folder.label} was saved by {count} ranks, but also holds {format_names(extra)}, "
            f"perhaps from an earlier run. {_ONE_SAVE_ADVICE}"
        )


def make_mixed_saves_error(folder: Folder, names: Iterable[str]) -> DamagedError:
    """Return the error for a folder with the files `names`, which no one save writes together."""
    return DamagedError(
        f"{folder.label} holds files of two saves: {format_names(names)}. {_ONE_SAVE_ADVICE}"
    )


def read_each(files: Sequence[File], read: Callable[[File], Result]) -> list[Result]:
    """Call `read` on each file, and return the results in order.

    Reads from a bucket are latency-bound, so there several files are read concurrently.
    """
    if not files or not files[0].store.latency_bound:
        return [read(file) for file in files]
    return map_in_threads(read, files, _MAX_CONCURRENT_READS)


def open_rank(file: File) -> Document:
    """Open one rank's torch file, and refuse it if it is a renamed copy of another rank's.

    torch names the folder inside a zip after the file that it wrote, which exposes such a copy.
    """
    document = Document(file)
    written_as = document.archive_name
    stem = file.name.rpartition(".")[0]
    if written_as != stem and _strip_digits(written_as) == _strip_digits(stem):
        raise DamagedError(f"{file.label} is a copy of {written_as}.pt. Get that rank's own file.")
    return document


def _strip_digits(name: str) -> str:
    return re.sub("[0-9]+", "", name)


def require_agreement(what: str, values: Mapping[str, object]) -> None:
    """Raise if the files disagree about `what`, and blame those in the minority.

    `values` maps each file's label to its value, or to None if that file doesn't say.
    """
    known = {label: str(value) for label, value in values.items() if value is not None}
    counts = Counter(known.values())
    if len(counts) <= 1:
        return
    majority, _ = counts.most_common(1)[0]
    agreeing = [label for label, value in known.items() if value == majority]
    differing = [
        f"{label} ({value[:_MAX_SHOWN_VALUE_LENGTH]})"
        for label, value in known.items()
        if value != majority
    ]
    raise DamagedError(
        f"the {what} of {format_names(differing, limit=3)} differs from that of {agreeing[0]} "
        f"({majority[:_MAX_SHOWN_VALUE_LENGTH]}). "
        "The files come from different saves; copy the checkpoint again."
    )


def make_rank_count_assumption(label: str, found: int) -> Assumption:
    """Return the assumption that a save which records no world size has its last ranks."""
    counted = "one rank" if found == 1 else f"{found:,} ranks"
    problem = (
        f"{label} has the files of {counted}, and doesn't record how many saved it. "
        "Without the last, tensors would be cut short or absent."
    )
    suggestions = [
        Suggestion("To check them against the model that was trained:", ["--base", "BASE"]),
        suggest_setting("Or state how many ranks there were:", ranks="N"),
    ]
    return Assumption(problem, "ranks", str(found), suggestions, is_about_missing_data=True)
