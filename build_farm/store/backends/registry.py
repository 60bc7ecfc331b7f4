"""From what a user calls a store to its storage."""

import os
import re

from build_farm.model.errors import UsageError
from build_farm.store.backends.base import Storage
from build_farm.store.backends.directory import Directory

Location = str | os.PathLike[str] | None


def open_storage(location: Location) -> Storage:
    """At `location`, else at $BUILD_FARM_STORE, else at ./artifacts."""
    path = os.path.expanduser(location or os.environ.get("BUILD_FARM_STORE") or "artifacts")
    scheme, separator, rest = path.partition("://")
    if not separator:
        if path.lower().startswith(("s3:/", "http:/", "https:/")):  # pathlib makes one slash of two.
            raise UsageError("a URL needs two slashes, as in s3://BUCKET/PREFIX. From Python, pass it as a string.")
        if not os.path.isfile(path):
            return Directory(path)
        from build_farm.store.backends.bundle import Bundle

        return Bundle(path)
    if scheme.lower() in ("http", "https"):
        from build_farm.store.backends.http import Http

        return Http(path)
    if scheme.lower() == "s3":
        return _s3(rest)
    raise UsageError(
        f"{scheme}:// is no kind of store. Name a folder, s3://BUCKET/PREFIX, an http(s) URL, or a bundle file."
    )


def _s3(rest: str) -> Storage:
    bucket, *folders = filter(None, rest.split("/")) if rest.strip("/") else [""]
    # The text is not repeated, since what is wrong with it may be a password.
    if not re.fullmatch(r"[\w.-]{1,255}", bucket) or "@" in rest or "?" in rest or {".", ".."} & set(folders):
        raise UsageError(
            "write an S3 store as s3://BUCKET/PREFIX. Credentials go in $AWS_ACCESS_KEY_ID and "
            "$AWS_SECRET_ACCESS_KEY or a profile, and a server's address in $AWS_ENDPOINT_URL."
        )
    try:
        from build_farm.store.backends.s3 import S3
    except ModuleNotFoundError as error:
        raise UsageError(f"an S3 store needs boto3, and this install lacks `{error.name}`. Install it.") from None
    return S3(bucket, "/".join(folders))
