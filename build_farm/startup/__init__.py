"""Imported at Python's start where the environment names a release, a recording or a virtual GPU.

build_farm.pth does that for an installed build-farm; `sitecustomize`, which `activate` and `run` put on
PYTHONPATH, does it for every other. On a real GPU, nothing happens until the program imports a compiler.
"""

import os

from build_farm.toolchains.common.import_hooks import when_imported
from build_farm.toolchains.registry import TOOLCHAINS


def _activate() -> None:
    from build_farm.api.serve import activate_from_environment

    activate_from_environment()


if os.environ.get("BUILD_FARM_VIRTUAL_GPU"):
    from build_farm.api.serve import emulate_from_environment

    emulate_from_environment()
for _spec in TOOLCHAINS.values():
    if _spec.packages:
        when_imported(_spec.packages[0], _activate)
