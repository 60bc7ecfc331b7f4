"""Triton behind the toolchain contract."""

import contextlib
import tempfile
import traceback
from collections.abc import Mapping
from functools import partial
from typing import Any

import triton
import triton.experimental.gluon  # The zygote imports it once for all workers.
from msgspec.structs import replace
from triton import knobs
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import PTXASError

from build_farm.model.abi import TypedLaunch
from build_farm.model.arguments import leaves, parse_type
from build_farm.model.errors import NotImportableError, listing
from build_farm.model.manifest import CallEntry, Entry, KernelEntry
from build_farm.model.matching import differing_settings
from build_farm.model.variants import Failed, FailureKind
from build_farm.toolchains.base import SOURCE_CHANGED, Binding, Compiled, Compiler, Ir, Job, KeepIr
from build_farm.toolchains.common.guesses import Discovery
from build_farm.toolchains.common.imports import import_object
from build_farm.toolchains.triton import compat, settings
from build_farm.toolchains.triton.dynamic import check_values
from build_farm.toolchains.triton.dynamic.arithmetic import NotDynamicError
from build_farm.toolchains.triton.expand import Expander
from build_farm.toolchains.triton.front_end import Source
from build_farm.toolchains.triton.identity import Identity, identify
from build_farm.toolchains.triton.kernels import (
    Decorated,
    all_options,
    backend_for,
    describe,
    option_defaults,
    undecorate,
)
from build_farm.toolchains.triton.stages import Lowering
from build_farm.toolchains.triton.trace import Interceptor
from build_farm.toolchains.triton.virtual.virtual_driver import emulate
from build_farm.trace.tracer import Tracer


class TritonCompiler(Compiler):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        compat.check_support(self.target.name)
        emulate(tracer.gpu)
        self._interceptor = Interceptor(tracer)
        self._kernels: dict[str, tuple[Decorated, Identity]] = {}
        self._stages = tempfile.mkdtemp(prefix="stages-")  # In the zygote's scratch folder, which goes with it.
        # Once, and not in each worker.
        all_options()
        option_defaults(self.target)

    def owns(self, entry: Entry) -> bool:
        with contextlib.suppress(NotImportableError):
            return self.is_device_function(import_object(entry.kernel))
        return False

    def is_device_function(self, function: object) -> bool:
        return undecorate(function) is not None

    def discover(self, module: str) -> Discovery:
        from build_farm.toolchains.triton.inspection.discovery import discover

        return discover(module)

    def expand(self, entry: KernelEntry) -> list[Binding]:
        return [Expander(entry, *self._identified(entry.kernel), self.target).expand()]

    def _identified(self, name: str) -> tuple[Decorated, Identity]:
        if name not in self._kernels:
            if (decorated := undecorate(import_object(name))) is None:
                raise NotImportableError(f"`{name}` is no longer a kernel", "build again")
            self._kernels[name] = decorated, identify(decorated.jit)
        return self._kernels[name]

    def front_end(self, job: Job, keep_ir: KeepIr) -> Ir | Failed:
        # Triton's own cache is left out: it would keep a binary that came with an error.
        kind: FailureKind = "source"
        try:
            source, identity = self._replayed(job, *job.replay) if job.replay else self._imported(job)
            if source is None or not source.has_its_constants():
                return SOURCE_CHANGED
            with settings.applied(job.specialization.knobs, self.target.backend):
                if (now := settings.current(rescan=True).by_backend[self.target.backend]) != job.specialization.knobs:
                    return _settings_differ(now, job.specialization.knobs)
                lowering = source.front_end(self.target)
                check_values(source, self.target)
                identity.accept_changes()
                kind = "compile"
                keep_ir("mlir", lowering.module.str_nodebug())
                digest = lowering.simplify()
        except Exception as error:
            return _failure(error, kind)
        return Ir(digest, partial(self._back_end, job, lowering, keep_ir), partial(self._reference, job, source))

    def _back_end(self, job: Job, lowering: Lowering, keep_ir: KeepIr) -> Compiled | Failed:
        try:
            with settings.applied(job.specialization.knobs, self.target.backend):
                code = lowering.finish(self._stages, job.scope, keep_ir)
            return replace(self._compiled(job, code, lowering.metadata), ran_back_end=lowering.ran_back_end)
        except Exception as error:
            return _failure(error, "compile")

    def _reference(self, job: Job, source: Source) -> Compiled | Failed:
        """Compile with plain `triton.compile`, into an empty cache."""
        try:
            with (
                settings.applied(job.specialization.knobs, self.target.backend),
                tempfile.TemporaryDirectory() as cache,
            ):
                knobs.cache.dir = cache
                tritons_source, options = source.for_triton(self.target)
                kernel = triton.compile(tritons_source, backend_for(self.target).target, options)
            return self._compiled(job, kernel.kernel, kernel.metadata._asdict())
        except Exception as error:
            return _failure(error, "compile")

    def _imported(self, job: Job) -> tuple[Source | None, Identity]:
        decorated, identity = self._identified(job.kernel)
        kernel = describe(decorated.jit, identity.digest, self.target)
        is_same = identity.digest == job.source and identity.holds()
        return Source.stored(decorated.jit, kernel, job.specialization, job.files) if is_same else None, identity

    def _replayed(self, job: Job, entry: CallEntry, point: int) -> tuple[Source | None, Identity]:
        # All that the kernel reads must be as it was when the kernel was launched.
        launch = self._interceptor.launch_for(job.source, job.specialization)
        if launch is None:
            self._interceptor.wanted = job.specialization
            self.tracer.replay(entry, point, (job.source, job.specialization.key))
            launch = self._interceptor.launch_for(job.source, job.specialization)
        return (launch.source.serving(job.specialization), launch.identity) if launch else (None, identify(None))

    def _compiled(self, job: Job, code: bytes, metadata: dict[str, Any]) -> Compiled:
        waves = metadata["num_warps"]  # Warp specialization adds to the number that was asked for.
        types = (parse_type(leaf) for _, leaf in leaves(job.specialization.arguments) if isinstance(leaf, str))
        metas = metadata.get("tensordesc_meta") or [None] * sum(type_.kind == "descriptor" for type_ in types)
        workspace_bytes, workspace_alignment = compat.workspace(metadata)
        launch = TypedLaunch(
            symbol=metadata["name"],
            threads=waves * self.target.wave_size,
            dynamic_lds_bytes=metadata["shared"],
            offsets=(),
            cluster=metadata["num_ctas"],
            cooperative=bool(metadata["launch_cooperative_grid"]),
            early_start=bool(metadata.get("launch_pdl")),
            workspace_bytes=workspace_bytes,
            workspace_alignment=workspace_alignment,
            descriptors=tuple(compat.descriptor(meta, self.target.backend, waves) for meta in metas),
        )
        return Compiled(code, launch, metadata.get("tmem_size") or 0)


COMPILER = TritonCompiler


def _settings_differ(now: Mapping[str, str], wanted: Mapping[str, str]) -> Failed:
    names = listing(differing_settings(now, wanted))
    cause = f"the launch had another {names} than the build can set"
    return Failed("source", cause, cause, "set it in `env` or in a `setup` module", cacheable=False)


def _failure(error: Exception, kind: FailureKind) -> Failed:
    traceback.print_exception(error)
    chain: list[BaseException] = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    if isinstance(chain[-1], MemoryError):
        raise chain[-1]
    skippable = isinstance(error, CompileTimeAssertionFailure | PTXASError)
    # An error in a helper is wrapped once for each caller; the innermost shows the line at fault.
    located = [link for link in chain if isinstance(link, CompilationError)]
    if located:
        text = located[-1].error_message
        excerpt = str(located[-1]).removesuffix(text or "").rstrip().splitlines()[-2:]
        # Triton keeps only the text of some exceptions, which for a KeyError is just the key.
        inner = located[-1].__cause__ or located[-1].__context__
        is_bare = inner and (not text or text in (str(inner), repr(inner)))
        cause = f"{type(inner).__name__}: {inner}" if is_bare else text or type(located[-1]).__name__
        return Failed("source", "\n".join([cause, *excerpt]), cause.strip().partition("\n")[0], skippable=skippable)
    if isinstance(error, NotDynamicError):
        return Failed(kind, str(error), str(error), "remove it from `dynamic`")
    message = f"{type(error).__name__}: {error}".partition("\nRepro command")[0].strip()
    cacheable = not isinstance(error, OSError | NotImportableError)
    return Failed(kind, message, message.partition("\n")[0], skippable=skippable, cacheable=cacheable)
