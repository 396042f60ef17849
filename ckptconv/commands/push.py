from __future__ import annotations

import posixpath
from dataclasses import dataclass

from ckptconv import hub
from ckptconv.commands.output import Progress, counting
from ckptconv.commands.reports import Report
from ckptconv.errors import UsageError
from ckptconv.storage.destination import is_keystone, is_weights
from ckptconv.storage.locate import is_url, locate
from ckptconv.storage.tree import File, Folder

_EACH_MODEL = "{model}"


@dataclass(frozen=True)
class Commit:
    repo: str
    url: str
    files: list[str]
    removed: list[str]


@dataclass(frozen=True)
class PushReport(Report):
    source: str
    commits: list[Commit]


@dataclass(frozen=True)
class Target:
    repo: str  # with {model} in it, each sub-folder gets a repository of its own
    revision: str | None = None
    public: bool = False

    def check(self, folder: str) -> None:
        if is_url(folder):
            raise UsageError(
                f"{folder} is not on this machine, and only local files can be pushed."
            )
        hub.client(self.repo.replace(_EACH_MODEL, "model"))


def push(
    folder: str, target: Target, inside: str = "", progress: Progress | None = None
) -> PushReport:
    """`inside` is a folder of the repository to put the files in."""
    target.check(folder)
    place = locate(folder)
    groups = {target.repo: _files(place)}
    if _EACH_MODEL in target.repo:
        parts = (
            {n: f for n, f in place.folders.items() if _files(f)}
            if isinstance(place, Folder)
            else {}
        )
        if not parts or (isinstance(place, Folder) and any(map(is_weights, place.files))):
            raise UsageError(f"{folder} holds one model, so {target.repo} needs no {_EACH_MODEL}.")
        groups = {
            target.repo.replace(_EACH_MODEL, name): _files(part) for name, part in parts.items()
        }
    if not all(any(map(is_keystone, files)) for files in groups.values()):
        raise UsageError(
            f"{folder} holds no model. Push what `ckptconv convert` or `extract-policy` wrote."
        )
    advance = counting(sum(f.size for files in groups.values() for f in files.values()), progress)
    commits = []
    for repo, files in groups.items():
        files = {posixpath.join(inside, name): file for name, file in files.items()}
        url, removed = hub.upload(files, repo, target.revision, target.public, advance)
        commits.append(Commit(repo, url, list(files), removed))
    return PushReport(folder, commits)


def _files(place: File | Folder) -> dict[str, File]:
    if isinstance(place, File):
        return {place.name: place}
    named = {file.path[len(place.path) + 1 :]: file for file in place.walk()}
    return {
        n: f
        for n, f in named.items()
        if not any(p.startswith((".", "__pycache__")) for p in n.split("/"))
    }
