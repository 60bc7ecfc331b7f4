"""Hatch's build hook: it compiles the launch executor. With no C compiler the wheel is pure, and Python's is used."""

import shlex
import subprocess
import sysconfig
from os import environ
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path("build_farm/runtime/plans/c_executor.c")


class ExecutorHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        output = SOURCE.with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
        flags = ["-O2", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
        try:
            subprocess.run(
                [*shlex.split(environ.get("CC", "cc")), *flags, SOURCE, "-o", output], cwd=self.root, check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The launch executor was not compiled, so launches will be slower: {error}")
            return
        build_data.update(pure_python=False, infer_tag=True)
        build_data["artifacts"].append(f"/{output}")
