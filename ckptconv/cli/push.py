from typing import Annotated

from ckptconv.cli import options as o
from ckptconv.cli import summary, terminal
from ckptconv.commands.push import Target


def command(
    folder: Annotated[str, o.place("DIR", "What convert or extract-policy wrote.")],
    repo: Annotated[
        str, o.place("REPO", "org/name. With {model} in it, each sub-folder gets its own.")
    ],
    revision: o.Revision = None,
    public: o.Public = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Upload a folder to the Hugging Face Hub.

    A new repository is private. Stale weight files in it are removed in the same commit.

    \b
    Examples:
      ckptconv push model org/name
      ckptconv push actor_and_critic 'org/ppo-{model}'
    """
    report = summary.upload(folder, Target(repo, revision, public), as_json or quiet, quiet)
    if as_json:
        terminal.say_json(report.as_dict())
