"""The installed wheels of one release, read as one store.

Each wheel holds a store of its own, in `build_farm_releases/NAME/TARGET/`, so no two wheels share a file.
"""

import os
import sys
from contextlib import suppress
from urllib.parse import quote, unquote_to_bytes

from build_farm.model.errors import StoreError
from build_farm.model.release import Ref
from build_farm.store.backends.base import Stat, Storage
from build_farm.store.backends.directory import Directory, LocalFile
from build_farm.store.backends.remote import Part
from build_farm.store.refs.document import decode_ref
from build_farm.store.releases import encode_layout, parse_layout

FOLDER = "build_farm_releases"
_SCHEME = "wheels://"


class Wheels(Storage):
    """Its address lists the wheels' folders, so that a child process finds them whatever its `sys.path`."""

    listable = True

    def __init__(self, address: str) -> None:
        self._stores = [Directory(os.fsdecode(unquote_to_bytes(path))) for path in address[len(_SCHEME) :].split(":")]
        self.address = address
        self.location = f"{os.path.dirname(self._stores[0].address)} (installed wheels)"

    def open(self, name: str) -> LocalFile | None:
        return next(filter(None, (store.open(name) for store in self._stores)), None)

    def read(self, name: str) -> bytes | None:
        copies = {store.address: data for store in self._stores if (data := store.read(name)) is not None}
        folder, _, rest = name.partition("/")
        if copies and folder == Part.LAYOUT:
            layouts = [parse_layout(f"sha256:{rest.removesuffix('.json')}", data) for data in copies.values()]
            return encode_layout({target: packs for layout in layouts for target, packs in layout.items()})
        if folder == "refs" and len(set(copies.values())) > 1:
            ref = Ref(*rest.split("/"))
            held = ", ".join(f"{path} has {decode_ref(ref, data).release[:19]}" for path, data in copies.items())
            raise StoreError(
                f"the installed wheels of `{ref.name}` hold different releases: {held}. Install the same version for "
                "every target, or uninstall those that you do not need."
            )
        return next(iter(copies.values()), None)

    def scan(self, folder: str) -> dict[str, Stat]:
        return dict(sorted({name: stat for store in self._stores for name, stat in store.scan(folder).items()}.items()))


def installed_wheels() -> dict[str, str]:
    """Return the address of each installed release, by name. For a target, the first on `sys.path` counts."""
    releases: dict[str, dict[str, str]] = {}
    for entry in sys.path:
        top = os.path.abspath(os.path.join(entry, FOLDER))
        for name in _folders(top):
            for target in _folders(f"{top}/{name}"):
                if os.path.exists(f"{top}/{name}/{target}/store.json"):
                    releases.setdefault(name, {}).setdefault(target, f"{top}/{name}/{target}")
    return {name: _SCHEME + ":".join(quote(os.fsencode(p)) for p in paths.values()) for name, paths in releases.items()}


def _folders(path: str) -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(path))
    return []
