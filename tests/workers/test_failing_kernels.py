"""Each way in which a Triton compile can fail is reported as such, and the nearest valid config still builds."""

import json
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.project import REPOSITORY, Project, statuses

pytestmark = pytest.mark.triton

KERNELS = REPOSITORY / "tests/support/failing_kernels.py"
F32 = {"x_ptr": "*fp32"}
MATMUL = {"a_ptr": "*fp16", "b_ptr": "*fp16", "c_ptr": "*fp32", "tiles": "i32"}
SIGNATURES = {
    "read_clock": {"out_ptr": "*i64"},
    "to_fp8": F32 | {"out_ptr": "*fp8e4nv"},
    "matmul": MATMUL,
    "lookup": {"x_ptr": "*fp64", "index_ptr": "*i32"},
}
SMALL, DEEP = {"BLOCK": 32, "BLOCK_K": 64}, {"BLOCK": 64, "BLOCK_K": 256}
# Triton 3.6 exits from native code. Triton 3.9 returns a binary that lacks the operation or the symbol.
COMPILE_OR_CRASH = ("compile", "crash")


class Case(NamedTuple):
    """A config that fails, and its `fix`: another target, or changes to the config."""

    kernel: str
    target: str
    config: dict
    fix: str | dict
    signature: dict | None = None

    def entry(self, name, **more):
        types = self.signature or SIGNATURES.get(self.kernel, F32)
        signature = {key: f"{kind}:16:large" if kind.startswith("*") else kind for key, kind in types.items()}
        fields = {"name": name, "kernel": f"{KERNELS}:{self.kernel}", "targets": [self.target], "signature": signature}
        return f"- {json.dumps(fields | {'configs': [self.config]} | more)}\n"

    def fixed(self):
        if isinstance(self.fix, str):
            return self._replace(target=self.fix)
        return self._replace(config=self.config | self.fix)


class Failing(NamedTuple):
    """A case, the kinds of failure that it may have, and phrases of which its message must hold one."""

    case: Case
    kinds: tuple[str, ...]
    phrases: list[str]


def asm(text, constraints):
    return {"ASM": text, "CONSTRAINTS": constraints}


FAILING = {
    "llvm_error": Failing(
        Case("read_clock", "gfx1250", {}, "gfx942"), ("crash",), ["Cannot select: intrinsic %llvm.amdgcn.s.memtime"]
    ),
    "llvm_assertion": Failing(
        Case("call_symbol", "gfx942", {"SYMBOL": "llvm.amdgcn.permlane64.i32"}, "gfx1250", {"x_ptr": "*i32"}),
        ("crash",),
        ["Invalid opcode!"],
    ),
    "segfault": Failing(Case("square_repeatedly", "gfx942", {"STEPS": 2**17}, {"STEPS": 8}), ("crash",), ["SIGSEGV"]),
    "ignored_error_asm": Failing(
        Case("inline_asm", "gfx1250", asm("v_accvgpr_mov_b32 $0, $1", "=a,a"), "gfx942"),
        COMPILE_OR_CRASH,
        ["allocate output register"],
    ),
    "ignored_error_intrinsic": Failing(
        Case("call_symbol", "gfx942", {"SYMBOL": "llvm.amdgcn.tanh.f32"}, "gfx1250"),
        COMPILE_OR_CRASH,
        ["llvm.amdgcn.tanh"],
    ),
    "undefined_symbol": Failing(
        Case("call_symbol", "gfx942", {"SYMBOL": "__ocml_erff_f32"}, {"SYMBOL": "__ocml_erf_f32"}),
        COMPILE_OR_CRASH,
        ["__ocml_erff_f32", "could not be evaluated"],
    ),
    "frontend_error": Failing(
        Case("double", "gfx942", {"BLOCK": 100}, {"BLOCK": 1024}), ("source",), ["must be a power of 2"]
    ),
    "static_assert": Failing(
        Case("double", "gfx942", {"BLOCK": 32}, {"BLOCK": 1024}), ("source",), ["BLOCK must be at least 64"]
    ),
    "pass_failure": Failing(
        Case("to_fp8", "gfx942", {"ROUNDING": "rtz"}, {"ROUNDING": "rtne"}),
        ("compile",),
        ["Unsupported conversion", "maybeOutVals"],
    ),
    # Its cause comes before megabytes of IR.
    "pass_failure_noisy": Failing(
        Case("square_repeatedly", "gfx1250", {"STEPS": 2**15, "num_ctas": 3}, {"STEPS": 8, "num_ctas": 1}),
        ("compile",),
        ["isPowerOf2_32"],
    ),
    "pass_assertion": Failing(
        Case("matmul", "gfx942", SMALL | {"kpack": 3}, {"kpack": 2}), ("compile",), ["isPowerOf2_32"]
    ),
    "pass_failure_gfx1250": Failing(
        Case("matmul", "gfx1250", SMALL | {"num_ctas": 2}, {"num_ctas": 1}),
        ("compile",),
        ["failed to legalize", "cross-CTA"],
    ),
    "assembler_error": Failing(
        Case("inline_asm", "gfx1250", asm("s_waitcnt vmcnt(0)\nv_mov_b32 $0, $1", "=v,v"), "gfx942"),
        ("compile",),
        ["instruction not supported on this GPU"],
    ),
    "ptxas_error": Failing(
        Case("inline_asm", "sm_90", asm("v_mov_b32 $0, $1", "=r,r"), {"ASM": "mov.b32 $0, $1;"}),
        ("compile",),
        ["Parsing error near 'v_mov_b32'"],
    ),
    # Triton itself accepts these four.
    "lds_gfx942": Failing(
        Case("matmul", "gfx942", DEEP | {"num_stages": 3}, {"num_stages": 2}), ("resources",), ["gfx942 has 65,536"]
    ),
    "lds_gfx950": Failing(
        Case("matmul", "gfx950", DEEP | {"num_stages": 4}, {"num_stages": 2}), ("resources",), ["gfx950 has 163,840"]
    ),
    "lds_gfx1250": Failing(
        Case("lookup", "gfx1250", {"TABLE": 2**16, "num_warps": 16}, {"TABLE": 2**15}),
        ("resources",),
        ["gfx1250 has 327,680"],
    ),
    "too_many_threads": Failing(
        Case("double", "gfx942", {"BLOCK": 1024, "num_warps": 32}, "gfx1250"),
        ("resources",),
        ["threads: needs 2,048; gfx942 has 1,024"],
    ),
    "out_of_memory": Failing(
        Case("square_repeatedly", "gfx942", {"STEPS": 2**26}, {"STEPS": 8}), ("memory",), ["cap of 1 GiB"]
    ),
}
# Each of these compiles for more than a minute.
SLOW = {
    "slow_unroll": Case("running_product", "gfx942", {"ROWS": 8192}, {"ROWS": 8}),
    "slow_pipeline": Case("matmul", "gfx1250", DEEP | {"num_stages": 7}, {"num_stages": 2, "BLOCK_K": 64}),
}
if not version("triton").startswith("3.6."):  # Triton 3.6 compiles this one in seconds.
    SLOW["slow_fp8"] = Case("matmul", "gfx1250", SMALL, "gfx942", MATMUL | {"a_ptr": "*fp8e4b8", "b_ptr": "*fp8e4b8"})
SPILLS = Case("matmul", "gfx942", {"BLOCK": 256, "BLOCK_K": 16, "num_warps": 2}, {"num_warps": 8})
VALID = Case("double", "gfx942", {"BLOCK": 1024}, {})
CASES = {name: failing.case for name, failing in FAILING.items()} | SLOW | {"spills": SPILLS}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """One build of the failing cases, with the fixed ones between them."""
    project = Project(tmp_path_factory.mktemp("cases"))
    entries = []
    for name, case in CASES.items():
        if name in FAILING:
            entries.append(case.entry(name))
        entries.append(case.fixed().entry(f"{name}.fixed"))
    project.manifest("".join(entries))
    project.report = project.build("--memory", "1", expect=1)
    project.by_name = {variant["name"]: variant for variant in project.report["variants"]}
    return project


def test_the_report_lists_every_case_once_and_only_the_failing_ones_fail(mixed):
    expected = dict.fromkeys(FAILING, "failed") | {f"{name}.fixed": "built" for name in CASES}
    assert statuses(mixed.report) == expected
    assert len(mixed.report["variants"]) == len(expected)


def test_a_build_with_failures_writes_no_release(mixed):
    assert mixed.report["releases"] == {}
    assert not (mixed.store / "releases").exists()


@pytest.mark.parametrize("name", FAILING)
def test_a_failure_has_its_kind_and_the_compilers_message(mixed, name):
    _, kinds, phrases = FAILING[name]
    failure = mixed.by_name[name]["failure"]
    assert failure["kind"] in kinds, failure
    assert any(phrase in failure["message"] for phrase in phrases), failure
    assert len(failure["message"]) < 1500
    assert failure["message"] in Path(failure["log"]).read_text()


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("llvm_error", "gfx1250 lacks llvm.amdgcn.s.memtime (s_memtime)"),
        ("ignored_error_intrinsic", "gfx942 lacks llvm.amdgcn.tanh (tanh)"),
        ("assembler_error", "gfx1250 lacks s_waitcnt (s.waitcnt)"),
        ("llvm_assertion", "the kernel uses llvm.amdgcn.permlane64.i32 (permlane64_i32)"),
    ],
)
def test_what_the_target_lacks_is_named_and_the_ir_is_kept(mixed, name, line):
    failure = mixed.by_name[name]["failure"]
    assert failure["message"].endswith(line)
    assert line.split()[-2] in Path(failure["log"]).with_suffix(".ll").read_text()
    assert "tt.func" in Path(failure["log"]).with_suffix(".mlir").read_text()


def test_the_rebuild_command_builds_just_that_variant_and_an_ignored_error_is_not_cached(mixed):
    command = shlex.split(mixed.by_name["ignored_error_asm"]["failure"]["rebuild"])
    again = mixed.json(*command[1:], expect=1)
    assert [(v["name"], v["status"]) for v in again["variants"]] == [("ignored_error_asm", "failed")]


def test_slow_compiles_time_out(project):
    project.manifest("".join(case.entry(name) for name, case in SLOW.items()))
    variants = project.build("--timeout", "2", expect=1)["variants"]
    assert [variant["failure"]["kind"] for variant in variants] == ["timeout"] * len(SLOW)


def test_spills_warn_and_fail_only_over_a_limit(project):
    project.manifest(SPILLS.entry("spills"))
    assert "warning: spills on gfx942 spills 1," in project.run("build", "demo.yaml").stdout
    project.manifest(SPILLS.entry("spills", limits={"spills": 0}))
    report = project.build(expect=1)
    assert report["compiled"] == 0
    assert report["variants"][0]["failure"]["kind"] == "resources"
    assert report["variants"][0]["resources"]["scratch_bytes"] > 0


def test_an_unknown_target_or_option_is_a_manifest_error(project):
    """Triton itself fails late for such a target, and ignores such an option."""
    project.manifest(VALID.entry("a", targets=["gfx9999"]) + VALID.entry("b", configs=[{"BLOCK": 64, "num_warp": 8}]))
    unknown_target, unknown_option = project.problems()
    assert unknown_target.startswith("6: unknown target `gfx9999`")
    assert unknown_option.startswith("7: unknown key `num_warp`")
    assert unknown_option.endswith("did you mean `num_warps`?")


def test_a_target_may_have_a_feature_suffix(project):
    project.manifest(VALID.entry("suffixed", targets=["gfx942:xnack-"]))
    assert [(v["target"], v["status"]) for v in project.build()["variants"]] == [("gfx942", "built")]
