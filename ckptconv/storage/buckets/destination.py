"""Writing an output to a bucket, which has no rename.

Every upload stays hidden until all files have been verified. They then appear one by one. Entry
points, the files that a loader starts from, are removed first and added last. Meanwhile the folder
holds a marker file, so that a later run can recognize what a killed run left as ckptconv's output.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from ckptconv.errors import (
    CkptconvError,
    DeniedError,
    MissingError,
    OutputError,
    extend_error,
    format_names,
)
from ckptconv.storage.buckets.store import BucketStore, Upload
from ckptconv.storage.destination import (
    ONE_FILE,
    Destination,
    IsEntryPoint,
    Placeholder,
    ReplaceOptions,
    StagingArea,
    Writer,
)
from ckptconv.storage.threads import map_in_threads
from ckptconv.storage.tree import Folder
from ckptconv.warning_kinds import Warn, WarningText

_MARKER = ".output.ckptconv-unfinished"
_V1_0_STAGING_PREFIX = ".staging.ckptconv-"
_REQUEST_THREADS = 16
_MAX_LEFTOVERS_NAMED = 20


@dataclass(frozen=True)
class _BucketStage(StagingArea):
    """An upload for each file, by its name."""

    store: BucketStore
    uploads: dict[str, Upload] = field(default_factory=dict)

    def writer(
        self, name: str, size: int, placeholders: Iterable[Placeholder]
    ) -> AbstractContextManager[Writer]:
        return self.uploads[name].writer(size, placeholders)

    def choose_stream_count(self, size: int) -> int:
        return self.store.choose_stream_count(size)

    def receipt(self, name: str) -> object:
        return self.uploads[name].receipt

    def accept_receipt(self, name: str, receipt: object) -> None:
        self.uploads[name].receipt = receipt


class BucketDestination(Destination):
    """An output in a bucket: one object, or all the objects under a prefix."""

    def __init__(self, store: BucketStore, is_entry_point: IsEntryPoint) -> None:
        self.store = store
        self.path = store.url
        self.label = store.label(store.url)
        self._is_entry_point = is_entry_point
        self._one_file_options: ReplaceOptions | None = None
        self._leftovers: list[str] = []  # what could not be deleted

    def expect_one_file(self, options: ReplaceOptions) -> None:
        self._one_file_options = options

    def list_existing(self) -> list[str]:
        self.store.clear_state()
        try:
            location = self.store.locate()
        except MissingError:
            return []
        except DeniedError as denied:
            # Without permission to list, S3 doesn't tell a missing object from a forbidden one.
            if self._one_file_options is None:
                raise
            if self._one_file_options.force:
                return []
            advice = "To write it without knowing whether it exists, pass --force."
            raise extend_error(denied, advice) from denied
        if not isinstance(location, Folder):
            return [ONE_FILE]
        names = [location.relative(file) for file in location.walk()]
        if self.store.unreadable:
            raise next(iter(self.store.unreadable.values()))
        return names

    def is_partly_published(self) -> bool:
        names = self.store.entries(self.path)
        return any(name.startswith((_MARKER, _V1_0_STAGING_PREFIX)) for name in names)

    def contains(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.path}/")

    def is_inside(self, path: str) -> bool:
        return f"{self.path}/".startswith(f"{path}/")

    def check_free_space(self, sizes: Mapping[str, int]) -> None:
        self.store.check_free_space(max(sizes.values()))

    def remove(self) -> None:
        """Delete the output, entry points first, so that nobody loads a part of it."""
        for name in sorted(self.list_existing(), key=self._is_entry_point, reverse=True):
            self.store.delete(self._get_url(name))
        if self.is_partly_published():
            self.store.delete(self._get_url(_MARKER))

    @contextmanager
    def staged(
        self, names: list[str], options: ReplaceOptions, check_again: Callable[[], None]
    ) -> Iterator[StagingArea]:
        """Yield a stage to upload `names` through, and publish them if the block succeeds."""
        staging_area = _BucketStage(self.store)

        def begin(name: str) -> None:
            staging_area.uploads[name] = self.store.begin_upload(self._get_url(name))

        with self._report_leftovers():
            try:
                map_in_threads(begin, names, _REQUEST_THREADS)
                with self.report_os_errors():
                    yield staging_area
                check_again()  # another run may have finished first
                self._publish(staging_area.uploads, options)
            finally:
                self._clean_up_uploads(list(staging_area.uploads.values()))
            with suppress(CkptconvError):  # listing uploads needs a separate permission
                urls = {upload.url for upload in staging_area.uploads.values()}
                self._clean_up_uploads(self.store.list_abandoned_uploads(self.path, urls))

    def _get_url(self, name: str) -> str:
        return self.path if name == ONE_FILE else f"{self.path}/{name}"

    def _publish(self, uploads: Mapping[str, Upload], options: ReplaceOptions) -> None:
        if ONE_FILE in uploads:
            uploads[ONE_FILE].finish()
            return
        old = self.list_existing()
        if options.replaces_only:
            old = list(filter(options.replaces_only.fullmatch, old))
        marker = self._get_url(_MARKER)

        steps: deque[Callable[[], None]] = deque([partial(self.store.put_empty, marker)])
        for name in filter(self._is_entry_point, old):
            steps.append(partial(self.store.delete, self._get_url(name)))
        for name in sorted(uploads, key=self._is_entry_point):
            steps.append(uploads[name].finish)
        try:
            _run_steps(steps)
        except CkptconvError as error:
            advice = f"{self.label} may be incomplete until the command is repeated with --force."
            raise extend_error(error, advice) from error
        finally:
            if not steps:
                stale = [self._get_url(name) for name in old if name not in uploads]
                self._try_to_delete([*stale, marker])

    def _try_to_delete(self, urls: list[str]) -> None:
        for url in urls:
            try:
                self.store.delete(url)
            except OutputError:
                self._leftovers.append(self.store.label(url))

    def _clean_up_uploads(self, uploads: list[Upload]) -> None:
        leftovers = map_in_threads(lambda upload: upload.clean_up(), uploads, _REQUEST_THREADS)
        self._leftovers += filter(None, leftovers)

    @contextmanager
    def _report_leftovers(self) -> Iterator[None]:
        """Tell the user what could not be deleted, however the block ends."""
        self._leftovers = []
        try:
            yield
        except CkptconvError as error:
            if self._leftovers:
                raise extend_error(error, self._make_leftovers_warning()) from error
            raise
        except KeyboardInterrupt as interrupt:
            if self._leftovers:
                interrupt.args = (self._make_leftovers_warning(),)
            raise
        self.warnings = [self._make_leftovers_warning()] if self._leftovers else []

    def _make_leftovers_warning(self) -> WarningText:
        names = format_names(dict.fromkeys(self._leftovers), _MAX_LEFTOVERS_NAMED)
        return Warn.NOT_DELETED(names=names)


def _run_steps(steps: deque[Callable[[], None]]) -> None:
    """Run each step in turn. On Ctrl-C, finish the rest first, since the old output is gone."""

    def run_remaining() -> None:
        while steps:
            steps[0]()
            steps.popleft()

    try:
        run_remaining()
    except KeyboardInterrupt:
        run_remaining()
        raise
