"""What reading and expanding an op prove, with no compiler."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from build_farm import ManifestError
from build_farm.analysis.intervals import around, interval_of
from build_farm.manifest.reader import read_manifests
from build_farm.model.shapes.expressions import parse_formula
from build_farm.planner.ops.op_entries import expand_ops
from build_farm.runtime.ops.dispatch import dispatch
from tests.support.sample_op import TABLE, write_sample

ONLY_BF16 = "`affine` accepts T=fp16, but this row"


def read(project):
    manifests, problems = read_manifests([project.folder / "demo.yaml"])
    (manifest,) = expand_ops(manifests, problems)
    return manifest.entries, [str(problem).removeprefix(f"{project.folder}/") for problem in problems]


def signatures(project):
    entries, problems = read(project)
    assert not problems
    return [{name: setting.value for name, setting in entry.signatures[0].settings.items()} for entry in entries]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"T": "bf16"}, f"{ONLY_BF16} (tables/DEFAULT.json, any) is only for T=bf16"),
        ({"T": ["tl.bfloat16", "torch.float32"]}, "(tables/DEFAULT.json, any) is only for T=bf16 or T=fp32"),
        ({"bias": False}, "accepts bias=given, but this row (tables/DEFAULT.json, any) is only for bias=absent"),
        ({"OUT": "tl.bfloat16"}, "T=fp16 bias=absent, but this row (tables/DEFAULT.json, any) is only for OUT=tl.bf"),
        ({"EVEN": True}, "needs EVEN=False at M=17..1000 N=64..4032 step 128"),
    ],
)
def test_a_row_that_serves_less_than_the_contract_accepts_is_named(project, row, said):
    write_sample(project, TABLE | {"any": TABLE["any"] | row})
    entries, (problem,) = read(project)
    assert problem.startswith("tables/DEFAULT.json:5 ") and said in problem
    assert not entries


@pytest.mark.parametrize("value", ["128", 128.0, None])
def test_a_row_whose_value_an_expression_cannot_use_is_named(project, value):
    write_sample(project, TABLE | {"any": {"BLOCK": value}})
    assert read(project)[1][0].startswith(f"tables/DEFAULT.json:5  `BLOCK` is {value!r} in this row")


def test_a_tuned_shape_needs_a_row_for_each_dtype(project):
    write_sample(project)
    rows = "gfx,M,N,outdtype,BLOCK\ngfx950,2,64,torch.bfloat16,32\ngfx942,7,256,torch.bfloat16,256\n"
    project.write("tuned.csv", rows)
    project.edit("demo.yaml", "tables: tables", "tables: [tables, {files: tuned.csv}]")
    assert "tuned.csv  the op does not say what the key column `outdtype` means" in read(project)[1][0]
    project.edit("demo.yaml", "tuned.csv}", "tuned.csv, rename: {outdtype: T}}")
    assert read(project)[1][0].startswith(f"tuned.csv:3  {ONLY_BF16} (tuned.csv, line 3)")
    project.write("tuned.csv", rows + "gfx942,7,256,torch.float16,32\n")
    assert not read(project)[1]
    project.write("tuned.csv", rows + "gfx942,7,256,torch.float16,32\ngfx942,7,256,fp16,16\n")
    assert "(tuned.csv, line 5) and another (tuned.csv, line 4) both serve M=7 N=256" in read(project)[1][0]


def test_shapes_that_no_row_serves_are_named_with_their_target(project):
    write_sample(project, {"M_LEQ_16": {"BLOCK": 64}, "M_GEQ_64": {"BLOCK": 64}})
    project.write("tables/gfx942-A.json", json.dumps(TABLE))
    assert not read(project)[1]
    project.edit("demo.yaml", "[gfx942]", "[gfx942, sm_90]")
    (problem,) = read(project)[1]
    assert "accepts M=17..63 N=64..4096 step 64" in problem and "no row serves that on sm_90" in problem


def test_every_accepted_call_is_dispatched_to_the_row_that_a_plain_search_finds(project):
    write_sample(project)
    project.edit("demo.yaml", "M: 0..1000, N: 64..4096 step 64", "M: 0..70, N: 64..320 step 64")
    project.write("tables/A-N=192.json", '{"M_LEQ_4": {"BLOCK": 16}, "M_GEQ_64": {"BLOCK": 256}, "any": {"BLOCK": 32}}')
    project.write("tables/tuned.csv", "M,N,T,BLOCK\n5,192,bf16,512\n5,192,fp16,8\n")
    entries, _ = read(project)
    for M, N, T, bias in itertools.product(range(71), range(64, 321, 64), ("bf16", "fp16"), (False, True)):
        block = (16 if M <= 4 else 256 if M >= 64 else 32) if N == 192 else 64 if M <= 16 else 128
        block = {"bf16": 512, "fp16": 8}[T] if (M, N) == (5, 192) else block
        _, case, variables = dispatch([entries[0].op], "gfx942", {"M": M, "N": N}, {"T": T, "bias": bias}, False)
        entry = entries[case.variant]
        assert variables["BLOCK"] == block and block in [row.settings["BLOCK"].value for row in entry.configs]
        assert entry.matrix["EVEN"][0].value is (N % block == 0)
        types = entry.signatures[0].settings
        assert (types["out"].value, types["bias"].value) == (f"*{T}:16:small", "*fp32:small" if bias else None)


def test_expressions_read_keys_that_are_not_compiled_in(project):
    write_sample(project, {"any": {"BLOCK": 64, "SPLIT": 2, "stride": 32}})
    project.write("tables/tuned.csv", "M,BLOCK,SPLIT,stride\n5,64,4,48\n")
    project.edit("demo.yaml", "tables: tables", "tables: {files: tables, ignore: SPLIT}")
    project.edit("demo.yaml", "stride: LD]\n    grid: [M,", "stride]\n    grid: [M * SPLIT,")
    entry = read(project)[0][0]
    scopes = [dispatch([entry.op], "gfx942", {"M": M, "N": 64}, {"T": "bf16", "bias": False}, False)[2] for M in (4, 5)]
    assert [(variables["SPLIT"], variables["stride"]) for variables in scopes] == [(2, 32), (4, 48)]
    assert [list(row.settings) for row in entry.configs] == [["BLOCK"]] * 2
    assert entry.signatures[0].settings["stride"].value == "i32:16"


def test_types_assume_only_what_holds_of_every_accepted_call(project):
    write_sample(project)
    assert {(s["M"], s["N"], s["stride"], s["x"]) for s in signatures(project)} == {
        ("i32", "i32:16", "i32:16", "*fp32:16:small")
    }
    project.edit("demo.yaml", "LD: 64..4096 step 16", "LD: 64..4000000000 step 8")
    project.edit("demo.yaml", "M, N, stride", "M:i64, N, stride")
    assert {(s["M"], s["stride"], s["x"]) for s in signatures(project)} == {
        ("i64", "i64", f"*fp32:16:{size}") for size in ("small", "large")
    }


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("constants:", "requires: N % BLOCK == 0\n    constants:", "fails under this row (tables/DEFAULT.json, any)"),
        ("constants:", "requires: M * N < 4096000\n    constants:", "fails under this row (tables/DEFAULT.json, any)"),
        ('[M, "cdiv(N, BLOCK)"]', "[1, M * N]", ":20  `M * N` may reach 65,536 under the row"),
        ('"cdiv(N, BLOCK)"', "N / BLOCK", ":20  `N / BLOCK` may be fractional"),
        ('"cdiv(N, BLOCK)"', "N // M", "it may divide by zero"),
        ('"cdiv(N, BLOCK)"', "cdiv(N, BLOCK)", ":20  invalid expression `cdiv(N`"),
        ('"cdiv(N, BLOCK)"', "N // BLOK", "unknown name `BLOK` in `N // BLOK`, which the row"),
        ('"cdiv(N, BLOCK)"', "__import__('os').getpid()", "is not arithmetic"),
        ('"cdiv(N, BLOCK)"', '"(N, 1)"', ":20  invalid expression `(N, 1)`"),
        ("N % BLOCK == 0", "M * N * LD > 5", "and the limit is 1,000,000"),
        ("fp32[N]:optional", "fp33[N]:optional", ":12  unknown dtype `fp33`"),
        (":optional", ":optinal", "did you mean `optional`?"),
        ("stride(LD, 1)", "stride(LD)", "has 2 extents and 1 strides"),
        (":stride(LD, 1)", "", "cannot infer `LD` from the inputs"),
        ("ceil(M / 4) * 4", "M / 4", ":14  `M / 4` cannot be an extent"),
        ("ceil(M / 4) * 4", "M - 1", "it may be negative"),
        ("ceil(M / 4) * 4", "P", "unknown name `P`"),
        ('4, N]"', '4, N]:optional"', "an output must be contiguous, and not optional"),
        ("writes: out", "writes: otu", "did you mean `out`?"),
        ("writes: out", "writes: []", "`writes` is empty"),
        ("    writes: out\n", "", ":6  an op has no `writes`"),
        ("gain, bias,", "gain,", "the op accepts bias, which the kernel is never passed"),
        ("{T: [bf16, fp16]}", "{T: [bf16], U: [i8]}", "no tensor has the dtype `U`"),
        ("{T: [bf16, fp16]}", "{T: [bf16], M: [i8]}", "`M` names two things"),
        ("M: 0..1000", "M: many", "must be whole numbers"),
        ("name: affine", "name: my-op", "invalid op name 'my-op'"),
        ("ops:\n", "kernels: {name: affine, kernel: 'ops:affine'}\nops:\n", "duplicate entry name `affine`"),
    ],
)
def test_a_faulty_op_is_explained(project, old, new, said):
    write_sample(project)
    project.edit("demo.yaml", old, new)
    assert said in "\n".join(read(project)[1])


def test_an_ops_variants_count_towards_the_limit(project):
    write_sample(project)
    matrix = {name: list(range(500)) for name in "AB"}
    project.edit("demo.yaml", "ops:\n", f"kernels: {{name: a, kernel: 'm:k', matrix: {matrix}}}\nops:\n")
    assert not read_manifests([project.folder / "demo.yaml"])[1]
    with pytest.raises(ManifestError, match="the limit is 250,000"):
        read(project)


def _combined(terms):
    pairs = st.tuples(terms, terms)
    binary = [f"({{}} {sign} {{}})" for sign in (*"+-*%<>", "//", "<=", "==", "!=", ">=", "and", "or")]
    forms = [*binary, "min({}, {})", "max({}, {})", "cdiv({}, {})", "ceil({} / {})", "(-{})", "(not {})"]
    return st.builds(lambda form, pair: form.format(*pair), st.sampled_from([*forms, "next_power_of_2({})"]), pairs)


_RANGES = st.builds(lambda a, n, step: range(a, a + n * step, step), st.integers(0, 48), *[st.integers(1, 8)] * 2)


@given(st.recursive(st.sampled_from(["M", "N", "2", "3", "16"]), _combined, max_leaves=5), _RANGES, _RANGES)
def test_an_interval_holds_every_value_of_its_expression(text, rows, columns):
    try:
        least, greatest, factor = interval_of(text, {"M": around([rows]), "N": around([columns])})
    except ZeroDivisionError:
        return
    for M, N in itertools.product(rows, columns):
        value = parse_formula(text)[0]({"M": M, "N": N})
        assert least <= value <= greatest and (value % factor if factor else value) == 0
