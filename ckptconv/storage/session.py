"""The read session, which owns every resource that a job holds while it reads."""

from __future__ import annotations

from dataclasses import dataclass

from ckptconv.errors import TRANSIENT_ERRORS, CkptconvError, DamagedError, DeniedError, extend_error
from ckptconv.storage.checksum_tracker import ChecksumTracker
from ckptconv.storage.locate import PathLike, locate
from ckptconv.storage.tree import File, Folder, Store
from ckptconv.warning_kinds import Warn, WarningText


@dataclass(frozen=True)
class Checksums:
    """The input files that weights were read from, by whether a checksum verified them."""

    verified: list[str]
    unchecked: list[str]  # these have no checksum


class ReadSession:
    """One job's stores, file versions, checksum tracker and open files.

    Read inside `with session:`, and call `finish` before trusting the result. Leaving the block
    closes the files. The block may be entered again, and a checksum is still verified only once.
    """

    def __init__(self, keeps_unpacked: bool = False) -> None:
        """Start a session. `keeps_unpacked` keeps decompressed copies between `with` blocks."""
        self.tracker = ChecksumTracker()
        self._user_locations: list[File | Folder] = []  # those that the user named
        self._keeps_unpacked = keeps_unpacked

    def __enter__(self) -> ReadSession:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None or isinstance(error, CkptconvError):
                self._raise_any_outage()
            # A file that a trainer is still writing looks damaged, but trying again may help.
            if isinstance(error, DamagedError):
                self.check_unchanged()
            if isinstance(error, CkptconvError):
                self._add_unreadable_hint(error)
        finally:
            self._close()

    def locate(self, path: PathLike) -> File | Folder:
        """Return the file or folder that the user named, and add its store to this session."""
        location = locate(path)
        self.add_location(location)
        return location

    def add_location(self, location: File | Folder) -> None:
        self._user_locations.append(location)

    @property
    def _stores(self) -> list[Store]:
        return [location.store for location in self._user_locations]

    @property
    def warnings(self) -> list[WarningText]:
        """A warning for each unreadable log, and each unreadable folder under the user's paths."""
        warnings = []
        for location in self._user_locations:
            for path, error in location.store.unreadable.items():
                is_inside = path.startswith(f"{location.path}/")
                if is_inside or not isinstance(error, DeniedError):
                    warnings.append(Warn.UNREADABLE(problem=error))
        return warnings

    @property
    def opened_paths(self) -> list[str]:
        return [path for store in self._stores for path in store.opened_versions]

    def opened_local_files(self) -> list[File]:
        local_stores = [store for store in self._stores if store.has_local_paths]
        return [File(store, path) for store in local_stores for path in store.opened_versions]

    def has_opened_under(self, path: str) -> bool:
        """Return whether the file `path`, or any file in the folder `path`, has been read."""
        return any(f"{opened}/".startswith(f"{path}/") for opened in self.opened_paths)

    @property
    def is_latency_bound(self) -> bool:
        """Whether reads wait on a network, and so gain from being large and many."""
        return any(store.latency_bound for store in self._stores)

    @property
    def unpacked_bytes(self) -> int:
        """How much of the input has been decoded or downloaded into temporary files."""
        return sum(store.unpacked_bytes for store in self._stores)

    def check_unchanged(self) -> None:
        for store in self._stores:
            store.check_unchanged()

    def finish(self) -> Checksums:
        """Finish the checksums of everything read, and check that no input has changed."""
        self._raise_any_outage()
        self.tracker.finish()
        self.check_unchanged()
        verified = self.tracker.verified
        return Checksums(sorted(verified), sorted(self.tracker.unchecked - verified))

    def start_over(self) -> None:
        """Forget what was read, for a job that moves to another checkpoint of the same run."""
        self.tracker = ChecksumTracker()
        for store in self._stores:
            store.clear_state()

    def close_unpacked(self) -> None:
        """Delete the temporary copies of what was decoded or downloaded."""
        for store in self._stores:
            store.close_unpacked()

    def _raise_any_outage(self) -> None:
        """Raise a store's outage, which readers may have skipped as one unreadable file."""
        for store in self._stores:
            if store.network_error:
                raise store.network_error

    def _add_unreadable_hint(self, error: CkptconvError) -> None:
        """Raise `error` again with the first unreadable path as a possible cause, if any.

        A metric or a checkpoint that seems to be missing may be in what could not be read.
        """
        if isinstance(error, TRANSIENT_ERRORS):
            return
        causes = [warning for warning in self.warnings if warning not in str(error)]
        if causes:
            raise extend_error(error, f"This may be why: {causes[0]}") from error

    def _close(self) -> None:
        self.tracker.abandon_unfinished()
        for store in self._stores:
            store.close_files()
        if not self._keeps_unpacked:
            self.close_unpacked()
