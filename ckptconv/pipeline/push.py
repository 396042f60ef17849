"""Which local files go to which repository of the Hugging Face Hub."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass

from ckptconv.engine.progress import Progress, counting
from ckptconv.errors import UsageError
from ckptconv.pipeline import hub
from ckptconv.pipeline.known_files import is_entry_point, is_weights
from ckptconv.pipeline.watch.record import hide_best
from ckptconv.storage.locate import is_url
from ckptconv.storage.session import ReadSession
from ckptconv.storage.tree import File, Folder

_EACH_MODEL = "{model}"
_NEVER_PUSHED = (".", "__pycache__")  # how the names of such files and folders start


@dataclass(frozen=True)
class Commit:
    """One upload: the files that it added or replaced, and the stale ones that it removed."""

    repo: str
    url: str
    files: list[str]
    removed: list[str]


@dataclass(frozen=True)
class Repository:
    """Where an upload goes."""

    name: str  # with {model} in it, each sub-folder gets a repository of its own
    revision: str | None = None
    public: bool = False

    def check_can_take(self, folder: str) -> None:
        """Raise for what would stop an upload of `folder`, which need not exist yet."""
        if is_url(folder):
            raise UsageError(
                f"{folder} is not on this machine, and only local files can be pushed."
            )
        hub.client(self.name.replace(_EACH_MODEL, "model"))


def repository_for(
    dst: str, push: str | None, revision: str | None, public: bool
) -> Repository | None:
    """What --push asks for, checked now so that a missing token isn't found after a conversion."""
    if not (push or revision or public):
        return None
    if push is None:
        raise UsageError("--revision and --public are only for --push.")
    repository = Repository(push, revision, public)
    repository.check_can_take(dst)
    return repository


def push_folder(
    folder: str, repository: Repository, inside: str = "", progress: Progress | None = None
) -> list[Commit]:
    """Upload a folder, or one file. `inside` is a folder of the repository to put it in."""
    repository.check_can_take(folder)
    with ReadSession() as session:
        place = session.locate(folder)
        hide_best(place)
        uploads = _files_by_repository(place, folder, repository.name)
        if session.warnings:  # a folder that can't be listed must not pass for an empty one
            raise UsageError(session.warnings[0])
        total = sum(file.size for files in uploads.values() for file in files.values())
        advance = counting(total, progress)
        commits = []
        for name, files in uploads.items():
            placed = {posixpath.join(inside, path): file for path, file in files.items()}
            url, removed = hub.upload(placed, name, repository.revision, repository.public, advance)
            commits.append(Commit(name, url, list(placed), removed))
        return commits


def _files_by_repository(
    place: File | Folder, label: str, pattern: str
) -> dict[str, dict[str, File]]:
    if _EACH_MODEL not in pattern:
        uploads = {pattern: _files_of(place)}
    elif models := _model_folders(place):
        uploads = {pattern.replace(_EACH_MODEL, one.name): _files_of(one) for one in models}
    else:
        raise UsageError(f"{label} holds one model, so {pattern} needs no {_EACH_MODEL}.")

    for files in uploads.values():
        if not any(map(is_entry_point, files)):
            raise UsageError(
                f"{label} holds no model. Push what `ckptconv convert` or `extract-policy` wrote."
            )
    return uploads


def _model_folders(place: File | Folder) -> list[Folder]:
    """The sub-folders that hold files, unless the place is one model itself."""
    if isinstance(place, File) or any(map(is_weights, place.files)):
        return []
    return [folder for folder in place.folders.values() if _files_of(folder)]


def _files_of(place: File | Folder) -> dict[str, File]:
    """The files to upload, by their paths in the repository."""
    if isinstance(place, File):
        return {place.name: place}
    files = {}
    for file in place.walk():
        path = place.relative(file)
        if not any(part.startswith(_NEVER_PUSHED) for part in path.split("/")):
            files[path] = file
    return files
