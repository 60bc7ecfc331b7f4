"""A kernel's identity changes with all that can change its code, and with nothing else."""

import ast
import copy
import importlib.util
import itertools
import keyword
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from build_farm.model.values import value_key
from build_farm.toolchains.common.syntax import syntax_of_source
from build_farm.toolchains.triton import constants
from build_farm.toolchains.triton.identity import identify
from build_farm.toolchains.triton.signatures import binder_for
from tests.support.project import HEADER, REPOSITORY

pytestmark = pytest.mark.triton
_numbers = itertools.count()

SOURCE = """
import collections, dataclasses, enum, functools, math, sys, types
from triton.language.core import _aggregate

settings = types.ModuleType("settings")
settings.inner = types.ModuleType("inner")
settings.inner.DEEP = 11
settings.UNREAD = 12
whole = types.ModuleType("whole")
whole.ANY = 13
DEFAULT = 14
FLAG = tl.constexpr(1)
EARLY = tl.constexpr(15)
TABLE = {"a": [16, 0.0]}
local = 17
Pair = collections.namedtuple("Pair", "left right")
PAIR = Pair(18, tl.float16)

class Mode(enum.Enum):
    FAST = 19

@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int
    def area(self):
        return self.rows * 20

TILE = tl.constexpr(Tile(21))

@_aggregate
class Box:
    size: tl.constexpr
    @triton.constexpr_function
    def __init__(self, size):
        self.size = tl.constexpr(size + 22)
    @triton.jit
    def grown(self):
        return self.size + 23

@functools.lru_cache
def plain(n):
    return n and plain(n - 1) + TABLE["a"][0] + Mode.FAST.value + math.floor(24.5)

first, second = lambda: 25, lambda: 26

@triton.constexpr_function
def computed(name):
    return plain(2) + getattr(whole, name) + second()

@triton.jit
def unused(x):
    return x + 27

def make(captured):
    @triton.jit(do_not_specialize=["n"], repr=lambda _: "name28")
    def kernel(x, n: tl.int32, D: tl.constexpr = DEFAULT):
        local = EARLY + 1
        if FLAG:
            EARLY = 0
        tl.store(x, local + captured + settings.inner.DEEP + computed("ANY") + PAIR.left + TILE.area())
        tl.store(x, Box(1).grown() + tl.exp(x))
    return kernel

kernel = make(tl.constexpr(29))
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(source):
        name = f"module{next(_numbers)}"
        path = tmp_path_factory.mktemp("source") / f"{name}.py"
        path.write_text(HEADER + textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture(scope="module")
def identity_of(load):
    return lambda source: identify(load(source).kernel).digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "99") for number in (11, 13, 14, 15, 18, 19, 20, 21, 22, 23, 24, 26, 28, 29)),
        ("[16,", "[99,"),
        ("0.0]", "-0.0]"),
        ("constexpr(1)", "constexpr(True)"),
        ("constexpr(1)", "constexpr(1.0)"),
        ("constexpr(1)", "constexpr('1')"),
        ("tl.float16", "tl.bfloat16"),
        ("tl.int32", "tl.int64"),
        ('do_not_specialize=["n"]', 'do_not_specialize=["x"]'),
        ("do_not_specialize=", "do_not_specialize_on_alignment="),
        ("repr=", "debug=True, repr="),
        ("repr=", "noinline=True, repr="),
        ("tl.exp", "tl.exp2"),
    ],
)
def test_it_covers_all_that_the_kernel_reaches(identity_of, old, new):
    assert old in SOURCE
    assert identity_of(SOURCE.replace(old, new)) != identity_of(SOURCE)


@pytest.mark.parametrize("unread", ["12", "17", "25", "27"])
def test_it_ignores_what_the_kernel_does_not_reach(identity_of, unread):
    assert identity_of(SOURCE.replace(unread, "99")) == identity_of(SOURCE)


def test_it_follows_an_import_inside_a_function(identity_of, monkeypatch):
    source = """
        @triton.constexpr_function
        def gain():
            from late_settings import GAIN
            return GAIN

        @triton.jit
        def kernel(x):
            tl.store(x, gain())
    """
    monkeypatch.setitem(sys.modules, "late_settings", settings := type(sys)("late_settings"))
    settings.GAIN = 1
    before = identity_of(source)
    settings.GAIN = 2
    assert identity_of(source) != before


def test_a_kernel_in_a_module_under_torch_counts_by_its_source(identity_of):
    source = "__name__ = 'torch._inductor.generated'\n@triton.jit\ndef kernel(x):\n    tl.store(x, {})"
    assert identity_of(source.format(2)) != identity_of(source.format(3))


def test_it_is_complete_and_stays_the_same_when_the_kernel_is_compiled_or_carries_host_state(load):
    module = load(SOURCE)
    before = identify(module.kernel)
    kernel = load("@triton.jit\ndef kernel(x):\n    tl.store(x, tl.sum(tl.arange(0, 4)))").kernel
    uncompiled = identify(kernel)
    assert kernel.cache_key
    kernel.launches = 1
    module.computed("ANY"), copy.deepcopy(module.TILE), module.Tile.__annotations__
    assert (before.gaps, before.holds(), uncompiled.holds()) == ((), True, True)
    assert (identify(module.kernel).digest, identify(kernel).digest) == (before.digest, uncompiled.digest)


def test_a_function_whose_file_was_edited_after_the_import_is_a_gap(load):
    module = load("def kernel():\n    return 2")
    Path(module.__file__).write_text(HEADER + "def kernel():\n    return 3")
    assert identify(module.kernel).gaps == ("calls `kernel`, whose source is missing or has changed",)


@pytest.mark.parametrize(
    "pair",
    [
        "Frozen(0.0), Frozen(-0.0)",
        "Frozen(1), Frozen(True)",
        "Frozen(1), Frozen(tl.constexpr(1))",
        "Derived(2), Derived(3)",
        "Equal(2), Equal(3)",
        "Mode.A, Mode.B",
        "(1,), [1]",
        "math.nan, -math.nan",
        "True, numpy.True_",
        "0.5, numpy.float32(0.5)",
        "tl.PropagateNan.ALL, tl.PropagateNan.NONE",
        "tl.pointer_type(tl.int8), tl.pointer_type(tl.int8, const=True)",
        "triton.jit(helper), triton.jit(helper, noinline=True)",
    ],
)
def test_constexprs_that_may_compile_differently_share_neither_a_route_nor_a_variant(load, pair):
    module = load(
        f"""
        import dataclasses, enum, math, numpy
        Frozen = dataclasses.make_dataclass("Frozen", ["s"], frozen=True)

        @dataclasses.dataclass(unsafe_hash=True)
        class Derived:
            n: dataclasses.InitVar[int]
            def __post_init__(self, n): self.s = n

        class Equal:
            def __init__(self, s=0): self.s = s
            def __eq__(self, other): return True
            def __hash__(self): return 0

        class Mode(Equal, enum.Enum):
            A, B = 1, 2

        def helper(): pass

        @triton.jit
        def kernel(C: tl.constexpr): pass

        VALUES = {pair}
        """
    )
    bind = binder_for(module.kernel, sized=False)
    assert len({bind(value)[1] for value in module.VALUES * 2}) == 2
    assert len({value_key(constants.encode(value)) for value in module.VALUES * 2}) == 2


@given(st.data())
def test_it_ignores_comments_blank_lines_formatting_and_paths(identity_of, data):
    lines = data.draw(st.sampled_from([SOURCE, ast.unparse(ast.parse(SOURCE))])).splitlines()
    for at in data.draw(st.lists(st.integers(0, len(lines) - 1), max_size=8, unique=True)):
        lines[at] += data.draw(st.sampled_from(["  # a remark", "\n", "   ", "  # é\n\n"]))
    assert identity_of("\n".join(lines)) == identity_of(SOURCE)


names = st.text("abcxyz", min_size=1, max_size=3).filter(lambda name: not keyword.iskeyword(name))
expressions = st.recursive(
    names | st.sampled_from(["0", "1", "1.0", "True", "None", "'1'", "b'1'", "()"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "and", "<", ","]), inner)
        | st.builds("f({}, k={})".format, inner, inner)
        | st.builds("x[{}:{}]".format, inner | st.just(""), inner | st.just(""))
    ),
    max_leaves=4,
)


@given(st.lists(expressions, min_size=2, max_size=20))
def test_syntax_digests_differ_exactly_when_the_trees_do(bodies):
    sources = [f"def k():\n    return {body}" for body in bodies]
    pairs = {(syntax_of_source(source).digest, ast.dump(ast.parse(source))) for source in sources}
    assert len(pairs) == len({digest for digest, _ in pairs}) == len({tree for _, tree in pairs})


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 2)
    | st.integers()
    | st.floats().filter(lambda x: x == x)
    | st.sampled_from([1.0, "1", "inf", float("nan")]),
    lambda inner: st.lists(inner, max_size=2) | st.lists(inner, max_size=2).map(tuple),
    max_leaves=3,
)


@given(st.lists(values, min_size=2, max_size=20))
def test_constants_share_a_key_only_if_type_and_value_agree(items):
    assert len({value_key(constants.encode(item)) for item in items}) == len(set(map(repr, items)))
    assert [repr(constants.decode(constants.encode(item))) for item in items] == list(map(repr, items))


def test_the_syntax_encoding_is_the_same_on_other_pythons():
    found = [shutil.which(f"python3.{minor}") for minor in range(11, 15)]
    found += map(str, Path.home().glob(".pyenv/versions/3.1[1-9].*/bin/python"))
    script = f"""
import ast, json, re, sys
text = open({str(REPOSITORY / "build_farm/toolchains/common/syntax.py")!r}).read()
exec(re.search(r"_IGNORED_FIELDS = .*", text)[0])
exec("from typing import Any\\n" + text[text.index("def _is_docstring") : text.index("class _Reader")])
print(sys.version_info[:2], json.dumps(_encode(ast.parse(sys.argv[1]))), sep="|")
"""
    source = SOURCE + "def f(a, /, *b, c=1):\n    return f'{a!r:>{c}} {{}} {b=}' 'x', u'y', [i for i in b if i]"
    runs = [
        subprocess.run([python, "-c", script, source], capture_output=True, text=True) for python in found if python
    ]
    encodings = dict(run.stdout.split("|", 1) for run in runs if run.returncode == 0)
    if len(encodings) < 2:
        pytest.skip("needs a second Python version")
    assert len(set(encodings.values())) == 1
