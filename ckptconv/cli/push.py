"""Upload a folder to the Hugging Face Hub. A new repository is private. Stale
weight files in it are removed in the same commit.

Examples:
  ckptconv push model org/name
  ckptconv push actor_and_critic 'org/ppo-{model}'
"""

from __future__ import annotations

from argparse import ArgumentParser

from ckptconv.cli import options as o
from ckptconv.cli import terminal
from ckptconv.cli.terminal import plural, say
from ckptconv.commands.push import PushReport, Target, push
from ckptconv.errors import UsageError, listing


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", **o.value("DIR", "what convert or extract-policy wrote"))
    parser.add_argument(
        "repo", **o.value("REPO", "org/name; with {model} in it, one for each sub-folder")
    )
    o.add(parser, "uploading", o.REPOSITORY | o.PRINTING)


def run(
    folder: str, repo: str, revision: str | None, public: bool, as_json: bool, quiet: bool
) -> None:
    report = upload(folder, Target(repo, revision, public), as_json, quiet)
    if as_json:
        terminal.say_json(report.as_dict())


def checked_target(repo: str | None, revision: str | None, public: bool, dst: str) -> Target:
    """So that a missing token is found before the conversion, and not after it."""
    if repo is None:
        raise UsageError("--revision and --public are only for --push.")
    target = Target(repo, revision, public)
    target.check(dst)
    return target


def upload(folder: str, target: Target, as_json: bool, quiet: bool) -> PushReport:
    with terminal.progress_bar("uploading", quiet, stays=True) as progress:
        report = push(folder, target, progress=progress)
    for commit in () if as_json or quiet else report.commits:
        removed = f", and removed {listing(commit.removed, 3)}" if commit.removed else ""
        say(("Pushed ", "green"), f"{plural(len(commit.files), 'file')} to {commit.repo}{removed}")
        say("  ", commit.url)
    return report
