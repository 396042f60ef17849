"""Uploading a folder to the Hugging Face Hub as one commit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ckptconv.engine.progress import Advance
from ckptconv.errors import CkptconvError, OutputError, UsageError
from ckptconv.pipeline.publishing import repository_files
from ckptconv.storage.hub import get_http_status, import_hub, retry_if_rate_limited
from ckptconv.storage.remote import summarize_error
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File

_CAUSES_BY_STATUS = {
    401: "the token was not accepted. Run `hf auth login`, or set HF_TOKEN",
    403: "the token has no permission to write there. Use one with write access",
    429: "the Hub's rate limit was reached. Wait a few minutes",
}


def load_hub_library(repo: str) -> Any:
    """Return the huggingface_hub module, after checking for a token and a valid name."""
    hub = import_hub("pushing to the Hub")
    try:
        hub.utils.validate_repo_id(repo)
    except ValueError:
        raise UsageError(f"{repo} is not a repository's name, such as org/name.") from None
    if not hub.get_token():
        raise UsageError(f"pushing to {repo} needs a token. Run `hf auth login`, or set HF_TOKEN.")
    return hub


@dataclass(frozen=True)
class Repository:
    """The target of an upload."""

    name: str  # with {model} in it, each sub-folder gets a repository of its own
    revision: str | None = None
    public: bool = False
    copy: Sequence[str] = ()  # globs of files to upload even if not part of a model


@dataclass(frozen=True)
class Commit:
    """One upload: the files that it added or replaced, and the stale ones that it removed."""

    repo: str
    url: str
    files: list[str]
    removed: list[str]
    kept: list[str]  # the repository's own card or licence, which was not replaced
    left_out: Sequence[str] = ()  # the local files that are not part of a model


def upload(
    files: Mapping[str, Source], target: Repository, overriding: Collection[str], advance: Advance
) -> Commit:
    """Commit the files to the repository.

    A card or a licence that its owners wrote is replaced only if it is in `overriding`.
    """
    hub, revision = load_hub_library(target.name), target.revision
    api = hub.HfApi()

    def call(method: Callable[..., Any], *arguments: object, **options: object) -> Any:
        return retry_if_rate_limited(lambda: method(*arguments, **options))

    with _translate_errors(hub, target.name), _disable_progress_bars(hub):
        repo = call(api.create_repo, target.name, private=not target.public, exist_ok=True).repo_id
        if revision:
            call(api.create_branch, repo, branch=revision, exist_ok=True)
        remote_paths = call(api.list_repo_files, repo, revision=revision)
        protected = files.keys() - overriding
        conflicting = {path: files[path] for path in remote_paths if path in protected}
        kept = repository_files.find_user_written(repo, revision, conflicting)
        stale = repository_files.find_stale(remote_paths, files)

        additions = []
        for name, file in files.items():
            if name not in kept:
                content = file.path if isinstance(file, File) else bytes(file.read())
                addition = hub.CommitOperationAdd(name, content)
                call(
                    api.preupload_lfs_files, repo, [addition], revision=revision, free_memory=False
                )
                _require_not_ignored(addition, repo)
                additions.append(addition)
            advance(file.size)
        for store in {file.store for file in files.values() if isinstance(file, File)}:
            store.check_unchanged()

        operations = [*additions, *map(hub.CommitOperationDelete, stale)]
        message = "Upload with ckptconv"
        commit = call(
            api.create_commit, repo, operations, commit_message=message, revision=revision
        )
    sent = [addition.path_in_repo for addition in additions]
    return Commit(target.name, commit.commit_url, sent, stale, kept)


def _require_not_ignored(addition: Any, repo: str) -> None:
    """Raise if .gitignore excludes the file. The client would skip it, and only log that."""
    if addition._should_ignore:
        raise OutputError(
            f"{repo} has a .gitignore that excludes {addition.path_in_repo}, so nothing was "
            "committed. Remove that line from it, and push again."
        )


@contextmanager
def _disable_progress_bars(hub: Any) -> Iterator[None]:
    if hub.utils.are_progress_bars_disabled():
        yield
        return
    hub.utils.disable_progress_bars()
    try:
        yield
    finally:
        hub.utils.enable_progress_bars()


@contextmanager
def _translate_errors(hub: Any, repo: str) -> Iterator[None]:
    try:
        yield
    except CkptconvError:
        raise
    except Exception as error:  # the client wraps the HTTP library's errors in several of its own
        raise OutputError(
            f"the upload to {repo} failed: {_describe_cause(error, hub.get_token())}. The local "
            "files are intact, and `ckptconv push` resumes from what has been sent."
        ) from None


def _describe_cause(error: Exception, token: str | None) -> str:
    """Describe why a request failed, without ever including the token."""
    status = get_http_status(error) or get_http_status(error.__cause__ or error)
    if status in _CAUSES_BY_STATUS:
        return _CAUSES_BY_STATUS[status]
    message = summarize_error(error)
    return message.replace(token, "<token>") if token else message
