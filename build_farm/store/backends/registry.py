"""The back ends by URL scheme, and opening a store's location."""

import os
from importlib import import_module

from build_farm.model.errors import UsageError
from build_farm.store.backends.base import Storage
from build_farm.store.backends.files import FileRemote
from build_farm.store.backends.remote import Remote

Location = str | os.PathLike[str] | None

# A `Storage` or `Remote` class that is constructed from the URL. Its module is imported on first use.
SCHEMES = {
    "http": "build_farm.store.backends.http:Http",
    "https": "build_farm.store.backends.http:Http",
    "oci": "build_farm.store.backends.oci.repository:Repository",
    "s3": "build_farm.store.backends.s3:S3",
    "wheels": "build_farm.store.wheels.installed:Wheels",
}
_FOLDER = "build_farm.store.backends.directory:Directory"
_FILE = "build_farm.store.backends.bundle:Bundle"


def open_remote(location: Location) -> Remote:
    """Open the store at `location`, else at $BUILD_FARM_STORE, else at ./artifacts. It need not exist yet."""
    backend = _open(location)
    return FileRemote(backend) if isinstance(backend, Storage) else backend


def open_storage(location: Location) -> Storage:
    """Like `open_remote`, for work that needs files: building, the build cache and `gc`."""
    if not isinstance(backend := _open(location), Storage):
        raise UsageError(f"{backend.location} holds only releases. Use a folder or s3://BUCKET/PREFIX here.")
    return backend


def _open(location: Location) -> Storage | Remote:
    path = os.path.expanduser(location or os.environ.get("BUILD_FARM_STORE") or "artifacts")
    scheme, is_url, _ = path.lower().partition("://")
    if is_url and scheme not in SCHEMES:
        known = ", ".join(f"{name}://" for name in SCHEMES)
        raise UsageError(f"unsupported store scheme {scheme}://. Use a folder, a bundle file, or one of {known}.")
    if not is_url and scheme.startswith(tuple(f"{name}:/" for name in SCHEMES)):  # pathlib collapses the slashes.
        raise UsageError("a URL needs two slashes, as in s3://BUCKET/PREFIX. From Python, pass it as a string.")
    module, name = (SCHEMES[scheme] if is_url else _FILE if os.path.isfile(path) else _FOLDER).split(":")
    try:
        backend: Storage | Remote = getattr(import_module(module), name)(path)
    except ModuleNotFoundError as error:
        raise UsageError(f"{scheme}:// stores need `{error.name}`, which is not installed. Install it.") from None
    return backend
