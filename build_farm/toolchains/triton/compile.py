"""Triton behind the toolchain contract."""

import os
import tempfile
import traceback
from collections import namedtuple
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
from build_farm.model.errors import NotImportableError
from build_farm.model.manifest import CallEntry, KernelEntry
from build_farm.model.values import value_key
from build_farm.model.variants import Failed, FailureKind
from build_farm.toolchains.base import SOURCE_CHANGED, Binding, Compiled, Job, Keep, Unchanged
from build_farm.toolchains.common.imports import import_object
from build_farm.toolchains.triton import compat, constants
from build_farm.toolchains.triton.expand import Binder
from build_farm.toolchains.triton.identity import Identity, identify
from build_farm.toolchains.triton.kernels import Decorated, backend_for, describe, undecorate
from build_farm.toolchains.triton.stages import Lowering
from build_farm.toolchains.triton.trace import Interceptor, Seen
from build_farm.toolchains.triton.virtual_driver import emulate
from build_farm.trace.tracer import Tracer


def compiler_variables() -> dict[str, str]:
    """The variables that steer Triton, as they are now: a library may set them, also through `triton.knobs`."""
    ours = {name: text for name, text in os.environ.items() if name.startswith(("TRITON_", "AMDGCN_"))}
    # A path names a cache or a dump, and differs between machines.
    return {name: text for name, text in ours.items() if "/" not in text} | dict(get_cache_invalidating_env_vars())


class TritonCompiler:
    def __init__(self, tracer: Tracer) -> None:
        self.target = tracer.target
        self.interceptor = Interceptor(tracer)
        self._tracer = tracer
        self._kernels: dict[str, tuple[Decorated, Identity]] = {}
        self._stages = tempfile.mkdtemp(prefix="stages-")  # In the zygote's scratch folder, which goes with it.
        emulate(self.target)
        self.interceptor.install()

    def load(self, name: str) -> None:
        _import_kernel(name)

    def bind(self, entry: KernelEntry) -> list[Binding]:
        return [Binder(entry, *self._identified(entry.kernel), self.target).bind()]

    def _identified(self, name: str) -> tuple[Decorated, Identity]:
        if name not in self._kernels:
            decorated = _import_kernel(name)
            self._kernels[name] = decorated, identify(decorated.jit)
        return self._kernels[name]

    def compile(self, job: Job, keep: Keep) -> Compiled | Unchanged | Failed:
        # These are the steps of `triton.compile`, less its cache: that would keep a binary that came with an
        # error, and it prints each stage's IR to disk.
        backend = backend_for(self.target)
        in_front_end = True
        try:
            seen = self._replayed(job, *job.replay) if job.replay else self._imported(job)
            if seen is None:
                return SOURCE_CHANGED
            source = _source(seen, backend)
            options = backend.parse_options({"debug": seen.kernel.options["debug"]} | seen.options)
            context = ir.context()
            ir.load_dialects(context)
            backend.load_dialects(context)
            codegen = backend.get_codegen_implementation(options)
            module = source.make_ir(backend.target, options, codegen, backend.get_module_map(), context)
            in_front_end = False
            stages: dict[str, Any] = {}
            backend.add_stages(stages, options, source.language)
            keep("mlir", module.str_nodebug())
            # A hook may have swapped in stages that read anything.
            hooked = getattr(knobs.runtime, "add_stages_inspection_hook", None) and os.urandom(16).hex()
            settings = value_key((seen.kernel.options, job.specialization.options, compiler_variables(), hooked))
            lowering = Lowering(self._stages, stages, {"target": backend.target, **vars(options)}, settings)
            digest = lowering.simplify(module)
            if job.earlier and job.earlier.ir == digest:
                return Unchanged()
            compiled = self._compiled(job, lowering.finish(keep), lowering.metadata)
            return replace(compiled, ir=digest, ran_back_end=lowering.ran_back_end)
        except MemoryError:
            raise
        except Exception as error:
            return _failure(error, in_front_end)

    def _imported(self, job: Job) -> Seen | None:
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
        return Seen(kernel, job.specialization, decorated.jit, identity, values, options)

    def _replayed(self, job: Job, entry: CallEntry, point: int) -> Seen | None:
        key = (job.source, job.specialization.key)
        # A global that the kernel reads must be as it was when the kernel was launched.
        caught = self.interceptor.seen
        if key not in caught or not caught[key].identity.holds():
            caught.pop(key, None)
            self._tracer.trace(entry, range(point, point + 1), until=key)
        seen = caught.get(key)
        return seen if seen and seen.identity.holds() else None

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


def _import_kernel(name: str) -> Decorated:
    found = import_object(name)
    decorated = undecorate(found)
    if decorated is None:
        cause = f"`{name}` is a {type(found).__name__}, not a kernel"
        raise NotImportableError(cause, "name a function under @triton.jit, @gluon.jit or @flyc.jit")
    return decorated


def _source(seen: Seen, backend: Any) -> Any:
    jit, arguments = seen.jit, seen.specialization.arguments
    types = {path: parse_type(leaf) for path, leaf in leaves(arguments) if isinstance(leaf, str)}
    attributes = {path: backend.parse_attr("D" * t.aligned + "S" * (t.size == "small")) for path, t in types.items()}
    signature = dict(zip(jit.arg_names, map(_signature, arguments), strict=True))
    return (GluonASTSource if jit.is_gluon() else ASTSource)(jit, signature, seen.constants, attributes)


def _signature(argument: Argument) -> Any:
    if isinstance(argument, Group):
        items = tuple(map(_signature, argument.items))
        make: Any = namedtuple
        return make("Fields", argument.fields)(*items) if argument.fields else items
    return "constexpr" if isinstance(argument, Constant) else parse_type(argument).base


def _failure(error: Exception, in_front_end: bool) -> Failed:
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
        cause = located[-1].error_message or f"{type(chain[-1]).__name__}: {chain[-1]}"
        excerpt = str(located[-1]).removesuffix(cause).rstrip().splitlines()[-2:]
        return Failed("source", "\n".join([cause, *excerpt]), cause.strip().partition("\n")[0], skippable=skippable)
    message = f"{type(error).__name__}: {error}".partition("\nRepro command")[0].strip()
    kind: FailureKind = "source" if in_front_end else "compile"
    cacheable = not isinstance(error, OSError | NotImportableError)
    return Failed(kind, message, message.partition("\n")[0], skippable=skippable, cacheable=cacheable)
