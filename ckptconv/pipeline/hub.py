"""Uploading a folder to the Hugging Face Hub as one commit."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ckptconv.errors import CkptconvError, OutputError, UsageError
from ckptconv.storage.destination import is_weights
from ckptconv.storage.hub import hub_library, status_of
from ckptconv.storage.remote import first_line
from ckptconv.storage.tree import File

# These decide how the weights beside them are loaded, so a stale one is as bad as a stale shard.
_ALSO_STALE = ("adapter_config.json", "config.json", "policy.onnx", "policy.pt2")


def client(repo: str) -> Any:
    """Raises for what would stop an upload and can be known before any work is done."""
    hub = hub_library("pushing to the Hub")
    try:
        hub.utils.validate_repo_id(repo)
    except ValueError:
        raise UsageError(f"{repo} is not a repository's name, such as org/name.") from None
    if not hub.get_token():
        raise UsageError(f"pushing to {repo} needs a token. Run `hf auth login`, or set HF_TOKEN.")
    return hub


def upload(
    files: Mapping[str, File],
    repo: str,
    revision: str | None,
    public: bool,
    advance: Callable[[int], None],
) -> tuple[str, list[str]]:
    """Returns the commit's URL, and the stale files that it removed."""
    hub = client(repo)
    api = hub.HfApi()
    with _explained(hub, repo):
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        if revision:
            api.create_branch(repo, branch=revision, exist_ok=True)
        folders = {posixpath.dirname(name) for name in files if is_weights(name)}
        stale = [
            name
            for name in api.list_repo_files(repo, revision=revision)
            if name not in files and posixpath.dirname(name) in folders
            if is_weights(name) or posixpath.basename(name) in _ALSO_STALE
        ]
        additions = []
        for name, file in files.items():
            additions.append(hub.CommitOperationAdd(name, file.path))
            api.preupload_lfs_files(repo, additions[-1:], revision=revision, free_memory=False)
            advance(file.size)
        for file in files.values():
            file.store.check_unchanged()
        operations = [*additions, *map(hub.CommitOperationDelete, stale)]
        commit = api.create_commit(
            repo, operations, commit_message="Upload with ckptconv", revision=revision
        )
    return commit.commit_url, stale


@contextmanager
def _explained(hub: Any, repo: str) -> Iterator[None]:
    had_bars = not hub.utils.are_progress_bars_disabled()
    if had_bars:
        hub.utils.disable_progress_bars()
    try:
        yield
    except CkptconvError:
        raise
    except Exception as error:  # the client wraps the HTTP library's errors in several of its own
        status = status_of(error) or status_of(error.__cause__ or error)
        cause = {
            401: "the token was not accepted. Run `hf auth login`, or set HF_TOKEN",
            403: "the token has no permission to write there. Use one with write access",
            429: "the Hub's rate limit was reached. Wait a few minutes",
        }.get(status or 0) or first_line(error).replace(hub.get_token() or "\0", "<token>")
        raise OutputError(
            f"the upload to {repo} failed: {cause}. The local files are intact, and "
            "`ckptconv push` carries on from what has been sent."
        ) from None
    finally:
        if had_bars:
            hub.utils.enable_progress_bars()
