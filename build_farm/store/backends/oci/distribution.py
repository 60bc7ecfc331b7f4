"""The OCI distribution API for one repository: manifests, tags and blobs."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import TypeVar
from urllib.parse import quote, urljoin

import msgspec
from msgspec import Struct

from build_farm.model.encoding import digest_of
from build_farm.model.errors import StoreError, UsageError
from build_farm.store.backends.base import MAX_DOCUMENT_BYTES, MAX_PACK_BYTES, ForbiddenError, OpenFile
from build_farm.store.backends.http_client import HttpClient, Response, is_loopback, open_response, origin, read_body
from build_farm.store.backends.oci.authentication import Authenticator
from build_farm.store.backends.oci.docker_config import canonical_host
from build_farm.store.backends.ranges import TAIL_BYTES, request_error

T = TypeVar("T")

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
# A registry reports a tag as absent unless its type is accepted, and then we would overwrite it.
_ACCEPTED_TYPES = (
    MANIFEST_TYPE,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_MAX_MANIFEST_BYTES = 4 * 2**20
_MAX_TAG_PAGES = 10_000
_UPLOAD_TRIES = 3
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_URL = re.compile(rf"(?i:oci://((?:[a-z0-9.-]+|\[[0-9a-f:]+\])(?::\d+)?))/({_COMPONENT}(?:/{_COMPONENT})*)/?", re.ASCII)
# For each method: the action that its token must allow, and the verb for errors.
_READING = ("pull", "read")
_METHODS = {"POST": ("push", "write"), "PUT": ("push", "write"), "DELETE": ("delete", "delete")}
_REMEDIES = {
    404: "Check that the repository exists: some registries do not create one on the first push.",
    405: "The registry is read-only, or has this operation turned off.",
    413: "Raise the size limit of the registry's proxy to 128 MiB.",
    507: "Free some space there.",
}


class _Tags(Struct, frozen=True):
    tags: list[str] | None = None


class _UnauthorizedError(Exception):
    pass


class Distribution:
    """What is absent is None, and any failure is a StoreError."""

    def __init__(self, url: str) -> None:
        match = _URL.fullmatch(url)
        try:
            origin(f"https://{match[1] if match else ''}")
        except ValueError:
            match = None
        if not match:  # The message omits the URL, which may hold a password.
            raise UsageError(
                "invalid registry URL. Write oci://HOST/REPOSITORY, with the repository in lower case and no tag. "
                "Credentials come from `docker login`."
            )
        self.location = f"oci://{match[1]}/{match[2]}"
        self._host, self._repository = canonical_host(match[1]), match[2]
        self._http = HttpClient(proxy_loopback=False)
        self._authenticator = Authenticator(self._http, self._host, self._repository)
        self._sizes: dict[str, int] = {}

    def expect_push(self) -> None:
        """Ask for the right to push from now on. Without it, some registries deny reading a new repository."""
        self._authenticator.header("push")

    def get_manifest(self, tag: str) -> bytes | None:
        what = f"{self.location}:{tag}"
        accept = {"Accept": ", ".join(_ACCEPTED_TYPES)}
        return self._request("GET", f"manifests/{tag}", what, _reader(_MAX_MANIFEST_BYTES, what), accept)

    def put_manifest(self, tag: str, data: bytes) -> None:
        what, headers = f"{self.location}:{tag}", {"Content-Type": MANIFEST_TYPE}
        self._request("PUT", f"manifests/{tag}", what, _reader(_MAX_MANIFEST_BYTES, what), headers, data, absent=())

    def delete_tag(self, tag: str) -> bool:
        """Delete a tag alone. Return False if the registry can delete only a manifest, with all its tags."""
        what = f"{self.location}:{tag}"
        return bool(self._request("DELETE", f"manifests/{tag}", what, lambda _: True, absent=(400, 404, 405, 501)))

    def delete_manifest(self, digest: str) -> None:
        self._request("DELETE", f"manifests/{digest}", f"{self.location}@{digest}", lambda _: True)

    def list_tags(self) -> list[str] | None:
        def read_page(response: Response) -> tuple[list[str], str]:
            try:
                page = msgspec.json.decode(read_body(response, MAX_DOCUMENT_BYTES, what), type=_Tags)
            except (msgspec.DecodeError, UnicodeError):
                raise request_error("read", what, "the answer is not a list of tags. Check the URL.") from None
            link = re.search(r'<([^>]*)>[^,]*rel="?next', response.headers.get("Link", ""))
            return page.tags or [], urljoin(response.url or "", link[1]) if link else ""

        what, path, tags = f"the tags of {self.location}", "tags/list", set[str]()
        for _ in range(_MAX_TAG_PAGES):
            if (page := self._request("GET", path, what, read_page)) is None:
                return None
            known, path = len(tags), page[1]
            tags.update(page[0])
            if not path or len(tags) == known:
                return sorted(tag for tag in tags if re.fullmatch(r"\w[\w.-]{0,127}", tag, re.ASCII))
        raise request_error("read", what, f"they fill over {_MAX_TAG_PAGES:,} pages. Remove old tags.")

    def has_blob(self, digest: str) -> bool:
        def note_size(response: Response) -> bool:
            self._sizes[digest] = int(response.headers.get("Content-Length", ""))
            return True

        return bool(self._request("HEAD", f"blobs/{digest}", f"{self.location}@{digest}", note_size))

    def blob_size(self, digest: str) -> int | None:
        return self._sizes[digest] if digest in self._sizes or self.has_blob(digest) else None

    def read_blob(self, digest: str, span: str = "") -> bytes | None:
        what = f"{self.location}@{digest}"
        read = _reader(MAX_PACK_BYTES if span else MAX_DOCUMENT_BYTES, what)
        return self._request("GET", f"blobs/{digest}", what, read, {"Range": span} if span else {})

    def open_blob(self, digest: str) -> OpenFile | None:
        def as_file(response: Response) -> OpenFile:
            return open_response(response, what, lambda span: self.read_blob(digest, span))

        if (size := self.blob_size(digest)) is None:
            return None
        # Not a suffix range, which the distribution API does not promise.
        what, tail = f"{self.location}@{digest}", f"bytes={max(size - TAIL_BYTES, 0)}-{size - 1}"
        return self._request("GET", f"blobs/{digest}", what, as_file, {"Range": tail} if size else {})

    def put_blob(self, data: bytes) -> None:
        """Upload a blob, unless the repository has it."""

        def upload_url(response: Response) -> str:
            read_body(response, _MAX_MANIFEST_BYTES, what)
            if not (location := response.headers.get("Location")):
                raise request_error("write", what, "the server did not start an upload. Check that it is a registry.")
            url = urljoin(response.url or "", location)
            return f"{url}{'&' if '?' in url else '?'}digest={quote(digest)}"

        digest = digest_of(data)
        what, headers = f"{self.location}@{digest}", {"Content-Type": "application/octet-stream"}
        for tries_left in reversed(range(_UPLOAD_TRIES)):
            if self.has_blob(digest):
                return
            url = self._request("POST", "blobs/uploads/", what, upload_url, body=b"", absent=()) or ""
            # An upload that was cut off cannot be repeated at its URL, so a new one is started.
            stale = (400, 404, 416) if tries_left else ()
            if self._request("PUT", url, what, _reader(_MAX_MANIFEST_BYTES, what), headers, data, stale) is not None:
                self._sizes[digest] = len(data)
                return

    @cached_property
    def _base(self) -> str:
        """The repository's URL. Only loopback may use plain HTTP; a TLS server answers that with 400."""
        plain = f"http://{self._host}/v2/"
        is_plain = is_loopback(plain) and self._http.request("GET", plain, self.location, lambda r: r.status != 400, {})
        return f"{'http' if is_plain else 'https'}://{self._host}/v2/{self._repository}/"

    def _request(
        self,
        method: str,
        path: str,
        what: str,
        consume: Callable[[Response], T],
        headers: Mapping[str, str] = {},
        body: bytes | None = None,
        absent: Collection[int] = (404,),
    ) -> T | None:
        """Send a request, logging in if need be. Return None for a status in `absent`. `path` may be a whole URL."""

        def check(response: Response) -> T | None:
            if response.status < 300:
                return consume(response)
            if response.status in absent:
                return None
            if origin(response.url or "") != origin(self._base):  # Its challenge must not get our credentials.
                why = f"the server that the registry redirects to returned HTTP {response.status}. Try again."
                raise request_error(verb, what, why)
            if response.status == 401:
                raise _UnauthorizedError(*response.headers.getlist("WWW-Authenticate"))
            if response.status == 403:
                raise request_error(verb, what, self._authenticator.denial(403), ForbiddenError)
            raise _rejection(response, verb, what)

        url, (action, verb) = urljoin(self._base, path), _METHODS.get(method, _READING)
        for _ in range(3):  # The header that another thread has just obtained may be rejected too.
            header = self._authenticator.header(action)
            login = {"Authorization": header} if header and origin(url) == origin(self._base) else {}
            try:
                return self._http.request(method, url, what, check, {**headers, **login}, body, verb=verb)
            except _UnauthorizedError as error:
                challenges = error.args
            if not self._authenticator.renew(header, challenges):
                break
        raise request_error(verb, what, self._authenticator.denial(401), ForbiddenError)


def _reader(limit: int, what: str) -> Callable[[Response], bytes]:
    return lambda response: read_body(response, limit, what)


def _rejection(response: Response, verb: str, what: str) -> StoreError:
    # Only the code is shown, since a message may quote the request.
    code = re.search(rb'"code"\s*:\s*"([A-Z_]{1,40})"', response.read(TAIL_BYTES))
    remedy = _REMEDIES.get(
        response.status, "Check the URL, and that the registry allows OCI artifacts and moving tags."
    )
    status = f"HTTP {response.status}{f' ({code[1].decode()})' if code else ''}"
    return request_error(verb, what, f"the registry returned {status}. {remedy}")
