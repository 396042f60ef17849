"""Writing an output on a local file system, so that it appears complete or not at all.

The output is first written in a hidden work folder:

    .NAME.ckptconv-1a2b3c4d/
        lock     held while the run is alive, so that others can detect a dead run
        new      the output, until it is published
        ready    `new`, renamed once the old files have been moved out (only when in place)
        old      what the output replaces
        gone     `old`, renamed before it is deleted

Usually the work folder is beside the destination, and a rename publishes the output. If the
destination cannot be renamed, or must keep other files, the output is published "in place": the
work folder is inside the destination, and files move one by one. Entry points, the files that a
loader starts from, are then removed first and added last.
"""

from __future__ import annotations

import errno
import os
import posixpath
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from ckptconv.errors import OutputError, UsageError
from ckptconv.storage import output_file, paths, system, work_folders
from ckptconv.storage.destination import (
    ONE_FILE,
    Destination,
    IsEntryPoint,
    Placeholder,
    ReplaceOptions,
    StagingArea,
    Writer,
)

_MAX_NAME_LENGTH = 50  # of NAME in a work folder's name, to fit any file system


class _LocalStage(StagingArea):
    """A stage that writes files under `root`, which is a work folder's `new`."""

    def __init__(self, root: str, sync: bool) -> None:
        self.root = root
        self.sync = sync

    def writer(
        self, name: str, size: int, placeholders: Iterable[Placeholder]
    ) -> AbstractContextManager[Writer]:
        path = self.root if name == ONE_FILE else os.path.join(self.root, name)
        return output_file.create(path, size, self.sync)


class LocalDestination(Destination):
    """An output file or folder on a local file system."""

    def __init__(self, given: str, is_entry_point: IsEntryPoint) -> None:
        self.label = given
        self._is_entry_point = is_entry_point
        self._given = os.path.expanduser(given)
        self.path = paths.resolve_links(self._given)
        if os.path.isfile(self._given):
            # Replace a link itself, since its target may be a blob in a cache.
            self.path = _resolve_parent(self._given)
        self.parent, name = os.path.split(self.path)
        self._work_prefix = f".{name[:_MAX_NAME_LENGTH]}.ckptconv-"

    def list_existing(self) -> list[str]:
        self._check_names([os.path.basename(self.path)])
        with self.report_os_errors():
            if work_folders.is_folder(self.path):
                return work_folders.list_files(self.path)
            return [ONE_FILE] if os.path.lexists(self.path) else []

    def contains(self, path: str) -> bool:
        """Return whether `path` is this destination or is inside it.

        For a link, both the link and its target count.
        """
        if not os.path.isabs(path):  # a URL
            return False
        candidates = {paths.resolve_links(path), _resolve_parent(path)}
        return any(paths.is_within(candidate, self.path) for candidate in candidates)

    def is_inside(self, path: str) -> bool:
        if not os.path.isabs(path):  # a URL
            return False
        return paths.is_within(self.path, paths.resolve_links(path))

    def check_free_space(self, sizes: Mapping[str, int]) -> None:
        """Raise unless files of these sizes fit on the destination's disk."""
        folder = next(filter(os.path.isdir, paths.walk_up(self.path)), self.path)
        with self.report_os_errors():
            usage = shutil.disk_usage(folder)
        needed = sum(sizes.values())
        if usage.total and needed > usage.free:  # some mounts report no size at all
            raise OutputError(
                f"{self.label} needs {needed:,} bytes, and its disk has {usage.free:,} free. "
                "Make room, choose another disk, or pass a smaller --dtype."
            )

    def remove(self) -> None:
        """Delete the output. It is first moved into a work folder, so it vanishes in one step."""
        with self.report_os_errors(), self._work_folder(self.parent) as work:
            if os.path.lexists(self.path):
                system.move(self.path, os.path.join(work, "new"))

    def link_target(self) -> str | None:
        with self.report_os_errors():
            return os.readlink(self._given) if system.is_link(self._given) else None

    def link_to(self, sibling: str) -> bool:
        link = _resolve_parent(self._given)
        with self.report_os_errors(), self._work_folder(os.path.dirname(link)) as work:
            new = os.path.join(work, "link")
            if not system.make_link(new, sibling):
                return False
            system.move(new, link)
        return True

    @contextmanager
    def staged(
        self, names: list[str], options: ReplaceOptions, check_again: Callable[[], None]
    ) -> Iterator[StagingArea]:
        """Yield a stage to write `names` in, and publish them if the block succeeds."""
        self._check_names(names)
        with self.report_os_errors(), work_folders.ensure_folder(self.parent):
            in_place = self._must_publish_in_place(options)
            changed_folder = self.path if in_place else self.parent
            self.clean_up_dead_runs()
            with self._work_folder(changed_folder) as work:
                new = os.path.join(work, "new")
                if names != [ONE_FILE]:
                    os.mkdir(new)
                    self._copy_permissions_to(new)  # first, so that its files inherit the group
                new_folders = work_folders.make_parent_folders(names, root=new)
                yield _LocalStage(new, options.sync)

                if names == [ONE_FILE]:
                    self._copy_permissions_to(new)
                if options.sync:
                    for folder in new_folders | {work}:
                        system.sync_folder(folder)
                with system.lock_folder(changed_folder):
                    check_again()  # another run may have finished first
                    if in_place:
                        self._publish_in_place(work, options)
                    else:
                        self._publish_beside(work, options)
                if options.sync:
                    with suppress(OSError):  # it is published, so this is no longer a failure
                        system.sync_folder(changed_folder)

    @contextmanager
    def lock_for_watch(self) -> Iterator[None]:
        """Lock this folder against other watchers, and clean up after killed ones."""
        with self.report_os_errors():
            os.makedirs(self.path, exist_ok=True)
            lock = system.open_to_lock(os.path.join(self.path, ".watch.lock"), create=True)
        with work_folders.closing(lock):
            with suppress(OSError):  # this file system has no locks
                if not system.try_to_lock(lock):
                    raise UsageError(f"another watch is writing to {self.label}. Stop it first.")
            with self.report_os_errors():
                self._clean_up_outputs_inside()
            yield

    def _check_names(self, names: list[str]) -> None:
        for part in "/".join(names).split("/"):
            if system.sanitize_name(part) != part:
                raise OutputError(
                    f"{self.label} could not be written: this system allows no file named "
                    f"{part!r}. Choose another name."
                )

    def _copy_permissions_to(self, new: str) -> None:
        """Copy the old output's permissions to `new`, so that it stays private or group-shared."""
        if os.path.exists(self.path):
            system.copy_permissions(self.path, new)

    def _must_publish_in_place(self, options: ReplaceOptions) -> bool:
        """Return whether the destination is a folder that must stay while its files change."""
        if not work_folders.is_folder(self.path):
            return False
        if options.replaces_only:  # its other files are kept
            return True
        if system.is_mount_point(self.path):  # these cannot be renamed
            return True
        if not system.can_copy_permissions(self.path):
            return True
        working_folder = paths.get_working_folder()
        if working_folder and self.contains(working_folder):  # a shell would stay in the old one
            return True
        return not os.access(self.parent, os.R_OK | os.W_OK)

    def _publish_beside(self, work: str, options: ReplaceOptions) -> None:
        """Publish by a rename or, if the destination proves not to allow one, in place."""
        try:
            self._publish_by_rename(work)
        except OSError as error:
            # overlayfs cannot rename a folder that is a part of a container's image.
            if error.errno != errno.EXDEV or not work_folders.is_folder(self.path):
                raise
            with self._work_folder(self.path) as inner:
                system.move(os.path.join(work, "new"), os.path.join(inner, "new"))
                self._publish_in_place(inner, options)
            if options.sync:
                with suppress(OSError):
                    system.sync_folder(self.path)

    def _publish_by_rename(self, work: str) -> None:
        """Replace the destination with `new`, atomically where the system can."""
        new = os.path.join(work, "new")
        if not work_folders.is_folder(self.path):
            system.move(new, self.path)
            return
        was_swapped = system.exchange(new, self.path)
        if not was_swapped:
            system.move(self.path, os.path.join(work, "old"))
            system.move(new, self.path)

    def _publish_in_place(self, work: str, options: ReplaceOptions) -> None:
        """Move the old files out of the destination, and then the new ones in."""
        outgoing = self.list_existing()
        if options.replaces_only:
            outgoing = [name for name in outgoing if options.replaces_only.fullmatch(name)]
        outgoing.sort(key=self._is_entry_point, reverse=True)
        work_folders.move_files(outgoing, self.path, os.path.join(work, "old"))
        # After this rename, an interrupted publication is finished instead of undone.
        system.move(os.path.join(work, "new"), os.path.join(work, "ready"))
        self._move_in(os.path.join(work, "ready"))

    def _move_in(self, folder: str) -> None:
        """Move every file of a folder into the destination, entry points last."""
        names = sorted(work_folders.list_files(folder), key=self._is_entry_point)
        work_folders.move_files(names, folder, self.path)

    def _recover(self, work: str) -> None:
        """Undo or finish a publication that stopped half-way."""
        old = os.path.join(work, "old")
        ready = os.path.join(work, "ready")
        was_in_place = os.path.dirname(work) == self.path
        if was_in_place:
            survivor = ready if work_folders.is_folder(ready) else old
            self._move_in(survivor)
        elif work_folders.is_folder(old) and not os.path.lexists(self.path):
            # The run stopped between the two renames.
            system.move(old, self.path)

    @contextmanager
    def _work_folder(self, parent: str) -> Iterator[str]:
        """Make and lock a work folder. On exit, recover a partial publication and delete it."""
        work = os.path.join(parent, self._work_prefix + os.urandom(4).hex())
        with ExitStack() as stack:
            try:
                os.mkdir(work)
                stack.enter_context(work_folders.hold_lock(work))
                yield work
            finally:
                self._recover(work)
                work_folders.discard(work, unlock=stack.close)

    def clean_up_dead_runs(self) -> None:
        """Clean up the work folders that killed runs left for this destination."""
        for folder in (self.parent, self.path):
            if not os.path.isdir(folder) or not os.access(folder, os.R_OK):
                continue
            for name in os.listdir(folder):
                if name.startswith(self._work_prefix) and work_folders.NAME_PATTERN.fullmatch(name):
                    work_folders.clean_up_if_dead(os.path.join(folder, name), self._recover)

    def _clean_up_outputs_inside(self) -> None:
        """Clean up the work folders that killed runs left for outputs in this folder."""
        for name in os.listdir(self.path):
            if match := work_folders.NAME_PATTERN.fullmatch(name):
                output = os.path.join(self.path, match["output"])
                LocalDestination(output, self._is_entry_point).clean_up_dead_runs()


def _resolve_parent(path: str) -> str:
    """Return `path` with the links in its parent resolved. The last part may stay a link."""
    folder, name = os.path.split(path)
    return posixpath.join(paths.resolve_links(folder), name)
