"""Our binder must class every argument as Triton's own does."""

import collections

import pytest
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime.jit import create_function_from_signature

from build_farm.model.arguments import Constant, Group
from build_farm.model.encoding import canonical
from build_farm.model.targets import TARGETS
from build_farm.toolchains.triton.constants import encode
from build_farm.toolchains.triton.kernels import backend_for
from build_farm.toolchains.triton.signatures import argument_for, binder_for
from tests.support.tensors import Tensor

pytestmark = pytest.mark.triton
Pair = collections.namedtuple("Pair", "left right")


@triton.jit(do_not_specialize=["never"], do_not_specialize_on_alignment=["unaligned"])
def kernel(type, never, unaligned, read: tl.const, wide: tl.int64, real: tl.float16, K: tl.constexpr, int=16):
    pass


edges = st.sampled_from([0, 1, 16, 17, -16, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 16, 2**63, 2**64 - 1])
dtypes = st.sampled_from(["torch.float32", "torch.bfloat16", "torch.bool", "torch.float8_e4m3fnuz", tl.uint8])
tensors = st.builds(Tensor, dtypes, st.sampled_from([0, 8, 32]), st.sampled_from([2**31 - 1, 2**31]))
constants = st.sampled_from([1, True, 1.0, 0.0, -0.0, None, "1", tl.float32, tl.softmax, (1,), (True,)])
plain = edges | tensors | st.sampled_from([True, 1.0, None, tl.constexpr(1), tl.constexpr(True), tl.softmax])
values = plain | st.tuples(plain, st.builds(Pair, plain, plain))
calls = st.tuples(values, values, values, tensors, edges, edges | st.just(0.5), constants)


def tritons(kind, hints, value, sized):
    if isinstance(kind, tuple):
        items = tuple(tritons(*triple, sized) for triple in zip(kind, hints, value, strict=True))
        return Group(items, getattr(kind, "_fields", ()))
    if kind == "constexpr":
        return Constant(encode(value))
    hints = hints if isinstance(hints, str) else ""
    return kind + ":16" * ("D" in hints) + (":small" if "S" in hints else ":large") * (sized and kind[0] == "*")


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
@settings(max_examples=200)
@given(first=calls, second=calls)
def test_classes_are_tritons_and_a_key_never_stands_for_two(target, first, second):
    sized = target == "gfx942"
    theirs = create_function_from_signature(kernel.signature, kernel.params, backend_for(TARGETS[target]))
    bind, by_key = binder_for(kernel, sized=sized), {}
    for call in [first, *((*first[:at], second[at], *first[at + 1 :]) for at in range(len(first)))]:
        bound, key = bind(*call)
        ours = canonical([argument_for(p, value, sized=sized) for p, value in zip(kernel.params, bound, strict=True)])
        assert ours == canonical([tritons(*pair, v, sized) for pair, v in zip(theirs(*call)[1], bound, strict=True)])
        assert by_key.setdefault(key, ours) == ours
