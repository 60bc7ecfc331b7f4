"""Triton's front end: from a kernel and one specialization to its IR. The build, preflight and serving share it."""

import copy
import importlib
import operator
from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from triton._C.libtriton import ir
from triton.compiler.compiler import ASTSource

from build_farm.model.arguments import Argument, Constant, Group, leaves, parse_type
from build_farm.model.targets import Target
from build_farm.model.values import value_key
from build_farm.model.variants import Kernel, Specialization
from build_farm.toolchains.triton import constants
from build_farm.toolchains.triton.kernels import backend_for
from build_farm.toolchains.triton.stages import Lowering


class _Dynamic(int):
    """Stands for a dynamic constexpr in a kernel's name."""

    def __repr__(self) -> str:
        return "dynamic"

    def __format__(self, spec: str) -> str:
        return repr(self)


class Source(Struct, frozen=True):
    """A variant with the Python objects that compile it: its constants by their path, and its options."""

    jit: Any
    kernel: Kernel
    specialization: Specialization
    constants: Mapping[tuple[int, ...], Any]
    options: Mapping[str, Any]

    @classmethod
    def launched(
        cls,
        jit: Any,
        kernel: Kernel,
        specialization: Specialization,
        values: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> "Source":
        """Take the objects from a launch."""
        options = specialization.options.items()
        given = {name: keywords[name] if name == "extern_libs" else constants.decode(value) for name, value in options}
        return cls(jit, kernel, specialization, constants_of(specialization, values), given)

    @classmethod
    def stored(cls, jit: Any, kernel: Kernel, specialization: Specialization, files: Mapping[str, str]) -> "Source":
        """Make the objects from their stored form. Raises NotImportableError, or KeyError for a file not in `files`."""
        values = {path: constants.decode(value) for path, value in _constants(specialization)}
        options = {
            name: {library: files[file["file"]] for library, file in value.items()}
            if name == "extern_libs"
            else constants.decode(value)
            for name, value in specialization.options.items()
        }
        return cls(jit, kernel, specialization, values, options)

    def serving(self, general: Specialization) -> "Source":
        """The source of a variant that assumes less than this one."""
        constants = {path: self.constants[path] for path, _ in _constants(general)}
        return replace(self, specialization=general, constants=constants)

    def has_its_constants(self) -> bool:
        """False if one of the objects is not, or no longer, what the specialization says."""
        stored = _constants(self.specialization)
        return all(value_key(constants.encode(self.constants[path])) == value_key(value) for path, value in stored)

    def for_triton(self, target: Target) -> tuple[Any, dict[str, Any]]:
        """The source and the options as `triton.compile` takes them."""
        arguments, backend = self.specialization.arguments, backend_for(target)
        types = {path: parse_type(leaf) for path, leaf in leaves(arguments) if isinstance(leaf, str)}
        # Without buffer ops, the JIT does not tell small tensors from large ones.
        sized = self.specialization.knobs.get("AMDGCN_USE_BUFFER_OPS") != "0"
        hints = {
            path: ("D" if t.aligned else "") + ("S" if sized and t.size == "small" else "") for path, t in types.items()
        }
        signature = dict(zip(self.jit.arg_names, map(_signature, arguments), strict=True))
        is_gluon = self.jit.is_gluon()
        kind = importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource if is_gluon else ASTSource
        attributes = {path: backend.parse_attr(hint) for path, hint in hints.items()}
        source = kind(self._named_jit(), signature, dict(self.constants), attributes)
        return source, {"debug": self.kernel.options["debug"], **self.options}

    def _named_jit(self) -> Any:
        """A kernel's `repr` may read a constexpr that is now dynamic."""
        dynamic = dict.fromkeys(self.specialization.dynamic(self.kernel), _Dynamic())
        if not dynamic:
            return self.jit
        jit = copy.copy(self.jit)
        jit.repr = lambda proxy: self.jit.repr(proxy._replace(constants=dynamic | proxy.constants))
        return jit

    def front_end(self, target: Target) -> Lowering:
        """Run the first steps of `triton.compile`. Raises whatever the kernel's own code does."""
        source, given = self.for_triton(target)
        backend, context = backend_for(target), ir.context()
        options = backend.parse_options(given)
        ir.load_dialects(context)
        backend.load_dialects(context)
        module = source.make_ir(
            backend.target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
        module.context = context
        stages: dict[str, Any] = {}
        backend.add_stages(stages, options, source.language)
        inputs = (target.name, self.kernel.options, self.specialization.options, self.specialization.knobs)
        return Lowering(module, stages, {"target": backend.target, **vars(options)}, value_key(inputs))

    def ir_digest(self, target: Target) -> str | None:
        """The digest that a build would store; None if the front end fails."""
        try:
            return self.front_end(target).simplify()
        except Exception:
            return None


def constants_of(specialization: Specialization, values: Sequence[Any]) -> dict[tuple[int, ...], Any]:
    """Those of a launch's values that are compiled in, by their path."""
    return {path: reduce(operator.getitem, path, values) for path, _ in _constants(specialization)}


def _constants(specialization: Specialization) -> list[tuple[tuple[int, ...], Any]]:
    return [(path, leaf.value) for path, leaf in leaves(specialization.arguments) if isinstance(leaf, Constant)]


def _signature(argument: Argument) -> Any:
    if isinstance(argument, Group):
        items = tuple(map(_signature, argument.items))
        make: Any = namedtuple
        return make("Fields", argument.fields)(*items) if argument.fields else items
    return "constexpr" if isinstance(argument, Constant) else parse_type(argument).base
