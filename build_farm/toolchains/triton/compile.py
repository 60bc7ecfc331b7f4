"""Triton behind the toolchain contract."""

import contextlib
import os
import tempfile
import traceback
from collections import namedtuple
from functools import partial
from typing import Any

from msgspec.structs import replace
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.compiler.compiler import ASTSource
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.errors import PTXASError

from build_farm.model.abi import TypedLaunch
from build_farm.model.arguments import Argument, Constant, Group, leaves, parse_type
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import NotImportableError
from build_farm.model.manifest import CallEntry, Entry, KernelEntry
from build_farm.model.values import value_key
from build_farm.model.variants import Failed, FailureKind
from build_farm.toolchains.base import SOURCE_CHANGED, Binding, Compiled, Compiler, Ir, Job, KeepIr
from build_farm.toolchains.common.guesses import Discovery
from build_farm.toolchains.common.imports import import_object
from build_farm.toolchains.triton import compat, constants
from build_farm.toolchains.triton.expand import Expander
from build_farm.toolchains.triton.identity import Identity, identify
from build_farm.toolchains.triton.kernels import Decorated, backend_for, describe, undecorate
from build_farm.toolchains.triton.stages import Lowering
from build_farm.toolchains.triton.trace import Interceptor, TracedLaunch
from build_farm.toolchains.triton.virtual_driver import emulate
from build_farm.trace.tracer import Tracer


def compiler_variables() -> dict[str, str]:
    """The variables that steer Triton, as they are now: a library may set them, also through `triton.knobs`."""
    ours = {name: text for name, text in os.environ.items() if name.startswith(("TRITON_", "AMDGCN_"))}
    # A path names a cache or a dump, and differs between machines.
    return {name: text for name, text in ours.items() if "/" not in text} | dict(get_cache_invalidating_env_vars())


class TritonCompiler(Compiler):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        emulate(self.target)
        self._interceptor = Interceptor(tracer)
        self._kernels: dict[str, tuple[Decorated, Identity]] = {}
        self._stages = tempfile.mkdtemp(prefix="stages-")  # In the zygote's scratch folder, which goes with it.
        self._variables = compiler_variables()

    def owns(self, entry: Entry) -> bool:
        with contextlib.suppress(NotImportableError):
            return self.is_device_function(import_object(entry.kernel))
        return False

    def is_device_function(self, function: object) -> bool:
        return undecorate(function) is not None

    def discover(self, module: str) -> Discovery:
        from build_farm.toolchains.triton.discovery import discover

        return discover(module)

    def expand(self, entry: KernelEntry) -> list[Binding]:
        binding = Expander(entry, *self._identified(entry.kernel), self.target).expand()
        changed = [fingerprint(now)] if (now := compiler_variables()) != self._variables else []
        return [replace(binding, symbols=(*binding.symbols, *changed))]

    def _identified(self, name: str) -> tuple[Decorated, Identity]:
        if name not in self._kernels:
            if (decorated := undecorate(import_object(name))) is None:
                raise NotImportableError(f"`{name}` is no longer a kernel", "build again")
            self._kernels[name] = decorated, identify(decorated.jit)
        return self._kernels[name]

    def front_end(self, job: Job, keep_ir: KeepIr) -> Ir | Failed:
        # These are the steps of `triton.compile`, less its cache: that would keep a binary that came with an
        # error, and it prints each stage's IR to disk.
        backend = backend_for(self.target)
        kind: FailureKind = "source"
        try:
            launch = self._replayed(job, *job.replay) if job.replay else self._imported(job)
            if launch is None:
                return SOURCE_CHANGED
            source = _source(launch, backend)
            options = backend.parse_options({"debug": launch.kernel.options["debug"]} | launch.options)
            context = ir.context()
            ir.load_dialects(context)
            backend.load_dialects(context)
            codegen = backend.get_codegen_implementation(options)
            module = source.make_ir(backend.target, options, codegen, backend.get_module_map(), context)
            module.context = context
            kind = "compile"
            stages: dict[str, Any] = {}
            backend.add_stages(stages, options, source.language)
            keep_ir("mlir", module.str_nodebug())
            # A hook may have swapped in stages that read anything.
            hooked = getattr(knobs.runtime, "add_stages_inspection_hook", None) and os.urandom(16).hex()
            inputs = (self.target.name, launch.kernel.options, job.specialization.options, compiler_variables(), hooked)
            metadata = {"target": backend.target, **vars(options)}
            lowering = Lowering(self._stages, job.scope, stages, metadata, value_key(inputs))
            return Ir(lowering.simplify(module), partial(self._back_end, job, lowering, keep_ir))
        except Exception as error:
            return _failure(error, kind)

    def _back_end(self, job: Job, lowering: Lowering, keep_ir: KeepIr) -> Compiled | Failed:
        try:
            return replace(
                self._compiled(job, lowering.finish(keep_ir), lowering.metadata), ran_back_end=lowering.ran_back_end
            )
        except Exception as error:
            return _failure(error, "compile")

    def _imported(self, job: Job) -> TracedLaunch | None:
        decorated, identity = self._identified(job.kernel)
        if identity.digest != job.source:
            return None
        arguments = leaves(job.specialization.arguments)
        values = {path: constants.decode(leaf.value) for path, leaf in arguments if isinstance(leaf, Constant)}
        options = {
            name: {n: job.files[file["file"]] for n, file in v.items()}
            if name == "extern_libs"
            else constants.decode(v)
            for name, v in job.specialization.options.items()
        }
        kernel = describe(decorated.jit, identity.digest, self.target)
        return TracedLaunch(kernel, job.specialization, decorated.jit, identity, values, options)

    def _replayed(self, job: Job, entry: CallEntry, point: int) -> TracedLaunch | None:
        key = (job.source, job.specialization.key)
        # A global that the kernel reads must be as it was when the kernel was launched.
        launches = self._interceptor.seen
        if key not in launches or not launches[key].identity.holds():
            launches.pop(key, None)
            self.tracer.replay(entry, point, key)
        launch = launches.get(key)
        return launch if launch and launch.identity.holds() else None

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


def _source(launch: TracedLaunch, backend: Any) -> Any:
    jit, arguments = launch.jit, launch.specialization.arguments
    types = {path: parse_type(leaf) for path, leaf in leaves(arguments) if isinstance(leaf, str)}
    attributes = {path: backend.parse_attr("D" * t.aligned + "S" * (t.size == "small")) for path, t in types.items()}
    signature = dict(zip(jit.arg_names, map(_signature, arguments), strict=True))
    return (GluonASTSource if jit.is_gluon() else ASTSource)(jit, signature, launch.constants, attributes)


def _signature(argument: Argument) -> Any:
    if isinstance(argument, Group):
        items = tuple(map(_signature, argument.items))
        make: Any = namedtuple
        return make("Fields", argument.fields)(*items) if argument.fields else items
    return "constexpr" if isinstance(argument, Constant) else parse_type(argument).base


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
    message = f"{type(error).__name__}: {error}".partition("\nRepro command")[0].strip()
    cacheable = not isinstance(error, OSError | NotImportableError)
    return Failed(kind, message, message.partition("\n")[0], skippable=skippable, cacheable=cacheable)
