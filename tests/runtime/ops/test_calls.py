"""Building an op, and calling it on the HIP stand-in, which can reach the host's memory."""

import inspect
import struct

import pytest
import torch

import build_farm
from tests.support.project import REPOSITORY, Project
from tests.support.sample_op import write_sample

# It takes x transposed, writes two tensors, has no table, and on AMD may span over 2 GiB.
SPLIT = """\
  - name: split
    kernel: ops:split
    args: {x: "fp8[N, M].T", low: "fp8[M]", high: "i32[2, M]"}
    writes: [low, high]
    shapes: [{M: 1..64, N: 3}, {M: 65536, N: [32767, 32768]}]
    constants: {BLOCK: "min(next_power_of_2(M), 2)", num_warps: 2}
    pass: {x: x, low: low, high: high, count: M * N, half: 0.5}
    grid: M
kernels: {name: plain, kernel: "ops:split", signature: {x: "*i8:small", low: "*i8:small", high: "*i32:small",
          count: i32, half: fp32}, configs: {BLOCK: 1}}
"""
SPLIT_KERNEL = """
@triton.jit
def split(x, low, high, count, half, BLOCK: tl.constexpr):
    tl.store(low, tl.load(x + count - BLOCK))
    tl.store(high, BLOCK)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("library"))
    manifest = write_sample(project)
    manifest.write_text(manifest.read_text() + SPLIT)
    project.write("ops.py", (project.folder / "ops.py").read_text() + SPLIT_KERNEL)
    project.variants = {variant["digest"]: variant for variant in project.build()["variants"]}
    return project


@pytest.fixture
def release(library, hip):
    return build_farm.open_release("demo", library.store)


def inputs(M=6, N=192):
    return {"x": torch.ones(M, N), "gain": torch.ones(N), "alpha": 0.5}


def test_both_forms_launch_the_variant_for_the_shape_with_the_same_arguments(library, release, hip):
    affine, pool = release.op("affine"), torch.empty(2**30 + 8, dtype=torch.float16)
    for M, N, block, bias in [(1, 64, 64, None), (16, 192, 64, torch.ones(193)[1:]), (17, 192, 128, None)] * 2:
        x, gain, padded = torch.ones(M, 2 * N)[:, N:], torch.ones(N), -(-M // 4) * 4
        made = affine(x, gain, 0.5, bias, dtype=torch.float16)
        assert (made.shape, made.dtype) == ((padded, N), torch.float16)
        # It lies in storage of over 2 GiB, which must not change the variant.
        out = pool[8 : 8 + padded * N].view(padded, N)
        assert affine(x, gain, alpha=0.5, bias=bias, out=out) is None

        for at, result in ((-2, made), (-1, out)):
            launch = hip.launches()[at]
            variant = library.variants[launch["digest"]]
            assert (variant["config"]["BLOCK"], variant["signature"]["out"]) == (block, "*fp16:16:small")
            assert launch["grid"] == [M, -(-N // block), 1]
            pointers = [struct.pack("<Q", it.data_ptr()) for it in (x, gain, bias, result) if it is not None]
            numbers = [struct.pack("<i", number) for number in (M, N, 2 * N if M > 1 else 64)]
            assert hip.slots(at)[:-2] == [*pointers[:-1], struct.pack("<f", 0.5), pointers[-1], *numbers]
        assert hip.launches()[-2]["digest"] == hip.launches()[-1]["digest"]
    assert affine(**inputs()).dtype == torch.bfloat16


def test_an_empty_batch_launches_nothing(release, hip):
    assert release.op("affine")(**inputs(M=0)).shape == (0, 192)
    assert not hip.launches()


def test_several_outputs_a_transposed_input_and_the_targets_own_fp8(library, release, hip):
    def x(M, N, dtype=torch.float8_e4m3fnuz):
        return torch.empty(N, M, dtype=dtype).T

    split = release.op("split")
    low, high = split(x(5, 3))
    assert (low.shape, low.dtype, high.shape, high.dtype) == ((5,), torch.float8_e4m3fnuz, (2, 5), torch.int32)
    assert hip.slots()[3:5] == [struct.pack("<q", 15), struct.pack("<f", 0.5)]
    split(x(1, 3)), split(x(65536, 32767)), split(x(65536, 32768))
    variants = [library.variants[launch["digest"]] for launch in hip.launches()]
    assert [(v["config"]["BLOCK"], v["signature"]["x"][-5:]) for v in variants] == [
        (2, "small"),
        (1, "small"),
        (2, "small"),
        (2, "large"),
    ]
    for arguments, named, said in [
        ([x(5, 3, torch.float8_e4m3fn)], {}, "must be fp8e4b8"),
        ([x(5, 3).contiguous()], {}, r"must have the strides \[1, 5\]"),
        ([x(65536, 3)], {}, "is 65536, and must be 1..64"),
        ([x(5, 3)], {"low": low}, "`high` must be given"),
        ([x(5, 3)], {"low": high.view(low.dtype)[0, :5], "high": high}, "`high` overlaps `low`"),
    ]:
        with pytest.raises(ValueError, match=said):
            split(*arguments, **named)


def refusals(space):
    """Changes to a sound call, whose `out` is space[:8 * 192] and whose `x` follows right after that."""
    wide = space[: 8 * 256].view(8, 256)
    return [
        ({"out": space[: 6 * 192].view(6, 192)}, r"`out` has the shape \[6, 192\], and must be .* \[8, 192\]"),
        ({"out": space[: 12 * 192].view(12, 192)}, "`out` has the shape"),
        ({"out": space[: 8 * 192]}, "`out` has the shape"),
        (
            {"out": space.view(torch.float32)[: 8 * 192].view(8, 192)},
            "`out` is torch.float32, and must be bf16 or fp16",
        ),
        ({"out": torch.empty(8, 192, dtype=torch.bfloat16, device="meta")}, "`out` is on meta"),
        ({"out": wide[:, :192]}, r"strides \[256, 1\], and must be contiguous"),
        ({"out": space[: 8 * 192].view(192, 8).T}, "must be contiguous"),
        ({"out": space[:192].expand(8, 192)}, "must be contiguous"),
        ({"out": space[1 : 1 + 8 * 192].view(8, 192)}, "`out` starts at .* aligned"),
        ({"out": space[8 : 8 + 8 * 192].view(8, 192)}, "`out` overlaps `x`"),
        ({"out": space[20 * 192 - 8 : 28 * 192 - 8].view(8, 192)}, "`out` overlaps `x`"),
        ({"bias": space[2:386].view(torch.float32)}, "`out` overlaps `bias`"),
        ({"dtype": torch.float16}, "`dtype` is torch.float16, and must be bf16"),
        ({"x": torch.ones(6, 192).half()}, "`x` is torch.float16, and must be fp32"),
        ({"x": torch.ones(6, 200)[:, :192]}, "LD is 200, and must be 64..4096 step 16"),
        ({"x": torch.ones(6, 384)[:, ::2]}, "must have the strides"),
        ({"x": torch.ones(1001, 192)}, "M is 1001, and must be 0..1000"),
        ({"gain": torch.ones(128)}, "`gain` has the shape"),
        ({"gain": torch.ones(193)[1:]}, "`gain` starts at"),
        ({"gain": None}, "`gain` must be given"),
        ({"gain": [1.0]}, "dense torch tensors"),
        ({"alpha": "half"}, "`alpha` must be a number"),
        ({"bais": None}, "did you mean `bias`"),
    ]


def test_a_call_that_breaks_the_contract_is_refused_before_any_launch(release, hip):
    affine, space = release.op("affine"), torch.full((32 * 192,), 7, dtype=torch.bfloat16)
    x = space[8 * 192 : 20 * 192].view(torch.float32).view(6, 192)
    sound = inputs() | {"x": x, "out": space[: 8 * 192].view(8, 192)}
    affine(**sound)
    affine(**sound | {"out": space[20 * 192 : 28 * 192].view(8, 192)})
    for change, said in refusals(space) * 2:
        with pytest.raises(ValueError, match=f"^affine: .*({said})"):
            affine(**sound | change)
    with pytest.raises(ValueError, match=r"it takes \(x, gain, alpha, bias, \*, out, dtype\)"):
        affine(x, sound["gain"], 0.5, None, sound["out"])
    assert len(hip.launches()) == 2


def test_tensors_that_the_gpu_cannot_reach_are_refused(release, hip, monkeypatch):
    monkeypatch.setenv("STAND_IN_NO_HOST_MEMORY", "1")
    with pytest.raises(ValueError, match="on cpu cannot be reached"):
        release.op("affine")(**inputs())
    with pytest.raises(ValueError, match="`x` is on meta, and the current device is cuda:0"):
        release.op("affine")(torch.ones(6, 192, device="meta"), torch.ones(192, device="meta"), 0.5)
    assert not hip.launches()


def test_a_target_that_the_op_does_not_list_is_not_implemented(release, monkeypatch):
    monkeypatch.setenv("STAND_IN_ARCH", "gfx950")
    with pytest.raises(NotImplementedError, match=r"is a gfx950.* the op `affine` only for gfx942"):
        release.op("affine")(**inputs())


def test_a_kernel_entry_or_a_partial_op_is_not_offered_as_an_op(library, release):
    with pytest.raises(build_farm.NoVariantError, match="did you mean `affine`"):
        release.op("afine")
    with pytest.raises(build_farm.NoVariantError, match="`plain` is not an op"):
        release.op("plain")
    one = next(variant["id"] for variant in library.variants.values() if variant["name"] == "affine")
    library.build("--only", one, "--tag", "part")
    with pytest.raises(build_farm.NoVariantError, match="narrowed"):
        build_farm.open_release("demo:part", library.store).op("affine")


def test_an_op_needs_neither_triton_nor_the_sources(library, hip, project):
    script = """
        import sys
        sys.modules["triton"] = None
        import torch, build_farm
        print(*build_farm.open_release("demo", sys.argv[1]).op("affine")(torch.ones(3, 64), torch.ones(64), 2).shape)
    """
    assert project.python(script, library.store, env={"PYTHONPATH": str(REPOSITORY)}).stdout == "4 64\n"
    assert len(hip.launches()) == 1


@pytest.mark.triton
def test_a_variant_that_would_not_honour_the_contract_fails_the_plan(project):
    manifest = write_sample(project, {"M_LEQ_16": {"BLOCK": 64}, "any": {"BLOCK": 128, "out": "*bf16:16"}})
    sound = manifest.read_text().partition("ops:\n")[2].replace("tables: tables", "tables: sound.json")
    project.write("sound.json", '{"any": {"BLOCK": 64}}')
    faults = {
        "passed": [("OUT: T}", "}"), ("stride: LD", "stride: LD, OUT: 1")],
        "untyped": [(", stride: LD", "")],
        "tuned": [("ops:affine", "ops:tuned")],
        "constant": [("ops:affine", "ops:constant")],
    }
    for name, edits in faults.items():
        text = sound.replace("name: affine", f"name: {name}")
        for old, new in edits:
            text = text.replace(old, new)
        manifest.write_text(manifest.read_text() + text)
    more = """
tuned = triton.autotune([triton.Config({}, num_warps=w) for w in (2, 4)], [])(affine)

@triton.jit
def constant(x, gain, bias, alpha, out: tl.const, M, N, stride, BLOCK: tl.constexpr, EVEN: tl.constexpr,
             OUT: tl.constexpr, step=3):
    pass
"""
    project.write("ops.py", (project.folder / "ops.py").read_text() + more)
    problems = "\n".join(project.problems())
    for said in [
        "T=fp16 bias=absent under the row (tables/DEFAULT.json, any): `out` is built as *bf16:16",
        "`OUT` is a constexpr of affine, so it cannot be passed at run time | move it from `pass` to `constants`",
        "missing argument `stride` | add it to `pass`",
        "is left to @autotune",
        "`out` is written, but `out` points to const",
        "constant takes `step` at run time, and nothing gives it",
    ]:
        assert said in problems


def test_the_custom_ops_mark_only_the_outputs_as_mutated(release, hip):
    allocating, in_place = build_farm.register_op(release.op("affine"), "checked")
    assert allocating is torch.ops.checked.affine.default and not allocating._schema.is_mutable
    assert [a.name for a in in_place._schema.arguments if a.alias_info and a.alias_info.is_write] == ["out"]
    x, gain, alpha = inputs().values()
    out = torch.zeros(8, 192, dtype=torch.float16)
    assert in_place(x, gain, alpha, out, bias=gain) is None
    assert hip.slots()[4] == struct.pack("<Q", out.data_ptr())
    with pytest.raises(ValueError, match="must be contiguous"):
        in_place(x, gain, alpha, out.view(192, 8).T)
    # The stand-in computes nothing, so the checks that compare results are left out.
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(allocating, (x, gain, alpha, gain, torch.float16), test_utils=checks)
    torch.library.opcheck(in_place, (x, gain, alpha, out), test_utils=checks)
    pair, _ = build_farm.register_op(release.op("split"), "checked")
    torch.library.opcheck(pair, (torch.zeros(3, 5).to(torch.float8_e4m3fnuz).T,), test_utils="test_faketensor")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_both_forms_compile_as_one_graph_for_every_batch_size(release, hip, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # Inductor has nothing to compile here, but would try the C++ compiler on each kind of vector instruction.
    monkeypatch.setattr("torch._inductor.cpu_vec_isa.valid_vec_isa_list", list)
    allocating, in_place = build_farm.register_op(release.op("affine"), backend)

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def both(x, gain, out):
        in_place(x, gain, 0.5, out)
        return allocating(x, gain, 0.5, bias=gain, dtype=torch.float16)

    with torch._dynamo.config.patch(recompile_limit=1):
        for M, padded in ((6, 8), (37, 40)):
            made = both(torch.ones(M, 192), torch.ones(192), torch.ones(padded, 192, dtype=torch.bfloat16))
            assert (made.shape, made.dtype) == ((padded, 192), torch.float16)
    torch._dynamo.reset()
    assert [launch["grid"][0] for launch in hip.launches()] == [6, 6, 37, 37]


def test_an_op_has_a_signature_as_any_callable_has(release):
    assert inspect.signature(release.op("affine")).bind(1, 2, out=3).args == (1, 2)
