"""A set of files as the output of a compile."""

from collections.abc import Mapping

from build_farm.model.abi import MAX_HOST_FILE_BYTES, HostFile, HostFiles
from build_farm.model.encoding import canonical, digest_of
from build_farm.model.variants import Failed
from build_farm.toolchains.base import Compiled


def listed(contents: Mapping[str, bytes]) -> tuple[HostFile, ...]:
    return tuple(HostFile(path, digest_of(data), len(data)) for path, data in sorted(contents.items()))


def as_output(launch: HostFiles, contents: Mapping[str, bytes], inputs: Mapping[str, str] = {}) -> Compiled | Failed:
    """The variant's own blob is the list of its files, so its digest stands for them all."""
    for file in launch.files:
        if file.size > MAX_HOST_FILE_BYTES:
            cause = f"{file.path} has {file.size:,} bytes, and the limit for a file is {MAX_HOST_FILE_BYTES:,}"
            return Failed("source", cause, cause, "leave it out, or make it smaller")
    blobs = tuple(dict.fromkeys(contents[file.path] for file in launch.files))
    return Compiled(canonical(launch.files).encode(), launch, files=blobs, inputs=dict(inputs))
