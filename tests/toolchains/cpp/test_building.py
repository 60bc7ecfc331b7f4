"""What a build of C++ depends on, and how it fails. Tests of what both compilers share use NVRTC, the faster."""

import os
import shutil
import sys

import pytest

from build_farm import api
from build_farm.model.errors import UsageError
from build_farm.toolchains.registry import toolchain_named
from tests.support.clang import CLANG
from tests.support.cluster import Scheduler, Worker
from tests.support.project import Project, statuses
from tests.support.stand_ins import triton_backend

FILL = '#include "value.h"\n__global__ void fill(int *x) { *x = VALUE + EXTRA; }\n'
ENTRY = "- {name: fill, source: src/fill.hip, function: fill, include: ../inc, flags: -DEXTRA=1}"


def write_fill(project, targets):
    project.write("src/fill.hip", FILL)
    project.write("../inc/value.h", '#include "deep/number.h"\n')
    project.write("../inc/deep/number.h", "#define VALUE 1\n")
    project.manifest(ENTRY, targets)


def digests(report):
    return [variant["digest"] for variant in report["variants"]]


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_headers_and_flags_are_in_the_key(project):
    write_fill(project, "sm_90")
    seen = digests(project.build())
    project.write("../inc/unrelated.h", "#error")
    assert statuses(project.build()) == {"fill": "cached"}
    for change in (
        lambda: project.write("../inc/deep/number.h", "#define VALUE 2\n"),
        lambda: project.write("src/value.h", "#define VALUE 30\n"),  # It hides the one that was read before.
        lambda: project.edit("demo.yaml", "-DEXTRA=1", "{cuda: -DEXTRA=400}"),
    ):
        change()
        seen += digests(project.build())
    assert len(set(seen)) == 4


@pytest.mark.slow
def test_clang_and_its_libraries_are_in_the_key_and_a_rebuild_starts_no_compiler(project, tmp_path):
    write_fill(project, "gfx942")
    project.write("src/fill.hip", FILL + "#include <extra.h>\n__device__ char when[] = __TIME__;\n")
    rocm, starts = tmp_path / "rocm", tmp_path / "starts"
    write_program(rocm / "llvm/bin/clang++", f'echo >>{starts}; exec {CLANG} "$@"')
    shutil.copytree(triton_backend("amd") / "include/hip", rocm / "include/hip")
    shutil.copytree(triton_backend("amd") / "lib", rocm / "amdgcn/bitcode", ignore=shutil.ignore_patterns("*.so"))
    (rocm / "include/extra.h").write_text("")
    env = {"ROCM_PATH": str(rocm)}

    first = project.build(env=env)
    starts.unlink()
    assert statuses(project.build(env=env)) == {"fill": "cached"} and not starts.exists()

    (rocm / "include/extra.h").write_text("// edited")
    report = project.build(env=env)
    assert (statuses(report), report["releases"]) == ({"fill": "built"}, first["releases"])

    installation = toolchain_named("clang").installation(env)
    shutil.copy(rocm / "amdgcn/bitcode/ockl.bc", rocm / "amdgcn/bitcode/hip.bc")
    assert toolchain_named("clang").installation(env).toolchain != installation.toolchain
    (rocm / "amdgcn/bitcode/hip.bc").unlink()
    write_program(rocm / "llvm/bin/clang++", f'exec {CLANG} "$@" -DEXTRA=7 -Qunused-arguments')
    assert digests(project.build(env=env)) != digests(first)


def test_the_first_folder_on_path_with_a_clang_gives_its_newest(tmp_path):
    for name in ("a/clang-format", "b/clang", "b/clang-9", "b/clang-21", "c/clang-22"):
        write_program(tmp_path / name, "echo 'not today' >&2; exit 1")
    env = {"ROCM_PATH": "/nowhere", "PATH": os.pathsep.join(str(tmp_path / name) for name in "abc")}
    with pytest.raises(UsageError, match=r"b/clang-21 cannot compile HIP: not today\nInstall ROCm"):
        toolchain_named("clang").installation(env)


def test_a_missing_compiler_says_what_to_install(project, monkeypatch):
    write_fill(project, "gfx942, sm_90")
    env = {"PATH": str(project.folder), "ROCM_PATH": "/nowhere"}
    (problem,) = project.json("build", "demo.yaml", env=env, expect=2)["error"]["problems"]
    assert (problem["line"], problem["code"]) == (6, "not-found") and "apt install clang-22 lld-22" in problem["remedy"]
    assert statuses(project.build("--target", "sm_90", env=env)) == {"fill": "built"}

    installation = toolchain_named("nvrtc").installation
    installation({})
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(UsageError, match="its `nvrtc` extra"):
        installation({})


@pytest.mark.parametrize("target", [pytest.param("gfx942", marks=pytest.mark.slow), "sm_90"])
def test_each_failure_has_the_compilers_message_with_its_file_and_line(project, target):
    project.write("inc/pasted_1.h", "")
    project.write("inc/check.h", 'template <int n> struct Check {\n  static_assert(n != 2, "two is unlucky");\n};\n')
    project.write(
        "k.cu",
        """\
        #include <check.h>
        template <int n> __global__ void __launch_bounds__(128) k(int *x) { *x = sizeof(Check<n>); }
        __device__ void helper() {} extern __device__ void missing(); template <int> __global__ void u() { missing(); }
        #if N == 3
        #define TEXT(x) #x
        #define HEADER(n) TEXT(pasted_##n.h)
        #include HEADER(1)
        #endif
        """,
    )
    project.manifest(
        """
        - {name: a, source: k.cu, include: inc, function: "k<N>", matrix: {N: [1, 2, 3, 4]}, block: N * 64}
        - {name: b, source: k.cu, include: inc, function: "kk<1>"}
        - {name: c, source: k.cu, include: inc, function: helper}
        - {name: d, source: k.cu, include: inc, function: "k<1>", flags: --no-such-flag}
        - {name: e, source: k.cu, include: inc, function: "u<1>"}
        """,
        target,
    )
    built, *failed = api.build(project.folder / "demo.yaml", store=project.store).variants
    unlucky, pasted, wide, misspelled, helper, flag, undefined = (variant.failure for variant in failed)
    assert built.status == "built"
    assert unlucky.message.startswith("inc/check.h:2:") and "two is unlucky" in unlucky.message
    # The header exists, but is not in the key, so the compiler must not find it.
    assert pasted.message.startswith("k.cu:7:") and "#if 0" in pasted.remedy
    assert "it allows 128 threads, and the launch has 256" in wide.message
    assert "kk" in misspelled.message and "check `function`" in misspelled.remedy
    assert "__global__" in helper.message
    assert "no-such-flag" in flag.message and "check `flags`" in flag.remedy
    assert "missing" in undefined.cause


def test_mistakes_in_an_entry_are_reported_together(project):
    project.write("k.cu", "template <int N> __global__ void k() { UNROLL; }")
    project.write("dated.cu", "// __DATE__\nchar when[] = __TIME__;\n#embed <x>")
    project.manifest(
        """
        - {name: a, source: kk.cu, function: k}
        - {name: b, source: k.cu, function: "k(int)", include: nowhere}
        - {name: c, source: k.cu, function: "k<{NN}>", configs: {N: 1}, exclude: {M: 1}}
        - {name: d, source: k.cu, function: k, flags: [-I../inc, --pre-include=a.h, -lineinfo, -DPATH=a/b]}
        - {name: e, source: k.cu, function: k, configs: {N: "1\\n#error", a-b: 1}}
        - {name: f, source: k.cu, function: k, configs: {N: 3}, block: [N / 2, THREADS]}
        - {name: g, source: dated.cu, function: k}
        """,
        "sm_90",
    )
    assert [problem.partition(" |")[0][:52] for problem in project.problems()] == [
        "2: `__TIME__` is unsupported",
        "3: `#embed` is unsupported",
        "6: unknown source file `kk.cu`",
        "7: invalid function 'k(int)'",
        "7: unknown include folder `nowhere`",
        "8: unknown key `M` in `exclude`",
        "8: unknown placeholder `{NN}`",
        "9: unsupported flag `--pre-include=a.h`",
        "9: unsupported flag `-I../inc`",
        "9: unsupported flag `-lineinfo`",
        "10: `N` cannot be '1\\n#error' in C++",
        "10: `a-b` is not a valid name for a macro",
        "11: `N / 2` is not an integer from 1 to 2^31 - 1 at ",
        "11: unknown name `THREADS` in `THREADS`",
    ]


def test_a_misspelled_macro_is_a_warning(project):
    project.write("k.cu", "#ifndef UNROLL\n#define UNROLL 1\n#endif\n__global__ void k() {}")
    project.manifest(
        "- {name: a, source: k.cu, function: k, configs: {UNROL: 4, THREADS: 64}, block: THREADS}", "sm_90"
    )
    (warning,) = project.json("plan", "demo.yaml")["warnings"]
    assert (warning["code"], warning["remedy"]) == ("unused", "did you mean `UNROLL`?")


@pytest.mark.slow
def test_a_cluster_gives_the_bytes_of_a_local_build_in_another_folder(project, tmp_path):
    other = Project(tmp_path / "elsewhere/with a space/project")
    for each in (project, other):
        write_fill(each, "gfx942, sm_90")
    scheduler = Scheduler(tmp_path / "scheduler")
    worker = Worker(tmp_path / "worker", scheduler, threads=2)
    try:
        worker.joined()
        done = other.run("build", "demo.yaml", "--scheduler", scheduler.address)
    finally:
        worker.stop()
        scheduler.stop()
    assert "warning" not in done.stderr and "2 built" in done.stdout
    assert project.build()["releases"]["demo"] in done.stdout
