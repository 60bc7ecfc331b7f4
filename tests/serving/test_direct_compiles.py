"""Calls of `triton.compile`: recorded, built and served by content."""

import json
import shutil
import sys

import pytest

from tests.support.project import Project

pytestmark = pytest.mark.triton

# As a code generator does it: the kernel and its helpers are in modules that only this process has.
PROGRAM = """
import os, sys, types, build_farm, triton
from triton.compiler import ASTSource, compile
from fake import Tensor

def generated(name, text):
    open(path := f"generated_{name}.py", "w").write("import triton, triton.language as tl\\n" + text)
    sys.modules[name] = module = types.ModuleType(name)
    exec(__builtins__.compile(open(path).read(), path, "exec"), vars(module))
    return module

generated("helpers", '''
@triton.jit
def add(a, b):
    return a + b
@triton.jit
def twice(a):
    return add(a, a)
''')
kernel = generated("made", f'''
import helpers
@triton.jit(do_not_specialize=["n"])
def fused(x, n, m: tl.int64, one, BLOCK: tl.constexpr):
    tl.device_assert(n > 0, "n is positive")
    tl.store(x + tl.arange(0, BLOCK), helpers.twice(n) + m + one + {os.environ.get("GAIN", 0)})
''').fused
signature = {"x": "*fp32", "n": "i32", "m": "i32", "one": "constexpr", "BLOCK": "constexpr"}
aligned = {(0,): [["tt.divisibility", 16]], (1,): [["tt.divisibility", 16]]}
source = ASTSource(kernel, signature, {"one": 1, "BLOCK": 64}, {} if os.environ.get("UNALIGNED") else aligned)
try:
    compiled = compile(source, options={"num_warps": 2, "debug": bool(os.environ.get("DEBUG"))})
except build_farm.MissError as error:
    sys.exit(f"{type(error).__name__} {error}")
if os.environ.get("LAUNCH"):
    compiled[(3, 1, 1)](Tensor(), 32, 7, 1, 64)
print(build_farm.counts().hits, compiled.kernel.hex())
"""


def record(project, target="gfx942", **env):
    env |= {"TRITON_CACHE_DIR": str(project.folder / "cache"), "TRITON_DISABLE_LINE_INFO": "1"}
    done = project.run("record", "--to", "seen", "--", sys.executable, project.write("p.py", PROGRAM), env=env)
    project.manifest("- {name: seen, recording: seen}", targets=target)
    return done.stdout.split()[1]


def test_a_generated_kernel_is_served_as_it_was_compiled_and_any_change_is_a_miss(library, hip):
    compiled = record(library)
    assert len(library.build()["variants"]) == 1
    assert library.served(PROGRAM, "--exact", env={"LAUNCH": "1"}).stdout.split() == ["1", compiled]
    assert hip.slots()[1:3] == [(32).to_bytes(4, "little"), (7).to_bytes(4, "little")]
    changed = library.served(PROGRAM, env={"GAIN": "1"}, expect=1).stderr
    assert "StaleKernelError fused on gfx942 is stale" in changed
    unaligned = library.served(PROGRAM, env={"UNALIGNED": "1"}, expect=1).stderr
    assert "CompileRefusedError fused on gfx942 has no variant" in unaligned and "differs  `x`" in unaligned


def test_an_assertion_puts_no_path_into_the_release(library, tmp_path):
    record(library, DEBUG="1")
    shutil.copytree(library.folder, tmp_path / "elsewhere", ignore=shutil.ignore_patterns("artifacts"))
    here, there = (project.build()["variants"] for project in (library, Project(tmp_path / "elsewhere")))
    assert here[0]["digest"] == there[0]["digest"]


def test_the_build_finds_the_assembler_that_the_program_used(library, cuda, monkeypatch, tmp_path):
    from triton import knobs

    monkeypatch.delenv("BUILD_FARM_HIP_LIBRARY")
    other = tmp_path / "site/nvidia/cu13/bin/ptxas"
    other.parent.mkdir(parents=True)
    other.write_text(f'#!/bin/sh\nexec {knobs.nvidia.ptxas_blackwell.path} "$@" --opt-level 0\n')
    other.chmod(0o755)
    env = dict.fromkeys(["TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"], str(other))
    compiled = record(library, "sm_90", **env)
    assert json.loads((library.folder / "seen").read_text())["settings"].keys() == env.keys()
    assert "nvidia-cuda-nvcc" in library.build()["warnings"][0]["remedy"]
    assert library.served(PROGRAM, env=env).stdout.split()[1] != compiled
    assert not library.build(env={"PYTHONPATH": str(tmp_path / "site")})["warnings"]
    assert library.served(PROGRAM, "--exact", env=env).stdout.split() == ["1", compiled]
