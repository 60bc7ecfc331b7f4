"""Every case of ../shared/failing-kernels has the outcome that its README gives, and its sibling builds."""

import importlib.util
import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.project import SHARED, Project

CASES_FILE = SHARED / "failing-kernels" / "triton_cases.py"
pytestmark = [pytest.mark.triton, pytest.mark.skipif(not CASES_FILE.exists(), reason="needs ../shared")]

EITHER = ("compile", "crash")
EXPECTED = {
    "llvm_error": (["crash"], "Cannot select: intrinsic %llvm.amdgcn.s.memtime"),
    "llvm_assertion": (["crash"], "Invalid opcode!"),
    "segfault": (["crash"], "SIGSEGV"),
    "ignored_error_asm": (EITHER, "allocate output register"),
    "ignored_error_intrinsic": (EITHER, "llvm.amdgcn.tanh"),
    "undefined_symbol": (EITHER, ("__ocml_erff_f32", "could not be evaluated")),
    "frontend_error": (["source"], "must be a power of 2"),
    "static_assert": (["source"], "BLOCK must be at least 64"),
    "pass_failure": (["compile"], ("Unsupported conversion", "maybeOutVals")),
    "pass_failure_noisy": (["compile"], "isPowerOf2_32"),
    "pass_assertion": (["compile"], "isPowerOf2_32"),
    "pass_failure_gfx1250": (["compile"], ("failed to legalize", "cross-CTA")),
    "assembler_error": (["compile"], "instruction not supported on this GPU"),
    "ptxas_error": (["compile"], "Parsing error near 'v_mov_b32'"),
    "lds_gfx942": (["resources"], "gfx942 has 65,536"),
    "lds_gfx950": (["resources"], "gfx950 has 163,840"),
    "lds_gfx1250": (["resources"], "gfx1250 has 327,680"),
    "too_many_threads": (["resources"], "threads: needs 2,048; gfx942 has 1,024"),
    "out_of_memory": (["memory"], "cap of 1 GiB"),
}
SLOW = ("slow", "slow_gfx1250", "slow_pipeline")
OTHERS = ("spills", "unknown_arch", "malformed_arch", "unknown_option")


@pytest.fixture(scope="module")
def cases():
    spec = importlib.util.spec_from_file_location("triton_cases", CASES_FILE)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.CASES


def entry(name, setting, **more):
    signature = {key: f"{kind}:16:large" if kind[0] == "*" else kind for key, kind in setting.signature.items()}
    fields = {
        "name": name,
        "kernel": f"{CASES_FILE}:{setting.kernel.__name__}",
        "targets": [setting.arch if isinstance(setting.arch, str) else f"sm_{setting.arch}"],
        "signature": signature,
        "configs": [setting.constexprs | setting.options],
    }
    return f"- {json.dumps(fields | more)}\n"


@pytest.fixture(scope="module")
def mixed(cases, tmp_path_factory):
    """One build of the bad cases with all the siblings between them."""
    project = Project(tmp_path_factory.mktemp("cases"))
    entries = [entry(f"{name}.good", case.good) for name, case in cases.items()]
    for at, name in enumerate(EXPECTED):
        entries.insert(2 * at, entry(name, cases[name].bad))
    project.manifest("".join(entries))
    project.report = project.build("--memory", "1", expect=1)
    project.by_name = {variant["name"]: variant for variant in project.report["variants"]}
    return project


def test_every_case_is_covered(cases):
    assert set(cases) == {*EXPECTED, *SLOW, *OTHERS}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_bad_case_fails_with_the_compilers_own_message(mixed, name):
    kinds, phrases = EXPECTED[name]
    failure = mixed.by_name[name]["failure"]
    assert failure["kind"] in kinds, failure
    assert any(phrase in failure["message"] for phrase in ([phrases] if isinstance(phrases, str) else phrases)), failure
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


def test_every_sibling_builds_and_no_release_is_written(mixed, cases):
    assert {mixed.by_name[f"{name}.good"]["status"] for name in cases} == {"built"}
    assert mixed.report["releases"] == {}
    assert not (mixed.store / "releases").exists()


def test_the_rebuild_command_builds_just_that_variant_and_an_ignored_error_is_not_cached(mixed):
    command = shlex.split(mixed.by_name["ignored_error_asm"]["failure"]["rebuild"])
    again = mixed.json(*command[1:], expect=1)
    assert [(v["name"], v["status"]) for v in again["variants"]] == [("ignored_error_asm", "failed")]


def test_slow_cases_time_out(project, cases):
    project.manifest("".join(entry(name, cases[name].bad) for name in SLOW))
    assert [v["failure"]["kind"] for v in project.build("--timeout", "2", expect=1)["variants"]] == ["timeout"] * 3


def test_spills_warn_and_fail_only_over_a_limit(project, cases):
    project.manifest(entry("spills", cases["spills"].bad))
    assert "warning: spills on gfx942 spills 1," in project.run("build", "demo.yaml").stdout
    project.manifest(entry("spills", cases["spills"].bad, limits={"spills": 0}))
    report = project.build(expect=1)
    assert report["compiled"] == 0
    assert report["variants"][0]["failure"]["kind"] == "resources"
    assert report["variants"][0]["resources"]["scratch_bytes"] > 0


def test_wrong_requests_are_manifest_errors_and_a_feature_suffix_is_understood(project, cases):
    project.manifest("".join(entry(name, cases[name].bad) for name in OTHERS[1:]))
    unknown_arch, unknown_option = project.problems()
    assert unknown_arch.startswith("6: unknown target `gfx9999`")
    assert unknown_option.startswith("8: unknown key `num_warp`")
    assert unknown_option.endswith("did you mean `num_warps`?")
