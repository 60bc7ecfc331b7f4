"""FlyDSL behind the toolchain contract. FlyDSL itself is imported only once an entry uses it."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import traceback
from functools import partial
from typing import TYPE_CHECKING

from build_farm._patch import UnsupportedVersionError, private
from build_farm.model.manifest import Entry, KernelEntry
from build_farm.model.variants import Failed
from build_farm.toolchains.base import SOURCE_CHANGED, Binding, Compiled, Compiler, Ir, Job, KeepIr
from build_farm.toolchains.common.import_hooks import when_imported
from build_farm.toolchains.flydsl import rocm
from build_farm.trace.tracer import Tracer

if TYPE_CHECKING:
    from build_farm.toolchains.flydsl.programs import Program
    from build_farm.toolchains.flydsl.settings import Variables


class FlyDslCompiler(Compiler):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        when_imported("flydsl", partial(rocm.emulate, self.target))
        when_imported("flydsl.compiler", self._intercept)

    def _intercept(self) -> None:
        from build_farm.toolchains.flydsl import compat, trace

        if not compat.SUPPORTED:
            raise UnsupportedVersionError("flydsl")
        self._interceptor = trace.Interceptor(self.tracer)

    def owns(self, entry: Entry) -> bool:
        # A factory may import FlyDSL only when it is called.
        may_be_factory = "." in entry.kernel.rpartition(":")[2] and importlib.util.find_spec("flydsl")
        if not ("flydsl.compiler" in sys.modules or may_be_factory):
            return False
        importlib.import_module("flydsl.compiler")
        from build_farm.toolchains.flydsl import launches

        return launches.find(entry.kernel) is not None

    def is_device_function(self, function: object) -> bool:
        return isinstance(function, getattr(sys.modules.get("flydsl.compiler.kernel_function"), "KernelFunction", ()))

    def expand(self, entry: KernelEntry) -> list[Binding]:
        from build_farm.toolchains.flydsl.expand import expand

        return expand(entry, self.target)

    def front_end(self, job: Job, keep_ir: KeepIr) -> Ir | Failed:
        importlib.import_module("flydsl.compiler")
        launch = self._interceptor.launch_for(job)
        if launch is None:
            return SOURCE_CHANGED
        if isinstance(launch.program, Failed):
            return launch.program
        keep_ir("mlir", launch.program.text)
        return Ir(launch.program.ir_digest, partial(_lower, launch.program, self._interceptor.variables))


def _lower(program: Program, variables: Variables) -> Compiled | Failed:
    from build_farm.toolchains.flydsl import compat, host_launcher

    try:
        with variables.applied(program.knobs), private(compat.jit_function, "_create_mlir_context")():
            return host_launcher.split(program.lower(), program.target, program.keywords["func_name"])
    except MemoryError:
        raise
    except Exception as error:
        traceback.print_exception(error)
        # A dump of the operation follows the cause.
        lines = str(error).strip().splitlines() or [repr(error)]
        cause = next((line for line in lines if line.startswith("error: ")), lines[0])[:400]
        return Failed("compile", cause, cause, skippable=True, cacheable=not isinstance(error, OSError))


COMPILER = FlyDslCompiler
