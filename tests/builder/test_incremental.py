"""What rebuilds, what does not, and that the result is the same everywhere."""

import hashlib
import os
import py_compile
import shutil

import pytest

from tests.support.project import REPOSITORY, SCALE, SCALE_ENTRY, Project, statuses

pytestmark = pytest.mark.triton


@pytest.fixture
def library(project):
    project.write("consts.py", "import triton.language as tl\nGAIN = tl.constexpr(2)\nUNUSED = 1\n")
    project.kernels("@triton.jit\ndef bump(x):\n    return x + 1\n", "helpers.py")
    project.kernels(
        """
        import consts
        from helpers import bump
        SHIFT = tl.constexpr(5)

        @triton.jit
        def calls(x):
            tl.store(x, bump(tl.load(x)))

        @triton.jit
        def reads_global(x):
            tl.store(x, SHIFT)

        @triton.jit
        def reads_module(x):
            tl.store(x, consts.GAIN)
        """
    )
    names = ("calls", "reads_global", "reads_module")
    entries = "".join(f'- {{name: {n}, kernel: "ops:{n}", signature: {{x: "*fp32:16"}}}}\n' for n in names)
    project.manifest(entries, targets="gfx942, sm_90")
    project.first = project.build()
    return project


def rebuilt(project):
    return [name for name, status in statuses(project.build()).items() if status != "cached"]


def test_a_second_build_and_a_comment_edit_compile_nothing(library):
    files = sorted(library.store.rglob("*"))
    library.edit("helpers.py", "    return", '    """Adds one."""\n\n    # Why not.\n    return')
    library.edit("ops.py", "import consts", "\n\n# Moved down.\nimport consts")
    library.edit("consts.py", "UNUSED = 1", "UNUSED = 2")
    library.edit("demo.yaml", "kernels:", "# More lines.\n\nkernels:")
    again = library.build()
    assert (library.first["compiled"], again["compiled"]) == (9, 0)
    assert again["releases"] == library.first["releases"]
    assert sorted(library.store.rglob("*")) == files


def test_editing_a_helper_or_a_constant_rebuilds_its_readers_and_nothing_else(library):
    library.edit("helpers.py", "x + 1", "x + 2")
    assert rebuilt(library) == ["calls"]
    library.edit("ops.py", "constexpr(5)", "constexpr(5.0)")
    assert rebuilt(library) == ["reads_global"]
    # An edit of the same length in the same second leaves a .pyc file that Python trusts.
    consts = library.folder / "consts.py"
    py_compile.compile(str(consts))
    before = consts.stat()
    library.edit("consts.py", "constexpr(2)", "constexpr(3)")
    os.utime(consts, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rebuilt(library) == ["reads_module"]


def test_another_home_user_path_order_and_shell_give_the_same_release(library, tmp_path):
    moved = Project(shutil.copytree(library.folder, tmp_path / "another place"))
    head, _, entries = (moved.folder / "demo.yaml").read_text().partition("kernels:\n")
    moved.write("demo.yaml", f"{head}kernels:\n{''.join(reversed(entries.splitlines(True)))}")
    moved.edit("demo.yaml", "gfx942, sm_90", "sm_90, gfx942")
    env = {"HOME": str(tmp_path), "USER": "someone", "ARCH": "gfx1100", "TRITON_DEFAULT_FP_FUSION": "0"}
    env |= {
        "AMDGCN_USE_BUFFER_OPS": "0",
        "TRITON_DEBUG": "1",
        "TRITON_OVERRIDE_ARCH": "gfx950",
        "TRITON_INTERPRET": "1",
    }
    cached, cold = moved.build(env=env), moved.build("--store", "cold", "-j", "1", env=env)
    assert (cached["compiled"], cold["compiled"]) == (0, 9)
    assert cached["releases"] == cold["releases"] == library.first["releases"]


def test_the_manifests_env_reaches_the_compiler_and_the_key_but_not_the_store(built):
    built.edit("demo.yaml", "kernels:", "env: {AMDGCN_USE_BUFFER_OPS: 0, TOKEN: hush-hush}\nkernels:")
    report = built.build()
    assert report["compiled"] == 4
    assert report["variants"][0]["digest"] != built.report["variants"][0]["digest"]
    assert "hush-hush" not in built.run("show", "demo", "--json").stdout


def test_an_extern_library_counts_by_its_content_not_its_path(project):
    project.kernels(SCALE)
    project.write("a/mine.bc", "one")
    project.manifest(SCALE_ENTRY + "  configs: {extern_libs: {mine: a/mine.bc}}")
    first = project.build()
    (project.folder / "a").rename(project.folder / "b")
    project.edit("demo.yaml", "a/mine", "b/mine")
    assert project.build()["releases"] == first["releases"]
    project.write("b/mine.bc", "two")
    assert project.build()["compiled"] == 2


def test_code_objects_are_those_of_a_plain_triton_compile(project):
    report = project.json("build", REPOSITORY / "manifests/serving.yaml", "--only", "scaled_gemm")
    script = """
        import sys, triton, example_gemm
        from triton.backends.compiler import GPUTarget
        kernel, tile = example_gemm.scaled_gemm_kernel, {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 128}
        types = ["*i8", "*i8", "*fp32", "*fp32", "*bf16", "i32", "i32", "i32"] + ["constexpr"] * 3
        for target in [("hip", "gfx942", 64), ("hip", "gfx950", 64), ("hip", "gfx1250", 32), ("cuda", 90, 32)]:
            small = [["tt.pointer_range", 32]] * (target[0] == "hip")
            hints = {(at,): [["tt.divisibility", 16]] + small * (at < 5) for at in (0, 1, 2, 3, 4, 6, 7)}
            source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types)), tile, hints)
            print(triton.compile(source, GPUTarget(*target)).kernel.hex())
    """
    path = os.pathsep.join([str(REPOSITORY / "manifests/kernels"), os.environ.get("PYTHONPATH", "")])
    env = {"PYTHONPATH": path, "TRITON_DISABLE_LINE_INFO": "1", "TRITON_CACHE_DIR": str(project.folder / "cache")}
    plain = [hashlib.sha256(bytes.fromhex(code)).hexdigest() for code in project.python(script, env=env).stdout.split()]
    assert [v["digest"][7:] for v in report["variants"] if v["config"]["BLOCK_M"] == 64] == plain
