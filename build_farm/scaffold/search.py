"""Asking a worker for a module's kernels. As in a build, the coordinator imports none of the user's code."""

import os
from collections.abc import Sequence

from build_farm.model.errors import UsageError
from build_farm.model.targets import Target
from build_farm.toolchains.common.guesses import Discovery
from build_farm.toolchains.registry import toolchains_for
from build_farm.workers import protocol
from build_farm.workers.pool import Pool
from build_farm.workers.processes import EndedError

_SECONDS = 600


def discover(place: str, python_path: Sequence[str], target: Target) -> Discovery:
    site = protocol.Site((), os.getcwd(), tuple(map(os.path.abspath, python_path)), target, toolchains_for("kernel"))
    with Pool(1, _SECONDS) as pool:
        try:
            return pool.ask(site, protocol.Discover(place), Discovery)
        except EndedError as ended:
            raise UsageError(
                f"importing `{place}` {ended.describe(_SECONDS)}. Check that it can be imported with no GPU."
            ) from None
