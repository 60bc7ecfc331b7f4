"""C++ kernels through the loader, on the driver stand-ins."""

import ctypes
import shutil
import struct

import numpy
import pytest

import build_farm
from build_farm.model.errors import AmbiguousVariantError, ArgumentError, KnownFailureError
from tests.support.argument_types import NUMBERS, Pair
from tests.support.project import REPOSITORY, Project
from tests.support.tensors import Tensor

TILE = """
#include <cassert>
template <class T> __global__ void tile(T *x) {
  __shared__ T held[SIZE];
  held[threadIdx.x] = *x;
  __syncthreads();
  *x = held[int(*x)];
}
extern "C" __global__ void another(long) {}
"""
ENTRIES = """
- {name: types, source: argument_types.hip, function: "every_type<float>", block: 1}
- name: tile
  source: tile.cu
  targets: sm_90
  function: "tile<{T}>"
  matrix: {T: [float, short], SIZE: [1024, 8192]}
  exclude: {T: short, SIZE: 1024}
  limits: {lds_bytes: 50000}
  fallbacks: {SIZE: 2048}
  block: [SIZE // 64, 2]
  dynamic_lds_bytes: "{SIZE} * 4"
- {name: broken, source: tile.cu, targets: sm_90, function: "tile<void>", configs: {SIZE: 1}, known_failures: {SIZE: 1}}
"""
CALL = {"seen": Tensor("float64", 0x1000), **NUMBERS, "pair": Pair(b"p", 0.25), "floats": 0x2000, "any": None}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("cpp"))
    shutil.copy(REPOSITORY / "tests/support/argument_types.hip", project.folder)
    project.write("tile.cu", TILE)
    project.manifest(ENTRIES, "gfx942, sm_90")
    project.report = project.build()
    return project


@pytest.mark.parametrize("vendor", ["hip", "cuda"])
def test_every_type_is_packed_as_the_elf_lays_it_out(library, request, vendor):
    driver = request.getfixturevalue(vendor)
    kernel = build_farm.open_release("demo", library.store).kernel("types")
    kernel[1](*CALL.values())
    codes = "Q?bBhHiIqQeHfdh"
    expected = [
        struct.pack(f"<{code}", it)
        for code, it in zip(codes, (CALL | {"seen": 0x1000, "b": 0x3F81}).values(), strict=False)
    ]
    assert driver.slots() == [*expected, struct.pack("<c7xd", b"p", 0.25), struct.pack("<Q", 0x2000), bytes(8)]

    others = {"f": numpy.int32(2), "d": ctypes.c_int(5), "flag": numpy.True_, "i16": numpy.int64(-2), "h": 3.0}
    kernel[1](**dict(reversed((CALL | others | {"floats": Tensor("float32", 0x2000)}).items())))
    assert driver.slots(1) == driver.slots(0)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("i32", 2.0, "an integer that fits i32"),
        ("i32", 2**31, "an integer that fits i32"),
        ("u32", -1, "an integer that fits u32"),
        ("mode", 2**15, "an integer that fits i16"),
        ("i64", Tensor("int64"), "an integer that fits i64"),
        ("flag", 2, "True or False"),
        ("h", 70000.0, "a number that fits fp16"),
        ("f", "2", "a number that fits fp32"),
        ("f", None, "a number that fits fp32"),
        ("pair", bytes(12), "16 bytes"),
        ("pair", numpy.complex128(1), "16 bytes"),
        ("floats", Tensor("int32"), "a tensor of fp32 or an address"),
        ("floats", numpy.zeros(2, "float32"), "a tensor of fp32 or an address"),
        ("any", 0.5, "a tensor or an address"),
        ("any", -1, "a tensor or an address"),
    ],
)
def test_a_value_that_its_parameter_cannot_hold_is_refused(library, hip, name, value, message):
    with pytest.raises(ArgumentError, match=f"takes {message}.* for `{name}`"):
        build_farm.open_release("demo", library.store).kernel("types")[1](**CALL | {name: value})
    assert not hip.launches()


def test_the_release_names_its_compilers_and_shows_the_arguments(library):
    assert "toolchain  clang 22." in (text := library.run("show", "demo").stdout) and "nvrtc 13." in text
    digest = next(it["digest"] for it in library.report["variants"] if it["target"] == "gfx942")
    arguments = library.json("show", "demo", digest)["variants"][0]["arguments"]
    assert arguments[-3:] == [
        {"name": "pair", "type": "bytes<16>", "offset": 64},
        {"name": "floats", "type": "*kfp32", "offset": 80},
        {"name": "any", "type": "pointer", "offset": 88},
    ]


def test_a_config_gives_the_block_and_a_fallback_gives_its_own(library, cuda):
    release = build_farm.open_release("demo", library.store)
    with pytest.raises(AmbiguousVariantError, match="also name SIZE"):
        release.kernel("tile", T="float")
    with pytest.raises(KnownFailureError, match=r"tile\.cu:4: error"):
        release.kernel("broken")
    release.kernel("tile", T="short")[3](Tensor("bfloat16"))
    too_large = release.kernel("tile", T="float", SIZE=8192)
    too_large[lambda meta: (8192 // meta["SIZE"],)](Tensor())
    with pytest.warns(UserWarning, match="falls back to .*SIZE=2048"):
        too_large[1](x=Tensor(), block=64, dynamic_lds_bytes=0)
    assert [(it["grid"][0], it["block"], it["lds"]) for it in cuda.launches()] == [
        (3, [128, 2, 1], 32768),
        (4, [32, 2, 1], 8192),
        (1, [64, 1, 1], 0),
    ]
