"""Asking a worker for a module's kernels. As in a build, the coordinator imports none of the user's code."""

import os
from collections.abc import Sequence

from build_farm.model.errors import UsageError
from build_farm.model.targets import Target
from build_farm.toolchains.common.guesses import Discovery
from build_farm.workers import protocol
from build_farm.workers.diagnosis import ending
from build_farm.workers.pool import Pool
from build_farm.workers.processes import EndedError

_SECONDS = 600


def discover(place: str, python_path: Sequence[str], target: Target) -> Discovery:
    site = protocol.Site((), os.getcwd(), tuple(map(os.path.abspath, python_path)), target, ())
    with Pool(1) as pool:
        try:
            return pool.template(site).ask(protocol.Discover(place), Discovery, _SECONDS)
        except EndedError as ended:
            how = f"took over {_SECONDS} s" if ended.code is None else f"failed: the process {ending(ended.code)}"
            raise UsageError(f"importing `{place}` {how}. Check that it can be imported with no GPU.") from None
