"""FlyDSL behind the toolchain contract."""

import traceback

from build_farm.model.manifest import KernelEntry
from build_farm.model.variants import Failed
from build_farm.toolchains.base import SOURCE_CHANGED, Binding, Compiled, Job, Keep
from build_farm.toolchains.flydsl import compat, expand, host_launcher, launches
from build_farm.toolchains.flydsl.trace import Interceptor, Seen, see
from build_farm.trace.tracer import Tracer


class FlyDslCompiler:
    def __init__(self, tracer: Tracer) -> None:
        if not compat.SUPPORTED:
            raise ImportError(compat.UNSUPPORTED)
        self._tracer = tracer
        self._interceptor = Interceptor(tracer)
        self._interceptor.install()

    @staticmethod
    def owns(name: str) -> bool:
        return launches.find(name) is not None

    def bind(self, entry: KernelEntry) -> list[Binding]:
        return expand.bind(entry, self._tracer.target, self._see)

    def _see(self, request: launches.Request) -> Seen:
        seen = see(request)
        return self._interceptor.seen.setdefault(seen.key, seen)

    def compile(self, job: Job, keep: Keep) -> Compiled | Failed:
        key = (job.source, job.specialization.key)
        if key not in self._interceptor.seen and job.replay:
            entry, point = job.replay
            self._tracer.trace(entry, range(point, point + 1), until=key)
        elif key not in self._interceptor.seen:
            try:
                self._see(launches.request_from(job.kernel, job.specialization))
            except launches.BadSettingError:
                return SOURCE_CHANGED
        if key not in self._interceptor.seen:
            return SOURCE_CHANGED
        program = self._interceptor.seen[key].program
        if isinstance(program, Failed):
            return program
        keep("mlir", program.text)
        try:
            with compat.jit_function._create_mlir_context():
                return host_launcher.split(program.lower(), program.target, program.keywords["func_name"])
        except MemoryError:
            raise
        except Exception as error:
            traceback.print_exception(error)
            # A dump of the operation follows the cause.
            said = str(error).strip().splitlines()
            cause = next((line for line in said if line.startswith("error: ")), said[0] if said else repr(error))[:400]
            return Failed("compile", cause, cause, skippable=True, cacheable=not isinstance(error, OSError))
