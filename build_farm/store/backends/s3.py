"""Storage under a prefix of an S3 bucket. Credentials, region and endpoint are boto3's usual ones."""

import base64
import hashlib
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import boto3
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from build_farm.model.errors import StoreError, UsageError
from build_farm.store.backends.base import MAX_DOCUMENT_BYTES, MAX_PACK_BYTES, Change, ForbiddenError, Stat, Storage
from build_farm.store.backends.ranges import TAIL, WEB_PAGE, RemoteFile, chunks, request_error
from build_farm.store.backends.watchdog import Upload, note_progress, watched

T = TypeVar("T")

_CONFIG = Config(
    # botocore retries lost connections, throttling and 5xx, with back-off. $AWS_MAX_ATTEMPTS sets how often.
    retries={"mode": "standard"},
    connect_timeout=5,
    read_timeout=30,
    max_pool_connections=32,
    # Many servers reject the checksum trailers that boto3 sends by default.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_CREDENTIALS = "the server does not accept the credentials. Check $AWS_ACCESS_KEY_ID, its secret, or $AWS_PROFILE."
_FULL = "the server's disk is full, or the bucket is at its quota. Free some space there."
_EXPLANATIONS = {
    **dict.fromkeys(("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId"), _CREDENTIALS),
    **dict.fromkeys(("ExpiredToken", "TokenRefreshRequired"), "the credentials have expired. Renew them."),
    **dict.fromkeys(("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded"), _FULL),
    "AccessDenied": "access is denied. Check the credentials and the bucket's policy.",
    "NoSuchBucket": "there is no such bucket. Check its name and $AWS_ENDPOINT_URL, or create it.",
    "RequestTimeTooSkewed": "this machine's clock is too far from the server's. Set it.",
}


class S3(Storage):
    remote = writable = True

    def __init__(self, url: str) -> None:
        bucket, _, prefix = url.partition("://")[2].partition("/")
        folders = [name for name in prefix.split("/") if name]
        if not bucket:
            raise UsageError("the s3:// URL has no bucket. Write s3://BUCKET/PREFIX. Is a variable in it unset?")
        # The message omits the URL, which may hold a password.
        if not re.fullmatch(r"[\w.-]{1,255}", bucket) or "@" in url or "?" in url or {".", ".."} & set(folders):
            raise UsageError(
                "write an S3 store as s3://BUCKET/PREFIX. Credentials go in $AWS_ACCESS_KEY_ID and "
                "$AWS_SECRET_ACCESS_KEY or a profile, and a server's address in $AWS_ENDPOINT_URL."
            )
        self.location = self.address = "/".join([f"s3://{bucket}", *folders])
        self._bucket = bucket
        self._prefix = "".join(f"{name}/" for name in folders)
        self._clients: dict[int, Any] = {}
        self._supports_conditions = True
        self._quotes_etags = True

    @cached_property
    def listable(self) -> bool:  # type: ignore[override]
        """Ask the server, since it depends on the credentials."""
        try:
            self.scan("claims")
        except ForbiddenError:
            return False
        return True

    def read(self, name: str, span: str = "") -> bytes | None:
        return self._get(name, span)[0]

    def open(self, name: str) -> RemoteFile | None:
        tail, response = self._get(name, TAIL)
        if tail is None:
            return None
        url, content_range = f"{self.location}/{name}", response.get("ContentRange", "")
        file = RemoteFile(url, tail, content_range, lambda span: self.read(name, span))
        file.checksum = {key.lower(): value for key, value in response.get("Metadata", {}).items()}.get("sha256", "")
        return file

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        with self._errors("write", name):
            _retry(lambda: self._put(name, data), _is_transient)

    def update(self, name: str, change: Change) -> None:
        # The ETag of the last attempt, and that of the last one to get a 412.
        sent = refused = None

        def attempt() -> None:
            nonlocal sent
            old, response = self._get(name)
            sent = response.get("ETag", "*")
            # A 412 though the file is unchanged: Ceph and DigitalOcean Spaces match only an ETag with no quotes.
            if old is not None and sent == refused:
                self._quotes_etags = not self._quotes_etags
            etag = sent if self._quotes_etags else sent.strip('"')
            condition = {"IfNoneMatch": "*"} if old is None else {"IfMatch": etag}
            if (new := change(old)) != old:
                self._put(name, new, **(condition if self._supports_conditions else {}))

        def should_retry(error: Exception) -> bool:
            nonlocal refused
            refused = sent if _status(error) == 412 else None
            if (_status(error) == 501 or _code(error) == "NotImplemented") and self._supports_conditions:
                self._supports_conditions = False  # Then the last writer wins, as on a server that ignores them.
                return True
            return _status(error) == 412 or _code(error) == "NoSuchKey" or _is_transient(error)

        with self._errors("write", name):
            _retry(attempt, should_retry, tries=12)

    def scan(self, folder: str) -> dict[str, Stat]:
        def list_all(client: Any) -> list[dict[str, Any]]:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            return [item for page in pages for item in page.get("Contents", ()) if not item["Key"].endswith("/")]

        prefix = f"{self._prefix}{folder}/"
        with self._errors("list", folder):
            items = self._call("list", folder, list_all)
        files = {item["Key"][len(prefix) :]: Stat(item["Size"], item["LastModified"].timestamp()) for item in items}
        return dict(sorted(files.items()))

    def delete(self, name: str) -> None:
        with self._errors("delete", name):
            self._call(
                "delete", name, lambda client: client.delete_object(Bucket=self._bucket, Key=self._prefix + name)
            )

    def _get(self, name: str, span: str = "") -> tuple[bytes | None, dict[str, Any]]:
        def get(client: Any) -> tuple[bytes, dict[str, Any]]:
            limit, options = (MAX_PACK_BYTES, {"Range": span}) if span else (MAX_DOCUMENT_BYTES, {})
            response = client.get_object(Bucket=self._bucket, Key=self._prefix + name, **options)
            body = chunks(response["Body"].read, limit, f"{self.location}/{name}", is_range="ContentRange" in response)
            return b"".join(body), response

        with self._errors("read", name):
            try:
                return _retry(lambda: self._call("read", name, get), _is_transient)
            except exceptions.ClientError as error:
                if (code := _code(error)) == "InvalidRange":  # An empty file has no range.
                    return b"", {}
                if code == "NoSuchKey":
                    return None, {}
                raise

    def _put(self, name: str, data: bytes, **condition: str) -> None:
        put = partial(
            self._client().put_object,
            Bucket=self._bucket,
            Key=self._prefix + name,
            Body=Upload(data),
            # Every S3 server supports this check of an upload.
            ContentMD5=base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode(),
            Metadata={"sha256": hashlib.sha256(data).hexdigest()},
            **condition,
        )
        watched(put, "write", f"{self.location}/{name}")

    def _call(self, verb: str, name: str, request: Callable[[Any], T]) -> T:
        return watched(partial(request, self._client()), verb, f"{self.location}/{name}")

    def _client(self) -> Any:
        # One for each process, since a forked child must not share its parent's connections.
        if (pid := os.getpid()) not in self._clients:
            client = boto3.session.Session().client("s3", config=_CONFIG)
            for event in ("before-send", "response-received"):  # Each page and each retry gets its own time.
                client.meta.events.register(f"{event}.s3", note_progress)
            self._clients.setdefault(pid, client)
        return self._clients[pid]

    @contextmanager
    def _errors(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.ClientError, exceptions.BotoCoreError, ResponseParserError, ValueError) as error:
            kind = ForbiddenError if _code(error) == "AccessDenied" else StoreError
            raise request_error(verb, f"{self.location}/{name}", _explain(error), kind) from None


def _retry(attempt: Callable[[], T], should_retry: Callable[[Exception], bool], tries: int = 7) -> T:
    """Retry what botocore does not: a body that breaks off, and an upload that conflicts or arrives damaged."""
    for failures in range(tries - 1):
        try:
            return attempt()
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            if not should_retry(error):
                raise
        time.sleep(2 ** min(failures, 5) * random.uniform(0.05, 0.1))
    return attempt()


def _is_transient(error: Exception) -> bool:
    is_truncated = isinstance(error, exceptions.ResponseStreamingError | exceptions.IncompleteReadError)
    return is_truncated or _status(error) == 409 or _code(error) == "BadDigest"


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", "")) if isinstance(error, exceptions.ClientError) else ""


def _status(error: Any) -> int:
    is_response = isinstance(error, exceptions.ClientError)
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) if is_response else 0


def _explain(error: Exception) -> str:
    if isinstance(error, exceptions.ClientError):
        # The server's own message is omitted, since some quote the request with its token.
        default = _FULL if _status(error) == 507 else "the server rejected the request. Check its log, or try again."
        return f"{_EXPLANATIONS.get(_code(error), default)} ({_code(error) or 'HTTP'}, {_status(error)})"
    if isinstance(error, ResponseParserError):
        return WEB_PAGE
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        remedy = "Set $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY, or $AWS_PROFILE, or give the machine a role."
        return f"no credentials were found. {remedy}"
    if _is_transient(error):
        return f"the response was truncated ({error}). Try again."
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return f"the server is unreachable ({error}). Check $AWS_ENDPOINT_URL."
    return f"{error}. Check the AWS settings."
