"""S3 and S3-compatible servers."""

from __future__ import annotations

import base64
import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from zlib_ng.zlib_ng import crc32

from ckptconv.errors import CkptconvError, UnsupportedError
from ckptconv.storage.buckets import parts
from ckptconv.storage.buckets.s3_client import (
    get_client,
    get_error_code,
    get_http_status,
    make_permanent_error,
)
from ckptconv.storage.buckets.store import BucketStore, Upload
from ckptconv.storage.destination import Placeholder, Writer
from ckptconv.storage.tree import FileVersion, add_folders

# An access point's ARN may replace the bucket name, and contains a slash.
_URL = re.compile(r"s3://(?P<bucket>arn:[^/]*/[^/]*|[^/]*)/?(?P<key>.*)", re.DOTALL)
_PIECE_BYTES = 512 << 10
_UPLOAD_TOKEN_KEY = "ckptconv-upload"  # in an object's metadata

# What a request gets once its object has been deleted or replaced.
_CHANGED_STATUSES = (
    HTTPStatus.NOT_FOUND,
    HTTPStatus.PRECONDITION_FAILED,
    HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE,
)


def _parse_url(url: str) -> dict[str, str]:
    match = _URL.fullmatch(url)
    assert match is not None
    return {"Bucket": match["bucket"], "Key": match["key"]}


def _make_file_version(size: int, description: dict[str, Any]) -> FileVersion:
    return FileVersion(size, description.get("ETag", "").strip('"'))


class S3Store(BucketStore):
    """A bucket, with the credentials and the endpoint that the AWS CLI would use."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._listed: dict[str, FileVersion] = {}
        self._cached_entries: dict[str, dict[str, bool]] = {}  # the entries of each folder, by URL

    def entries(self, path: str) -> dict[str, bool]:
        if not path.startswith("s3://"):  # the path is above the bucket
            return {}
        found = self._cached_entries.get(path)
        if found is None:
            files, folders = self.call_with_retries(path, lambda: self._list(path, Delimiter="/"))
            found = dict.fromkeys(files, False) | dict.fromkeys(folders, True)
        if found.get("") and f"{path}/".startswith(f"{self.url}/"):  # they may be its newest save
            raise UnsupportedError(
                f"{self.label(path)} has keys with a doubled slash, which cannot be read as files. "
                "Copy the folder with `aws s3 sync`, or pass a folder inside it."
            )
        return {name: is_folder for name, is_folder in found.items() if _is_valid_name(name)}

    def list_recursively(self, path: str) -> dict[str, FileVersion]:
        file_versions, _ = self.call_with_retries(path, lambda: self._list(path))
        self._cached_entries = {}
        for relative in file_versions:
            *folder_names, file_name = relative.split("/")
            folder = add_folders(self._cached_entries, path, folder_names)
            self._cached_entries.setdefault(folder, {}).setdefault(file_name, False)
        return file_versions

    def _list(self, folder: str, **options: str) -> tuple[dict[str, FileVersion], list[str]]:
        """Return the objects and the subfolders under a URL, by their relative names."""
        address = _parse_url(f"{folder}/")
        prefix = address["Key"]
        paginator = get_client().get_paginator("list_objects_v2")
        file_versions, folders = {}, []
        try:
            for page in paginator.paginate(Bucket=address["Bucket"], Prefix=prefix, **options):
                for entry in page.get("Contents", ()):
                    name = entry["Key"].removeprefix(prefix)
                    file_versions[name] = _make_file_version(entry["Size"], entry)
                for entry in page.get("CommonPrefixes", ()):
                    folders.append(entry["Prefix"].removeprefix(prefix).removesuffix("/"))
        except Exception as error:
            if get_http_status(error) != HTTPStatus.NOT_FOUND:
                raise
        for name, file_version in file_versions.items():
            self._listed[f"{folder}/{name}"] = file_version
        return file_versions, folders

    def get_listed_file_version(self, path: str) -> FileVersion:
        return self._listed.get(path) or self.file_version(path)

    def file_version(self, path: str) -> FileVersion:
        description = self.call_with_retries(path, lambda: _head_object(path))
        return _make_file_version(description["ContentLength"], description)

    def fetch(self, path: str, file_version: FileVersion, start: int, stop: int) -> Iterator[bytes]:
        conditions = {"IfMatch": f'"{file_version.version}"'} if file_version.version else {}
        wanted = f"bytes={start}-{stop - 1}"
        response = get_client().get_object(**_parse_url(path), Range=wanted, **conditions)
        with closing(response["Body"]) as body:
            yield from body.iter_chunks(_PIECE_BYTES)

    def make_permanent_error(self, path: str, error: Exception) -> CkptconvError | None:
        if isinstance(error, FileNotFoundError) or get_http_status(error) in _CHANGED_STATUSES:
            return self.changed(path)
        return make_permanent_error(path, error)

    def begin_upload(self, url: str) -> Upload:
        token = os.urandom(8).hex()
        request = {**_parse_url(url), "Metadata": {_UPLOAD_TOKEN_KEY: token}}
        if _is_directory_bucket(url):
            request["ChecksumAlgorithm"] = "CRC32"
        response = self.send_write_request(
            url, lambda: get_client().create_multipart_upload(**request)
        )
        return _MultipartUpload(self, url, response["UploadId"], token)

    def list_abandoned_uploads(self, prefix: str, urls: Collection[str]) -> list[Upload]:
        address = _parse_url(prefix)
        if _is_directory_bucket(prefix):  # which lists only whole folders
            address["Key"] = address["Key"][: address["Key"].rfind("/") + 1]
        by_key = {_parse_url(url)["Key"]: url for url in urls}

        def request() -> list[dict[str, str]]:
            paginator = get_client().get_paginator("list_multipart_uploads")
            pages = paginator.paginate(Bucket=address["Bucket"], Prefix=address["Key"])
            return [upload for page in pages for upload in page.get("Uploads", ())]

        return [
            _MultipartUpload(self, by_key[upload["Key"]], upload["UploadId"])
            for upload in self.call_with_retries(prefix, request)
            if upload["Key"] in by_key
        ]

    def put_empty(self, url: str) -> None:
        request = {**_parse_url(url), "Body": b"", **_make_checksum(url, b"")}
        self.send_write_request(url, lambda: get_client().put_object(**request))

    def delete(self, url: str) -> None:
        self.send_write_request(
            url, lambda: get_client().delete_object(**_parse_url(url)), "deleted"
        )

    def choose_stream_count(self, size: int) -> int:
        return parts.choose_stream_count(size)


def _is_directory_bucket(url: str) -> bool:
    """Return whether a URL is in S3 Express One Zone, whose buckets' names show that."""
    return _parse_url(url)["Bucket"].endswith(("--x-s3", "--xa-s3"))


def _make_checksum(url: str, data: bytes | bytearray) -> dict[str, str]:
    """Return the parameter by which the server checks a body. Object Lock requires one."""
    if _is_directory_bucket(url):  # which has no MD5
        return {"ChecksumCRC32": base64.b64encode(crc32(data).to_bytes(4, "big")).decode()}
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"ContentMD5": base64.b64encode(digest).decode()}


def _is_valid_name(name: str) -> bool:
    """Return whether a segment of a key can be a file or folder name.

    A key may have anything between its slashes, and a web console's "new folder" ends in a slash.
    """
    return name not in ("", ".", "..")


def _head_object(url: str) -> dict[str, Any]:
    address = _parse_url(url)
    if not address["Key"]:
        raise FileNotFoundError(url)
    try:
        description: dict[str, Any] = get_client().head_object(**address)
    except Exception as error:
        if get_http_status(error) == HTTPStatus.NOT_FOUND:
            raise FileNotFoundError(url) from error
        raise
    return description


@dataclass
class _MultipartUpload(Upload):
    """An upload whose parts stay hidden until the server joins them atomically into an object."""

    store: S3Store
    url: str
    upload_id: str
    mark: str = ""  # a random token that identifies the object that this upload made
    # Each part's ETag and any CRC, by its number.
    receipt: dict[int, dict[str, str]] = field(default_factory=dict)
    is_finished: bool = False

    @property
    def _request(self) -> dict[str, str]:
        return {**_parse_url(self.url), "UploadId": self.upload_id}

    @contextmanager
    def writer(self, size: int, placeholders: Iterable[Placeholder]) -> Iterator[Writer]:
        if size == 0:
            self._send(1, bytearray())
        writer = parts.PartWriter(size, placeholders, self._send)
        yield writer
        assert writer.has_sent_all()

    def _send(self, number: int, data: bytearray) -> None:
        checksum = _make_checksum(self.url, data)
        request = {**self._request, "PartNumber": number, "Body": data, **checksum}
        response = self.store.send_write_request(
            self.url, lambda: get_client().upload_part(**request)
        )
        checksum.pop("ContentMD5", None)
        self.receipt[number] = {"ETag": response["ETag"], **checksum}

    def finish(self) -> None:
        if not self.is_finished:
            self.store.send_write_request(self.url, self._complete)
            self.is_finished = True

    def _complete(self) -> None:
        sent = [{"PartNumber": number, **self.receipt[number]} for number in sorted(self.receipt)]
        try:
            get_client().complete_multipart_upload(**self._request, MultipartUpload={"Parts": sent})
        except Exception as error:
            # An earlier try may have succeeded, with only its response lost.
            if get_error_code(error) != "NoSuchUpload" or not self._has_created_object():
                raise

    def _has_created_object(self) -> bool:
        try:
            metadata = _head_object(self.url).get("Metadata", {})
        except FileNotFoundError:
            return False
        return self.mark in metadata.values()

    def clean_up(self) -> str | None:
        if self.is_finished:
            return None
        try:
            get_client(short_timeout=True).abort_multipart_upload(**self._request)
        except Exception as error:  # botocore has several base classes for its errors
            if get_http_status(error) != HTTPStatus.NOT_FOUND:
                return f"the unfinished multipart upload to {self.url}"
        return None
