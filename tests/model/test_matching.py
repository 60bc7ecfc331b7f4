"""The matcher, in each form that a call takes: the loader's values, the JIT's types, and another variant's."""

import ctypes
from collections import namedtuple
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from build_farm.model.arguments import Constant, Group
from build_farm.model.matching import EXACT, Mismatch, match
from build_farm.runtime.facts import observe
from build_farm.toolchains.triton.signatures import argument_for
from tests.support.tensors import Tensor

PARAMETER = SimpleNamespace(
    is_constexpr=False,
    is_const=False,
    do_not_specialize=False,
    do_not_specialize_on_alignment=False,
    annotation_type="",
)
DTYPES = {"fp32": "float32", "fp16": "float16"}
POINTERS = [
    f"*{element}{aligned}{size}" for element in DTYPES for aligned in ("", ":16") for size in (":small", ":large")
]
INTEGERS = {"i32": range(-(2**31), 2**31), "i64": range(-(2**63), 2**63), "u8": range(256)}
TYPES = [*POINTERS, *INTEGERS, "i32:16", "i64:16", "fp32", "fp64", "u1", *map(Constant, [1, 1.0, True, 32, None])]

tensors = st.builds(Tensor, *map(st.sampled_from, [list(DTYPES.values()), [4, 32], [2**31 - 1, 2**31]]))
scalars = st.sampled_from([0, 1, 17, 32, -16, 256, 2**31 - 1, 2**31, -(2**31) - 1, 1.0, 0.5, True, False, None])
values = st.one_of(tensors, scalars)


def jit_form(value):
    return argument_for(PARAMETER, value, sized=True)


def holds(built, value):
    """The oracle: whether all that `built` assumes is true of the value."""
    if isinstance(built, Constant):
        return repr(built.value) == repr(value)
    base, *hints = built.split(":")
    if isinstance(value, Tensor):
        same_type = base[0] == "*" and DTYPES[base[1:]] == value.dtype
        return (
            same_type and not ("16" in hints and value.address % 16) and not ("small" in hints and value.size >= 2**31)
        )
    if type(value) is int:
        fits = (
            value >= 0 and "small" not in hints
            if base[0] == "*"
            else base[:2] == "fp" or value in INTEGERS.get(base, ())
        )
        return fits and not ("16" in hints and value % 16)
    return {float: base[:2] == "fp", bool: base == "u1"}.get(type(value), False)


def ranks(call):
    return {at: rank for at, built in enumerate(TYPES) if isinstance(rank := match([built], [call]), int)}


@given(values)
def test_the_loader_accepts_a_variant_exactly_when_it_assumes_nothing_false(value):
    assert set(ranks(observe(value))) == {at for at, built in enumerate(TYPES) if holds(built, value)}


@given(values)
def test_the_loader_accepts_all_that_serving_does_and_ranks_it_in_the_same_order(value):
    served, loaded = ranks(jit_form(value)), ranks(observe(value))
    assert match([jit_form(value)], [jit_form(value)]) == EXACT
    assert served and all(holds(TYPES[at], value) for at in served)
    assert sorted(served, key=served.get) == sorted(served, key=loaded.__getitem__)


@given(values)
def test_a_variant_that_covers_another_in_diff_serves_all_of_its_calls(value):
    served = ranks(jit_form(value))
    for at in served:
        assert ranks(TYPES[at]).keys() <= served.keys()


@given(st.lists(values, min_size=1, max_size=3), st.data())
def test_a_tuple_ranks_as_its_items_do(items, data):
    built = [data.draw(st.sampled_from([jit_form(item), jit_form(item), *TYPES[::5]])) for item in items]
    for form in (observe, jit_form):
        flat = match(built, list(map(form, items)))
        nested = match([Group((Group(tuple(built)),))], [form((tuple(items),))])
        assert nested == (Mismatch((0,)) if isinstance(flat, Mismatch) else flat)
        assert match([Group(tuple(built))], [form((*items, 5))]) == Mismatch((0,))


def array(typestr):
    return SimpleNamespace(__cuda_array_interface__={"data": (16, False), "typestr": typestr, "shape": (8,)})


@pytest.mark.parametrize(
    ("value", "best_first", "refused"),
    [
        (17, [Constant(17), "i32", "u8", "fp32"], ["i32:16", "u1", Constant(17.0)]),
        (0.5, [Constant(0.5), "fp32", "fp64"], ["i32"]),
        (float("inf"), [Constant({"float": "inf"}), "fp32"], [Constant(0.0)]),
        (4096, ["*bf16:16", "*bf16"], ["*bf16:small"]),
        (ctypes.c_void_p(4), ["*i8"], ["*i8:16", "i64"]),
        (array("|V2"), ["*bf16:16:small", "*fp16"], ["*fp32"]),
        (SimpleNamespace(base=Tensor(), block_shape=[8]), ["tensordesc<fp32[8]>"], ["tensordesc<fp32[16]>", "*fp32"]),
    ],
)
def test_the_loader_takes_any_type_that_holds_a_value(value, best_first, refused):
    ordered = [match([built], [observe(value)]) for built in best_first]
    assert all(isinstance(rank, int) for rank in ordered) and ordered == sorted(set(ordered))
    assert {match([built], [observe(value)]) for built in refused} == {Mismatch((0,))}


def test_only_the_jits_own_type_serves():
    pair = namedtuple("Pair", "a b")(5, 5)
    built = ["i64", "fp32", "*fp32:16", "i64", Group(("i32", "i32"))]
    assert match(built, list(map(jit_form, [17, 17, 4096, 1, pair]))) == Mismatch((0, 1, 2, 3, 4))


def test_a_mismatch_names_each_argument_and_exact_also_refuses_a_general_one():
    built, call = ["*fp32:16", "i32", "i32"], ["*fp32", "i32", Constant(1)]
    assert match(built, call) == Mismatch((0,))
    assert match(built, call, exact=True).reasons("xmn", built, call) == [
        "`x` is *fp32, and was built as *fp32:16",
        "`n` is 1, and was built as i32",
    ]
