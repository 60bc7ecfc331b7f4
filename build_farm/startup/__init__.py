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
# The first compile activates too, for the program may never import a compiler.
if any(
    os.environ.get(f"BUILD_FARM_{name}", "") not in ("", "0") for name in ("RECORD", "VIRTUAL_GPU", "NO_CPP_COMPILES")
):
    from build_farm.trace import commands

    def _on_command(command: commands.Command) -> str | None:
        if not any(part.is_compiler or part.is_build for part in command.parts()):
            return None
        from build_farm.serving import cpp_compiles

        _activate()
        return cpp_compiles.handle(command)

    commands.watch(_on_command)
