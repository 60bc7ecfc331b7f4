"""Ops whose kernels are C++, or C++ and Triton by row."""

import struct

import pytest
import torch

import build_farm
from build_farm.model.errors import NoVariantError
from tests.support.project import REPOSITORY

SOURCE = """
#include <cuda_fp16.h>
template <class T> __global__ void scale(int n, float alpha, T *out, const T *x, const float *bias) {
  *out = float(*x) * alpha * n + (HAS_BIAS ? *bias : 0);
}
"""
OP = """\
version: 1
name: demo
targets: [sm_90]
ops:
  - name: scale
    source: scale.cu
    function: "scale<{T}>"
    block: 128
    dtypes: {T: [fp32, fp16]}
    args: {x: "T[N]", alpha: fp32, bias: "fp32[N]:optional", out: "T[N]"}
    writes: out
    shapes: {N: 1..4096}
    constants: {HAS_BIAS: bias}
    pass: [x, out, bias, alpha, n: N]
    grid: "cdiv(N, 128)"
"""


@pytest.fixture
def op(project):
    project.write("scale.cu", SOURCE)
    project.write("demo.yaml", OP)
    return project


def test_arguments_are_passed_by_name_in_the_types_that_the_kernel_declares(op, cuda):
    variants = {variant["digest"]: variant["config"] for variant in op.build()["variants"]}
    scale, bias = build_farm.open_release("demo", op.store).op("scale"), torch.ones(300)
    for dtype, element, given in [(torch.float32, "fp32", None), (torch.float16, "fp16", bias)]:
        out = scale(x := torch.ones(300, dtype=dtype), 2, given)
        values = (300, 2, out.data_ptr(), x.data_ptr(), 0 if given is None else bias.data_ptr())
        assert cuda.slots() == [struct.pack(code, value) for code, value in zip("ifQQQ", values, strict=True)]
        launch = cuda.launches()[-1]
        assert (launch["grid"], launch["block"]) == ([3, 1, 1], [128, 1, 1])
        assert variants[launch["digest"]] == {"HAS_BIAS": given is not None, "T": {"dtype": element}}


def test_a_constant_that_neither_the_source_nor_an_expression_reads_is_a_warning(op):
    op.edit("demo.yaml", "{HAS_BIAS: bias}", "{HAS_BAIS: bias, STEP: 128}")
    op.edit("demo.yaml", "cdiv(N, 128)", "cdiv(N, STEP)")
    assert [warning["remedy"] for warning in op.json("plan", "demo.yaml")["warnings"]] == ["did you mean `HAS_BIAS`?"]


def test_a_kernel_that_cannot_take_what_the_contract_passes_fails_the_build(op):
    op.edit("scale.cu", "int n, float alpha, T *out, const T *x", "short n, int alpha, const T *out, const int *x")
    op.edit("scale.cu", "*out =", "")
    assert op.build(expect=1)["variants"][0]["failure"]["message"].splitlines() == [
        "`n` has the type `short`, and the op passes i32",
        "`alpha` has the type `int`, and the op passes fp32",
        "`out` has the type `float const*`, and the op writes it",
        "`x` has the type `int const*`, and the op passes *fp32",
    ]


@pytest.mark.parametrize(
    ("old", "new", "causes"),
    [
        ("n: N", "m: N", ["missing argument `n`", "unknown argument `m`: scale has no such parameter"]),
        ('"scale<', '"other<', ["cannot read the names of the parameters of `other` in scale.cu"]),
        ("    block: 128\n", "", ["an op has no `block`"]),
        ("block: 128", "block: 128\n    kernel: m:k", ["`kernel` cannot be used with `source`"]),
    ],
)
def test_mistakes_in_an_op_are_manifest_errors(op, old, new, causes):
    op.edit("demo.yaml", old, new)
    assert [problem.partition(" |")[0].partition(": ")[2] for problem in op.problems()] == causes


@pytest.mark.slow
@pytest.mark.triton
def test_the_examples_build_and_each_row_of_the_table_chooses_its_kernel(project, hip):
    manifest = REPOSITORY / "manifests/cpp/cpp.yaml"
    report = project.json("build", manifest, "--target", "gfx942", "--tag", "t", "--warnings-as-errors")
    variants = {variant["digest"]: variant for variant in report["variants"] if variant["name"] == "gemm"}
    gemm, w = build_farm.open_release("cpp:t", project.store).op("gemm"), torch.empty(2112, 7168, dtype=torch.bfloat16)
    for M, kernel, tile, threads in [
        (1, "cpp", (16, 32), 128),
        (2, "cpp", (16, 64), 256),
        (63, "triton", (64, 64), 256),
        (64, "cpp", (32, 128), 256),
        (256, "triton", (64, 128), 256),
    ]:
        out = gemm(x := torch.empty(M, 7168, dtype=torch.bfloat16), w)
        launch = hip.launches()[-1]
        config = variants[launch["digest"]]["config"]
        assert (config["kernel"], (config["BLOCK_M"], config["BLOCK_N"]), launch["block"][0]) == (kernel, tile, threads)
        assert launch["grid"] == [-(-M // tile[0]) * -(-2112 // tile[1]), 1, 1]
        assert b"".join(hip.slots()[:6]) == struct.pack(
            "3Q3i", x.data_ptr(), w.data_ptr(), out.data_ptr(), M, 2112, 7168
        )
    tiled = next(digest for digest, variant in variants.items() if variant["config"]["kernel"] == "cpp")
    assert "v_mfma_f32_16x16x16_bf16" in project.run("show", "cpp:t", tiled).stdout


def test_an_op_that_lacks_one_of_its_kernels_is_not_served(op, cuda):
    op.write("t.csv", "N,kernel\n1,first\n2,secnd\n")
    kernel = 'source: scale.cu\n    function: "scale<{T}>"\n    block: 128'
    kernels = 'kernels: {first: &k {source: scale.cu, function: "scale<{T}>", block: 128}, second: {<<: *k, grid: 7}}'
    op.write("demo.yaml", OP.replace(kernel, f"tables: t.csv\n    {kernels}").replace("1..4096", "1..2"))
    op.edit("demo.yaml", "[fp32, fp16]", "[fp32]")
    op.edit("demo.yaml", ":optional", "")
    op.edit("demo.yaml", "HAS_BIAS: bias", "HAS_BIAS: 1")
    assert op.problems() == ["3: unknown kernel `secnd` | did you mean `second`?"]

    op.edit("t.csv", "secnd", "second")
    first, _ = op.build()["variants"]
    for size in (1, 2):
        build_farm.open_release("demo", op.store).op("scale")(torch.ones(size), 1, torch.ones(size))
    assert [launch["grid"][0] for launch in cuda.launches()] == [1, 7]
    op.build("--only", first["id"], "--tag", "part")
    with pytest.raises(NoVariantError, match="narrowed"):
        build_farm.open_release("demo:part", op.store).op("scale")
