"""Prebuilt objects need no compiler, so their installation is the same everywhere."""

from collections.abc import Mapping

from build_farm.model.encoding import fingerprint
from build_farm.model.variants import Toolchain
from build_farm.toolchains.base import Installation


def describe(env: Mapping[str, str]) -> Installation:
    return Installation(Toolchain("prebuilt", "1", fingerprint()), "")
