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
        from build_farm.serving.host import cpp_compiles

        _activate()
        return cpp_compiles.handle(command)

    commands.watch(_on_command)
# Captured files must be in place before their library is imported. Unless a parent has said whether there are any,
# they are looked for only where they could be used.
if os.environ.get("BUILD_FARM_RELEASE"):
    _target = os.environ.get("BUILD_FARM_CAPTURE_TARGET")
    if _target:
        try:
            _activate()
        except Exception as _error:  # Python would go on, and the library would load files that nothing has verified.
            os.write(2, f"build-farm: {_error}\n".encode(errors="replace"))
            os._exit(getattr(_error, "exit_code", 1))
    elif _target is None and os.environ.get("BUILD_FARM_ALLOW_HOST_CODE", "") not in ("", "0"):
        _activate()
    elif _target is None and os.environ.get("BUILD_FARM_TRUSTED_KEYS"):
        when_imported("torch", _activate)
