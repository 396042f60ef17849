"""Deciding which of a repository's existing files a push removes or keeps."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable, Mapping

from ckptconv.core import policy_files
from ckptconv.errors import CkptconvError
from ckptconv.formats import gguf
from ckptconv.hf import files as hf_files
from ckptconv.hf.tokenizer import has_tokenizer
from ckptconv.pipeline.publishing import own_files
from ckptconv.pipeline.publishing.known_files import is_weights
from ckptconv.storage.session import ReadSession
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File

# These decide how the weights beside them are loaded or run, so a stale one is as bad as a shard.
_LOADER_FILES = (
    hf_files.ADAPTER_CONFIG,
    hf_files.CONFIG,
    hf_files.GENERATION_CONFIG,
    policy_files.EXAMPLES,
    *policy_files.BACKEND_FILES,
)


def find_stale(remote_paths: Collection[str], uploaded: Collection[str]) -> list[str]:
    """List an earlier model's files that would remain by the new weights and mislead a loader."""
    folders = {posixpath.dirname(path) for path in uploaded if _is_competing_weights(path)}
    stale = []
    for folder in sorted(folders):
        new_names = _list_paths_inside(folder, uploaded)
        non_processor_names = [name for name in new_names if not _is_processor_file(name)]
        has_new_tokenizer = has_tokenizer(non_processor_names)
        for name in _list_paths_inside(folder, remote_paths):
            is_loaded = _is_competing_weights(name) or name in _LOADER_FILES
            is_weights_file = is_loaded and "/" not in name
            is_tokenizer_file = hf_files.is_tokenizer_file(name) and not _is_processor_file(name)
            is_replaced = is_weights_file or (is_tokenizer_file and has_new_tokenizer)
            if (is_replaced or hf_files.SIDE_FILE.fullmatch(name)) and name not in new_names:
                stale.append(posixpath.join(folder, name))
    return stale


def _list_paths_inside(folder: str, paths: Iterable[str]) -> Collection[str]:
    prefix = posixpath.join(folder, "")
    return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]


def _is_competing_weights(path: str) -> bool:
    """Return whether a loader might pick this file over other weights. GGUF can coexist."""
    return is_weights(path) and posixpath.basename(path) != gguf.FILE_NAME


def _is_processor_file(name: str) -> bool:
    return name.endswith("processor_config.json")


def find_user_written(
    repo: str, revision: str | None, local_files: Mapping[str, Source]
) -> list[str]:
    """List the cards and licences that the repository's owners wrote, among files both have."""
    url = f"hf://{repo}@{revision}" if revision else f"hf://{repo}"
    user_written = []
    for path, file in local_files.items():
        name = posixpath.basename(path)
        is_card_or_licence = name == hf_files.MODEL_CARD or hf_files.LICENCE.fullmatch(name)
        if is_card_or_licence and not _may_replace(url, path, file):
            user_written.append(path)
    return user_written


def _may_replace(url: str, path: str, local: Source) -> bool:
    try:
        with ReadSession() as session:
            top = session.locate(url)
            remote = None if isinstance(top, File) else top.find_file(path)
            if remote is None:
                return False
            if remote.size == local.size and remote.read() == local.read():
                return True
            is_card = remote.name == hf_files.MODEL_CARD
            return is_card and own_files.has_generated_card(remote.parent)
    except CkptconvError:
        return False  # an unreadable file may be the user's
