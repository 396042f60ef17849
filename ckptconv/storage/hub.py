"""hf://org/name[@revision][/path], read by ranges at one commit.

Not the client's own fsspec file system, which follows a branch as it moves.
"""

from __future__ import annotations

import re
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from ckptconv import extras
from ckptconv.errors import CkptconvError, UsageError
from ckptconv.storage.remote import RemoteStore
from ckptconv.storage.tree import Stamp

_URL = re.compile(r"hf://(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>refs/pr/[0-9]+|[^/]+))?")


def hub_library(purpose: str) -> Any:
    hub = extras.require("huggingface_hub", "hub", purpose)
    extras.require("huggingface_hub.utils", "hub", purpose)  # the package doesn't import it
    return hub


def status_of(error: BaseException) -> int | None:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None


class HubStore(RemoteStore):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.hub = hub_library(url)
        if not (match := _URL.match(url)):
            raise UsageError(f"{url} is not of the form hf://org/name or hf://org/name@revision.")
        self.root, self.repo, self.revision = (
            match[0],
            match["repo"],
            unquote(match["revision"] or "") or None,
        )

    @cached_property
    def _stamps(self) -> dict[str, Stamp]:
        def listed() -> dict[str, Stamp]:
            api = self.hub.HfApi()
            commit = api.model_info(self.repo, revision=self.revision).sha
            entries = api.list_repo_tree(self.repo, recursive=True, revision=commit)
            files = (entry for entry in entries if isinstance(entry, self.hub.RepoFile))
            return {f"{self.root}/{file.path}": Stamp(file.size, commit) for file in files}

        return self.retrying(self.root, listed)

    def entries(self, path: str) -> dict[str, bool]:
        if not path.startswith(self.root):
            return {}
        inside = (url[len(path) + 1 :] for url in self._stamps if url.startswith(f"{path}/"))
        return {rest.partition("/")[0]: "/" in rest for rest in inside}

    def stamp(self, path: str) -> Stamp:
        if path not in self._stamps:
            raise UsageError(f"{path} does not exist. Check the path.")
        return self._stamps[path]

    def fetch(self, path: str, stamp: Stamp, start: int, stop: int) -> bytes:
        url = self.hub.hf_hub_url(self.repo, path[len(self.root) + 1 :], revision=stamp.version)
        headers = {
            **self.hub.utils.build_hf_headers(),
            "Range": f"bytes={start}-{stop - 1}",
            "Accept-Encoding": "identity",
        }
        options: dict[str, Any] = {"headers": headers, "follow_redirects": True, "timeout": 60}
        with self.hub.get_session().stream("GET", url, **options) as response:
            response.raise_for_status()
            if response.status_code == 206:
                return bytes(response.read())
            data, position = bytearray(), 0  # a mirror may ignore the range
            for piece in response.iter_bytes():
                data += piece[max(0, start - position) : stop - position]
                if (position := position + len(piece)) >= stop:
                    break
            return bytes(data)

    def lasting(self, path: str, error: Exception) -> CkptconvError | None:
        if status_of(error) in (401, 403, 404) or isinstance(error, ValueError):
            return UsageError(
                f"{path} is not on the Hub, or is private or gated. Check the name and the "
                "revision, or log in with `hf auth login`."
            )
        if type(error).__name__ == "OfflineModeIsEnabled":
            return UsageError(
                f"{path} cannot be read while HF_HUB_OFFLINE is set. Pass a local folder."
            )
        return None
