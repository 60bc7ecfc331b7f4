"""Storage under a prefix of an S3 bucket. Credentials, region and endpoint are boto3's usual ones."""

import base64
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from build_farm.model.errors import StoreError
from build_farm.store.backends.base import MAX_DOCUMENT_BYTES, MAX_PACK_BYTES, Change, Stat, UnlistableError
from build_farm.store.backends.network import (
    TAIL_BYTES,
    PassingError,
    RemoteFile,
    read_bounded,
    whole_size,
    with_back_off,
    without_secrets,
)

_CREDENTIALS = "the server does not accept the credentials. Check $AWS_ACCESS_KEY_ID, its secret, or $AWS_PROFILE."
_EXPIRED = "the credentials have expired. Renew them."
_FULL = "the server's disk is full, or the bucket is at its quota. Free some space there."
_EXPLANATIONS = {
    "InvalidAccessKeyId": _CREDENTIALS,
    "SignatureDoesNotMatch": _CREDENTIALS,
    "InvalidToken": _CREDENTIALS,
    "InvalidTokenId": _CREDENTIALS,
    "ExpiredToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "AccessDenied": "these credentials are not allowed to. Check the bucket's policy.",
    "NoSuchBucket": "there is no such bucket. Check its name and $AWS_ENDPOINT_URL, or create it.",
    "RequestTimeTooSkewed": "this machine's clock is too far from the server's. Set it.",
    "XMinioStorageFull": _FULL,
    "XMinioAdminBucketQuotaExceeded": _FULL,
    "QuotaExceeded": _FULL,
}
_UPDATE_TRIES = 12


class _RefusedError(StoreError):
    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class S3:
    remote = True

    def __init__(self, bucket: str, prefix: str) -> None:
        self.location = self.address = f"s3://{bucket}/{prefix}".rstrip("/")
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._clients: dict[int, Any] = {}
        self._has_read = False
        self._takes_conditions = True

    def read(self, name: str) -> bytes | None:
        found = self._get(name, MAX_DOCUMENT_BYTES)
        return found[0] if found else None

    def open(self, name: str) -> RemoteFile | None:
        def part(span: str) -> bytes | None:
            found = self._get(name, MAX_PACK_BYTES, Range=span)
            return found[0] if found else None

        if (found := self._get(name, MAX_PACK_BYTES, Range=f"bytes=-{TAIL_BYTES}")) is None:
            return None
        tail, answer = found
        checksum = next((value for key, value in answer.get("Metadata", {}).items() if key.lower() == "sha256"), "")
        size = whole_size(answer.get("ContentRange"), len(tail))
        return RemoteFile(f"{self.location}/{name}", size, tail, part, checksum)

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        with_back_off(lambda: self._put(name, data))

    def update(self, name: str, change: Change) -> None:
        def attempt() -> None:
            old, answer = self._get(name, MAX_DOCUMENT_BYTES) or (None, {})
            if (new := change(old)) == old:
                return
            condition = {"IfNoneMatch": "*"} if old is None else {"IfMatch": answer.get("ETag", "*")}
            try:
                self._put(name, new, **(condition if self._takes_conditions else {}))
            except _RefusedError as error:
                if error.status == 501 and self._takes_conditions:
                    self._takes_conditions = False  # Then the last writer wins, as where a server ignores them.
                elif error.status != 412 and error.code != "NoSuchKey":
                    raise
                raise PassingError(str(error)) from None

        with_back_off(attempt, _UPDATE_TRIES)

    def scan(self, folder: str) -> dict[str, Stat]:
        prefix = f"{self._prefix}{folder}/"
        try:
            with self._explained("list", folder):
                pages = self._client().get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
                items = [item for page in pages for item in page.get("Contents", ()) if not item["Key"].endswith("/")]
        except _RefusedError as error:
            raise UnlistableError(str(error)) if error.code == "AccessDenied" else error from None
        found = {item["Key"][len(prefix) :]: Stat(item["Size"], item["LastModified"].timestamp()) for item in items}
        return dict(sorted(found.items()))

    def delete(self, name: str) -> None:
        with self._explained("delete", name):
            self._client().delete_object(Bucket=self._bucket, Key=self._prefix + name)

    def _get(self, name: str, limit: int, **options: str) -> tuple[bytes, dict[str, Any]] | None:
        def attempt() -> tuple[bytes, dict[str, Any]]:
            with self._explained("read", name):
                answer = self._client().get_object(Bucket=self._bucket, Key=self._prefix + name, **options)
                return read_bounded(answer["Body"], limit, f"{self.location}/{name}"), answer

        try:
            found = with_back_off(attempt)
        except _RefusedError as error:
            if error.code == "InvalidRange":  # An empty file has no range.
                return b"", {}
            if error.code == "NoSuchKey" or (error.code == "AccessDenied" and self._hides_absence()):
                return None
            raise
        self._has_read = True
        return found

    def _hides_absence(self) -> bool:
        """To a reader who may not list the bucket, S3 calls an absent file forbidden."""
        try:
            if self._has_read:
                self.scan("claims")
        except UnlistableError:
            return True
        return False

    def _put(self, name: str, data: bytes, **condition: str) -> None:
        with self._explained("write", name):
            self._client().put_object(
                Bucket=self._bucket,
                Key=self._prefix + name,
                Body=data,
                # Every S3 server knows this check of an upload.
                ContentMD5=base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode(),
                Metadata={"sha256": hashlib.sha256(data).hexdigest()},
                **condition,
            )

    def _client(self) -> Any:
        # One for each process, since a forked child must not share its parent's connections.
        if (pid := os.getpid()) not in self._clients:
            self._clients.setdefault(pid, _connect())
        return self._clients[pid]

    @contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        def said(why: object) -> str:
            return f"cannot {verb} {self.location}/{name}: {without_secrets(str(why))}"

        try:
            yield
        except exceptions.ClientError as error:
            code = error.response.get("Error", {}).get("Code", "")
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            # The server's own words are left out, since some quote the request with its token.
            why = _EXPLANATIONS.get(
                code, _FULL if status == 507 else "the server refuses. Check its log, or try again."
            )
            message = said(f"{why} ({code or 'HTTP'}, {status})")
            if status == 409 or code == "BadDigest":
                raise PassingError(message) from None
            raise _RefusedError(message, code, status) from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            remedy = "Set $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY, or $AWS_PROFILE, or give the machine a role."
            raise StoreError(said(f"no credentials were found. {remedy}")) from None
        except (exceptions.ResponseStreamingError, exceptions.IncompleteReadError) as error:
            raise PassingError(said(f"the answer broke off ({error}). Try again.")) from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise StoreError(said(f"the server is out of reach ({error}). Check $AWS_ENDPOINT_URL.")) from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise StoreError(said(f"{error}. Check the AWS settings.")) from None


def _connect() -> Any:
    config = Config(
        # boto3 retries lost connections, throttling and 5xx, with back-off. $AWS_MAX_ATTEMPTS sets how often.
        retries={"mode": "standard"},
        connect_timeout=5,
        read_timeout=30,
        max_pool_connections=32,
        # Many servers refuse the checksum trailers that boto3 sends by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.session.Session().client("s3", config=config)
