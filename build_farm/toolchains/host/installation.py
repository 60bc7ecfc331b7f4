"""Host code is kept as its library made it, so this installation is the same everywhere."""

from collections.abc import Mapping

from build_farm.model.encoding import fingerprint
from build_farm.model.variants import Toolchain
from build_farm.toolchains.base import Installation


def describe(env: Mapping[str, str]) -> Installation:
    return Installation(Toolchain("host", "1", fingerprint()), "")
