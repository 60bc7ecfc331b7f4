"""A function's syntax as plain data that is the same on every Python version, and the names that it reads."""

import ast
import linecache
import operator
import warnings
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from msgspec import Struct

from build_farm.model.encoding import fingerprint

Function = ast.FunctionDef | ast.Lambda
_IGNORED_FIELDS = frozenset({"ctx", "type_comment", "kind", "decorator_list"})
_MUTATORS = frozenset({"setdefault", "append", "extend", "insert", "update", "pop"})


class Read(Struct, frozen=True):
    """A name, with the attributes that follow it, that may come from outside the function."""

    chain: tuple[str, ...]
    # The function may have assigned the name before this point.
    shadowed: bool


class Syntax(Struct, frozen=True):
    digest: str
    reads: tuple[Read, ...]
    # What the function's own import statements bind: name -> (module as written, attribute or "").
    imports: dict[str, tuple[str, str]]
    # Those names that it binds to different things.
    reimported: frozenset[str]
    # Every attribute name and string.
    names: frozenset[str]
    # The variables that it declares `global` or `nonlocal`, or whose items or attributes it seems to change.
    written: frozenset[str]
    # Whether it applies `is` to two objects, neither of which is a literal.
    compares_identity: bool
    # A digest of the decorators inside it, which `digest` leaves out.
    decorators: str


@cache
def syntax_of_source(source: str) -> Syntax:
    node = ast.parse(source).body[0]
    assert isinstance(node, ast.FunctionDef)
    return _syntax(node)


def syntax_of_function(function: FunctionType) -> Syntax | None:
    """Parse a function. None if it has no source, as when `exec` made it."""
    nodes = _candidates(function)
    return _syntax(nodes[-1]) if nodes else None


def verified_syntax(function: FunctionType) -> Syntax | None:
    """Parse a function, if its source compiles to its code. The file may have been edited since the import."""
    code = function.__code__
    if code not in _compiled(_file_of(function)):
        return None
    nodes = _candidates(function)
    if len(nodes) > 1 and not _places(code):  # Python 3.12 gives no columns for a lambda that returns a constant.
        nodes = [node for node in nodes if isinstance(node, ast.Lambda) and _compiles_to(node, code)]
    return _syntax(nodes[-1]) if nodes else None


def _candidates(function: FunctionType) -> list[Function]:
    code = function.__code__
    return [node for node in _functions(_file_of(function)).get(code.co_firstlineno, ()) if _is_source_of(node, code)]


def _compiles_to(node: ast.Lambda, code: CodeType) -> bool:
    *_, other = (item for item in compile(ast.Expression(node), "", "eval").co_consts if isinstance(item, CodeType))
    parts = operator.attrgetter("co_code", "co_consts", "co_names", "co_varnames")
    return repr(parts(other)) == repr(parts(code))


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def _file_of(function: FunctionType) -> str:
    return "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))


@cache
def _compiled(source: str) -> frozenset[CodeType]:
    try:
        with warnings.catch_warnings(action="ignore"):  # The import has shown them.
            return frozenset(with_inner(compile(source, "<source>", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return frozenset()


@cache
def _functions(source: str) -> dict[int, list[Function]]:
    """Return a file's functions by first line, outer before inner."""
    by_line: dict[int, list[Function]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, Function):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            by_line.setdefault(first, []).append(node)
    return by_line


def _is_source_of(node: Function, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name
    # Several lambdas may share a line: ours is the one whose body has the code's instructions.
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    places = _places(code)
    return code.co_name == "<lambda>" and (not places or any(start <= place < end for place in places))


def _places(code: CodeType) -> list[tuple[int, int]]:
    return [(line or 0, column or 0) for line, _, column, last in code.co_positions() if column or last]


def _syntax(node: Function) -> Syntax:
    reader = _Reader(node)
    return Syntax(
        fingerprint(_encode(node)),
        tuple(reader.reads),
        reader.imports,
        frozenset(reader.reimported),
        frozenset(reader.names),
        frozenset(reader.written),
        reader.compares_identity,
        fingerprint(_encode(reader.decorators)) if any(reader.decorators) else "",
    )


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)


def _encode(node: Any) -> Any:
    if isinstance(node, list):
        return [_encode(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Constant):
        return [type(node.value).__name__, ascii(node.value)]
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", _encode_pieces(node)]
    # Later versions add fields, which are empty in code that earlier ones can parse.
    fields = {
        name: _encode(value)
        for name, value in ast.iter_fields(node)
        if name not in _IGNORED_FIELDS and value is not None and value != []
    }
    return [type(node).__name__, fields]


def _encode_pieces(node: ast.JoinedStr) -> list[Any]:
    """Encode an f-string with its text joined, since Python versions split it in different places."""
    pieces: list[Any] = [""]
    for piece in node.values:
        if isinstance(piece, ast.Constant):
            pieces[-1] += str(piece.value)
        elif isinstance(piece, ast.FormattedValue):
            spec = piece.format_spec
            spec = ast.JoinedStr([spec]) if isinstance(spec, ast.Constant) else spec
            pieces += [[_encode(piece.value), piece.conversion, _encode(spec)], ""]
    return pieces


class _Reader(ast.NodeVisitor):
    """Walks a body in the order in which it runs.

    Triton does not scope as Python does: until a kernel assigns a name, it reads the global of that name.
    """

    def __init__(self, function: Function) -> None:
        self.reads: dict[Read, None] = {}
        self.imports: dict[str, tuple[str, str]] = {}
        self.reimported: set[str] = set()
        self.names: set[str] = set()
        self.written: set[str] = set()
        self.compares_identity = False
        self.decorators: list[list[ast.expr]] = []
        self._certain: set[str] = set()
        self._possible: set[str] = set()
        self._body(function)

    def _body(self, function: Function) -> None:
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        self._branch(function.body if isinstance(function.body, list) else [function.body], parameters)

    def _branch(self, nodes: list[Any], bound: set[str] | None = None) -> set[str]:
        """Visit code that may not run, and return what it assigns."""
        before = self._certain
        self._certain = before | (bound or set())
        for node in nodes:
            self.visit(node)
        assigned, self._certain = self._certain, before
        return assigned

    def _read(self, chain: tuple[str, ...]) -> None:
        if chain[0] not in self._certain:
            self.reads[Read(chain, chain[0] in self._possible)] = None

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self._certain.add(node.id)
            self._possible.add(node.id)
        else:
            self._read((node.id,))

    def visit_Attribute(self, node: ast.Attribute) -> None:
        attributes: list[str] = []
        root: ast.expr = node
        while isinstance(root, ast.Attribute):
            attributes, root = [root.attr, *attributes], root.value
        self.names.update(attributes)
        if isinstance(node.ctx, ast.Store) or node.attr in _MUTATORS:
            self._write(root)
        if isinstance(root, ast.Name):
            self._read((root.id, *attributes))
        else:
            self.visit(root)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if isinstance(node.ctx, ast.Store):
            self._write(node)
        self.generic_visit(node)

    def _write(self, target: ast.expr) -> None:
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            self.written.add(target.id)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        self.written.update(node.names)

    visit_Nonlocal = visit_Global

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            self.names.add(node.value)

    def visit_Compare(self, node: ast.Compare) -> None:
        for test, right in zip(node.ops, node.comparators, strict=True):
            self.compares_identity |= isinstance(test, ast.Is | ast.IsNot) and not isinstance(right, ast.Constant)
        self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self.decorators.append(node.decorator_list)
        self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        for part in (node.value, *node.targets):
            self.visit(part)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        for part in (node.annotation, node.value, node.target) if node.value else ():
            self.visit(part)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._read((node.target.id,))
        self.visit(node.value)
        self.visit(node.target)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)
        self._branch([node.target])

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._certain = self._branch(node.body) & self._branch(node.orelse)

    def visit_For(self, node: ast.For) -> None:
        self.visit(node.iter)
        self._branch([node.target, *node.body])
        self._branch(node.orelse)

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._branch(node.body)
        self._branch(node.orelse)

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> None:
        clauses = [part for clause in node.generators for part in (clause.iter, clause.target, *clause.ifs)]
        self._branch(clauses + ([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]))

    visit_ListComp = visit_SetComp = visit_GeneratorExp = visit_DictComp = _comprehension

    def _nested(self, node: Function) -> None:
        self.decorators.append(getattr(node, "decorator_list", []))
        for part in (*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults):
            if part:
                self.visit(part)
        self._body(node)

    visit_FunctionDef = visit_Lambda = _nested

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._import(alias.asname or alias.name.partition(".")[0], (alias.name, ""))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            self._import(alias.asname or alias.name, ("." * node.level + (node.module or ""), alias.name))

    def _import(self, name: str, origin: tuple[str, str]) -> None:
        if self.imports.get(name, origin) != origin:
            self.reimported.add(name)
        self.imports[name] = origin
