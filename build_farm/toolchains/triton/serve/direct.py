"""A call of `triton.compile`, as torch.compile makes them: the variant that serves it, and its line in a recording.

The caller states what the code may assume, and may launch it by itself. So only the exact variant will do.
"""

import os
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from build_farm._patch import UnsupportedVersionError, is_supported
from build_farm.model.arguments import Argument, BadTypeError, Constant, Group, Path, parse_type
from build_farm.model.errors import CompileRefusedError, LaunchError, StaleKernelError
from build_farm.model.matching import EXACT
from build_farm.model.recording import NEWEST_RECORDING_FORMAT, Line, is_recorded_copy
from build_farm.model.release import IDENTITY
from build_farm.model.targets import Target, target_name, wave_size_of
from build_farm.model.values import value_key
from build_farm.model.variants import Specialization
from build_farm.serving import misses
from build_farm.serving.session import SESSION
from build_farm.toolchains.common.imports import module_name
from build_farm.toolchains.triton import launches, settings, standalone
from build_farm.toolchains.triton.constants import encode
from build_farm.toolchains.triton.front_end import Source
from build_farm.toolchains.triton.identity import identify
from build_farm.toolchains.triton.kernels import RESERVED_OPTIONS, backend_for, changed_options, describe
from build_farm.toolchains.triton.serve.compiled_kernel import ServedKernel
from build_farm.toolchains.triton.serve.index import Index, Match, compiler_check

# Takes the path and the text of a file to write beside the recording.
Keep = Callable[[str, str], None]

_BY_TARGET = "_build_farm_by_target"
_ALIGNED, _SMALL = ("tt.divisibility", 16), ("tt.pointer_range", 32)


def target_of(backend: str, arch: int | str) -> Target:
    """Return the target for a back end and an architecture, as Triton names them."""
    name = target_name(str(arch) if backend == "hip" else f"sm_{arch}")
    return Target(name, wave_size_of(name), lds_bytes=0)


class _Unpickled(dict[str, Any]):
    """A dict that pickles as empty, since Inductor's workers send their kernels to the parent."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class KernelForTarget:
    """What the active releases hold of one kernel for one target. It needs no GPU, and neither does a compile."""

    def __init__(self, jit: Any, target: Target) -> None:
        self.jit, self.target, self.policy = jit, target, SESSION.policy
        self.identity = identify(jit)
        self.modules = (jit.__module__, module_name(jit.__module__))
        # Inductor's module for a kernel is named by a hash, which would differ in the counts of each rank.
        self.name = f"{self.modules[1].partition('.runtime.compile_tasks.')[0]}:{jit.__name__}"
        self.kernel = describe(jit, self.identity.digest, target)
        self._same_name = [
            (catalog, ref)
            for catalog in reversed(SESSION.catalogs)
            for ref in catalog.held()
            if ref.name == jit.__name__ and ref.target == target.name and catalog.root.identity == IDENTITY
        ]
        self.indexes = [
            Index(catalog, catalog.shard(ref))
            for catalog, ref in self._same_name
            if ref.source == self.identity.digest and not compiler_check().difference(catalog.root)
        ]

    @classmethod
    def of(cls, jit: Any, target: Target) -> "KernelForTarget":
        by_target: dict[str, KernelForTarget] = vars(jit).setdefault(_BY_TARGET, _Unpickled())
        known = by_target.get(target.name)
        if known is None or known.policy is not SESSION.policy or not known.identity.holds():
            known = by_target[target.name] = cls(jit, target)
        return known

    def __str__(self) -> str:
        is_generated = not standalone.importable_as(self.jit) and self.modules[0] == self.modules[1]
        return f"{'' if is_generated else f'{self.modules[1]}:'}{self.jit.__name__} on {self.target.name}"

    def place(self, keep: Keep | None) -> str | None:
        """Name the kernel for a build. With `keep`, copy it if no build could import it."""
        if keep is None:
            return standalone.importable_as(self.jit)
        return standalone.recorded_place(self.jit, self.identity.digest, keep)

    def why_stale(self) -> LaunchError | None:
        """Explain why a release's kernel of this name is not this one, if that is so."""
        for catalog, ref in () if self.indexes else self._same_name:
            if ref.source == self.identity.digest:
                return compiler_check().error(str(self), catalog)
        for catalog, ref in () if self.indexes else self._same_name:
            if is_recorded_copy(ref.module) and not standalone.importable_as(self.jit):
                why = f"it differs from each kernel of that name that was recorded for {catalog}"
                cause = "The program, its input shapes or its libraries have changed"
                return StaleKernelError(f"{self} is stale: {why}. {cause}: record and build again.")
            if ref.module.rpartition(".")[2] == self.modules[1].rpartition(".")[2]:
                return misses.stale_source(str(self), catalog)
        return None

    def refusal(self, why: str) -> CompileRefusedError:
        names = " or ".join(f"`{catalog.root.name}`" for catalog in SESSION.catalogs)
        return CompileRefusedError(
            f"{self} {why if self.indexes else 'is not'} in {names}. To cover it, run the program under "
            "`build-farm record` with the same inputs and settings, and build again. "
            "To let it compile, allow its module, or set on_miss to `compile`."
        )


class DirectCompile:
    def __init__(self, source: Any, target: Target, options: Mapping[str, Any] | None, keep: Keep | None) -> None:
        self._source, self._keep = source, keep
        self._known = known = KernelForTarget.of(source.fn, target)
        self._options = _named_options(target, options or {})
        self._wanted: Specialization | None = None
        try:
            if source.fn.__module__.startswith("torch._inductor.") and not is_supported(sys.modules["torch"]):
                raise _UnsupportedError(str(UnsupportedVersionError("torch")))
            arguments = _arguments(source, sized=target.backend == "hip")
        except (BadTypeError, _UnsupportedError) as error:
            self._unservable = str(error)
            return
        now = settings.current(rescan=True)
        given = {name: launches.option_value(name, value) for name, value in self._options.items()}
        # The JIT adds TRITON_DEBUG and the decorator's `debug`, and `triton.compile` does not.
        given = now.with_options(given) | {"debug": bool(given.get("debug"))}
        reserved = {name: given[name] for name in sorted(given.keys() & RESERVED_OPTIONS)}
        changed = changed_options(given, known.kernel.options) | reserved
        self._wanted = Specialization(arguments, changed, knobs=now.by_backend[target.backend])
        self._unservable = launches.unlaunchable(self._wanted) or ""

    @cached_property
    def best(self) -> Match | None:
        if (wanted := self._wanted) is None or self._unservable:
            return None
        arguments = value_key(wanted.arguments)
        matches = (
            match
            for index in self._known.indexes
            for match in index.matches(wanted, SESSION.policy.exact)
            if value_key(match.variant.specialization.arguments) == arguments
        )
        return next(filter(self._has_same_ir, sorted(matches, key=lambda match: match.rank)), None)

    def _has_same_ir(self, match: Match) -> bool:
        """Run the front end, where the identity cannot tell whether the kernel has changed."""
        known, constants = self._known, self._source.constants
        objects = launches.identity_of_constants(list(constants.values()))
        if not (known.identity.gaps or (objects and objects.gaps)):
            return True
        options = self._options | {"debug": bool(self._options.get("debug"))}
        source = Source(known.jit, known.kernel, match.variant.specialization, constants, options)
        is_same = source.ir_digest(known.target) == match.variant.built.ir_digest
        known.identity.accept_changes()
        return is_same

    def serve(self) -> ServedKernel | None:
        """Return the kernel from a release, if there is one. It is loaded on the device of its first use."""
        if (best := self.best) is None:
            return None
        SESSION.statistics.counter(self._known.name, "hits" if best.rank == EXACT else "inexact_hits")()
        if SESSION.policy.record:
            SESSION.record(self.line)
        served = ServedKernel(self._known.jit, best.catalog, best.shard, best.variant, None, self._source.constants)
        served.src = self._source
        return served

    @cached_property
    def line(self) -> Line:
        known = self._known
        if self._wanted is None:
            return launches.unservable_line(known.name, known.target.name, self._unservable)
        place = known.place(self._keep)
        if place is None and self._keep:
            why = "it reads a function or an object that cannot be copied"
            return launches.unservable_line(known.name, known.target.name, why)
        line = launches.variant_line(place, known.kernel, known.target.name, self._wanted, self._options)
        return line if line.unservable else replace(line, format=NEWEST_RECORDING_FORMAT, direct=True)

    @cached_property
    def miss(self) -> misses.Miss:
        return misses.Miss(self._known.modules, lambda: self.line, self._explain, kernel=self._known.name)

    def _explain(self) -> LaunchError:
        known = self._known
        if self._unservable:
            return CompileRefusedError(f"{known} cannot be served: {self._unservable}. Allow its module.")
        assert self._wanted is not None
        shards = [index.shard for index in known.indexes]
        nearest = misses.nearest_variant(shards, self._wanted, exact=True)
        refusal = known.refusal("has no variant for this call of `triton.compile`")
        return known.why_stale() or CompileRefusedError("\n".join([str(refusal), *nearest]))


class IrCompile:
    """A call of `triton.compile` for a file of IR, which no build can repeat."""

    best = None

    def __init__(self, path: str, target: Target) -> None:
        name, why = os.path.basename(path), "it is compiled from a file of IR"
        self.line = launches.unservable_line(f"(IR):{name}", target.name, why)
        error = CompileRefusedError(f"{name} cannot be served: {why}. To let it compile, set on_miss to `compile`.")
        self.miss = misses.Miss(["(IR)"], lambda: self.line, lambda: error)

    def serve(self) -> None:
        return None


class _UnsupportedError(Exception):
    pass


def _named_options(target: Target, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that change anything. Some callers pass every option that the back end has."""
    backend = backend_for(target)
    parsed, unset = (vars(backend.parse_options(dict(given))) for given in (options, {}))
    named = {name: value for name, value in parsed.items() if name in options and value != unset[name]}
    if "extern_libs" in named:
        named["extern_libs"] = dict(set(named["extern_libs"]) - set(unset["extern_libs"]))
    return named


def _arguments(source: Any, *, sized: bool) -> tuple[Argument, ...]:
    """Return what an `ASTSource` says of each parameter."""

    def argument(path: Path, type_: Any) -> Argument:
        parameter = source.fn.params[path[0]]
        if path in source.constants:
            return Constant(encode(source.constants[path]))
        if parameter.is_constexpr or type_ in (None, "constexpr"):
            raise _UnsupportedError(f"`triton.compile` is given no value for `{parameter.name}`")
        if isinstance(type_, tuple):
            items = tuple(argument((*path, at), item) for at, item in enumerate(type_))
            return Group(items, getattr(type_, "_fields", ()))
        attributes = set(map(tuple, source.attrs.get(path, ())))
        for name, value in attributes - ({_ALIGNED, _SMALL} if sized else {_ALIGNED}):
            raise _UnsupportedError(f"`{parameter.name}` has the unsupported attribute {name} = {value}")
        size = (":small" if _SMALL in attributes else ":large") if sized and type_.startswith("*") else ""
        return str(parse_type(f"{type_}{':16' if _ALIGNED in attributes else ''}{size}"))

    return tuple(argument((at,), source.signature.get(name)) for at, name in enumerate(source.fn.arg_names))
