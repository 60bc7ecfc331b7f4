"""Objects that a C++ compiler built: in offload bundles, with mangled names or declared signatures."""

import struct

import pytest

import build_farm
from build_farm.model.errors import AmbiguousVariantError, ArgumentError, NoVariantError
from tests.support.clang import compile_hip
from tests.support.project import Project
from tests.support.tensors import Tensor

SOURCE = """
namespace ops {
template <class T> __global__ void fill(T *x, T value) { *x = value; }
template __global__ void fill(float *, float);
template __global__ void fill(int *, int);
}
extern "C" __global__ void plain(float *x, float value) { *x = value; }
"""
ENTRIES = """
- {name: all, objects: ops.co, block: 64}
- {name: declared, objects: ops.co, block: 64, function: plain, signature: {out: "*fp32:16", value: fp32}}
- {name: picked, objects: ops.co, block: 64, function: "ops::fill<int>"}
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("bundle"))
    targets = ("gfx942:xnack+", "gfx942:xnack-", "gfx950")
    compile_hip(project.folder / "ops.co", SOURCE, "--offload-device-only", "--offload-compress", targets=targets)
    project.manifest(ENTRIES, "gfx942, gfx950")
    project.report = project.build()
    return project


def packed(hip):
    return bytes.fromhex(hip.launches()[-1]["arguments"])[:12]


def test_each_target_takes_its_own_object_of_a_bundle(bundle):
    variants = [(it["target"], it["config"]["symbol"]) for it in bundle.report["variants"] if it["name"] == "all"]
    symbols = ["_ZN3ops4fillIfEEvPT_S1_", "_ZN3ops4fillIiEEvPT_S1_", "plain"]
    assert sorted(variants) == [(target, symbol) for target in ("gfx942", "gfx950") for symbol in symbols]


def test_a_mangled_name_chooses_the_kernel_and_gives_its_types(bundle, hip):
    release = build_farm.open_release("demo", bundle.store)
    for name in ("all:ops::fill<float>", "all:void ops::fill<float>(float*, float)", "all:_ZN3ops4fillIfEEvPT_S1_"):
        release.kernel(name)[1](Tensor("float32", 0x100), 2)
        assert packed(hip) == struct.pack("<Qf", 0x100, 2)
    with pytest.raises(ArgumentError, match="an integer that fits i32 for `arg1`"):
        release.kernel("picked")[1](0x100, 2.5)
    with pytest.raises(AmbiguousVariantError, match=r"one of void ops::fill<float>\(float\*, float\), void"):
        release.kernel("all:ops::fill")
    with pytest.raises(NoVariantError, match="did you mean `ops::fill<float>`"):
        release.kernel("all:ops::fil<float>")


def test_a_declared_signature_names_converts_and_checks(bundle, hip):
    kernel = build_farm.open_release("demo", bundle.store).kernel("declared")
    kernel[1](value=2, out=Tensor("float32", 0x100))
    assert packed(hip) == struct.pack("<Qf", 0x100, 2)
    for tensor in (Tensor("float16"), Tensor("float32", 0x104)):
        with pytest.raises(ArgumentError, match="a tensor of fp32 or an address, aligned to 16 bytes for `out`"):
            kernel[1](tensor, 2)


def test_a_signature_that_the_object_contradicts_is_a_manifest_error(bundle, project):
    project.copied_from(bundle).manifest(
        """
        - {name: a, objects: ops.co, function: plain, signature: {x: pointer}}
        - {name: b, objects: ops.co, function: plain, signature: {x: i64, value: fp64}}
        - {name: c, objects: ops.co, function: plian}
        - {name: d, objects: ops.co, signature: {x: flaot}}
        """
    )
    assert [problem.partition(" |")[0] for problem in project.problems()] == [
        "6: `signature` has 1 arguments, and `plain` in ops.co has 2",
        "7: `value` is declared as fp64, and `plain` in ops.co takes 4 bytes there",
        "7: `x` is declared as i64, and `plain` in ops.co takes a pointer there",
        "8: the files have no kernel `plian`",
        "9: `x`: `flaot` is not a type",
    ]
