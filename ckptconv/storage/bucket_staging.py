"""Writing to a bucket, which has no rename.

Each file is made on the local disk and then uploaded in parts. Those that a loader starts from,
and all of them when there is an old output, wait under a hidden prefix until everything has been
verified, and are then copied into place by the server.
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
from ckptconv.storage.destination import Destination, Rules, Stage, is_keystone
from ckptconv.storage.remote import first_line
from ckptconv.storage.tree import Folder

_PART, _MOST_PARTS = 16 << 20, 9000


def _joined(url: str, name: str) -> str:
    return f"{url}/{name}" if name else url


def _writing(store: BucketStore, url: str, request: Callable[[], object]) -> None:
    try:
        store.retrying(url, request)
    except (IncompleteError, UsageError) as error:
        raise OutputError(
            f"{store.url} could not be written: {first_line(error.__cause__ or error)}. "
            "Check the bucket's name, the permissions and the network."
        ) from error


@dataclass(frozen=True)
class _BucketStage(Stage):
    store: BucketStore
    urls: Mapping[str, str]
    sync: bool = False

    @contextmanager
    def file(self, name: str) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="ckptconv-") as folder:
            yield (path := os.path.join(folder, "file"))
            _writing(self.store, self.urls[name], partial(self._upload, path, self.urls[name]))

    def _upload(self, path: str, url: str) -> None:
        part = max(_PART, os.path.getsize(path) // _MOST_PARTS)
        remote = self.store.fs.open(url, "wb", block_size=part, autocommit=False)
        try:
            with open(path, "rb") as local:
                shutil.copyfileobj(local, remote, part)
            remote.close()
            remote.commit()
        except BaseException:
            with suppress(Exception):
                remote.discard()  # aborts the multipart upload, whose parts would cost money
                remote.closed = True
            raise


class BucketDestination(Destination):
    def __init__(self, url: str) -> None:
        self.store = BucketStore(url)
        self.label = self.path = self.store.url

    def existing(self) -> list[str]:
        names = [file.path[len(self.path) + 1 :] for file in Folder(self.store, self.path).walk()]
        return names or [""] * self.store.retrying(
            self.path, lambda: bool(self.store.fs.isfile(self.path))
        )

    def contains(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.path}/")

    def check_room(self, sizes: Mapping[str, int]) -> None:
        folder, largest = tempfile.gettempdir(), max(sizes.values())
        if largest > shutil.disk_usage(folder).free:
            raise OutputError(
                f"{self.label}: a file of {largest:,} bytes doesn't fit in {folder}, where it is "
                "made. Set TMPDIR, or pass a smaller --max-shard-size."
            )

    def remove(self) -> None:
        self._delete(
            [_joined(self.path, name) for name in sorted(self.existing(), key=is_keystone)[::-1]]
        )

    def _delete(self, urls: list[str]) -> None:
        def delete(url: str) -> None:
            with suppress(FileNotFoundError):
                self.store.fs.rm_file(url)

        for url in urls:
            _writing(self.store, url, partial(delete, url))

    @contextmanager
    def staged(self, names: list[str], rules: Rules) -> Iterator[Stage]:
        folder = posixpath.dirname(self.path) if names == [""] else self.path
        hidden, before = f"{folder}/.staging.ckptconv-{os.urandom(4).hex()}", self.existing()
        waiting = [name for name in names if before or not name or is_keystone(name)]
        urls = {name: _joined(self.path, name) for name in names}
        urls |= {name: f"{hidden}/{index}" for index, name in enumerate(waiting)}
        leftovers = list(urls.values())
        try:
            with self.reporting_failure():
                yield _BucketStage(self.store, urls)
            only = rules.replaces_only
            old = [name for name in before if name and (not only or only.fullmatch(name))]
            self._delete([_joined(self.path, name) for name in old if is_keystone(name)])
            for name in sorted(waiting, key=is_keystone):
                url = _joined(self.path, name)
                _writing(self.store, url, partial(self.store.fs.cp_file, urls[name], url))
            leftovers = [urls[name] for name in waiting]
            self._delete([_joined(self.path, name) for name in old if name not in urls])
        finally:
            with suppress(OutputError):
                self._delete(leftovers)
