"""FlyDSL in a program on the virtual GPU: each launch is traced, and put to the same lookup as a served one."""

from build_farm.model.variants import Failed
from build_farm.serving.misses import Miss
from build_farm.serving.virtual_program import ProgramTracer
from build_farm.toolchains.flydsl import settings
from build_farm.toolchains.flydsl.launches import LaunchRequest
from build_farm.toolchains.flydsl.serve.explanations import explain, line_for
from build_farm.toolchains.flydsl.serve.launch import find
from build_farm.toolchains.flydsl.trace import Interceptor, TracedLaunch
from build_farm.trace.branches import BRANCHES


class ProgramInterceptor(Interceptor):
    _tracer: ProgramTracer

    def _run(self, request: LaunchRequest, knobs: settings.Settings) -> TracedLaunch:
        launch, tracer = super()._run(request, knobs), self._tracer
        if isinstance(program := launch.program, Failed):
            BRANCHES.refuse(f"launches {request.kernel.name}, whose front end fails: {program.cause}", "fix the kernel")
        if launch not in tracer.verdicts:
            line, miss = line_for(request, program), None
            if tracer.machine.checks and not isinstance(found := find(request, program), tuple):
                miss = Miss([request.kernel.module], lambda: line, lambda: explain(request, program, line), found)
            tracer.verdicts[launch] = line, miss
        return launch
