"""Staging on a local file system.

.NAME.ckptconv-1a2b3c4d/    beside the destination; inside it, if it cannot be renamed
    lock                    held while the run lives, so that others can tell a dead run
    new                     the output, until it is published
    old                     what it replaces
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from ckptconv.errors import OutputError, UsageError
from ckptconv.storage import renames
from ckptconv.storage.destination import Destination, Rules, Stage, is_keystone

_STAGING = re.compile(r"\..*\.ckptconv-[0-9a-f]{8}", re.DOTALL)
_MOST_LISTED = 100_000
_SECONDS_TO_LOCK = 60


@dataclass(frozen=True)
class _LocalStage(Stage):
    root: str
    sync: bool

    @contextmanager
    def file(self, name: str) -> Iterator[str]:
        yield os.path.join(self.root, name) if name else self.root


class LocalDestination(Destination):
    def __init__(self, given: str) -> None:
        self.label = given
        self.path = os.path.realpath(os.path.expanduser(given))
        self.parent, name = os.path.split(self.path)
        self.prefix = f".{name[:50]}.ckptconv-"  # short enough for any file system
        if os.path.islink(given) and os.path.isfile(given):  # replace the link, not a cached blob
            self.parent = os.path.realpath(os.path.dirname(given))
            self.path = os.path.join(self.parent, os.path.basename(given))

    def existing(self) -> list[str]:
        with self.reporting_failure():
            if not _is_folder(self.path):
                return [""] if os.path.lexists(self.path) else []
            return _files_below(self.path)

    def contains(self, path: str) -> bool:
        if not os.path.isabs(path):  # a URL
            return False
        folder, name = os.path.split(path)
        forms = (os.path.realpath(path), os.path.join(os.path.realpath(folder), name))
        return any(os.path.commonpath([self.path, form]) == self.path for form in forms)

    def check_room(self, sizes: Mapping[str, int]) -> None:
        folder = self.path
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        with self.reporting_failure():
            usage, needed = shutil.disk_usage(folder), sum(sizes.values())
        if usage.total and needed > usage.free:  # some mounts report no size at all
            raise OutputError(
                f"{self.label} needs {needed:,} bytes, and its disk has {usage.free:,} free. "
                "Make room, choose another disk, or pass a smaller --dtype."
            )

    def remove(self) -> None:
        with self.reporting_failure(), self._workspace(self.parent) as work:
            if os.path.lexists(self.path):
                os.rename(self.path, os.path.join(work, "new"))  # whole or absent, here too

    @contextmanager
    def staged(self, names: list[str], rules: Rules) -> Iterator[Stage]:
        with self.reporting_failure(), _created(self.parent):
            in_place = _is_folder(self.path) and (bool(rules.replaces_only) or self._is_fixed())
            self.sweep()
            with self._workspace(self.path if in_place else self.parent) as work:
                new = os.path.join(work, "new")
                folders = {os.path.join(new, os.path.dirname(name)) for name in names if name}
                for folder in folders:
                    os.makedirs(folder, exist_ok=True)
                yield _LocalStage(new, rules.sync)
                for folder in folders | {work} if rules.sync else ():
                    renames.sync_folder(folder)
                with renames.exclusive(self.path if in_place else self.parent):
                    self.check_replaceable(names, rules, ())  # another run may have finished first
                    if in_place:
                        self._publish_in_place(work, rules)
                    else:
                        self._publish(work)
                if rules.sync:
                    with suppress(OSError):  # it is published, so this is no longer a failure
                        renames.sync_folder(self.path if in_place else self.parent)

    @contextmanager
    def held(self) -> Iterator[None]:
        with self.reporting_failure():
            os.makedirs(self.path, exist_ok=True)
            lock = open(os.path.join(self.path, ".watch.lock"), "ab")  # noqa: SIM115
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"another watch is writing to {self.label}. Stop it first."
                ) from None
            except OSError:
                pass
            for name in filter(_STAGING.fullmatch, os.listdir(self.path)):
                LocalDestination(os.path.join(self.path, name[1:].rpartition(".")[0])).sweep()
            yield

    def _is_fixed(self) -> bool:
        """A mount point can't be renamed, and a shell would be left in the old working folder."""
        return (
            renames.is_mount_point(self.path)
            or self.contains(os.getcwd())
            or not os.access(self.parent, os.W_OK)
        )

    def _publish(self, work: str) -> None:
        new, old = os.path.join(work, "new"), os.path.join(work, "old")
        if not _is_folder(self.path):
            os.replace(new, self.path)
        elif not renames.exchange(new, self.path):
            os.rename(self.path, old)
            os.rename(new, self.path)

    def _publish_in_place(self, work: str, rules: Rules) -> None:
        only = rules.replaces_only
        outgoing = [name for name in self.existing() if not only or only.fullmatch(name)]
        _move(sorted(outgoing, key=is_keystone, reverse=True), self.path, os.path.join(work, "old"))
        os.rename(os.path.join(work, "new"), os.path.join(work, "ready"))
        _move_all(os.path.join(work, "ready"), self.path)

    def _recover(self, work: str) -> None:
        """Undo or finish a publication that stopped half-way."""
        old, ready = os.path.join(work, "old"), os.path.join(work, "ready")
        if os.path.dirname(work) == self.path:
            _move_all(ready if _is_folder(ready) else old, self.path)
        elif _is_folder(old) and not os.path.lexists(self.path):
            os.rename(old, self.path)

    @contextmanager
    def _workspace(self, folder: str) -> Iterator[str]:
        work = os.path.join(folder, self.prefix + os.urandom(4).hex())
        with ExitStack() as stack:
            try:
                os.mkdir(work)
                lock = stack.enter_context(open(os.path.join(work, "locking"), "wb"))
                with suppress(OSError):  # without locks, nothing is swept on this file system
                    fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, os.path.join(work, "lock"))
                yield work
            finally:
                self._recover(work)
                _discard(work)

    def sweep(self) -> None:
        """Clear away what killed runs left."""
        for folder in (self.parent, self.path):
            names = os.listdir(folder) if os.path.isdir(folder) else []
            for name in names:
                if name.startswith(self.prefix) and _STAGING.fullmatch(name):
                    self._sweep_one(os.path.join(folder, name))

    def _sweep_one(self, work: str) -> None:
        with suppress(OSError):
            if "lock" not in os.listdir(work):
                if time.time() - os.stat(work).st_mtime > _SECONDS_TO_LOCK:
                    _discard(work)
                return
            with open(os.path.join(work, "lock"), "r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._recover(work)
                _discard(work)


def _discard(work: str) -> None:
    """`old` is renamed first, so that a half-removed one is never restored. The lock goes last."""
    with suppress(OSError):
        os.rename(os.path.join(work, "old"), os.path.join(work, "gone"))
    for name in ("gone", "new"):
        with suppress(OSError):
            os.remove(os.path.join(work, name))
        shutil.rmtree(os.path.join(work, name), ignore_errors=True)
    shutil.rmtree(work, ignore_errors=True)


def _is_folder(path: str) -> bool:
    """Unlike os.path.isdir, this doesn't take an I/O error for a no."""
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _files_below(root: str) -> list[str]:
    found: list[str] = []
    for folder, inner, files in os.walk(root, onerror=_unless_missing):
        inner[:] = [name for name in inner if not _STAGING.fullmatch(name)]
        links = [name for name in inner if os.path.islink(os.path.join(folder, name))]
        found += [os.path.relpath(os.path.join(folder, name), root) for name in (*files, *links)]
        if len(found) > _MOST_LISTED:
            break
    return sorted(found)


def _unless_missing(error: OSError) -> None:
    """A folder that cannot be listed must not pass for an empty one."""
    if not isinstance(error, FileNotFoundError):
        raise error


def _move(names: list[str], source: str, target: str) -> None:
    for name in names:
        os.makedirs(os.path.dirname(os.path.join(target, name)), exist_ok=True)
        os.replace(os.path.join(source, name), os.path.join(target, name))
        if inner := os.path.dirname(name):
            with suppress(OSError):
                os.rmdir(os.path.join(source, inner))


def _move_all(source: str, target: str) -> None:
    _move(sorted(_files_below(source), key=is_keystone), source, target)


@contextmanager
def _created(folder: str) -> Iterator[None]:
    """Make the folders on the way, and take them back if the output fails."""
    missing = []
    while not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    if not os.path.isdir(folder):
        raise OSError(errno.ENOTDIR, f"{folder} is not a folder")
    try:
        if missing:
            os.makedirs(missing[0], exist_ok=True)
        yield
    except BaseException:
        for made in missing:
            with suppress(OSError):
                os.rmdir(made)
        raise
