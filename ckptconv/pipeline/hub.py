"""Uploading a folder to the Hugging Face Hub as one commit."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ckptconv.core import policy_files
from ckptconv.engine.progress import Advance
from ckptconv.errors import CkptconvError, OutputError, UsageError
from ckptconv.formats import gguf
from ckptconv.hf import files as hf_files
from ckptconv.pipeline.known_files import is_weights
from ckptconv.storage.hub import hub_library, status_of, within_the_rate_limit
from ckptconv.storage.remote import first_line
from ckptconv.storage.tree import File

# These decide how the weights beside them are loaded, so a stale one is as bad as a stale shard.
_ALSO_STALE = (
    hf_files.ADAPTER_CONFIG,
    hf_files.CONFIG,
    policy_files.EXAMPLES,
    *policy_files.OF_BACKENDS,
)
_CAUSES_BY_STATUS = {
    401: "the token was not accepted. Run `hf auth login`, or set HF_TOKEN",
    403: "the token has no permission to write there. Use one with write access",
    429: "the Hub's rate limit was reached. Wait a few minutes",
}


def client(repo: str) -> Any:
    """The huggingface_hub module, after checking that there is a token and a valid name."""
    hub = hub_library("pushing to the Hub")
    try:
        hub.utils.validate_repo_id(repo)
    except ValueError:
        raise UsageError(f"{repo} is not a repository's name, such as org/name.") from None
    if not hub.get_token():
        raise UsageError(f"pushing to {repo} needs a token. Run `hf auth login`, or set HF_TOKEN.")
    return hub


def upload(
    files: Mapping[str, File], repo: str, revision: str | None, public: bool, advance: Advance
) -> tuple[str, list[str]]:
    """Commit the files, and return the commit's URL and the stale files that it removed."""
    hub = client(repo)
    api = hub.HfApi()

    def ask(method: Callable[..., Any], *arguments: object, **options: object) -> Any:
        return within_the_rate_limit(lambda: method(*arguments, **options))

    with _explaining_errors(hub, repo), _without_its_progress_bars(hub):
        repo = ask(api.create_repo, repo, private=not public, exist_ok=True).repo_id
        if revision:
            ask(api.create_branch, repo, branch=revision, exist_ok=True)
        stale = _stale(ask(api.list_repo_files, repo, revision=revision), files)

        additions = []
        for name, file in files.items():
            addition = hub.CommitOperationAdd(name, file.path)
            ask(api.preupload_lfs_files, repo, [addition], revision=revision, free_memory=False)
            additions.append(addition)
            advance(file.size)
        for store in {file.store for file in files.values()}:
            store.check_unchanged()

        operations = [*additions, *map(hub.CommitOperationDelete, stale)]
        message = "Upload with ckptconv"
        commit = ask(api.create_commit, repo, operations, commit_message=message, revision=revision)
    return commit.commit_url, stale


def _stale(on_the_hub: Iterable[str], uploaded: Collection[str]) -> list[str]:
    """An earlier model's files that would be left beside the new weights, and mislead a loader."""
    model_folders = {posixpath.dirname(path) for path in uploaded if _is_a_rival(path)}
    stale = []
    for path in on_the_hub:
        folder, name = posixpath.split(path)
        if path in uploaded or folder not in model_folders:
            continue
        if _is_a_rival(name) or name in _ALSO_STALE:
            stale.append(path)
    return stale


def _is_a_rival(path: str) -> bool:
    """Whether a loader might take this file for other weights. GGUF is published beside those."""
    return is_weights(path) and posixpath.basename(path) != gguf.FILE_NAME


@contextmanager
def _without_its_progress_bars(hub: Any) -> Iterator[None]:
    if hub.utils.are_progress_bars_disabled():
        yield
        return
    hub.utils.disable_progress_bars()
    try:
        yield
    finally:
        hub.utils.enable_progress_bars()


@contextmanager
def _explaining_errors(hub: Any, repo: str) -> Iterator[None]:
    try:
        yield
    except CkptconvError:
        raise
    except Exception as error:  # the client wraps the HTTP library's errors in several of its own
        raise OutputError(
            f"the upload to {repo} failed: {_cause(error, hub.get_token())}. The local files are "
            "intact, and `ckptconv push` carries on from what has been sent."
        ) from None


def _cause(error: Exception, token: str | None) -> str:
    """Why a request failed, in words that never include the token."""
    status = status_of(error) or status_of(error.__cause__ or error)
    if status in _CAUSES_BY_STATUS:
        return _CAUSES_BY_STATUS[status]
    message = first_line(error)
    return message.replace(token, "<token>") if token else message
