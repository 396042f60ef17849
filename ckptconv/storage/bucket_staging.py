"""Writing to a bucket, which has no rename.

Each file is made on the local disk and then uploaded in parts. Some files wait under a hidden
prefix until everything has been verified, and are then copied into place by the server: the
entry points (the files that a loader starts from), or all of them when there is an old output.
"""

from __future__ import annotations

import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from ckptconv.errors import IncompleteError, OutputError, UsageError
from ckptconv.storage.bucket import BucketStore
from ckptconv.storage.destination import ONE_FILE, Destination, IsEntryPoint, Rules, Stage
from ckptconv.storage.remote import first_line
from ckptconv.storage.tree import Folder

_LEAST_PART_BYTES = 16 << 20
_MOST_PARTS = 9000  # S3 allows 10,000 in one upload


def _joined(url: str, name: str) -> str:
    """The URL of the file `name` in the output at `url`."""
    return url if name == ONE_FILE else f"{url}/{name}"


def _request_write(store: BucketStore, url: str, request: Callable[[], object]) -> None:
    """Make a request that changes the bucket, with retries. A failure becomes an OutputError."""
    try:
        store.retrying(url, request)
    except (IncompleteError, UsageError) as error:
        raise OutputError(
            f"{store.url} could not be written: {first_line(error.__cause__ or error)}. "
            "Check the bucket's name, the permissions and the network."
        ) from error


@dataclass(frozen=True)
class _BucketStage(Stage):
    """Hands out a temporary local path for each file, and uploads the file once it is written."""

    store: BucketStore
    urls: Mapping[str, str]  # where each file is uploaded to, by name
    sync: bool = False

    @contextmanager
    def file(self, name: str) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="ckptconv-") as folder:
            path = os.path.join(folder, "file")
            yield path
            url = self.urls[name]
            _request_write(self.store, url, partial(self._upload, path, url))

    def _upload(self, path: str, url: str) -> None:
        part_bytes = max(_LEAST_PART_BYTES, os.path.getsize(path) // _MOST_PARTS)
        remote = self.store.fs.open(url, "wb", block_size=part_bytes, autocommit=False)
        try:
            with open(path, "rb") as local:
                shutil.copyfileobj(local, remote, part_bytes)
            remote.close()
            remote.commit()
        except BaseException:
            with suppress(Exception):
                remote.discard()  # aborts the multipart upload, whose parts would cost money
                remote.closed = True
            raise


class BucketDestination(Destination):
    """An output in a bucket: one object, or all the objects under a prefix."""

    def __init__(self, url: str, is_entry_point: IsEntryPoint) -> None:
        self.store = BucketStore(url)
        self._is_entry_point = is_entry_point
        self.label = self.path = self.store.url

    def existing(self) -> list[str]:
        files = Folder(self.store, self.path).walk()
        names = [file.path.removeprefix(f"{self.path}/") for file in files]
        if names:
            return names
        is_file = self.store.retrying(self.path, lambda: bool(self.store.fs.isfile(self.path)))
        return [ONE_FILE] if is_file else []

    def contains(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.path}/")

    def lies_inside(self, path: str) -> bool:
        return f"{self.path}/".startswith(f"{path}/")

    def check_room(self, sizes: Mapping[str, int]) -> None:
        """Raise unless the largest file fits on the local disk, where it is made."""
        folder = tempfile.gettempdir()
        largest = max(sizes.values())
        if largest > shutil.disk_usage(folder).free:
            raise OutputError(
                f"{self.label}: a file of {largest:,} bytes doesn't fit in {folder}, where it is "
                "made. Set TMPDIR, or pass a smaller --max-shard-size."
            )

    def remove(self) -> None:
        """Delete the output, entry points first, so that nobody loads a part of it."""
        names = sorted(self.existing(), key=self._is_entry_point, reverse=True)
        self._delete([_joined(self.path, name) for name in names])

    def _delete(self, urls: list[str]) -> None:
        def delete(url: str) -> None:
            with suppress(FileNotFoundError):
                self.store.fs.rm_file(url)

        for url in urls:
            _request_write(self.store, url, partial(delete, url))

    @contextmanager
    def staged(
        self, names: list[str], rules: Rules, check_again: Callable[[], None] = lambda: None
    ) -> Iterator[Stage]:
        """Yield a stage to upload `names` through, and publish them if the block succeeds.

        Nothing is checked again: a bucket has no lock, and by then it holds our own uploads.
        """
        before = self.existing()
        # Only a file that replaces nothing, and that no loader starts from, goes straight in place.
        if before or names == [ONE_FILE]:
            waiting = names
        else:
            waiting = list(filter(self._is_entry_point, names))
        upload_urls = self._upload_urls(names, waiting)
        leftovers = list(upload_urls.values())  # until the output is whole, a failure removes all
        try:
            with self.reporting_failure():
                yield _BucketStage(self.store, upload_urls)

            # Old entry points go first and new ones come last, so no loader sees a mixture.
            old = _files_to_replace(before, rules)
            old_entry_points = filter(self._is_entry_point, old)
            self._delete([_joined(self.path, name) for name in old_entry_points])
            for name in sorted(waiting, key=self._is_entry_point):
                self._copy(source=upload_urls[name], target=_joined(self.path, name))
            leftovers = [upload_urls[name] for name in waiting]

            not_overwritten = [name for name in old if name not in upload_urls]
            self._delete([_joined(self.path, name) for name in not_overwritten])
        finally:
            with suppress(OutputError):
                self._delete(leftovers)

    def _upload_urls(self, names: list[str], waiting: list[str]) -> dict[str, str]:
        """Where each file is uploaded to: its final place, or a hidden one if it has to wait."""
        folder = posixpath.dirname(self.path) if names == [ONE_FILE] else self.path
        hidden = f"{folder}/.staging.ckptconv-{os.urandom(4).hex()}"
        urls = {name: _joined(self.path, name) for name in names}
        for index, name in enumerate(waiting):
            urls[name] = f"{hidden}/{index}"
        return urls

    def _copy(self, source: str, target: str) -> None:
        _request_write(self.store, target, partial(self.store.fs.cp_file, source, target))


def _files_to_replace(existing: list[str], rules: Rules) -> list[str]:
    """The files of an old folder that make way for the new output."""
    in_folder = [name for name in existing if name != ONE_FILE]  # one file is just overwritten
    if rules.replaces_only is None:
        return in_folder
    return [name for name in in_folder if rules.replaces_only.fullmatch(name)]
