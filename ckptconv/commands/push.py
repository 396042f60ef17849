"""`ckptconv push`."""

from __future__ import annotations

from dataclasses import dataclass

from ckptconv.commands.reports import Report
from ckptconv.engine.progress import Progress
from ckptconv.pipeline.push import Commit, Repository, push_folder


@dataclass(frozen=True)
class PushReport(Report):
    """The commit that each repository got."""

    source: str
    commits: list[Commit]


def push(folder: str, repository: Repository, progress: Progress | None = None) -> PushReport:
    """Upload what `convert` or `extract_policy` wrote to the Hugging Face Hub."""
    return PushReport(folder, push_folder(folder, repository, progress=progress))
