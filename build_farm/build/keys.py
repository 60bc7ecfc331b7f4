"""The build cache's keys."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import Executor

from build_farm.build.planning import Family
from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.variants import Specialization
from build_farm.toolchains.contract import Installation

# Raise this when the same inputs would yield another `Built`, so that no cache serves the old one.
RECIPE = 1


def installation_digest(installation: Installation, threads: Executor) -> str:
    """A toolchain by all its content. This keys the cache only: it differs between Python versions."""
    hashes: Iterable[str] = threads.map(_file_hash, installation.files)
    return fingerprint(installation.toolchain, list(hashes))


def _file_hash(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def group_key(family: Family, installation: str) -> str:
    site = family.site
    return fingerprint(RECIPE, installation, family.kernel.source, family.symbols, site.target.name, site.env)


def job_key(specialization: Specialization) -> str:
    """Unique within a group, for which half a SHA-256 is ample."""
    return hex_of(fingerprint(specialization.key))[:32]
