"""`ckptconv push`."""

from __future__ import annotations

from dataclasses import dataclass

from ckptconv.commands.reports import Report
from ckptconv.engine.progress import Progress
from ckptconv.errors import format_names
from ckptconv.pipeline.publishing.hub import Commit, Repository
from ckptconv.pipeline.publishing.push import push_folder
from ckptconv.warning_kinds import Warn, WarningText


@dataclass(frozen=True)
class PushReport(Report):
    """The result of `push`: the commit made in each repository."""

    source: str
    commits: list[Commit]
    warnings: list[WarningText]


def push(folder: str, repository: Repository, progress: Progress | None = None) -> PushReport:
    """Upload what `convert` or `extract_policy` wrote to the Hugging Face Hub."""
    commits = push_folder(folder, repository, progress=progress)
    left_out = [path for commit in commits for path in commit.left_out]
    warnings = [Warn.NOT_SENT(folder=folder, names=format_names(left_out))] if left_out else []
    return PushReport(folder, commits, warnings)
