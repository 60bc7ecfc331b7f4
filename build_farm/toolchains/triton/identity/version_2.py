"""The walk behind a kernel's identity. It fails closed: what it cannot encode in full, it lists as a gap."""

import builtins
import copy
import dataclasses
import dis
import functools
import importlib
import inspect
import math
import struct
import sys
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import triton
import triton.language as tl
from triton.runtime.jit import BoundConstexprFunction, JITCallable, JITFunction, KernelInterface

from build_farm.toolchains.common.syntax import (
    Syntax,
    syntax_of_source,
    verified_syntax,
    with_inner,
)
from build_farm.toolchains.triton.identity.libraries import (
    REFLECTIVE_ATTRIBUTES,
    is_from_library,
    is_in_triton,
    is_pure,
    module_of,
)
from build_farm.toolchains.triton.identity.objects import ObjectWalk
from build_farm.toolchains.triton.identity.version_1 import is_library, library_name, may_be_global
from build_farm.toolchains.triton.identity.watch import Watch

_ABSENT = object()
_MODULE_INTERNALS = frozenset(
    f"__{name}__"
    for name in ("name", "doc", "package", "loader", "spec", "file", "cached", "path", "builtins", "annotations")
) | {"__warningregistry__"}
# With these, code may read an attribute that it does not name.
_ANY_ATTRIBUTE = frozenset({"getattr", "hasattr", "vars", "attrgetter", "__dict__", "__getattribute__"})


class Walk(ObjectWalk):
    def __init__(self) -> None:
        super().__init__()
        self.symbols: list[str] = []
        # Definitions are numbered as they are met, which ends recursion. The values keep the ids in use.
        self._definitions: dict[int, tuple[int, object]] = {}
        self._open: list[int] = []
        self._syntaxes: list[Syntax] = []
        # A module that defines kernels is read as the user's are, even if it is one of torch's.
        self._kernel_modules: set[str] = set()
        self._jits: list[Any] = []
        self._mutables: list[object] = []

    def describe(self, root: Any) -> Any:
        """Encode `root`: a kernel, or values that some kernel is given and may do anything with."""
        encoded = self.encode(root)
        attributes = self._jit_attributes(every=not isinstance(root, JITCallable))
        first: dict[int, int] = {}
        aliases = [first.setdefault(id(value), len(first)) for value in self._mutables]
        compares_identity = any(syntax.compares_identity for syntax in self._syntaxes)
        return [encoded, attributes, aliases if compares_identity else None, bool(self.gaps)]

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is str and value.startswith("/") and "/" in value[1:]:
            return self._gap("uses a file's path")
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return ["float", struct.pack(">d", value).hex() if math.isnan(value) else repr(value)]
        if kind is bytes or value is Ellipsis or value is NotImplemented:
            return ["literal", repr(value)]
        if kind is tl.dtype:
            return ["dtype", str(value)]
        if id(value) in self._open:
            return ["cycle", self._open.index(id(value))]
        try:
            if isinstance(value, JITCallable | FunctionType | type | ModuleType):
                return self._definition(value)
            self._open.append(id(value))
            try:
                return self._object(value)
            finally:
                self._open.pop()
        except Exception as error:  # Looking at an object may run its author's code.
            return self._gap(f"uses a `{kind.__name__}` that raises {type(error).__name__} when it is inspected")

    def _branch(self) -> "Walk":
        walk = copy.copy(self)
        walk._definitions, walk._jits, walk._mutables, walk.symbols = dict(self._definitions), [], [], []
        walk._kernel_modules = set(self._kernel_modules)
        return walk

    def _object(self, value: Any) -> Any:
        if type(value) is tuple:
            return ["tuple", self._each(value)]
        if type(value) is tl.constexpr:
            self.watch.variable(vars(value), "value")
            return ["constexpr", self.encode(value.value)]
        if isinstance(value, MethodType | BoundConstexprFunction):
            return ["method", self.encode(value.__func__), self.encode(value.__self__)]
        if isinstance(value, MethodDescriptorType | WrapperDescriptorType):
            return ["method", value.__name__, self.encode(value.__objclass__)]
        if isinstance(value, BuiltinFunctionType | MethodWrapperType):
            if value.__self__ is None or isinstance(value.__self__, ModuleType):
                return self._library(value)
            return ["method", value.__name__, self.encode(value.__self__)]
        if not isinstance(value, tuple | frozenset | int | float | str) and not dataclasses.is_dataclass(value):
            self._mutables.append(value)
        return self._instance(value)

    def _definition(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and is_library(value.__name__):
            return ["library", value.__name__] if is_pure(value.__name__) else self._gap(f"uses `{value.__name__}`")
        if isinstance(value, JITCallable) and is_in_triton(value.fn):
            return library_name(value)
        is_plain = isinstance(value, FunctionType | type)
        if is_plain and is_from_library(value) and module_of(value) not in self._kernel_modules:
            return self._library(value)
        if id(value) in self._definitions:
            return ["again", self._definitions[id(value)][0]]
        self._definitions[id(value)] = (len(self._definitions), value)
        if isinstance(value, JITCallable):
            self._jits.append(value)
            self._kernel_modules.add(value.__module__)
            return self._jit(value) if isinstance(value, JITFunction) else self._constexpr_function(value)
        if isinstance(value, FunctionType):
            return self._function(value, verified_syntax(value))
        return self._class(value) if isinstance(value, type) else self._module(value)

    def _library(self, value: Any) -> Any:
        """Encode a library's function or class, by its name."""
        module = module_of(value)
        if not is_library(module) or not is_pure(module, value.__name__):
            return self._gap(f"uses `{module.lstrip('_')}.{value.__name__}`")
        if not isinstance(value, FunctionType):
            return library_name(value)
        # A closure, such as `singledispatch` makes, holds users' values. Triton's hold only what they wrap.
        if "<locals>" in (place := value.__code__.co_qualname) and not module.startswith("triton"):
            return self._gap(f"calls a function made by `{module}.{place.partition('.')[0]}`")
        inner = getattr(value, "__wrapped__", None)
        return library_name(value) if inner is None or is_in_triton(inner) else ["wrapper", self.encode(inner)]

    def _jit(self, jit: Any) -> Any:
        self.watch.variable(vars(jit), "_src")
        self.watch.variable(vars(jit), "debug")
        if jit.noinline:
            self.symbols.append(f"{jit.__module__}.{jit.__qualname__}")
        if not all(is_in_triton(getattr(type(jit), name)) for name in ("parse", "get_capture_scope")):
            self._gap(f"is read by `{type(jit).__name__}`, a subclass of Triton's")
        # `repr=` only names the symbol, and it often looks the function up by reflection.
        naming = self._branch()
        naming.gaps, naming.watch, naming._syntaxes = set(), Watch(), []
        parameters = [
            (p.annotation, p.do_not_specialize, p.do_not_specialize_on_alignment, *[p.default] * p.has_default)
            for p in jit.params
        ]
        syntax = syntax_of_source(jit.src)
        return [
            "gluon" if jit.is_gluon() else "jit",
            jit.fn.__qualname__.rpartition(".")[2],
            [bool(jit.debug), bool(jit.noinline), self.encode(jit.version), naming.encode(jit._repr)],
            self._each(parameters),
            self._code(syntax),
            self._reads_of_jit(jit.fn, syntax),
        ]

    def _constexpr_function(self, jit: Any) -> Any:
        """Python runs these, so they are scoped as any function is. Triton has the source of one with no wrapper."""
        if isinstance(jit.fn, FunctionType) and not hasattr(jit.fn, "__wrapped__"):
            return ["constexpr_function", self._function(jit.fn, syntax_of_source(jit.src))]
        return ["constexpr_function", self.encode(jit.fn)]

    def _function(self, function: FunctionType, syntax: Syntax | None) -> Any:
        self.watch.items(
            lambda: (function.__code__, function.__name__, function.__defaults__, function.__kwdefaults__),
            vars(function).values,
        )
        outer = _globals_of(function.__code__).union(function.__code__.co_freevars)
        if syntax is None:
            values = [self._variable(function, name) for name in sorted(outer)]
            return self._gap(f"calls `{function.__name__}`, whose source is missing or has changed", *values)
        # The syntax cannot tell whether a name that the function also assigns is its own; the bytecode can.
        chains = [
            read.chain for read in syntax.reads if not read.shadowed or read.chain[0] in {*outer, *syntax.imports}
        ]
        chains += [(name,) for name in sorted(outer - {chain[0] for chain in chains})]
        reads = []
        for chain in dict.fromkeys(chains):
            name = chain[0]
            if name in syntax.imports:
                reads.append([chain, self._member(self._imported(function, name, *syntax.imports[name]), chain)])
            if name in syntax.imports and name not in outer:
                continue
            value = self._variable(function, name)
            if value is _ABSENT:
                self.watch.variable(vars(builtins), name)
                value = vars(builtins).get(name, _ABSENT)
            if name in syntax.written and name in outer:  # Such as a memo, which the front end fills.
                reads.append(self._gap(f"changes `{name}`", value))
            else:
                reads.append([chain, self._member(value, chain)])
        state = [function.__defaults__, function.__kwdefaults__, *sorted(vars(function).items())]
        return [function.__name__, self._code(syntax), self._each(state), reads]

    def _reads_of_jit(self, function: FunctionType, syntax: Syntax) -> list[Any]:
        reads = []
        for read in syntax.reads:
            name = read.chain[0]
            if read.shadowed and name not in function.__globals__ and name not in function.__code__.co_freevars:
                continue
            if read.shadowed and not _is_readable(function.__globals__.get(name, tl)):
                continue
            if (value := self._variable(function, name)) is not _ABSENT:
                reads.append([read.chain, self._member(value, read.chain)])
        return reads

    def _code(self, syntax: Syntax) -> list[str]:
        self._syntaxes.append(syntax)
        self.gaps.update(f"reads `{name}`" for name in syntax.names & REFLECTIVE_ATTRIBUTES)
        self.gaps.update(f"imports `{name}` in more than one way" for name in syntax.reimported)
        return [syntax.digest, syntax.decorators]

    def _variable(self, function: FunctionType, name: str) -> Any:
        """Watch and return a variable of a function's closure or module."""
        if name in function.__code__.co_freevars and function.__closure__:
            read = functools.partial(_contents, function.__closure__[function.__code__.co_freevars.index(name)])
            self.watch.items(read)
            return read()[0]
        self.watch.variable(function.__globals__, name)
        return function.__globals__.get(name, _ABSENT)

    def _imported(self, function: FunctionType, name: str, module: str, attribute: str) -> Any:
        """What an import statement inside `function` binds to `name`."""
        if is_library(module) and not module.startswith("triton") and not is_pure(module, attribute):
            self._gap(f"uses `{module}`")
            return _ABSENT
        try:
            imported = importlib.import_module(module, function.__globals__.get("__package__"))
            if not attribute:
                return sys.modules[name] if module.startswith(f"{name}.") else imported
            member = self._attribute(imported, attribute)
            return importlib.import_module(f"{imported.__name__}.{attribute}") if member is _ABSENT else member
        except ImportError:
            return _ABSENT

    def _member(self, value: Any, chain: tuple[str, ...]) -> Any:
        """Encode what a chain leads to: `consts.SCALE` depends on that one member of the module, and on no other."""
        for at, name in enumerate(chain[1:], 1):
            if value is triton.runtime.driver and chain[at:] == ("active", "get_current_target"):
                return ["target"]
            if isinstance(value, KernelInterface) and not isinstance(value, JITCallable) and name == "fn":
                value = value.fn
            elif isinstance(value, ModuleType):
                module, value = value, self._attribute(value, name)
                if is_library(module.__name__) and type(value) in (list, dict, set):  # Such as `sys.argv`.
                    return self._gap(f"uses `{module.__name__}.{name}`")
            else:
                break
        return ["absent"] if value is _ABSENT else self.encode(value)

    def _attribute(self, module: ModuleType, name: str) -> Any:
        self.watch.variable(vars(module), name)
        value = getattr(module, name, _ABSENT)
        if vars(module).get(name, _ABSENT) is not value and not is_library(module.__name__):
            # It is computed on each read. The value stands for the code that does so, which need only be watched.
            provider = self._branch()
            provider.gaps, provider._syntaxes = set(), []
            provider.encode((type(module), vars(module).get("__getattr__")))
        return value

    def _module(self, module: ModuleType) -> Any:
        """Encode a module that is used whole, as in `getattr(consts, NAME)`: any of its members may be read."""
        namespace = vars(module)
        self.watch.items(lambda: [value for name, value in namespace.items() if name not in _MODULE_INTERNALS])
        if not str(namespace.get("__file__") or ".py").endswith(".py"):
            return self._gap(f"uses the compiled module `{module.__name__}`")
        members = [item for item in sorted(namespace.items()) if item[0] not in _MODULE_INTERNALS]
        return ["module", self._each([type(module), *members])]

    def _jit_attributes(self, every: bool) -> list[Any]:
        """Encode what a program has set on its @jit functions, if code may read it: host code keeps state there too."""
        encoded: dict[tuple[int, str], Any] = {}
        while True:
            names = {name for syntax in self._syntaxes for name in syntax.names}
            reads_any = any(read.chain[-1] in _ANY_ATTRIBUTE for syntax in self._syntaxes for read in syntax.reads)
            pending = [
                (at, name)
                for at, jit in enumerate(self._jits)
                for name in _added_to(jit)
                if (every or reads_any or name in names) and (at, name) not in encoded
            ]
            if not pending:
                break
            for at, name in pending:
                self.watch.variable(vars(self._jits[at]), name)
                encoded[at, name] = self.encode(vars(self._jits[at])[name])
        self.watch.items(*(functools.partial(_added_to, jit) for jit in self._jits if reads_any))
        return [[*key, value] for key, value in encoded.items()]


def _is_readable(value: object) -> bool:
    """Whether Triton lets a kernel read this from its globals."""
    is_tritons = module_of(value).startswith("triton.")
    return may_be_global(value) or is_tritons or bool(triton.knobs.compilation.allow_non_constexpr_globals)


@functools.lru_cache(maxsize=4096)
def _globals_of(code: CodeType) -> frozenset[str]:
    instructions = (instruction for part in with_inner(code) for instruction in dis.get_instructions(part))
    return frozenset(item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


def _added_to(jit: Any) -> list[str]:
    names = vars(jit).keys() - _set_by_triton()
    return sorted(name for name in names if not name.startswith("_build_farm"))


@functools.cache
def _set_by_triton() -> frozenset[str]:
    """The attributes that Triton itself gives a @jit function, when it is made or launched."""
    methods = (member for cls in JITFunction.__mro__ for member in vars(cls).values())
    codes = [inspect.unwrap(method).__code__ for method in methods if isinstance(method, FunctionType)]
    # `dis` would take 5 ms of every start. Each instruction is an opcode and its argument.
    pairs = ((code, pair) for code in codes for pair in zip(code.co_code[::2], code.co_code[1::2], strict=True))
    return frozenset(code.co_names[name] for code, (opcode, name) in pairs if opcode == dis.opmap["STORE_ATTR"])


def _contents(cell: CellType) -> tuple[Any]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # It is not assigned yet.
        return (_ABSENT,)
