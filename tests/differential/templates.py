"""The pieces that programs are made of.

In a piece, `$` is a number that makes its names unique, `INNER` is the expression of the piece inside it, and
`<<old|new>>` is a place where it may be edited. A mutation is an edit too: a statement that runs after the import.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Piece:
    definitions: str
    expression: str
    mutations: tuple[str, ...] = ()
    # It keeps its first result, or hides it behind a gap, which is checked at the first launch only.
    latches: bool = False
    files: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    # The definitions so far go to the module `m$`.
    moves: bool = False
    # What the launch passes as the constexpr `C`.
    argument: str = "None"
    # No manifest can name its kernel or its argument.
    needs_call: bool = False


def piece(definitions, expression, *mutations, **more):
    return Piece(definitions, expression, mutations, **more)


def from_file(definitions, expression, text="<<3|4>>", **more):
    return piece(
        f"P$ = os.path.dirname(__file__) + '/d$.txt'\n{definitions}", expression, files={"d$.txt": text}, **more
    )


def from_variable(definitions, expression):
    return piece(definitions, expression, variables={"GAIN_$": "<<3|4>>"})


FILES = {
    "file at import": from_file("V$ = int(open(P$).read())", "V$"),
    "open": from_file("", "int(open(P$).read())"),
    "pathlib": from_file("Q$ = pathlib.Path(P$)", "int(Q$.read_text())"),
    "json": from_file("", "json.loads(pathlib.Path(P$).read_text())['a']", '{"a": <<3|4>>}'),
    "aliased open": from_file("read$ = open", "int(read$(P$).read())"),
    "builtins.open": from_file("import builtins", "int(builtins.open(P$).read())"),
    "file's size": from_file("", "os.path.getsize(P$)", "<<abc|abcd>>"),
}
VARIABLES = {
    "variable at import": from_variable("V$ = int(os.environ['GAIN_$'])", "V$"),
    "environ": from_variable("", "int(os.environ['GAIN_$'])"),
    "getenv": from_variable("from os import getenv", "int(getenv('GAIN_$'))"),
    "bound environ.get": from_variable("get$ = os.environ.get", "int(get$('GAIN_$'))"),
    "os imported inside": from_variable("def f$():\n    import os as o\n    return int(o.getenv('GAIN_$'))", "f$()"),
    "variable set at import": piece("os.environ['GAIN_$'] = '<<3|4>>'", "int(os.environ['GAIN_$'])"),
    "Triton's getenv": from_variable("from triton.knobs import getenv as get$", "int(get$('GAIN_$'))"),
}
VALUES = {
    "literal": piece("", "<<3|4>>"),
    "global": piece("V$ = <<3|4>>", "V$", "V$ = 5"),
    "constant lambdas": piece("f$, g$ = lambda: <<3|4>>, lambda: 5", "f$()"),
    "sign of zero": piece("V$ = <<0.0|-0.0>>", "math.copysign(3, V$)", "V$ = -0.0"),
    "type of one": piece("V$ = <<1|True>>", "len(str(V$))", "V$ = 1.0"),
    "order of a dict": piece("D$ = <<{3: 0, 4: 0}|{4: 0, 3: 0}>>", "next(iter(D$))", "D$[3] = D$.pop(3)"),
    "set": piece("S$ = {'a', 'bb', <<'ccc'|'cccc'>>}", "max(map(len, S$))", "S$.add('ddddd')"),
    "bytearray": piece("B$ = bytearray([<<3|4>>])", "B$[0]", "B$[0] = 5"),
    "array": piece("import array\nA$ = array.array('i', [<<3|4>>])", "A$[0]", "A$[0] = 5"),
    "numpy array": piece("import numpy\nA$ = numpy.array([<<3|4>>])", "int(A$[0])", "A$[0] = 5"),
    "fraction": piece("import fractions\nF$ = fractions.Fraction(<<3|5>>, 2)", "float(F$)"),
    "pattern": piece("import re\nR$ = re.compile('a{<<3|4>>}')", "R$.match('aaaaa').end()"),
    "dtype": piece("T$ = tl.<<float16|float32>>", "T$.primitive_bitwidth", "T$ = tl.int8"),
    "context variable": piece(
        "import contextvars\nV$ = contextvars.ContextVar('v', default=<<3|4>>)", "V$.get()", "V$.set(5)", latches=True
    ),
    "thread local": piece("import threading\nL$ = threading.local()\nL$.v = <<3|4>>", "L$.v", "L$.v = 5", latches=True),
    "docstring": piece("def f$():\n    '<<abc|abcd>>'", "len(f$.__doc__)"),
    "function's name": piece("def f$(): pass\nf$.__name__ = '<<abc|abcd>>'", "len(f$.__name__)", "f$.__name__ = 'a'"),
    "globals()": piece("V$ = <<3|4>>", "globals()['V' + '$']", "V$ = 5", latches=True),
    "sys.modules": piece("V$ = <<3|4>>", "sys.modules[__name__].V$", "V$ = 5", latches=True),
    "added builtin": piece("import builtins\nbuiltins.V$ = <<3|4>>", "V$", "builtins.V$ = 5"),
    "added to a library": piece("math.V$ = <<3|4>>", "math.V$", "math.V$ = 5"),
    "added to Triton": piece("tl.V$ = <<3|4>>", "tl.V$", "tl.V$ = 5"),
    "shadowed builtin": piece("", "round(3.25)", "round = abs"),
    "enum member": piece(
        "class E$(enum.Enum):\n    A = <<3|5>>\n    B = 4\nclass C$:\n    e = E$.<<A|B>>", "C$.e.value", "C$.e = E$.B"
    ),
    "flag": piece(
        "class E$(enum.IntFlag):\n    A = 1\n    B = 2\n    C = <<4|8>>\nV$ = E$.C | E$.<<A|B>>", "int(V$ | E$.A)"
    ),
    "enum attribute": piece(
        "class E$(enum.Enum):\n    A = 1\n    B = 2\nE$.B.gain = <<3|4>>", "E$(2).gain", "E$.B.gain = 5"
    ),
    "field order": piece("N$ = collections.namedtuple('N', '<<a b|b a>>')", "N$(3, 4).a"),
    "named tuple's default": piece("class N$(typing.NamedTuple):\n    a: int = <<3|4>>", "N$().a"),
    "field's metadata": piece(
        "@dataclasses.dataclass\nclass D$:\n    a: int = dataclasses.field(default=0, metadata={'m': <<3|4>>})",
        "dataclasses.fields(D$)[0].metadata['m']",
    ),
    "keyword-only field": piece(
        "@dataclasses.dataclass\nclass D$:\n"
        "    a: int = dataclasses.field(default=3, kw_only=<<False|True>>)\n    b: int = 4",
        "D$(5).a",
    ),
    "dataclass's equality": piece(
        "@dataclasses.dataclass(eq=<<True|False>>)\nclass D$:\n    a: int", "3 + (D$(1) == D$(1))"
    ),
    "annotation": piece("class C$:\n    a: typing.Literal[<<3|4>>]", "typing.get_type_hints(C$)['a'].__args__[0]"),
    "registered subclass": piece(
        "import abc\nclass A$(abc.ABC): pass\nA$.register(<<int|str>>)", "3 + isinstance(1, A$)"
    ),
    "subclass of int": piece("class I$(int): pass\nV$ = I$(1)\nV$._gain_ = <<3|4>>", "V$._gain_", "V$._gain_ = 5"),
    "same object": piece("A$ = [1]\nB$ = <<A$|[1]>>", "3 + (A$ is B$)"),
    "exec": piece("exec('def f$(): return G$ + <<3|4>>')\nG$ = <<1|2>>", "f$()", "G$ = 5"),
}
LAYERS = {
    "function": piece(
        "def f$():\n    return INNER + <<1|2>>", "f$()", "f$ = lambda: 77", "f$.__code__ = (lambda: 78).__code__"
    ),
    "lambdas on a line": piece("f$, g$ = lambda: INNER + <<1|2>>, lambda: 0", "f$()"),
    "lambda in a lambda": piece("f$ = lambda a=<<1|2>>: lambda: INNER + a", "f$()()"),
    "default": piece("def f$(a=<<1|2>>):\n    return INNER + a", "f$()", "f$.__defaults__ = (7,)"),
    "keyword default": piece("def f$(*, a=INNER, b=<<1|2>>):\n    return a + b", "f$()", "f$.__kwdefaults__['b'] = 7"),
    "closure": piece(
        "def make$(a):\n    def put(b):\n        nonlocal a\n        a = b\n"
        "    return (lambda: INNER + a), put\nf$, put$ = make$(<<1|2>>)",
        "f$()",
        "put$(7)",
    ),
    "decorator": piece(
        "def add$(f):\n    @functools.wraps(f)\n    def g(): return f() + <<1|2>>\n"
        "    return g\n@add$\ndef f$(): return INNER",
        "f$()",
    ),
    "inner decorator": piece(
        "def d$(f): return lambda: f() + <<1|2>>\ndef e$(f): return f\n"
        "def f$():\n    @<<d|e>>$\n    def g(): return INNER\n    return g()",
        "f$()",
    ),
    "partial": piece(
        "f$ = functools.partial(lambda a, b: INNER + a * b, <<1|2>>, b=<<1|3>>)", "f$()", "f$.keywords['b'] = 7"
    ),
    "partialmethod": piece(
        "class C$:\n    def f(self, a): return INNER + a\n    g = functools.partialmethod(f, <<1|2>>)", "C$().g()"
    ),
    "lru_cache": piece("@functools.lru_cache\ndef f$(): return INNER + <<1|2>>", "f$()", latches=True),
    "memo": piece("M$ = {}\ndef f$(): return M$.setdefault(0, INNER + <<1|2>>)", "f$()", latches=True),
    "singledispatch": piece(
        "@functools.singledispatch\ndef f$(a): return 0\nf$.register(int, lambda a: INNER + <<1|2>>)",
        "f$(0)",
        latches=True,
    ),
    "generator": piece("def f$():\n    yield INNER + <<1|2>>", "next(f$())"),
    "function attribute": piece("def f$(): return INNER + f$.a\nf$.a = <<1|2>>", "f$()", "f$.a = 7"),
    "computed attribute": piece(
        "def f$(): return INNER + getattr(f$, 'ab'[:1] + '1', 0)\nf$.a1 = <<1|2>>", "f$()", "f$.a1 = 7"
    ),
    "late attribute": piece("def f$(): return INNER + getattr(f$, 'late', 0)", "f$()", "f$.late = 7"),
    "name also assigned": piece(
        "a$ = <<1|2>>\ndef f$():\n    b = [a$ for a$ in (0,)]\n    return INNER + a$", "f$()", "a$ = 7"
    ),
    "class attribute": piece("class C$:\n    a = INNER\n    b = <<1|2>>", "(C$.a + C$.b)", "C$.b = 7"),
    "inheritance": piece(
        "class A$:\n    b = <<1|2>>\n    def f(self): return INNER + self.b\n"
        "class B$:\n    b = 3\nclass C$(<<A$, B$|B$, A$>>): pass",
        "C$().f()",
        "C$.b = 7",
        "A$.b = 7",
    ),
    "super": piece(
        "class A$:\n    def f(self): return INNER + <<1|2>>\nclass C$(A$):\n    def f(self): return super().f()",
        "C$().f()",
    ),
    "metaclass": piece(
        "class M$(type):\n    @property\n    def a(cls): return INNER + <<1|2>>\nclass C$(metaclass=M$): pass", "C$.a"
    ),
    "class and static methods": piece(
        "class C$:\n    @staticmethod\n    def f(): return <<1|2>>\n"
        "    @classmethod\n    def g(cls): return INNER + cls.f()",
        "C$.g()",
    ),
    "setter": piece(
        "class C$:\n    def put(self, a): self.b = a + <<1|2>>\n    a = property(lambda self: self.b, put)\n"
        "def f$():\n    c = C$()\n    c.a = INNER\n    return c.a",
        "f$()",
    ),
    "cached_property": piece(
        "class C$:\n    @functools.cached_property\n    def a(self): return INNER + <<1|2>>\nI$ = C$()",
        "I$.a",
        "I$.a = 77",
        latches=True,
    ),
    "descriptor": piece(
        "class D$:\n    def __init__(self, b): self.b = b\n    def __get__(self, *_): return INNER + self.b\n"
        "    def __set__(self, *_): pass\nclass C$:\n    a = D$(<<1|2>>)",
        "C$().a",
        "vars(C$)['a'].b = 7",
    ),
    "__getattr__": piece(
        "class C$:\n    def __getattr__(self, name):\n"
        "        if name != 'a': raise AttributeError(name)\n        return INNER + <<1|2>>\nI$ = C$()",
        "I$.a",
    ),
    "__hash__": piece("class C$:\n    def __hash__(self): return <<1|2>>", "(INNER + C$().__hash__())"),
    "callable object": piece(
        "class C$:\n    def __call__(self): return INNER + self.b\nclass D$(C$):\n"
        "    def __call__(self): return 77\nI$ = C$()\nI$.b = <<1|2>>",
        "I$()",
        "I$.b = 7",
        "I$.__class__ = D$",
        "I$.__dict__ = {'b': 7}",
    ),
    "slots": piece(
        "class C$:\n    __slots__ = ('a', 'b')\nI$ = C$()\nI$.a, I$.b = INNER, <<1|2>>", "(I$.a + I$.b)", "I$.b = 7"
    ),
    "bound method": piece(
        "class C$:\n    def f(self): return INNER + self.b\nI$ = C$()\nI$.b = <<1|2>>\nf$ = I$.f", "f$()", "I$.b = 7"
    ),
    "enum method": piece(
        "class E$(enum.Enum):\n    A = <<1|2>>\n    def f(self): return INNER + self.value", "E$.A.f()"
    ),
    "dataclass": piece(
        "@dataclasses.dataclass\nclass D$:\n    a: float\n    b: int = <<1|2>>\nI$ = D$(INNER)",
        "(I$.a + I$.b)",
        "I$.b = 7",
    ),
    "default_factory": piece(
        "@dataclasses.dataclass\nclass D$:\n    a: list = dataclasses.field(default_factory=lambda: [INNER + <<1|2>>])",
        "D$().a[0]",
    ),
    "InitVar": piece(
        "@dataclasses.dataclass\nclass D$:\n    n: dataclasses.InitVar[int] = <<1|2>>\n"
        "    def __post_init__(self, n): self.a = INNER + n",
        "D$().a",
    ),
    "named tuple": piece("N$ = collections.namedtuple('N$', 'a b', defaults=[<<1|2>>])", "sum(N$(INNER))"),
    "nested containers": piece(
        "T$ = {'a': [(lambda: INNER,), <<1|2>>]}",
        "(T$['a'][0][0]() + T$['a'][-1])",
        "T$['a'][1] = 7",
        "T$['a'].append(7)",
    ),
    "defaultdict": piece(
        "T$ = collections.defaultdict(lambda: INNER + <<1|2>>)",
        "T$[0]",
        "T$.default_factory = lambda: 77",
        latches=True,
    ),
    "deque": piece("T$ = collections.deque([1], maxlen=<<1|2>>)", "(INNER + T$.maxlen + T$[0])", "T$.append(7)"),
    "ChainMap": piece("T$ = collections.ChainMap({}, {0: <<1|2>>})", "(INNER + T$[0])", "T$[0] = 7"),
    "mapping proxy": piece("D$ = {0: <<1|2>>}\nT$ = types.MappingProxyType(D$)", "(INNER + T$[0])", "D$[0] = 7"),
    "dict's method": piece("D$ = {0: <<1|2>>}\nget$ = D$.<<get|__getitem__>>", "(INNER + get$(0))", "D$[0] = 7"),
    "subclass of dict": piece(
        "class D$(dict):\n    def __missing__(self, key): return INNER + self.b\nT$ = D$()\nT$.b = <<1|2>>",
        "T$[0]",
        "T$.b = 7",
    ),
    "namespace": piece("N$ = types.SimpleNamespace(f=lambda: INNER, b=<<1|2>>)", "(N$.f() + N$.b)", "N$.b = 7"),
    "itemgetter": piece("import operator\nget$ = operator.itemgetter(<<0|1>>)", "(INNER + get$((1, 2)))"),
    "weak reference": piece(
        "import weakref\ndef f$(): return INNER + <<1|2>>\nR$ = weakref.ref(f$)", "R$()()", latches=True
    ),
}
_GET = {"m$.py": "B = <<1|2>>\ndef get(): return INNER + B"}
_LAZY = "def __getattr__(name):\n    if name != 'a': raise AttributeError(name)\n    return INNER + <<1|2>>"
LAYERS |= {
    name: piece(definitions, expression, *mutations, files=files, moves=True, latches=name == "import_module")
    for name, (definitions, expression, files, *mutations) in {
        "module": ("import m$", "m$.get()", _GET, "m$.B = 7"),
        "from module": ("from m$ import get as f$", "f$()", _GET),
        "whole module": ("import m$", "getattr(m$, 'get')()", _GET, "m$.B = 7"),
        "rebound module": ("import m$", "m$.get()", _GET, "m$ = types.SimpleNamespace(get=lambda: 77)"),
        "lazy module": ("import m$", "m$.a", {"m$.py": _LAZY}, "m$.a = 77"),
        "import inside": ("def f$():\n    import m$\n    return m$.get()", "f$()", _GET, "import m$; m$.B = 7"),
        "from inside": (
            "def f$():\n    from m$ import B, get\n    return get() * B",
            "f$()",
            _GET,
            "import m$; m$.get = lambda: 77",
        ),
        "import_module": ("import importlib", "importlib.import_module('m$').get()", _GET),
    }.items()
}

_PROPERTY = "    @property\n    def a(self): return INNER"
# Triton refuses a `constexpr_function` that names a plain function, but it does not look into a class.
_BOX = f"class Box$:\n{_PROPERTY}"
_CONSTEXPR_FUNCTION = f"{_BOX}\n@triton.constexpr_function\ndef f$(): return Box$().a"
_HELPER = f"{_CONSTEXPR_FUNCTION}\n@triton.jit\ndef h$(): return f$() + <<1|2>>"
# How the kernel gets the value.
CARRIERS = {
    "constexpr global": piece("G$ = tl.constexpr(INNER)", "G$", "G$ = tl.constexpr(77)"),
    "constexpr_function": piece(_CONSTEXPR_FUNCTION, "f$()"),
    "constexpr_function's global": piece(
        "G$ = [INNER]\n@triton.constexpr_function\ndef f$(): return G$[0]", "f$()", "G$[0] = 77"
    ),
    "property of a global": piece(
        f"{_BOX}\n    def __deepcopy__(self, memo): return self\nG$ = tl.constexpr(Box$())", "G$.value.a"
    ),
    "module's constant": piece("import m$", "m$.A", "m$.A = 77", files={"m$.py": "A = INNER"}, moves=True),
    "lazy module's constant": piece("import m$", "m$.a", files={"m$.py": _LAZY}, moves=True),
    "jit helper": piece(_HELPER, "h$()"),
    "helper's default": piece("G$ = INNER\n@triton.jit\ndef h$(a: tl.constexpr = G$): return a + <<1|2>>", "h$()"),
    "helper's attribute": piece(
        "@triton.jit\ndef h$(): pass\nh$.A = tl.constexpr(INNER)", "h$.A", "h$.A = tl.constexpr(77)"
    ),
    "helper under torch": piece(
        "from m$ import h$",
        "h$()",
        files={"m$.py": f"sys.modules[(__name__ := 'torch._inductor.m$')] = sys.modules['m$']\n{_HELPER}"},
        moves=True,
    ),
    "helper added to Triton": piece(f"{_HELPER}\ntl.h$ = h$", "tl.h$()"),
    "helper's closure": piece(
        "def make$(a):\n    @triton.jit\n    def h(): return a + <<1|2>>\n"
        "    return h\nh$ = make$(tl.constexpr(INNER))",
        "h$()",
    ),
    "builtin": piece("@tl.core.builtin\ndef f$(_semantic=None): return tl.constexpr(INNER + <<1|2>>)", "f$()"),
    "aggregate": piece(
        f"{_BOX}\n@tl.core._aggregate\nclass A$:\n    a: tl.constexpr\n    @triton.constexpr_function\n"
        "    def __init__(self): self.a = tl.constexpr(Box$().a)\n"
        "    @triton.jit\n    def get(self): return self.a + <<1|2>>",
        "A$().get()",
    ),
    "number passed": piece("", "C", argument="INNER", needs_call=True),
    "helper passed": piece(_HELPER, "C()", argument="h$"),
    "class passed": piece("class C$:\n    a = INNER", "C.a", "C$.a = 77", argument="C$"),
    "object passed": piece(
        f"class C$:\n{_PROPERTY} + self.b\nI$ = C$()\nI$.b = <<1|2>>", "C.a", "I$.b = 7", argument="I$", needs_call=True
    ),
    "enum passed": piece(
        f"class E$(enum.Enum):\n    A = <<1|3>>\n    B = 2\n{_PROPERTY} + self.value", "C.a", argument="E$.<<A|B>>"
    ),
    "dataclass passed": piece(
        f"@dataclasses.dataclass(frozen=True)\nclass D$:\n    b: float\n{_PROPERTY} + math.copysign(1, self.b)",
        "C.a",
        argument="D$(<<0.0|-0.0>>)",
    ),
    "derived field passed": piece(
        "@dataclasses.dataclass(unsafe_hash=True)\nclass D$:\n"
        "    n: dataclasses.InitVar[int] = 0\n    def __post_init__(self, n): self.a = INNER + n",
        "C.a",
        argument="D$(<<1|2>>)",
        needs_call=True,
    ),
    "named tuple passed": piece("N$ = collections.namedtuple('N$', '<<a b|b a>>')", "C.a", argument="N$(INNER, 77)"),
}

# A knob, its variable, and an edit of its value.
SETTINGS = [
    ("amd.use_buffer_ops", "AMDGCN_USE_BUFFER_OPS", "<<1|0>>"),
    ("amd.use_buffer_ops", "AMDGCN_USE_BUFFER_OPS", "<<0|1>>"),
    ("language.default_fp_fusion", "TRITON_DEFAULT_FP_FUSION", "<<1|0>>"),
    ("language.default_fp_fusion", "TRITON_DEFAULT_FP_FUSION", "<<0|1>>"),
    ("language.fp32_default", "TRITON_F32_DEFAULT", "<<ieee|tf32>>"),
    ("language.fp32_default", "TRITON_F32_DEFAULT", "<<tf32|ieee>>"),
    ("runtime.debug", None, "<<0|1>>"),
]
