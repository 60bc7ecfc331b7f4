"""Inductor's host code: the files that `record` keeps beside a recording, and that a release restores."""

from functools import cache
from pathlib import Path

import torch

from build_farm.model.encoding import digest_of, hex_of
from build_farm.model.errors import LaunchError
from build_farm.model.recording import HOST_FOLDER, NEWEST_RECORDING_FORMAT, Line
from build_farm.runtime.catalog import Catalog
from build_farm.serving.host import host_code
from build_farm.serving.session import SESSION
from build_farm.toolchains.inductor import SPEC


def current_target() -> str | None:
    """Return the GPU's target, or None on a machine with no GPU, where torch.compile may still generate C++."""
    try:
        return SESSION.target(may_start=True)
    except LaunchError:
        return None


def record(name: str, content: bytes) -> None:
    """Add a file to the recording. It replaces an earlier one of this name."""
    if target := current_target():
        path = f"{HOST_FOLDER}/{hex_of(digest_of(content))}"
        SESSION.record_source(path, content)
        what = (NEWEST_RECORDING_FORMAT, SPEC.name, target)
        SESSION.record(Line(*what, settings={"torch": str(torch.__version__)}, host_file=name, content=path))


def restored(prefix: str) -> list[Path]:
    """Return the active releases' files whose names start with `prefix`, if the policy trusts them."""
    target = current_target() if SESSION.catalogs else None
    return files_of(SESSION.catalogs, target, prefix) if target else []


def files_of(catalogs: tuple[Catalog, ...], target: str, prefix: str) -> list[Path]:
    files = _restore(catalogs, target, SESSION.policy.allow_host_code)
    return [path for name, path in files.items() if name.startswith(prefix)]


@cache
def _restore(catalogs: tuple[Catalog, ...], target: str, allow_host_code: bool) -> dict[str, Path]:
    """Restore the files, and return the path of each by name. Other files in the folder are ignored."""
    if not (codes := host_code.find(SPEC.name, target, catalogs)):
        return {}
    folder = host_code.restore(codes)
    return {file.path: folder / file.path for code in codes if not code.refusal for file in code.files}
