"""Reading one file at an http:// or https:// URL, which may be signed."""

from __future__ import annotations

import posixpath
import re
import ssl
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import LocationValueError, MaxRetryError, ResponseError, SSLError

from ckptconv import limits
from ckptconv.errors import BROKEN_LOGIN, CkptconvError, DeniedError, MissingError, UsageError
from ckptconv.storage.remote import RemoteStore, summarize_error
from ckptconv.storage.retries import DENIED_STATUSES, MISSING_STATUSES, is_transient_status
from ckptconv.storage.sources import CHUNK, Spool
from ckptconv.storage.tree import File, FileVersion
from ckptconv.version import __version__

_TIMEOUT_SECONDS = 60
_MAX_CONNECTIONS = 32
# It only follows redirects. RemoteStore retries, which also covers a body that is cut off.
_REDIRECTS = urllib3.Retry(
    total=None, connect=0, read=0, other=0, status=0, redirect=10, respect_retry_after_header=False
)
_CONTENT_RANGE = re.compile(
    r"bytes (?P<first>[0-9]{1,18})-(?P<last>[0-9]{1,18})/(?P<size>[0-9]{1,18})"
)


class _StatusError(Exception):
    """A response that is not a success."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status
        self.headers = {name.lower(): value for name, value in headers.items()}


class WebStore(RemoteStore):
    """A store of the one file at a URL.

    Its path omits the URL's credentials and query, so that no message shows them. The file is
    downloaded in one piece if the server sends no ranges, or nothing that tells versions apart.
    """

    def __init__(self, url: str) -> None:
        if re.match(BROKEN_LOGIN, url):
            raise UsageError(
                f"{self.label(url)}: write the /, ? or # in its password with percent codes."
            )
        try:
            self._parts = urlsplit(url)
        except ValueError as error:
            raise UsageError(f"{self.label(url)} is not a URL: {summarize_error(error)}.") from None
        self._host = self._parts.netloc.rpartition("@")[2]
        super().__init__(f"{self._parts.scheme}://{self._host}{self._parts.path}")
        self._download: Spool | None = None
        self._download_lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return WebStore, (self._parts.geturl(),), {"opened_versions": self.opened_versions}

    def locate(self) -> File:
        self.record_version(self.url)
        return File(self, self.url)

    def entries(self, path: str) -> dict[str, bool]:
        folder, name = posixpath.split(self.url)
        return {name: False} if path == folder else {}

    def file_version(self, path: str) -> FileVersion:
        return self._first_file_version

    def close_files(self) -> None:
        if "_pool" in vars(self):
            self._pool.clear()

    @property
    def unpacked_bytes(self) -> int:
        return super().unpacked_bytes + (self._download.size if self._download else 0)

    @cached_property
    def _first_file_version(self) -> FileVersion:
        """The version in the first response.

        It is requested only once: every later response is compared with it, and a signature may
        expire.
        """
        return self.call_with_retries(self.url, self._request_file_version)

    def _request_file_version(self) -> FileVersion:
        """Request the size and version with GET, since a URL signed for GET refuses HEAD."""
        try:
            with self._get({"Range": "bytes=0-0"}) as response:
                version, sent = _get_version_header(response), _parse_range(response)
                if sent and version and not _is_encoded(response):
                    response.drain_conn()
                    return FileVersion(int(sent["size"]), version)
        except _StatusError as error:
            if error.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # the file is empty
                return FileVersion(0, None)
            raise
        with self._get({}) as response:
            self._download = self._spool(response)
            return FileVersion(self._download.size, _get_version_header(response))

    def read_into(self, path: str, file_version: FileVersion, offset: int, out: memoryview) -> None:
        if self.file_version(path) != file_version:  # a Ray worker makes its own first request
            raise self.changed(path)
        if self._download:
            self._download.read_into(offset, out, None)
        else:
            super().read_into(path, file_version, offset, out)

    def fetch(self, path: str, file_version: FileVersion, start: int, stop: int) -> Iterator[bytes]:
        while start < stop and not self._download:  # a server may send less than was asked for
            with self._get({"Range": f"bytes={start}-{stop - 1}"}) as response:
                if _get_version_header(response) != file_version.version:
                    raise self.changed(path)
                if response.status != HTTPStatus.PARTIAL_CONTENT:
                    self._keep_whole_file(response, file_version)
                    break
                sent = _parse_range(response)
                if sent and int(sent["size"]) != file_version.size:
                    raise self.changed(path)
                if not sent or not start == int(sent["first"]) <= int(sent["last"]):
                    raise ConnectionError("it sent another range than the one that was asked for")
                yield from response.stream(CHUNK, decode_content=False)
                start = int(sent["last"]) + 1
        if self._download and start < stop:
            yield self._download.read(start, stop - start)

    def _keep_whole_file(self, response: Any, file_version: FileVersion) -> None:
        """Use a response that ignores its range, as a cache's may, for all later reads."""
        with self._download_lock:
            download = self._download or self._spool(response)
            if download.size != file_version.size:
                raise self.changed(self.url)
            self._download = download

    def _spool(self, response: Any) -> Spool:
        spool = Spool(self.label(self.url))
        for piece in response.stream(CHUNK, decode_content=True):
            spool.write(spool.size, memoryview(piece))
            if _is_encoded(response):
                limits.check_expansion(spool.label, spool.size, response.tell())
        return spool

    @cached_property
    def _pool(self) -> urllib3.PoolManager:
        options: dict[str, Any] = {"maxsize": _MAX_CONNECTIONS, "timeout": _TIMEOUT_SECONDS}
        proxy = getproxies().get(self._parts.scheme)
        if not proxy or proxy_bypass(self._host):
            return urllib3.PoolManager(**options)
        url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=unquote(url.auth) if url.auth else None)
        return urllib3.ProxyManager(url._replace(auth=None).url, proxy_headers=login, **options)

    @contextmanager
    def _get(self, headers: dict[str, str]) -> Iterator[Any]:
        """Yield a successful response. A login follows a redirect only within its own host."""
        parts = self._parts
        login = unquote(f"{parts.username}:{parts.password or ''}") if parts.username else None
        headers |= urllib3.make_headers(user_agent=f"ckptconv/{__version__}")
        if login:
            # urllib3 encodes a login as Latin-1, and servers expect UTF-8.
            headers |= urllib3.make_headers(basic_auth=login.encode().decode("latin-1"))
        url = parts._replace(netloc=self._host, fragment="").geturl()
        try:
            response = self._pool.request(
                "GET", url, headers=headers, retries=_REDIRECTS, preload_content=False
            )
        except MaxRetryError as error:  # whose text has the URL's query, and so any signature
            raise error.reason or ConnectionError() from None
        try:
            if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
                raise _StatusError(response.status, response.headers)
            yield response
        finally:
            response.close()  # a body that was read to its end has returned its connection

    def get_error_headers(self, error: Exception) -> Mapping[str, str]:
        return error.headers if isinstance(error, _StatusError) else {}

    def make_permanent_error(self, path: str, error: Exception) -> CkptconvError | None:
        if isinstance(error, _StatusError):
            return _make_status_error(path, error.status)
        if isinstance(error, SSLError) and isinstance(error.args[0], ssl.SSLCertVerificationError):
            return UsageError(
                f"{path} has a certificate that cannot be verified "
                f"({error.args[0].verify_message}). If you use your own certificate authority, set "
                "SSL_CERT_FILE to its certificate."
            )
        if isinstance(error, ResponseError):
            return UsageError(f"{path} redirects without end. Check the URL.")
        if isinstance(error, LocationValueError) or not self._host:
            return UsageError(f"{path} is not a URL that can be opened. Check its spelling.")
        return None


def _get_version_header(response: Any) -> str | None:
    version: str | None = response.headers.get("ETag") or response.headers.get("Last-Modified")
    return version


def _is_encoded(response: Any) -> bool:
    return bool(response.headers.get("Content-Encoding", "identity") in ("gzip", "deflate"))


def _parse_range(response: Any) -> re.Match[str] | None:
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        return None
    return _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))


def _make_status_error(path: str, status: int) -> CkptconvError | None:
    if status in MISSING_STATUSES:
        return MissingError(f"{path} does not exist (HTTP {status}). Check the URL.")
    if status in (*DENIED_STATUSES, HTTPStatus.BAD_REQUEST):  # expiry gives any of these
        return DeniedError(
            f"{path} may not be read (HTTP {status}). Check any login in the URL. If it is signed, "
            "put it in quotes, and check that it has not expired."
        )
    if is_transient_status(status):
        return None
    return UsageError(f"{path} cannot be read (HTTP {status}). Check the URL.")
