"""Guesses a kernel's types and constexprs from how its source uses each parameter."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from build_farm.model.values import Value
from build_farm.toolchains.common.guesses import FIRST_SIZE
from build_farm.toolchains.triton.kernels import undecorate

_TAKES_ADDRESS = re.compile(r"load|store|atomic_\w+|make_block_ptr|make_tensor_descriptor|buffer_(load|store)")
_KEEPS_VALUE = {"to", "cast", "multiple_of", "max_contiguous", "advance"}
_INDEX_NAME = re.compile(r"(?i)(^|_)(idx|ids?|ind(ex|ices)|offsets|(seq)?lens|lengths|tables?|mapping|positions)(_|$)")
_FLOAT_NAME = re.compile(r"(?i)(^|_)(eps(ilon)?|scale|alpha|beta\d?|gamma|p|lr|(soft)?cap|temperature)$")
_SWITCH_NAME = re.compile(r"(?i)(^|_)(is|has|use|do|with|apply|need|even|store|save|return)_")
_DTYPE_NAME = re.compile(r"(?i)(^|_)d?type$")
_ONE_NAME = re.compile(r"(?i)(^|_)(splits?|ksplit|stages|warps)(_|$)")
_TEXT_KEYWORDS = {"eviction_policy": "", "cache_modifier": "", "input_precision": "ieee", "padding_option": "zero"}
_MAX_DEPTH = 6


class Uses:
    """The roles of a kernel's names, followed through assignments and into the helpers that it calls."""

    def __init__(self, jit: Any, depth: int = 0) -> None:
        self._nodes = list(ast.walk(jit.parse()))
        self._values: defaultdict[str, list[ast.expr]] = defaultdict(list)
        self.pointers: set[str] = set()
        # Names that go into an address or a loop's bounds, and pointers whose elements do.
        self.offsets: set[str] = set()
        self.indexes: set[str] = set()
        self.switches: set[str] = set()
        self.dtypes: set[str] = set()
        # A literal that each name is compared with.
        self.choices: dict[str, Value] = {}
        for node in self._nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for name in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._values[getattr(name, "id", "")].append(node.value)
        for node in self._nodes:
            if isinstance(node, ast.Call):
                self._call(node, jit, depth)
            elif isinstance(node, ast.If | ast.IfExp):
                self.switches.update(_tested(node.test))
            elif isinstance(node, ast.Compare) and isinstance(node.left, ast.Name):
                other = node.comparators[0]
                if isinstance(node.ops[0], ast.Eq) and isinstance(other, ast.Constant):
                    self.choices.setdefault(node.left.id, other.value)

    def type_of(self, name: str) -> str:
        if name in self.pointers or name.lower().endswith(("_ptr", "_pointer")):
            return "*i32:16" if name in self.indexes or _INDEX_NAME.search(name) else "*fp32:16"
        if name in self.switches and _SWITCH_NAME.search(name):
            return "u1"
        return "fp32" if _FLOAT_NAME.search(name) and "stride" not in name.lower() else "i32"

    def value_of(self, name: str) -> Value:
        if name in self.dtypes or (_DTYPE_NAME.search(name) and name not in self.choices):
            return {"dtype": "fp32"}
        if name in self.choices:
            return self.choices[name]
        if name in self.switches or _SWITCH_NAME.search(name):
            return False
        return 1.0 if _FLOAT_NAME.search(name) else 1 if _ONE_NAME.search(name) else FIRST_SIZE

    def _call(self, call: ast.Call, jit: Any, depth: int) -> None:
        name = _called(call)
        named = {keyword.arg: keyword.value for keyword in call.keywords}
        address = _address(call)
        if address:
            self.pointers.update(self._bases(address, set()))
        for part in [address] if address else call.args if name in ("range", "static_range") else []:
            self.indexes.update(self._loaded(part))
        for keyword, given in named.items():
            if keyword in _TEXT_KEYWORDS and isinstance(given, ast.Name):
                self.choices[given.id] = _TEXT_KEYWORDS[keyword]
        last = call.args[-1] if name in ("to", "cast", "zeros") and call.args else None
        dtype = named.get("dtype") or named.get("out_dtype") or last
        if isinstance(dtype, ast.Name):
            self.dtypes.add(dtype.id)
        helper = undecorate(jit.fn.__globals__.get(name)) if isinstance(call.func, ast.Name) else None
        if helper and depth < _MAX_DEPTH:
            inner = Uses(helper.jit, depth + 1)
            for parameter, given in (dict(zip(helper.jit.arg_names, call.args, strict=False)) | named).items():
                bases = set(self._bases(given, set()))
                self.pointers |= bases if parameter in inner.pointers else set()
                self.indexes |= bases if parameter in inner.indexes else set()
                self.indexes.update(self._loaded(given) if parameter in inner.offsets else ())
                if isinstance(given, ast.Name):
                    self.switches |= {given.id} if parameter in inner.switches else set()
                    self.dtypes |= {given.id} if parameter in inner.dtypes else set()
                    self.choices |= {given.id: inner.choices[parameter]} if parameter in inner.choices else {}

    def _bases(self, node: ast.expr, seen: set[str]) -> Iterator[str]:
        """Yield the names that an address starts from. People write the base first, and add offsets to it."""
        match node:
            case ast.Name(id=name) if name not in seen:
                yield name
                for value in self._values[name]:
                    yield from self._bases(value, seen | {name})
            case ast.BinOp(left=inner, op=ast.Add() | ast.Sub()) | ast.Subscript(value=inner):
                yield from self._bases(inner, seen)
            case ast.IfExp(body=first, orelse=second):
                yield from (*self._bases(first, seen), *self._bases(second, seen))
            case ast.Call(func=ast.Attribute(value=owner, attr=name), args=[first, *_]) if name in _KEEPS_VALUE:
                yield from self._bases(owner if name == "to" else first, seen)

    def _loaded(self, node: ast.expr) -> Iterator[str]:
        """Yield the pointers whose elements reach this part of an address. Each name is followed once."""
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and part.id not in self.offsets:
                self.offsets.add(part.id)
                for value in self._values[part.id]:
                    yield from self._loaded(value)
            elif isinstance(part, ast.Call) and _called(part) == "load" and (address := _address(part)):
                yield from self._bases(address, set())


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or str(getattr(call.func, "id", ""))


def _address(call: ast.Call) -> ast.expr | None:
    if not _TAKES_ADDRESS.fullmatch(_called(call)):
        return None
    named = (keyword.value for keyword in call.keywords if keyword.arg in ("pointer", "base", "ptr"))
    return next(named, call.args[0] if call.args else None)


def _tested(test: ast.expr) -> Iterator[str]:
    match test:
        case ast.Name(id=name):
            yield name
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            yield from _tested(inner)
        case ast.BoolOp(values=parts):
            for part in parts:
                yield from _tested(part)
