"""`ckptconv push`."""

from typing import Annotated

from ckptconv.cli.display import terminal
from ckptconv.cli.display.text import Styled, pluralize
from ckptconv.cli.flags import FlagValues, argument, takes_flags
from ckptconv.commands.push import PushReport, push
from ckptconv.errors import format_names
from ckptconv.pipeline.publishing.hub import Repository

_Folder = Annotated[str, argument("DIR", "what convert or extract-policy wrote")]
_Repo = Annotated[str, argument("REPO", "org/name; with {model} in it, one for each sub-folder")]


@takes_flags("revision", "public", "copy")
def run(folder: _Folder, repo: _Repo, flags: FlagValues) -> None:
    """Upload a folder to the Hugging Face Hub. A new repository is private. An
    earlier model's files in it are removed in the same commit, and its own card
    and licence are kept.

    \b
    Examples:
      ckptconv push model org/name
      ckptconv push actor_and_critic 'org/ppo-{model}'
    """
    repository = Repository(repo, flags["revision"], flags["public"], flags["copy"])
    report = upload(folder, repository, flags)
    if flags["json"]:
        terminal.say_json(report.as_dict())


def upload(folder: str, repository: Repository, flags: FlagValues) -> PushReport:
    """Push under a progress bar, and show the commits. Printing JSON is left to the caller."""
    with terminal.progress_bar("uploading", hidden=flags["quiet"], stays=True) as progress:
        report = push(folder, repository, progress)
    terminal.warn(*report.warnings)
    if flags["json"] or flags["quiet"]:
        return report
    for commit in report.commits:
        files = pluralize(len(commit.files), "file")
        removed = f", and removed {format_names(commit.removed, 3)}" if commit.removed else ""
        terminal.say(Styled("Pushed ", "green"), f"{files} to {commit.repo}{removed}")
        terminal.say_verbatim("  ", commit.url)
        if commit.kept:
            kept = format_names(commit.kept, 3)
            terminal.say(f"  It keeps its own {kept}. `push --copy NAME` replaces such a file.")
    return report
